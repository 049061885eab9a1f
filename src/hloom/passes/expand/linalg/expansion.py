"""Gives each factorisation and solve one of three forms: unrolled, a call of LAPACK, or loops."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from types import ModuleType

from hloom import ops
from hloom.ir import Computation, Instruction, Module, Op, Shape
from hloom.options import Options
from hloom.passes.expand.decompose import working_type
from hloom.passes.expand.linalg import looped, spectra, sweeps, unrolled
from hloom.passes.expand.linalg.arrays import COLUMNS, INT, ROWS, Array, Space, where
from hloom.passes.expand.linalg.calls import as_lapack_call
from hloom.passes.expand.linalg.limits import Limits
from hloom.passes.rewriter import Graph, Values, rewrite
from hloom.records import record

_KINDS = (ops.Cholesky, ops.TriangularSolve, *ops.Factorisation.__subclasses__())
_VECTORS: dict[type[Op], set[int]] = {ops.Eigh: {0}, ops.Svd: {1, 2}}
"""The results that cost much more than the others."""
_LANES = 16
"""A multiple of every processor's."""


def expand_linear_algebra(module: Module, options: Options, limits: Limits, has_fma: bool) -> Module:
    """For an optimized module, which stays one."""
    computations = list(module.computations())
    nodes = [node for each in computations for node in each.instructions]
    if not any(isinstance(node.op, _KINDS) for node in nodes):
        return module
    with_vectors = {
        node.operands[0]
        for node in nodes
        if isinstance(node.op, ops.GetTupleElement)
        and node.op.index in _VECTORS.get(type(node.operands[0].op), ())
    }
    looping: set[Computation] = set()
    for each in reversed(computations):
        for node in each.instructions:
            if isinstance(node.op, ops.While) or each in looping:
                looping.update(node.op.called)
    repeated = {node for each in looping for node in each.instructions}

    def expand(graph: Graph, op: Op, node: Instruction) -> Instruction:
        site = _Site(graph, limits, has_fma, graph.origin in repeated, graph.origin in with_vectors)
        operands = [graph.convert(each, working_type(each.shape.type)) for each in node.operands]
        results = site.results(ops.make(op, *operands, like=node))
        results = [graph.convert(each, leaf.type) for each, leaf in zip(results, node.shape.leaves())]
        return graph.pack(results) if node.shape.is_tuple else results[0]

    return rewrite(module, {kind: [expand] for kind in _KINDS}, options)


def _work(op: Op, m: int, n: int, vectors: bool) -> int:
    """About how many instructions the unrolled form has: for one right-hand side, or for one Jacobi round."""
    short, long = sorted((m, n))
    match op:
        case ops.Lu():
            return short * (m * n - short**2 // 3) // 2 + short * n * (2 * m - short) + 12 * short
        case ops.PivotsToPermutation():
            return 3 * op.size * n
        case ops.CheckedCholesky():
            return n**3 // 6 + n * n + 6 * n
        case ops.TriangularSolve():
            return 3 * n * n  # loading the matrix across lanes costs more than the arithmetic
        case ops.Qr():
            return short * (m * n - short**2 // 3) + 5 * m * short + 20 * short
        case ops.HouseholderProduct():
            return n * (m * n - n * n // 3) + 2 * m * n
        case ops.Eigh():
            return n * (12 + 3 * n + 3 * n * vectors)
    return short * (12 + 4 * long + 3 * short * vectors)


@record
class _Site:
    graph: Graph
    limits: Limits
    has_fma: bool
    in_loop: bool
    vectors: bool

    def results(self, node: Instruction) -> Values:
        op, first = node.op, node.operands[0].shape
        rank = 1 if isinstance(op, ops.PivotsToPermutation) else 2
        space = Space(self.graph, self.has_fma, first.dims[:-rank])
        if not all(each.shape.size for each in node.operands):
            return [self._of_nothing(node, space, leaf) for leaf in node.shape.leaves()]
        if isinstance(op, ops.Cholesky):
            return [self._cholesky(op, node, space)]
        m, n = (1, *first.dims)[-2:]
        count = node.shape.size // n if isinstance(op, ops.TriangularSolve) else math.prod(space.batch)
        work = _work(op, m, n, self.vectors) * (4 if first.type.is_complex else 1)
        most = self.limits.most_unrolled(count, self.in_loop, type(op) in _VECTORS)
        by_qr = work > most and self._may_tridiagonalise(op, first, count)
        if work > most and self.limits.has_lapack and rank == 2 and not by_qr:
            return as_lapack_call(self.graph, node, self.vectors)
        if (work <= most or by_qr) and type(op) in _VECTORS and self.limits.cached_bytes:
            fitting = self.limits.cached_bytes * self.graph.options.threads * count // first.bytes
            if count > 6 * (chunk := max(fitting // (1 + self.vectors), 4 * _LANES)):
                return self._in_chunks(node, count, chunk)
        space = replace(space, batch_last=work <= most or by_qr)
        operands = [space.take_in(each) for each in node.operands]
        if by_qr and isinstance(op, ops.Eigh):
            arrays: Sequence[Array | None] = spectra.eigh(operands[0], op.lower, self.vectors, None)
        else:
            arrays = self._generated(op, operands, work)
        return [
            self.graph.full(0, leaf) if array is None else array.give_out(leaf)
            for array, leaf in zip(arrays, node.shape.leaves())
        ]

    def _may_tridiagonalise(self, op: Op, matrices: Shape, count: int) -> bool:
        side, limits = matrices.dims[-1], self.limits
        fits = 1 < side <= limits.tridiagonal_bytes[self.vectors] // matrices.type.real.dtype.itemsize
        repays = count >= limits.least_batch * (1 if self.in_loop else 4) or not limits.has_lapack
        return isinstance(op, ops.Eigh) and fits and repays

    def _in_chunks(self, node: Instruction, count: int, most: int) -> Values:
        """The last chunk may overlap the one before, and then gives those matrices the same bits again."""
        graph, rank = self.graph, node.operands[0].shape.rank - 2
        vectors = count // -(-count // most) // _LANES + 1
        chunk = (vectors | 1) * _LANES  # odd, so that the elements' rows spread over the cache's sets
        leaves = node.shape.leaves()
        wanted = [n for n in range(len(leaves)) if self.vectors or n not in _VECTORS[type(node.op)]]

        def step(inner: Graph, state: Values) -> Values:
            trip, whole, *results = state
            first, zero = inner.apply("multiply", trip, chunk), inner.scalar(0, trip.shape.type)
            part = inner.dynamic_slice(whole, [first, zero, zero], (chunk, *whole.shape.dims[1:]))
            found = inner.unpack(inner.make(node.op, part))
            starts = ([first, *[zero] * (each.shape.rank - 1)] for each in results)
            return whole, *map(inner.update, results, (found[n] for n in wanted), starts)

        whole = graph.reshape(node.operands[0], (count, *node.operands[0].shape.dims[rank:]))
        blanks = [graph.full(0, leaf.with_dims((count, *leaf.dims[rank:]))) for leaf in leaves]
        filled = graph.repeat(-(-count // chunk), [whole, *(blanks[n] for n in wanted)], step)[1:]
        results = dict(enumerate(blanks)) | dict(zip(wanted, filled))
        return [graph.reshape(results[n], leaf.dims) for n, leaf in enumerate(leaves)]

    def _of_nothing(self, node: Instruction, space: Space, shape: Shape) -> Instruction:
        """A result where an operand is empty: no reflections, no swaps, or any basis."""
        if shape.size and isinstance(node.op, ops.PivotsToPermutation):
            return self.graph.iota(INT, shape.dims, shape.rank - 1)
        if shape.size and shape.rank == len(space.batch) + 2:
            return space.identity(shape.type, *shape.dims[-2:]).give_out(shape)
        return self.graph.full(0, shape)

    def _cholesky(self, op: ops.Cholesky, node: Instruction, space: Space) -> Instruction:
        factor, info = map(
            space.take_in, self.graph.unpack(self.graph.make(ops.CheckedCholesky(op.lower), *node.operands))
        )
        outside = factor.rows < factor.columns if op.lower else factor.rows > factor.columns
        return where(outside, 0, where(info.eq(0), factor, math.nan)).give_out(node.shape)

    def _generated(self, op: Op, operands: Sequence[Array], work: int) -> Sequence[Array | None]:
        a = operands[0]
        form: ModuleType = unrolled if a.space.batch_last else looped
        results: Sequence[Array]
        match op:
            case ops.Lu():
                results = form.lu(a)
            case ops.PivotsToPermutation():
                results = form.permutation(a, op.size)
            case ops.CheckedCholesky():
                factor, info = form.cholesky(a if op.lower else a.transposed)
                results = factor if op.lower else factor.transposed, info
            case ops.TriangularSolve():
                results = [self._solve(op, a, operands[1], work)]
            case ops.Qr():
                results = form.qr(a)
            case ops.HouseholderProduct():
                results = form.householder_product(*operands)
            case ops.Eigh():
                return spectra.eigh(a, op.lower, self.vectors, self._sweep(a, work))
            case ops.Svd():
                return spectra.svd(a, op.full_matrices, self.vectors, self._sweep(a, work))
        return results

    def _sweep(self, a: Array, work: int) -> spectra.Sweep:
        if not a.space.batch_last:
            return sweeps.looped_sweep
        return partial(sweeps.unrolled_sweep, work * min(a.size) <= self.limits.in_lanes)

    def _solve(self, op: ops.TriangularSolve, a: Array, b: Array, work: int) -> Array:
        """Once the problem has the form AX = B."""
        flipped = (op.transpose_a != "NO_TRANSPOSE") == op.left_side
        a = a.conj if op.transpose_a == "ADJOINT" else a
        a, b = a.transposed if flipped else a, b if op.left_side else b.transposed
        modes, columns = (op.lower != flipped, op.unit_diagonal), b.size[COLUMNS]
        if not a.space.batch_last:
            (x,) = looped.solve(a, b, *modes)
        elif columns == 1 or (columns <= self.limits.most_columns and work * columns <= self.limits.alone):
            (x,) = unrolled.solve(a, b, *modes)
        else:  # each column is a member of the batch
            graph, size = self.graph, a.size[ROWS]
            space = replace(a.space, batch=(columns, *a.space.batch))
            shared = graph.broadcast(a.node, space.dims(size, size), (0, 1, *range(3, a.node.shape.rank + 1)))
            split = graph.reshape(b.node, space.dims(size, 1))
            (x,) = unrolled.solve(Array(space, shared), Array(space, split), *modes)
            x = Array(a.space, graph.reshape(x.node, b.node.shape.dims))
        return x if op.left_side else x.transposed
