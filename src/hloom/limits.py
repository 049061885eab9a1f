"""How large a program may be. Past a limit the refusal is quick, and names it."""

from __future__ import annotations

import ctypes
import math
import os
import sys
import threading
import traceback
from contextlib import suppress
from functools import cache
from pathlib import Path

from hloom.errors import Place, UnsupportedError
from hloom.records import record

_SHALLOW, _FRAMES_A_LEVEL = 32, 16
_granted = threading.local()
_MEMBERSHIPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


@record
class Limit:
    name: str
    most: int

    def check(self, found: int, place: Place | None = None) -> None:
        if found > self.most:
            amount = f" ({found:,})" if found < 1 << 128 else ""
            raise UnsupportedError(f"{self.name}{amount} is over the limit of {self.most:,}", place)


class Depth(Limit):
    """For what the compiler walks recursively. Python's own limit is raised as far as a program needs."""

    def check(self, found: int, place: Place | None = None) -> None:
        super().check(found, place)
        if found <= _SHALLOW:
            return
        frames = found * _FRAMES_A_LEVEL
        allow_frames(1000 + frames)
        if sys.version_info >= (3, 12):  # calls through C have an allowance of their own, for each thread
            for _ in range(getattr(_granted, "calls", 0), frames):
                ctypes.pythonapi.Py_LeaveRecursiveCall()
            _granted.calls = max(getattr(_granted, "calls", 0), frames)


def allow_frames(frames: int) -> None:
    """So many more than the stack holds now, however deep the caller is."""
    depth = sum(1 for _ in traceback.walk_stack(sys._getframe()))
    sys.setrecursionlimit(max(sys.getrecursionlimit(), depth + frames))


FILE_BYTES = Limit("the file size in bytes", 1 << 31)
NESTING = Limit("the nesting of brackets or tuples", 64)
CALL_DEPTH = Depth("the nesting of computations", 1_024)
RANK = Limit("the rank", 32)
ELEMENTS = Limit("the element count of an array", 1 << 48)
TUPLE_LEAVES = Limit("the number of arrays in a tuple", 1_000_000)
INSTRUCTIONS = Limit("the number of instructions after inlining", 2_000_000)
DEVICES = Limit("the number of devices", 1 << 20)


@cache
def _cgroup_settings(controller: str, *names: str) -> list[list[int]]:
    """The numbers in these files, for each cgroup from this process's own up to the root that sets them."""
    found = []
    with suppress(OSError):
        for line in _MEMBERSHIPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                for group in own, *own.parents:
                    with suppress(OSError, ValueError):  # "max" is no number, and no limit
                        texts = ((_CGROUPS / controllers / group / name).read_text() for name in names)
                        found.append([int(word) for text in texts for word in text.split()])
    return found


def core_limit() -> int:
    """The cores that this process may run on, or its container's quota of them if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = _cgroup_settings("cpu", "cpu.max") + _cgroup_settings(
        "cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"
    )
    return min([cores, *(math.ceil(quota / period) for quota, period in quotas if quota > 0)])


def memory_limit() -> int:
    """The machine's memory in bytes, or the allowance of this process or its container if that is less."""
    import resource  # here, so that a system without it gets as far as the compiler's refusal

    allowances = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    quotas = _cgroup_settings("memory", "memory.max") + _cgroup_settings("memory", "memory.limit_in_bytes")
    return min(
        [installed, *map(min, quotas), *(most for most in allowances if most != resource.RLIM_INFINITY)]
    )


def check_memory(needed: int) -> None:
    """Refuses a run whose arguments, results and temporaries take `needed` bytes, if they cannot fit."""
    Limit("the memory needed in bytes", memory_limit()).check(needed)
