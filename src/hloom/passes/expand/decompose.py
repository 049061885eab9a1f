"""Rare ops in terms of common ones, and one spelling for ops that have several."""

from __future__ import annotations

import itertools
import math
from typing import Any

from hloom import ops
from hloom.ir import Computation, Dims, ElementType, Instruction, Shape
from hloom.ops.custom import plain_op
from hloom.passes.expand.accuracy import function_accuracy, product_algorithm
from hloom.passes.expand.bitcasts import bitcast
from hloom.passes.expand.random_bits import random_bits
from hloom.passes.rewriter import Graph, Rules, Values, index_type

LEAST_JOINED = 4
"""A complex dot with fewer rows, real columns or additions gains nothing from being one real dot."""
LEAST_WIDENED = 24
"""Bytes have no fast product that wraps. With all sides so long, the low bits of a wide one come sooner."""
FEW_ROWS = 8
"""So few rows meet a wide matrix where it lies, and their four products share that pass."""


def working_type(type: ElementType) -> ElementType:
    return ElementType.F32 if type.is_narrow_float else type


def _known_custom_call(graph: Graph, op: ops.CustomCall, node: Instruction) -> Instruction | None:
    plain = plain_op(node)
    if isinstance(plain, ops.Copy):
        return node.operands[0]
    return graph.add(plain, node.operands, node.shape) if plain else None


def _scalar_operands(graph: Graph, op: ops.Elementwise, node: Instruction) -> Instruction | None:
    """The predicate of a select and the bounds of a clamp may be scalars."""
    if len(node.operands) == 3 and any(x.shape.dims != node.shape.dims for x in node.operands):
        return graph.apply(op.function, *node.operands)
    return None


def is_pointwise(function: Computation) -> bool:
    """Whether a function of scalars can be applied to whole arrays by widening each instruction."""
    return all(
        not node.shape.dims and (node.op.POINTWISE or type(node.op) in _WIDENED)
        for node in function.instructions
    )


_WIDENED = (ops.Parameter, ops.Constant, ops.BitcastConvert, ops.Tuple)


def mapped(graph: Graph, function: Computation, operands: Values) -> list[Instruction]:
    """The results of applying a function of scalars to each element of `operands`."""
    dims = operands[0].shape.dims
    if not dims:
        return graph.unpack(graph.replay(function, operands))
    if not is_pointwise(function):
        return _mapped_in_a_loop(graph, function, operands)
    values = dict(zip(function.parameters, operands))
    for node in function.instructions:
        if isinstance(node.op, ops.Constant):
            values[node] = graph.broadcast(graph.add(node.op, (), node.shape), dims)
        elif node not in values and not node.shape.is_tuple:
            values[node] = graph.add(
                node.op, tuple(values[x] for x in node.operands), node.shape.with_dims(dims)
            )
    root = function.root
    return [values[result] for result in (root.operands if root.shape.is_tuple else [root])]


def _mapped_in_a_loop(graph: Graph, function: Computation, operands: Values) -> list[Instruction]:
    shape, count = operands[0].shape, len(operands)
    results = [graph.full(0, leaf.with_dims([shape.size])) for leaf in function.root.shape.leaves()]

    def step(inner: Graph, state: Values) -> Values:
        at, inputs, outputs = state[:1], state[1 : count + 1], state[count + 1 :]
        elements = [inner.reshape(inner.dynamic_slice(x, at, (1,)), ()) for x in inputs]
        values = inner.unpack(inner.replay(function, elements))
        return [*inputs, *(inner.update(x, inner.reshape(y, [1]), at) for x, y in zip(outputs, values))]

    if shape.size:
        flat = [graph.reshape(operand, [shape.size]) for operand in operands]
        results = graph.repeat(shape.size, [*flat, *results], step)[count:]
    return [graph.reshape(result, shape.dims) for result in results]


def _map(graph: Graph, op: ops.Map, node: Instruction) -> Instruction:
    return mapped(graph, op.to_apply, node.operands)[0]


def as_result(graph: Graph, node: Instruction, values: Values) -> Instruction:
    """`values` as the result of an op that gives one array, or a tuple of several."""
    values = [graph.convert(value, leaf.type) for value, leaf in zip(values, node.shape.leaves())]
    return graph.pack(values) if node.shape.is_tuple else values[0]


def _combiner_types(graph: Graph, op: Any, node: Instruction) -> Instruction | None:
    """A combiner may work in other types than its operands have."""
    types = [leaf.type for leaf in op.to_apply.root.shape.leaves()]
    indices = [node.operands[len(types)].shape.type] if isinstance(op, ops.Scatter) else []
    operands = tuple(graph.convert(x, type) for x, type in zip(node.operands, [*types, *indices, *types]))
    shapes = [leaf.with_type(type) for leaf, type in zip(node.shape.leaves(), types)]
    if operands == node.operands and shapes == node.shape.leaves():
        return None
    result = graph.add(op, operands, Shape.tuple_of(shapes) if node.shape.is_tuple else shapes[0])
    return as_result(graph, node, graph.unpack(result))


def _generality(type: ElementType) -> tuple[int, int]:
    return 3 * type.is_complex + 2 * type.is_float + type.is_integer, type.bits


def _product_types(graph: Graph, op: ops.Dot | ops.Convolution, node: Instruction) -> Instruction | None:
    """Gives the operands one real type, and the result that type or a wider one of its kind."""
    left, right, result = (x.shape.type for x in (*node.operands, node))
    is_bytes = left is right is result and result.is_integer and result.bits == 8
    if is_bytes and isinstance(op, ops.Dot) and min(_sides(op, *node.operands)) >= LEAST_WIDENED:
        return graph.convert(graph.add(op, node.operands, node.shape.with_type(ElementType.S32)), result)
    is_alike = left.kind == result.kind or (left.is_integer and result.is_integer)
    widens = left is result or (is_alike and left.bits < result.bits)
    if left is right and widens and left.kind not in ("pred", "complex"):
        return None
    common = max(result, left, right, key=_generality)
    common = ElementType.S32 if common is ElementType.PRED else working_type(common)
    lhs, rhs = (graph.convert(x, common) for x in node.operands)
    shape = node.shape.with_type(common.real)
    if not common.is_complex:
        return graph.convert(graph.add(op, (lhs, rhs), shape), result)
    lefts, rights = ([graph.apply("real", x), graph.apply("imag", x)] for x in (lhs, rhs))
    together = _in_one_dot(graph, op, lefts, rights) if isinstance(op, ops.Dot) else None
    ac, ad, bc, bd = together or (graph.add(op, pair, shape) for pair in itertools.product(lefts, rights))
    real, imaginary = graph.apply("subtract", ac, bd), graph.apply("add", ad, bc)
    return graph.convert(graph.apply("complex", real, imaginary), result)


def _sides(op: ops.Dot, left: Instruction, right: Instruction) -> tuple[int, int, int]:
    """The rows, terms and columns of one product of the batch."""
    batch = math.prod(left.shape.dims[dim] for dim in op.lhs_batch_dims)
    depth = math.prod(left.shape.dims[dim] for dim in op.lhs_contracting_dims)
    rows, columns = (each.shape.size // max(batch * depth, 1) for each in (left, right))
    return rows, depth, columns


def _in_one_dot(graph: Graph, op: ops.Dot, lefts: Values, rights: Values) -> Values | None:
    """The four products of parts as one, with twice the rows and columns. Each factor is then packed once."""
    dims, others = lefts[0].shape.dims, rights[0].shape.dims
    rows, depth, columns = _sides(op, lefts[0], rights[0])
    if min(rows, 2 * columns, depth - 1) < LEAST_JOINED or (rows <= FEW_ROWS and columns > 4 * FEW_ROWS):
        return None
    left, right = (
        graph.make(ops.Concatenate(len(own)), *(graph.reshape(x, (*own, 1)) for x in parts))
        for own, parts in ((dims, lefts), (others, rights))
    )
    whole, middle = graph.make(op, left, right), len(dims) - len(op.lhs_contracting_dims)
    before, after = whole.shape.dims[:middle], whole.shape.dims[middle + 1 : -1]
    corners = ((*[0] * middle, i, *[0] * len(after), j) for i, j in itertools.product((0, 1), repeat=2))
    return [graph.reshape(graph.slice(whole, at, (*before, 1, *after, 1)), before + after) for at in corners]


def positions(graph: Graph, dims: Dims, type: ElementType) -> Instruction:
    """Each element's place in row-major order."""
    return graph.reshape(graph.iota(type, (math.prod(dims),)), dims)


def _select_and_scatter(graph: Graph, op: ops.SelectAndScatter, node: Instruction) -> Instruction:
    """Finds where each window's chosen element lies, then scatters there. Padding is at position -1."""
    operand, source, initial = node.operands
    shape, type = operand.shape, op.scatter.root.shape.type
    source, initial = graph.convert(source, type), graph.convert(initial, type)
    integer = index_type(shape.size)

    def choose(inner: Graph, pairs: Values) -> Values:
        old, old_at, new, new_at = pairs
        stays = inner.apply("and", inner.compare("GE", old_at, 0), inner.replay(op.select, [old, new]))
        stays = inner.apply("or", stays, inner.compare("LT", new_at, 0))
        return [inner.apply("select", stays, old, new), inner.apply("select", stays, old_at, new_at)]

    search = ops.ReduceWindow(op.window, graph.combiner([shape.type, integer] * 2, choose))
    everywhere, nowhere = positions(graph, shape.dims, integer), graph.scalar(-1, integer)
    chosen = graph.unpack(graph.make(search, operand, everywhere, graph.scalar(0, shape.type), nowhere))[1]
    if all(w.size <= w.stride and w.base_dilation == w.window_dilation == 1 for w in op.window):
        # Windows that do not overlap need no scatter: each element asks whether its window chose it.
        background = graph.broadcast(initial, shape.dims)
        hit = graph.compare("EQ", _spread(graph, chosen, nowhere, op.window, shape.dims), everywhere)
        spread = _spread(graph, source, initial, op.window, shape.dims)
        result = graph.apply("select", hit, mapped(graph, op.scatter, [background, spread])[0], background)
    else:
        scatter = ops.Scatter((), (0,), (0,), shape.rank, op.scatter)
        result = graph.make(scatter, graph.broadcast(initial, [shape.size]), chosen, source)
    return graph.convert(graph.reshape(result, shape.dims), node.shape.type)


def _spread(
    graph: Graph, value: Instruction, rest: Instruction, window: ops.Window, dims: Dims
) -> Instruction:
    """Repeats each window's value over the stride that the window starts."""
    blocks = [(count, w.stride) for count, w in zip(value.shape.dims, window)]
    value = graph.broadcast(value, (size for block in blocks for size in block), range(0, 2 * len(dims), 2))
    value = graph.reshape(value, map(math.prod, blocks))
    high = tuple(size + w.low - covered for size, w, covered in zip(dims, window, value.shape.dims))
    pad = ops.Pad(tuple(-w.low for w in window), high, (0,) * len(dims))
    return graph.add(pad, (value, rest), value.shape.with_dims(dims))


def _batch_norm(graph: Graph, op: Any, node: Instruction) -> Instruction:
    x, scale, *rest = (graph.convert(v, working_type(v.shape.type)) for v in node.operands)
    others = [d for d in range(x.shape.rank) if d != op.feature_index]
    count = math.prod(x.shape.dims[d] for d in others)

    def total(value: Instruction) -> Instruction:
        return graph.reduce("add", value, others, 0)

    def average(value: Instruction) -> Instruction:
        return graph.apply("divide", total(value), count)

    def by_feature(function: str, value: Instruction, features: Instruction) -> Instruction:
        return graph.apply(function, value, graph.broadcast(features, x.shape.dims, [op.feature_index]))

    is_training, is_gradient = isinstance(op, ops.BatchNormTraining), isinstance(op, ops.BatchNormGrad)
    mean = average(x) if is_training else rest[0 if is_gradient else 1]
    centred = by_feature("subtract", x, mean)
    variance = (
        average(graph.apply("multiply", centred, centred)) if is_training else rest[1 if is_gradient else 2]
    )
    deviation = graph.apply("sqrt", graph.apply("add", variance, op.epsilon))
    normal = by_feature("divide", centred, deviation)
    if not is_gradient:
        result = by_feature("add", by_feature("multiply", normal, scale), rest[0])
        return as_result(graph, node, [result, mean, variance])
    outer = rest[2]
    along = graph.apply("multiply", outer, normal)
    inner = by_feature("subtract", outer, average(outer))
    inner = graph.apply("subtract", inner, by_feature("multiply", normal, average(along)))
    inner = by_feature("multiply", inner, graph.apply("divide", scale, deviation))
    return as_result(graph, node, [inner, total(along), total(outer)])


DECOMPOSITIONS: Rules = {
    ops.BatchNormGrad: [_batch_norm],
    ops.BatchNormInference: [_batch_norm],
    ops.BatchNormTraining: [_batch_norm],
    ops.Bitcast: [bitcast],
    ops.Convolution: [product_algorithm, _product_types],
    ops.CustomCall: [_known_custom_call],
    ops.Dot: [product_algorithm, _product_types],
    ops.Elementwise: [function_accuracy, _scalar_operands],
    ops.Map: [_map],
    ops.Reduce: [_combiner_types],
    ops.ReduceWindow: [_combiner_types],
    ops.RngBitGenerator: [random_bits],
    ops.Scatter: [_combiner_types],
    ops.SelectAndScatter: [_select_and_scatter],
}
