"""Long loops of small steps, which read a row of their inputs and record a row on each trip."""

from hloom import ops

from . import arithmetic, control, dense, indexing, views
from .scope import T

_REMAINDER = ops.Elementwise("remainder")


def _row(s, type, dims, trips, array=None):
    """This trip's row of an input."""
    rows = array or s.capture(s.parent.fresh(type, (trips, *dims)))
    row = s.emit(ops.DynamicSlice((1, *dims)), rows, *_starts(s, dims), bound=s.bound(rows))
    return s.emit(ops.Reshape(), row, dims=dims)


def _starts(s, dims):
    trip = s.counters[-1]
    return trip, *(s.like(trip, 0) for _ in dims)


def _recorded(s, tape, x):
    row = s.emit(ops.Reshape(), x, dims=(1, *x.shape.dims))
    trip, *rest = _starts(s, x.shape.dims)
    return s.emit(ops.DynamicUpdateSlice(), tape, row, trip, *rest, bound=max(s.bound(tape), s.bound(x)))


def _alike_scalars(s, type, trips):
    """Each follows the same recipe, from its neighbours, an invariant and an input. One may differ."""
    count, odd = s.pick(6, 7, 12, 17, 24), s.pick(None, None, 0, 3)
    functions = ("and", "or", "xor") if type is T.PRED else ("add", "subtract", "maximum", "minimum")
    recipe = [
        (s.rng.choice(functions), s.pick("next", "next", "new", "fixed", "constant", "row", "shared"))
        for _ in range(s.pick(2, 3, 4))
    ]

    def step(body, xs):
        shared, news = _row(body, type, (), trips), []
        sources = {
            "next": lambda n: xs[n - 1] if n else shared,
            "new": lambda n: news[-1] if n else shared,
            "fixed": lambda n: body.capture(s.fresh(type, ())),
            "constant": lambda n: body.constant(n % 2, type),
            "row": lambda n: _row(body, type, (), trips),
            "shared": lambda n: shared,
        }
        for n, x in enumerate(xs):
            for function, source in recipe:
                x = body.apply(functions[0] if n == odd else function, x, sources[source](n))
            news.append(body.emit(_REMAINDER, x, body.like(x, 7), bound=7) if type.is_float else x)
        return news

    return [s.fresh(type, ()) for _ in range(count)], step


def _fixed_graph(s, type, trips):
    """Messages along edges that no trip changes."""
    nodes = s.pick(2, 9, 33, 64, 200, 300, 1000)
    edges = max(nodes * s.pick(1, 3, 20), 130) + s.rng.randrange(40)
    function = arithmetic.associative(s, type)

    def step(body, xs):
        source, target = (body.given(indexing.index_values(s, T.S32, nodes - 1, (edges, 1))) for _ in "st")
        sent = body.emit(ops.Gather((), (0,), (0,), 1, (1,)), xs[0], source, bound=body.bound(xs[0]))
        sent = body.tamed(arithmetic.binary(body, sent, body.capture(s.fresh(type, (edges,)))), 100)
        op = ops.Scatter((), (0,), (0,), 1, arithmetic.combiner(s, [function], [type]))
        old = xs[0] if s.chance(0.5) else body.like(xs[0], 0)
        total = body.emit(op, old, target, sent, bound=100 * edges)
        return [arithmetic.binary(body, total, _row(body, type, (nodes,), trips))]

    return [s.fresh(type, (nodes,))], step


def _tiny_matrices(s, type, trips):
    rows, columns = s.pick(2, 3, 4, 5), s.pick(1, 2, 3, 4, 6)

    def step(body, xs):
        (x,) = xs
        for _ in range(s.pick(1, 2)):
            factor, x = body.capture(s.fresh(type, (rows, rows))), body.tamed(x, 0)
            x = body.emit(ops.Dot((s.pick(0, 1),), (0,)), factor, x, bound=64 * rows)
            x = s.pick(arithmetic.changed, views.rearranged)(body, x)
        return [arithmetic.binary(body, x, _row(body, type, (rows, columns), trips))]

    return [s.fresh(type, (rows, columns))], step


def _best_paths(s, type, trips):
    count = s.pick(3, 5, 8, 16, 19, 32, 40)

    def step(body, xs):
        spread = body.emit(ops.Broadcast((s.pick(0, 1),)), xs[0], dims=(count, count))
        dense.argmax(body, arithmetic.binary(body, spread, body.capture(s.fresh(type, (count, count)))))
        best = body.existing(lambda x: x.shape == xs[0].shape) or xs[0]
        return [arithmetic.binary(body, best, _row(body, type, (count,), trips))]

    return [s.fresh(type, (count,))], step


def _table_updates(s, type, trips):
    """At places that are computed from the inputs alone."""
    dims = s.dims(s.pick(1, 2), 500)

    def place(body, size):
        at = _row(body, T.S32, (), trips, body.given(indexing.index_values(s, T.S32, size, (trips,))))
        for _ in range(s.pick(0, 1, 2)):
            at = arithmetic.changed(body, at)
        wrapped = body.apply("add", at, body.like(at, size))
        return body.apply("select", body.compare("LT", at, body.like(at, 0)), wrapped, at)

    def step(body, xs):
        sizes = tuple(min(size, s.pick(1, 1, size)) for size in dims)
        read, write = ([place(body, size) for size in dims] for _ in "rw")
        old = indexing.dynamic_slice(body, xs[0], (sizes, read))
        new = body.tamed(arithmetic.binary(body, old, _row(body, type, sizes, trips)), 0)
        return [body.emit(ops.DynamicUpdateSlice(), xs[0], new, *s.pick(read, write), bound=8)]

    return [s.fresh(type, dims)], step


def scan(s):
    kind = s.pick(_alike_scalars, _fixed_graph, _tiny_matrices, _best_paths, _table_updates)
    type = s.type()
    type = T.F32 if type.is_complex or type.bits < 8 else type
    trips = s.pick(256, 257, 300) if kind is _table_updates or s.chance(0.1) else s.pick(1, 5, 13, 25, 61)
    state, step = kind(s, type, trips)
    taped = state[: s.pick(0, 1, len(state))]
    dims = [(trips + s.pick(0, 0, 0, 1), *x.shape.dims) for x in taped[:1]] * len(taped)
    tapes = [s.constant(0, type, each) if s.chance(0.8) else s.fresh(type, each) for each in dims]

    def advance(body, xs):
        olds = xs[: len(state)]
        news = [body.tamed(x, 0) if x.shape.dims else x for x in step(body, olds)]
        rows = s.pick(olds, news)
        return [*news, *(_recorded(body, tape, x) for tape, x in zip(xs[len(state) :], rows))]

    s.offer(*control.counted_loop(s, [*state, *tapes], advance, trips))
