"""Grouped matrix products, such as JAX's `ragged_dot` and a mixture of experts.

They arrive as a dot over all groups, with a mask that leaves each group a few of the rows. Those rows are
collected in tiles, each of which meets one group's weights. The dot itself is kept for a mask that leaves too
many, and for weights that are not finite, since zero times those is NaN.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from hloom import ops
from hloom.ir import ElementType, Instruction, Shape
from hloom.passes.expand.decompose import working_type
from hloom.passes.rewriter import Graph, Values
from hloom.passes.simplify.folding import splat_of

LEAST_MATRIX = 1024
LEAST_PRODUCTS = 1 << 22
_HEIGHTS = 192, 96, 48, 24, 12, 4, 1
_INDEX = ElementType.S32


class _Masked(NamedTuple):
    """`rows[m, k]` where `mask[g, m]` holds and else zero, over the dimensions (g, m, k)."""

    mask: Instruction
    rows: Instruction


class _Tiles(NamedTuple):
    groups: Instruction
    rows: Instruction
    """For each place in each tile. Where there is none, it is out of range."""


def _spread(value: Instruction, dimensions: tuple[int, ...]) -> Instruction | None:
    """What the value repeats, if that has just these of its dimensions."""
    if not isinstance(value.op, ops.Broadcast) or value.op.dimensions != dimensions:
        return None
    (source,) = value.operands
    return source if source.shape.dims == tuple(value.shape.dims[dim] for dim in dimensions) else None


def _as_masked(value: Instruction) -> _Masked | None:
    if value.op != ops.Elementwise("select") or value.shape.rank != 3 or splat_of(value.operands[2]) != 0:
        return None
    mask, rows = _spread(value.operands[0], (0, 1)), _spread(value.operands[1], (1, 2))
    return _Masked(mask, rows) if mask and rows else None


def _unmasked(graph: Graph, mask: Instruction, rows: Instruction) -> Instruction:
    dims = (*mask.shape.dims, rows.shape.dims[1])
    return graph.apply("select", graph.broadcast(mask, dims, (0, 1)), graph.broadcast(rows, dims, (1, 2)), 0)


def _running_sums(graph: Graph, value: Instruction) -> Instruction:
    """Along the last dimension."""
    *outer, size = value.shape.dims
    window = (*(ops.WindowDim(1) for _ in outer), ops.WindowDim(size, low=size - 1))
    return graph.make(
        ops.ReduceWindow(window, graph.combiner_of("add", _INDEX)), value, graph.scalar(0, _INDEX)
    )


def _taken(graph: Graph, table: Instruction, at: Instruction) -> Instruction:
    rank, inner = at.shape.rank, table.shape.dims[1:]
    return graph.make(
        ops.Gather(tuple(range(rank, rank + len(inner))), (0,), (0,), rank, (1, *inner)), table, at
    )


def _added_at(graph: Graph, size: int, at: Instruction, updates: Instruction) -> Instruction:
    """Zeros with the updates added. Those out of range are dropped."""
    rank, shape = at.shape.rank, updates.shape
    op = ops.Scatter(tuple(range(rank, shape.rank)), (0,), (0,), rank, graph.combiner_of("add", shape.type))
    return graph.make(op, graph.full(0, shape.with_dims((size, *shape.dims[rank:]))), at, updates)


def _tiles_needed(graph: Graph, mask: Instruction, height: int) -> Instruction:
    rows = graph.reduce("add", graph.convert(mask, _INDEX), [1], 0)
    return graph.apply("divide", graph.apply("add", rows, height - 1), height)


def _tiles(graph: Graph, mask: Instruction, count: int, height: int) -> _Tiles:
    dims, needed = mask.shape.dims, _tiles_needed(graph, mask, height)
    ends, space = _running_sums(graph, needed), (count, dims[0])
    is_past = graph.compare("LE", graph.broadcast(ends, space, [1]), graph.iota(_INDEX, space))
    starts = graph.apply("multiply", graph.apply("subtract", ends, needed), height)
    ranks = graph.apply("subtract", _running_sums(graph, graph.convert(mask, _INDEX)), 1)
    places = graph.apply("select", mask, graph.apply("add", ranks, graph.broadcast(starts, dims, [0])), -1)
    rows = _added_at(graph, count * height, places, graph.apply("add", graph.iota(_INDEX, dims, 1), 1))
    groups = graph.reduce("add", graph.convert(is_past, _INDEX), [1], 0)
    return _Tiles(groups, graph.reshape(graph.apply("subtract", rows, 1), (count, height)))


def _by_weights(graph: Graph, op: ops.Dot, tiles: _Tiles, operands: Values, shape: Shape) -> Instruction:
    """Each row times the weights of its groups."""
    rows, weights = _taken(graph, operands[0], tiles.rows), _taken(graph, operands[1], tiles.groups)
    dot = ops.Dot((2,), (sum(op.rhs_contracting_dims),), (0,), (0,))
    sums = graph.add(dot, (rows, weights), shape.with_dims((*tiles.rows.shape.dims, shape.dims[1])))
    return _added_at(graph, shape.dims[0], tiles.rows, sums)


def _by_rows(graph: Graph, op: ops.Dot, tiles: _Tiles, operands: Values, shape: Shape) -> Instruction:
    """For each group, a sum over its rows: the gradient of the weights."""
    is_row, factors = graph.compare("GE", tiles.rows, 0), []
    for rows in (_taken(graph, each, tiles.rows) for each in operands):
        factors.append(graph.apply("select", graph.broadcast(is_row, rows.shape.dims, (0, 1)), rows, 0))
    sums = graph.add(op, tuple(factors), shape.with_dims((*tiles.groups.shape.dims, *shape.dims[1:])))
    return _added_at(graph, shape.dims[0], tiles.groups, sums)


def by_groups(graph: Graph, op: ops.Dot, node: Instruction) -> Instruction | None:
    left, right = map(_as_masked, node.operands)
    if not left or node.operands[1].shape.rank != 3 or node.operands[0].shape.size >= 1 << 31:
        return None
    pairs = sorted(zip(op.lhs_contracting_dims, op.rhs_contracting_dims))
    tiled: Callable[[Graph, ops.Dot, _Tiles, Values, Shape], Instruction]
    if not op.lhs_batch_dims and pairs in ([(0, 0), (2, 1)], [(0, 0), (2, 2)]):
        tiled, other = _by_weights, node.operands[1]
    elif right and right.mask is left.mask and op == ops.Dot((1,), (1,), (0,), (0,)):
        tiled, other = _by_rows, right.rows
    else:
        return None
    (groups, rows), matrix = left.mask.shape.dims, left.rows.shape.dims[1] * node.shape.dims[-1]
    if matrix < LEAST_MATRIX or groups * rows * matrix < LEAST_PRODUCTS:
        return None
    height = next(n for n in _HEIGHTS if n == 1 or 2 * n * groups <= rows or (n == 4 and groups <= rows))
    count = (rows + groups * (height - 1)) // height
    if 2 * count * height > groups * rows:
        return None

    def in_tiles(inner: Graph, inputs: Values) -> Values:
        wide = node.shape.with_type(working_type(node.shape.type))
        sums = tiled(inner, op, _tiles(inner, inputs[0], count, height), inputs[1:], wide)
        return [inner.convert(sums, node.shape.type)]

    def in_full(inner: Graph, inputs: Values) -> Values:
        mask, first, second = inputs
        second = second if tiled is _by_weights else _unmasked(inner, mask, second)
        return [inner.emit(op, (_unmasked(inner, mask, first), second), node.shape)]

    fits = graph.compare("LE", graph.reduce("add", _tiles_needed(graph, left.mask, height), [0], 0), count)
    if tiled is _by_weights and other.shape.type.is_float:
        fits = graph.apply("and", fits, graph.reduce("and", graph.apply("is-finite", other), range(3), True))
    inputs = left.mask, left.rows, other
    branches = graph.region("in_tiles", inputs, in_tiles), graph.region("in_full", inputs, in_full)
    return graph.conditional(fits, branches, [inputs, inputs])[0]
