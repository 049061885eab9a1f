"""Finds the selects that discard a fold's totals, as attention's mask does, so that it may be skipped."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

from hloom.ir import post_order
from hloom.loops import prim
from hloom.loops.functions import Combiner, Folding, Function, fold, rewrite, walk
from hloom.loops.nodes import BOOL, Expr, integer
from hloom.loops.spaces import Roots, Variables, folds_in

_EITHER = Combiner(Function.of([BOOL] * 2, lambda a, b: [a | b]), True, (integer(0, BOOL),))


class Mask(NamedTuple):
    is_needed: Expr
    """Whether any root depends on a fold. It needs none itself."""
    otherwise: Roots
    """The roots where it is false."""


def mask_of(roots: Sequence[Expr]) -> Mask | None:
    """If every way from the roots to a fold leads through one side of a select."""
    folded: set[Expr] = set()
    for each in walk(roots):
        if each.op is prim.FOLD or not folded.isdisjoint(each.args):
            folded.add(each)

    def is_guard(value: Expr) -> bool:
        held = [arg in folded for arg in value.args]
        return value.op is prim.SELECT and not held[0] and held[1] != held[2]

    outside = post_order(roots, lambda each: each.args if each in folded and not is_guard(each) else ())
    if not folded or folds_in(outside):
        return None
    kept = {each: 1 if each.args[2] in folded else 2 for each in outside if is_guard(each)}
    conditions = dict.fromkeys(each.args[0] if side == 2 else ~each.args[0] for each, side in kept.items())
    otherwise = rewrite(roots, lambda old, new: old.args[kept[old]] if old in kept else new)
    return Mask(reduce(or_, conditions), otherwise)


def anywhere(condition: Expr, variables: Variables, lanes: int) -> Expr:
    """Whether it holds for any value of the variables, the last of which may run in lanes."""
    used = tuple(each for each in variables if each in condition.free)
    folding = Folding(used, _EITHER, lanes if variables[-1] in used else 1)
    return fold(folding, _EITHER.identity or (), [condition])[0]
