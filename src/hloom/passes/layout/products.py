"""Brings dots and convolutions into the form that runs best as a matrix product."""

from __future__ import annotations

import math
from dataclasses import replace

from hloom import ops
from hloom.ir import Dims, ElementType, Instruction, Module
from hloom.options import Options
from hloom.passes.layout.groups import by_groups
from hloom.passes.layout.phases import by_phases
from hloom.passes.rewriter import Graph, Rules, rewrite

MOST_FIELDS = 4
LEAST_BATCH = 8
MOST_SMALL_SIDE = 16
"""With more rows or columns, a register tile repays turning the factors and the result."""
LEAST_FEATURES = 8
"""With fewer output features than this, vectors do better along the image, unless that is as narrow."""


def prepare_products(module: Module, options: Options) -> Module:
    rules: Rules = {
        ops.Concatenate: [_stack_fields],
        ops.Convolution: [by_phases, _prepare],
        ops.Dot: [by_groups],
        ops.Transpose: [_batch_in_lanes, _swap_factors],
    }
    return rewrite(module, rules, options)


def _chain(value: Instruction) -> list[Instruction]:
    """From the value back to the one array that it is an element-wise function of."""
    chain = [value]
    while chain[-1].op.POINTWISE:
        arrays = {x for x in chain[-1].operands if not isinstance(x.op, ops.Broadcast)}
        if len(arrays) != 1:
            break
        chain += arrays
    return chain


def _stack_fields(graph: Graph, op: ops.Concatenate, node: Instruction) -> Instruction | None:
    """Bit fields that are unpacked side by side become layers of a stack, which need not be stored."""
    parts, at, dims = node.operands, op.dimension, node.operands[0].shape.dims
    if len(parts) > MOST_FIELDS or dims[at] < 2:
        return None
    chains = [_chain(part) for part in parts]
    is_shifted = any(each.op.opcode.startswith("shift-right") for chain in chains for each in chain[:-1])
    if not is_shifted or len({chain[-1] for chain in chains}) > 1:
        return None
    layers = (graph.reshape(part, (*dims[:at], 1, *dims[at:])) for part in parts)
    return graph.reshape(graph.make(op, *layers), node.shape.dims)


def _batch_in_lanes(graph: Graph, op: ops.Transpose, node: Instruction) -> Instruction | None:
    """Small matrices whose batch comes last, before and after, are multiplied element-wise along it."""
    (product,), type = node.operands, node.shape.type
    dot, last = product.op, op.dimensions[-1]
    if not isinstance(dot, ops.Dot) or graph.is_shared(product) or last >= len(dot.lhs_batch_dims):
        return None
    sides = (dot.lhs_batch_dims, dot.lhs_contracting_dims), (dot.rhs_batch_dims, dot.rhs_contracting_dims)
    if type.is_narrow_float or node.shape.dims[-1] < LEAST_BATCH:
        return None
    for x, (batch, summed) in zip(product.operands, sides):
        rows = x.shape.size // max(math.prod(x.shape.dims[dim] for dim in (*batch, *summed)), 1)
        if x.shape.type is not type or batch[last] != x.shape.rank - 1 or rows > MOST_SMALL_SIDE:
            return None
    depth = tuple(product.operands[0].shape.dims[dim] for dim in dot.lhs_contracting_dims)
    free, factors = iter(range(len(dot.lhs_batch_dims), node.shape.rank)), []
    for x, (batch, summed) in zip(product.operands, sides):
        places = [
            summed.index(dim)
            if dim in summed
            else len(depth) + op.dimensions.index(batch.index(dim) if dim in batch else next(free))
            for dim in range(x.shape.rank)
        ]
        turned = graph.transpose(x, sorted(range(x.shape.rank), key=places.__getitem__))
        factors.append(graph.broadcast(turned, (*depth, *node.shape.dims), sorted(places)))
    return graph.reduce("add", graph.apply("multiply", *factors), range(len(depth)), 0)


def _swap_factors(graph: Graph, op: ops.Transpose, node: Instruction) -> Instruction | None:
    """The transpose of a product is the product of the swapped factors, whose rows need no turning."""
    (product,) = node.operands
    dot, rank = product.op, node.shape.rank
    if not isinstance(dot, ops.Dot) or graph.is_shared(product):
        return None
    left, right = product.operands
    batch, middle = len(dot.lhs_batch_dims), left.shape.rank - len(dot.lhs_contracting_dims)
    if not next((dim for dim in reversed(op.dimensions) if dim >= batch), rank) < middle < rank:
        return None
    swapped = replace(
        dot,
        lhs_contracting_dims=dot.rhs_contracting_dims,
        rhs_contracting_dims=dot.lhs_contracting_dims,
        lhs_batch_dims=dot.rhs_batch_dims,
        rhs_batch_dims=dot.lhs_batch_dims,
    )
    order = (*range(batch), *range(middle, rank), *range(batch, middle))
    new = graph.add(swapped, (right, left), product.shape.with_dims(product.shape.dims[dim] for dim in order))
    if order == op.dimensions:
        return new
    return graph.emit(ops.Transpose(tuple(order.index(dim) for dim in op.dimensions)), [new], node.shape)


def _prepare(graph: Graph, op: ops.Convolution, node: Instruction) -> Instruction | None:
    """Pads and widens the image once, since each element is read many times, and puts features last."""
    image, kernel = node.operands
    if image.shape.type.is_narrow_float:
        image, kernel = (
            graph.add(ops.Convert(), (x,), x.shape.with_type(ElementType.F32)) for x in node.operands
        )
        return graph.add(op, (image, kernel), node.shape)
    rank, features = image.shape.rank, kernel.shape.dims[op.kernel_dims[0]]
    groups = op.feature_group_count * op.batch_group_count
    width, channels = node.shape.dims[op.output_dims[-1]], kernel.shape.dims[op.kernel_dims[1]]
    fills_lanes = features // groups >= LEAST_FEATURES or (op.window and width < LEAST_FEATURES <= channels)
    if fills_lanes and (turned := with_features_last(graph, op, node)):
        return turned
    plain = tuple(replace(dim, low=0, high=0, base_dilation=1) for dim in op.window)
    if plain == op.window:
        return None
    by_dim = dict(zip(op.input_dims[2:], op.window))
    edges = [by_dim.get(dim, ops.WindowDim(1)) for dim in range(rank)]
    pad = ops.Pad(*(tuple(row) for row in zip(*((e.low, e.high, e.base_dilation - 1) for e in edges))))
    zero = ops.constant(0, image.shape.type)
    padded = graph.make(pad, image, graph.add(zero.op, (), zero.shape))
    return graph.add(replace(op, window=plain), (padded, kernel), node.shape)


def with_features_last(graph: Graph, op: ops.Convolution, node: Instruction) -> Instruction | None:
    """Between transposes, unless it has them last already."""
    (image, kernel), rank = node.operands, node.shape.rank
    last, filters = (0, rank - 1, *range(1, rank - 1)), (rank - 1, rank - 2, *range(rank - 2))
    if (op.input_dims, op.output_dims) == (last, last):
        return None
    operands = _moved(graph, image, op.input_dims, last), _moved(graph, kernel, op.kernel_dims, filters)
    turned = replace(op, input_dims=last, kernel_dims=filters, output_dims=last)
    shape = node.shape.with_dims(node.shape.dims[dim] for dim in _permutation(op.output_dims, last))
    return _moved(graph, graph.add(turned, operands, shape), last, op.output_dims)


def _permutation(old: Dims, new: Dims) -> Dims:
    return tuple(old[new.index(dim)] for dim in range(len(old)))


def _moved(graph: Graph, value: Instruction, old: Dims, new: Dims) -> Instruction:
    """With each role moved from the dimension that `old` gives it to the one that `new` does."""
    return value if old == new else graph.make(ops.Transpose(_permutation(old, new)), value)
