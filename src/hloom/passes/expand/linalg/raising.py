"""Raises the LAPACK calls that JAX emits to ops, or to loops of plain ones for a tridiagonal solve.

Only a call in just the form that jaxlib takes is raised. Any other is left for the runtime to run or refuse.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from hloom import ops
from hloom.errors import InvalidError
from hloom.ir import ElementType, Instruction, Module, Op, Shape
from hloom.options import Options
from hloom.passes.expand.linalg.banded import tridiagonal_solve
from hloom.passes.expand.linalg.calls import COMPLEX_NAMES, PREFIXES, TRANSPOSES, column_major
from hloom.passes.expand.linalg.pivots import as_permutation
from hloom.passes.rewriter import Graph, Values, rewrite, without_layout

_ROUTINES = {
    f"lapack_{prefix}{COMPLEX_NAMES.get(name, name) if type.is_complex else name}_ffi": (type, name)
    for type, prefix in PREFIXES.items()
    for name in ("getrf", "potrf", "trsm", "geqrf", "orgqr", "syevd", "gesdd", "gesvd", "gtsv")
}
_LETTER = re.compile(r"(\w+) = (\d\d) : ui8")
_LOWER = {"L": True, "U": False}


def raise_linear_algebra(module: Module, options: Options) -> Module:
    if not any(_is_known(node.op) for each in module.computations() for node in each.instructions):
        return module
    return rewrite(module, {ops.CustomCall: [_call], ops.While: [as_permutation, _within_loop]}, options)


def _within_loop(graph: Graph, op: ops.While, node: Instruction) -> Instruction:
    return graph.emit(op.map_called(graph.visited), node.operands, node.shape)


def _is_known(op: Op) -> bool:
    return isinstance(op, ops.CustomCall) and op.custom_call_target in _ROUTINES and not op.has_effects


def _op_for(routine: str, letters: Mapping[str, str]) -> Op:
    """A `KeyError` for a letter that is missing or unknown."""
    match routine:
        case "getrf":
            return ops.Lu()
        case "potrf":
            return ops.CheckedCholesky(_LOWER[letters["uplo"]])
        case "trsm":
            left, unit = {"L": True, "R": False}[letters["side"]], {"U": True, "N": False}[letters["diag"]]
            transpose = {letter: name for name, letter in TRANSPOSES.items()}[letters["trans_x"]]
            return ops.TriangularSolve(left, _LOWER[letters["uplo"]], unit, transpose)
        case "geqrf":
            return ops.Qr()
        case "orgqr":
            return ops.HouseholderProduct()
        case "syevd":
            return ops.Eigh({"N": _LOWER, "V": _LOWER}[letters["mode"]][letters["uplo"]])
    return ops.Svd({"A": True, "S": False, "N": False}[letters["mode"]], routine == "gesvd")


def is_column_major(shape: Shape, batch_rank: int) -> bool:
    due = column_major(shape, batch_rank).minor_to_major
    return [d for d in shape.minor_to_major if shape.dims[d] > 1] == [d for d in due if shape.dims[d] > 1]


def _is_plain_gtsv(call: ops.CustomCall, node: Instruction, type: ElementType) -> bool:
    """Complex systems are left to LAPACK, which is as fast: their divisions are most of the work."""
    given, results = [each.shape for each in node.operands], node.shape.leaves()
    dims = given[-1].dims
    due = [*[Shape(type, dims[:-1])] * 3, Shape(type, dims), Shape(ElementType.S32, dims[:-2])]
    if len(dims) < 2 or not given[-1].size or given != due[:4] or results != due or type.is_complex:
        return False
    return all(
        is_column_major(x, len(dims) - 2) for x in (*(call.operand_layout_constraints or given), *results)
    )


def _call(graph: Graph, call: ops.CustomCall, node: Instruction) -> Instruction | None:
    if not _is_known(call) or not node.operands or call.custom_call_target in graph.options.own_lapack:
        return None
    (type, routine), first = _ROUTINES[call.custom_call_target], node.operands[0].shape
    if routine == "gtsv":
        return graph.pack(tridiagonal_solve(graph, node)) if _is_plain_gtsv(call, node, type) else None
    letters = {name: chr(int(code)) for name, code in _LETTER.findall(call.backend_config)}
    given = [each.shape for each in node.operands]
    try:
        op = _op_for(routine, letters)
        due = op.infer(given, None).leaves()
    except (KeyError, InvalidError):
        return None
    results = node.shape.leaves()
    has_stand_ins = isinstance(op, ops.Svd) and letters["mode"] == "N" and len(results) == 5
    due = [first, *due] if isinstance(op, ops.Svd) else due
    due = [*due[:2], *results[2:4], due[4]] if has_stand_ins else due
    arrays = (*(call.operand_layout_constraints or given), *results)
    if (
        first.type is not type
        or due != results
        or not all(is_column_major(x, first.rank - 2) for x in arrays)
    ):
        return None
    values: Values = graph.unpack(graph.make(op, *node.operands))
    if isinstance(op, ops.Lu):
        values = values[0], graph.apply("add", values[1], 1), values[2]
    elif has_stand_ins:
        stand_ins = (graph.full(0, without_layout(each)) for each in results[2:4])
        values = node.operands[0], values[0], *stand_ins, values[3]
    elif isinstance(op, ops.Svd):
        values = node.operands[0], *values  # LAPACK leaves nothing of use in the matrix
    return graph.pack(values) if node.shape.is_tuple else values[0]
