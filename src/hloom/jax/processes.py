"""Multi-process JAX: each process is an MPI rank with one CPU device, and hloom's collectives are MPI's."""

from __future__ import annotations

import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import jax

from hloom.errors import InvalidError, UnsupportedError
from hloom.jax import hooks
from hloom.jax.hooks import Compilation
from hloom.runtime.calls import tickets

if TYPE_CHECKING:
    from hloom.runtime.devices.collectives import Transport
    from hloom.runtime.devices.mpi import World

_GRACE_SECONDS = 5
"""Processes that all meet the same exception within this time exit in good order."""
_lock = threading.Lock()


def _part(wait_for_others: Callable[[], None]) -> None:
    """After an exception the others may wait for this one in MPI. When it dies, the launcher ends them."""
    if not hasattr(sys, "last_value") or hasattr(sys, "ps1"):
        return wait_for_others()
    sys.stdout.flush()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_GRACE_SECONDS)
    try:
        wait_for_others()
    finally:
        signal.alarm(0)


hooks.intercept_parting(_part)


def world_for(devices: int) -> World | None:
    """The ranks that run a program of so many devices, or None if this process may run it alone."""
    processes = jax.process_count("cpu")
    if processes == 1 or devices <= jax.local_device_count("cpu"):
        return None
    if not devices == processes == jax.device_count("cpu"):
        raise _uneven(devices)
    remedy = f"start the script with mpiexec -n {processes}"
    try:
        from hloom.runtime.devices.mpi import world
    except UnsupportedError as error:
        raise UnsupportedError(f"across JAX's processes, {error.message}; then {remedy}") from None
    if world().size != processes:
        raise UnsupportedError(
            f"JAX has {processes} processes, between which hloom sends by MPI, "
            f"but MPI knows of {world().size}: {remedy}"
        )
    return world()


def _uneven(devices: int) -> UnsupportedError:
    processes = jax.process_count("cpu")
    return UnsupportedError(
        "across processes, hloom needs one CPU device in each and a mesh of them all, but the mesh has "
        f"{devices} of the {jax.device_count('cpu')} devices of {processes} processes: "
        f"leave JAX_NUM_CPU_DEVICES unset, and start the script with mpiexec -n {devices}"
    )


def check_compilation(request: Compilation) -> None:
    """Refuses an XLA program across processes in which a sharded call could wait for ever."""
    if jax.device_count("cpu") != jax.process_count("cpu"):
        raise _uneven(len(request.devices))
    text = request.module.operation.get_asm(large_elements_limit=0)
    callees = re.findall(r"\bcall @(\S+?)\(", text)
    # XLA starts independent calls in an order of its own in each process, and nothing tells them apart.
    if text.count(tickets.MESH_TARGET) > 1 or (tickets.MESH_TARGET in text and _repeats(text, callees)):
        raise UnsupportedError(
            "across processes, a jax.jit can hold only one call of hloom.jit: "
            "put hloom.jit around the whole, or set JAX_PLATFORMS=hloom"
        )


def _repeats(text: str, callees: list[str]) -> bool:
    """Whether the function that holds the sharded call, or one that leads to it, is called twice."""
    functions, needle = text.split("func.func ")[1:], tickets.MESH_TARGET
    while holder := next((function for function in functions if needle in function), None):
        name = re.findall(r"@(\S+?)\(", holder)[0]
        if callees.count(name) > 1:
            return True
        needle = f"call @{name}("
    return False


@contextmanager
def joined(world: World, device: int, program: bytes) -> Iterator[Transport]:
    """For one call, with the ranks numbered as the mesh has them. A failure within it ends the job."""
    with _lock:
        programs, devices = zip(*world.told((program, device)))
        if len(set(programs)) > 1:
            raise InvalidError("the processes call different programs; all must make the same calls in turn")
        with world.communicating():
            yield world.renumbered(devices)
