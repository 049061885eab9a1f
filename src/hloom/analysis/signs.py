"""Sign analysis of floats. It says nothing of NaN, which any of them may be."""

from __future__ import annotations

import numpy as np

from hloom import ops
from hloom.analysis.combiners import function_in_any_order
from hloom.ir import ElementType, Instruction

_LOOK_BACK = 8
_WITH_SIGNED_ZEROS = ElementType.BF16, ElementType.F16, ElementType.F32, ElementType.F64


def is_never_positive(value: Instruction) -> bool:
    return _sign(value, _LOOK_BACK) < 0 or _is_less_its_maximum(value)


def _is_less_its_maximum(value: Instruction) -> bool:
    """As in softmax."""
    if value.op != ops.Elementwise("subtract") or not isinstance(value.operands[1].op, ops.Broadcast):
        return False
    x, (largest,) = value.operands[0], value.operands[1].operands
    if not isinstance(largest.op, ops.Reduce) or largest.operands[0] is not x:
        return False
    kept = tuple(dim for dim in range(x.shape.rank) if dim not in largest.op.dimensions)
    is_maximum = function_in_any_order(largest.op.to_apply, x.shape.type) == "maximum"
    return is_maximum and value.operands[1].op.dimensions == kept


def _sign(value: Instruction, depth: int) -> int:
    """1 or -1 if all elements have that sign, zeros included, since a quotient shows theirs. Otherwise 0."""
    op, operands = value.op, value.operands
    if not depth or value.shape.type not in _WITH_SIGNED_ZEROS:
        return 0
    if isinstance(op, ops.Constant) and isinstance(op.value, np.ndarray) and op.value.size == 1:
        return -1 if np.signbit(op.value.astype(np.float64)) else 1
    function = op.function if isinstance(op, ops.Elementwise) else None
    if isinstance(op, ops.Reduce) and function_in_any_order(op.to_apply, value.shape.type) == "add":
        function = "add"
    if function in ("abs", "exponential"):
        return 1
    is_same = op.VIEW or isinstance(op, ops.Convert)
    if not is_same and function not in ("negate", "sqrt", "add", "multiply", "divide", "fma"):
        return 0
    signs = [_sign(each, depth - 1) for each in operands]
    if function in ("multiply", "divide", "fma"):
        signs[:2] = [1 if operands[0] is operands[1] else signs[0] * signs[1]]
    return (-signs[0] if function == "negate" else signs[0]) if len(set(signs)) == 1 else 0
