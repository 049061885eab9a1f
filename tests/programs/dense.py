"""Reductions, products, sorts, and the inexact functions that only results may hold."""

import math

import numpy as np

from hloom import ops
from hloom.ir import Shape

from . import arithmetic, indexing
from .exactness import ASSOCIATIVE
from .scope import T
from .views import VIEWS, part, reshaped, shaped, transposed, view

_MOST_SORTED = 60_000


def _real(s):
    x = s.array()
    return s.apply("real", x) if x.shape.type.is_complex else x


def reduced(s, x, dims=None):
    if dims is None:
        some = tuple(dim for dim in range(x.shape.rank) if s.chance(0.5))
        dims = s.shuffled(some) if some or not x.shape.rank else (s.rng.randrange(x.shape.rank),)
    length = max(1, math.prod(x.shape.dims[dim] for dim in dims))
    xs = [x, shaped(s, s.type(), x.shape.dims)] if s.chance(0.12) else [x]
    xs, types = [s.tamed(x, 4e6 / length) for x in xs], [x.shape.type for x in xs]
    functions = [arithmetic.associative(s, type) for type in types]
    starts = [
        s.constant(arithmetic.neutral(f, t) if s.chance(0.9) else 2, t) for f, t in zip(functions, types)
    ]
    op = ops.Reduce(dims, arithmetic.combiner(s, functions, types))
    result = s.emit(op, *xs, *starts, bound=max(map(s.bound, xs)) * length + 2)
    if len(xs) == 1:
        return result
    s.offer(s.element(result, 1))
    return s.element(result, 0)


def reduce(s):
    s.offer(reduced(s, indexing.gather(s, s.array()) if s.chance(0.25) else s.array()))


def normalize(s):
    """A reduction that is broadcast back over its own operand, as in softmax."""
    x = s.array()
    dim = s.pick(x.shape.rank - 1, s.rng.randrange(x.shape.rank))
    kept = tuple(d for d in range(x.shape.rank) if d != dim)
    for _ in range(s.pick(1, 2)):
        x = arithmetic.binary(s, x, s.emit(ops.Broadcast(kept), reduced(s, x, (dim,)), dims=x.shape.dims))
    s.offer(x)


def argmax(s, x=None, longest=3000):
    """As JAX writes it, and often beside the maximum itself."""
    x, direction, index_type = x or _real(s), s.pick("GT", "LT"), s.pick(T.S32, T.S32, T.S64, T.U32)
    short = [dim for dim, size in enumerate(x.shape.dims) if size <= longest]
    if not short:
        return

    def build(c, a, i, b, j):
        wins = c.apply("or", c.compare(direction, a, b), c.compare("NE", a, a))
        first = c.apply("or", wins, c.apply("and", c.compare("EQ", a, b), c.compare("LT", i, j)))
        return c.apply("select", wins, a, b), c.apply("select", first, i, j)

    dim, type = s.rng.choice(short), x.shape.type
    op = ops.Reduce((dim,), s.scalar_computation(ASSOCIATIVE, [type, index_type] * 2, build))
    extreme = "maximum" if direction == "GT" else "minimum"
    start = s.constant(arithmetic.neutral(extreme, type), type)
    if s.chance(0.5):
        plain = ops.Reduce((dim,), arithmetic.combiner(s, [extreme], [type]))
        s.offer(s.emit(plain, x, start, bound=s.bound(x)))
    places = s.emit(ops.Iota(dim), type=index_type, dims=x.shape.dims)
    whole = s.emit(op, x, places, start, s.constant(0, index_type), bound=max(s.bound(x), *x.shape.dims))
    s.offer(s.element(whole, 1), *([s.element(whole, 0)] if s.chance(0.4) else []))


def _window_dim(s, size, dilated=True):
    length = s.pick(1, 2, 2, 3, 3, 5)
    dilations = [s.pick(1, 1, 1, 1, 1, 2, 3) if dilated else 1 for _ in range(2)]
    edges = (0, 0, length // 2, length // 2, 1, 2, *[-1] * (dilated and size > 3))
    return ops.WindowDim(length, s.pick(1, 1, 1, 2, 2, 3), s.pick(*edges), s.pick(*edges), *dilations)


def sliding(s, dims, dilated=True):
    moving = s.rng.sample(range(len(dims)), min(len(dims), s.pick(1, 2, 2)))
    return tuple(
        _window_dim(s, n, dilated) if dim in moving else ops.WindowDim(1) for dim, n in enumerate(dims)
    )


def cumulative(s, dims, dim):
    whole = ops.WindowDim(dims[dim], 1, *s.pick((dims[dim] - 1, 0), (dims[dim] - 1, 0), (0, dims[dim] - 1)))
    return tuple(whole if d == dim else ops.WindowDim(1) for d in range(len(dims)))


def padded_pool(s):
    """Of a computed array, which other ops may read too."""
    x = arithmetic.changed(s, s.array())
    low, high = (tuple(s.pick(0, 0, 1, 2) for _ in x.shape.dims) for _ in range(2))
    padded = s.emit(ops.Pad(low, high, (0,) * len(low)), x, s.constant(1, x.shape.type))
    s.offer(x, padded)
    reduce_window(s, padded)


def reduce_window(s, x=None):
    """Pooling, or a cumulative function in either direction."""
    x = x or s.array()
    dims, type = x.shape.dims, x.shape.type
    window = sliding(s, dims)
    if x.shape.size and s.chance(0.5):
        window = cumulative(s, dims, s.rng.randrange(len(dims)))
    length, function = math.prod(dim.size for dim in window), arithmetic.associative(s, type)
    x, start = s.tamed(x, 4e6 / length), s.constant(arithmetic.neutral(function, type), type)
    if 0 < x.shape.size * length <= s.limit and s.chance(0.3):  # as in the gradient of a pool
        window = tuple(ops.WindowDim(dim.size) for dim in window)
        gaps = tuple(s.pick(dim.size - 1, dim.size - 1, 0) for dim in window)
        low, high = (tuple(s.rng.randrange(dim.size // 2, dim.size + 1) for dim in window) for _ in range(2))
        x = s.emit(ops.Pad(low, high, gaps), x, start, bound=s.bound(x))
    op = ops.ReduceWindow(window, arithmetic.combiner(s, [function], [type]))
    s.offer(s.emit(op, x, start, bound=s.bound(x) * length))


def select_and_scatter(s, x=None):
    x = arithmetic.without_nan(s, x or _real(s))
    type, window, direction = x.shape.type, sliding(s, x.shape.dims, dilated=False), s.pick("GE", "GE", "LE")
    select = s.scalar_computation("select", [type] * 2, lambda c, a, b: c.compare(direction, a, b))
    add, zero = arithmetic.combiner(s, ["or" if type is T.PRED else "add"], [type]), s.constant(0, type)
    pooled = ops.ReduceWindow(window, add).infer([x.shape, Shape(type)], None)
    source = s.tamed(shaped(s, type, pooled.dims), 1000)
    s.offer(s.emit(ops.SelectAndScatter(window, select, add), x, source, zero, bound=25 * s.bound(source)))


def _dot_of(s, op, lhs, rhs, terms):
    type, most = lhs.shape.type, math.sqrt(4e6 / max(1, terms))
    wider = T.F32 if type.is_narrow_float else T.S32 if type.is_integer and type.bits < 32 else type
    lhs, rhs = s.tamed(lhs, most), s.tamed(rhs, most)
    bound = 2 * max(1, s.bound(lhs)) * max(1, s.bound(rhs)) * max(1, terms)
    return s.emit(op, lhs, rhs, type=s.pick(type, wider), bound=bound)


def _product(s, op, lhs, rhs, terms):
    result = _dot_of(s, op, lhs, rhs, terms)
    s.offer(arithmetic.changed(s, result) if result.shape.size <= s.limit and s.chance(0.4) else result)


def _number(s, x):
    return s.converted(x, T.S32) if x.shape.type is T.PRED else x


def dot(s):
    side = math.isqrt(s.limit)
    square = (s.rng.randint(1, side), s.rng.randint(1, side))
    lhs = _number(s, shaped(s, s.type(), square) if s.chance(0.4) else s.array())
    order, dims = s.shuffled(range(lhs.shape.rank)), lhs.shape.dims
    summed = order[: s.pick(0, 1, 1, 1, 1, 1, 1, 2)]
    batch = order[len(summed) :][: s.pick(0, 0, 0, 1, 2)]
    shared = [dims[dim] for dim in (*summed, *batch)]
    terms = math.prod(shared[: len(summed)])
    room = min(s.limit // max(1, math.prod(shared)), s.limit * terms // max(1, lhs.shape.size))
    sizes = [*shared, *s.dims(s.pick(0, 1, 1, 1, 2), room)]
    places = s.shuffled(range(len(sizes)))
    rhs = shaped(s, lhs.shape.type, [size for _, size in sorted(zip(places, sizes))])
    theirs = places[: len(summed)], places[len(summed) : len(shared)]
    if s.chance(0.5):
        _product(s, ops.Dot(summed, theirs[0], batch, theirs[1]), lhs, rhs, terms)
    else:
        _product(s, ops.Dot(theirs[0], summed, theirs[1], batch), rhs, lhs, terms)


def special_dot(s):
    """A matrix times its own transpose, or a few rows times a transposed matrix."""
    rows = s.rng.randint(1, math.isqrt(s.limit))
    x = _number(s, shaped(s, s.type(), (rows, s.rng.randint(1, s.limit // rows))))
    dim = s.pick(0, 1, 1)
    terms = x.shape.dims[dim]
    if s.chance(0.5) and x.shape.dims[1 - dim] ** 2 <= s.limit:
        x = s.tamed(x, math.sqrt(4e6 / terms))
        _product(s, ops.Dot((dim,), (dim,)), x, x, terms)
    else:
        few = shaped(s, x.shape.type, (s.rng.randint(2, 9), terms))
        _product(s, ops.Dot((1,), (dim,)), few, x, terms)


def masked_dot(s):
    """Of which a select keeps a triangle, or some columns."""
    side = math.isqrt(s.limit)
    lhs = _number(s, shaped(s, s.type(), (s.rng.randint(1, side), s.rng.randint(min(30, side), side))))
    rhs = shaped(s, lhs.shape.type, (s.rng.randint(1, side), lhs.shape.dims[1]))
    x = _dot_of(s, ops.Dot((1,), (1,)), lhs, rhs, lhs.shape.dims[1])
    rows, columns = (s.emit(ops.Iota(n), type=T.S32, dims=x.shape.dims) for n in range(2))
    edge = rows if s.chance(0.5) else s.like(rows, s.rng.randint(0, side))
    s.offer(s.apply("select", s.compare(s.pick("LE", "GT"), columns, edge), *s.shuffled([x, s.like(x, 1)])))


def stencil(s):
    """Shifted slices of an array, combined and written back over its interior."""
    x = s.array()
    margins = [min(s.pick(0, 1, 1, 2), max(size - 1, 0) // 2) for size in x.shape.dims]
    inner = [size - 2 * margin for size, margin in zip(x.shape.dims, margins)]

    def shifted():
        starts = tuple(s.rng.randint(0, 2 * margin) for margin in margins)
        limits = tuple(start + size for start, size in zip(starts, inner))
        return s.emit(ops.Slice(starts, limits, (1,) * len(starts)), x)

    window = shifted()
    for _ in range(s.pick(1, 2, 3)):
        window = arithmetic.binary(s, window, shifted())
    window, starts = s.converted(window, x.shape.type), [s.constant(margin, T.S32) for margin in margins]
    s.offer(s.emit(ops.DynamicUpdateSlice(), x, window, *starts, bound=max(s.bound(x), s.bound(window))))


def convolution(s):
    spatial, groups = s.pick(0, 1, 1, 2, 2, 2, 2, 3), s.pick(1, 1, 1, 2, 3, 8)
    feature_groups, batch_groups = (1, groups) if s.chance(0.25) else (groups, 1)
    channels = (1, 2, 3, 8, 17, 32) if s.limit > 1000 else (1, 2, 3)
    batch, inputs, outputs = s.pick(1, 2, 3) * batch_groups, s.pick(*channels), s.pick(*channels) * groups
    side = (s.limit / batch / max(inputs * feature_groups, outputs)) ** (1 / max(1, spatial))
    lengths = [s.rng.randint(1 + int(side) // 2, 2 + int(side)) for _ in range(spatial)]
    window = [_window_dim(s, length, dilated=s.chance(0.5)) for length in lengths]
    window = tuple(ops.WindowDim(**vars(dim) | {"reversed": s.chance(0.1)}) for dim in window)
    rank = spatial + 2
    last, first = (0, rank - 1, *range(1, rank - 1)), tuple(range(rank))
    orders = [last, (rank - 1, rank - 2, *range(spatial)), last]
    if s.chance(0.5):
        orders = [s.pick(first, s.shuffled(first)) for _ in range(3)]
    sizes = (batch, inputs * feature_groups, *lengths), (outputs, inputs, *(dim.size for dim in window))
    type = s.type()
    lhs, rhs = (_number(s, shaped(s, type, [n for _, n in sorted(zip(o, d))])) for o, d in zip(orders, sizes))
    _product(
        s, ops.Convolution(window, *orders, feature_groups, batch_groups), lhs, rhs, math.prod(sizes[1][1:])
    )


def layers(s):
    """A convolution, and ops that may keep its layout."""
    convolution(s)
    for _ in range(s.pick(1, 2, 4)):
        s.pick(view, arithmetic.elementwise, arithmetic.elementwise, reduce_window)(s)


def filter_gradient(s):
    """A convolution whose window is nearly the image, and whose features are the batch."""
    channels, batch, taps = s.pick(3, 8, 20, 33), s.pick(1, 2, 5), s.pick(1, 3, 3, 7)
    groups, side = s.pick(1, channels), 1 + math.isqrt(s.limit // (channels * batch))
    type, window = s.type(), (ops.WindowDim(side, 1, taps // 2, taps // 2),) * 2
    lhs, rhs = (_number(s, shaped(s, type, (batch, side, side, channels))) for _ in range(2))
    op = ops.Convolution(window, (3, 0, 1, 2), (3, 0, 1, 2), (2, 3, 0, 1), 1, groups)
    _product(s, op, lhs, rhs, batch * side**2)


def sort(s, x=None):
    x = x or _real(s)
    if x.shape.size > _MOST_SORTED:
        x = shaped(s, x.shape.type, s.dims(s.pick(1, 2), _MOST_SORTED))
    dims, direction = x.shape.dims, s.pick("LT", "LT", "GT")
    dim = s.pick(len(dims) - 1, s.rng.randrange(len(dims)))
    total = x.shape.type.is_float and s.chance(0.6)
    places = s.emit(ops.Iota(dim), type=T.S32, dims=dims, bound=dims[dim])
    others = s.pick([], [], [places], [places], [shaped(s, T.S32, dims), shaped(s, s.type(), dims)])
    xs, second_key = [arithmetic.plain_bits(s, x), *others], others and s.chance(0.3)

    def build(c, a, b, *rest):
        less = c.compare(direction, a, b, total)
        if not second_key:
            return less
        return c.apply("or", less, c.apply("and", c.compare("EQ", a, b, total), c.compare("GT", *rest[:2])))

    comparator = s.scalar_computation("less", [x.shape.type for x in xs for _ in range(2)], build)
    result = s.emit(ops.Sort(dim, comparator, bool(others) or s.chance(0.5)), *xs)
    results = [s.element(result, i) for i in range(len(xs))] if others else [result]
    if s.chance(0.3):
        count = min(dims[dim], s.pick(1, 2, 5))
        start = s.pick(0, dims[dim] - count)
        results = [part(s, each, dim, start, start + count) for each in results]
    s.offer(*results)


def top_k(s, x=None):
    x = _number(s, x or _real(s))
    length = x.shape.dims[-1]
    op = ops.TopK(min(length, s.pick(1, 2, 5, 20, s.rng.randint(0, length))), s.chance(0.8))
    whole = s.emit(op, arithmetic.plain_bits(s, x), bound=max(s.bound(x), length))
    s.offer(s.element(whole, 0), s.element(whole, 1))


def random_bits(s):
    words = s.program.data.integers(0, 2**64, s.pick(2, 2, 3), T.U64.dtype)
    state = s.given(words.view(s.pick(np.uint64, np.uint32)))
    bits = Shape(s.pick(T.U8, T.U16, T.U32, T.U32, T.U64), s.dims(limit=s.limit // 4))
    op = ops.RngBitGenerator(s.pick("rng_default", "rng_three_fry", "rng_philox"))
    whole = ops.make(op, state, shape=Shape.tuple_of([state.shape, bits]))
    s.offer(s.element(whole, 0), s.element(whole, 1))


def inexact_result(s):
    """Positive numbers throughout, so that no cancellation makes an error large."""
    x = s.array()
    type = x.shape.type if x.shape.type in (T.F32, T.F64) else T.F32
    x = s.apply("abs", s.converted(x, type))
    x = s.apply("clamp", s.constant(1, type), x, s.constant(9, type))
    x = s.apply(s.pick("exponential", "log-plus-one", "tanh", "logistic", "rsqrt", "cbrt", "erf"), x)
    if s.chance(0.3):
        x = s.weighted({view: VIEWS[view] for view in (transposed, reshaped)})(s, x)
    if not x.shape.rank or x.shape.dims[-1] > 1000 or s.chance(0.3):
        return x
    last = x.shape.rank - 1
    sums = s.emit(ops.Reduce((last,), arithmetic.combiner(s, ["add"], [type])), x, s.constant(0, type))
    return s.apply("divide", x, s.emit(ops.Broadcast(tuple(range(last))), sums, dims=x.shape.dims))
