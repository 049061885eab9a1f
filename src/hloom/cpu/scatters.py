"""The schedule of a scatter: how updates use vectors, and how threads share them without atomics."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

from hloom.cpu.costs import (
    BYTES_A_CYCLE,
    CACHE_BYTES,
    PREFETCH_ROWS,
    Estimate,
    Machine,
    native_lanes,
    power_of_two,
)
from hloom.cpu.nests import is_balanced, loops
from hloom.cpu.prefetch import prefetch_rows, unchecked
from hloom.cpu.unrolling import UNROLLED, unroll
from hloom.ir import post_order
from hloom.loops.build import assume, cast, minimum, select, shifted
from hloom.loops.functions import Combiner, Folding, extent_of, fold, rewrite, substitute, walk
from hloom.loops.index import stride_in
from hloom.loops.nodes import INDEX, Buffer, Expr, Type, counter, integer, variable
from hloom.loops.program import Accumulate, Map, Update
from hloom.loops.spaces import Roots, Variables, extent, fuse, merge
from hloom.loops.statements import (
    FIRST,
    LAST,
    TASK,
    Append,
    Block,
    EachLane,
    For,
    If,
    Nest,
    Prefetch,
    Read,
    Statement,
    Store,
    While,
)  # fmt: skip

UPDATE_CYCLES = 2.5
LEAST_RUN = 4
"""Sorted updates are combined in vectors if an element gets this many on average."""
CHUNK = 1024
"""An owner picks its updates from so many at a time."""


@dataclass(frozen=True)
class _Scatter:
    """`outer` loops, in order, around updates that run in lanes along `row` if there is one."""

    outer: Variables
    row: Expr | None
    buffers: tuple[Buffer, ...]
    changes: tuple[Update, ...]
    combiner: Combiner
    rows: int
    lanes: int

    def roots(self) -> Roots:
        return tuple(part for each in self.changes for part in (each.position, each.condition, *each.values))

    def with_roots(self, roots: Roots) -> _Scatter:
        size = len(self.buffers) + 2
        changes = (
            Update(roots[n], roots[n + 2 : n + size], roots[n + 1]) for n in range(0, len(roots), size)
        )
        return replace(self, changes=tuple(changes))

    def combine(self, position: Expr, values: Sequence[Expr]) -> list[Statement]:
        old = [variable("old", buffer.type) for buffer in self.buffers]
        new = self.combiner.function(*old, *values)
        reads = [Read(name, buffer, position) for name, buffer in zip(old, self.buffers)]
        return [*reads, *(Store(buffer, position, value) for buffer, value in zip(self.buffers, new))]

    def updates(self, hints: Sequence[Statement] = ()) -> Block:
        """What the innermost of the outer loops holds."""
        block: list[Statement] = []
        if self.row is not None:
            for change in self.changes:
                rows = loops(
                    (self.row,),
                    [*hints, *self.combine(change.position, change.values)],
                    None,
                    self.row,
                    self.lanes,
                )
                block += rows if change.condition.lo else [If(change.condition, rows)]
            return block
        for position, condition, together in self._records():
            at = variable("at", INDEX, (position.lo, position.hi))
            values = [value for change in together for value in change.values]
            given = _vector_part(values, self.vector)
            names = {each: variable("new", each.type, (each.lo, each.hi)) for each in given}
            new = iter(rewrite(values, names.get))
            body = [
                statement
                for change in together
                for statement in self.combine(
                    at + (change.position - position), [next(new) for _ in change.values]
                )
            ]
            block.append(EachLane([at, *names.values()], [position, *names], condition, body))
        return block

    def _records(self) -> list[tuple[Expr, Expr, list[Update]]]:
        """Runs of updates under one condition, at fixed distances from one position."""
        runs: list[tuple[Expr, Expr, list[Update]]] = []
        for change in self.changes:
            if runs and runs[-1][1] is change.condition and (change.position - runs[-1][0]).op == "const":
                runs[-1][2].append(change)
            else:
                runs.append((change.position, change.condition, [change]))
        return runs

    @property
    def vector(self) -> Expr | None:
        """The outer variable along which positions and values are computed in lanes."""
        return self.outer[-1] if self.row is None and self.outer and self.lanes > 1 else None

    def only_owned(self, row: Expr) -> _Scatter:
        """With the test that an update's row is in range narrowed to the rows of this thread."""
        implied = {row >= 0, row <= self.rows - 1}
        conditions = []
        for change in self.changes:
            tests = post_order([change.condition], lambda test: test.args if test.op == "and" else ())
            rest = [test for test in tests if test.op != "and" and test not in implied]
            conditions.append(reduce(operator.and_, rest, (row >= FIRST) & (row < LAST)))
        return replace(
            self, changes=tuple(replace(c, condition=new) for c, new in zip(self.changes, conditions))
        )

    def with_runs_combined(self) -> _Scatter:
        """Combines neighbouring lanes that update one element, which would wait for each other."""
        (change, *others), identity = self.changes, self.combiner.identity
        if others or not identity or self.vector is None or self.buffers[0].size >= 1 << 31:
            return self
        nowhere, values = integer(-1, Type.I32), change.values
        place = select(change.condition, cast(change.position, Type.I32), nowhere)
        if not all(self.vector in each.free for each in (place, *values)):
            return self
        for distance in (1 << n for n in range(self.lanes.bit_length() - 1)):
            earlier = (shifted(value, distance, zero) for value, zero in zip(values, identity))
            same = shifted(place, distance, nowhere).eq(place)
            values = tuple(
                select(same, new, old) for new, old in zip(self.combiner.function(*earlier, *values), values)
            )
        is_last = change.condition & shifted(place, -1, nowhere).ne(place)
        return replace(self, changes=(Update(change.position, values, is_last),))

    def prefetched(self) -> tuple[_Scatter, list[Statement]]:
        if self.row is None or not self.outer:
            return self, []
        step, position = self.outer[-1], self.changes[0].position
        far = self.buffers[0].bytes > CACHE_BYTES // 2 and stride_in(position, step) is None
        hints = [
            Prefetch(b, unchecked(substitute([position], {step: step + PREFETCH_ROWS})[0]))
            for b in self.buffers
            if far
        ]
        return self.with_roots(prefetch_rows(self.roots(), self.outer, [self.row])), list(hints)

    def nest(self, unit: Expr | None, cycles: float, threads: str) -> Nest:
        scatter, hints = self.prefetched()
        body = loops(self.outer, scatter.updates(hints), unit, self.vector, self.lanes)
        units, align = 1 if unit is None else extent(unit), self.lanes if unit is self.vector else 1
        return Nest(body, units, int(cycles), align, self.describe(threads), unit)

    def describe(self, threads: str) -> str:
        if self.row is not None:
            return f"rows in {self.lanes} lanes; {threads}"
        return f"indices and values in {self.lanes} lanes, applied one by one; {threads}"


def _vector_part(values: Sequence[Expr], vector: Expr | None) -> Sequence[Expr]:
    """What is computed in lanes. A gather near the end is left out: one more scalar load costs less."""
    gathers = [
        e
        for e in walk(values)
        if e.op == "load" and vector is not None and stride_in(e.args[0], vector) is None
    ]
    if len(gathers) != 1 or len(values) != 1 or gathers[0].data.bytes > CACHE_BYTES:
        return values
    (gather,), (value,) = gathers, values
    if value is gather:
        return gather.args
    if (
        value.op in ("mul", "add")
        and gather in value.args
        and all(e is gather or gather not in walk([e]) for e in value.args)
    ):
        return [*gather.args, *(each for each in value.args if each is not gather)]
    return values


def _arrange(step: Accumulate, machine: Machine) -> tuple[_Scatter, Expr | None, frozenset[Expr]]:
    """The loops in a legal and fast order, the row that an update falls in, and the disjoint variables."""
    variables, window = step.variables, step.window
    scatter = _Scatter((), None, step.buffers, step.changes, step.combiner, step.rows, 1)
    roots = scatter.roots()
    native = native_lanes(walk(roots), machine.target)
    free = window | step.disjoint
    last = variables[-1] if variables else None
    is_row = last in free and all(
        stride_in(each.position, last) == 1 and last not in each.condition.free for each in step.changes
    )
    row = last if last is not None and is_row and extent(last) > UNROLLED and native > 1 else None
    # Each element must get its updates in the order of the indices, so a window that moves goes inside.
    inner = [
        each for each in variables if each in window - step.disjoint or (each in window and each is last)
    ]
    outer = [each for each in variables if each not in inner and each is not row]
    inner = [each for each in inner if each is not row]
    while row is None and inner and len(roots) * extent(inner[-1]) <= UNROLLED * len(scatter.roots()):
        roots = unroll(roots, inner.pop())
    key = () if step.row is None else (step.row,)
    outer_loops, roots = merge(tuple(outer), roots + key, apart=free)
    scatter = scatter.with_roots(roots[: len(roots) - len(key)])
    order = (*outer_loops, *inner)
    if row is not None:
        # Exact pieces where there are few, since a load cannot be forwarded from a masked store.
        exact = extent(row).bit_count() <= 2
        lanes = min(1 << extent(row).bit_length() - 1 if exact else power_of_two(extent(row)), 4 * native)
    else:
        # Several registers at a time, so that the updates seldom wait for the vectors that feed them.
        registers = 4 if len(walk(roots)) < 40 and (not order or extent(order[-1]) >= 32 * native) else 1
        lanes = min(power_of_two(extent(order[-1])), native * registers, 64) if order and native > 1 else 1
        lanes = lanes if len(scatter._records()) == 1 or step.combiner.reorderable else 1
    return replace(scatter, outer=order, row=row, lanes=lanes), roots[-1] if key else None, step.disjoint


def schedule_scatter(step: Accumulate, machine: Machine) -> list[Map | Nest]:
    scatter, key, disjoint = _arrange(step, machine)
    roots, size, threads = scatter.roots(), step.buffers[0].size, machine.threads
    estimate = Estimate(walk(roots), (), scatter.lanes, scatter.outer)
    count = extent_of(step.variables) * len(step.changes)
    along = scatter.vector if scatter.row is None else scatter.row
    cycles = estimate.cycles(frozenset([] if along is None else [along])) + estimate.bytes / BYTES_A_CYCLE
    cycles += UPDATE_CYCLES * count / (1 if scatter.row is None else min(scatter.lanes, 8))
    output_bytes = sum(buffer.bytes for buffer in step.buffers)
    if not machine.shares(cycles):
        return [scatter.nest(None, cycles, "one thread")]
    for unit in scatter.outer:
        if unit in disjoint and is_balanced(
            extent(unit) // (scatter.lanes if unit is scatter.vector else 1), threads
        ):
            return [scatter.nest(unit, cycles, "threads take updates that cannot meet")]
    positions = tuple(each for each in scatter.outer if each not in step.window)
    has_owner = (
        key is not None and positions == scatter.outer[: len(positions)] != () and step.rows >= threads
    )
    if has_owner and key is not None and step.is_sorted and len(positions) == 1:
        return [_by_sorted_runs(scatter, key, step.rows, cycles)]
    small = output_bytes <= (CACHE_BYTES // 4 if has_owner and scatter.row is not None else 4 * CACHE_BYTES)
    if step.combiner.identity and small and 2 * threads * size <= count and scatter.outer:
        return _with_private_copies(scatter, cycles, threads)
    if has_owner and key is not None and scatter.row is not None and extent_of(positions) < 1 << 31:
        return [_by_owner(scatter, positions, key, step.rows, cycles, machine)]
    if has_owner and key is not None and output_bytes > CACHE_BYTES:
        nest = scatter.only_owned(key).nest(None, cycles, _OWNERS)
        return [_owning(nest.body, scatter, step.rows, cycles, _OWNERS, rescans=True)]
    return [scatter.nest(None, cycles, "one thread, to keep the order of the updates")]


_OWNERS = "each thread owns a range of output rows"


def _owning(body: Block, scatter: _Scatter, rows: int, cycles: float, threads: str, rescans: bool) -> Nest:
    return Nest(
        body, rows, int(cycles), 1, scatter.describe(threads), counter("row", rows), scatter.buffers, rescans
    )


def _with_private_copies(scatter: _Scatter, cycles: float, threads: int) -> list[Map | Nest]:
    assert scatter.combiner.identity
    size = scatter.buffers[0].size
    pitch = size + -size % 32  # keeps the copies out of each other's cache lines
    reason = "a private copy of a scatter's output for each thread"
    copies = tuple(
        Buffer(buffer.name, buffer.type, threads * pitch, reason=reason) for buffer in scatter.buffers
    )
    everywhere, at = counter("i", threads * pitch), counter("i", size)
    clear = Map(
        (everywhere,), tuple(Store(c, everywhere, zero) for c, zero in zip(copies, scatter.combiner.identity))
    )
    offset = assume(TASK, 0, threads - 1) * pitch
    changes = tuple(replace(each, position=each.position + offset) for each in scatter.changes)
    unit = next((each for each in scatter.outer if extent(each) >= 4 * threads), scatter.outer[0])
    apply = replace(scatter, buffers=copies, changes=changes).nest(
        unit, cycles, "a private copy for each thread"
    )
    task = counter("task", threads)
    parts = [copy[task * pitch + at] for copy in copies]
    totals = fold(Folding((task,), scatter.combiner), [buffer[at] for buffer in scatter.buffers], parts)
    stores = tuple(Store(buffer, at, total) for buffer, total in zip(scatter.buffers, totals))
    return [clear, apply, Map((at,) if at.free else (), stores, partial=True)]


def _first_at_least(key: Expr, position: Expr, bound: Expr) -> tuple[Block, Expr]:
    """A binary search for the first position whose key is at least `bound`."""
    cells, limits = [Buffer(name, INDEX, 1, "local") for name in ("low", "high")], (0, extent(position))
    low, high, found = (variable(name, INDEX, limits) for name in ("low", "high", "found"))
    middle, zero = (low + high) // 2, integer(0)
    below = substitute([key], {position: assume(middle, 0, position.hi)})[0] < bound
    narrow = [
        Store(cells[0], zero, select(below, middle + 1, low)),
        Store(cells[1], zero, select(below, high, middle)),
    ]
    search = While([Read(low, cells[0], zero), Read(high, cells[1], zero)], low < high, narrow)
    start = [Store(cells[0], zero, zero), Store(cells[1], zero, integer(limits[1]))]
    return [*start, search, Read(found, cells[0], zero)], found


def _by_sorted_runs(scatter: _Scatter, key: Expr, rows: int, cycles: float) -> Nest:
    position, *inner = scatter.outer
    (find_start, start), (find_stop, stop) = (
        _first_at_least(key, position, bound) for bound in (FIRST, LAST)
    )
    fetching = scatter.only_owned(key).prefetched()[0]
    if not inner and extent(position) >= LEAST_RUN * rows:
        fetching = fetching.with_runs_combined()
    body = loops(tuple(inner), fetching.updates(), None, scatter.vector, scatter.lanes)
    run = For(position, start, stop, body, scatter.lanes if position is scatter.vector else 1)
    threads = "each thread finds the run of sorted indices for its output rows"
    return _owning([*find_start, *find_stop, run], scatter, rows, cycles, threads, rescans=False)


def _by_owner(
    scatter: _Scatter, positions: Variables, key: Expr, rows: int, cycles: float, machine: Machine
) -> Nest:
    """Picks this thread's updates from a chunk without branching, then applies them, fetching ahead."""
    assert scatter.row is not None
    whole, values = fuse(positions)
    key, *roots = substitute([key, *scatter.roots()], values)
    count, lanes = extent(whole), machine.target.vector_bytes // 4
    kept = Buffer("kept", Type.I32, CHUNK + lanes + PREFETCH_ROWS, "local")
    tally, zero = Buffer("count", INDEX, 1, "local"), integer(0)
    chunk, total, slot = (
        counter("chunk", -(-count // CHUNK)),
        variable("count", INDEX, (0, CHUNK)),
        counter("n", CHUNK),
    )
    now, soon = (variable(name, INDEX, (0, count - 1)) for name in ("now", "soon"))
    pick = Append(kept, tally, cast(whole, Type.I32), (key >= FIRST) & (key < LAST))

    def ahead(position: Expr, step: Expr) -> Expr:
        return substitute([position], {whole: soon})[0]

    inner = scatter.outer[len(positions) :]
    hints = [Prefetch(buffer, unchecked(ahead(roots[0], whole))) for buffer in scatter.buffers]
    fetching = prefetch_rows(tuple(roots), (whole,), [scatter.row], ahead)
    mine = scatter.with_roots(substitute(fetching, {whole: now}))
    apply = [Read(now, kept, slot), Read(soon, kept, minimum(slot + PREFETCH_ROWS // 2, total - 1))]
    body: Block = [
        Store(tally, zero, zero),
        For(whole, chunk * CHUNK, minimum(chunk * CHUNK + CHUNK, count), [pick], lanes, count % lanes == 0),
        Read(total, tally, zero),
        For(slot, zero, total, [*apply, *loops(inner, mine.updates(hints), None)]),
    ]
    return _owning(
        loops((chunk,) if chunk.free else (), body, None), scatter, rows, cycles, _OWNERS, rescans=True
    )
