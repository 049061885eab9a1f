"""The logarithm of an `f32` or `f64`, and the functions that are built on it."""

from __future__ import annotations

import math
from fractions import Fraction

from hloom.loops import build, prim
from hloom.loops.build import const, fma, select
from hloom.loops.nodes import Expr, Type
from hloom.lower.scalar import coefficients
from hloom.lower.scalar.exponentials import exp_of_pair
from hloom.lower.scalar.floats import (
    LN2,
    Pair,
    copysign,
    exact_product,
    exact_sum,
    horner,
    is_finite,
    ordered_sum,
    pieces,
    polynomial,
    power_of_two,
    quotient,
    scale,
    split,
    split_normal,
    sqrt,
    with_edges,
)

_HUGE = 2.0**60
"""Beside this, 1 is lost in any type, and its square is finite in any."""


def _log1p_near_zero(f: Expr) -> Expr:
    if f.type is Type.F32:
        factors = f * f, polynomial(f, coefficients.LOG[f.type])
    else:
        # log(1 + f) = 2 atanh(s), and 2 s = f - s f.
        s = f / (f + 2)
        square = s * s
        factors = s, fma(square, polynomial(square, [2 * c for c in coefficients.ATANH[f.type]]), -f)
    return fma(*factors, f)


def log(x: Expr) -> Expr:
    mantissa, exponent = split(x)
    return fma(exponent, float(LN2), _log1p_near_zero(mantissa - 1))


def log2(x: Expr) -> Expr:
    mantissa, exponent = split(x)
    return fma(_log1p_near_zero(mantissa - 1), float(1 / LN2), exponent)


def _log1p(x: Expr, doubled: Expr | None = None) -> Expr:
    """log(1 + x), and log(2) more where `doubled` holds. The sign of a zero is lost."""
    total = x + 1
    exponent = split_normal(total)[1]
    # The sum has lost digits, so its mantissa is made anew from x. 2**-exponent might not be normal.
    factor = power_of_two(2 - exponent)
    series = _log1p_near_zero(fma(x * factor, 0.25, fma(factor, 0.25, -1)))
    if doubled is not None:
        exponent = select(doubled, exponent + 1, exponent)
    return with_edges(total, fma(exponent, float(LN2), series))


def log1p(x: Expr) -> Expr:
    return copysign(_log1p(x), x)


def _faithful_log(x: Expr, extra: Expr | None = None) -> Expr:
    """The two large terms are summed exactly, so that only the last addition rounds much."""
    mantissa, exponent = split(x)
    f, (high, low) = mantissa - 1, pieces(LN2, x.type, 2)
    whole = fma(exponent, high, f)
    rest = fma(exponent, low, fma(exponent, high, -whole) + f)
    rest = fma(f * f, horner(f, coefficients.FAITHFUL_LOG[x.type]), rest if extra is None else rest + extra)
    return select(is_finite(whole), whole + rest, whole)


def _faithful_log1p(x: Expr) -> Expr:
    total, lost = exact_sum(x, const(1, x.type))
    return copysign(_faithful_log(total, lost / total), x)


FAITHFUL = {"log": _faithful_log, "log-plus-one": _faithful_log1p}
"""Of an `f32`, within 1 ULP."""


def asinh(x: Expr) -> Expr:
    a = abs(x)
    huge = a > _HUGE
    return copysign(_log1p(select(huge, a, fma(a, a / (1 + sqrt(fma(a, a, 1))), a)), huge), x)


def acosh(x: Expr) -> Expr:
    t, huge = x - 1, x > _HUGE
    return select(x < 1, math.nan, _log1p(select(huge, x, t + sqrt(fma(t, t, t + t))), huge))


def atanh(x: Expr) -> Expr:
    a = abs(x)
    twice = a + a
    return copysign(0.5 * _log1p(select(a > 1, math.nan, fma(twice, a / (1 - a), twice))), x)


def precise_log(x: Expr) -> Pair:
    """The logarithm of a positive finite x, with the ten more bits that a power needs."""
    mantissa, exponent = split(x)
    f = mantissa - 1
    s, s_tail = quotient((f + f, const(0, x.type)), ordered_sum(const(2, x.type), f))
    # The logarithm is 2 atanh(s / 2) = s + s**3 / 12 + ..., and the first two terms must be exact.
    square, square_tail = exact_product(s, s)
    cube, cube_tail = exact_product(square, s)
    twelfth, twelfth_tail = pieces(Fraction(1, 12), x.type, 2)
    second, tail = exact_product(cube, twelfth)
    rest = [c / 4 ** (n + 2) for n, c in enumerate(coefficients.ATANH_TAIL[x.type])]
    tail = fma(cube, fma(square, polynomial(square, rest), twelfth_tail), tail)
    tail = fma(fma(square_tail, s, cube_tail), twelfth, tail) + fma(square * 0.25, s_tail, s_tail)
    ln2, ln2_tail = pieces(LN2, x.type, 2)
    whole, whole_tail = exact_product(exponent, ln2)
    total, first_error = ordered_sum(whole, s)
    total, second_error = ordered_sum(total, second)
    return ordered_sum(total, fma(exponent, ln2_tail, whole_tail) + tail + (first_error + second_error))


def power(x: Expr, y: Expr) -> Expr:
    """With the special cases of C's `pow`."""
    a = abs(x)
    logarithm, tail = precise_log(a)
    product, error = exact_product(with_edges(a, logarithm), y)
    magnitude = select(a.eq(1) | y.eq(0), 1, exp_of_pair(product, fma(tail, y, error)))
    whole = build.unary(prim.TRUNC, y).eq(y)
    odd = whole & build.unary(prim.TRUNC, y * 0.5).ne(y * 0.5)
    undefined = (x < 0) & (x > -math.inf) & ~whole
    return select(undefined, math.nan, select(odd, copysign(magnitude, x), magnitude))


def cbrt(x: Expr) -> Expr:
    mantissa, exponent = split(abs(x))
    third = build.unary(prim.ROUNDEVEN, exponent * (1 / 3))
    cube = mantissa * power_of_two(fma(third, -3, exponent))
    root = horner(cube, coefficients.CBRT[x.type])
    for _ in range(2 if x.type is Type.F32 else 3):
        square, error = exact_product(root, root)
        root = root - fma(error, root, fma(square, root, -cube)) / (square * 3)
    return select(is_finite(x) & x.ne(0), copysign(scale(root, third), x), x)
