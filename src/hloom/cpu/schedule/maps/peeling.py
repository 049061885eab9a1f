"""Peeling, which frees a vector loop's middle of the tests of pads, and overlap, which spares it a tail."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

from hloom.cpu.emit.memory import MOST_INTERLEAVED
from hloom.cpu.target import Target
from hloom.loops import prim
from hloom.loops.build import minimum
from hloom.loops.functions import extent_of, rewrite, substitute, walk
from hloom.loops.index import stride_in
from hloom.loops.nodes import BOOL, INDEX, Expr, counter, integer, variable
from hloom.loops.program import Map
from hloom.loops.spaces import Roots, Variables, extent, folds_in
from hloom.loops.statements import Block, If

MOST_NODES = 250
_MOST_SPANS = 3
"""A long loop has a copy for each of so many arrays that it joins."""
LEAST_VECTORS = 4
LEAST_VECTORS_BEFORE_SCALARS = 64
LEAST_UNSWITCHED = 1 << 16
"""With fewer elements, a second copy of the loop does not repay compiling it."""
LEAST_NODES_UNCOPIED = 1000
"""So long a body is not copied for a last, masked vector, which would double the time to compile it."""


def _thresholds(nodes: list[Expr], vector: Expr) -> set[int]:
    """The values at which a test of the variable, or of a window from there, first gives another answer."""
    found, within = set(), {name for each in folds_in(nodes) for name in each.folding.variables}
    for test in nodes:
        if test.op in (prim.LT, prim.LE) and test.args[0].type is INDEX and test.free - within == {vector}:
            gap = test.args[0] - test.args[1] + (test.op is prim.LT)
            if step := stride_in(gap, vector):
                rest = gap - vector * step
                found |= {-n // step + 1 if step > 0 else -(n // step) for n in (rest.lo, rest.hi)}
    return {each for each in found if 0 < each < extent(vector)}


def unswitched(roots: Roots, outer: Variables, vector: Expr, body: Callable[[Roots], Block]) -> Block:
    """Loop unswitching: a body for each outcome of the tests by which outer loops choose an array."""
    nodes = walk(roots)
    choices = (each.args for each in nodes if each.op is prim.SELECT and each.args[0].op is prim.LT)
    tests = {
        test
        for test, a, b in choices
        if test.args[0].type is INDEX and test.free and test.free <= set(outer) and vector in a.free & b.free
    }
    if (
        not 0 < len(tests) < _MOST_SPANS
        or len(nodes) > MOST_NODES
        or extent_of((*outer, vector)) < LEAST_UNSWITCHED
    ):
        return body(roots)
    test = min(tests, key=lambda each: each.serial)
    versions = (rewrite(roots, {test: integer(truth, BOOL)}.get) for truth in (1, 0))
    first, second = (unswitched(each, outer, vector, body) for each in versions)
    return [If(test, first, second)]


def without_tail(step: Map, vector: Expr, lanes: int) -> tuple[Expr, Expr, Expr] | None:
    """Counters of whole vectors and of their lanes, and the variable by them. The last vector overlaps."""
    size = extent(vector)
    if size < lanes or not size % lanes or len(step.nodes) < LEAST_NODES_UNCOPIED:
        return None
    whole, lane = counter("vector", -(-size // lanes)), counter("lane", lanes)
    return whole, lane, minimum(whole * lanes, size - lanes) + lane


def ends_in_scalars(step: Map, vector: Expr, lanes: int, target: Target) -> bool:
    """Where masks would take code for each lane of many accesses, and a long loop hardly notices its tail."""
    accesses = [(load.buffer, load.args[0]) for load in step.loads] + [
        (s.buffer, s.position) for s in step.stores
    ]
    by_lane = sum(
        abs(stride) > MOST_INTERLEAVED or (buffer.type.bytes < 4 and not target.masks_narrow_lanes)
        for buffer, position in accesses
        if (stride := stride_in(position, vector))
    )
    is_long = extent(vector) >= LEAST_VECTORS_BEFORE_SCALARS * lanes
    return by_lane > MOST_INTERLEAVED and is_long and extent(vector) % lanes > 0


def pieces(
    roots: Roots, vector: Expr, lanes: int, scalar_tail: bool = False
) -> list[tuple[Expr, Roots, int]]:
    """Variables that cover the vector's range between them, with the roots and the lanes of each."""
    nodes, size = walk(roots), extent(vector)
    cuts = sorted({0, size} | _thresholds(nodes, vector))
    spans = [(start + -start % lanes, stop - stop % lanes) for start, stop in pairwise(cuts)]
    # A variable with one value would fold out of its positions.
    spans = [(start, stop - lanes * (size - stop == 1)) for start, stop in spans]
    least = size // (_MOST_SPANS + 1 if size >= LEAST_VECTORS_BEFORE_SCALARS * lanes else 2)
    spans = [(start, stop) for start, stop in spans if stop - start >= max(LEAST_VECTORS * lanes, least)]
    if len(cuts) == 2 or len(nodes) > MOST_NODES or sum(b - a for a, b in spans) < size // 2:
        if not scalar_tail:
            return [(vector, roots, lanes)]
        spans = [(0, (size - 2) // lanes * lanes)]
    ends = [0, *(end for span in spans for end in span)]
    tail = ends[-1], size, 1 if scalar_tail and size - ends[-1] <= 2 * lanes else lanes
    parts = [*((start, stop, lanes) for start, stop in pairwise(ends)), tail]
    names = [(variable(vector.name, INDEX, (a, b - 1)), count) for a, b, count in parts if a < b]
    return [(name, substitute(roots, {vector: name}), count) for name, count in names]
