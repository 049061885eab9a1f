"""The ops as the LAPACK calls that JAX emits, for matrices so large that LAPACK is faster."""

from __future__ import annotations

from collections.abc import Sequence

from hloom import ops
from hloom.ir import ElementType, Instruction, Layout, Shape
from hloom.passes.rewriter import Graph, Values

PREFIXES = {ElementType.F32: "s", ElementType.F64: "d", ElementType.C64: "c", ElementType.C128: "z"}
COMPLEX_NAMES = {"orgqr": "ungqr", "syevd": "heevd"}
TRANSPOSES = {"NO_TRANSPOSE": "N", "TRANSPOSE": "T", "ADJOINT": "C"}
_LEAST_COLUMNS, _LEAST_TERMS = 64, 1_000_000
"""For each thread of a triangular solve."""
_THREADED_BY_BLAS = 700
"""From this side on, the runtime lets BLAS use its own threads."""


def column_major(shape: Shape, batch_rank: int) -> Shape:
    order = (*range(batch_rank, shape.rank), *reversed(range(batch_rank)))
    return Shape(shape.type, shape.dims, Layout(order))


def _call(
    graph: Graph, routine: str, operands: Values, results: Sequence[Shape], updated: int = 0, **letters: str
) -> list[Instruction]:
    """The first result takes the place of the operand that is `updated`."""
    type, rank = operands[0].shape.type, operands[0].shape.rank - 2
    routine = COMPLEX_NAMES.get(routine, routine) if type.is_complex else routine
    config = ", ".join(f"{name} = {ord(letter)} : ui8" for name, letter in sorted(letters.items()))
    op = ops.CustomCall(
        f"lapack_{PREFIXES[type]}{routine}_ffi",
        f"{{{config}}}",
        "API_VERSION_TYPED_FFI",
        tuple(column_major(each.shape, rank) for each in operands),
        (((0,), updated, ()),),
    )
    return graph.unpack(
        graph.emit(op, operands, Shape.tuple_of(column_major(each, rank) for each in results))
    )


def _solve(graph: Graph, op: ops.TriangularSolve, a: Instruction, b: Instruction) -> Instruction:
    """One matrix with many right-hand sides becomes a batch, each with some of them, for threads to share."""
    side, diag, trans = "RL"[op.left_side], "NU"[op.unit_diagonal], TRANSPOSES[op.transpose_a]
    letters = {"side": side, "uplo": "UL"[op.lower], "trans_x": trans, "diag": diag}
    size, along = a.shape.dims[-1], b.shape.rank - 2 + op.left_side
    count = b.shape.dims[along]
    parts = min(graph.options.threads, count // _LEAST_COLUMNS, size * size * count // _LEAST_TERMS)
    if parts < 2 or a.shape.size > size * size or size >= _THREADED_BY_BLAS:
        return _call(graph, "trsm", (a, b), [b.shape], 1, **letters)[0]
    order, width = (1, 0) if op.left_side else (0, 1), -(-count // parts)
    sides = graph.transpose(graph.reshape(b, b.shape.dims[-2:]), order)
    pad = ops.Pad((0, 0), (parts * width - count, 0), (0, 0))
    split = graph.reshape(graph.make(pad, sides, graph.scalar(0, b.shape.type)), (parts, width, size))
    turned = (0, *(dim + 1 for dim in order))
    split, copies = (
        graph.transpose(split, turned),
        graph.broadcast(graph.reshape(a, (size, size)), (parts, size, size), (1, 2)),
    )
    (x,) = _call(graph, "trsm", (copies, split), [split.shape], 1, **letters)
    joined = graph.slice(
        graph.reshape(graph.transpose(x, turned), (parts * width, size)), (0, 0), (count, size)
    )
    return graph.reshape(graph.transpose(joined, order), b.shape.dims)


def as_lapack_call(graph: Graph, node: Instruction, vectors: bool) -> Values:
    """The results of an op on one of LAPACK's types. Without `vectors`, those have no meaning."""
    op, operands, results = node.op, node.operands, node.shape.leaves()
    uplo = "L" if getattr(op, "lower", False) else "U"
    match op:
        case ops.Lu():
            factors, pivots, info = _call(graph, "getrf", operands, results)
            return factors, graph.apply("subtract", pivots, 1), info
        case ops.CheckedCholesky():
            return _call(graph, "potrf", operands, results, uplo=uplo)
        case ops.TriangularSolve():
            return [_solve(graph, op, *operands)]
        case ops.Qr():
            return _call(graph, "geqrf", operands, results)
        case ops.HouseholderProduct():
            return _call(graph, "orgqr", operands, results)
        case ops.Eigh():
            return _call(graph, "syevd", operands, results, mode="NV"[vectors], uplo=uplo)
    assert isinstance(op, ops.Svd)
    mode = "SA"[op.full_matrices] if vectors else "N"
    routine = "gesvd" if op.by_qr else "gesdd"
    return _call(graph, routine, operands, [operands[0].shape, *results], mode=mode)[1:]
