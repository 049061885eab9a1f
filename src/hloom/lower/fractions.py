"""`log1p` of a number known to lie from 0 to 1, as in softplus, `logaddexp` and cross-entropies of logits.

There it is one polynomial, with no range reduction and no special cases. Like the fused multiply-adds, it is
chosen once on the tensor graph, so that the value has the same bits in every kernel.
"""

from __future__ import annotations

from hloom import ops
from hloom.ir import ElementType, Instruction, Module
from hloom.lower.scalar.coefficients import LOG_OF_FRACTION
from hloom.lower.storage import storage_type
from hloom.options import Options
from hloom.passes.rewriter import Graph, rewrite


def _is(value: Instruction, function: str) -> bool:
    return value.op == ops.Elementwise(function)


def _is_fraction(value: Instruction) -> bool:
    """Or else NaN."""
    if not _is(value, "exponential"):
        return _is(value, "logistic")
    (exponent,) = value.operands
    return _is(exponent, "negate") and _is(exponent.operands[0], "abs")


def _applies(node: Instruction) -> bool:
    is_wide = node.shape.type in (ElementType.F32, ElementType.F64)
    return _is(node, "log-plus-one") and is_wide and _is_fraction(node.operands[0])


def _as_polynomial(graph: Graph, op: ops.Elementwise, node: Instruction) -> Instruction | None:
    if not _applies(node):
        return None
    (x,), (*lower, highest) = node.operands, LOG_OF_FRACTION[storage_type(node.shape.type)]
    total = graph.full(highest, x.shape)
    for coefficient in reversed(lower):
        total = graph.apply("fma", total, x, coefficient)
    return graph.apply("fma", graph.apply("multiply", total, x), x, x)


def shorten_logarithms(module: Module, options: Options) -> Module:
    if not any(_applies(node) for each in module.computations() for node in each.instructions):
        return module
    return rewrite(module, {ops.Elementwise: [_as_polynomial]}, options)
