"""Simplifications of reductions and products."""

from __future__ import annotations

from dataclasses import replace
from itertools import chain

from hloom import ops
from hloom.analysis.combiners import recognise
from hloom.ir import Instruction
from hloom.passes.expand.decompose import as_result, is_pointwise, mapped, working_type
from hloom.passes.rewriter import Graph
from hloom.passes.simplify.folding import splat_of
from hloom.passes.simplify.views import is_unit_reshape, long_dims, placed, squeezed


def reduce(graph: Graph, op: ops.Reduce, node: Instruction) -> Instruction | None:
    count = len(node.operands) // 2
    inputs, initial = node.operands[:count], node.operands[count:]
    shape, dims = inputs[0].shape, node.shape.leaves()[0].dims
    if not shape.size:
        return as_result(graph, node, [graph.broadcast(x, dims) for x in initial])
    if all(shape.dims[d] == 1 for d in op.dimensions):
        if not is_pointwise(op.to_apply):
            return None
        operands = [*(graph.broadcast(x, dims) for x in initial), *(graph.reshape(x, dims) for x in inputs)]
        return as_result(graph, node, mapped(graph, op.to_apply, operands))

    def reduced(values: list[Instruction], dimensions: list[int]) -> list[Instruction]:
        return graph.unpack(graph.make(replace(op, dimensions=tuple(sorted(dimensions))), *values, *initial))

    if any(shape.dims[d] == 1 for d in op.dimensions) or (
        1 in shape.dims and all(map(is_unit_reshape, inputs))
    ):
        along = [n for n, d in enumerate(long_dims(shape.dims)) if d in op.dimensions]
        results = reduced([graph.reshape(x, squeezed(shape.dims)) for x in inputs], along)
        return as_result(graph, node, [graph.reshape(x, dims) for x in results])
    x, view, combiner = inputs[0], inputs[0].op, recognise(op.to_apply)
    if count > 1 or not combiner.reorderable:
        return None
    kept = [d for d in range(shape.rank) if d not in op.dimensions]
    if isinstance(view, ops.Reshape) and not kept:
        source = x.operands[0]
        return None if is_unit_reshape(x) else reduced([source], list(range(source.shape.rank)))[0]
    if isinstance(view, ops.Transpose):
        targets = [view.dimensions.index(d) for d in range(shape.rank)]
    elif isinstance(view, ops.Broadcast) and (
        combiner.idempotent or set(op.dimensions) <= set(view.dimensions)
    ):
        targets = list(view.dimensions)
    else:
        return None
    result = reduced([x.operands[0]], [n for n, d in enumerate(targets) if d in op.dimensions])[0]
    return graph.broadcast(result, dims, (kept.index(d) for d in targets if d in kept))


def spread_window(graph: Graph, op: ops.ReduceWindow, node: Instruction) -> Instruction | None:
    """A window as long as a pad's period meets one element, so the gradient of a pool is a repeat."""
    padded, initial = node.operands[0], node.operands[-1]
    pad = padded.op
    if len(node.operands) > 2 or not isinstance(pad, ops.Pad) or padded.operands[1] is not initial:
        return None
    if recognise(op.to_apply).name != "add" or splat_of(initial) != 0:
        return None
    times = [gap + 1 if dim == ops.WindowDim(gap + 1) else 1 for dim, gap in zip(op.window, pad.interior)]
    x, rank = padded.operands[0], len(times)
    if max(times, default=1) == 1 or not x.shape.size:
        return None
    spread = graph.broadcast(x, chain(*zip(x.shape.dims, times)), range(0, 2 * rank, 2))
    repeated = graph.reshape(spread, (size * n for size, n in zip(x.shape.dims, times)))
    edges = (
        tuple(each - n + 1 for each, n in zip(side, times)) for side in (pad.low, pad.high, pad.interior)
    )
    rest = graph.make(ops.Pad(*edges), repeated, initial)
    window = tuple(dim if n == 1 else ops.WindowDim(1) for dim, n in zip(op.window, times))
    if set(window) == {ops.WindowDim(1)}:
        return graph.apply("add", initial, rest)
    return graph.make(replace(op, window=window), rest, initial)


def empty_product(graph: Graph, op: ops.Dot | ops.Convolution, node: Instruction) -> Instruction | None:
    return None if all(x.shape.size for x in node.operands) else graph.full(0, node.shape)


def dot(graph: Graph, op: ops.Dot, node: Instruction) -> Instruction | None:
    sides = [(op.lhs_batch_dims, op.lhs_contracting_dims), (op.rhs_batch_dims, op.rhs_contracting_dims)]
    free = [[d for d in range(x.shape.rank) if d not in b + c] for x, (b, c) in zip(node.operands, sides)]
    if all(node.operands[0].shape.dims[d] == 1 for d in op.lhs_contracting_dims):
        # Nothing is summed. Adding zero gives -0 the sign that a sum would.
        type, factors, first = working_type(node.shape.type), [], len(op.lhs_batch_dims)
        for x, (batch, _), own in zip(node.operands, sides, free):
            targets = {d: n for n, d in (*enumerate(batch), *enumerate(own, first))}
            where = [targets.get(d) for d in range(x.shape.rank)]
            factors.append(placed(graph, graph.convert(x, type), node.shape.dims, where))
            first += len(own)
        return graph.convert(graph.apply("add", graph.apply("multiply", *factors), 0), node.shape.type)
    operands = list(node.operands)
    for n, x in enumerate(operands):
        if isinstance(x.op, ops.Transpose):
            order = x.op.dimensions
            if [order[d] for d in free[n]] == sorted(order[d] for d in free[n]):
                operands[n] = x.operands[0]
                sides[n] = tuple(order[d] for d in sides[n][0]), tuple(order[d] for d in sides[n][1])
    if tuple(operands) == node.operands:
        return None
    return graph.add(ops.Dot(sides[0][1], sides[1][1], sides[0][0], sides[1][0]), tuple(operands), node.shape)


def sort(graph: Graph, op: ops.Sort, node: Instruction) -> Instruction | None:
    return as_result(graph, node, node.operands) if node.operands[0].shape.dims[op.dimension] == 1 else None
