"""The exponential of an `f32` or `f64`, and the functions that are built on it."""

from __future__ import annotations

from fractions import Fraction

from hloom.loops import build, prim
from hloom.loops.build import bitcast, fma, select
from hloom.loops.nodes import Expr, Type
from hloom.lower.scalar import coefficients
from hloom.lower.scalar.floats import (
    FORMATS,
    LN2,
    Pair,
    at_least,
    at_most,
    bits_of,
    copysign,
    horner,
    odd_series,
    pieces,
    polynomial,
    power_of_two,
    scale,
    unless_flushed,
)

SATURATED = {Type.F32: 120.0, Type.F64: 800.0}
"""Beyond this, either way, the exponential is zero or infinite even when halved."""


_LIFT = {Type.F32: 65, Type.F64: 513}
"""2**(n + this) is normal for every n of a negative exponent. Odd like the bias, so that ties round alike."""


def _reduce(x: Expr, step: Fraction = LN2) -> Pair:
    """(n, r) such that x = n * step + r, with n whole and r as small as can be."""
    rounder = FORMATS[x.type].rounder
    n = fma(x, float(1 / step), rounder) - rounder
    return n, _remainder(x, n, step)


def _remainder(x: Expr, n: Expr, step: Fraction = LN2) -> Expr:
    high, low = pieces(-step, x.type, 2)
    return fma(n, low, fma(n, high, x))


def _exp_near_zero(r: Expr, factor: float = 1) -> Expr:
    """Times a power of two."""
    return fma(fma(polynomial(r, [each * factor for each in coefficients.EXP[r.type]]), r, factor), r, factor)


def _unless_vanishing(x: Expr, factor: Expr) -> Expr:
    """A masked softmax is full of -inf, and a product that underflows takes a hundred cycles."""
    return select(unless_flushed(x < -SATURATED[x.type]), 0, factor)


def _exp_of_bounded(x: Expr, tail: Expr | None = None) -> Expr:
    n, r = _reduce(at_least(x, -SATURATED[x.type]))
    return scale(_unless_vanishing(x, _exp_near_zero(r if tail is None else r + tail)), n)


def exp_of_negative(x: Expr) -> Expr:
    """The bits of `exp`, for x of at most zero. Nothing overflows there, so one product scales the result."""
    format, lift, bounded = FORMATS[x.type], _LIFT[x.type], at_least(x, -SATURATED[x.type])
    rounder = format.rounder + format.bias + lift
    biased = fma(bounded, float(1 / LN2), rounder)
    near = _exp_near_zero(_remainder(bounded, biased - rounder), 2.0**-lift)
    return _unless_vanishing(x, near) * bitcast(bits_of(biased) << format.mantissa, x.type)


def exp(x: Expr) -> Expr:
    return _exp_of_bounded(at_most(x, SATURATED[x.type]))


def exp_of_pair(x: Expr, tail: Expr) -> Expr:
    return _exp_of_bounded(at_most(x, SATURATED[x.type]), select(abs(x) < SATURATED[x.type], tail, 0))


def exp2(x: Expr) -> Expr:
    limit = 1.5 * SATURATED[x.type]
    x = at_least(at_most(x, limit), -limit)
    n = build.unary(prim.ROUNDEVEN, x)
    return scale(_exp_near_zero((x - n) * float(LN2)), n)


def _expm1_near_zero(r: Expr) -> Expr:
    return fma(r * r, polynomial(r, coefficients.EXP[r.type]), r)


def expm1(x: Expr) -> Expr:
    format = FORMATS[x.type]
    n, r = _reduce(at_least(at_most(x, (format.bias + 1.25) * float(LN2)), -40))
    # 2**n itself may overflow where the result does not.
    half = power_of_two(n - 1)
    return select(abs(x) < 2.0**-60, x, fma(half, _expm1_near_zero(r), half - 0.5) * 2)


def logistic(x: Expr) -> Expr:
    small = exp_of_negative(-abs(x))
    return select(x < 0, small, 1) / (small + 1)


def tanh(x: Expr) -> Expr:
    if x.type is Type.F32:  # n / (n + 1), with n = expm1(2x) / 2. The quotient forgives a large n its error.
        a = at_most(abs(x), 10)
        root = fma(a * a, polynomial(a, coefficients.TANH[x.type]), a)
        n = fma(root, root, a)
        return copysign(n / (n + 1), x)
    # The addition theorem. Of n log(2) / 2, the tanh is (2**n - 1) / (2**n + 1).
    n, r = _reduce(at_most(abs(x), 20), LN2 / 2)
    power, near = power_of_two(n), odd_series(r, coefficients.TANH_NEAR[x.type])
    less, more = power - 1, power + 1
    return copysign(fma(more, near, less) / fma(less, near, more), x)


def _half_exp(a: Expr) -> Expr:
    n, r = _reduce(at_most(a, SATURATED[a.type]))
    return scale(_exp_near_zero(r), n - 1)


def sinh(x: Expr) -> Expr:
    a = abs(x)
    half = _half_exp(a)
    return copysign(select(a < 1, odd_series(a, coefficients.SINH[x.type]), half - 0.25 / half), x)


def cosh(x: Expr) -> Expr:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def erf(x: Expr) -> Expr:
    a = at_most(abs(x), 6 if x.type is Type.F64 else 4)
    near = fma(a, horner(a * a, coefficients.ERF[x.type]), a)
    n, r = _reduce(polynomial(a - 1, coefficients.ERF_TAIL[x.type]))
    return copysign(select(a >= 1, fma(-_exp_near_zero(r), power_of_two(n), 1), near), x)
