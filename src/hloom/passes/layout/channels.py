"""Layout propagation: what follows a convolution stays in the order in which that gives its result.

The transpose that restores the program's order sinks through the ops that work in any order. It then often
meets the one before the next convolution, and both are gone.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from hloom import ops
from hloom.ir import Dims, Instruction, Module, Op
from hloom.options import Options
from hloom.passes.layout.products import LEAST_FEATURES, with_features_last
from hloom.passes.rewriter import Graph, Rules, rewrite
from hloom.passes.simplify import views

T = TypeVar("T")


def sink_transposes(module: Module, options: Options) -> Module:
    nodes = (node for computation in module.computations() for node in computation.instructions)
    if not any(type(x.op) is ops.Transpose and type(x.operands[0].op) is ops.Convolution for x in nodes):
        return module
    sinking = _Sinking()
    agnostic = ops.Concatenate, ops.Elementwise, ops.Pad, ops.ReduceWindow, ops.Reverse, ops.Slice
    rules: Rules = {
        **{kind: [sinking.through] for kind in ops.OP_CLASSES.values() if kind.POINTWISE},
        **{kind: [sinking.through] for kind in agnostic},
        ops.Convolution: [sinking.depthwise],
        ops.Reshape: [sinking.unit_reshape],
        ops.Transpose: [sinking.transpose],
    }
    return rewrite(module, rules, options)


def _before(parts: Sequence[T], order: Dims) -> tuple[T, ...]:
    """One for each dimension after a transpose, in their order before it."""
    return tuple(parts[order.index(dim)] for dim in range(len(order)))


def _op_before(op: Op, order: Dims) -> Op | None:
    """The op that does the same before the transpose."""
    match op:
        case ops.Concatenate():
            return ops.Concatenate(order[op.dimension])
        case ops.Reverse():
            return ops.Reverse(tuple(sorted(order[dim] for dim in op.dimensions)))
        case ops.Pad():
            return ops.Pad(*(_before(each, order) for each in (op.low, op.high, op.interior)))
        case ops.Slice():
            return ops.Slice(*(_before(each, order) for each in (op.starts, op.limits, op.strides)))
        case ops.ReduceWindow():
            long = [dim for dim, window in zip(order, op.window) if window.size > 1]
            keeps_order = long == sorted(long)
            return replace(op, window=_before(op.window, order)) if keeps_order else None
    return op


class _Sinking:
    def __init__(self) -> None:
        self._laid_out: set[Instruction] = set()
        """The values that have been moved ahead of a transpose."""
        self._wanted: set[Instruction] = set()
        """Transposes that have met another. They give the order that a reader has asked for."""

    def _order(self, value: Instruction) -> Dims | None:
        """Of a transpose that is worth sinking."""
        if not isinstance(value.op, ops.Transpose) or value in self._wanted:
            return None
        (source,) = value.operands
        return value.op.dimensions if type(source.op) is ops.Convolution or source in self._laid_out else None

    def _restored(self, graph: Graph, value: Instruction, order: Sequence[int]) -> Instruction:
        self._laid_out.add(value)
        return graph.transpose(value, order)

    def transpose(self, graph: Graph, op: ops.Transpose, node: Instruction) -> Instruction | None:
        merged = views.transpose(graph, op, node)
        if merged and self._order(node.operands[0]):
            self._wanted.add(merged)
        return merged

    def through(self, graph: Graph, op: Op, node: Instruction) -> Instruction | None:
        """Only if no operand has to be turned for it, which would trade one transpose for several."""
        order = next(filter(None, map(self._order, node.operands)), None)
        if not order or node.shape.rank != len(order) or not (moved := _op_before(op, order)):
            return None
        back = ops.Transpose(_before(range(len(order)), order))

        def is_at_hand(x: Instruction) -> bool:
            if self._order(x) == order or not x.shape.dims or type(x.op) is ops.Broadcast:
                return True
            return graph.find(back, (x,), x.shape.with_dims(_before(x.shape.dims, order))) is not None

        if not all(map(is_at_hand, node.operands)):
            return None
        operands = tuple(graph.make(back, x) if x.shape.dims else x for x in node.operands)
        shape = node.shape.with_dims(_before(node.shape.dims, order))
        return self._restored(graph, graph.add(moved, operands, shape), order)

    def unit_reshape(self, graph: Graph, op: ops.Reshape, node: Instruction) -> Instruction | None:
        (x,), dims = node.operands, node.shape.dims
        if not (order := self._order(x)) or not views.is_unit_reshape(node):
            return None
        long = views.long_dims(dims)
        places = dict(zip(long, (order[dim] for dim in views.long_dims(x.shape.dims))))
        before = sorted(range(len(dims)), key=lambda dim: places.get(dim, -1))
        moved = graph.reshape(x.operands[0], (dims[dim] for dim in before))
        return self._restored(graph, moved, _before(range(len(dims)), tuple(before)))

    def depthwise(self, graph: Graph, op: ops.Convolution, node: Instruction) -> Instruction | None:
        """With few features to a group, any order will do, and so it keeps the one that its image has."""
        order, features = self._order(node.operands[0]), op.input_dims[1]
        if not order or order[features] != len(order) - 1 or op.feature_group_count < LEAST_FEATURES:
            return None
        return with_features_last(graph, op, node)
