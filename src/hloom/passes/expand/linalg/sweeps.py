"""One sweep of the cyclic Jacobi method, which rotates every pair of rows once: unrolled, or as a loop.

The two-sided method takes a Hermitian matrix towards a diagonal. The one-sided method (Hestenes) takes the
rows of any matrix towards being orthogonal. Both rotate the rows of further matrices alike.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from hloom.passes.expand.linalg.arrays import COLUMNS, ROWS, Array, where
from hloom.passes.expand.linalg.formulas import Rotation, is_coupled
from hloom.passes.expand.linalg.unrolled import Matrix, dot, each_matrix, squares
from hloom.records import record


@record
class Method:
    two_sided: bool
    floor: float = 0
    """The square of the norm below which the one-sided method leaves a row alone."""

    def rotation(self, a: Array, b: Array, g: Array, busy: Array) -> Rotation:
        return Rotation.of(a, b, g, busy & is_coupled(a, b, g, float(a.limits.eps) / 2, self.floor))


def _rotate(method: Method, p: int, q: int, busy: Array, a: Matrix, *others: Matrix) -> None:
    if not method.two_sided:
        between = dot(a[p], [each.conj for each in a[q]])
        rotation, others = method.rotation(squares(a[p]), squares(a[q]), between, busy), (a, *others)
    else:
        first, second, type = a[p][p].real, a[q][q].real, a[p][p].type
        rotation = method.rotation(first, second, a[p][q], busy)
        a[p][p], a[q][q] = (first - rotation.shift).to(type), (second + rotation.shift).to(type)
        a[p][q] = a[q][p] = a[p][q].like(0)
        for k in sorted(set(range(len(a))) - {p, q}):
            a[p][k], a[q][k] = rotation.rows(a[p][k], a[q][k])
            a[k][p], a[k][q] = a[p][k].conj, a[q][k].conj
    for each in others:
        for k in range(len(each[p])):
            each[p][k], each[q][k] = rotation.rows(each[p][k], each[q][k])


def _circle(size: int) -> int:
    """How many rounds a round-robin tournament of so many players has."""
    return size - 1 + size % 2


def _rounds(method: Method, count: int, busy: Matrix, *state: Matrix) -> Sequence[Matrix]:
    """After each round the rows move on one seat, so that all rounds are the same code."""
    size, circle = len(state[0]), _circle(len(state[0]))
    pairs = [(n, circle - n) for n in range(1, (circle + 1) // 2)] + [(0, circle)] * (circle < size)
    seats = [(n + 1) % circle if n < circle else n for n in range(size)]
    if method.two_sided:
        for i, row in enumerate(state[0]):
            row[:i] = [above[i].conj for above in state[0][:i]]
    for _ in range(count):
        for p, q in pairs:
            _rotate(method, p, q, busy[0][0], *state)
        for each in state:
            each[:] = [each[n] for n in seats]
        if method.two_sided:
            state[0][:] = [[row[n] for n in seats] for row in state[0]]
    return state


def unrolled_sweep(whole: bool, method: Method, busy: Array, state: Sequence[Array]) -> list[Array]:
    """One kernel for the `whole` sweep, or else for a round."""
    count = _circle(state[0].size[ROWS])
    if whole:
        return each_matrix(partial(_rounds, method, count), busy, *state)

    def step(_: Array, flags: Array, *arrays: Array) -> Sequence[Array]:
        return flags, *each_matrix(partial(_rounds, method, 1), flags, *arrays)

    return busy.space.repeat(count, [busy, *state], step)[1:]


def looped_sweep(method: Method, all_busy: Array, state: Sequence[Array]) -> list[Array]:
    """In round r, rows meet whose numbers add up to r, modulo the size."""
    size = state[0].size[ROWS]

    def step(round: Array, busy: Array, a: Array, *others: Array) -> Sequence[Array]:
        rows = a.rows
        partner = where(round < rows, round + size, round) - rows
        is_first = rows < partner
        if method.two_sided:
            own = diagonal(a).real
            between = where(a.columns.eq(partner), a, 0).sum(COLUMNS)
        else:
            own, between = a.squared.sum(COLUMNS), (a * a.take_rows(partner).conj).sum(COLUMNS)
        other = own.take_rows(partner)
        cosine, sine, shift = method.rotation(
            where(is_first, own, other),
            where(is_first, other, own),
            where(is_first, between, between.take_rows(partner)),
            busy & ~rows.eq(partner),
        )
        weight = where(is_first, -sine, sine.conj)
        loss = sine.squared / (cosine + 1)  # 1 - cosine, unrounded, or rows would grow over many rounds

        def rotated(x: Array) -> Array:
            return x + (weight * x.take_rows(partner)).minus_product(loss, x)

        a = rotated(a)
        if method.two_sided:
            a = where(a.columns.eq(partner), 0, rotated(a.adjoint))
            a = where(a.columns.eq(rows), own + where(is_first, -shift, shift), a)
        return busy, a, *map(rotated, others)

    return all_busy.space.repeat(size, [all_busy, *state], step)[1:]


def diagonal(a: Array) -> Array:
    """As a column."""
    return where(a.rows.eq(a.columns), a, 0).sum(COLUMNS)
