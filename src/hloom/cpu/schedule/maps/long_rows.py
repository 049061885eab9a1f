"""Loop coalescing and index-set splitting, so that short rows and interleaved pieces fill the lanes."""

from __future__ import annotations

from functools import partial

from hloom.cpu.emit.memory import MOST_INTERLEAVED
from hloom.cpu.schedule.maps.peeling import MOST_NODES
from hloom.loops import prim
from hloom.loops.functions import rewrite, substitute
from hloom.loops.index import linear, stride_in, terms_of
from hloom.loops.nodes import INDEX, Expr, counter
from hloom.loops.program import Map
from hloom.loops.spaces import extent, fuse

LEAST_WITH_LONG_PERIOD = 1 << 16
LEAST_ROUNDS = 4
"""A loop of fewer whole periods is not worth cutting."""


def with_short_rows_joined(step: Map, lanes: int) -> Map:
    """One loop for the last two, where memory runs on from row to row and only tests tell the rows apart."""
    while len(step.variables) > 1 and (width := extent(step.variables[-1])) % lanes and width < 2 * lanes:
        row, column = step.variables[-2:]
        positions = [*(load.args[0] for load in step.loads), *(store.position for store in step.stores)]
        strides = [(stride_in(at, row), stride_in(at, column)) for at in positions]
        if any(inner is None or outer != inner * width for outer, inner in strides):
            break
        whole, values = fuse((row, column))
        roots = rewrite(substitute(step.expressions, values), partial(_without_quotient, values[row]))
        step = step.rebuilt(roots, (*step.variables[:-2], whole))
    return step


def _without_quotient(quotient: Expr, old: Expr, test: Expr) -> Expr:
    """A test of the row as a test of the place, from which edges can be cut."""
    if test.op not in (prim.LT, prim.LE) or test.args[0].type is not INDEX:
        return test
    terms, offset = terms_of(test.args[1] - test.args[0] - (test.op is prim.LT))
    sign = terms.pop(quotient, 0)
    if abs(sign) != 1:
        return test
    rest, place, width = linear(terms.items(), offset), quotient.args[0], quotient.divisor
    return place + rest * width >= 0 if sign > 0 else place < (rest + 1) * width


def in_whole_periods(step: Map) -> tuple[Map, Map] | None:
    """Where a period does not divide the loop that it repeats in: the whole periods, and what lies beside."""
    for each in sorted((each for each in step.nodes if each.op is prim.FLOORMOD), key=lambda x: x.divisor):
        if len(each.free) != 1:
            continue
        (name,), period = each.free, each.divisor
        stride = stride_in(each.args[0], name) if name in step.variables else None
        if stride not in (1, -1) or extent(name) <= LEAST_ROUNDS * period:
            continue
        cut = extent(name) - extent(name) % period
        if period > MOST_INTERLEAVED:  # It becomes a loop of its own, which must begin where it does.
            cut = -terms_of(each.args[0])[1] % period or cut
            repays = extent(name) >= LEAST_WITH_LONG_PERIOD and len(step.nodes) <= MOST_NODES
            if stride != 1 or not repays or cut == extent(name):
                return None
        if cut < extent(name):
            return _part(step, name, 0, cut), _part(step, name, cut, extent(name) - cut)
    return None


def _part(step: Map, name: Expr, start: int, count: int) -> Map:
    own = counter(name.name, count)
    variables = (own if each is name else each for each in step.variables)
    return step.rebuilt(
        substitute(step.expressions, {name: own + start}), tuple(v for v in variables if v.free)
    )
