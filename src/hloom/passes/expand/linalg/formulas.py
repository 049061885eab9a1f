"""The element-wise steps of the factorisations, which the unrolled forms and the loops share."""

from __future__ import annotations

from typing import NamedTuple

from hloom.ir import ElementType
from hloom.passes.expand.linalg.arrays import Array, where


def bits_of(x: Array) -> Array:
    return x.bits_as(ElementType.S32 if x.type is ElementType.F32 else ElementType.S64)


def binade(size: Array) -> tuple[Array, Array]:
    """A power of two near `size`, and its reciprocal. Both are normal numbers, whatever `size` is."""
    unit, bias = 1 << size.limits.nmant, size.limits.maxexp - 1
    exponent = bits_of(size) & (2 * bias + 1) * unit
    exponent = exponent.apply("maximum", unit).apply("minimum", (2 * bias - 1) * unit)
    return exponent.bits_as(size.type), (exponent.like(2 * bias * unit) - exponent).bits_as(size.type)


class Divisor(NamedTuple):
    """Divides by a pivot as LAPACK does, through its reciprocal. A pivot of zero divides nothing."""

    scale: Array
    """Keeps the reciprocal from overflowing or underflowing."""
    reciprocal: Array

    @staticmethod
    def of(pivot: Array) -> Divisor:
        pivot = where(pivot.eq(0), 1, pivot)
        _, scale = binade(pivot.magnitude)
        return Divisor(scale, 1 / (pivot * scale))

    def divide(self, value: Array) -> Array:
        return value * self.scale * self.reciprocal


def first_failure(info: Array, failed: Array, number: Array | int) -> Array:
    return where(info.eq(0) & failed, number, info)


class Reflector(NamedTuple):
    """LAPACK's `larfg`: I - tau v vᴴ, whose adjoint takes a column to (beta, 0, ..., 0)."""

    beta: Array
    tau: Array
    factor: Array
    """Takes the scaled column to v, but for its first element, which is 1."""
    is_identity: Array

    @staticmethod
    def of(head: Array, tail_size: Array, tail_squares: Array, up: Array, down: Array) -> Reflector:
        """`tail_squares` is summed over the rest of the column, once that is scaled `down`."""
        is_identity = tail_size.eq(0) & head.imag.eq(0) if head.type.is_complex else tail_size.eq(0)
        alpha = head * down
        norm = (tail_squares + alpha.squared).apply("sqrt")
        beta = where(bits_of(alpha.real) < 0, norm, -norm)
        gap = alpha - beta
        return Reflector(
            where(is_identity, head, beta * up),
            where(is_identity, 0, -gap / beta),
            where(is_identity, 0, 1 / gap),
            is_identity,
        )


def is_coupled(a: Array, b: Array, between: Array, tolerance: float, floor: float) -> Array:
    """Whether the off-diagonal element of a Hermitian 2×2 matrix matters beside its diagonal, `a` and `b`.

    It never does beside an element below `floor`, if that is not zero.
    """
    bound = a.like(a.limits.tiny).plus_product(abs(a * b), a.like(tolerance**2))
    matters = between.squared > bound
    return matters & (a > floor) & (b > floor) if floor else matters


class Rotation(NamedTuple):
    """The Jacobi rotation that makes [[a, g], [conj g, b]] diagonal, with a - shift and b + shift."""

    cosine: Array
    sine: Array
    shift: Array

    @staticmethod
    def of(a: Array, b: Array, g: Array, wanted: Array) -> Rotation:
        """The identity, exactly, where it is not `wanted`."""
        half = (b - a) * 0.5
        radius = g.squared.plus_product(half, half).apply("sqrt")
        factor = where(wanted, 1 / (half + where(half < 0, -radius, radius)), 0)
        tangent = g * factor
        cosine = 1 / (tangent.squared + 1).apply("sqrt")
        return Rotation(cosine, tangent * cosine, g.squared * factor)

    def rows(self, p: Array, q: Array) -> tuple[Array, Array]:
        return (p * self.cosine).minus_product(self.sine, q), (q * self.cosine).plus_product(
            self.sine.conj, p
        )
