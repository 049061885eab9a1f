"""Hermitian eigenproblems by Householder tridiagonalisation and the implicit QR algorithm.

It takes a small part of the work of Jacobi's method. Each step runs along the whole diagonal, with rotations
that are exactly the identity outside the block being reduced, so all matrices of a batch take the same steps.
Direction, shifts and rotations are chosen as in LAPACK's `steqr`, whose signs the vectors then have.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from hloom.passes.expand.linalg.arrays import COLUMNS, ROWS, Array, where
from hloom.passes.expand.linalg.formulas import Rotation
from hloom.passes.expand.linalg.looped import reflection
from hloom.passes.expand.linalg.unrolled import Matrix, each_matrix

_MOST_STEPS = 30
"""For each eigenvalue. About two are needed."""


def _reduced(matrix: Array) -> list[Array]:
    """As rows the diagonal and, from the second place on, what lies below it. Then the reflections."""

    def step(k: Array, a: Array, diagonal: Array, below: Array, tails: Array, taus: Array) -> Sequence[Array]:
        column = a.line(ROWS, k).adjoint
        reflector, tail = reflection(column, k + 1)
        v = where(a.rows.eq(k + 1), 1, tail)
        p = (a.conj * v).sum(ROWS).transposed * reflector.tau
        w = p - v * ((p.conj * v).sum(ROWS) * reflector.tau * 0.5)
        return (
            a.minus_product(v, w.adjoint).minus_product(w, v.adjoint),
            diagonal.with_line(COLUMNS, k, column.line(ROWS, k).real),
            below.with_line(COLUMNS, k + 1, reflector.beta.real),
            tails.with_line(ROWS, k, v.transposed),
            taus.with_line(COLUMNS, k, reflector.tau),
        )

    space, size, type = matrix.space, matrix.size[ROWS], matrix.type
    blank = space.full(0, type.real, 1, size)
    state = matrix, blank, blank, space.full(0, type, size - 1, size), space.full(0, type, 1, size - 1)
    a, diagonal, *others = space.repeat(size - 1, state, step)
    last = a.part(ROWS, size - 1, 1).real
    return [where(last.columns.eq(size - 1), last, diagonal), *others]


def _reflected_back(vectors: Array, tails: Array, taus: Array) -> Array:
    count = taus.size[COLUMNS]

    def step(done: Array, tails: Array, taus: Array, z: Array) -> Sequence[Array]:
        k = done.like(count - 1) - done
        v = tails.line(ROWS, k).transposed
        return tails, taus, z.minus_product(v, (v.conj * z).sum(ROWS) * taus.line(COLUMNS, k))

    return vectors.space.repeat(count, [tails, taus, vectors.to(tails.type)], step)[2]


def _floor(x: Array) -> float:
    """Above it, no square that matters to a sum underflows."""
    return float(x.limits.tiny / x.limits.eps**2)


def _chase(diagonal: Matrix, below: Matrix, start: Matrix, shift: Matrix) -> Sequence[Matrix]:
    """Makes a bulge at the start and chases it down. Where there is none, nothing changes."""
    (d,), (e,), cosines, sines = diagonal, below, [], []
    bulge = e[0].like(0)
    for k in range(len(e)):
        starts = start[0][0].eq(k)
        x, z = where(starts, d[k] - shift[0][0], e[k - 1] if k else 1), where(starts, e[k], bulge)
        square = x.squared.plus_product(z, z)
        radius = square.apply("sqrt")
        radius = where(x < 0, -radius, radius)
        c, s = where(square > _floor(x), x / radius, 1), where(square > _floor(x), z / radius, 0)
        if k:
            e[k - 1] = where(starts, 0, radius)
        twist = ((d[k + 1] - d[k]) * s).plus_product(c + c, e[k])
        d[k], d[k + 1] = d[k].plus_product(s, twist), d[k + 1].minus_product(s, twist)
        e[k] = (-e[k]).plus_product(c, twist)
        if k + 1 < len(e):
            bulge, e[k + 1] = s * e[k + 1], c * e[k + 1]
        cosines.append([c])
        sines.append([s])
    return [d], [e], cosines, sines


def _qr_step(_: Array, flipped: Array, d: Array, e: Array, signs: Array, *rows: Array) -> Sequence[Array]:
    """On the last block that is not diagonal yet, with Wilkinson's shift."""
    k, (upper, lower) = e.columns, (d.part(COLUMNS, n, e.size[COLUMNS]) for n in (0, 1))
    bound = d.like(_floor(d)).plus_product(abs(upper * lower), d.like((float(d.limits.eps) / 2) ** 2))
    e = where(e.squared > bound, e, 0)
    last = where(e.eq(0), -1, k).fold("maximum", COLUMNS, -1)
    first = where(e.eq(0) & (k < last), k + 1, 0).fold("maximum", COLUMNS, 0)
    a, b, between = (where(k.eq(last), each, 0).sum(COLUMNS) for each in (upper, lower, e))
    shift = b + Rotation.of(a, b, between, last >= 0).shift
    d, e, *rotations = each_matrix(_chase, d, e, where(last >= 0, first, -1), shift)
    # LAPACK's `laev2` finishes a pair at once. It negates the first vector, and at times the second.
    pair = where(first.eq(last), last, -2)
    both = (a + b < 0).eq(where(flipped, b < a, a < b))
    turns = (d.columns.eq(pair) & (both | ~flipped)) | (d.columns.eq(pair + 1) & (both | flipped))
    e, signs = where(k.eq(pair), 0, e), where(turns, -signs, signs)
    return last >= 0, flipped, d, e, signs, *(_rotated(each, *rotations) for each in rows)


def _rotate_column(cosines: Matrix, sines: Matrix, z: Matrix) -> Sequence[Matrix]:
    for k, ((c,), (s,)) in enumerate(zip(cosines, sines)):
        z[k][0], z[k + 1][0] = Rotation(c, -s, s).rows(z[k][0], z[k + 1][0])
    return [z]


def _rotated(rows: Array, cosines: Array, sines: Array) -> Array:
    """Each column is a member of the batch, so the code is no longer than a column."""
    space, graph, (height, width) = rows.space, rows.space.graph, rows.size
    columns = replace(space, batch=(width, *space.batch))
    spread = (each.spread(space.dims(each.size[ROWS], width)) for each in (cosines, sines, rows))
    split = (Array(columns, graph.reshape(each.node, columns.dims(each.size[ROWS], 1))) for each in spread)
    (z,) = each_matrix(_rotate_column, *split)
    return Array(space, graph.reshape(z.node, space.dims(height, width)))


def _reversed_if(condition: Array, a: Array) -> Array:
    return where(condition, a.reversed(COLUMNS), a)


def eigh(matrix: Array, lower: bool, vectors: bool) -> tuple[Array, Array, Array | None]:
    """Whether each matrix has failed, a column of eigenvalues in no order, and their vectors as rows.

    The matrix must be finite, and so scaled that the squares of its elements are too.
    """
    space, size = matrix.space, matrix.size[ROWS]
    diagonal, below, tails, taus = _reduced(matrix if lower else matrix.reversed(ROWS).reversed(COLUMNS))
    below, (first, last) = (
        below.part(COLUMNS, 1, size - 1),
        (abs(diagonal.part(COLUMNS, n, 1)) for n in (0, size - 1)),
    )
    # The end with the smaller element comes last, where the eigenvalues of a graded matrix keep their digits.
    turned = ~(last < first) if lower else first < last
    diagonal, below = (_reversed_if(turned, each) for each in (diagonal, below))
    ones, identity = space.full(1, diagonal.type, 1, size), space.identity(diagonal.type, size, size)
    state = [space.full(True, turned.type), turned if lower else ~turned, diagonal, below, ones]
    state += [_reversed_if(turned, identity)] * vectors
    failed, flipped, values, _, signs, *rows = space.repeat_while(_MOST_STEPS * size, state, _qr_step)
    if not vectors:
        return failed, values.transposed, None
    values, basis = (_reversed_if(flipped, each) for each in (values, rows[0].transposed * signs))  # for ties
    basis = _reflected_back(basis, tails, taus)
    return failed, values.transposed, (basis if lower else basis.reversed(ROWS)).adjoint
