"""The steps of `geqrf`, `orgqr`, `syevd`, `gesdd` and `trsm`, with hloom's own routines for those of BLAS.

What remains of an eigenproblem or an SVD goes to LAPACK's divide and conquer, so vectors have LAPACK's signs.
"""

from __future__ import annotations

from dataclasses import replace

from hloom.records import record
from hloom.runtime.calls.lapack.driver import ABSOLUTE
from hloom.runtime.calls.lapack.own import householder, moves, substitution
from hloom.runtime.calls.lapack.own.vectors import lanes_of
from hloom.runtime.calls.lapack.recipe import REPAYING_SIDE, Recipe, Ref, Work

_LEAST_ELEMENTS = 20_000
"""In a whole batch. Fewer take LAPACK less time than it takes to load a routine."""
_MOST_SQUARE_BYTES, _MOST_BYTES = 300_000, 1 << 20
"""Beyond the first, for the square on the short side, LAPACK's blocking wins. The second is for all of it."""
_LONGEST_COLUMN = 2000
"""On longer ones BLAS is as fast, and needs no padded copy."""


def suits(p: Recipe, m: int, n: int) -> bool:
    fits = min(m, n) ** 2 * p.type.bytes <= _MOST_SQUARE_BYTES and m * n * p.type.bytes <= _MOST_BYTES
    return fits and p.count * m * n >= _LEAST_ELEMENTS


def suits_qr(p: Recipe, m: int, n: int) -> bool:
    return m <= _LONGEST_COLUMN and suits(p, m, n)


def suits_solve(p: Recipe, rows: int, n: int) -> bool:
    """A larger triangle comes from a factorisation on BLAS's threads, which are still spinning."""
    fits = rows >= lanes_of(p.type) and n < REPAYING_SIDE
    return not p.type.is_complex and fits and p.count * rows * n >= _LEAST_ELEMENTS


@record
class Matrix:
    at: Ref
    m: int
    n: int
    lead: int
    """From one column to the next."""
    step: int = 1
    """From one row to the next."""
    is_conjugated: bool = False

    @staticmethod
    def dense(at: Ref, m: int, n: int) -> Matrix:
        return Matrix(at, m, n, m)

    @property
    def adjoint(self) -> Matrix:
        return Matrix(self.at, self.n, self.m, self.step, self.lead, not self.is_conjugated)

    def reversed(self, rows: bool = True, columns: bool = True) -> Matrix:
        at = self.at.skip((self.m - 1) * self.step * rows + (self.n - 1) * self.lead * columns)
        return replace(self, at=at, lead=self.lead * (-1) ** columns, step=self.step * (-1) ** rows)

    @property
    def arguments(self) -> tuple[Ref, int, int, int]:
        return self.at, self.lead, self.m, self.n


@record
class _Reflectors:
    vectors: Matrix
    taus: Ref
    count: int
    shift: int = 0

    @property
    def arguments(self) -> tuple[Ref, int, Ref, int, int]:
        return self.vectors.at, self.vectors.lead, self.taus, self.count, self.shift

    def times(self, p: Recipe, a: Matrix, is_identity: bool = False) -> None:
        p.run(householder.times_from_left, *a.arguments, *self.arguments, is_identity)

    def after(self, p: Recipe, a: Matrix) -> None:
        """Multiplies from the right by the adjoint."""
        p.run(householder.times_from_right, *a.arguments, *self.arguments, p.scratch(a.lead))


def _blank(p: Recipe, m: int, n: int) -> Matrix:
    lead = m + -m % lanes_of(p.type)
    return Matrix(p.scratch(lead * n), m, n, lead)


def _place(
    p: Recipe,
    target: Matrix,
    a: Matrix,
    below: int | None = None,
    above: int | None = None,
    ones: int | None = None,
) -> Matrix:
    """See `moves.place`. By default all of `a` is copied, and there are no ones."""
    band = a.m if below is None else below, a.n if above is None else above
    source = a.at, a.step, a.lead, a.is_conjugated, a.m, a.n
    p.run(moves.place, target.at, target.lead, target.n, *source, *band, target.n if ones is None else ones)
    return target


def _padded(p: Recipe, a: Matrix, **band: int) -> Matrix:
    return _place(p, _blank(p, a.m, a.n), a, **band)


def _normalised(p: Recipe, a: Matrix) -> Ref:
    size = p.scratch(1, p.type.real)
    p.run(moves.normalise, a.at, a.lead * a.n, size)
    return size


def _reversed_reals(p: Recipe, reals: Ref, target: Ref) -> Ref:
    p.call("copy", reals.size, reals, -1, target, 1, real=True)
    return target


def _widened(p: Recipe, reals: Ref, n: int) -> Matrix:
    """A real square matrix, in the type of the routine."""
    square = p.scratch(n * n) if p.type.is_complex else reals
    if p.type.is_complex:
        p.call("lacp2", "G", n, n, reals, n, square, n)
    return Matrix.dense(square, n, n)


def _qr(p: Recipe, a: Matrix, taus: Ref, packed: Ref) -> _Reflectors:
    p.run(householder.qr, *a.arguments, taus, packed)
    return _Reflectors(a, taus, min(a.m, a.n))


def geqrf(p: Recipe, a: Matrix, taus: Ref) -> None:
    _qr(p, _padded(p, a), taus, a.at)


def orgqr(p: Recipe, a: Matrix, taus: Ref) -> None:
    reflectors = _Reflectors(_padded(p, a, above=-1, ones=0), taus, taus.size)
    q = _place(p, _blank(p, a.m, a.n), replace(a, n=0), ones=0)
    reflectors.times(p, q, is_identity=True)
    _place(p, a, q)


def syevd(p: Recipe, a: Matrix, values: Ref, info: Ref, lower: bool, vectors: bool) -> None:
    """LAPACK reduces an upper triangle from the far end, like the lower one of the reversed matrix."""
    n, real = a.n, p.type.real
    reduced = _padded(p, a if lower else a.reversed(), above=0)
    d, e, taus = values if lower else p.scratch(n, real), p.scratch(n - 1, real), p.scratch(n)
    size = _normalised(p, reduced)
    p.run(householder.tridiagonalise, reduced.at, reduced.lead, n, d, e, taus, p.scratch(reduced.lead))
    if not lower:
        d, e = _reversed_reals(p, d, values), _reversed_reals(p, e, p.scratch(n, real))
    if vectors:
        work = Work(real, 1 + 4 * n + n * n), Work(p.integer, 3 + 5 * n)
        p.call("stedc", "I", n, d, e, a.at, n, *work, info, real=True)
        z = _padded(p, _widened(p, a.at, n).reversed(not lower, False))
        _Reflectors(reduced, taus, n - 1, 1).times(p, z)
        _place(p, a, z.reversed(not lower, False))
    else:
        p.call("sterf", n, d, e, info, real=True)
    p.call("scal", n, size, values, 1, real=True)


def _bidiagonalised(p: Recipe, a: Matrix, d: Ref, e: Ref) -> tuple[_Reflectors, _Reflectors]:
    right = _place(p, _blank(p, a.n, a.n), replace(a, n=0))
    taus, others = p.scratch(a.n), p.scratch(a.n)
    p.run(
        householder.bidiagonalise, *a.arguments, d, e, taus, right.at, right.lead, others, p.scratch(a.lead)
    )
    return _Reflectors(a, taus, a.n), _Reflectors(right, others, a.n - 1, 1)


def gesdd(p: Recipe, a: Matrix, values: Ref, info: Ref, is_oblong: bool, *vectors: Matrix) -> None:
    """`vectors` are U and V', or none."""
    is_wide, n = a.m < a.n, min(a.m, a.n)
    tall = _padded(p, a.adjoint if is_wide else a)
    size, e = _normalised(p, tall), p.scratch(n, p.type.real)
    outer: list[_Reflectors | None] = [None, None]
    if is_oblong:
        r = Matrix(p.scratch(a.m * a.n), n, n, tall.m)
        outer[is_wide] = _qr(p, tall, p.scratch(n), r.at)
        tall = _padded(p, r.adjoint, above=0) if is_wide else _padded(p, r, below=0)
    is_lower = is_wide and not is_oblong
    inner = _bidiagonalised(p, tall, values, e)[:: -1 if is_lower else 1]
    squares = n * n * bool(vectors)
    u, vt, work = (p.scratch(count, p.type.real) for count in (squares, squares, 3 * squares + 8 * n))
    modes, integers = ("L" if is_lower else "U", "I" if vectors else "N"), p.scratch(8 * n, p.integer)
    p.call("bdsdc", *modes, n, values, e, u, n, vt, n, work, integers, work, integers, info, real=True)
    p.call("scal", n, size, values, 1, real=True)
    multiplies = _Reflectors.times, _Reflectors.after
    for result, small, multiply, first, second in zip(vectors, (u, vt), multiplies, inner, outer):
        ones = n if result.m == result.n else None
        whole = _place(p, _blank(p, result.m, result.n), _widened(p, small, n), ones=ones)
        multiply(first, p, replace(whole, m=n, n=n) if second else whole)
        if second:
            multiply(second, p, whole)
        _place(p, result, whole)


def trsm(p: Recipe, a: Ref, b: Ref, x: Ref, m: int, n: int, most_rows: int, upper: bool, unit: bool) -> None:
    """`x a = b`, for `m` rows, of which each share of the work has `most_rows` at most."""
    if not upper:
        a, b, x = a.skip(n * n - 1), b.skip((n - 1) * m), x.skip((n - 1) * m)
    panel = p.scratch((n + substitution.UNKNOWNS) * substitution.VECTORS * lanes_of(p.type))
    rows_left = Ref(ABSOLUTE, m, -most_rows * (most_rows < m))
    p.run(substitution.substitute, a, n, 1 if upper else -1, unit, b, x, m, rows_left, most_rows, panel)
