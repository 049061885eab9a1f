"""Computes, before a counted loop, the scalars that depend on nothing but the number of the trip.

Such are the wrapped and clamped indices that a step reads from an input, or random numbers from a key for
each step. For all trips at once they run in vectors and on threads, and the step is left with one load.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping

from hloom.analysis.counters import Counter
from hloom.ir import post_order
from hloom.loops import prim
from hloom.loops.build import assume, cast, load
from hloom.loops.functions import rewrite, walk, with_args
from hloom.loops.index import split_offset
from hloom.loops.nodes import INDEX, Buffer, Expr, Type, counter
from hloom.loops.program import Loop, Map, Step, steps_in
from hloom.loops.statements import Store

LEAST_TRIPS = 256
LEAST_OPS = 4
MOST_OPS = 3000
MOST_BYTES = 16 << 20
_FREE = {prim.CONST, prim.VAR, prim.LOAD, prim.ASSUME, prim.CAST, prim.BITCAST}


def compute_ahead(loop: Loop, trips: int, counters: Mapping[Buffer, Counter]) -> list[Step]:
    """Changes the loop's body, and returns what must run before it. Each buffer is still its own.

    Exact if the loop makes just so many trips, and a counter that does not wrap tells which one this is.
    """
    clocks = [(buffer, each) for buffer, each in counters.items() if abs(each.step) == 1 and each.span(trips)]
    if trips < LEAST_TRIPS or not clocks:
        return []
    trip, (clock, first) = counter("trip", trips), clocks[0]
    now = assume((cast(clock[0], INDEX) - first.start) * first.step, 0, trips - 1)
    writers = collections.Counter(
        buffer for step in steps_in([loop]) for buffer in (*step.writes, *step.updates)
    )
    known = {buffer[0]: cast(trip * each.step + each.start, buffer.type) for buffer, each in clocks}
    tables: dict[Expr, Buffer] = {}
    body = loop.blocks[1]
    for n, step in enumerate(body):
        if any(buffer in step.writes for buffer, _ in clocks):
            break  # From here on, the counters are those of the next trip.
        if not isinstance(step, Map):
            continue
        wanted = _foresee(step, known, writers)
        bases = {each: _without_offset(known[each]) for each in wanted if trip in known[each].free}
        for value, _ in bases.values():
            room = MOST_BYTES - sum(table.bytes for table in tables.values())
            if value not in tables and _is_worth_it(value) and trips * value.type.bytes <= room:
                tables[value] = _table(value, trips)
        loads = {}
        for each, (value, offset) in bases.items():
            if value in tables:
                base = cast(tables[value][now], each.type)
                loads[each] = base + offset if offset else base
        if loads:
            stores = step.stores_with(rewrite(step.expressions, loads.get))
            body[n] = Map(step.variables, stores, step.partial, origin=step.origin)
    stores = tuple(Store(table, trip, cast(value, table.type)) for value, table in tables.items())
    return [Map((trip,), stores)] if stores else []


def _foresee(step: Map, known: dict[Expr, Expr], writers: collections.Counter[Buffer]) -> list[Expr]:
    """Notes what each value is in terms of the trip, where that can be said. Returns the last of those."""
    wanted: dict[Expr, None] = {}
    for each in walk(step.expressions):
        if each in known:
            continue
        changes = each.op in (prim.VAR, prim.FOLD) or (each.op is prim.LOAD and writers[each.buffer] > 0)
        if changes or not all(arg in known for arg in each.args):
            wanted |= {arg: None for arg in each.args if arg in known}
        else:
            args = tuple(known[arg] for arg in each.args)
            known[each] = each.function(*args)[0] if each.op is prim.CALL else with_args(each, args)
    for store in step.stores:
        if store.value in known and store.position.op is prim.CONST and writers[store.buffer] == 1:
            known.setdefault(load(store.buffer, store.position), known[store.value])
        else:
            wanted |= {part: None for part in (store.position, store.value) if part in known}
    return list(wanted)


def _without_offset(value: Expr) -> tuple[Expr, int]:
    """The elements of one row then share a table, and are still seen to be neighbours."""
    return split_offset(value) if value.type is INDEX else (value, 0)


def _is_worth_it(value: Expr) -> bool:
    nodes = post_order([value], lambda each: each.args if each.free else ())
    return LEAST_OPS <= sum(bool(each.free) and each.op not in _FREE for each in nodes) <= MOST_OPS


def _table(value: Expr, trips: int) -> Buffer:
    fits = value.type is INDEX and Type.I32.lo <= value.lo and value.hi <= Type.I32.hi
    table = Buffer("ahead", Type.I32 if fits else value.type, trips, reason="computed for all trips at once")
    table.bounds = None if value.type.is_float else (value.lo, value.hi)
    return table
