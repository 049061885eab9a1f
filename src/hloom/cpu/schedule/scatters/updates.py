"""The loops of a scatter on one thread: their order, and how updates use vectors."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from hloom.cpu.emit.memory import CACHE_LINE
from hloom.cpu.schedule.costs import CACHE_BYTES, PREFETCH_ROWS, Machine, native_lanes
from hloom.cpu.schedule.maps.short_loops import UNROLLED
from hloom.cpu.schedule.nests import loops
from hloom.cpu.schedule.prefetch import prefetch_rows, unchecked
from hloom.ir import post_order
from hloom.loops import prim
from hloom.loops.build import assume
from hloom.loops.functions import Combiner, extent_of, rewrite, substitute, walk
from hloom.loops.index import stride_in
from hloom.loops.nodes import INDEX, Buffer, Expr, counter, variable
from hloom.loops.passes.packing import Pack, pack_loads
from hloom.loops.passes.unrolling import unroll
from hloom.loops.program import Accumulate, Update
from hloom.loops.spaces import Roots, Variables, extent, merge, power_of_two
from hloom.loops.statements import (
    FIRST,
    LAST,
    Block,
    EachLane,
    If,
    Prefetch,
    Read,
    Statement,
    Store,
)
from hloom.records import record

LEAST_ROW_BYTES = 32
"""A row of few elements is moved whole if they are this wide together."""
LEAST_TURNED = 16
"""The lines of fewer rows stay in the cache until they are used up."""


@record
class Scatter:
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

    def with_roots(self, roots: Roots) -> Scatter:
        return replace(self, changes=_changes(roots, self.buffers))

    def combine(self, position: Expr, values: Sequence[Expr]) -> list[Statement]:
        old = [variable("old", buffer.type) for buffer in self.buffers]
        new = self.combiner.function(*old, *values)
        reads = [Read(name, buffer, position) for name, buffer in zip(old, self.buffers)]
        return [*reads, *(Store(buffer, position, value) for buffer, value in zip(self.buffers, new))]

    def updates(self, hints: Sequence[Statement] = (), unit: Expr | None = None) -> Block:
        """What the innermost of the outer loops holds."""
        block: list[Statement] = []
        if self.row is not None:
            for change in self.changes:
                body = [*hints, *self.combine(change.position, change.values)]
                rows = loops((self.row,), body, unit, self.row, self.lanes)
                block += rows if change.condition.lo else [If(change.condition, rows)]
            return block
        for condition, run in itertools.groupby(self.changes, lambda change: change.condition):
            block.append(self._one_by_one(list(run), condition))
        return block

    def _one_by_one(self, changes: Sequence[Update], condition: Expr) -> EachLane:
        """Updates at fixed distances from each other, such as a record's, share one position."""
        positions: dict[Expr, Expr] = {}
        values = [value for change in changes for value in change.values]
        names = self.lane_variables(values)
        new, body = iter(rewrite(values, names.get)), []
        for change in changes:
            position = change.position
            base = next((each for each in positions if (position - each).op is prim.CONST), position)
            at = positions.setdefault(base, variable("at", INDEX, (base.lo, base.hi)))
            body += self.combine(at + (position - base), [next(new) for _ in change.values])
        return EachLane([*positions.values(), *names.values()], [*positions, *names], condition, body)

    def lane_variables(self, values: Sequence[Expr]) -> dict[Expr, Expr]:
        """For each part of the values that is computed in lanes: the variable by which one lane sees it."""
        parts = _vector_part(values, self.vector)
        return {each: variable("new", each.type, (each.lo, each.hi)) for each in parts}

    @property
    def has_one_condition(self) -> bool:
        """Then each lane does all of its updates before the next lane's."""
        return len({change.condition for change in self.changes}) == 1

    @property
    def vector(self) -> Expr | None:
        """The outer variable along which positions and values are computed in lanes."""
        return self.outer[-1] if self.row is None and self.outer and self.lanes > 1 else None

    def owns(self, row: Expr) -> Expr:
        """Whether the row is this thread's. Bounds keep the lanes of the tests narrow."""
        return (row >= assume(FIRST, 0, self.rows)) & (row < assume(LAST, 0, self.rows))

    def only_owned(self, row: Expr) -> Scatter:
        """With the test that an update's row is in range narrowed to the rows of this thread."""
        implied = {row >= 0, row <= self.rows - 1}
        conditions = []
        for change in self.changes:
            tests = post_order([change.condition], lambda test: test.args if test.op is prim.AND else ())
            rest = [test for test in tests if test.op is not prim.AND and test not in implied]
            conditions.append(reduce(operator.and_, rest, self.owns(row)))
        return replace(
            self, changes=tuple(replace(c, condition=new) for c, new in zip(self.changes, conditions))
        )

    def prefetched(self) -> tuple[Scatter, list[Statement]]:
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

    def describe(self, threads: str) -> str:
        if self.row is not None:
            return f"rows in {self.lanes} lanes; {threads}"
        return f"indices and values in {self.lanes} lanes, applied one by one; {threads}"


def _changes(roots: Roots, buffers: Sequence[Buffer]) -> tuple[Update, ...]:
    size = len(buffers) + 2
    return tuple(Update(roots[n], roots[n + 2 : n + size], roots[n + 1]) for n in range(0, len(roots), size))


def _vector_part(values: Sequence[Expr], vector: Expr | None) -> Sequence[Expr]:
    """What is computed in lanes. A gather near the end is left out: one more scalar load costs less."""
    gathers = [
        e
        for e in walk(values)
        if e.op is prim.LOAD and vector is not None and stride_in(e.args[0], vector) is None
    ]
    if len(gathers) != 1 or len(values) != 1 or gathers[0].buffer.bytes > CACHE_BYTES:
        return values
    (gather,), (value,) = gathers, values
    if value is gather:
        return gather.args
    if (
        value.op in (prim.MUL, prim.ADD)
        and gather in value.args
        and all(e is gather or gather not in walk([e]) for e in value.args)
    ):
        return [*gather.args, *(each for each in value.args if each is not gather)]
    return values


def _shares_indices(scatter: Scatter, batch: Expr, along: Expr, machine: Machine) -> bool:
    """Whether the rows of a batch are all updated at the same places, and can be so in pairs."""
    (change, *others), rows = scatter.changes, extent(batch)
    if others or rows % 2 or rows < 8 * machine.threads or batch in change.condition.free:
        return False
    return stride_in(change.position, batch) is not None and stride_in(change.position, along) is None


def with_whole_rows(step: Accumulate) -> Accumulate:
    """With the last dimensions of the window as one, where they lie end to end."""
    plain = step.window & step.disjoint
    count = len(list(itertools.takewhile(plain.__contains__, reversed(step.variables))))
    if count < 2:
        return step
    last, roots = merge(step.variables[-count:], tuple(step.expressions))
    return replace(
        step,
        variables=step.variables[:-count] + last,
        changes=_changes(roots, step.buffers),
        disjoint=step.disjoint.union(last),
        window=step.window.union(last),
    )


def with_updates_turned(step: Accumulate) -> tuple[list[Pack], Accumulate] | None:
    """Large arrays that the updates would read across their grain are turned first."""
    if len(step.variables) < 2 or extent(step.variables[-1]) < LEAST_TURNED:
        return None
    *others, last = step.variables
    loads = [
        load
        for load in step.loads
        if abs(stride_in(load.args[0], last) or 0) * load.type.bytes >= CACHE_LINE
        and any(stride_in(load.args[0], each) == 1 for each in others)
        and extent_of(load.free) * load.type.bytes > CACHE_BYTES // 4
    ]
    packs, roots = pack_loads(tuple(step.expressions), loads, step.variables, 0)
    return (packs, replace(step, changes=_changes(roots, step.buffers))) if packs else None


def arrange(step: Accumulate, machine: Machine) -> tuple[Scatter, Expr | None, frozenset[Expr]]:
    """The loops in a legal and fast order, the row that an update falls in, and the disjoint variables."""
    variables, window = step.variables, step.window
    scatter = Scatter((), None, step.buffers, step.changes, step.combiner, step.rows, 1)
    roots = scatter.roots()
    native = native_lanes(walk(roots), machine.target)
    disjoint, free = step.disjoint, window | step.disjoint
    last = variables[-1] if variables else None
    # Single elements at indices that count up are a row too, and keep their order as one.
    may_be_row = last in free or (len(step.changes) == 1 and window.isdisjoint(variables))
    is_row = may_be_row and all(
        last is not None and stride_in(each.position, last) == 1 and last not in each.condition.free
        for each in step.changes
    )
    least = min(UNROLLED + 1, LEAST_ROW_BYTES // step.buffers[0].type.bytes)
    row = last if last is not None and is_row and extent(last) >= least and native > 1 else None
    # Each element must get its updates in the order of the indices, so a window that moves goes inside.
    inner = [
        each for each in variables if each in window - step.disjoint or (each in window and each is last)
    ]
    outer = [each for each in variables if each not in inner and each is not row]
    inner = [each for each in inner if each is not row]
    while row is None and inner and len(roots) * extent(inner[-1]) <= UNROLLED * len(scatter.roots()):
        roots = unroll(roots, inner.pop())
    written_out = {row}
    is_batched = row is None and not inner and len(outer) > 1 and outer[-2] in step.disjoint
    if is_batched and len(roots) * extent(outer[-1]) <= UNROLLED * len(scatter.roots()) < extent(outer[-2]):
        written_out.add(outer[-1])  # a few updates for each of many rows, which then get the lanes
        roots = unroll(roots, outer.pop())
    elif is_batched and _shares_indices(scatter, outer[-2], outer[-1], machine):
        batch, pair, side = outer[-2], counter("pair", extent(outer[-2]) // 2), counter("side", 2)
        roots, outer[-2] = unroll(substitute(roots, {batch: 2 * pair + side}), side), pair
        disjoint, free = disjoint | {pair}, free | {pair}
        written_out.add(batch)
    key = (step.row,) if step.row is not None and written_out.isdisjoint(step.row.free) else ()
    outer_loops, roots = merge(tuple(outer), roots + key, apart=free)
    scatter = scatter.with_roots(roots[: len(roots) - len(key)])
    order = (*outer_loops, *inner)
    if row is not None:
        # Exact pieces where there are few, since a load cannot be forwarded from a masked store.
        exact = extent(row).bit_count() <= 2
        lanes = min(1 << extent(row).bit_length() - 1 if exact else power_of_two(extent(row)), 4 * native)
    else:
        # Several registers at a time, so that the updates seldom wait for the vectors that feed them.
        registers = (4 if len(walk(roots)) < 40 else 2) if order and extent(order[-1]) >= 32 * native else 1
        lanes = min(power_of_two(extent(order[-1])), native * registers, 64) if order and native > 1 else 1
        may_reorder = step.combiner.reorderable or not disjoint.isdisjoint(order[-1:])
        lanes = lanes if may_reorder or scatter.has_one_condition else 1
    return replace(scatter, outer=order, row=row, lanes=lanes), roots[-1] if key else None, disjoint
