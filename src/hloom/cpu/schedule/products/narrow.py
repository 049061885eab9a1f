"""Products of narrow numbers, two or four to a lane, where one instruction multiplies and adds them all."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from operator import or_

from hloom.cpu.emit.spellings import shortcut_for
from hloom.cpu.schedule.costs import Machine
from hloom.loops import prim
from hloom.loops.build import bitcast, const, select
from hloom.loops.functions import Function, extent_of, fold, rewrite, shortcut, substitute, walk
from hloom.loops.nodes import Expr, Type, counter
from hloom.loops.passes.contractions import Product, multiply_add
from hloom.loops.passes.packing import Pack, packed
from hloom.loops.spaces import Roots, Variables, extent

LEAST_DEPTH = 16
LEAST_ROWS = 24
"""So many repay summing the other factor once more."""
_HIGH_HALF = 0xFFFF0000
_PAIR_SUM = Function.of(
    [Type.I32] * 2, lambda a, b: [(a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16)]
)


def _add_halves(total: Expr, a: Expr, b: Expr) -> list[Expr]:
    for halves in (a & _HIGH_HALF, b & _HIGH_HALF), (a << 16, b << 16):
        total = multiply_add(total, *(bitcast(each, Type.F32) for each in halves))
    return [total]


_ADD_HALVES = Function.of([Type.F32, Type.U32, Type.U32], _add_halves)


def _add_bytes(signed: int, total: Expr, *words: Expr) -> list[Expr]:
    """So many of the two words hold signed bytes, and they come last."""
    for at in range(0, 32, 8):
        a, b = (x << 24 - at >> 24 if n + signed > 1 else x >> at & 0xFF for n, x in enumerate(words))
        total += a * b
    return [total]


_BYTE_SUMS = "add_unsigned_bytes", "add_bytes", "add_signed_bytes"
"""By how many of the factors are signed."""
_ADD_BYTES = [Function.of([Type.I32] * 3, partial(_add_bytes, signed)) for signed in range(3)]


def _fits(value: Expr, type: Type) -> bool:
    return value.type is Type.I32 and type.lo <= value.lo and value.hi <= type.hi


def _is_bf16(value: Expr) -> bool:
    """Whether the low half of its 32 bits is known to be zero."""
    known: set[Expr] = set()
    for each in walk([value]):
        if (
            (each.op in (prim.BITCAST, prim.SELECT) and known.issuperset(each.args[-2:]))
            or (each.op is prim.AND and not known.isdisjoint(each.args))
            or (each.op is prim.SHL and each.args[1].lo >= 16)
            or (each.op is prim.CONST and not each.number & 0xFFFF)
        ):
            known.add(each)
    return value in known


def narrowed(
    product: Product, variables: Variables, roots: Roots, machine: Machine
) -> tuple[list[Pack], Product, Roots]:
    factors, target = (product.left, product.right), machine.target
    if extent(product.depth[-1]) < LEAST_DEPTH:
        return [], product, roots
    if all(_fits(e, Type.I8) or _fits(e, Type.U8) for e in factors):
        left, right = (each.lo < 0 for each in factors)
        if shortcut_for(_BYTE_SUMS[left + right], target):
            return [], _in_bytes(product, left), roots
        rows = extent_of(product.left.free - product.right.free)
        if rows >= LEAST_ROWS and shortcut_for(_BYTE_SUMS[(not left) + right], target):
            return _with_left_shifted(product, variables, roots)
    if all(_fits(each, Type.I16) for each in factors) and shortcut_for("pair_sum", target):
        product = _grouped(product, factors, 16, lambda t, a, b: t + shortcut("pair_sum", _PAIR_SUM, a, b))
    elif (
        all(each.type is Type.F32 and _is_bf16(each) for each in factors)
        and shortcut_for("add_halves", target)
        and target.flushes_subnormals  # as the instruction always does
    ):
        bits = tuple(bitcast(each, Type.U32) >> 16 for each in factors)
        product = _grouped(product, bits, 16, partial(shortcut, "add_halves", _ADD_HALVES))
    return [], product, roots


def _with_left_shifted(
    product: Product, variables: Variables, roots: Roots
) -> tuple[list[Pack], Product, Roots]:
    """Makes signed bytes unsigned, or the other way: a * b is (a + shift) * b - shift * b."""
    right, shift = product.right, 128 if product.left.lo < 0 else -128
    (total,) = fold(product.sum.folding, [const(0, Type.I32)], [right])
    pack, excess = packed(total * shift, "excess", tuple(each for each in variables if each in right.free))
    roots = rewrite(
        roots, lambda old, new: old - excess if old.op is prim.RESULT and old.args[0] is product.sum else new
    )
    return [pack], _in_bytes(replace(product, left=product.left + shift), shift < 0), roots


def _in_bytes(product: Product, left_is_signed: bool) -> Product:
    signed, order = left_is_signed + (product.right.lo < 0), -1 if left_is_signed else 1

    def add(total: Expr, *pair: Expr) -> Expr:
        return shortcut(_BYTE_SUMS[signed], _ADD_BYTES[signed], total, *pair[::order])

    return _grouped(product, (product.left, product.right), 8, add)


def _grouped(product: Product, factors: Roots, bits: int, add: Callable[[Expr, Expr, Expr], Expr]) -> Product:
    """With the low `bits` of neighbouring terms' factors side by side in 32."""
    (*outer, last), count = product.depth, 32 // bits
    step = counter("k", -(-extent(last) // count))

    def word(factor: Expr) -> Expr:
        terms = (count * step + n for n in range(count))
        parts = (select(k < extent(last), substitute([factor], {last: k})[0], 0) for k in terms)
        return reduce(or_, ((part & (1 << bits) - 1) << n * bits for n, part in enumerate(parts)))

    left, right = map(word, factors)
    return replace(product, left=left, right=right, depth=(*outer, step), multiply_add=add)
