"""A scatter into very few elements as a masked fold for each, since its updates would wait for each other."""

from __future__ import annotations

import math

from hloom.cpu.target import Target
from hloom.loops.build import select
from hloom.loops.functions import Folding, extent_of, fold
from hloom.loops.index import linear, stride_in, terms_of
from hloom.loops.nodes import Expr
from hloom.loops.passes.unrolling import jammed
from hloom.loops.program import Accumulate, Map
from hloom.loops.spaces import Variables, extent
from hloom.loops.statements import Store

LEAST_UPDATES_A_SLOT = 16
"""Fewer do not repay combining each total's lanes."""


def _are_own(slots: range, base: Expr, kept: Variables) -> bool:
    """Whether all slots may be stored, updated or not: no index picks them, and no other row lies between."""
    pitches = terms_of(base)[0]
    return pitches.keys() == set(kept) and all(
        pitch > slots[-1] - slots[0] or 0 < pitch * extent(name) <= slots.step
        for name, pitch in pitches.items()
    )


def as_folds(step: Accumulate, target: Target) -> Map | None:
    """Every total sees every update, so there may be no more of them than a vector has lanes."""
    (change, *others), identity = step.changes, step.combiner.identity
    if others or not identity or len(identity) > 1 or not step.variables or step.variables[-1] in step.window:
        return None
    kept = tuple(each for each in step.variables if each in step.disjoint)
    folded = tuple(each for each in step.variables if each not in step.disjoint)
    terms = [
        (atom, n) for atom, n in terms_of(change.position)[0].items() if not atom.free.isdisjoint(folded)
    ]
    if not terms or stride_in(change.position, step.variables[-1]) is not None:
        return None
    (buffer,), (value,), picked = step.buffers, change.values, linear(terms)
    base, slots = change.position - picked, range(picked.lo, picked.hi + 1, math.gcd(*(n for _, n in terms)))
    most = min(target.vector_bytes // buffer.type.bytes, target.registers // 2)
    if len(slots) > most or extent_of(folded) < LEAST_UPDATES_A_SLOT * len(slots):
        return None
    if step.variables[-1] in kept or not _are_own(slots, base, kept):
        return None
    elements = (select(change.condition & picked.eq(at), value, identity[0]) for at in slots)
    totals = jammed(tuple(fold(Folding(folded, step.combiner), identity, [each])[0] for each in elements))
    stores = (
        Store(buffer, base + at, step.combiner.function(buffer[base + at], total)[0])
        for at, total in zip(slots, totals)
    )
    return Map(kept, tuple(stores), partial=True)
