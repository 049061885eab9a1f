"""Markers, and the small kernels of GPUs, TPUs and Neuron."""

from __future__ import annotations

from hloom import ops
from hloom.errors import UnsupportedError
from hloom.ir import ElementType, Instruction
from hloom.ops.random import threefry_block
from hloom.passes.expand.vendors.activations import Activation
from hloom.passes.expand.vendors.call import Call, Meaning
from hloom.passes.rewriter import Graph, Values


def marker(call: Call) -> Values:
    """It tells a compiler something of its operands, and gives them back."""
    values = call.unpack(call.operands[0]) if len(call.operands) == 1 else call.operands
    if tuple(value.shape for value in values) != call.results:
        raise UnsupportedError("with a result that differs from its operands")
    return values


def uninitialised(call: Call) -> Values:
    return [call.full(0, shape) for shape in call.results]


def joined_slices(call: Call) -> Values:
    """The slices in which a TPU has prefetched an array."""
    whole, part = call.results[0].dims, call.operands[0].shape.dims
    (dim,) = [dim for dim, size in enumerate(whole) if size != part[dim]] or [0]
    return [call.make(ops.Concatenate(dim), *call.operands)]


def radix_sort(call: Call) -> Values:
    """CUB's stable sort of rows by the first operand. Floats go by their bits, but both zeros are one key."""
    direction = "GT" if call.setting("descending") else "LT"

    def before(graph: Graph, pairs: Values) -> Values:
        keys, is_float = pairs[:2], pairs[0].shape.type.is_float
        if is_float:
            keys = [graph.apply("select", graph.compare("EQ", key, 0), 0, key) for key in keys]
        return [graph.make(ops.Compare(direction, is_float), *keys)]

    comparator = call.combiner([x.shape.type for x in call.operands for _ in range(2)], before)
    return call.unpack(call.make(ops.Sort(call.operands[0].shape.rank - 1, comparator, True), *call.operands))


def prefix_sums(call: Call) -> Values:
    """CUB's, along the runs of `row_length` elements that lie side by side in memory."""
    call.choice("kind", {"KIND_INVALID": None, "SUM": True})
    rows, length = int(call.setting("column_length")), int(call.setting("row_length"))
    if int(call.setting("vector_length")) != 1:
        raise UnsupportedError("along a dimension that is not the most minor")
    (x,), order = call.operands, call.results[0].minor_to_major[::-1]
    stored = call.widened(call.transpose(x, order))
    low, high = (0, length - 1) if call.setting("is_reverse") else (length - 1, 0)
    type = stored.shape.type
    scan = ops.ReduceWindow(
        (ops.WindowDim(1), ops.WindowDim(length, 1, low, high)), call.combiner_of("add", type)
    )
    sums = call.make(scan, call.reshape(stored, (rows, length)), call.scalar(0, type))
    return [call.transpose(call.reshape(sums, stored.shape.dims), map(order.index, range(len(order))))]


def own_computation(call: Call) -> Values:
    (computation,) = call.op.called
    if [x.shape for x in computation.parameters] != [x.shape for x in call.operands]:
        raise UnsupportedError("with operands that its computation does not take")
    return call.unpack(call.replay(computation, call.operands))


def top_k(call: Call) -> Values:
    return call.unpack(call.make(ops.TopK(call.results[0].dims[-1]), *call.operands))


def threefry(call: Call) -> Values:
    first, second, x, y = call.operands
    return threefry_block(call.apply, (first, second), (x, y))


def elementwise(function: Activation) -> Meaning:
    def meaning(call: Call) -> Values:
        (x,) = call.operands
        return [function(call, call.widened(x))]

    return meaning


def _dimension(call: Call) -> int:
    """Neuron's functions have a dimension as their whole configuration."""
    return range(call.operands[0].shape.rank)[int(call.text)]


def softmax(call: Call) -> Values:
    (x,) = call.operands
    return [call.softmax(call.widened(x), _dimension(call))]


def softmax_gradient(call: Call) -> Values:
    outer, result = map(call.widened, call.operands)
    along = call.across("add", call.apply("multiply", outer, result), [_dimension(call)])
    return [call.apply("multiply", result, call.apply("subtract", outer, along))]


def rms_norm(call: Call) -> Values:
    x, dim = call.widened(call.operands[0]), _dimension(call)
    weight, epsilon = (call.convert(each, x.shape.type) for each in call.operands[1:])
    dims = x.shape.dims
    mean = call.apply("divide", call.across("add", call.apply("multiply", x, x), [dim]), dims[dim])
    normal = call.apply("multiply", x, call.apply("rsqrt", call.apply("add", mean, epsilon)))
    weight = call.broadcast(weight, dims, [dim]) if weight.shape.rank == 1 else call.stretched(weight, dims)
    return [call.apply("multiply", normal, weight)]


def position_of_extreme(call: Call, direction: str) -> Values:
    """PyTorch's `argmax` and `argmin`: the first of the extremes, among which NaN counts."""
    (x,), dim, integer = call.operands, _dimension(call), ElementType.S32

    def better(graph: Graph, pairs: Values) -> Values:
        def beats(a: Instruction, b: Instruction) -> Instruction:
            is_only_nan = graph.apply("and", graph.compare("NE", a, a), graph.compare("EQ", b, b))
            return graph.apply("or", graph.compare(direction, a, b), is_only_nan)

        old, old_at, new, new_at = pairs
        holds = graph.apply("and", graph.apply("not", beats(new, old)), graph.compare("LT", old_at, new_at))
        stays = graph.apply("or", beats(old, new), holds)
        return [graph.apply("select", stays, old, new), graph.apply("select", stays, old_at, new_at)]

    type = x.shape.type
    if type.is_float:
        worst = call.scalar(float("-inf" if direction == "GT" else "inf"), type)
    else:
        least = -(1 << type.bits - 1) if type.is_signed else 0
        worst = call.scalar(least if direction == "GT" else least + (1 << type.bits) - 1, type)
    search = ops.Reduce((dim,), call.combiner([type, integer] * 2, better))
    starts = worst, call.scalar(x.shape.dims[dim], integer)
    return call.unpack(call.make(search, x, call.iota(integer, x.shape.dims, dim), *starts))[1:]
