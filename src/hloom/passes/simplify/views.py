"""Canonical forms of the ops that only move elements, and of element-wise ops among them.

A broadcast's operand has no dimension of size 1 and keeps its order; an iota has one dimension.
Element-wise work moves to the near side of a broadcast or a reshape, where the views then meet and merge.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from operator import mul

from hloom import ops
from hloom.ir import Dims, Instruction, Op
from hloom.passes.rewriter import Graph
from hloom.passes.simplify.folding import is_literal, splat_of

_MAX_PIECES = 32
_MAX_VECTOR = 8


def long_dims(dims: Dims) -> list[int]:
    return [d for d, size in enumerate(dims) if size != 1]


def squeezed(dims: Dims) -> Dims:
    return tuple([size for size in dims if size != 1])


def is_unit_reshape(value: Instruction) -> bool:
    """Whether a value is a reshape that only adds or removes dimensions of size 1."""
    return type(value.op) is ops.Reshape and squeezed(value.shape.dims) == squeezed(
        value.operands[0].shape.dims
    )


def placed(graph: Graph, value: Instruction, dims: Dims, targets: Sequence[int | None]) -> Instruction:
    """Broadcasts `value` to `dims`. Only its dimensions longer than 1 need a target."""
    kept = [targets[d] for d in long_dims(value.shape.dims)]
    value = graph.reshape(value, squeezed(value.shape.dims))
    return graph.broadcast(value, dims, (target for target in kept if target is not None))


def empty(graph: Graph, op: Op, node: Instruction) -> Instruction | None:
    shape = node.shape
    if 0 in shape.dims:
        if type(op) is not ops.Broadcast or node.operands[0].shape.dims:
            return graph.full(0, shape)
    elif shape.elements and all(0 in element.dims for element in shape.elements):
        return graph.pack([graph.full(0, element) for element in shape.elements])
    return None


def iota(graph: Graph, op: ops.Iota, node: Instruction) -> Instruction | None:
    shape, size = node.shape, node.shape.dims[op.iota_dimension]
    if size == 1:
        return graph.full(0, shape)
    if shape.rank == 1:
        return None
    return graph.broadcast(graph.iota(shape.type, (size,)), shape.dims, [op.iota_dimension])


def broadcast(graph: Graph, op: ops.Broadcast, node: Instruction) -> Instruction | None:
    x, dims, targets = node.operands[0], node.shape.dims, op.dimensions
    if isinstance(x.op, ops.Broadcast):
        return graph.broadcast(x.operands[0], dims, (targets[d] for d in x.op.dimensions))
    if 1 in x.shape.dims:
        return placed(graph, x, dims, targets)
    if list(targets) != sorted(targets):
        return graph.broadcast(graph.transpose(x, map(targets.index, sorted(targets))), dims, sorted(targets))
    if x.shape.size == node.shape.size and (x.shape.dims == dims or not is_literal(x)):
        return graph.reshape(x, dims)
    return None


def _targets_after_reshape(value: Instruction, dims: Dims) -> list[int] | None:
    """The dimensions that make `value`, a broadcast, with `dims` instead, if there are such."""
    assert isinstance(value.op, ops.Broadcast)
    where = {span: d for d, span in enumerate(zip(accumulate(dims, mul, initial=1), dims))}
    spans = list(zip(accumulate(value.shape.dims, mul, initial=1), value.shape.dims))
    targets = [where.get(spans[d], -1) for d in value.op.dimensions]
    return None if -1 in targets else targets


def reshape(graph: Graph, op: ops.Reshape, node: Instruction) -> Instruction | None:
    x, dims = node.operands[0], node.shape.dims
    if x.shape.dims == dims:
        return x
    if type(x.op) is ops.Reshape:
        return graph.reshape(x.operands[0], dims)
    if type(x.op) is ops.Broadcast:
        targets = _targets_after_reshape(x, dims)
        return None if targets is None else graph.broadcast(x.operands[0], dims, targets)
    if is_literal(x) and x.shape.dims == squeezed(dims):
        return graph.broadcast(x, dims, long_dims(dims))
    return None


def transpose(graph: Graph, op: ops.Transpose, node: Instruction) -> Instruction | None:
    x, order = node.operands[0], op.dimensions
    if isinstance(x.op, ops.Transpose):
        return graph.transpose(x.operands[0], (x.op.dimensions[d] for d in order))
    if isinstance(x.op, ops.Broadcast):
        return graph.broadcast(x.operands[0], node.shape.dims, map(order.index, x.op.dimensions))
    if [d for d in order if x.shape.dims[d] != 1] == long_dims(x.shape.dims):
        return graph.reshape(x, node.shape.dims)
    return None


def reverse(graph: Graph, op: ops.Reverse, node: Instruction) -> Instruction | None:
    x, flipped = node.operands[0], set(op.dimensions)
    if isinstance(x.op, ops.Reverse):
        flipped ^= set(x.op.dimensions)
        x = x.operands[0]
    varying = x.op.dimensions if isinstance(x.op, ops.Broadcast) else long_dims(x.shape.dims)
    dimensions = tuple(sorted(flipped.intersection(varying)))
    if not dimensions:
        return x
    same = x is node.operands[0] and dimensions == op.dimensions
    return None if same else graph.add(ops.Reverse(dimensions), (x,), node.shape)


def strided(graph: Graph, value: Instruction, picks: Sequence[range]) -> Instruction:
    """The slice that takes `picks[d]` along each dimension d."""
    op = ops.Slice(
        tuple(pick.start for pick in picks),
        tuple(pick[-1] + 1 for pick in picks),
        tuple(pick.step if len(pick) > 1 else 1 for pick in picks),
    )
    return graph.add(op, (value,), value.shape.with_dims(map(len, picks)))


def _picks(op: ops.Slice) -> list[range]:
    return list(map(range, op.starts, op.limits, op.strides))


def _shifted(pick: range, offset: int) -> range:
    return range(pick.start - offset, pick.stop - offset, pick.step)


def _within(pick: range, start: int, size: int) -> range:
    """The part of `pick` that falls in a piece, counted from the piece's start."""
    before, through = (len(range(pick.start, end, pick.step)) for end in (start, start + size))
    return _shifted(pick[before:through], start)


def slice_(graph: Graph, op: ops.Slice, node: Instruction) -> Instruction | None:
    x, dims = node.operands[0], node.shape.dims
    if x.shape.dims == dims:
        return x
    inner, picks = x.op, _picks(op)
    if isinstance(inner, ops.Slice):
        return strided(
            graph, x.operands[0], [a[b.start : b.stop : b.step] for a, b in zip(_picks(inner), picks)]
        )
    if isinstance(inner, ops.Broadcast):
        part = strided(graph, x.operands[0], [picks[d] for d in inner.dimensions])
        return graph.broadcast(part, dims, inner.dimensions)
    if is_unit_reshape(x):
        long = (picks[d] for d in long_dims(x.shape.dims))
        picks = [range(1) if size == 1 else next(long) for size in x.operands[0].shape.dims]
        return graph.reshape(strided(graph, x.operands[0], picks), dims)
    if isinstance(inner, ops.Concatenate):
        return _slice_of_pieces(graph, x, inner.dimension, picks)
    if isinstance(inner, ops.Pad) and not any(inner.interior):
        inside = list(map(_within, picks, inner.low, x.operands[0].shape.dims))
        if not all(inside):
            return graph.broadcast(x.operands[1], dims)
        return strided(graph, x.operands[0], inside) if tuple(map(len, inside)) == dims else None
    if inner.POINTWISE and node.shape.size == 1 and x.shape.size <= _MAX_VECTOR and x.shape.type.is_integer:
        # One component of an index vector, which is often a concatenation of scalars further back.
        return graph.add(inner, tuple(strided(graph, y, picks) for y in x.operands), node.shape)
    return None


def _slice_of_pieces(graph: Graph, whole: Instruction, along: int, picks: list[range]) -> Instruction | None:
    if len(whole.operands) > _MAX_PIECES**2:
        return None
    sizes = [piece.shape.dims[along] for piece in whole.operands]
    spans = zip(whole.operands, accumulate(sizes, initial=0), sizes)
    pick = picks[along]
    met = [(x, _within(pick, at, size)) for x, at, size in spans if pick.start < at + size and at < pick.stop]
    met = [(piece, part) for piece, part in met if part]
    if len(met) > 1 and graph.is_shared(whole):
        return None
    parts = [strided(graph, piece, [*picks[:along], part, *picks[along + 1 :]]) for piece, part in met]
    return graph.make(whole.op, *parts)


def concatenate(graph: Graph, op: ops.Concatenate, node: Instruction) -> Instruction | None:
    pieces: list[Instruction] = []
    for x in node.operands:
        is_free = not graph.is_shared(x) or all(each.op.VIEW or graph.is_shared(each) for each in x.operands)
        if x.op == op and is_free and len(x.operands) + len(node.operands) <= _MAX_PIECES:
            pieces += x.operands
        elif x.shape.size:
            pieces.append(x)
    first = pieces[0]
    if len(pieces) == 1:
        return first
    if first.shape.dims[op.dimension] == 1 and all(x is first for x in pieces):
        return graph.broadcast(first, node.shape.dims, range(node.shape.rank))
    if splat_of(first) is not None and all(x.operands == first.operands and x.op == first.op for x in pieces):
        return graph.broadcast(first.operands[0], node.shape.dims)
    return None if tuple(pieces) == node.operands else graph.add(op, tuple(pieces), node.shape)


def pad(graph: Graph, op: ops.Pad, node: Instruction) -> Instruction | None:
    x, filler = node.operands
    if not x.shape.size or (type(x.op) is ops.Broadcast and x.operands[0] is filler):
        return graph.broadcast(filler, node.shape.dims)
    if not any(op.interior) and max((*op.low, *op.high), default=0) <= 0:
        return graph.slice(x, (-low for low in op.low), node.shape.dims)
    return None


def before_views(graph: Graph, op: Op, node: Instruction) -> Instruction | None:
    """Does an element-wise op before the broadcasts or reshapes of its operands."""
    if not node.shape.dims:
        return None
    if not squeezed(node.shape.dims):
        scalars = tuple([graph.reshape(x, ()) for x in node.operands])
        return graph.reshape(graph.add(op, scalars, node.shape.with_dims(())), node.shape.dims)
    kinds = {type(x.op) for x in node.operands}
    if ops.Reshape in kinds:
        dims = _unreshaped_dims(node)
        if dims is None or dims == node.shape.dims:
            return None
        operands = tuple(graph.reshape(x, dims) for x in node.operands)
        return graph.reshape(graph.add(op, operands, node.shape.with_dims(dims)), node.shape.dims)
    if kinds != {ops.Broadcast}:
        return None
    targets = [x.op.dimensions for x in node.operands if isinstance(x.op, ops.Broadcast)]
    varying = sorted(set().union(*targets))
    if len(varying) == node.shape.rank:
        return None
    shape = node.shape.with_dims(node.shape.dims[d] for d in varying)
    operands = tuple(
        graph.broadcast(x.operands[0], shape.dims, map(varying.index, own))
        for x, own in zip(node.operands, targets)
    )
    return graph.broadcast(graph.add(op, operands, shape), node.shape.dims, varying)


def _unreshaped_dims(node: Instruction) -> Dims | None:
    """Where no operand needs a reshape, or else where a dot or convolution keeps its own dimensions."""
    reshaped = [x for x in node.operands if type(x.op) is ops.Reshape]
    others = [x for x in node.operands if type(x.op) not in (ops.Reshape, ops.Broadcast)]
    sources = [x.operands[0] for x in reshaped]
    dims = sources[0].shape.dims
    is_uniform = not others and all(x.shape.dims == dims for x in sources)
    if not is_uniform or 1 in dims:
        product = next(filter(_follows_product, sources), None)
        if product and not any(map(_follows_product, others)):
            dims = product.shape.dims
        elif not others and all(map(is_unit_reshape, reshaped)):
            dims = squeezed(dims)
        elif not is_uniform:
            return None
    broadcasts = (x for x in node.operands if type(x.op) is ops.Broadcast)
    return None if any(_targets_after_reshape(x, dims) is None for x in broadcasts) else dims


def _follows_product(value: Instruction) -> bool:
    """Whether a value is a few element-wise steps from a dot or convolution, and so may be its epilogue."""
    frontier = {value}
    for _ in range(6):
        if any(type(x.op) in (ops.Dot, ops.Convolution) for x in frontier):
            return True
        frontier = {y for x in frontier if x.op.POINTWISE for y in x.operands}
    return False
