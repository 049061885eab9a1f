"""Collectives among the threads of one process, as native routines with the signature of an external call.

A party meets, each member reads what it needs straight from the others' buffers, and the party meets again.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from hloom.runtime.devices.meetings import STUCK, Meeting, Party, Seat, meet
from hloom.runtime.routines.numbers import Number
from hloom.runtime.routines.structs import WORD, Struct, Word, Words
from hloom.runtime.routines.writer import Variable, Writer

CHUNK_BYTES = 16 << 10
"""What a combiner takes at a time."""


class Plan(Struct):
    """Of one collective, for all devices."""

    seat_key = Word()
    """For `pthread_getspecific`."""
    roles = Word()
    array_count = Word()
    arrays = Word()
    combine = Word()
    combine_state = Word()
    complain = Word()
    complain_state = Word()
    """A `Callback` that is given a device that is stuck, and one that it waits for."""


class Role(Struct):
    """Of one device."""

    party = Word()
    place = Word()
    """In its party; or for `shift` the device that it reads from, which is -1 for none."""


class Share(Struct):
    """The part of an operand that goes to one member: `rows` runs of `run` bytes."""

    rows = Word()
    run = Word()
    stride = Word()
    step = Word()
    """From one member's part to the next one's. Zero if all get the same."""


class _Visit:
    def __init__(self, w: Writer, plan: Plan) -> None:
        self.seat = Seat(w.call("pthread_getspecific", plan.seat_key))
        role = Role.nth(plan.roles, self.seat.device)
        self.party, self.place, self.meeting = Party(role.party), role.place, Meeting(self.seat.meeting)

    def peer(self, place: Number) -> Seat:
        return self.meeting.seat(self.party.member(place))


@contextmanager
def _together(w: Writer, plan: Plan, operands: Words, results: Words) -> Iterator[_Visit]:
    visit = _Visit(w, plan)
    seat = visit.seat
    seat.operands, seat.results = operands.at, results.at
    status = w.call(meet, seat.at, visit.party.at, 0)
    with w.when(status.equals(STUCK)):
        w.give(w.call(plan.complain, plan.complain_state, seat.device, seat.awaited, 0))
    with w.when(status.differs(0)):
        w.give(status)
    yield visit
    w.call(meet, seat.at, visit.party.at, 1)


def _copy_rows(
    w: Writer, target: Number, to_next: Number, source: Number, share: Share, rows: Number
) -> None:
    run, stride = share.run, share.stride
    for size in (4, 8):  # a call for each would take longer than the copy
        for row in w.range(0, rows.where(run.equals(size), 0)):
            w.copy_bytes(target + row * to_next, source + row * stride, size)
    for row in w.range(0, rows.where(run.differs(4) & run.differs(8), 0)):
        w.copy_bytes(target + row * to_next, source + row * stride, run)


def gather(w: Writer, plan: Plan, operands: Words, results: Words) -> None:
    """All-gather and all-to-all: each row of a result has a run from each member."""
    with _together(w, plan, operands, results) as visit:
        count = visit.party.count
        for n in w.range(0, plan.array_count):
            share = Share.nth(plan.arrays, n)
            for place in w.range(0, count):
                source = Words(visit.peer(place).operands)[n] + visit.place * share.step
                _copy_rows(w, results[n] + place * share.run, count * share.run, source, share, share.rows)


def trade(w: Writer, plan: Plan, operands: Words, results: Words) -> None:
    """All-to-all with an operand and a result for each member."""
    with _together(w, plan, operands, results) as visit:
        for place in w.range(0, visit.party.count):
            source = Words(visit.peer(place).operands)[visit.place]
            w.copy_bytes(results[place], source, Share.nth(plan.arrays, place).run)


def shift(w: Writer, plan: Plan, operands: Words, results: Words) -> None:
    """Permute and broadcast."""
    with _together(w, plan, operands, results) as visit:
        for n in w.range(0, plan.array_count):
            size = Share.nth(plan.arrays, n).run
            with w.when(visit.place < 0):
                w.clear_bytes(results[n], size)
            with w.when(visit.place > -1):
                w.copy_bytes(results[n], Words(visit.meeting.seat(visit.place).operands)[n], size)


def chunk_of(w: Writer, part: Number, share: Share, first: Number, size: Number, room: Number) -> Number:
    """A whole chunk that begins with these bytes of a member's part: in place, or in `room`."""
    run, skipped = share.run, first / share.run
    within = first - skipped * run
    source = part + skipped * share.stride
    with w.when(within + CHUNK_BYTES < run + 1):
        w.give(source + within)
    head = size.apply("smin", run - within)
    w.copy_bytes(room, source + within, head)
    rows = (size - head) / run
    _copy_rows(w, room + head, run, source + share.stride, share, rows)
    done = head + rows * run
    w.copy_bytes(room + done, source + (rows + 1) * share.stride, size - done)
    return room


def fold(w: Writer, plan: Plan, operands: Words, results: Words) -> Number:
    """Reduce-scatter and all-reduce, in the order of the group. The second deals its chunks out."""
    first_room, next_room, *totals = (w.stack(CHUNK_BYTES // WORD) for _ in range(4))
    table, failure = Words(w.stack(3)), Variable(w.integer(0))
    for room in (first_room, next_room):
        w.clear_bytes(room, CHUNK_BYTES)
    with _together(w, plan, operands, results) as visit:
        count = visit.party.count
        for n in w.range(0, plan.array_count):
            share = Share.nth(plan.arrays, n)
            whole, is_shared = share.rows * share.run, share.step.equals(0)
            chunks = (whole + (CHUNK_BYTES - 1)) / CHUNK_BYTES
            start, stop = ((chunks * (visit.place + end) + n % count) / count for end in (0, 1))
            for chunk in w.range(start.where(is_shared, 0), stop.where(is_shared, chunks)):
                first = chunk * CHUNK_BYTES
                size = (whole - first).apply("smin", CHUNK_BYTES)
                for place in w.range(0, count):
                    part = Words(visit.peer(place).operands)[n] + visit.place * share.step
                    room = next_room.where(place > 0, first_room)
                    table[2] = table[1] = w.call(chunk_of, part, share.at, first, size, room)
                    with w.when(place > 0):
                        table[2] = totals[0].where((place & 1) > 0, totals[1])
                        status = w.call(plan.combine, plan.combine_state, table.at, table.at + 2 * WORD).low
                        failure.now = failure.now.where(failure.now.differs(0), status)
                    table[0] = table[2]
                for place in w.range(0, count):
                    with w.when(is_shared | place.equals(visit.place)):
                        w.copy_bytes(Words(visit.peer(place).results)[n] + first, table[0], size)
    return failure.now


def identify(w: Writer, plan: Plan, operands: Words, results: Words) -> None:
    """A device's number of one kind, which is its role's place."""
    device = Seat(w.call("pthread_getspecific", plan.seat_key)).device
    Role.nth(plan.roles, device).place.narrowed.store_at(results[0].pointer)
