"""The cost model: rough cycles for a kernel, given which of its variables run in vector lanes."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from hloom.cpu.emit.interleaved import is_whole_record, lane_offsets, runs_of, window_starts, windows_of
from hloom.cpu.emit.memory import MOST_INTERLEAVED
from hloom.cpu.target import Target
from hloom.loops import prim
from hloom.loops.functions import extent_of, walk
from hloom.loops.index import stride_in
from hloom.loops.nodes import BOOL, CLOSED, INDEX, Buffer, Expr, Type
from hloom.loops.spaces import extent, power_of_two
from hloom.loops.statements import Store
from hloom.records import record

THREADED_CYCLES = 30_000
"""Less work than this stays on the calling thread..."""
THREADED_CYCLES_IN_LOOPS = 12_000
"""...unless a loop keeps the others awake."""
LEAST_WAKEFUL_TRIPS = 8
CACHE_BYTES = 1 << 20
"""What one core keeps close. Rows of larger arrays are prefetched."""
SHARED_CACHE_BYTES = 32 << 20
"""What the last cache can be expected to keep for a few cores."""
NEAREST_CACHE_BYTES = 32 << 10
MOST_PREPARED_BYTES = 4 << 20
"""A packed operand up to this size may be kept for all trips of a loop."""
PREFETCH_ROWS = 16
BYTES_A_CYCLE = 8
"""From beyond that cache."""

_ARITHMETIC = 0.5
_SLOW = {
    prim.DIV: 5.0,
    prim.REM: 8.0,
    prim.SQRT: 6.0,
    prim.FLOORDIV: 2.0,
    prim.FLOORMOD: 2.5,
}
_FREE = {prim.CONST, prim.VAR, prim.RESULT, prim.ASSUME, prim.BITCAST, prim.LOAD, prim.SUM}
_GATHERED_LANE = 0.9
_SCATTERED_LANE = 1.5
_ACROSS_LANES = 8.0
_NEIGHBOURS = 4.0
"""A vector's share in combining neighbouring lanes, for a fold that keeps its order."""
_CHAIN = 3.0
"""Each step of a scalar fold waits for the one before."""
_KERNEL = 30


@record
class Machine:
    """Where a kernel will run."""

    target: Target
    threads: int
    footprint: int = 0
    """The bytes of the program's arguments and results."""
    changing: Callable[[Buffer], bool] | None = None
    """In the body of a loop: whether that loop writes a buffer..."""
    trips: int = 1
    """...and how often it may run."""
    runs: int = 1
    """How often the kernel may run in all, by every loop around it."""

    @property
    def outside_loops(self) -> Machine:
        """For a kernel that leaves nothing to be done before a loop."""
        return replace(self, changing=None, trips=1)

    @property
    def reads_memory(self) -> bool:
        """Whether the program's arguments are too many to be still in a cache from its last call."""
        return self.footprint > SHARED_CACHE_BYTES // 2

    def is_fixed(self, value: Expr) -> bool:
        """Whether the value could be computed before the loop that the kernel stands in."""
        changing = self.changing
        return changing is not None and not any(
            e.op is prim.LOAD and changing(e.buffer) for e in walk([value])
        )

    def shares(self, cycles: float) -> bool:
        least = THREADED_CYCLES_IN_LOOPS if self.runs >= LEAST_WAKEFUL_TRIPS else THREADED_CYCLES
        return self.threads > 1 and cycles >= least


def native_lanes(nodes: Sequence[Expr], target: Target) -> int:
    """How many of the widest type in use fit one register; 1 if that type has no vectors."""
    widest = max((n.type.bytes for n in nodes if n.free and n.type not in (INDEX, BOOL)), default=1)
    if widest > 8 and not any(n.type is Type.U128 and n.op in (prim.MUL, prim.ADD) for n in nodes):
        widest = 8  # complex numbers, whose parts have a register each
    elif widest == 8:  # where most of the work is in `f32`, the rest takes two registers
        counts = Counter(n.type for n in nodes if n.free)
        widest = 4 if counts[Type.F32] > counts[Type.F64] + counts[Type.I64] else 8
    return 1 if widest > 8 else min(target.vector_bytes // widest, 32)


class Estimate:
    """For a kernel with loops in this order. Given the machine, it counts on packing what is worth it."""

    def __init__(
        self,
        nodes: Sequence[Expr],
        stores: Sequence[Store],
        lanes: int,
        order: Sequence[Expr],
        machine: Machine | None = None,
    ) -> None:
        self.lanes, self.size, self._stores, self._order, self._machine = (
            lanes,
            len(nodes),
            stores,
            order,
            machine,
        )
        self.folds = [each for each in nodes if each.op is prim.FOLD]
        self._loads = [each for each in nodes if each.op is prim.LOAD]
        self._windows = windows_of(self._loads)
        self._sharers = Counter(self._windows.values())
        self._around: dict[frozenset[Expr], frozenset[Expr]] = {}
        self.bytes = sum(
            min(each.buffer.size, extent_of(each.free)) * each.type.bytes for each in self._loads
        )
        self._arithmetic: dict[frozenset[Expr], float] = defaultdict(float)
        for each in nodes:
            if each.op not in _FREE:
                self._arithmetic[each.free] += _SLOW.get(each.op, _ARITHMETIC)

    def _loops_around(self, free: frozenset[Expr]) -> frozenset[Expr]:
        """A value is hoisted out of inner loops that it does not depend on, but not out of outer ones."""
        if free not in self._around:
            around = free
            for names, outside in (
                *((f.folding.variables, f.free) for f in self.folds),
                (self._order, CLOSED),
            ):
                if used := [n for n, each in enumerate(names) if each in around]:
                    around = around.union(names[: used[-1]], outside)
            self._around[free] = around
        return self._around[free]

    def _times(self, free: frozenset[Expr], vectors: frozenset[Expr]) -> int:
        loops = self._loops_around(free)
        return math.prod(
            -(-extent(each) // self.lanes) if each in vectors else extent(each) for each in loops
        )

    def _lanes_along(self, variable: Expr) -> int:
        return min(self.lanes, power_of_two(extent(variable)))

    def _storing(self, vectors: frozenset[Expr]) -> float:
        total, runs = 0.0, {name: runs_of(self._stores, name) for name in vectors}
        for store in self._stores:
            cost = 0.6
            for variable in store.position.free & vectors:
                stride, lanes = stride_in(store.position, variable) or 0, self._lanes_along(variable)
                fields = len(runs[variable].get(store, [store]))
                if stride == -1 or is_whole_record(fields, stride):
                    cost = 1.0 if stride == 1 else 2.0
                elif fields > 1:
                    cost = 1 + lanes * len(window_starts(fields, store.buffer.type, lanes)[1]) / fields
                else:
                    cost = 4 + lanes * _SCATTERED_LANE
            total += cost * self._times(store.position.free, vectors)
        return total

    def _loading(self, load: Expr, vectors: frozenset[Expr]) -> float:
        cost, (position,) = 0.6, load.args
        for variable in position.free & vectors:
            stride, lanes = stride_in(position, variable), self._lanes_along(variable)
            if stride is not None and -1 <= stride <= MOST_INTERLEAVED:
                cost = 1.0 if stride == 1 else 2.0
            elif (
                stride is None
                and extent(variable) <= lanes
                and lane_offsets(load, variable, range(extent(variable)))
            ):
                cost = 2.0
            elif load in self._windows:
                cost = (4 + lanes * (1.2 if stride is None else 0.6)) / self._sharers[self._windows[load]]
            else:
                cost = 4 + lanes * _GATHERED_LANE
        return cost * self._times(position.free, vectors)

    def _packing(self, load: Expr, vectors: frozenset[Expr]) -> float:
        """The cycles to make a copy that lanes can read in order, and to read it."""
        count = extent_of(load.free)
        if not self._machine or vectors.isdisjoint(load.free) or count * load.type.bytes > CACHE_BYTES:
            return math.inf
        trips = self._machine.trips if self._machine.is_fixed(load) else 1
        is_reused = trips > 1 or self._loops_around(load.free) != load.free
        return (count + _KERNEL) / trips + self._times(load.free, vectors) if is_reused else math.inf

    def worth_packing(self, vectors: frozenset[Expr]) -> list[Expr]:
        return [e for e in self._loads if self._packing(e, vectors) < self._loading(e, vectors)]

    def cycles(self, vectors: frozenset[Expr]) -> float:
        total = sum(cost * self._times(free, vectors) for free, cost in self._arithmetic.items())
        total += self._storing(vectors)
        total += sum(min(self._loading(e, vectors), self._packing(e, vectors)) for e in self._loads)
        for fold in self.folds:
            steps = self._times(fold.free | frozenset(fold.folding.variables), vectors)
            weight = len(fold.initial)
            if not vectors.isdisjoint(fold.folding.variables) and not fold.folding.combiner.reorderable:
                total += weight * (steps * _NEIGHBOURS + _ACROSS_LANES * self._times(fold.free, vectors))
            elif not vectors.isdisjoint(fold.folding.variables):
                total += weight * (
                    steps
                    + _ACROSS_LANES
                    * (2 if fold.folding.combiner.in_order else 1)
                    * self._times(fold.free, vectors)
                )
            else:
                total += weight * steps * (_CHAIN if vectors.isdisjoint(fold.free) else 1.5)
        return total
