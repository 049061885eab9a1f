"""The schedule of a prefix sum or the like."""

from __future__ import annotations

from dataclasses import replace

from hloom.cpu.costs import Machine, native_lanes, power_of_two
from hloom.cpu.nests import loops, shared_loops
from hloom.loops.build import last_lane, shifted
from hloom.loops.functions import extent_of, walk
from hloom.loops.nodes import Buffer, integer, variable
from hloom.loops.program import Scan
from hloom.loops.spaces import Variables, extent
from hloom.loops.statements import LANE, Block, For, Nest, Read, Store


def schedule_scan(step: Scan, machine: Machine) -> Nest:
    """The running totals stay in registers, several lines side by side where the scan is not innermost."""
    others = tuple(each for each in step.variables if each is not step.along)
    vector = others[-1] if step.along is not step.variables[-1] else None
    native = native_lanes(walk(step.expressions), machine.target)
    is_long = extent(step.along) >= 2 * native and all(step.along in each.free for each in step.elements)
    if vector is None and native > 1 and is_long and step.combiner.identity:
        return _along_rows(step, others, native, machine)
    lanes = 1 if vector is None or native == 1 else min(4 * native, power_of_two(extent(vector)))
    cells = [Buffer("total", each.type, lanes, "local") for each in step.initial]
    lane = LANE if lanes > 1 else integer(0)
    old = [variable("total", each.type) for each in step.initial]
    new = step.combiner.function(*old, *step.elements)
    advance: Block = [
        *(Read(name, cell, lane) for name, cell in zip(old, cells)),
        *(Store(cell, lane, value) for cell, value in zip(cells, new)),
        *(Store(buffer, step.position, value) for buffer, value in zip(step.buffers, step.finish(*new))),
    ]
    body: Block = [
        *(Store(cell, lane, value) for cell, value in zip(cells, step.initial)),
        For(step.along, integer(0), integer(extent(step.along)), advance),
    ]
    unit = others[0] if others else None
    cycles = 2 * extent_of(step.variables) // min(lanes, 8)
    nest = Nest(
        loops(others, body, unit, vector, lanes), 1, cycles, schedule=f"a running total, in {lanes} lanes"
    )
    return (
        nest
        if unit is None
        else replace(nest, units=extent(unit), align=lanes if unit is vector else 1, unit=unit)
    )


def _along_rows(step: Scan, others: Variables, lanes: int, machine: Machine) -> Nest:
    """Each vector is scanned by doubling, and then combined with the total of those before it."""
    combine, values, identity = step.combiner.function, step.elements, step.combiner.identity or ()
    for distance in (1 << n for n in range(lanes.bit_length() - 1)):
        values = combine(*(shifted(value, distance, zero) for value, zero in zip(values, identity)), *values)
    cells = [Buffer("total", each.type, 1, "local") for each in step.initial]
    old, zero = [variable("total", each.type) for each in step.initial], integer(0)
    new = combine(*old, *values)
    advance: Block = [
        *(Read(name, cell, zero) for name, cell in zip(old, cells)),
        *(Store(buffer, step.position, value) for buffer, value in zip(step.buffers, step.finish(*new))),
        *(Store(cell, zero, last_lane(value)) for cell, value in zip(cells, new)),
    ]
    body: Block = [
        *(Store(cell, zero, value) for cell, value in zip(cells, step.initial)),
        *loops((step.along,), advance, None, step.along, lanes),
    ]
    return shared_loops(
        others, body, extent_of(step.variables), f"{lanes} lanes scanned by doubling", machine
    )
