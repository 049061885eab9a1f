"""The schedule of a tiny matrix: all of it in one vector, with each operand shuffled into place."""

from __future__ import annotations

from hloom.cpu.emit.interleaved import lane_offsets
from hloom.cpu.policy import MOST_SHUFFLED
from hloom.cpu.schedule.costs import Machine, native_lanes
from hloom.cpu.schedule.maps.short_loops import UNROLLED, UNROLLED_NODES
from hloom.cpu.schedule.nests import loops, shared_loops
from hloom.loops import prim
from hloom.loops.functions import extent_of, substitute, walk
from hloom.loops.index import stride_in
from hloom.loops.nodes import Expr
from hloom.loops.passes.unrolling import with_folds_written_out
from hloom.loops.program import Map
from hloom.loops.spaces import Variables, extent, folds_in, fuse, power_of_two
from hloom.loops.statements import Nest

LONGEST_FOLD = 8
MOST_BATCHED_NODES = 60


def _is_short(whole: Expr, size: int) -> bool:
    length = extent_of(whole.folding.variables)
    fits = length <= LONGEST_FOLD and length * size <= UNROLLED_NODES
    return fits and whole.folding.combiner.is_associative and not folds_in(walk(whole.args))


def _batch(step: Map, most: int) -> Variables:
    """The loops around tiny matrices, if lanes across those would spend more on turning them than on work."""
    variables = step.variables
    if len(variables) < 3 or extent_of(variables) <= most or len(step.nodes) > MOST_BATCHED_NODES:
        return ()
    height, width = map(extent, variables[-2:])
    if 2 * height * width > most and width != power_of_two(width):
        return ()  # a row would lie across two registers
    return variables[:-2] if width <= UNROLLED and 2 * UNROLLED < height * width <= most else ()


def schedule_tiny(step: Map, machine: Machine) -> list[Nest] | None:
    variables, nodes = step.variables, step.nodes
    most, folds = min(2 * native_lanes(nodes, machine.target), MOST_SHUFFLED), step.folds
    batch = _batch(step, most)
    variables = variables[len(batch) :]
    count = extent_of(variables)
    if not 1 < count <= most:
        return None
    if count <= UNROLLED and all(store.value.op is prim.LOAD for store in step.stores):
        return None  # a copy in lanes would drag the state of scalar code into a vector
    if not all(_is_short(each, len(nodes)) for each in folds):
        return None
    whole, values = fuse(variables)
    step = step.rebuilt(substitute(with_folds_written_out(step.expressions, folds), values), (*batch, whole))
    if any(stride_in(store.position, whole) != 1 for store in step.stores):
        return None
    for load in (each for each in step.loads if whole in each.free):
        if lane_offsets(load, whole, range(extent(whole))) is None:
            return None
    lanes = power_of_two(count)
    body = loops((whole,), step.stores, None, whole, lanes)
    cycles = extent_of(batch) * len(step.nodes)
    return [shared_loops(batch, body, cycles, f"all in one vector of {lanes} lanes", machine)]
