"""Each instruction's part in the cost of one call of a program."""

from __future__ import annotations

from collections import Counter

from hloom import ops
from hloom.analysis.cost import Cost, cost_of, stated_trips, total_cost
from hloom.ir import Computation, Instruction, Module
from hloom.ops.asynchronous import work_of
from hloom.ops.custom import plain_op
from hloom.records import record
from hloom.spmd.annotations import is_border, is_group_hint, is_hint
from hloom.views.text import amount


@record
class Entry:
    instruction: Instruction
    computation: Computation
    runs: int
    cost: Cost
    """Of all its runs, with all that it calls."""
    share: float
    """Of the whole program's weight."""
    is_own: bool
    """False where other entries count the same work: for control flow, and inside fusions and combiners."""


def weight(cost: Cost) -> int:
    """Ranks costs, roughly by time: a byte moved is worth four flops, and a transcendental sixteen."""
    return 4 * (cost.bytes_read + cost.bytes_written) + cost.flops + 16 * cost.transcendentals


def in_words(cost: Cost) -> list[tuple[str, str]]:
    return [
        ("flops", amount(cost.flops)),
        ("transcendentals", amount(cost.transcendentals)),
        ("read", amount(cost.bytes_read, "B")),
        ("written", amount(cost.bytes_written, "B")),
    ]


def _is_unknown(instruction: Instruction) -> bool:
    op = work_of(instruction).op
    if not isinstance(op, ops.CustomCall):
        return isinstance(op, ops.Opaque)
    if plain_op(instruction) or is_hint(instruction) or is_group_hint(op) or is_border(op):
        return False
    return op.known_flops([operand.shape for operand in instruction.operands]) is None


class Ledger:
    """A loop whose trips are not known counts as one trip, and each branch as if it were taken."""

    def __init__(self, module: Module) -> None:
        computations = module.computations()
        for computation in computations:  # callees first, so that none recurses
            self.total = total_cost(computation)
        self.trips: dict[Instruction, int | None] = {}
        self.entries: dict[Instruction, Entry] = {}
        self.unknown: list[Instruction] = []
        """Those whose arithmetic is not known, and of which only the bytes are counted."""
        inner: set[Computation] = set()
        runs, whole = Counter({module.entry: 1}), weight(self.total) or 1
        for computation in reversed(computations):
            times = runs[computation]
            for instruction in computation.instructions:
                op, cost = instruction.op, cost_of(instruction) * times
                delegates = op.CONTROL or isinstance(op, ops.Call)
                is_own = computation not in inner and not delegates
                self.entries[instruction] = Entry(
                    instruction, computation, times, cost, weight(cost) / whole, is_own
                )
                if _is_unknown(instruction):
                    self.unknown.append(instruction)
                if isinstance(op, ops.While):
                    trips = self.trips[instruction] = stated_trips(instruction)
                    runs[op.body] += times * (1 if trips is None else trips)
                    runs[op.condition] += times * (2 if trips is None else trips + 1)
                elif delegates or isinstance(op, ops.Fusion):
                    for callee in op.called:
                        runs[callee] += times
                if computation in inner or not delegates:
                    inner.update(op.called)

    def costliest(self) -> list[Entry]:
        return sorted(self.entries.values(), key=lambda entry: -weight(entry.cost))
