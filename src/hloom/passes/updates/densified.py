"""Updates that are better computed element by element, with their neighbours, than written in place."""

from __future__ import annotations

from hloom import ops
from hloom.analysis.ranges import type_range
from hloom.ir import ElementType, Instruction, Module, post_order
from hloom.ops.access import access_of
from hloom.options import Options
from hloom.passes.expand.decompose import is_pointwise, mapped
from hloom.passes.rewriter import Graph, Rules, rewrite
from hloom.passes.simplify.folding import splat_of
from hloom.passes.simplify.indexing import SMALL_WINDOW, index_components, is_copied_first
from hloom.passes.simplify.views import placed, strided

_THICK_SLABS = 5
"""A slab is thick if fewer than so many make the array."""


def _stencil(graph: Graph, op: ops.DynamicUpdateSlice, node: Instruction) -> Instruction | None:
    """Nearly all of an array, made from several slices of it, would be stored and then copied into place."""
    x, window, *starts = node.operands
    known = [splat_of(start) for start in starts]
    if None in known or window.shape.size < max(SMALL_WINDOW, x.shape.size * 3 // 4):
        return None
    feeding = post_order([window], lambda each: each.operands if each.op.POINTWISE and each is not x else ())
    if sum(type(each.op) is ops.Slice and each.operands[0] is x for each in feeding) < 2:
        return None
    room = [size - extent for size, extent in zip(x.shape.dims, window.shape.dims)]
    low = tuple(max(0, min(at or 0, most)) for at, most in zip(known, room))
    pad = ops.Pad(low, tuple(most - at for at, most in zip(low, room)), (0,) * len(low))
    flags = window.shape.with_type(ElementType.PRED)
    inside = graph.make(pad, graph.full(True, flags), graph.scalar(False, flags.type))
    return graph.apply("select", inside, graph.make(pad, window, graph.scalar(0, x.shape.type)), x)


def _as_pieces(graph: Graph, op: ops.DynamicUpdateSlice, node: Instruction) -> Instruction | None:
    """A thick slab at a known place in an argument. Much of a copy of the whole would be overwritten."""
    x, window, *starts = node.operands
    dims, known = x.shape.dims, [splat_of(start) for start in starts]
    picked = [dim for dim, size in enumerate(dims) if window.shape.dims[dim] < size]
    if (
        len(picked) != 1
        or window.shape.size <= max(SMALL_WINDOW, x.shape.size // _THICK_SLABS)
        or not is_copied_first(graph, x)
    ):
        return None
    (dim,) = picked
    if (at := known[dim]) is None:
        return None
    start = max(0, min(at, dims[dim] - window.shape.dims[dim]))
    before, after = (
        [strided(graph, x, [part if n == dim else range(size) for n, size in enumerate(dims)])]
        if part
        else []
        for part in (range(start), range(start + window.shape.dims[dim], dims[dim]))
    )
    return graph.make(ops.Concatenate(dim), *before, window, *after)


def _one_in_each_row(graph: Graph, op: ops.Scatter, node: Instruction) -> Instruction | None:
    """One update for each row of a constant array, as in a label's gradient, is a comparison with an iota."""
    access, dims = access_of(node), node.shape.dims
    indexed = [(dim, axis) for dim, axis in enumerate(access.axes) if axis.batch is None]
    if node.shape.is_tuple or len(indexed) != 1 or not is_pointwise(op.to_apply):
        return None
    (x,), (update,), ((dim, axis),) = access.operands, access.updates, indexed
    if (
        splat_of(x) is None
        or axis.start is None
        or axis.extent != 1
        or update.shape.size * dims[dim] != x.shape.size
    ):
        return None
    index = index_components(graph, access)[axis.start]
    if dims[dim] - 1 > type_range(index.shape.type)[1]:
        return None
    targets = {each.batch: n for n, each in enumerate(access.axes)}
    new = placed(graph, update, dims, [targets.get(n) for n in range(update.shape.rank)])
    index = placed(graph, index, dims, [targets.get(n) for n in access.position_dims])
    hit = graph.compare("EQ", index, graph.iota(index.shape.type, dims, dim))
    return graph.apply("select", hit, *mapped(graph, op.to_apply, [x, new]), x)


def _as_select(graph: Graph, update: Instruction) -> Instruction | None:
    """An update of one line or plane of an argument, which would first have to be copied."""
    if type(update.op) is not ops.DynamicUpdateSlice or graph.is_shared(update):
        return None
    (x, window, *starts), dims = update.operands, update.shape.dims
    if not is_copied_first(graph, x):
        return None
    picked = [dim for dim, size in enumerate(dims) if window.shape.dims[dim] < size]
    if len(picked) != 1 or window.shape.dims[dim := picked[0]] != 1 or x.shape.size <= SMALL_WINDOW:
        return None
    integer = starts[dim].shape.type
    if dims[dim] - 1 > type_range(integer)[1]:
        return None
    at = graph.apply("clamp", 0, starts[dim], dims[dim] - 1)
    hit = graph.broadcast(graph.compare("EQ", at, graph.iota(integer, (dims[dim],))), dims, [dim])
    return graph.apply("select", hit, placed(graph, window, dims, range(len(dims))), x)


def _read_through(graph: Graph, op: ops.Dot | ops.Reduce, node: Instruction) -> Instruction | None:
    """Store forwarding: the only reader of an update picks the new elements itself."""
    operands = tuple(_as_select(graph, x) or x for x in node.operands)
    return None if operands == node.operands else graph.add(op, operands, node.shape)


def dissolve_updates(module: Module, options: Options) -> Module:
    rules: Rules = {
        ops.Dot: [_read_through],
        ops.DynamicUpdateSlice: [_stencil, _as_pieces],
        ops.Reduce: [_read_through],
        ops.Scatter: [_one_in_each_row],
    }
    return rewrite(module, rules, options)
