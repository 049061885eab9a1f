"""Eigenvalues without vectors: Householder tridiagonalisation, then bisection by Sturm counts.

It takes a small part of the work of Jacobi's method, and the same steps for every matrix.
"""

from __future__ import annotations

from collections.abc import Sequence

from hloom.passes.expand.linalg.arrays import COLUMNS, INT, ROWS, Array, where
from hloom.passes.expand.linalg.formulas import bits_of
from hloom.passes.expand.linalg.looped import reflection


def _tridiagonal(matrix: Array) -> tuple[Array, Array]:
    """As rows: the diagonal, and the squares of the elements above it, of which the first is zero."""

    def step(k: Array, a: Array, diagonal: Array, squares: Array) -> Sequence[Array]:
        column = a.line(ROWS, k).adjoint
        reflector, tail = reflection(column, k + 1)
        v = where(a.rows.eq(k + 1), 1, tail)
        p = (a.conj * v).sum(ROWS).transposed * reflector.tau
        w = p - v * ((p.conj * v).sum(ROWS) * reflector.tau * 0.5)
        return (
            a.minus_product(v, w.adjoint).minus_product(w, v.adjoint),
            diagonal.with_line(COLUMNS, k, column.line(ROWS, k).real),
            squares.with_line(COLUMNS, k + 1, reflector.beta.squared),
        )

    space, size = matrix.space, matrix.size[ROWS]
    blank = space.full(0, matrix.type.real, 1, size)
    a, diagonal, squares = space.repeat(size - 1, [matrix, blank, blank], step)
    last = a.part(ROWS, size - 1, 1).real
    return where(last.columns.eq(size - 1), last, diagonal), squares


def _count_below(x: Array, diagonal: Array, squares: Array) -> Array:
    """As many eigenvalues lie below `x` as T - x has negative pivots. After a zero, the next is infinite."""
    pivot, count = x.like(1), x.space.scalar(0, INT)
    for k in range(diagonal.size[COLUMNS]):
        own, square = diagonal.part(COLUMNS, k, 1), squares.part(COLUMNS, k, 1)
        pivot = (own - x) - where(square.eq(0), 0, square / pivot)
        count += (bits_of(pivot) < 0).to(INT)
    return count


def eigenvalues(matrix: Array) -> Array:
    """As a rising row. The matrix must be finite, and so scaled that the squares of its elements are too.

    Each is the largest float that has no more eigenvalues below it than its place says. That is found bit by
    bit, in integers that rise as the floats do, so a tiny eigenvalue gets as many digits as a large one.
    """
    diagonal, squares = _tridiagonal(matrix)
    type, sign = diagonal.type, bits_of(diagonal.like(-0.0))

    def number(key: Array) -> Array:
        return where(key < 0, key.apply("xor", (1 << type.bits - 1) - 1), key).bits_as(type)

    def step(_: Array, diagonal: Array, squares: Array, bit: Array, key: Array) -> Sequence[Array]:
        higher = key.apply("xor", bit)
        is_too_high = _count_below(number(higher), diagonal, squares) > key.columns
        return diagonal, squares, bit.apply("shift-right-logical", 1), where(is_too_high, key, higher)

    state = diagonal, squares, sign, sign.spread(diagonal.node.shape.dims)
    return number(matrix.space.repeat(type.bits, state, step)[-1])
