"""Unblocked Householder reductions, which choose the reflectors that LAPACK chooses.

Matrices are column-major, and `lead`, the distance between columns, is a multiple of the lanes. Columns are
padded with zeros and reflectors begin with zeros, so no loop has a tail. A prime is the conjugate transpose.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hloom.runtime.calls.lapack.own.moves import divide, largest
from hloom.runtime.calls.lapack.own.vectors import Pointer, Reals, VectorWriter
from hloom.runtime.routines.numbers import Number
from hloom.runtime.routines.writer import Variable

Span = tuple[Number, Number]


def _in_groups(w: VectorWriter, columns: Span) -> Iterator[Sequence[Number]]:
    """A group shares each load of a reflector, and its sums hide one another's latency."""
    return w.groups(*columns, 2 if w.type.is_complex else 4)


def _tail_squares(w: VectorWriter, x: Pointer, k: Number, m: Number) -> Number:
    """Also clears what lies before the tail."""
    total = Variable(w.zeros.parts)
    for i in w.vectors(k, m):
        x[i] = tail = x.vector(i).where(w.lanes_after(k - i), 0)
        total.now = total.now.plus_product(tail.parts, tail.parts)
    return total.now.sum


def _make_reflector(w: VectorWriter, x: Pointer, k: Number, m: Number) -> tuple[Number, Number]:
    """Gives a real `beta` and `tau`, and overwrites `x[k:m]` with `v`: `x = (I - tau v v') beta e`."""
    alpha, tau, size = Variable(x[k]), Variable(w.element(0)), Variable(w.real(1))
    tail = Variable(_tail_squares(w, x, k, m))

    def whole() -> Number:
        return tail.now + (alpha.now.parts * alpha.now.parts).sum

    reflects = Variable(tail.now.differs(0))
    if w.type.is_complex:
        reflects.now |= alpha.now.picked([1]).differs(0)
    with w.when(~((tail.now > float(w.limits.tiny / w.limits.eps**2)) & (whole() < float(w.limits.max)))):
        most = largest(w, x, k, m)
        reflects.now |= most > 0
        with w.when(reflects.now):
            size.now = most.larger(abs(alpha.now.parts).folded(Number.larger))
            divide(w, x, k, m, size.now)
            alpha.now, tail.now = alpha.now / size.now, _tail_squares(w, x, k, m)
    beta = Variable(alpha.now.real)
    with w.when(reflects.now):
        beta.now = -whole().apply("sqrt").apply("copysign", beta.now)
        gap = alpha.now - w.element(beta.now)
        tau.now, factor = -gap / beta.now, gap.reciprocal
        for i in w.vectors(k, m):
            x[i] = (x.vector(i) * factor).where(w.lanes_after(k - i), 0)
    x[k] = w.element(1)
    return beta.now * size.now, tau.now


def _reflect_columns(
    w: VectorWriter, a: Pointer, lead: Number, rows: Span, columns: Span, v: Pointer, tau: Number
) -> None:
    with w.when(tau.differs(0)):
        for group in _in_groups(w, columns):
            dots = [(a + j * lead, Variable(w.zeros)) for j in group]
            for i in w.vectors(*rows):
                part = v.vector(i).conj
                for column, dot in dots:
                    dot.now = dot.now.plus_product(column.vector(i), part)
            factors = [(column, dot.now.sum * -tau) for column, dot in dots]
            top = rows[0] & -w.lanes
            part, inside = v.vector(top), w.lanes_after(rows[0] - 1 - top)
            for column, factor in factors:  # a NaN must not reach the rows above
                column[top] = column.vector(top).plus_product(part, factor.where(inside, w.zeros))
            for i in w.vectors(top + w.lanes, rows[1]):
                part = v.vector(i)
                for column, factor in factors:
                    column[i] = column.vector(i).plus_product(part, factor)


def _multiply(
    w: VectorWriter, a: Pointer, lead: Number, rows: Span, columns: Span, v: Pointer, y: Pointer
) -> None:
    """`y = a v`."""
    for i in w.vectors(*rows):
        y[i] = w.zeros
    for group in _in_groups(w, columns):
        (first, weight), *others = ((a + j * lead, v[j]) for j in group)
        for i in w.vectors(*rows):
            total = first.vector(i) * weight
            for column, factor in others:
                total = total.plus_product(column.vector(i), factor)
            y[i] = y.vector(i) + total


def _add_outer(
    w: VectorWriter,
    a: Pointer,
    lead: Number,
    rows: Span,
    columns: Span,
    scale: Number,
    *pairs: tuple[Pointer, Pointer],
) -> None:
    """`a += scale x y'` for each pair of `x` and `y`."""
    for group in _in_groups(w, columns):
        factors = [(a + j * lead, [y[j].conj * scale for _, y in pairs]) for j in group]
        for i in w.vectors(*rows):
            parts = [x.vector(i) for x, _ in pairs]
            for column, weights in factors:
                total = column.vector(i)
                for part, weight in zip(parts, weights):
                    total = total.plus_product(part, weight)
                column[i] = total


def _reflect_rows(
    w: VectorWriter,
    a: Pointer,
    lead: Number,
    rows: Span,
    columns: Span,
    v: Pointer,
    tau: Number,
    work: Pointer,
) -> None:
    with w.when(tau.differs(0)):
        _multiply(w, a, lead, rows, columns, v, work)
        _add_outer(w, a, lead, rows, columns, -tau, (work, v))


def qr(
    w: VectorWriter, a: Pointer, lead: Number, m: Number, n: Number, taus: Pointer, packed: Pointer
) -> None:
    """Leaves the reflectors in `a`, and the result of `geqrf` in `packed`, which has no padding."""
    for k in w.range(0, n):
        v, result = a + k * lead, packed + k * m
        w.copy(result, v, k.apply("smin", m))
        with w.when(k < m):
            beta, taus[k] = _make_reflector(w, v, k, m)
            _reflect_columns(w, a, lead, (k, m), (k + 1, n), v, taus[k].conj)
            w.copy(result + k, v + k, m - k)
            result[k] = w.element(beta)


def tridiagonalise(
    w: VectorWriter, a: Pointer, lead: Number, n: Number, d: Reals, e: Reals, taus: Pointer, work: Pointer
) -> None:
    """As `sytrd` does with the lower triangle. Both are kept, which makes every step a rectangle."""
    for j in w.range(0, n):
        a[j * lead + j] = w.element(a[j * lead + j].real)
        for i in w.range(j + 1, n):
            a[i * lead + j] = a[j * lead + i].conj
    for k in w.range(0, n - 1):
        v, rest = a + k * lead, (k + 1, n)
        d[k] = v[k].real
        e[k], tau = _make_reflector(w, v, *rest)
        taus[k] = tau
        with w.when(tau.differs(0)):
            _multiply(w, a, lead, rest, rest, v, work)
            dot = Variable(w.zeros.parts)
            for i in w.vectors(*rest):
                dot.now = dot.now.plus_product(work.vector(i).parts, v.vector(i).parts)
            factor = dot.now.sum * (tau * tau.conj).real * -0.5
            for i in w.vectors(*rest):
                work[i] = (work.vector(i) * tau).plus_product(v.vector(i), factor)
            _add_outer(w, a, lead, rest, rest, w.real(-1), (v, work), (work, v))
    d[n - 1] = a[(n - 1) * (lead + 1)].real


def bidiagonalise(
    w: VectorWriter,
    a: Pointer,
    lead: Number,
    m: Number,
    n: Number,
    d: Reals,
    e: Reals,
    left_taus: Pointer,
    right: Pointer,
    right_lead: Number,
    right_taus: Pointer,
    work: Pointer,
) -> None:
    """As `gebrd` does where `m >= n`. The rows' reflectors become the columns of `right`, a zero matrix."""
    for k in w.range(0, n):
        v, rest = a + k * lead, (k + 1, n)
        d[k], left_taus[k] = _make_reflector(w, v, k, m)
        with w.when(k + 1 < n):
            _reflect_columns(w, a, lead, (k, m), rest, v, left_taus[k].conj)
            u = right + k * right_lead
            for j in w.range(*rest):
                u[j] = a[j * lead + k].conj
            e[k], right_taus[k] = _make_reflector(w, u, *rest)
            _reflect_rows(w, a, lead, (k + 1, m), rest, u, right_taus[k], work)


def times_from_left(
    w: VectorWriter,
    a: Pointer,
    lead: Number,
    m: Number,
    n: Number,
    reflectors: Pointer,
    their_lead: Number,
    taus: Pointer,
    count: Number,
    shift: Number,
    is_identity: Number,
) -> None:
    """`a = Q a`, where reflector `k` of `Q` starts in row `k + shift`."""
    for done in w.range(0, count):
        k = count - 1 - done
        v = reflectors + k * their_lead
        _reflect_columns(w, a, lead, (k + shift, m), ((k + shift) * is_identity, n), v, taus[k])


def times_from_right(
    w: VectorWriter,
    a: Pointer,
    lead: Number,
    m: Number,
    n: Number,
    reflectors: Pointer,
    their_lead: Number,
    taus: Pointer,
    count: Number,
    shift: Number,
    work: Pointer,
) -> None:
    """`a = a Q'`."""
    for done in w.range(0, count):
        k = count - 1 - done
        _reflect_rows(
            w, a, lead, (w.integer(0), m), (k + shift, n), reflectors + k * their_lead, taus[k].conj, work
        )
