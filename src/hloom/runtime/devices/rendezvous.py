"""Python's way into the meetings of devices."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable

from hloom.backend.objects import Code, once
from hloom.runtime import ordinal
from hloom.runtime.devices import meetings
from hloom.runtime.routines.writer import Routine, native
from hloom.runtime.status import ABANDONED, OUT_OF_MEMORY, error_of

SEAT_KEY = ordinal.new_key()
"""Under which a thread keeps its `meetings.Seat`."""


@once
def routines() -> Code:
    return native(meetings.open_hall, meetings.join, meetings.leave, meetings.abandon)


def _call(routine: Routine, *words: int) -> int:
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(words))
    return int(signature(routines()[routine.__name__])(*words))


class Rendezvous:
    """A `meetings.Hall`, and why its runs have failed."""

    def __init__(self) -> None:
        self._hall, self._lock = meetings.Hall.packed(), threading.Lock()
        self.address = ctypes.addressof(self._hall)
        self.failures: dict[int, BaseException] = {}
        """For each recent run, the first that any device met."""
        _call(meetings.open_hall, self.address)

    def fail(self, run: int, error: BaseException) -> BaseException:
        """Ends all devices of the run, and gives the cause."""
        with self._lock:
            if run not in self.failures:
                if len(self.failures) == meetings.FAILURES_KEPT:
                    del self.failures[next(iter(self.failures))]
                self.failures[run] = error
            _call(meetings.abandon, self.address, run)
            return self.failures[run]

    def run_as(self, device: int, devices: int, work: Callable[[], None]) -> None:
        """On the calling thread, as a device of run 0. An exception ends all, and is kept in `failures`."""
        seat = _call(meetings.join, self.address, 0, 0, device, devices)
        try:
            if not seat:
                raise error_of(ABANDONED if self.failures else OUT_OF_MEMORY)
            with ordinal.holding(SEAT_KEY, seat), ordinal.as_ordinal(device):
                work()
        except BaseException as error:
            self.fail(0, error)
        finally:
            if seat:
                _call(meetings.leave, seat)
