"""Ops that move elements, at random or to bring a value to a given shape."""

import math

from hloom import ops
from hloom.ir import Instruction, Layout, Shape


def transposed(s, x):
    return s.emit(ops.Transpose(s.shuffled(range(x.shape.rank))), x)


def reversed_(s, x):
    return s.emit(ops.Reverse(tuple(dim for dim in range(x.shape.rank) if s.chance(0.6))), x)


def reshaped(s, x):
    size, dims = x.shape.size, []
    if size == 0:
        return s.emit(ops.Reshape(), x, dims=s.shuffled((0, *s.dims(s.pick(0, 1, 2), 20))))
    for _ in range(s.pick(0, 1, 1, 2, 3)):
        dims.append(s.rng.choice([n for n in range(1, min(size, 100) + 1) if size % n == 0]))
        size //= dims[-1]
    return s.emit(ops.Reshape(), x, dims=s.shuffled([*dims, size] if size > 1 or s.chance(0.5) else dims))


def sliced(s, x):
    starts = [s.pick(0, 0, min(1, size // 2), s.rng.randint(0, size // 2)) for size in x.shape.dims]
    ends = [s.pick(n, n, s.rng.randint(min(n, start + 1), n)) for start, n in zip(starts, x.shape.dims)]
    strides = [s.pick(1, 1, 1, 1, 2, 3) for _ in starts]
    return s.emit(ops.Slice(tuple(starts), tuple(ends), tuple(strides)), x)


def padded(s, x):
    edges = [(0, 0, 0, 1, 2, 5, -1, -2) if size > 4 else (0, 0, 1, 2) for size in x.shape.dims]
    low, high = (tuple(s.rng.choice(choices) for choices in edges) for _ in range(2))
    interior = tuple(s.pick(0, 0, 0, 0, 1, 2) for _ in edges)
    return s.emit(ops.Pad(low, high, interior), x, scalar(s, x.shape.type))


def concatenated(s, x):
    if not x.shape.rank:
        return broadcast(s, x)
    dim, parts = s.rng.randrange(x.shape.rank), [x]
    for _ in range(s.pick(1, 1, 1, 2, 4)):
        length = s.pick(0, 1, 1, 2, 3, x.shape.dims[dim], x.shape.dims[dim])
        parts.append(shaped(s, x.shape.type, (*x.shape.dims[:dim], length, *x.shape.dims[dim + 1 :])))
    return s.emit(ops.Concatenate(dim), *s.shuffled(parts))


def columns(s, x):
    """Thin pieces side by side, as the fields of records are."""
    rows = x.shape.dims[:-1] if x.shape.rank > 1 else x.shape.dims
    count = min(s.rng.randint(3, 9), s.limit // max(2 * math.prod(rows), 1))
    parts = [shaped(s, x.shape.type, (*rows, s.pick(1, 1, 1, 2, 3))) for _ in range(count)]
    return s.emit(ops.Concatenate(len(rows)), *parts) if parts else reversed_(s, x)


def broadcast(s, x):
    sizes = [*x.shape.dims, *s.dims(s.pick(1, 1, 2), s.limit // max(1, x.shape.size))]
    places = sorted(s.rng.sample(range(len(sizes)), x.shape.rank))
    others = iter(sizes[x.shape.rank :])
    dims = tuple(sizes[places.index(dim)] if dim in places else next(others) for dim in range(len(sizes)))
    return s.emit(ops.Broadcast(tuple(places)), x, dims=dims)


def bitcast(s, x):
    """A copy into some layout, read back in the order in which it lies."""
    layout = Layout(s.shuffled(range(x.shape.rank)))
    copy = Instruction(ops.Copy(), (x,), Shape(x.shape.type, x.shape.dims, layout))
    dims = tuple(x.shape.dims[dim] for dim in reversed(layout.minor_to_major))
    return s.emit(ops.Bitcast(), copy, dims=s.pick(dims, (x.shape.size,)), bound=s.bound(x))


def through_tuple(s, x):
    whole = s.emit(ops.Tuple(), s.value(), s.emit(ops.Tuple(), x))
    if s.chance(0.5):
        whole = s.emit(ops.OptimizationBarrier(), whole)
    return s.element(s.element(whole, 1), 0)


VIEWS = {
    transposed: 3, reversed_: 1.5, reshaped: 3, sliced: 3, padded: 2, concatenated: 2, broadcast: 2,
    columns: 1, bitcast: 0.3, through_tuple: 0.3,
}  # fmt: skip


def view(s):
    s.offer(s.weighted(VIEWS)(s, s.value()))


def viewed(s, x):
    """A view of `x` that is no scalar, and not much larger."""
    y = s.weighted({transposed: 5, reversed_: 2, reshaped: 3, sliced: 1.5, padded: 0.5, rearranged: 1})(s, x)
    return y if y.shape.rank and y.shape.size <= 2 * x.shape.size else x


def rearranged(s, x):
    """The elements of `x` in other places of the same shape: what makes an update in place unsafe."""
    dims = x.shape.dims
    if not x.shape.rank or not x.shape.size or s.chance(0.25):
        return reversed_(s, x)
    if s.chance(0.35):
        moved = transposed(s, x)
        return moved if moved.shape.dims == dims else s.emit(ops.Reshape(), moved, dims=dims)
    dim = s.rng.randrange(len(dims))
    cut = s.pick(1, dims[dim] - 1, s.rng.randint(0, dims[dim]))
    if s.chance(0.5):
        return s.emit(ops.Concatenate(dim), part(s, x, dim, cut, dims[dim]), part(s, x, dim, 0, cut))
    shift = _only(len(dims), dim, s.pick(1, -1))
    op = ops.Pad(shift, tuple(-n for n in shift), (0,) * len(dims))
    return s.emit(op, x, scalar(s, x.shape.type))


def _only(rank, dim, value, other=0):
    return tuple(value if d == dim else other for d in range(rank))


def part(s, x, dim, start, end, stride=1):
    rank, ends = x.shape.rank, (*x.shape.dims[:dim], end, *x.shape.dims[dim + 1 :])
    return s.emit(ops.Slice(_only(rank, dim, start), ends, _only(rank, dim, stride, 1)), x)


def scalar(s, type):
    return s.constant(s.pick(0, 0, 1, 3), type) if s.chance(0.7) else shaped(s, type, ())


def shaped(s, type, dims):
    """Some value of this shape."""
    dims = tuple(dims)
    if s.chance(0.6) and (found := s.existing(lambda x: x.shape.dims == dims)):
        return s.converted(found, type)
    if s.chance(0.5) and (found := s.existing(lambda x: x.shape.size)):
        return s.converted(fitted(s, found, dims), type)
    if dims and s.chance(0.1):
        counts = s.emit(ops.Iota(s.rng.randrange(len(dims))), type=type.S32, dims=dims, bound=max(dims))
        return s.converted(counts, type)
    if s.chance(0.1):
        return s.constant(s.pick(0, 0, 1, 2, -1), type, dims)
    return s.fresh(type, dims)


def fitted(s, x, dims):
    """An array with these dimensions that is a view of `x`."""
    size = math.prod(dims)
    if x.shape.dims == dims:
        return x
    if not x.shape.size or not size:
        return s.fresh(x.shape.type, dims)
    if x.shape.size == size:
        return s.emit(ops.Reshape(), x, dims=dims)
    if x.shape.rank > len(dims) or s.chance(0.1):
        return s.emit(
            ops.Reshape(), _resized(s, s.emit(ops.Reshape(), x, dims=(x.shape.size,)), 0, size), dims=dims
        )
    places = sorted(s.rng.sample(range(len(dims)), x.shape.rank))
    for dim in sorted(range(x.shape.rank), key=lambda dim: dims[places[dim]] / x.shape.dims[dim]):
        x = _resized(s, x, dim, dims[places[dim]])
    return x if x.shape.dims == dims else s.emit(ops.Broadcast(tuple(places)), x, dims=dims)


def _resized(s, x, dim, length):
    size, rank = x.shape.dims[dim], x.shape.rank
    if size > length:
        stride = 2 if size >= 2 * length and s.chance(0.2) else 1
        start = s.rng.randint(0, size - length * stride)
        return part(s, x, dim, start, start + length * stride, stride)
    if size == length:
        return x
    if length <= 2 * size and s.chance(0.4):
        return s.emit(ops.Concatenate(dim), x, part(s, x, dim, 0, length - size))
    if length > 3 * size:  # repeated, since padding would leave little but a constant
        times, before, after = -(-length // size), x.shape.dims[:dim], x.shape.dims[dim + 1 :]
        places = tuple(d + (d >= dim) for d in range(rank))
        tiles = s.emit(ops.Broadcast(places), x, dims=(*before, times, size, *after))
        return _resized(s, s.emit(ops.Reshape(), tiles, dims=(*before, times * size, *after)), dim, length)
    low = s.rng.randint(0, length - size)
    op = ops.Pad(_only(rank, dim, low), _only(rank, dim, length - size - low), (0,) * rank)
    return s.emit(op, x, s.constant(s.pick(0, 1), x.shape.type))
