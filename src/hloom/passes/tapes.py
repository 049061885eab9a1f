"""Tapes: arrays in a loop's state of which each trip writes the next row, as `scan` stacks its results."""

from __future__ import annotations

from hloom import ops
from hloom.ir import Instruction
from hloom.ops.induction import Counter, counters, state_index, trip_count
from hloom.passes.algebra import function_of
from hloom.passes.folding import splat_of


def tapes_of(loop: Instruction) -> dict[int, Instruction]:
    """The write for each place in the state whose every row is written once."""
    assert isinstance(loop.op, ops.While)
    writes, trips, known = {}, trip_count(loop), counters(loop)
    for slot, write in enumerate(loop.op.body.root.operands):
        if (
            type(write.op) is ops.DynamicUpdateSlice
            and state_index(write.operands[0]) == slot
            and write.shape.dims
        ):
            (rows, *dims), (_, row, position, *_) = write.shape.dims, write.operands
            is_row = row.shape.dims == (1, *dims) and rows == trips
            if is_row and _progression(position, known) in ((0, 1), (rows - 1, -1)):
                writes[slot] = write
    return writes


def unread_tapes(loop: Instruction) -> set[int]:
    """The tapes whose first contents cannot matter."""
    assert isinstance(loop.op, ops.While)
    body, writes = loop.op.body, tapes_of(loop)
    if not writes:
        return set()
    users, tested = body.users(), {state_index(each) for each in loop.op.condition.instructions}
    return {
        slot
        for slot, write in writes.items()
        if slot not in tested
        and users[write.operands[0]] == [write]
        and users[write] == [body.root]
        and body.root.operands.count(write) == 1
    }


def _progression(value: Instruction, known: dict[int, Counter]) -> tuple[int, int] | None:
    """The first value and the step of a counter plus or minus constants."""
    offset, sign = 0, 1
    while function_of(value) in ("add", "subtract"):
        (left, right), direction = value.operands, 1 if function_of(value) == "add" else -1
        if splat_of(right) is not None:
            value, offset = left, offset + sign * direction * splat_of(right)
        elif splat_of(left) is not None:
            value, offset, sign = right, offset + sign * splat_of(left), sign * direction
        else:
            return None
    slot = state_index(value)
    counter = None if slot is None else known.get(slot)
    return (offset + sign * counter.start, sign * counter.step) if counter else None
