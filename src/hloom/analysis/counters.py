"""Induction variables: state that a loop moves by a constant step, how far it gets, and so how many trips."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from hloom.analysis import intervals
from hloom.analysis.intervals import Interval
from hloom.analysis.ranges import Ranges, range_of, type_range
from hloom.ir import Computation, ElementType, Instruction, Parameter, post_order
from hloom.ops import Broadcast, Compare, Constant, GetTupleElement, Tuple, While
from hloom.records import record

_MIRRORED = {"LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE", "NE": "NE", "EQ": "EQ"}


@record
class Counter:
    """On trip t it is start + t * step, wrapped to its type."""

    start: int
    step: int
    type: ElementType

    def span(self, trips: int) -> Interval | None:
        """The least and greatest value that the body sees in so many trips; None if it sees a wrap."""
        return _swept((self.start, self.start), self.step, trips, self.type)


def _swept(start: Interval, step: int, trips: int, type: ElementType) -> Interval | None:
    moved = max(trips - 1, 0) * step
    return intervals.within((start[0] + min(moved, 0), start[1] + max(moved, 0)), type_range(type))


def state_index(value: Instruction) -> int | None:
    """Which element of the loop's state this is, if it is one."""
    if isinstance(value.op, GetTupleElement) and isinstance(value.operands[0].op, Parameter):
        return value.op.index
    return None


def unchanged_state(body: Computation) -> set[int]:
    following = body.root.operands if isinstance(body.root.op, Tuple) else ()
    return {index for index, value in enumerate(following) if state_index(value) == index}


def _integer(value: Instruction) -> int | None:
    """The one number in an integer constant, or in a broadcast of one."""
    op = (value.operands[0] if isinstance(value.op, Broadcast) else value).op
    if not isinstance(op, Constant) or not value.shape.type.is_integer:
        return None
    return int(op.value) if isinstance(op.value, np.ndarray | np.generic) and not op.value.ndim else None


def _affine(value: Instruction) -> tuple[Instruction, int, int]:
    """(x, sign, offset), such that the value is sign * x + offset, wrapped to its type."""
    sign, offset = 1, 0
    while value.op.opcode in ("add", "subtract"):
        (left, right), direction = value.operands, 1 if value.op.opcode == "add" else -1
        if (number := _integer(right)) is not None:
            value, offset = left, offset + sign * direction * number
        elif (number := _integer(left)) is not None:
            value, offset, sign = right, offset + sign * number, sign * direction
        else:
            break
    return value, sign, offset


def _steps(loop: Instruction) -> dict[int, int]:
    """By place in the state, for integers of any shape. What the body leaves alone has the step 0."""
    assert isinstance(loop.op, While)
    root, found = loop.op.body.root, {}
    if isinstance(loop.operands[0].op, Tuple) and isinstance(root.op, Tuple):
        for index, new in enumerate(root.operands):
            old, sign, step = _affine(new)
            if new.shape.type.is_integer and sign == 1 and state_index(old) == index:
                found[index] = step
    return found


def counters(loop: Instruction) -> dict[int, Counter]:
    """The scalars that also start at a constant, by their place in the state."""
    initial = loop.operands[0].operands
    return {
        index: Counter(start, step, initial[index].shape.type)
        for index, step in _steps(loop).items()
        if not initial[index].shape.dims and (start := _integer(initial[index])) is not None
    }


def progression(value: Instruction, known: dict[int, Counter]) -> Counter | None:
    """A value of the body that is a counter plus or minus constants, as a counter."""
    core, sign, offset = _affine(value)
    index = state_index(core)
    if index is None or index not in known:
        return None
    return replace(known[index], start=sign * known[index].start + offset, step=sign * known[index].step)


def spans(loop: Instruction, outside: Ranges) -> dict[int, Interval]:
    """The values that the body sees of each integer that it steps, unless that may wrap.

    `outside` is what is known in the computation that holds the loop.
    """
    trips, ceilings, found = most_trips(loop), _ceilings(loop, outside), {}
    for index, step in _steps(loop).items():
        if not step:
            continue
        first = loop.operands[0].operands[index]
        start, type = range_of(first, outside), first.shape.type
        span = None if trips is None else _swept(start, step, trips, type)
        # A counter that passed its test cannot wrap in the next step, and so never falls below its start.
        if index in ceilings and step > 0 and start[0] <= ceilings[index] <= type_range(type)[1] - step:
            span = start[0], min(span[1], ceilings[index]) if span else ceilings[index]
        if span:
            found[index] = span
    return found


def _ceilings(loop: Instruction, outside: Ranges) -> dict[int, int]:
    """The greatest value of a place in the state that passes the condition."""
    assert isinstance(loop.op, While)
    fixed, found = unchanged_state(loop.op.body), {}
    for test in _conjuncts(loop.op.condition) if isinstance(loop.operands[0].op, Tuple) else ():
        if test.op == Compare("LT") and test.operands[0].shape.type.is_integer:
            index, slot = map(state_index, test.operands)
            limit = (
                loop.operands[0].operands[slot] if slot is not None and slot in fixed else test.operands[1]
            )
            if index is not None:
                found[index] = range_of(limit, outside)[1] - 1
    return found


def trip_count(loop: Instruction) -> int | None:
    """How often a `while` runs its body, where that can be told."""
    assert isinstance(loop.op, While)
    return _trips(loop.op.condition.root, counters(loop))


def most_trips(loop: Instruction) -> int | None:
    """A bound on the trips: the condition may be a counter's test and something else."""
    assert isinstance(loop.op, While)
    known = counters(loop)
    bounds = [_trips(test, known) for test in _conjuncts(loop.op.condition)]
    return min((bound for bound in bounds if bound is not None), default=None)


def _conjuncts(condition: Computation) -> list[Instruction]:
    return post_order([condition.root], lambda test: test.operands if test.op.opcode == "and" else ())


def _trips(test: Instruction, known: dict[int, Counter]) -> int | None:
    if not isinstance(test.op, Compare):
        return None

    def side(value: Instruction) -> Counter | None:
        fixed = _integer(value)
        return progression(value, known) if fixed is None else Counter(fixed, 0, value.shape.type)

    (moving, limit), direction = map(side, test.operands), test.op.direction
    if moving and limit and limit.step:
        moving, limit, direction = limit, moving, _MIRRORED[direction]
    if not moving or not limit or limit.step or not limit.span(1):
        return None
    gap, step = limit.start - moving.start, moving.step
    if direction in ("GT", "GE"):
        gap, step = -gap, -step
    if direction == "EQ":
        trips = 0 if gap else 1 if step else None
    elif direction == "NE":
        trips = 0 if not gap else gap // step if step and gap % step == 0 and gap // step > 0 else None
    else:
        gap += direction in ("LE", "GE")
        trips = 0 if gap <= 0 else -(-gap // step) if step > 0 else None
    # The condition also sees the value after the last trip.
    return trips if trips is not None and moving.span(trips + 1) else None
