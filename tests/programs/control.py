"""Loops, branches and calls that read and write their own state, and the table of all moves."""

from hloom import ops

from . import arithmetic, dense, indexing, views
from .scope import Scope, T

_DEEPEST = 3


def grow(s, count, moves=None):
    for _ in range(count):
        s.weighted(moves or (NESTING if s.depth < _DEEPEST - 1 else FLAT))(s)


def updated(s, x):
    """A new version of `x`, which might be made in its place. Reads of either version may follow."""
    nests = s.depth < _DEEPEST
    if s.chance(0.3):
        _read(s, x)
    weights = {
        indexing.dynamic_update: 6, _scattered: 3, arithmetic.changed: 2.5, _mixed_with_itself: 1.5,
        views.rearranged: 0.7, indexing.add_window: 1, _twice: 1.5, _selected: 1.5, _through_view: 0.6,
        _multiplied: 0.4, _behind_branch: 1.2 * nests, _in_loop: 0.8 * nests, _behind_call: 0.3 * nests,
    }  # fmt: skip
    new = s.weighted(weights)(s, x)
    for version in (x, new):
        if s.chance(0.25):
            _read(s, version)
    if s.chance(0.5):
        s.offer(new)
    return new


def _read(s, x):
    if s.chance(0.8):
        indexing.read(s, x)
    else:
        s.offer(dense.reduced(s, x))


def _scattered(s, x):
    return indexing.scatter(s, [x])[0]


def _mixed_with_itself(s, x):
    return arithmetic.binary(s, *s.shuffled([x, views.rearranged(s, x)]))


def _twice(s, x):
    return updated(s, updated(s, x))


def _selected(s, x):
    """By one predicate, by one for each row as `vmap` of a loop has it, or by one for each element."""
    rank = min(x.shape.rank, s.pick(0, 0, 0, 1, x.shape.rank))
    condition = _decision(s) if rank == 0 else arithmetic.predicate(s, x.shape.dims[:rank])
    if rank or s.chance(0.7):
        condition = s.emit(ops.Broadcast(tuple(range(rank))), condition, dims=x.shape.dims)
    return s.apply("select", condition, *s.shuffled([updated(s, x), x if s.chance(0.8) else updated(s, x)]))


def _through_view(s, x):
    if s.chance(0.6):
        return s.emit(ops.Reshape(), updated(s, views.reshaped(s, x)), dims=x.shape.dims)
    flip = ops.Transpose(tuple(reversed(range(x.shape.rank))))
    return s.emit(flip, updated(s, s.emit(flip, x)))


def _multiplied(s, x):
    if not x.shape.rank or x.shape.dims[-1] > 200 or x.shape.type is T.PRED:
        return arithmetic.changed(s, x)
    width = x.shape.dims[-1]
    x, matrix = s.tamed(x, 100), s.tamed(views.shaped(s, x.shape.type, (width, width)), 10)
    return s.tamed(s.emit(ops.Dot((x.shape.rank - 1,), (0,)), x, matrix), 0)


def _decision(s):
    if not s.counters or s.chance(0.4):
        return arithmetic.predicate(s, ())
    i = s.rng.choice(s.counters)
    return s.compare(s.pick("EQ", "NE"), s.apply("remainder", i, s.like(i, s.pick(2, 3))), s.like(i, 0))


def _inner(s, xs):
    """A scope that has captured `xs`, and its own names for them."""
    inner = Scope(s.program, s)
    captured = [inner.capture(x) for x in xs]
    inner.counters = [inner.capture(i) for i in s.counters[-2:]]
    inner.offer(*captured, *inner.counters)
    return inner, captured


def _next_state(s, xs):
    """For each of `xs` a value of its shape: itself, an update, another of them, or one used already."""
    grow(s, s.pick(0, 0, 1, 2))
    results = {}
    for i in s.shuffled(range(len(xs))):
        alike = [x for x in (*xs, *results.values()) if x.shape == xs[i].shape and x is not xs[i]]
        source = s.rng.choice(alike) if alike and s.chance(0.45) else xs[i]
        if s.chance(0.75 if source is xs[i] else 0.4):
            source = updated(s, source)
        elif s.chance(0.15):
            source = arithmetic.partner(s, source)
        results[i] = source
    return [results[i] for i in range(len(xs))]


def _function(s, xs, name):
    """A computation from a tuple that starts with `xs` to new versions of them, and its operand."""
    inner, captured = _inner(s, xs)
    results = captured if s.chance(0.3) else _next_state(inner, captured)
    root = inner.emit(ops.Tuple(), *results)
    return inner.computation(name, root), s.emit(ops.Tuple(), *inner.captured), s.bound(root)


def _branch(s, xs):
    count = s.pick(2, 2, 2, 1, 3, 4)
    if count == 2 and s.chance(0.6):
        selector = _decision(s)
    else:
        selector = s.converted(s.rng.choice(s.counters), T.S32) if s.counters else views.shaped(s, T.S32, ())
    branches, operands, bounds = zip(*(_function(s, xs, "branch") for _ in range(count)))
    whole = s.emit(ops.Conditional(branches), selector, *operands, bound=max(bounds))
    return [s.element(whole, i) for i in range(len(xs))]


def _behind_branch(s, x):
    return _branch(s, [x])[0]


def _behind_call(s, x):
    function, operand, bound = _function(s, [x], "function")
    return s.element(s.emit(ops.Call(function), operand, bound=bound), 0)


def _in_loop(s, x):
    first, *others = counted_loop(s, [x])
    s.offer(*others)
    return first


def counted_loop(s, xs, advance=_next_state, trips=None):
    """The final state of a counted loop over `xs`, and of whatever its body found no other use for."""
    trips = trips or s.pick(0, 1, 2, 2, 3, 3, 4, 5, *[7, 20] * (s.depth == 0 and s.limit < 10_000))
    type, step = s.pick(T.S32, T.S32, T.S32, T.S64, T.U32), s.pick(1, 1, 1, 1, 2, -1)
    first, last = (trips, 0) if step < 0 else (start := s.pick(0, 0, 0, 1), start + step * trips)
    ends = [
        s.given(type.dtype.type(n)[...], n) if s.chance(0.3) else s.constant(n, type) for n in (first, last)
    ]
    body, (counter, end, *state) = _inner(s, [*ends, *xs])
    body.counters += [counter, counter]
    for x in (counter, *state):
        s.program.bounds[x] = max(s.bound(x) * 4, 100)
    body.unused = []
    following = dict(zip(state, advance(body, state)))
    for leftover in [x for x in body.unused if x not in following.values()][-3:]:
        total = body.capture(s.fresh(leftover.shape.type, leftover.shape.dims))
        following[total] = leftover if s.chance(0.2) else _accumulated(body, total, leftover)
    following = {old: body.tamed(new, 1e6) for old, new in following.items()}
    nexts = {old.op.index: new for old, new in following.items()}
    nexts[0] = body.apply("add", counter, body.like(counter, step))
    kept = [nexts.get(i) or body.element(body.state, i) for i in range(len(body.captured))]

    test = s.over(body.state.shape)
    limit = test.element(test.state, end.op.index) if s.chance(0.4) else test.constant(last, type)
    goes_on = test.compare("GT" if step < 0 else "LT", test.element(test.state, 0), limit)
    if s.chance(0.2):
        goes_on = test.apply(
            "and", goes_on, _looks_at(test, test.element(test.state, s.rng.choice(list(nexts))))
        )
    op = ops.While(test.computation("test", goes_on), body.computation("body", body.emit(ops.Tuple(), *kept)))
    whole = s.emit(op, s.emit(ops.Tuple(), *body.captured))
    if s.chance(0.2):
        s.offer(s.element(whole, 0))
    return [
        s.emit(
            ops.GetTupleElement(old.op.index), whole, bound=max(s.bound(old), s.bound(new)) * max(1, trips)
        )
        for old, new in following.items()
    ]


def _accumulated(s, total, x):
    return s.apply("xor" if x.shape.type is T.PRED else "add", total, s.tamed(x, 10_000))


def _looks_at(s, x):
    """Whether any element of `x` differs from 3."""
    op = ops.Reduce(tuple(range(x.shape.rank)), arithmetic.combiner(s, ["or"], [T.PRED]))
    return s.emit(op, s.compare("NE", x, s.like(x, 3)), s.constant(0, T.PRED))


def _state(s):
    """Several values, often of one shape so that they can swap, and sometimes one value twice."""
    xs = [s.array()]
    for _ in range(s.pick(0, 1, 1, 2, 3)):
        like = s.rng.choice(xs)
        xs.append(like if s.chance(0.2) else arithmetic.partner(s, like) if s.chance(0.6) else s.value())
    return xs


def loop(s):
    s.offer(*counted_loop(s, _state(s)))


def conditional(s):
    s.offer(*_branch(s, _state(s)))


def update(s):
    s.offer(updated(s, s.array()))


FLAT = {
    views.view: 9, arithmetic.elementwise: 8, indexing.read: 4, indexing.write: 3, indexing.messages: 1,
    dense.reduce: 3, dense.normalize: 0.7, dense.argmax: 0.6, dense.reduce_window: 1.2,
    dense.select_and_scatter: 0.25, dense.dot: 2, dense.convolution: 0.7, dense.sort: 0.6, dense.top_k: 0.3,
    dense.special_dot: 0.5, dense.stencil: 0.7, indexing.neighbours: 0.5, dense.padded_pool: 0.6,
    dense.random_bits: 0.1,
}  # fmt: skip
NESTING = FLAT | {loop: 3.5, conditional: 0.8, update: 2}
