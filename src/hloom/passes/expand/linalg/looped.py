"""Factorisations at any size, for targets without LAPACK: a loop whose trips each finish a row or column.

Every trip works on whole matrices under masks, so the ordinary schedules give it lanes and threads.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from hloom.passes.expand.linalg.arrays import COLUMNS, INT, ROWS, Array, where
from hloom.passes.expand.linalg.formulas import Divisor, Reflector, binade, first_failure


def _exchanged(a: Array, k: Array, pivot: Array) -> Array:
    return where(a.rows.eq(k), a.take_rows(pivot), where(a.rows.eq(pivot), a.line(ROWS, k), a))


def _pivot(column: Array, k: Array) -> Array:
    """The first of the largest from row `k` on. As in a search by `>`, a NaN is chosen only at the start."""
    rows, size = column.rows, column.magnitude
    size = where(rows < k, -1, where(size >= 0, size, where(rows.eq(k), size.like(math.inf), -1)))
    is_largest = size.eq(size.fold("maximum", ROWS, -math.inf))
    return where(is_largest, rows, column.size[ROWS]).fold("minimum", ROWS, column.size[ROWS])


def lu(matrix: Array) -> list[Array]:
    def step(k: Array, a: Array, pivots: Array, info: Array) -> Sequence[Array]:
        column = a.line(COLUMNS, k)
        pivot = _pivot(column, k)
        value, swapped = column.take_rows(pivot), _exchanged(a, k, pivot)
        factors = Divisor.of(value).divide(_exchanged(column, k, pivot))
        rest = where(a.columns.eq(k), factors, swapped - factors * a.take_rows(pivot))
        return (
            where((a.rows > k) & (a.columns >= k), rest, swapped),
            pivots.with_line(COLUMNS, k, pivot),
            first_failure(info, value.eq(0), k + 1),
        )

    space, count = matrix.space, min(matrix.size)
    return space.repeat(count, [matrix, space.full(0, INT, 1, count), space.full(0, INT)], step)


def permutation(all_pivots: Array, size: int) -> list[Array]:
    def step(k: Array, pivots: Array, places: Array) -> Sequence[Array]:
        pivot = pivots.line(COLUMNS, k)
        return pivots, _exchanged(places, k, where((pivot >= 0) & (pivot < size), pivot, k))

    space = all_pivots.space
    return space.repeat(all_pivots.size[COLUMNS], [all_pivots, space.counting(ROWS, size)], step)[1:]


def cholesky(matrix: Array) -> list[Array]:
    """Of the lower triangle, whose transpose is found a row at a time."""

    def step(k: Array, a: Array, factor: Array, info: Array) -> Sequence[Array]:
        row = a.line(ROWS, k) - (factor.line(COLUMNS, k).conj * factor).sum(ROWS)
        pivot = row.line(COLUMNS, k).real
        root = pivot.apply("sqrt")
        row = where(row.columns > k, row / root, where(row.columns.eq(k), root, 0))
        return a, factor.with_line(ROWS, k, row), first_failure(info, ~(pivot > 0), k + 1)

    space = matrix.space
    state = [matrix.transposed, space.full(0, matrix.type, *matrix.size), space.full(0, INT)]
    _, upper, info = space.repeat(matrix.size[ROWS], state, step)
    return [where(matrix.rows >= matrix.columns, upper.transposed, matrix), info]


def solve(matrix: Array, given: Array, lower: bool, unit_diagonal: bool) -> list[Array]:
    size = matrix.size[ROWS]

    def step(count: Array, a: Array, x: Array) -> Sequence[Array]:
        k = count if lower else count.like(size - 1) - count
        weights = a.line(ROWS, k).transposed
        known = x.rows < k if lower else x.rows > k
        row = x.line(ROWS, k) - where(known, weights * x, 0).sum(ROWS)
        return a, x.with_line(ROWS, k, row if unit_diagonal else row / weights.line(ROWS, k))

    return matrix.space.repeat(size, [matrix, given], step)[1:]


def _reflected(a: Array, k: Array, tail: Array, tau: Array) -> Array:
    """(I - tau v vᴴ) a, where v is 1 in row `k` and `tail` below it."""
    v, inside = where(a.rows.eq(k), 1, tail), a.rows >= k
    along = where(tau.eq(0), 0, where(inside, v.conj * a, 0).sum(ROWS) * tau)
    return where(inside & (a.columns >= k), a.minus_product(v, along), a)


def reflection(column: Array, k: Array) -> tuple[Reflector, Array]:
    """What clears a column below row `k`, and the part of its vector that lies there."""
    head, tail = column.line(ROWS, k), where(column.rows > k, column, 0)
    size = tail.magnitude.sum(ROWS)
    up, down = binade(size + head.magnitude)
    reflector = Reflector.of(head, size, (tail * down).squared.sum(ROWS), up, down)
    return reflector, tail * down * reflector.factor


def qr(matrix: Array) -> list[Array]:
    def step(k: Array, a: Array, taus: Array) -> Sequence[Array]:
        column = a.line(COLUMNS, k)
        reflector, v = reflection(column, k)
        column = where(a.rows > k, v, where(a.rows.eq(k), reflector.beta, column))
        a = where(a.columns.eq(k), column, _reflected(a, k, v, reflector.tau.conj))
        return a, taus.with_line(COLUMNS, k, reflector.tau)

    space, count = matrix.space, min(matrix.size)
    return space.repeat(count, [matrix, space.full(0, matrix.type, 1, count)], step)


def householder_product(vectors: Array, factors: Array) -> list[Array]:
    space, count = vectors.space, factors.size[COLUMNS]

    def step(done: Array, a: Array, taus: Array, q: Array) -> Sequence[Array]:
        k = done.like(count - 1) - done
        return a, taus, _reflected(q, k, a.line(COLUMNS, k), taus.line(COLUMNS, k))

    return space.repeat(count, [vectors, factors, space.identity(vectors.type, *vectors.size)], step)[2:]
