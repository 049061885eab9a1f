"""Separable filters: a large window is folded along one dimension at a time, and a long one in two steps.

Overlapping windows then share their partial results. That is exact, but for rounding, if terms may be
reordered and the initial value may be met again.
"""

from __future__ import annotations

import math
from dataclasses import replace

from hloom import ops
from hloom.analysis.combiners import recognise
from hloom.ir import Instruction
from hloom.passes.expand.decompose import working_type
from hloom.passes.rewriter import Graph
from hloom.passes.simplify.folding import splat_of

_FUNCTIONS = "add", "maximum", "minimum", "and", "or"
_PASS_TERMS = 6
"""Storing an element and loading it again takes as long as so many terms."""
_LEAST_TERMS = 1 << 16
"""Fewer do not repay compiling more kernels."""
_LEAST_LONG, _STEP = 32, 8
_STILL = ops.WindowDim(1)


def separate(graph: Graph, op: ops.ReduceWindow, node: Instruction) -> Instruction | None:
    if node.shape.is_tuple or any(each.base_dilation > 1 for each in op.window):
        return None
    (x, initial), facts = node.operands, recognise(op.to_apply)
    terms = node.shape.size * math.prod(each.size for each in op.window)
    if terms < _LEAST_TERMS or facts.name not in _FUNCTIONS or not facts.may_repeat([splat_of(initial)]):
        return None
    wide = [dim for dim, each in enumerate(op.window) if each.size > 1]
    type = working_type(x.shape.type) if facts.name == "add" else x.shape.type
    combiner = graph.combiner_of(facts.name, type)

    def fold(value: Instruction, dim: int, own: ops.WindowDim, others: bool = False) -> Instruction:
        window = (own if n == dim else each if others else _STILL for n, each in enumerate(op.window))
        return graph.make(
            ops.ReduceWindow(tuple(window), combiner), *(graph.convert(v, type) for v in (value, initial))
        )

    dim = wide[0] if wide else 0
    if len(wide) > 1:
        first = x.shape.size // x.shape.dims[dim] * node.shape.dims[dim]
        if first * (op.window[dim].size + _PASS_TERMS) + terms // op.window[dim].size >= terms:
            return None
        return graph.convert(fold(fold(x, dim, op.window[dim]), dim, _STILL, others=True), node.shape.type)
    if not wide or (long := op.window[dim]).size < _LEAST_LONG or long.scan_direction(x.shape.dims[dim]):
        return None
    if long.stride > 1 or 2 * node.shape.dims[dim] < long.size * long.window_dilation:
        return None  # too few windows share a step
    count, rest = divmod(long.size, _STEP)
    pitch, reach = _STEP * long.window_dilation, count * _STEP * long.window_dilation
    steps = fold(x, dim, replace(long, size=_STEP, high=long.high - rest * long.window_dilation), others=True)
    total = fold(steps, dim, ops.WindowDim(count, window_dilation=pitch))
    if rest:
        total = graph.apply(
            facts.name, total, fold(x, dim, replace(long, size=rest, low=long.low - reach), others=True)
        )
    return graph.convert(total, node.shape.type)
