"""The ops as the LAPACK calls that JAX emits, for matrices so large that LAPACK is faster."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from hloom import ops
from hloom.ir import ElementType, Instruction, Layout, Shape
from hloom.passes.rewriter import Graph, Values

PREFIXES = {ElementType.F32: "s", ElementType.F64: "d", ElementType.C64: "c", ElementType.C128: "z"}
COMPLEX_NAMES = {"orgqr": "ungqr", "syevd": "heevd"}
TRANSPOSES = {"NO_TRANSPOSE": "N", "TRANSPOSE": "T", "ADJOINT": "C"}
_LEAST_IN_LANES = 8
"""So many right-hand sides are passed as rows, in which the runtime solves for a vector of them at once."""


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
    rank = b.shape.rank
    turn = (*range(rank - 2), rank - 1, rank - 2)
    in_lanes = not b.shape.type.is_complex and b.shape.dims[-2 + op.left_side] >= _LEAST_IN_LANES
    if in_lanes and op.left_side:
        trans = "TRANSPOSE" if op.transpose_a == "NO_TRANSPOSE" else "NO_TRANSPOSE"
        mirrored = replace(op, left_side=False, transpose_a=trans)
        return graph.transpose(_solve(graph, mirrored, a, graph.transpose(b, turn)), turn)
    if in_lanes and op.transpose_a != "NO_TRANSPOSE":
        op, a = replace(op, lower=not op.lower, transpose_a="NO_TRANSPOSE"), graph.transpose(a, turn)
    side, diag, trans = "RL"[op.left_side], "NU"[op.unit_diagonal], TRANSPOSES[op.transpose_a]
    letters = {"side": side, "uplo": "UL"[op.lower], "trans_x": trans, "diag": diag}
    return _call(graph, "trsm", (a, b), [b.shape], 1, **letters)[0]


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
