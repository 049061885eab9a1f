"""Recursive blocking of a triangular solve, whose work then goes to products and to unrolled solves."""

from __future__ import annotations

from hloom import ops
from hloom.ir import ElementType, Instruction
from hloom.passes.rewriter import Graph

_LONGEST_SIDE = 128
_LEAST_COLUMNS = 512
"""Fewer do not repay the many small kernels."""


def beats_blas(op: ops.TriangularSolve, a: Instruction, b: Instruction) -> bool:
    """OpenBLAS solves doubles with a small matrix at half the speed; floats and large ones as fast."""
    side, columns = a.shape.dims[-1], b.shape.dims[-2 + op.left_side]
    return a.shape.type is ElementType.F64 and 1 < side <= _LONGEST_SIDE and columns >= _LEAST_COLUMNS


def solve_in_halves(graph: Graph, op: ops.TriangularSolve, a: Instruction, b: Instruction) -> Instruction:
    """For real types. Half of the unknowns are found, and a product takes them out of the other equations."""
    rank, side = a.shape.rank, a.shape.dims[-1]
    batch, along = tuple(range(rank - 2)), rank - 1 - op.left_side

    def block(rows: range, columns: range, x: Instruction = a) -> Instruction:
        starts, dims = (*[0] * len(batch), rows.start, columns.start), (len(rows), len(columns))
        return graph.slice(x, starts, (*x.shape.dims[:-2], *dims))

    def given(span: range) -> Instruction:
        rows, columns = map(range, b.shape.dims[-2:])
        return block(span, columns, b) if op.left_side else block(rows, span, b)

    halves = range(side // 2), range(side // 2, side)
    goes_down = (op.lower == (op.transpose_a == "NO_TRANSPOSE")) == op.left_side
    first, second = halves if goes_down else halves[::-1]
    known = graph.make(op, block(first, first), given(first))
    corner, summed = block(*(halves[::-1] if op.lower else halves)), (rank - 1 - (op.lower != goes_down),)
    if op.left_side:
        taken = graph.make(ops.Dot(summed, (along,), batch, batch), corner, known)
    else:
        taken = graph.make(ops.Dot((along,), summed, batch, batch), known, corner)
    rest = graph.make(op, block(second, second), graph.apply("subtract", given(second), taken))
    return graph.make(ops.Concatenate(along), *((known, rest) if goes_down else (rest, known)))
