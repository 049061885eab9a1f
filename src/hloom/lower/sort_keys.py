"""Lowers a sort: finds the keys that its comparator sorts by, and which operands need to move."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import permutations

from hloom import ops
from hloom.ir import Computation, Instruction
from hloom.loops.functions import Function, substitute
from hloom.loops.nodes import Buffer
from hloom.loops.program import Sort
from hloom.lower import scalar
from hloom.lower.combiners import function_of
from hloom.records import record


@record
class _Less:
    smaller: Instruction
    larger: Instruction
    total_order: bool

    def ties_if(self, test: Instruction) -> bool:
        return (
            isinstance(test.op, ops.Compare)
            and test.op.direction == "EQ"
            and test.op.total_order == self.total_order
            and set(test.operands) == {self.smaller, self.larger}
        )


def _less(test: Instruction) -> _Less | None:
    if not isinstance(test.op, ops.Compare) or test.op.direction not in ("LT", "GT"):
        return None
    smaller, larger = test.operands if test.op.direction == "LT" else reversed(test.operands)
    return _Less(smaller, larger, test.op.total_order)


def _tie_break(test: Instruction) -> tuple[_Less, Instruction] | None:
    """Takes apart `a < b or (a == b and rest)`, or `rest if a == b else a < b`."""
    if test.op.opcode == "select":
        tie, rest, decisive = test.operands
        if (less := _less(decisive)) and less.ties_if(tie):
            return less, rest
    if test.op.opcode == "or":
        for decisive, otherwise in permutations(test.operands):
            if (less := _less(decisive)) and otherwise.op.opcode == "and":
                for tie, rest in permutations(otherwise.operands):
                    if less.ties_if(tie):
                        return less, rest
    return None


def _levels(test: Instruction) -> list[_Less]:
    """The comparisons of a lexicographic order, major first; none if the test is anything else."""
    levels = []
    while found := _tie_break(test):
        levels.append(found[0])
        test = found[1]
    last = _less(test)
    return [*levels, last] if last else []


def key_of(comparator: Computation) -> Function | None:
    """From one element of each operand to unsigned integers that order as the comparator does, major first.

    Each comparison must have one function of the two elements on its sides. Where the comparator leaves the
    order open, as a plain `<` does for NaN, the keys settle it.
    """
    levels = _levels(comparator.root)
    if not levels or any(level.smaller.shape.type.is_complex for level in levels):
        return None
    root = ops.make(ops.Tuple(), *(side for level in levels for side in (level.smaller, level.larger)))
    sides = function_of(Computation.of(comparator.name, root, comparator.parameters))
    firsts, seconds = sides.parameters[::2], sides.parameters[1::2]
    keys = []
    for level, smaller, larger in zip(levels, sides.results[::2], sides.results[1::2]):
        ascending = smaller.free.issubset(firsts)
        first, second = (smaller, larger) if ascending else (larger, smaller)
        if (
            not first.free.issubset(firsts)
            or substitute([first], dict(zip(firsts, seconds)))[0] is not second
        ):
            return None
        type = level.smaller.shape.type
        key = scalar.order_key(first, type, level.total_order)
        keys.append(key if ascending else key ^ (1 << type.bits) - 1)
    return Function(firsts, tuple(keys))


def counts_places(operand: Instruction, user: Instruction) -> bool:
    """Whether the user is a sort, and each element of this operand is its own place in its row."""
    op, type = operand.op, operand.shape.type
    if not isinstance(user.op, ops.Sort) or not type.is_integer or type.bits < 8:
        return False
    along = user.op.dimension % operand.shape.rank
    if isinstance(op, ops.Broadcast) and along in op.dimensions:
        return operand.operands[0].op == ops.Iota(op.dimensions.index(along))
    return op == ops.Iota(along)


def sort_step(
    sort: Instruction,
    users: Sequence[Instruction],
    outputs: Sequence[Buffer],
    buffer_of: Callable[[Instruction], Buffer],
) -> Sort:
    """Leaves out the results that nothing uses, and never reads the iota of an argsort."""
    op, numbers = sort.op, range(len(outputs))
    assert isinstance(op, ops.Sort)
    less, key = function_of(op.to_apply), key_of(op.to_apply)
    picked = {user.op.index if isinstance(user.op, ops.GetTupleElement) else None for user in users}
    wanted = [n for n in numbers if n in picked or None in picked or not users]
    moved = [n for n in wanted if not counts_places(sort.operands[n], sort)]
    compared = [n for n in numbers if less.results[0].free & {*less.parameters[2 * n : 2 * n + 2]}]
    keyed = [n for n in numbers if key and any(key.parameters[n] in each.free for each in key.results)]
    read = sorted({*moved, *compared, *keyed}) or [0]
    return Sort(
        tuple(buffer_of(sort.operands[n]) for n in read),
        tuple(outputs[n] for n in wanted),
        sort.operands[0].shape.dims[op.dimension],
        tuple(read.index(n) if n in moved else None for n in wanted),
        Function(tuple(less.parameters[2 * n + side] for n in read for side in (0, 1)), less.results),
        key and Function(tuple(key.parameters[n] for n in read), key.results),
    )
