"""Meets the accuracy that an op asks for, by computing it in a wider type where its own would not do."""

from __future__ import annotations

from dataclasses import replace

from hloom import ops
from hloom.ir import ElementType, Instruction
from hloom.ops.accuracy import double, sum_type
from hloom.passes.rewriter import Graph

_ULPS = {"sqrt": 0.5, "cbrt": 1.0, "exponential": 1.0}
"""The real functions that are promised to be better than `_USUAL_ULPS`; see docs/accuracy.md."""
_FAITHFUL = "log", "log-plus-one"
"""For these, lowering has a second form on `f32`, which is within 1 ULP. Their ops keep what they ask for."""
_USUAL_ULPS = 3.0
_C128_ULPS = 512.0
_ROUNDED_ULPS = 0.501
"""Of a result that is rounded from a wider type."""


def _own_ulps(function: str, type: ElementType) -> float:
    if type.is_complex:
        return _C128_ULPS if type is ElementType.C128 else _USUAL_ULPS
    ulps = _ULPS.get(function, _USUAL_ULPS)
    return min(ulps, _ROUNDED_ULPS) if type.is_narrow_float else ulps


def function_accuracy(graph: Graph, op: ops.Elementwise, node: Instruction) -> Instruction | None:
    """`highest` gets 1 ULP where a wider type can give that, and otherwise the one implementation."""
    asked, type = op.result_accuracy, node.shape.type
    if asked is None:
        return None
    own, wide = _own_ulps(op.function, type), double(type)
    allowed = 1.0 if asked.highest else asked.epsilons(op.function, type)
    least = own if type is wide else min(own, _ROUNDED_ULPS)
    if allowed < least and not asked.highest:
        raise asked.refusal(node, least)
    if 1 <= allowed < own and type is ElementType.F32 and op.function in _FAITHFUL:
        return None
    operands = (graph.convert(x, wide if allowed < own else type) for x in node.operands)
    return graph.convert(graph.apply(op.function, *operands), type)


def product_algorithm(graph: Graph, op: ops.Dot | ops.Convolution, node: Instruction) -> Instruction | None:
    if not op.algorithm:
        return None
    summed = node.shape.with_type(sum_type(op.algorithm, node))
    return graph.convert(graph.add(replace(op, algorithm=""), node.operands, summed), node.shape.type)
