"""The trigonometric functions of an `f32` or `f64`, and their inverses."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

from hloom.loops.build import const, fma, select
from hloom.loops.functions import Function, rarely
from hloom.loops.nodes import Expr, Type
from hloom.lower.scalar import coefficients, large_angles
from hloom.lower.scalar.floats import (
    FORMATS,
    PI,
    Pair,
    bits_of,
    copysign,
    exact_product,
    flip_sign,
    is_nan,
    odd_series,
    odd_tail,
    ordered_sum,
    pieces,
    polynomial,
    quotient,
    sqrt,
)

Reduced = Callable[[Pair, Expr], Expr]
"""A function of an angle, given what is left of it after its quarter turns, and their count."""


@cache
def _of_large_angles(function: Reduced, type: Type) -> Function:
    return Function.of([type], lambda x: [function(*large_angles.reduced(x))])


def _unless_large(function: Reduced, x: Expr, result: Expr) -> Expr:
    large = abs(x) > 2.0 ** large_angles.LEAST_EXPONENT[x.type]
    return rarely(large, _of_large_angles(function, x.type), [x], result)


def _quarter_turns(x: Expr) -> Pair:
    """The nearest whole number of them: as a float, and in the low bits of an integer."""
    rounder = FORMATS[x.type].rounder
    total = fma(x, 2 / math.pi, rounder)
    return total - rounder, bits_of(total)


def _reduced(x: Expr) -> tuple[Pair, Expr]:
    """Cody-Waite reduction, with no tail."""
    turns, count = _quarter_turns(x)
    for piece in pieces(-PI / 2, x.type, 3):
        x = fma(turns, piece, x)
    return (x, const(0, x.type)), count


def _reduced_with_tail(x: Expr) -> tuple[Pair, Expr]:
    turns, count = _quarter_turns(x)
    first, second, third = pieces(-PI / 2, x.type, 3)
    rough, (step, step_tail) = fma(turns, first, x), exact_product(turns, second)
    r = rough + step
    return ordered_sum(r, fma(turns, third, rough - r + step + step_tail)), count


def _sine(angle: Pair, count: Expr, ahead: int = 0) -> Expr:
    """Of an angle so many quarter turns ahead. A sine and a cosine of one angle share nearly all of this."""
    r = angle[0]
    square = r * r
    cosine = fma(square, polynomial(square, coefficients.COS[r.type]), 1)
    sine = odd_series(r, coefficients.SIN[r.type])
    return flip_sign(select((count & 1).eq(ahead), sine, cosine), (count + ahead) >> 1)


def _cosine(angle: Pair, count: Expr) -> Expr:
    return _sine(angle, count, 1)


def _tangent(angle: Pair, count: Expr) -> Expr:
    """The quotient of a sine and a cosine, each held as a pair."""
    r, tail = angle
    square = r * r
    sine = ordered_sum(r, fma(*odd_tail(r, coefficients.SIN[r.type]), fma(square * -0.5, tail, tail)))
    cosine = ordered_sum(
        const(1, r.type), fma(square, polynomial(square, coefficients.COS[r.type]), -r * tail)
    )
    even = (count & 1).eq(0)
    high, low = quotient(_either(even, sine, cosine), _either(even, cosine, sine))
    return flip_sign(high + low, count)


def sin(x: Expr) -> Expr:
    return _unless_large(_sine, x, select(x.eq(0), x, _sine(*_reduced(x))))


def cos(x: Expr) -> Expr:
    return _unless_large(_cosine, x, _cosine(*_reduced(x)))


def tan(x: Expr) -> Expr:
    return _unless_large(_tangent, x, select(x.eq(0), x, _tangent(*_reduced_with_tail(x))))


def _either(condition: Expr, a: Pair, b: Pair) -> Pair:
    return select(condition, a[0], b[0]), select(condition, a[1], b[1])


def _folded_arcsine(a: Expr) -> tuple[Expr, Expr, Expr]:
    """(near, s, t), where s + t is asin(a) if a is near zero, and acos(a) / 2 if it is not."""
    near = a <= 0.5
    square = select(near, a * a, fma(a, -0.5, 0.5))
    s = select(near, a, sqrt(square))
    return near, s, s * square * polynomial(square, coefficients.ASIN[a.type])


def asin(x: Expr) -> Expr:
    near, s, t = _folded_arcsine(abs(x))
    high, low = pieces(PI / 2, x.type, 2)
    return copysign(select(near, s + t, fma(s, -2, high) + fma(t, -2, low)), x)


def acos(x: Expr) -> Expr:
    near, s, t = _folded_arcsine(abs(x))
    high, low = pieces(PI / 2, x.type, 2)
    angle = s + t
    far = 2 * select(x < 0, high - (angle - low), angle)
    return select(near, high - (copysign(angle, x) - low), far)


def _atan(y: Expr) -> Expr:
    up, (high, low) = abs(y), pieces(PI / 2, y.type, 2)
    angle = odd_series(select(up > 1, 1 / up, up), coefficients.ATAN[y.type])
    return copysign(select(up > 1, high + (low - angle), angle), y)


def atan2(y: Expr, x: Expr) -> Expr:
    if x is const(1, x.type):  # HLO has no other arctangent
        return _atan(y)
    across, up = abs(x), abs(y)
    steep = up > across
    slope = select(steep, across, up) / select(steep, up, across)
    slope = select(up.eq(0), 0, select(up.eq(across), 1, slope))
    angle = odd_series(slope, coefficients.ATAN[x.type])
    backwards = bits_of(x) < 0
    turns = select(steep, 1, select(backwards, const(2, x.type), 0))
    high, low = pieces(PI / 2, x.type, 2)
    angle = fma(turns, high, fma(turns, low, select(steep ^ backwards, -angle, angle)))
    return select(is_nan(x), x, copysign(angle, y))
