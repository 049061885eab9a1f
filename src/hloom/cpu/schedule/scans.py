"""The schedule of a prefix sum or the like."""

from __future__ import annotations

from dataclasses import replace

from hloom.cpu.schedule.costs import Machine, native_lanes
from hloom.cpu.schedule.maps.short_loops import UNROLLED
from hloom.cpu.schedule.nests import loops, shared_loops
from hloom.loops.blocking import PRODUCT
from hloom.loops.build import last_lane, minimum, shifted
from hloom.loops.functions import Folding, extent_of, substitute, walk
from hloom.loops.nodes import Buffer, Expr, counter, integer, variable
from hloom.loops.program import Map, Scan
from hloom.loops.spaces import Roots, extent, power_of_two
from hloom.loops.statements import LANE, Block, For, Nest, Read, Store

LIGHT_COMBINER = 24
"""One of more nodes repays lanes across lines that lie apart, whose elements are moved one by one."""
MANY_LINES = 16
"""Fewer short ones may be read at once, and would wait for their masked stores."""


def schedule_scan(step: Scan, machine: Machine) -> Nest:
    """The running totals stay in registers, several lines side by side where the scan is not innermost."""
    others = tuple(each for each in step.variables if each is not step.along)
    vector = others[-1] if step.along is not step.variables[-1] else None
    native = native_lanes(walk(step.expressions), machine.target)
    weight = len(walk(step.combiner.function.results))
    repays = extent(step.along) >= 2 * native
    repays |= weight <= LIGHT_COMBINER and extent_of(others) >= MANY_LINES
    repays &= all(step.along in each.free for each in step.elements)
    if vector is None and native > 1 and repays and (step.combiner.reorderable or step.combiner.picks):
        lanes = min(native, power_of_two(extent(step.along)))
        body, schedule = _line(step, 1, lanes), f"{lanes} lanes scanned by doubling"
        return shared_loops(others, body, extent_of(step.variables), schedule, machine)
    if weight > LIGHT_COMBINER and others and (vector is None or 2 * extent(vector) <= native):
        vector = max(others, key=extent)
    lanes = 1 if vector is None or native == 1 else min(4 * native, power_of_two(extent(vector)))
    unit = others[0] if others else None
    cycles = max(weight // 3, 2) * extent_of(step.variables) // min(lanes, 8)
    body = loops(others, _line(step, lanes, 1), unit, vector, lanes)
    nest = Nest(body, 1, cycles, schedule=f"a running total, in {lanes} lanes")
    return (
        nest
        if unit is None
        else replace(nest, units=extent(unit), align=lanes if unit is vector else 1, unit=unit)
    )


def as_map(step: Scan) -> Map | None:
    """Very short lines are written out, so that they can run in lanes wherever they lie."""
    others = tuple(each for each in step.variables if each is not step.along)
    if not others or extent(step.along) > UNROLLED:
        return None
    totals, stores = step.initial, list[Store]()
    for n in range(extent(step.along)):
        position, *terms = substitute((step.position, *step.elements), {step.along: integer(n)})
        totals = step.combiner.function(*totals, *terms)
        stores += [
            Store(buffer, position, value) for buffer, value in zip(step.buffers, step.finish(*totals))
        ]
    return Map(others, tuple(stores))


def _doubled(step: Scan, lanes: int) -> Roots:
    """The scan of the elements within one vector. With no identity, early lanes see the first again."""
    combine, values = step.combiner.function, step.elements
    for distance in (1 << n for n in range(lanes.bit_length() - 1)):
        fillers = step.combiner.identity or values
        values = combine(*(shifted(value, distance, each) for value, each in zip(values, fillers)), *values)
    return values


class _Totals:
    """A running total for each of the lines that are scanned side by side."""

    def __init__(self, like: Roots, lines: int) -> None:
        self.cells = [Buffer("total", each.type, lines, "local") for each in like]
        self.lane = LANE if lines > 1 else integer(0)

    def read(self) -> tuple[Block, Roots]:
        names = tuple(variable("total", cell.type) for cell in self.cells)
        return [Read(name, cell, self.lane) for name, cell in zip(names, self.cells)], names

    def write(self, values: Roots) -> Block:
        return [Store(cell, self.lane, value) for cell, value in zip(self.cells, values)]


def _line(step: Scan, lines: int, lanes: int) -> Block:
    """Scans so many lines side by side, or else one line in so many lanes.

    A result is what came before its block, combined with the running total within the block.
    """
    combine, length = step.combiner.function, extent(step.along)
    # Blocks would only cost a prefix product a second multiplication.
    is_blocked = step.combiner.blocking is not PRODUCT
    sizes = Folding((step.along,), step.combiner, lanes).block_sizes()[0] if is_blocked else ()
    totals = [_Totals(step.initial, lines) for _ in range(len(sizes) + 1)]

    def scan(level: int, start: Expr, stop: Expr, before: Roots) -> Block:
        reads, old = totals[level].read()
        if level == len(sizes):
            terms = _doubled(step, lanes)
            new = combine(*old, *terms)
            results = step.finish(*(combine(*before, *new) if before else new))
            advance = [
                *reads,
                *(Store(buffer, step.position, value) for buffer, value in zip(step.buffers, results)),
                # Made apart from `new`, so that the next vector waits for no shuffle.
                *totals[level].write(combine(*old, *map(last_lane, terms)) if lanes > 1 else new),
            ]
            return [For(step.along, start, stop, advance, lanes, length % lanes == 0)]
        size, (closing, inner) = sizes[level], totals[level + 1].read()
        block = counter("block", -(-(sizes[level - 1] if level else length) // size))
        first = start + block * size
        body = [
            *reads,
            *totals[level + 1].write(step.combiner.identity or ()),
            *scan(level + 1, first, minimum(first + size, stop), combine(*before, *old) if before else old),
            *closing,
            *totals[level].write(combine(*old, *inner)),
        ]
        return loops((block,), body, None) if block.free else body

    return [*totals[0].write(step.initial), *scan(0, integer(0), integer(length), ())]
