"""Takes a maximum from the argmax beside it, as in dynamic programming, so that one loop finds both."""

from __future__ import annotations

from functools import cache

from hloom.loops.build import bitcast, const
from hloom.loops.functions import Combiner, Folding, Function, fold, rewrite, substitute, walk
from hloom.loops.nodes import Expr, Type
from hloom.loops.program import Map, Step
from hloom.loops.spaces import extent, folds_in
from hloom.loops.statements import Store

_BITS = {Type.F32: Type.U32, Type.F64: Type.U64}


def lone_extreme(step: Step) -> Expr | None:
    """The map's only fold, if that finds a least or greatest value or its place."""
    if not isinstance(step, Map) or step.partial:
        return None
    folds = folds_in(walk(step.expressions))
    return folds[0] if len(folds) == 1 and folds[0].data.combiner.finds else None


def with_one_search(early: Map, first: Expr, late: Map, second: Expr) -> Map | None:
    """Both maps in one, if the folds are an extreme and its place among the same values."""
    mine, theirs = (
        (*step.variables, *each.data.variables) for step, each in ((early, first), (late, second))
    )
    if [*map(extent, mine)] != [*map(extent, theirs)] or len(early.variables) != len(late.variables):
        return None
    if first.data.combiner.finds != second.data.combiner.finds or {len(first.args), len(second.args)} != {
        2,
        4,
    }:
        return None
    names = dict(zip(theirs, mine))
    parts = {first: first.args, second: substitute(second.args, names)}
    plain, placed = sorted(parts, key=lambda each: len(each.args))
    start, start_place, value, place = parts[placed]
    if parts[plain] != (start, value) or not {*early.writes}.isdisjoint(late.reads):
        return None
    combiner = placed.data.combiner
    if value.type.is_float:
        # The first of the best may be the wrong zero. A maximum is negative only if every value is.
        bits = _BITS[value.type]
        folding = Folding(first.data.variables, _with_signs(combiner, bits))
        best, at, signs = fold(
            folding, (start, start_place, bitcast(start, bits)), (value, place, bitcast(value, bits))
        )
        sign = const(1 << bits.bits - 1, bits)
        extreme = bitcast(bitcast(best, bits) & ~sign | signs & sign, value.type)
    else:
        best, at = fold(Folding(first.data.variables, combiner), (start, start_place), (value, place))
        extreme = best
    results = {plain: (extreme,), placed: (best, at)}
    roots = rewrite(
        (*early.expressions, *late.expressions),
        lambda old, new: results[old.args[0]][old.data] if old.op == "result" else names.get(old, new),
    )
    stores = [
        Store(old.buffer, *new) for old, *new in zip(early.stores + late.stores, roots[::2], roots[1::2])
    ]
    return Map(early.variables, tuple(stores), origin=list(dict.fromkeys((*early.origin, *late.origin))))


@cache
def _with_signs(combiner: Combiner, bits: Type) -> Combiner:
    def extended(function: Function) -> Function:
        def combine(*x: Expr) -> list[Expr]:
            return [*function(*x[:2], *x[3:5]), x[2] & x[5] if combiner.finds == "max" else x[2] | x[5]]

        return Function.of([*(each.type for each in function.parameters[:2]), bits] * 2, combine)

    return Combiner(
        extended(combiner.function), True, in_order=extended(combiner.in_order or combiner.function)
    )
