"""Starts the devices of an XLA program in a sharded call, with no Python on the way if all come in time.

XLA starts independent calls in any order, which differs between devices. So a device waits on XLA's thread
only for a moment, since that thread may be the one to start the call that the others are in. After that it
moves to a thread of hloom's.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

from hloom.backend.objects import Code, once
from hloom.errors import UnsupportedError
from hloom.jax import handler
from hloom.runtime.calls.callbacks import Callback
from hloom.runtime.devices.meetings import Meeting, Seat, join, leave, patiently
from hloom.runtime.devices.rendezvous import SEAT_KEY, Rendezvous
from hloom.runtime.executable import Executable
from hloom.runtime.ordinal import as_ordinal, current_ordinal
from hloom.runtime.routines.numbers import Number
from hloom.runtime.routines.structs import WORD, Struct, Word, Words
from hloom.runtime.routines.writer import Integer, Variable, Writer, native
from hloom.runtime.status import ABANDONED, error_of

_PATIENCE = 1_000_000
"""In nanoseconds."""
Job = Callable[[], None]


class _Door(Struct):
    hall = Word()
    devices = Word()
    """Zero if they need not meet."""
    argument_count = Word()
    """The device's number follows the program's own arguments."""
    run = Word()
    handle = Word()
    seat_key = Word()
    site_type = Word()
    python = Word()
    fail = Word()
    defer = Word()
    """The states of two `Callback`s."""


def _ask(w: Writer, frame: Words, function: int, *fields: Integer) -> Number:
    """A function of XLA's API, about the call that the frame stands for."""
    asked = Words(w.stack(len(fields) + 4))
    for n, word in enumerate((WORD * (len(fields) + 4), 0, frame[3], *fields, 0)):
        asked[n] = word
    w.call(Words(frame[2])[function], asked.at)
    return asked[len(fields) + 3]


def run_device(w: Writer, door: _Door, seat: Seat, run: Number, arguments: Number, results: Number) -> Number:
    outer = w.call("pthread_getspecific", door.seat_key)
    w.call("pthread_setspecific", door.seat_key, seat.at)
    status = w.call(door.run, door.handle, arguments, results).low
    w.call("pthread_setspecific", door.seat_key, outer)
    return _finished(w, door, seat, run, status)


def _finished(w: Writer, door: _Door, seat: Seat, run: Number, status: Number) -> Number:
    reported = Variable(status)
    with w.when(status.differs(0)):
        reported.now = w.call(door.python, door.fail, run, status, 0).low
    with w.when(seat.meeting.differs(0)):
        w.call(leave, seat.at)
    return reported.now


def enter(w: Writer, door: _Door, arguments: Words, results: Number, frame: Words) -> Number:
    """All devices see the same run in one execution of the XLA program, and the same site in one call."""
    alone, run = Seat(w.stack(Seat.size)), _ask(w, frame, handler.RUN_ID)
    alone.device, alone.meeting = run.narrowed.loaded_from(arguments[door.argument_count].pointer).low, 0
    with w.when(door.devices.equals(0)):
        w.give(w.call(run_device, door.at, alone.at, run, arguments.at, results))
    site = _ask(w, frame, handler.GET_STATE, handler.INSTANTIATE, door.site_type)
    seat = Seat(w.call(join, door.hall, run, site, alone.device, door.devices))
    with w.when(seat.at.equals(0)):
        w.give(_finished(w, door, alone, run, w.integer(ABANDONED)))
    with patiently(w, _PATIENCE), w.when(Meeting(seat.meeting).absent.equals(0)):
        w.give(w.call(run_device, door.at, seat.at, run, arguments.at, results))
    rest = Words(w.stack(3))
    rest[0], rest[1], rest[2] = run, arguments.at, results
    status = w.call(door.python, door.defer, seat.at, rest.at, frame.at).low
    with w.when(status.differs(0)):
        w.give(_finished(w, door, seat, run, status))
    return status


@once
def _routines() -> Code:
    return native(enter, run_device, join, leave)


_RUN_DEVICE = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 3, ctypes.c_char_p, ctypes.c_char_p)


class Entrance:
    """For `handler.Record.point_at`. All calls in one XLA program share a rendezvous, to fail together."""

    def __init__(self, local: Executable, rendezvous: Rendezvous, devices: int) -> None:
        """`devices` is 0 if the program has no collectives."""
        self._local, self._rendezvous = local, rendezvous
        self._callbacks = fail, defer = Callback(self._fail, 2), Callback(self._defer, 3)
        run, handle = local.native
        self._door = _Door.packed(
            hall=rendezvous.address, devices=devices, argument_count=len(local.signature.arguments),
            run=run, handle=handle, seat_key=SEAT_KEY.value, site_type=handler.site_type(),
            python=fail.call, fail=fail.state, defer=defer.state,
        )  # fmt: skip
        self.call, self.state = _routines()["enter"], ctypes.addressof(self._door)

    def _fail(self, run: int, status: int) -> None:
        """XLA starts nothing more on a device that has failed, so no call of this run may wait for it."""
        raise self._rendezvous.fail(run, error_of(status))

    def _defer(self, seat: int, rest: int, frame: int) -> None:
        run, *addresses = (ctypes.c_int64 * 3).from_address(rest)
        counts = len(self._local.signature.arguments), len(self._local.signature.results)
        tables = [ctypes.string_at(at, WORD * count) for at, count in zip(addresses, counts)]  # off the stack
        call, ordinal, post = handler.Call(frame), current_ordinal(), idle_thread()

        def work() -> None:
            with as_ordinal(ordinal):
                status = _RUN_DEVICE(_routines()["run_device"])(self.state, seat, run, *tables)
            call.finish(error_of(status) if status else None)

        call.defer()
        post(work)


_idle: list[SimpleQueue[Job]] = []
os.register_at_fork(after_in_child=_idle.clear)


def idle_thread() -> Callable[[Job], None]:
    """Takes one job, which never waits behind another. No pool of a fixed size can promise that."""
    try:
        return _idle.pop().put
    except IndexError:
        jobs: SimpleQueue[Job] = SimpleQueue()
    try:
        threading.Thread(target=_serve, args=(jobs,), name="hloom device", daemon=True).start()
    except RuntimeError:
        raise UnsupportedError("this process cannot start a thread for one more device") from None
    return jobs.put


def _serve(jobs: SimpleQueue[Job]) -> None:
    while True:
        jobs.get()()
        _idle.append(jobs)
