"""What the math functions are made of: the fields of a float, polynomials, and exact sums."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache

from hloom.loops import build, prim
from hloom.loops.build import bitcast, const, fma, select
from hloom.loops.functions import Function, shortcut
from hloom.loops.nodes import Expr, Operand, Type
from hloom.records import record

Pair = tuple[Expr, Expr]
"""A number held as the sum of a float and a much smaller one."""

PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459")
LN2 = Fraction("0.693147180559945309417232121458176568075500134360255254120680009")


@record
class Format:
    mantissa: int
    bias: int
    signed: Type
    unsigned: Type

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def rounder(self) -> float:
        """Adding this rounds a small number to an integer, which the sum then has in its low bits."""
        return 1.5 * 2.0**self.mantissa


FORMATS = {Type.F32: Format(23, 127, Type.I32, Type.U32), Type.F64: Format(52, 1023, Type.I64, Type.U64)}


def bits_of(x: Expr) -> Expr:
    return bitcast(x, FORMATS[x.type].signed)


def is_nan(x: Expr) -> Expr:
    return x.ne(x)


def is_infinite(x: Expr) -> Expr:
    return abs(x).eq(math.inf)


def is_finite(x: Expr) -> Expr:
    return abs(x) < math.inf


def copysign(magnitude: Operand, sign: Expr) -> Expr:
    return build.binary(prim.COPYSIGN, magnitude, sign)


def sqrt(x: Expr) -> Expr:
    return build.unary(prim.SQRT, x)


def at_most(x: Expr, limit: Operand) -> Expr:
    """Keeps a NaN. Unlike `minimum`, this is one instruction on every machine."""
    return select(x > limit, limit, x)


def at_least(x: Expr, limit: Operand) -> Expr:
    return select(x < limit, limit, x)


def flip_sign(x: Expr, count: Expr) -> Expr:
    """x, negated if the integer is odd."""
    return bitcast(bits_of(x) ^ (count << x.type.bits - 1), x.type)


def pieces(number: Fraction, type: Type, count: int) -> list[float]:
    """Floats of the type, largest first, whose sum is nearest to the number."""
    found = []
    for _ in range(count):
        found.append(float(build.number_of(const(float(number), type))))
        number -= Fraction(found[-1])
    return found


def horner(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The polynomial with these coefficients, lowest power first."""
    total = const(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """As `horner`, but a long one runs as two chains, which halves its latency."""
    if len(coefficients) < 7:
        return horner(x, coefficients)
    square = x * x
    return fma(horner(square, coefficients[1::2]), x, horner(square, coefficients[::2]))


def odd_tail(x: Expr, coefficients: Sequence[float]) -> Pair:
    """Two factors whose product is x**3 P(x**2)."""
    square = x * x
    return x * square, polynomial(square, coefficients)


def odd_series(x: Expr, coefficients: Sequence[float]) -> Expr:
    """x + x**3 P(x**2). The sign of a zero may be lost."""
    return fma(*odd_tail(x, coefficients), x)


def ordered_sum(larger: Expr, smaller: Expr) -> Pair:
    """The sum and its rounding error."""
    total = larger + smaller
    return total, smaller - (total - larger)


def exact_sum(a: Expr, b: Expr) -> Pair:
    """As `ordered_sum`, whichever is the larger."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def exact_product(a: Expr, b: Operand) -> Pair:
    product = a * b
    return product, fma(a, b, -product)


def quotient(numerator: Pair, denominator: Pair) -> Pair:
    inverse = 1 / denominator[0]
    first = numerator[0] * inverse
    rest = fma(-first, denominator[0], numerator[0]) + fma(-first, denominator[1], numerator[1])
    return first, rest * inverse


def power_of_two(n: Expr) -> Expr:
    """2**n for a whole float n in the range of normal exponents."""
    format = FORMATS[n.type]
    return bitcast(bits_of(n + (format.rounder + format.bias)) << format.mantissa, n.type)


def _scale(x: Expr, n: Expr) -> Expr:
    format = FORMATS[x.type]
    both = bitcast(n + (format.rounder + 2 * format.bias), format.unsigned)
    half = both >> 1
    return x * bitcast(half << format.mantissa, x.type) * bitcast(both - half << format.mantissa, x.type)


def split_normal(x: Expr) -> Pair:
    """(m, e) such that x = m * 2**e and sqrt(1/2) <= m < sqrt(2), for a positive normal x."""
    format, lowest = FORMATS[x.type], bits_of(const(math.sqrt(0.5), x.type))
    above = bits_of(x) - lowest
    mantissa = bitcast((above & (1 << format.mantissa) - 1) + lowest, x.type)
    if x.type is Type.F32:
        return mantissa, build.cast(above >> format.mantissa, x.type)
    # Few machines convert 64-bit lanes, or shift them with their sign.
    biased = bitcast(above + (format.bias << format.mantissa), format.unsigned) >> format.mantissa
    rounder = bitcast(const(format.rounder, x.type), format.unsigned)
    return mantissa, bitcast(biased | rounder, x.type) - (format.rounder + format.bias)


def with_edges(x: Expr, logarithm: Expr) -> Expr:
    """The logarithm where x is positive and finite, and what any logarithm must be elsewhere."""
    return select(x < 0, math.nan, select(x.eq(0), -math.inf, select(x < math.inf, logarithm, x)))


def _split(x: Expr) -> Pair:
    format = FORMATS[x.type]
    tiny = unless_flushed(x < format.smallest_normal)
    mantissa, exponent = split_normal(select(tiny, x * 2.0**format.mantissa, x))
    return mantissa, with_edges(x, select(tiny, exponent - format.mantissa, exponent))


_DEFINITIONS: dict[str, Callable[..., Sequence[Expr]]] = {
    "exponent": lambda x: _split(x)[1:],
    "mantissa": lambda x: _split(x)[:1],
    "scale": lambda x, n: [_scale(x, n)],
    "unless_flushed": lambda guard: [guard],
}


@cache
def _definition(name: str, type: Type, arity: int) -> Function:
    return Function.of([type] * arity, _DEFINITIONS[name])


def _shortcut(name: str, *args: Expr) -> Expr:
    return shortcut(name, _definition(name, args[0].type, len(args)), *args)


def unless_flushed(guard: Expr) -> Expr:
    """For a guard that only subnormal numbers need: a back end that flushes them may take it for false."""
    return _shortcut("unless_flushed", guard)


def scale(x: Expr, n: Expr) -> Expr:
    """x * 2**n, for x near 1 and a whole float n of up to twice the range of exponents."""
    return _shortcut("scale", x, n)


def split(x: Expr) -> Pair:
    """As `split_normal`, for any x. Of zero and infinity e is infinite; below zero one of the two is NaN."""
    return _shortcut("mantissa", x), _shortcut("exponent", x)
