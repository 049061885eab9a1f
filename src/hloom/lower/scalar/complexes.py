"""The element-wise functions of complex numbers, on their real and imaginary parts.

All but the plainest are computed in `f64`, so that each part of a `c64` is accurate by itself.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import cache

from hloom.loops import build, prim
from hloom.loops.build import cast, const, fma, select
from hloom.loops.complexes import Complex
from hloom.loops.functions import Function, rarely
from hloom.loops.nodes import Expr, Type
from hloom.loops.prim import Prim
from hloom.lower.scalar import angles, exponentials, logarithms
from hloom.lower.scalar.floats import (
    LN2,
    at_most,
    copysign,
    exact_product,
    exact_sum,
    is_finite,
    is_infinite,
    is_nan,
    sqrt,
)


def choose(condition: Expr, a: Complex, b: Complex) -> Complex:
    return Complex(select(condition, a.real, b.real), select(condition, a.imag, b.imag))


def compare(op: Prim, a: Complex, b: Complex) -> Expr:
    """As `build.compare`. The order is that of the real parts, and then of the imaginary ones."""
    if op is prim.NE:
        return ~compare(prim.EQ, a, b)
    tie = a.real.eq(b.real) & build.compare(op, a.imag, b.imag)
    return tie if op is prim.EQ else (a.real < b.real) | tie


def _constant(real: float, imag: float = 0) -> Complex:
    return Complex(const(real, Type.F64), const(imag, Type.F64))


def _rescaled(z: Complex) -> tuple[Complex, Expr]:
    """(z / f**2, f) for a power of two f, such that the parts' squares neither overflow nor vanish."""
    if all(part.op is prim.CAST and part.args[0].type is Type.F32 for part in (z.real, z.imag)):
        return z, const(1, Type.F64)
    size = abs(z.real) + abs(z.imag)
    large, small = size > 2.0**500, size < 2.0**-450
    inverse, factor = (
        select(large, f, select(small, const(1 / f, Type.F64), 1)) for f in (2.0**-600, 2.0**300)
    )
    return z.times(inverse), factor


def _length(z: Complex) -> Expr:
    """Of a rescaled number."""
    length = sqrt(fma(z.real, z.real, z.imag * z.imag))
    return select(z.is_infinite(), math.inf, length)


def absolute(z: Complex) -> Expr:
    if z.real.type is Type.F32:
        return cast(_length(z.cast(Type.F64)), Type.F32)
    scaled, factor = _rescaled(z)
    return _length(scaled) * (factor * factor)


def _sign(z: Complex) -> Complex:
    scaled = _rescaled(z)[0]
    length = _length(scaled)
    return choose(z.is_zero(), _constant(0), Complex(scaled.real / length, scaled.imag / length))


def _direction(z: Complex) -> Complex:
    """Of an infinite number."""
    return Complex(*(copysign(cast(is_infinite(part), Type.F64), part) for part in (z.real, z.imag)))


def _limit_of_quotient(top: Complex, bottom: Complex) -> Complex:
    """The infinities and zeros that C asks for, and otherwise NaN."""
    endless, vanishing = top.is_infinite(), bottom.is_infinite()
    d = choose(vanishing, _direction(bottom), bottom)
    size = select(endless ^ vanishing, select(endless, const(math.inf, Type.F64), 0), math.nan)
    limit = (choose(endless, _direction(top), top) * Complex(d.real, -d.imag)).times(size)
    return choose(bottom.is_zero(), top.times(copysign(math.inf, bottom.real)), limit)


@cache
def _limit_part(name: str) -> Function:
    return Function.of(
        [Type.F64] * 4, lambda a, b, c, d: [getattr(_limit_of_quotient(Complex(a, b), Complex(c, d)), name)]
    )


def _divide(top: Complex, bottom: Complex) -> Complex:
    """Smith's method, which never squares a part."""
    flat = abs(bottom.real) >= abs(bottom.imag)
    n, d = choose(flat, top, top.over_i()), choose(flat, bottom, bottom.over_i())
    ratio = d.imag / d.real
    size = fma(d.imag, ratio, d.real)
    real, imag = fma(n.imag, ratio, n.real) / size, fma(-n.real, ratio, n.imag) / size
    failed, parts = is_nan(real) & is_nan(imag), (top.real, top.imag, bottom.real, bottom.imag)
    return Complex(
        rarely(failed, _limit_part("real"), parts, real), rarely(failed, _limit_part("imag"), parts, imag)
    )


def _times_exp(x: Expr, z: Complex) -> Complex:
    """exp(x) z, which may be finite where exp(x) is not. An imaginary part of zero stays."""
    large = x > 700
    size = exponentials.exp(select(large, x * 0.5, x))
    product = z.times(size).times(select(large, size, 1))
    return Complex(product.real, select(z.imag.eq(0), z.imag, product.imag))


def _turn(angle: Expr) -> Complex:
    return Complex(angles.cos(angle), angles.sin(angle))


def _exp(z: Complex) -> Complex:
    limit = choose(z.real < 0, _constant(0), _constant(math.inf, math.nan))
    return choose(is_infinite(z.real) & ~is_finite(z.imag), limit, _times_exp(z.real, _turn(z.imag)))


def _expm1(z: Complex) -> Complex:
    """Without a finite angle it is NaN, as NumPy's and XLA's are, even where `exp` has a limit."""
    turn = _turn(z.imag)
    whole, c = _times_exp(z.real, turn), turn.real
    near = fma(exponentials.expm1(z.real), c, select(c > 0, -turn.imag * turn.imag / (c + 1), c - 1))
    return Complex(select(abs(z.real) < 1, near, whole.real - 1), whole.imag)


def _log_length(z: Complex, shift: int) -> Expr:
    """log |z + shift| for a shift of 0 or 1. Near the unit circle, the square less 1 is summed exactly."""
    scaled, factor = _rescaled(z.plus(shift))
    length = _length(scaled)
    (xx, xx_tail), (yy, yy_tail) = exact_product(z.real, z.real), exact_product(z.imag, z.imag)
    total, first_error = exact_sum(xx, z.real * 2 if shift else const(-1, Type.F64))
    total, second_error = exact_sum(total, yy)
    near = 0.5 * logarithms.log1p(total + (first_error + second_error + (xx_tail + yy_tail)))
    doublings = select(factor.eq(1), 0, copysign(600, factor - 1))
    return select(abs(total) < 0.75, near, fma(doublings, float(LN2), logarithms.log(length)))


def _log(z: Complex) -> Complex:
    return Complex(_log_length(z, 0), angles.atan2(z.imag, z.real))


def _log1p(z: Complex) -> Complex:
    return Complex(_log_length(z, 1), angles.atan2(z.imag, z.real + 1))


def _sqrt(z: Complex) -> Complex:
    scaled, factor = _rescaled(z)
    larger = sqrt((abs(scaled.real) + _length(scaled)) * 0.5) * factor
    endless = is_infinite(z.imag)
    larger = select(endless, math.inf, larger)
    smaller = select(endless | z.is_zero(), larger, abs(z.imag) / (larger * 2))
    left = z.real < 0
    return Complex(select(left, smaller, larger), copysign(select(left, larger, smaller), z.imag))


def _power(z: Complex, w: Complex) -> Complex:
    logarithm = _log(z)
    size = logarithms.power(absolute(z), w.real) * exponentials.exp(-w.imag * logarithm.imag)
    angle = fma(w.real, logarithm.imag, select(w.imag.eq(0), 0, w.imag * logarithm.real))
    turn = _turn(angle)
    result = Complex(size * turn.real, select(angle.eq(0), angle, size * turn.imag))
    result = choose(z.is_zero() & (w.real > 0), _constant(0), result)
    return choose(w.is_zero() | (z.real.eq(1) & z.imag.eq(0)), _constant(1), result)


def _cbrt(z: Complex) -> Complex:
    return _turn(angles.atan2(z.imag, z.real) / 3).times(logarithms.cbrt(absolute(z)))


def _hyperbolic(z: Complex, real: Callable[[Expr], Expr], imag: Callable[[Expr], Expr]) -> Complex:
    """real(x) cos(y) + i imag(x) sin(y), for a sinh and a cosh in either order."""
    x, turn = z.real, _turn(z.imag)
    # Past this, both grow as the exponential does, and a small cosine or sine may keep the product finite.
    within = copysign(at_most(abs(x), 700), x)
    rest = exponentials.exp(abs(x - within))
    first, second = real(within), imag(within)
    aimless = ~is_finite(z.imag)
    return Complex(
        select(aimless & (first.eq(0) | is_infinite(x)), first * rest, first * turn.real * rest),
        select(
            z.imag.eq(0),
            z.imag * copysign(1, second),
            select(second.eq(0) & aimless, 0, second * turn.imag * rest),
        ),
    )


def _sinh(z: Complex) -> Complex:
    return _hyperbolic(z, exponentials.sinh, exponentials.cosh)


def _cosh(z: Complex) -> Complex:
    return _hyperbolic(z, exponentials.cosh, exponentials.sinh)


def _tanh(z: Complex) -> Complex:
    """(sinh x cosh x + i sin y cos y) / (sinh² x + cos² y), with both sides multiplied by 4 exp(2 |x|)."""
    x, turn = z.real, _turn(z.imag)
    t = exponentials.expm1(2 * abs(x))
    scale, both = fma(t, 4, 4), turn.real * turn.imag
    inverse = 1 / fma(t, t, scale * turn.real * turn.real)
    is_far = is_infinite(x) | ((abs(x) > 22) & is_finite(z.imag))
    imag = rarely(is_far, _far_tanh(), (x, both), both * scale * inverse)
    return Complex(copysign(select(is_far, 1, t * (t + 2) * inverse), x), select(z.imag.eq(0), z.imag, imag))


@cache
def _far_tanh() -> Function:
    """The imaginary part, far from the imaginary axis."""
    return Function.of(
        [Type.F64] * 2, lambda x, both: [select(is_infinite(x), 0, 4 * both * exponentials.exp(-2 * abs(x)))]
    )


# The inverse functions follow Kahan, "Branch cuts for complex elementary functions".


def _roots(z: Complex) -> tuple[Complex, Complex]:
    return _sqrt((-z).plus(1)), _sqrt(z.plus(1))


def _asin(z: Complex) -> Complex:
    a, b = _roots(z)
    real = angles.atan2(z.real, fma(a.real, b.real, -a.imag * b.imag))
    imag = logarithms.asinh(fma(a.real, b.imag, -a.imag * b.real))
    limit = Complex(angles.atan2(z.real, abs(z.imag)), copysign(math.inf, z.imag))
    return choose(z.is_infinite(), limit, Complex(real, imag))


def _acos(z: Complex) -> Complex:
    a, b = _roots(z)
    return Complex(2 * angles.atan2(a.real, b.real), -_asin(z).imag)


def _acosh(z: Complex) -> Complex:
    angle = _acos(z)
    return Complex(abs(angle.imag), copysign(angle.real, z.imag))


def _atanh(z: Complex) -> Complex:
    x, y = abs(z.real), z.imag
    distance = absolute(Complex(1 - x, y))
    real = select(
        distance < 2.0**-100,
        0.5 * (float(LN2) - logarithms.log(distance)),
        0.25 * logarithms.log1p(x / distance * (4 / distance)),
    )
    imag = 0.5 * angles.atan2(y + y, fma(1 - x, 1 + x, -y * y))
    far = distance > 2.0**500
    real, imag = select(is_infinite(distance), 0, real), select(far, copysign(math.pi / 2, y), imag)
    return Complex(copysign(real, z.real), imag)


def _atan2(y: Complex, x: Complex) -> Complex:
    return _log(_divide(x + y.times_i(), _sqrt(x * x + y * y))).over_i()


PLAIN: dict[str, Callable[..., Complex | Expr]] = {
    "abs": absolute,
    "add": operator.add,
    "fma": lambda a, b, c: a * b + c,
    "imag": lambda z: z.imag,
    "maximum": lambda a, b: choose(compare(prim.LE, b, a), a, b),
    "minimum": lambda a, b: choose(compare(prim.LE, a, b), a, b),
    "multiply": operator.mul,
    "negate": operator.neg,
    "real": lambda z: z.real,
    "subtract": operator.sub,
}
"""Computed in the operands' own precision."""

IN_DOUBLE: dict[str, Callable[..., Complex]] = {
    "acos": _acos,
    "acosh": _acosh,
    "asin": _asin,
    "asinh": lambda z: _asin(z.times_i()).over_i(),
    "atan2": _atan2,
    "atanh": _atanh,
    "cbrt": _cbrt,
    "cosh": _cosh,
    "cosine": lambda z: _cosh(z.times_i()),
    "divide": _divide,
    "exp2": lambda z: _power(_constant(2), z),
    "exponential": _exp,
    "exponential-minus-one": _expm1,
    "log": _log,
    "log-plus-one": _log1p,
    "log2": lambda z: _log(z).times(float(1 / LN2)),
    "logistic": lambda z: _divide(_constant(1), _exp(-z).plus(1)),
    "power": _power,
    "rsqrt": lambda z: _divide(_constant(1), _sqrt(z)),
    "sign": _sign,
    "sine": lambda z: _sinh(z.times_i()).over_i(),
    "sinh": _sinh,
    "sqrt": _sqrt,
    "tan": lambda z: _tanh(z.times_i()).over_i(),
    "tanh": _tanh,
}
