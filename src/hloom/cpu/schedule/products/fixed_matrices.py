"""A vector times a matrix that a loop does not change, as in a recurrent net. It is packed in panels, once.

Lanes across a few columns would walk down the matrix, a line or two from each row. In a panel, those lines
follow each other.
"""

from __future__ import annotations

from hloom.cpu.schedule.costs import CACHE_BYTES, NEAREST_CACHE_BYTES, Machine, native_lanes
from hloom.loops.build import minimum
from hloom.loops.functions import extent_of, substitute, walk
from hloom.loops.index import stride_in
from hloom.loops.nodes import Expr, counter
from hloom.loops.passes.packing import pack_loads
from hloom.loops.program import Map
from hloom.loops.spaces import extent

LEAST_TRIPS = 32
VECTORS = 4
"""In a panel's row."""
LEAST_ELEMENT_BYTES, MOST_NODES = 4, 20
"""Narrower weights, or longer terms, are bound by arithmetic."""


def _repays(load: Expr, column: Expr, machine: Machine) -> bool:
    """A larger matrix is streamed, in bands that a product from its other side can share."""
    size = extent_of(load.free) * load.type.bytes
    fits = NEAREST_CACHE_BYTES < size <= min(load.buffer.bytes, CACHE_BYTES // 2)
    is_plain = stride_in(load.args[0], column) == 1 and load.type.bytes >= LEAST_ELEMENT_BYTES
    return fits and is_plain and machine.is_fixed(load)


def schedule_in_panels(step: Map, machine: Machine) -> list[Map] | None:
    if machine.trips < LEAST_TRIPS or not step.variables or len(step.folds) != 1:
        return None
    if len(walk(step.folds[0].elements)) > MOST_NODES:
        return None
    (*others, column), depth = step.variables, step.folds[0].folding.variables
    width, space = VECTORS * native_lanes(step.nodes, machine.target), {*step.variables, *depth}
    loads = [each for each in step.loads if each.free == space and _repays(each, column, machine)]
    if not loads or extent(column) < 2 * width or (extent(column) % width and step.may_be_in_place):
        return None
    panel, lane = counter("panel", -(-extent(column) // width)), counter("lane", width)
    place = {column: minimum(panel * width, extent(column) - width) + lane}  # the last panel may overlap
    order = (*others, panel, *depth, lane)
    packs, roots = pack_loads(substitute(step.expressions, place), substitute(loads, place), order, 0)
    return [*packs, step.rebuilt(roots, (*others, panel, lane))]
