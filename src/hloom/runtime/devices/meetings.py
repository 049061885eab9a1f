"""How the devices of one process find one another and keep in step, as native routines.

Each run of a sharded program is a `Meeting`, with a `Seat` for each device. A `Hall` lists the meetings that
fail together, and its one mutex guards them all. No device waits for what cannot come.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

from hloom.runtime.routines.numbers import Number
from hloom.runtime.routines.structs import WORD, Room, Struct, Word, Words
from hloom.runtime.routines.writer import Variable, Writer
from hloom.runtime.status import ABANDONED

FAILURES_KEPT = 64
STUCK = -1
"""What `meet` gives one device, when all are waiting or done."""
_FREE, _ARRIVING, _LEAVING = 0, -2, -3
_PATIENCE = 200_000
"""Nanoseconds for which a device yields its core, before it sleeps."""


class Hall(Struct):
    mutex = Room(8)
    first = Word()
    failure_count = Word()
    failed_runs = Room(FAILURES_KEPT)


class Meeting(Struct):
    """Its seats follow it."""

    next = Word()
    hall = Word()
    run = Word()
    site = Word()
    devices = Word()
    absent = Word()
    unfinished = Word()
    blocked = Word()
    has_failed = Word()

    def seat(self, device: Number) -> Seat:
        return Seat.nth(self.at + self.size * WORD, device)


class Seat(Struct):
    device = Word()
    meeting = Word()
    """Null until the device has come."""
    state = Word()
    party = Word()
    awaited = Word()
    """For a device that is stuck: one that does not come."""
    operands = Word()
    results = Word()
    """The tables of the collective that the device is in."""
    condition = Room(9)


class Party(Struct):
    """The devices that wait for one another in a collective. They follow it, in their group's order."""

    count = Word()

    def member(self, place: Number) -> Number:
        return Words(self.at)[place + self.size]


@contextmanager
def _locked(w: Writer, hall: Hall) -> Iterator[None]:
    """Nobody holds the mutex for as long as it takes to wake a thread."""
    with w.loop():
        w.go_on_if(w.call("pthread_mutex_trylock", hall.mutex).low.differs(0))
        w.call("sched_yield")
    yield
    w.call("pthread_mutex_unlock", hall.mutex)


@contextmanager
def patiently(w: Writer, nanoseconds: int) -> Iterator[None]:
    """A loop that gives its core to others between trips, and ends after so long."""
    clock, deadline = Words(w.stack(2)), Variable(w.integer(0))
    with w.loop():
        yield
        w.call("sched_yield")
        w.call("clock_gettime", time.CLOCK_MONOTONIC, clock.at)
        now = clock[0] * 10**9 + clock[1]
        deadline.now = deadline.now.where(deadline.now > 0, now + nanoseconds)
        w.go_on_if(now < deadline.now)


def _release(w: Writer, seat: Seat, state: int) -> None:
    seat.party, seat.state = 0, state
    w.call("pthread_cond_signal", seat.condition)


def _note_missing(w: Writer, meeting: Meeting, seat: Seat) -> None:
    """The first member of the seat's party that is not waiting with it, or else -1."""
    party, seat.awaited = Party(seat.party), -1
    for place in w.range(0, party.count):
        other = meeting.seat(party.member(place))
        with w.when(other.party.differs(party.at) | other.state.differs(seat.state)):
            seat.awaited = party.member(place)
        w.go_on_if(seat.awaited < 0)


def _end_if_stuck(w: Writer, meeting: Meeting) -> None:
    for device in w.range(0, meeting.devices.where(meeting.blocked.equals(meeting.unfinished), 0)):
        seat = meeting.seat(device)
        is_waiting = seat.state.equals(_ARRIVING)
        with w.when(is_waiting):
            _note_missing(w, meeting, seat)
            meeting.blocked -= 1
            _release(w, seat, STUCK)
        w.go_on_if(~is_waiting)


@contextmanager
def _each_meeting(w: Writer, hall: Hall) -> Iterator[Meeting]:
    """Oldest first. One that the body leaves with no unfinished device is freed."""
    link = Variable(hall.at + vars(Hall)["first"].index * WORD)
    with w.loop():
        meeting = Meeting(Words(link.now)[0])
        w.go_on_if(meeting.at.differs(0))
        yield meeting
        is_over = meeting.unfinished.equals(0)
        with w.when(is_over):
            Words(link.now)[0] = meeting.next
            for device in w.range(0, meeting.devices):
                w.call("pthread_cond_destroy", meeting.seat(device).condition)
            w.call("free", meeting.at)
        link.now = link.now.where(is_over, meeting.at)


def open_hall(w: Writer, hall: Hall) -> None:
    w.call("pthread_mutex_init", hall.mutex, 0)


def _open_meeting(w: Writer, hall: Hall, run: Number, site: Number, devices: Number) -> Number:
    meeting = Meeting(w.call("calloc", devices * Seat.size + Meeting.size, WORD))
    with w.when(meeting.at.differs(0)):
        meeting.hall, meeting.run, meeting.site = hall.at, run, site
        meeting.devices = meeting.absent = meeting.unfinished = devices
        for device in w.range(0, devices):
            w.call("pthread_cond_init", meeting.seat(device).condition, 0)
    return meeting.at


def join(w: Writer, hall: Hall, run: Number, site: Number, device: Number, devices: Number) -> Number:
    """A seat in the oldest meeting of this run and site that lacks the device. Null if the run has failed."""
    found, last, has_failed = Variable(w.integer(0)), Variable(w.integer(0)), Variable(run.differs(run))
    with _locked(w, hall):
        for n in w.range(0, hall.failure_count.apply("smin", FAILURES_KEPT)):
            has_failed.now |= Words(hall.failed_runs)[n].equals(run)
        with w.when(~has_failed.now):
            with _each_meeting(w, hall) as each:
                with w.when(each.run.equals(run) & each.site.equals(site) & (each.absent > 0)):
                    found.now = each.at.where(each.seat(device).meeting.equals(0), 0)
                w.go_on_if(found.now.equals(0))
                last.now = each.at
            with w.when(found.now.equals(0)):
                found.now = _open_meeting(w, hall, run, site, devices)
                with w.when(last.now.equals(0)):
                    hall.first = found.now
                with w.when(last.now.differs(0)):
                    Meeting(last.now).next = found.now
        meeting = Meeting(found.now)
        seat = meeting.seat(device)
        with w.when(meeting.at.differs(0)):
            seat.device, seat.meeting = device, meeting.at
            meeting.absent -= 1
    return seat.at.where(meeting.at.differs(0), 0)


def leave(w: Writer, seat: Seat) -> None:
    own = Meeting(seat.meeting)
    hall = Hall(own.hall)
    with _locked(w, hall), _each_meeting(w, hall) as meeting, w.when(meeting.at.equals(own.at)):
        meeting.unfinished -= 1
        _end_if_stuck(w, meeting)


def abandon(w: Writer, hall: Hall, run: Number) -> None:
    """Ends every device of the run at its next collective, and lets no more join."""
    with _locked(w, hall):
        Words(hall.failed_runs)[hall.failure_count & (FAILURES_KEPT - 1)] = run
        hall.failure_count += 1
        with _each_meeting(w, hall) as meeting, w.when(meeting.run.equals(run)):
            meeting.unfinished -= meeting.absent
            meeting.absent, meeting.blocked, meeting.has_failed = 0, 0, 1
            for device in w.range(0, meeting.devices):
                with w.when(meeting.seat(device).state.equals(_ARRIVING)):
                    _release(w, meeting.seat(device), ABANDONED)


def meet(w: Writer, seat: Seat, party: Party, is_leaving: Number) -> Number:
    """A barrier, which gives 0, `ABANDONED` or `STUCK`.

    A party that has met is sure to meet again to leave. Nothing ends that wait, since until then the others
    may be using this device's buffers.
    """
    meeting, state = Meeting(seat.meeting), w.integer(_LEAVING).where(is_leaving > 0, _ARRIVING)
    hall, arrives = Hall(meeting.hall), 1 - is_leaving
    with _locked(w, hall):
        is_refused = (meeting.has_failed & arrives) > 0
        seat.state = w.integer(ABANDONED).where(is_refused, state)
        with w.when(~is_refused):
            seat.party = party.at
            meeting.blocked += arrives
            _note_missing(w, meeting, seat)
            with w.when(seat.awaited < 0):
                meeting.blocked -= party.count * arrives
                for place in w.range(0, party.count):
                    _release(w, meeting.seat(party.member(place)), _FREE)
            _end_if_stuck(w, meeting)
    with patiently(w, _PATIENCE), w.when(seat.state.differs(state)):
        w.give(seat.state)
    with _locked(w, hall), w.loop():
        w.go_on_if(seat.state.equals(state))
        w.call("pthread_cond_wait", seat.condition, hall.mutex)
    return seat.state
