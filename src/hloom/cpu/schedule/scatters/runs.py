"""Runs of updates to one element, each of which would wait for the one before to come back from memory.

A run is combined in the vector, by a segmented scan. Without AVX-512 its shuffles are slow, so where all
indices are known to be sorted, far-apart strands of them take turns instead. Updates of whole rows are
combined a few at a time.
"""

from __future__ import annotations

import operator
from dataclasses import replace
from functools import reduce

from hloom.cpu.schedule.costs import Machine
from hloom.cpu.schedule.nests import loops
from hloom.cpu.schedule.prefetch import prefetch_along
from hloom.cpu.schedule.scatters.updates import Scatter
from hloom.loops.build import assume, cast, const, last_lane, select, shifted
from hloom.loops.functions import extent_of, rewrite, substitute, walk
from hloom.loops.index import stride_in
from hloom.loops.nodes import BOOL, INDEX, Expr, Type, counter, integer, variable
from hloom.loops.program import Update
from hloom.loops.spaces import extent
from hloom.loops.statements import Block, EachLane, For, If

LEAST_RUN = 4
"""So many updates in a row to one element are better not applied one after another."""
LEAST_WATCHED = 100_000
GROUP, LEAST_GROUPS = 4, 4
MOST_GROUPED_NODES = 60
STRANDS = 4
LEAST_STRANDED = 4096
STRAND_LANES = {16: 4, 32: 16}
"""By the bytes of a vector. More would spill."""
_NOWHERE = integer(-1, Type.I32)


def sorted_updates(scatter: Scatter, start: Expr, stop: Expr, machine: Machine) -> Block:
    """The first loop, between these bounds, for indices that are said to be sorted."""
    position, *inner = scatter.outer
    if not inner and _has_long_runs_of_rows(scatter):
        return _in_groups(scatter, start, stop)
    place = _place(scatter) if not inner and extent(position) >= LEAST_RUN * scatter.rows else None
    if place is not None:
        if extent(position) >= LEAST_STRANDED and (lanes := STRAND_LANES.get(machine.target.vector_bytes)):
            return _in_strands(scatter, place, start, stop, lanes)
        scatter = _with_runs_combined(scatter, place)
    body = loops(tuple(inner), scatter.updates(), None, scatter.vector, scatter.lanes)
    return [For(position, start, stop, body, scatter.lanes if position is scatter.vector else 1)]


def any_updates(scatter: Scatter, unit: Expr | None) -> Block:
    """All of the loops. Indices are often sorted without saying so: each vector goes by a sample of them."""
    scatter, hints = scatter.prefetched()
    body, place, outer = scatter.updates(hints, unit), _place(scatter), scatter.outer
    is_long = extent_of(outer) >= LEAST_WATCHED and scatter.lanes >= 4 * LEAST_RUN
    if place is not None and is_long and stride_in(scatter.changes[0].position, outer[-1]) is None:
        pairs = (shifted(place, n, _NOWHERE).eq(place) for n in range(1, LEAST_RUN))
        is_run = last_lane(reduce(operator.and_, pairs))
        body = [If(is_run, _with_runs_combined(scatter, place).updates(), body, apart=True)]
    return loops(outer, body, unit, scatter.vector, scatter.lanes)


def _place(scatter: Scatter) -> Expr | None:
    """If updates may change places with their neighbours: the element that each goes to, or -1."""
    (change, *others), vector = scatter.changes, scatter.vector
    if others or not scatter.combiner.identity or vector is None or scatter.buffers[0].size >= 1 << 31:
        return None
    place = select(change.condition, cast(change.position, Type.I32), _NOWHERE)
    return place if all(vector in each.free for each in (place, *change.values)) else None


def _with_runs_combined(scatter: Scatter, place: Expr) -> Scatter:
    (change,), combiner = scatter.changes, scatter.combiner
    values, same = change.values, shifted(place, 1, _NOWHERE).eq(place)
    for distance in (1 << n for n in range(scatter.lanes.bit_length() - 1)):
        earlier = (shifted(x, distance, zero) for x, zero in zip(values, combiner.identity or ()))
        values = tuple(select(same, *pair) for pair in zip(combiner.function(*earlier, *values), values))
        same &= shifted(same, distance, const(0, BOOL))
    is_last = change.condition & shifted(place, -1, _NOWHERE).ne(place)
    return replace(scatter, changes=(Update(change.position, values, is_last),))


def _has_long_runs_of_rows(scatter: Scatter) -> bool:
    """Shorter runs would often end within a group. In a wider row, the parts hide each other's waits."""
    if scatter.row is None or len(scatter.changes) > 1 or not scatter.combiner.identity:
        return False
    is_light = extent(scatter.row) <= scatter.lanes and len(walk(scatter.roots())) <= MOST_GROUPED_NODES
    return is_light and extent(scatter.outer[0]) >= LEAST_GROUPS * GROUP * scatter.rows


def _in_groups(scatter: Scatter, start: Expr, stop: Expr) -> Block:
    """The only outer loop. A group of updates that all go to one row is combined first."""
    (update,), steps = scatter.outer, (stop - start) // GROUP
    group = counter("group", extent(update) // GROUP)
    first = assume(start + group * GROUP, 0, extent(update) - GROUP)
    members = [substitute(scatter.roots(), {update: first + n}) for n in range(GROUP)]
    position, always = members[0][0], const(1, BOOL)
    is_run = reduce(operator.and_, (condition & (at - position).eq(0) for at, condition, *_ in members))
    values = scatter.combiner.of(None, [each[2:] for each in members])
    together = replace(scatter, changes=(Update(position, values, always),)).updates()
    singly = [For(update, first, first + GROUP, scatter.updates())]
    return [
        For(group, integer(0), steps, [If(is_run, together, singly, apart=True)]),
        For(update, start + steps * GROUP, stop, scatter.updates()),
    ]


def _in_strands(scatter: Scatter, place: Expr, start: Expr, stop: Expr, lanes: int) -> Block:
    """The last loop. What does not fill a vector of each strand is left to the end."""
    vector, values = scatter.outer[-1], scatter.changes[0].values
    step, lane = counter("step", extent(vector) // (STRANDS * lanes)), counter("lane", lanes)
    steps = (stop - start) // (STRANDS * lanes)
    given: dict[Expr, Expr] = {}
    body = []
    for strand in range(STRANDS):
        first = assume(start + (strand * steps + step) * lanes, 0, extent(vector) - lanes)
        names = scatter.lane_variables(values)
        at = variable("at", Type.I32)
        given |= zip((at, *names.values()), substitute((place, *names), {vector: first + lane}))
        position = assume(cast(at, INDEX), 0, scatter.buffers[0].size - 1)
        body.append(If(at >= 0, scatter.combine(position, rewrite(values, names.get))))
    each_lane = EachLane(list(given), prefetch_along(tuple(given.values()), lane), const(1, BOOL), body)
    return [
        For(step, integer(0), steps, loops((lane,), [each_lane], None, lane, lanes)),
        For(vector, start + steps * (STRANDS * lanes), stop, replace(scatter, lanes=1).updates()),
    ]
