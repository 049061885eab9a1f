"""Eigenvalues and singular values: scaling, ordering, and Jacobi's method, which treats all matrices alike.

Sweeps repeat until all the matrices have settled. One that has is no longer changed, so its result does not
depend on its neighbours.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hloom import ops
from hloom.ir import Instruction, Shape
from hloom.passes.expand.linalg import tridiagonal
from hloom.passes.expand.linalg.arrays import COLUMNS, INT, ROWS, Array, where
from hloom.passes.expand.linalg.formulas import binade, is_coupled
from hloom.passes.expand.linalg.sweeps import Method, diagonal

Sweep = Callable[[Method, Array, Sequence[Array]], list[Array]]
_MOST_SWEEPS = 100
"""Far more than are ever needed, since convergence is quadratic."""


class _Scale(NamedTuple):
    """Brings a matrix near a fixed power of two, where the products that Jacobi's method forms all fit."""

    up: Array
    down: Array
    target: float
    is_finite: Array

    @staticmethod
    def of(a: Array, power: int) -> _Scale:
        """`power` is how many elements are ever multiplied together."""
        size = a.magnitude.sum(ROWS).sum(COLUMNS)
        is_finite = ~(~(a * 0).eq(0)).any()
        return _Scale(*binade(size), 2.0 ** (a.limits.maxexp * 5 // 8 // power), is_finite)

    def apply(self, a: Array) -> Array:
        return where(self.is_finite, a * self.down * self.target, 0)

    def undo(self, values: Array) -> Array:
        return self.spoil(values * (1 / self.target) * self.up)

    def spoil(self, result: Array) -> Array:
        return where(self.is_finite, result, math.nan)


def _products(left: Array, right: Array, combine: Callable[[Array, Array], Array]) -> Array:
    """The product of `left` and the transpose of `right`, with `combine` in place of multiplication."""
    space, graph, first = left.space, left.space.graph, left.space.axis(ROWS)

    def lifted(x: Array, at: int) -> Array:
        dims = x.node.shape.dims
        return Array(space, graph.reshape(x.node, (*dims[:at], 1, *dims[at:])))

    terms = combine(lifted(left, first + 1), lifted(right, first))
    return Array(space, graph.reduce("add", terms.node, [first + 2], 0))


def _is_unsettled(method: Method, a: Array) -> Array:
    """The tolerance is wider than a sweep's, by as much as rounding may make the two disagree."""
    tolerance = float(a.limits.eps)
    if not method.two_sided:
        tolerance *= 1 + math.sqrt(a.size[COLUMNS])
        a = _products(a, a.conj, Array.__mul__)
    own = diagonal(a.real)
    return (is_coupled(own, own.transposed, a, tolerance, method.floor) & (a.rows < a.columns)).any()


def _settled(sweep: Sweep, method: Method, a: Array, vectors: bool) -> list[Array]:
    """Whether each matrix has failed to settle, the matrices, and the products of their rotations."""
    space, size = a.space, a.size[ROWS]
    arrays = [_is_unsettled(method, a), a, *([space.identity(a.type, size, size)] if vectors else [])]
    if size == 1:
        return arrays

    def step(busy: Array, *state: Array) -> Sequence[Array]:
        rest = sweep(method, busy, state)
        return busy & _is_unsettled(method, rest[0]), *rest

    return space.repeat_while(_MOST_SWEEPS, arrays, step)


def _sorter(keys: Array) -> Callable[[Array], Array]:
    """What puts the rows of a matrix in the rising order of a column of keys, stably."""
    others = keys.transposed
    is_after = (keys < others) | (keys.eq(others) & (keys.rows < others.columns))
    is_source = where(is_after, 1, 0).sum(ROWS).eq(keys.rows)
    if keys.space.batch_last:  # selects stay in lanes, where each lane would gather its own rows
        return lambda a: _products(is_source, a.transposed, lambda chosen, x: where(chosen, x, 0))
    return lambda a: a.take_rows(where(is_source, others.columns, 0).sum(COLUMNS))


def _hermitian(given: Array, lower: bool) -> Array:
    rows, columns = given.rows, given.columns
    a = where(rows > columns if lower else rows < columns, given, given.adjoint)
    return where(rows.eq(columns), given.real, a) if a.type.is_complex else a


def _by_jacobi(a: Array, lower: bool, vectors: bool, sweep: Sweep) -> tuple[Array, Array, Array | None]:
    """As `tridiagonal.eigh`."""
    failed, a, *rotations = _settled(sweep, Method(two_sided=True), a, vectors)
    rows = rotations[0] if vectors else None
    if rows and a.type.is_complex:
        edge = 0 if lower else a.size[ROWS] - 1
        column = rows.part(COLUMNS, edge, 1)
        rows = where(
            a.columns.eq(edge), abs(column), rows * where(column.eq(0), 1, column.conj.apply("sign"))
        )
    return failed, diagonal(a.real), rows


def eigh(given: Array, lower: bool, vectors: bool, sweep: Sweep | None) -> list[Array | None]:
    """With no sweep, by the QR algorithm."""
    space = given.space
    if given.size[ROWS] == 1:
        return [space.full(1, given.type), given.real, space.full(0, INT)]
    a = _hermitian(given, lower)
    scale = _Scale.of(a, 2)
    a = scale.apply(a)
    failed, values, rows = (
        _by_jacobi(a, lower, vectors, sweep) if sweep else tridiagonal.eigh(a, lower, vectors)
    )
    in_order = _sorter(values)
    basis = rows and scale.spoil(in_order(rows).adjoint)
    return [basis, scale.undo(in_order(values)), where(failed | ~scale.is_finite, 1, 0)]


def _orthonormal(rows: Array, count: int) -> Array:
    """`count` columns, the first of which lie along the adjoints of orthogonal rows, longest first.

    QR finds them even where a row is zero, or is nothing but rounding error.
    """
    space, graph, few = rows.space, rows.space.graph, rows.size[ROWS]

    def operand(a: Array) -> Instruction:
        return a.give_out(Shape(a.type, (*space.batch, *a.size)))

    packed, taus = graph.unpack(graph.make(ops.Qr(), operand(rows.adjoint)))
    vectors = space.take_in(packed)
    vectors = vectors.widened(count) if count > few else vectors
    q = space.take_in(graph.make(ops.HouseholderProduct(), operand(vectors), taus))
    return where(diagonal(vectors.real.transposed).transposed < 0, -q, q)


def svd(given: Array, full_matrices: bool, vectors: bool, sweep: Sweep) -> list[Array | None]:
    is_tall = given.size[ROWS] > given.size[COLUMNS]
    a = given.adjoint if is_tall else given
    scale = _Scale.of(a, 4)
    method = Method(two_sided=False, floor=(scale.target * float(a.limits.eps) ** 2) ** 2)
    failed, a, *rotations = _settled(sweep, method, scale.apply(a), vectors)
    up, down = binade(a.magnitude.sum(COLUMNS))
    values = (a * down).squared.sum(COLUMNS).apply("sqrt") * up
    in_order, info = _sorter(-values), where(scale.is_finite, where(failed, 1, 0), -4)
    if not vectors:
        return [scale.undo(in_order(values)), None, None, info]
    short = scale.spoil(in_order(rotations[0]).adjoint)
    long = scale.spoil(_orthonormal(in_order(a), a.size[COLUMNS if full_matrices else ROWS]))
    u, v = (long, short) if is_tall else (short, long)
    return [scale.undo(in_order(values)), u, v.adjoint, info]
