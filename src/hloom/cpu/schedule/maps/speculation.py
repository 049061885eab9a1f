"""In the scalar code of a loop, an index is taken to be in range, and a branch repairs it if it is not.

Counting from the end and clamping take about six cycles. Where one load gives the index of the next, as in a
linked list or a state machine, that doubles the wait. A predicted branch adds nothing to it.
Exact for any index: counting from the end and clamping change none that is in range.
"""

from __future__ import annotations

from hloom.loops import prim
from hloom.loops.build import assume, cast, clamp, select
from hloom.loops.functions import Function, rarely, rewrite, walk
from hloom.loops.nodes import INDEX, Expr, Type
from hloom.loops.spaces import Roots

MOST_BRANCHES = 8
"""A step with more indices has other work to do meanwhile."""


def _wrapped_and_clamped(value: Expr) -> tuple[Expr, Expr, int] | None:
    """For clamp(x < 0 ? x + size : x, 0, last): x, size and last."""
    if value.op is not prim.MIN or value.type is not INDEX or value.args[1].op is not prim.CONST:
        return None
    wrapped = value.args[0].args[0] if value.args[0].op is prim.MAX else value
    wrapped = wrapped.args[0] if wrapped.op is prim.CAST else wrapped
    if wrapped.op is not prim.SELECT or wrapped.args[1].op is not prim.ADD or not wrapped.type.is_signed:
        return None
    x, size, last = wrapped.args[2], wrapped.args[1].args[1], value.args[1].number
    return (
        (x, size, last) if size.op is prim.CONST and last >= 0 and _repaired(x, size, last) is value else None
    )


def _repaired(x: Expr, size: Expr, last: int) -> Expr:
    return clamp(cast(select(x < 0, x + size, x), INDEX), 0, last)


def speculate(roots: Roots) -> Roots:
    found = {each: parts for each in walk(roots) if (parts := _wrapped_and_clamped(each))}
    if not 0 < len(found) <= MOST_BRANCHES:
        return roots
    made: dict[Expr, Expr] = {}

    def change(old: Expr, new: Expr) -> Expr:
        if old in found:
            x, size, last = found[old]
            raw, repair = cast(made[x], INDEX), Function.of([x.type], lambda x: [_repaired(x, size, last)])
            new = assume(rarely(cast(raw, Type.U64) > last, repair, [made[x]], raw), 0, last)
        made[old] = new
        return new

    return rewrite(roots, change)
