"""Simplifications of gather, scatter and the dynamic slices."""

from __future__ import annotations

import numpy as np

from hloom import ops
from hloom.analysis.combiners import recognise
from hloom.ir import Dims, ElementType, Instruction, Op
from hloom.ops.access import Access, access_of
from hloom.passes.expand.decompose import as_result, is_pointwise, mapped
from hloom.passes.rewriter import Graph, Values, index_type
from hloom.passes.simplify.folding import small_value_of, splat_of
from hloom.passes.simplify.views import is_unit_reshape, long_dims, placed, strided
from hloom.records import record

SMALL_WINDOW = 256
"""Up to this many elements, it costs little to read a window before writing it."""


def _fixed_starts(starts: Values, operand: Dims, window: Dims) -> list[int | None]:
    """Each start after clamping, where it is known."""
    known = [0 if size == extent else splat_of(start) for start, size, extent in zip(starts, operand, window)]
    return [at and max(0, min(at, size - extent)) for at, size, extent in zip(known, operand, window)]


def _same_window(starts: Values, others: Values, operand: Dims, window: Dims) -> bool:
    return all(a is b or size == extent for a, b, size, extent in zip(starts, others, operand, window))


def dynamic_slice(graph: Graph, op: ops.DynamicSlice, node: Instruction) -> Instruction | None:
    x, *starts = node.operands
    dims = node.shape.dims
    if type(x.op) is ops.DynamicUpdateSlice:
        _, window, *written = x.operands
        if window.shape.dims == dims and _same_window(starts, written, x.shape.dims, dims):
            return window
    fixed = _fixed_starts(starts, x.shape.dims, dims)
    if None not in fixed:
        return graph.slice(x, (at or 0 for at in fixed), dims)
    if isinstance(x.op, ops.Broadcast):
        own = x.op.dimensions
        part = graph.dynamic_slice(x.operands[0], [starts[d] for d in own], tuple(dims[d] for d in own))
        return graph.broadcast(part, dims, own)
    if is_unit_reshape(x):
        source, long = x.operands[0], iter(long_dims(x.shape.dims))
        where = [None if size == 1 else next(long) for size in source.shape.dims]
        zero = graph.scalar(0, starts[0].shape.type)
        moved = [zero if d is None else starts[d] for d in where]
        return graph.reshape(
            graph.dynamic_slice(source, moved, tuple(1 if d is None else dims[d] for d in where)), dims
        )
    return None


def dynamic_update_slice(graph: Graph, op: Op, node: Instruction) -> Instruction | None:
    x, window, *starts = node.operands
    whole, dims = x.shape.dims, window.shape.dims
    if dims == whole or not window.shape.size:
        return window if dims == whole else x
    is_read = type(window.op) is ops.DynamicSlice and window.operands[0] is x
    if is_read and _same_window(starts, window.operands[1:], whole, dims):
        return x
    if splat_of(x) is not None and splat_of(window) is not None and x.operands == window.operands:
        return x
    is_rewrite = x.op == op and x.operands[1].shape.dims == dims and not graph.is_shared(x)
    if is_rewrite and _same_window(starts, x.operands[2:], whole, dims):
        return graph.update(x.operands[0], window, starts)
    return None


def index_components(graph: Graph, access: Access) -> list[Instruction]:
    """Each component of the index vectors, as an array over the access's positions."""
    if len(access.indices) != 1 or None not in access.index_dims:
        return list(access.indices)
    indices, along = access.indices[0], access.index_dims.index(None)
    dims = indices.shape.dims
    before, after = dims[:along], dims[along + 1 :]
    parts = (
        graph.slice(indices, [0] * along + [n] + [0] * len(after), (*before, 1, *after))
        for n in range(dims[along])
    )
    return [graph.reshape(part, before + after) for part in parts]


@record
class _Box:
    """The elements of a regular access, for each dimension of its operand."""

    picks: list[range]
    targets: list[int | None]
    """The dimension of the slices that walks through the pick."""


def _regular(graph: Graph, access: Access) -> _Box | None:
    """Recognises constant indices that are in range and step evenly, each along a dimension of its own."""
    if small_value_of(access.indices[0], graph.options) is None:
        return None
    components = [small_value_of(x, graph.options) for x in index_components(graph, access)]
    box = _Box([], [])
    for axis in access.axes:
        pick, target = (
            (range(axis.extent), axis.window) if axis.batch is None else (range(axis.size), axis.batch)
        )
        if axis.start is not None:
            starts = components[axis.start]
            if starts is None:
                return None
            starts = starts.astype(np.int64)
            if starts.min() < 0 or starts.max() > axis.last_start:  # Their differences might wrap.
                return None
            moving = [d for d in range(starts.ndim) if np.diff(starts, axis=d).any()]
            first, last = int(starts.flat[0]), int(starts.flat[-1])
            if len(moving) > (axis.extent == 1) or first > last:
                return None
            pick = range(first, first + axis.extent)
            if moving:
                steps = np.diff(starts, axis=moving[0])
                if steps.min() != steps.max():
                    return None
                pick, target = range(first, last + 1, int(steps.min())), access.position_dims[moving[0]]
        box.picks.append(pick)
        box.targets.append(target)
    walked = [target for target, pick in zip(box.targets, box.picks) if len(pick) > 1]
    return box if sorted(walked, key=lambda d: d or 0) == long_dims(access.slices) else None


def _single_starts(graph: Graph, access: Access) -> Values | None:
    """The start along each dimension, if there is only one index vector."""
    if any(access.slices[d] != 1 for d in access.position_dims):
        return None
    components = [graph.reshape(x, ()) for x in index_components(graph, access)]
    zero = graph.scalar(0, access.indices[0].shape.type)
    return [zero if axis.start is None else components[axis.start] for axis in access.axes]


def gather(graph: Graph, op: ops.Gather, node: Instruction) -> Instruction | None:
    x, dims = node.operands[0], node.shape.dims
    if not x.shape.size:
        return graph.full(0, node.shape)
    access = access_of(node)
    if isinstance(x.op, ops.Broadcast):
        axes = [access.axes[d] for d in x.op.dimensions]
        if all(axis.batch is not None or axis.extent == axis.size for axis in axes):
            return placed(
                graph, x.operands[0], dims, [a.window if a.batch is None else a.batch for a in axes]
            )
    starts = _single_starts(graph, access)
    if starts is not None:
        return graph.reshape(graph.dynamic_slice(x, starts, tuple(axis.extent for axis in access.axes)), dims)
    box = _regular(graph, access)
    return placed(graph, strided(graph, x, box.picks), dims, box.targets) if box else None


def is_copied_first(graph: Graph, value: Instruction) -> bool:
    """Whether it is an argument that an update may not overwrite, or a view of one."""
    while isinstance(value.op, ops.Reshape | ops.Slice):
        value = value.operands[0]
    op = value.op
    return isinstance(op, ops.Parameter) and all(op.number != n for n, _ in graph.options.donated)


def scatter(graph: Graph, op: ops.Scatter, node: Instruction) -> Instruction | None:
    access = access_of(node)
    if not access.updates[0].shape.size:
        return as_result(graph, node, access.operands)
    if not is_pointwise(op.to_apply):
        return None
    starts, windows = _single_starts(graph, access), []
    if starts is not None:
        windows = [graph.reshape(x, (axis.extent for axis in access.axes)) for x in access.updates]
    elif (box := _regular(graph, access)) and all(pick.step == 1 for pick in box.picks):
        starts = [
            graph.scalar(pick.start, index_type(max(node.operands[0].shape.dims))) for pick in box.picks
        ]
        dims = tuple(map(len, box.picks))
        where = [box.targets.index(d) if size > 1 else None for d, size in enumerate(access.slices)]
        windows = [placed(graph, x, dims, where) for x in access.updates]
    if starts is None:
        return None
    whole, dims = access.operands[0].shape.dims, windows[0].shape.dims
    inside, is_partial = graph.scalar(True, ElementType.PRED), False
    for start, size, extent in zip(starts, whole, dims):
        low, high = graph.range_of(start)
        if low < 0:
            inside = graph.apply("and", inside, graph.compare("GE", start, 0))
        if high > size - extent:
            inside = graph.apply("and", inside, graph.compare("LE", start, size - extent))
        is_partial |= extent > 1 and (low < 0 or high > size - extent)
    is_plain = splat_of(inside) and (recognise(op.to_apply).name == "overwrite" or dims == whole)
    is_plain = is_plain or (splat_of(inside) and is_copied_first(graph, access.operands[0]))
    if (is_partial and graph.options.scatter_drops == "element") or not (
        is_plain or windows[0].shape.size <= SMALL_WINDOW
    ):
        return None
    old = [graph.dynamic_slice(x, starts, dims) for x in access.operands]
    new = [
        graph.apply("select", inside, *pair)
        for pair in zip(mapped(graph, op.to_apply, [*old, *windows]), old)
    ]
    return as_result(
        graph, node, [graph.update(x, window, starts) for x, window in zip(access.operands, new)]
    )
