"""What an instruction costs by itself, before any fusion: the least that its definition asks for."""

from __future__ import annotations

import re
from collections import defaultdict
from weakref import WeakKeyDictionary

from hloom import ops
from hloom.analysis.counters import trip_count
from hloom.ir import Computation, Instruction
from hloom.ops.asynchronous import work_of
from hloom.ops.elementwise import FUNCTIONS
from hloom.records import record


@record
class Cost:
    """A multiply-add is two flops. A complex operation counts as a real one does."""

    flops: int = 0
    transcendentals: int = 0
    bytes_read: int = 0
    bytes_written: int = 0

    def __add__(self, other: Cost) -> Cost:
        return Cost(
            self.flops + other.flops,
            self.transcendentals + other.transcendentals,
            self.bytes_read + other.bytes_read,
            self.bytes_written + other.bytes_written,
        )

    def __mul__(self, times: int) -> Cost:
        return Cost(*(times * amount for amount in vars(self).values()))


_KNOWN_TRIPS = re.compile(r"known_?trip_?count\W+n\W+(\d{1,19})", re.IGNORECASE)
_totals: WeakKeyDictionary[Computation, Cost] = WeakKeyDictionary()


def total_cost(computation: Computation) -> Cost:
    """The cost of one run of a computation, with all that it calls."""
    if computation not in _totals:
        alike: dict[object, list[Instruction]] = defaultdict(list)
        for each in computation.instructions:
            key = (
                (each.op.key, id(each.shape), *[id(x.shape) for x in each.operands])
                if each.op.PLAIN
                else each
            )
            alike[key].append(each)
        _totals[computation] = sum((cost_of(each[0]) * len(each) for each in alike.values()), Cost())
    return _totals[computation]


def cost_of(instruction: Instruction) -> Cost:
    """The cost of a verified instruction, with all that it calls.

    A loop whose trips are not known counts as one trip, and a conditional as its costliest branch.
    """
    op = instruction.op
    if op.FREE:
        return Cost()
    match op:
        case ops.AsyncStart():
            return cost_of(work_of(instruction))
        case ops.Call():
            return total_cost(op.to_apply)
        case ops.While():
            known = stated_trips(instruction)
            trips = 1 if known is None else known
            return total_cost(op.body) * trips + total_cost(op.condition) * (trips + 1)
        case ops.Conditional():
            return Cost(*map(max, zip(*(vars(total_cost(branch)).values() for branch in op.branches))))
    read, written = _fusion_traffic(op.calls) if isinstance(op, ops.Fusion) else _traffic(instruction)
    work = arithmetic_of(instruction)
    return Cost(work.flops, work.transcendentals, read, written)


def stated_trips(loop: Instruction) -> int | None:
    """XLA's passes hide a counter in fusions and copies, but note the trips. Only costs trust that."""
    trips = trip_count(loop)
    noted = _KNOWN_TRIPS.search(dict(loop.verbatim).get("backend_config", "")) if trips is None else None
    return int(noted[1]) if noted else trips


def _traffic(instruction: Instruction) -> tuple[int, int]:
    read = sum(_bytes_read(instruction, position) for position in range(len(instruction.operands)))
    return read, _bytes_written(instruction)


def _bytes_read(instruction: Instruction, position: int) -> int:
    """Indexed ops touch only their slices: the rest of the operand stays where it is."""
    op, operands = instruction.op, instruction.operands
    if op.VIEW:
        return min(operands[0].shape.bytes, instruction.shape.bytes)
    if position == 0 and isinstance(op, ops.Gather | ops.DynamicSlice):
        return instruction.shape.bytes
    if position == 0 and isinstance(op, ops.DynamicUpdateSlice):
        return 0
    if isinstance(op, ops.Scatter) and position < len(operands) // 2:
        return operands[len(operands) // 2 + 1 + position].shape.bytes
    return operands[position].shape.bytes


def _bytes_written(instruction: Instruction) -> int:
    op, operands = instruction.op, instruction.operands
    if isinstance(op, ops.DynamicUpdateSlice):
        return operands[1].shape.bytes
    if isinstance(op, ops.Scatter):
        return sum(update.shape.bytes for update in operands[len(operands) // 2 + 1 :])
    return instruction.shape.bytes


def _fusion_traffic(fused: Computation) -> tuple[int, int]:
    """Only parameters are read, each once at most, and only results are written."""
    read = dict.fromkeys(fused.parameters, 0)
    for user in fused.instructions:
        for position, operand in enumerate(user.operands):
            if operand in read:
                read[operand] = min(read[operand] + _bytes_read(user, position), operand.shape.bytes)
    results = fused.root.operands if isinstance(fused.root.op, ops.Tuple) else [fused.root]
    return sum(read.values()), sum(map(_bytes_written, results))


def arithmetic_of(instruction: Instruction) -> Cost:
    """The flops and transcendentals of an op that is no call and no control flow."""
    op, shapes = instruction.op, [operand.shape for operand in instruction.operands]
    leaves = instruction.shape.leaves()
    size = leaves[0].size if leaves else 0
    if isinstance(op, ops.Elementwise) and FUNCTIONS[op.function].transcendental:
        return Cost(transcendentals=size)
    own = Cost(op.flops(shapes, size))
    return own if op.PLAIN else sum((total_cost(callee) * n for callee, n in op.runs(shapes, size)), own)
