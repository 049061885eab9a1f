"""Reshaping iteration spaces, so that loops are long and their strides plain."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from hloom.loops import prim
from hloom.loops.functions import Folding, extent_of, rewrite, substitute, walk
from hloom.loops.index import terms_of, unflatten
from hloom.loops.nodes import Expr, counter, integer, node

Variables = tuple[Expr, ...]
Roots = tuple[Expr, ...]


def extent(variable: Expr) -> int:
    return variable.hi + 1


def regroup(variables: Variables, roots: Sequence[Expr]) -> tuple[Variables, Roots]:
    """Splits variables that are taken apart by division, and merges those that always move as one."""
    return merge(*split(variables, tuple(roots)))


def split(variables: Variables, roots: Roots) -> tuple[Variables, Roots]:
    while True:
        cuts = (
            (atom, each.divisor // abs(factor))
            for each in walk(roots)
            if each.op in (prim.FLOORDIV, prim.FLOORMOD)
            for atom, factor in terms_of(each.args[0])[0].items()
            if atom in variables and abs(factor) < each.divisor and each.divisor % factor == 0
        )
        cut = next(((v, inner) for v, inner in cuts if extent(v) % inner == 0 and extent(v) > inner), None)
        if cut is None:
            return variables, roots
        whole, at = cut[0], variables.index(cut[0])
        high, low = counter(whole.name, extent(whole) // cut[1]), counter(whole.name, cut[1])
        variables = (*variables[:at], high, low, *variables[at + 1 :])
        roots = substitute(roots, {whole: high * cut[1] + low})


def merge(variables: Variables, roots: Roots, apart: Collection[Expr] = ()) -> tuple[Variables, Roots]:
    if len(variables) < 2:
        return variables, roots
    nodes = walk(roots)
    sums = [terms_of(each)[0] for each in nodes if each.op is prim.SUM]
    bare = {*roots, *apart, *(arg for each in nodes if each.op is not prim.SUM for arg in each.args)}
    runs = [[variables[0]]]
    for outer, inner in pairwise(variables):
        alike = all(terms.get(outer, 0) == terms.get(inner, 0) * extent(inner) for terms in sums)
        if alike and outer not in bare and inner not in bare:
            runs[-1].append(inner)
        else:
            runs.append([inner])
    merged: list[Expr] = []
    values: dict[Expr, Expr] = {}
    for run in runs:
        merged.append(counter(run[-1].name, extent_of(run)) if len(run) > 1 else run[0])
        if len(run) > 1:
            values |= dict.fromkeys(run[:-1], integer(0)) | {run[-1]: merged[-1]}
    return tuple(merged), substitute(roots, values) if values else roots


def fuse(variables: Variables) -> tuple[Expr, dict[Expr, Expr]]:
    """One variable for several, and each of those in terms of it."""
    if len(variables) == 1:
        return variables[0], {}
    whole = counter("i", extent_of(variables))
    return whole, dict(zip(variables, unflatten(whole, [extent(each) for each in variables])))


def regroup_folds(roots: Roots) -> Roots:
    def change(old: Expr, new: Expr) -> Expr:
        if new.op is not prim.FOLD:
            return new
        variables, elements = regroup(new.folding.variables, new.elements)
        return node(prim.FOLD, new.type, new.initial + elements, replace(new.folding, variables=variables))

    return rewrite(roots, change)


def folds_in(nodes: Sequence[Expr]) -> list[Expr]:
    return [each for each in nodes if each.op is prim.FOLD]


def refolded(roots: Roots, foldings: dict[Folding, Folding]) -> Roots:
    """With the folds' loops arranged anew."""

    def change(old: Expr, new: Expr) -> Expr:
        return (
            node(prim.FOLD, new.type, new.args, foldings.get(new.folding, new.folding))
            if new.op is prim.FOLD
            else new
        )

    return rewrite(roots, change) if foldings else roots


def with_totals(roots: Roots, totals: Mapping[Expr, Sequence[Expr]]) -> Roots:
    """With the results of every fold replaced."""
    return rewrite(roots, lambda old, new: totals[old.args[0]][old.which] if old.op is prim.RESULT else new)


def power_of_two(count: int) -> int:
    """The least that is no smaller."""
    return 1 << (count - 1).bit_length()
