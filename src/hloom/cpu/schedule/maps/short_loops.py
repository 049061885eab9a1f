"""Which short loops and folds are written out, so that a longer loop around them can run in lanes."""

from __future__ import annotations

from hloom.loops import prim
from hloom.loops.functions import extent_of, walk
from hloom.loops.index import stride_in
from hloom.loops.nodes import INDEX, Expr
from hloom.loops.passes.unrolling import jammed, unroll, with_folds_written_out
from hloom.loops.program import Map
from hloom.loops.spaces import extent, folds_in

UNROLLED = 4
"""An innermost loop up to this long is written out."""
UNROLLED_ROW = 32
"""So may be a fold along a row up to this long."""
UNROLLED_GATHERED_ROW = 12
UNROLLED_WINDOW = 27
UNROLLED_NODES = 800
MOST_FIELDS = 24
LEAST_RECORDS = 32
LEAST_RECORD_ELEMENTS = 1 << 13
"""Fewer do not repay compiling the longer code."""
MOST_JAMMED = 8
LEAST_JAMMED_FOLD = 256


def unroll_short(step: Map) -> Map:
    """Writes out short loops that are innermost, or that choose a piece of a stack or a field of a record."""
    variables, roots, nodes = step.variables, step.expressions, step.nodes
    tested = {
        name
        for each in nodes
        if (each.op is prim.LT and each.args[0].op in (prim.VAR, prim.SUM))
        or (each.op is prim.EQ and each.args[0].type is INDEX and len(each.free) == 1)
        for name in each.free
    }
    positions = [each.args[0] for each in nodes if each.op is prim.LOAD]
    tested |= {
        name
        for name in variables
        if any(stride_in(at, name) == 1 and stride_in(at, variables[-1]) == extent(name) for at in positions)
    }
    size, kept = len(nodes), list(variables)
    for variable in reversed(variables):
        innermost = variable is kept[-1] and (len(kept) > 1 or not step.folds)
        if (
            extent(variable) <= UNROLLED
            and size * extent(variable) <= UNROLLED_NODES
            and (innermost or variable in tested)
        ):
            size, roots = size * extent(variable), unroll(roots, variable)
            kept.remove(variable)
    return step.rebuilt(roots, tuple(kept))


def _as_records(step: Map) -> Map | None:
    """With a longer row written out too. Its tests and patterns dissolve, but each row must be turned."""
    if len(step.variables) < 2 or step.folds:
        return None
    *others, row, field = step.variables
    if extent(field) * len(step.stores) > MOST_FIELDS or extent(field) * len(step.nodes) > UNROLLED_NODES:
        return None
    if extent(row) < LEAST_RECORDS or extent_of(step.variables) < LEAST_RECORD_ELEMENTS:
        return None
    return step.rebuilt(unroll(step.expressions, field), (*others, row))


def with_short_loops_unrolled(step: Map) -> list[Map]:
    """Ways to choose from. Copies of a long fold make one pass, unless their loop does better in lanes."""
    unrolled = unroll_short(step)
    if records := _as_records(unrolled):
        return [unrolled, records]
    if len(step.folds) != 1 or len(unrolled.folds) < 2:
        return [unrolled]
    if extent_of(step.folds[0].folding.variables) < LEAST_JAMMED_FOLD:
        return [unrolled]
    return [unrolled.rebuilt(jammed(unrolled.expressions)), step]


def with_short_loop_jammed(step: Map) -> Map:
    """Unroll-and-jam: a few long folds that share a load, as a depthwise filter's taps do, make one pass."""
    if len(step.folds) != 1 or len(step.variables) < 2:
        return step
    (whole,), (*others, short, last) = step.folds, step.variables
    if extent(short) > MOST_JAMMED or extent_of(whole.folding.variables) < LEAST_JAMMED_FOLD:
        return step
    loads = [each for each in walk(whole.elements) if each.op is prim.LOAD and last in each.free]
    if extent(last) < MOST_JAMMED or any(stride_in(each.args[0], last) != 1 for each in loads):
        return step
    is_shared = short in whole.free and any(short not in each.free for each in loads)
    if not is_shared or not whole.folding.combiner.identity or len(whole.initial) > 1:
        return step
    if len(step.nodes) * extent(short) > UNROLLED_NODES:
        return step
    return step.rebuilt(jammed(unroll(step.expressions, short)), (*others, last))


def _runs_along_a_short_row(whole: Expr, outer: Expr) -> bool:
    folding = whole.folding
    inner, length = walk(whole.args), extent_of(folding.variables)
    positions = [each.args[0] for each in inner if each.op is prim.LOAD]
    pitches = {stride_in(at, outer) for at in positions if stride_in(at, folding.variables[-1]) == 1} - {0, 1}
    longest = UNROLLED_GATHERED_ROW if None in pitches else UNROLLED_ROW
    fits = length <= longest and length * len(inner) <= UNROLLED_NODES
    return bool(pitches) and fits and folding.combiner.is_associative and not folds_in(inner)


def with_windows_written_out(step: Map) -> Map:
    """A small window's loops would cost more than its terms, and hide which of them lie in the padding."""
    folds = step.folds
    if len(folds) != 1 or (length := extent_of(names := folds[0].folding.variables)) > UNROLLED_WINDOW:
        return step
    nodes = walk(folds[0].args)
    is_padded = any(e.op is prim.LE and e.args[0].type is INDEX and names[0] in e.free for e in nodes)
    is_window = folds[0].folding.combiner.chained or len(names) > 1 or is_padded
    if not is_window or length * len(nodes) > UNROLLED_NODES:
        return step
    return step.rebuilt(with_folds_written_out(step.expressions, folds))


def without_row_folds(step: Map) -> Map | None:
    """If each fold runs along a short row that the last variable picks: the map with them written out."""
    folds, outer = step.folds, step.variables[-1]
    if not 0 < len(folds) <= UNROLLED or not all(_runs_along_a_short_row(each, outer) for each in folds):
        return None
    return step.rebuilt(with_folds_written_out(step.expressions, folds))
