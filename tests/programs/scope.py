"""A computation under construction, and the values that its next instruction can choose from."""

import math
from dataclasses import dataclass, field
from random import Random

import ml_dtypes
import numpy as np

from hloom import ops
from hloom.ir import Computation, ElementType, Instruction, Shape

T = ElementType
SIZES = (1, 1, 2, 2, 3, 3, 3, 4, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 24, 31, 33, 64, 100)
ROWS = (1, 3, 5, 7, 12, 24, 64, 100)
SMALL = 8
"""The magnitude of fresh values."""
_KEEPS_BOUND = (
    ops.Bitcast, ops.Concatenate, ops.Convert, ops.Copy, ops.GetTupleElement, ops.OptimizationBarrier,
    ops.Pad, ops.Sort, ops.TopK, ops.Tuple,
)  # fmt: skip


def is_inexact(type):
    return type.is_float or type.is_complex


def literal(values, type):
    """Numbers as an array of `type`; integers wrap."""
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(type.dtype)


def limits(type):
    """The least and the greatest value."""
    if type is T.PRED:
        return False, True
    if type.is_integer:
        return int(ml_dtypes.iinfo(type.dtype).min), int(ml_dtypes.iinfo(type.dtype).max)
    if np.isinf(literal(np.inf, type)):
        return -np.inf, np.inf
    return float(ml_dtypes.finfo(type.dtype).min), float(ml_dtypes.finfo(type.dtype).max)


@dataclass
class Program:
    """What all the scopes of one program share."""

    rng: Random
    data: np.random.Generator
    types: list
    limit: int
    """About the most elements that an array should have."""
    has_specials: bool = False
    """Whether floats may be NaN or infinite, and integers extreme."""
    is_real: bool = False
    """Whether floats are any real numbers, not small whole ones."""
    arguments: list = field(default_factory=list)
    bounds: dict = field(default_factory=dict)
    """An estimate of each value's magnitude, which tells when to make it small again."""


class Scope:
    """The entry, or a computation whose one parameter is a tuple that grows as values are captured."""

    def __init__(self, program, parent=None, is_entry=False):
        self.program, self.parent, self.is_entry, self.rng = program, parent, is_entry, program.rng
        self.depth = parent.depth + 1 if parent else 0
        self.limit = program.limit
        self.pool, self.unused, self.counters, self.parameters, self.captured = [], [], [], [], []
        self.state = Instruction(ops.Parameter(0), (), Shape.tuple_of([]))

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, *choices):
        return self.rng.choice(choices)

    def weighted(self, weights):
        return self.rng.choices(list(weights), list(weights.values()))[0]

    def shuffled(self, items):
        return tuple(self.rng.sample(list(items), len(items)))

    def type(self):
        return self.rng.choice(self.program.types)

    def dims(self, rank=None, limit=None):
        limit = max(1, self.limit if limit is None else limit)
        rank = self.pick(0, 1, 1, 1, 2, 2, 2, 2, 3, 3, 4) if rank is None else rank
        dims = [self.rng.choice(SIZES) for _ in range(rank)]
        if rank > 1 and self.chance(0.4):
            dims[-1] = self.rng.choice(ROWS)
        while math.prod(dims) > limit:
            dim = self.rng.randrange(rank)
            dims[dim] = (dims[dim] + 1) // 2
        if rank and self.chance(0.9 if self.limit > 10_000 else 0.4):
            dim = self.pick(0, self.rng.randrange(rank))
            most = limit // (math.prod(dims) // dims[dim])
            dims[dim] = self.rng.randint((most + 2) // 3, most)
        if rank and self.chance(0.012):
            dims[self.rng.randrange(rank)] = 0
        return tuple(dims)

    def emit(self, op, *operands, type=None, dims=None, bound=None):
        given = None
        if type is not None or dims is not None:
            given = Shape(type or operands[0].shape.type, operands[0].shape.dims if dims is None else dims)
        result = ops.make(op, *operands, shape=given)
        if bound is None and (op.VIEW or isinstance(op, _KEEPS_BOUND)):
            bound = max(map(self.bound, operands), default=0)
        if bound is not None:
            self.program.bounds[result] = bound
        self.unused = [x for x in self.unused if x not in operands]
        return result

    def bound(self, x):
        return 1 if x.shape.type is T.PRED else self.program.bounds.get(x, math.inf)

    def apply(self, function, *xs):
        bounds = [self.bound(x) for x in xs]
        bound = None
        if function in ("add", "subtract"):
            bound = sum(bounds)
        elif function == "multiply":
            bound = math.prod(max(1, b) for b in bounds) * (2 if xs[0].shape.type.is_complex else 1)
        elif not xs[-1].shape.type.is_integer or function in ("maximum", "minimum", "select", "clamp"):
            bound = max(bounds)
        return self.emit(ops.Elementwise(function), *xs, bound=bound)

    def compare(self, direction, x, y, total_order=False):
        return self.emit(ops.Compare(direction, total_order), x, y)

    def element(self, whole, index):
        return self.emit(ops.GetTupleElement(index), whole)

    def constant(self, value, type, dims=()):
        scalar = ops.constant(literal(value, type))
        self.program.bounds[scalar] = abs(value) if math.isfinite(value) else 0
        return self.emit(ops.Broadcast(()), scalar, dims=dims) if dims else scalar

    def like(self, x, value):
        return self.constant(value, x.shape.type, x.shape.dims)

    def given(self, array, bound=None):
        """A value that holds this array: an argument of the program or, sometimes, a constant."""
        if not (self.is_entry or self.parent) or (array.size <= 64 and self.chance(0.1)):
            value = ops.constant(array)
        elif self.parent:
            return self.capture(self.parent.given(array, bound))
        else:
            value = self.argument(array)
        if bound is not None:
            self.program.bounds[value] = bound
        return value

    def argument(self, array):
        value = Instruction(ops.Parameter(len(self.parameters)), (), Shape(T.of(array.dtype), array.shape))
        self.parameters.append(value)
        self.program.arguments.append(array)
        return value

    def capture(self, outer):
        """A value of the enclosing scope, as one more element of this one's parameter."""
        self.captured.append(outer)
        self.state.shape = Shape.tuple_of(x.shape for x in self.captured)
        return self.emit(ops.GetTupleElement(len(self.captured) - 1), self.state, bound=self.bound(outer))

    def over(self, shape):
        """The scope of a computation that captures nothing, and whose parameter has this shape."""
        inner = Scope(self.program)
        inner.state.shape = shape
        return inner

    def reals(self, dims):
        data, kind = self.program.data, self.weighted({"normal": 6, "positive": 2, "few": 1, "wide": 1})
        if kind == "positive":
            return data.uniform(0.1, 1, dims) + self.pick(0, 0, 30)
        if kind == "few":
            return data.choice(data.standard_normal(3), dims)
        return data.standard_normal(dims) * (2.0 ** data.integers(-8, 5, dims) if kind == "wide" else 1)

    def fresh(self, type, dims):
        if self.program.is_real and is_inexact(type):
            values = self.reals(dims) + 1j * self.reals(dims) if type.is_complex else self.reals(dims)
            return self.given(literal(values, type), SMALL)
        data, signed = self.program.data, type.kind not in ("unsigned", "pred")
        top = 1 if type is T.PRED else self.pick(2, SMALL, SMALL)
        values = data.integers(-top * signed, top, dims, endpoint=True)
        if type.is_complex:
            return self.given(literal(values + 1j * data.integers(-top, top, dims), type), top)
        array = literal(values, type)
        if type is T.PRED or not self.program.has_specials or self.chance(0.4):
            return self.given(array, top)
        low, high = limits(type)
        specials = [low, high, high // 3, low + 1] if type.is_integer else [low, high, np.nan, -0.0]
        specials = np.array(specials, type.dtype if type.bits >= 8 else None).astype(type.dtype)
        rare = data.random(dims) < self.pick(0.1, 2 / max(1, array.size))
        array = np.where(rare, specials[data.integers(0, 4, dims)], array)
        return self.given(array, top if type.is_float and math.isinf(high) else high)

    def offer(self, *values, always=False):
        """Makes these values available to later instructions; very large ones only if `always`."""
        for value in values:
            fits = value.shape.size <= 4 * self.limit and value.shape.rank <= 6
            if (always or fits) and value not in self.pool:
                self.pool.append(value)
                self.unused.append(value)

    def existing(self, wanted=lambda x: True):
        """A value from the pool, more likely one that nothing uses yet; None if none is wanted."""
        if self.parent and self.chance(0.1) and (outer := self.parent.existing(wanted)):
            return self.capture(outer)
        unused = [x for x in self.unused if wanted(x)] if self.chance(0.6) else []
        candidates = unused or [x for x in self.pool if wanted(x)]
        return self.rng.choice(candidates) if candidates else None

    def value(self, wanted=lambda x: True, rank=None):
        """Some array: an existing one that is wanted, or a fresh one of `rank`."""
        found = self.existing(wanted) if self.chance(0.85) else None
        if found is None:
            found = self.fresh(self.type(), self.dims(rank))
            self.offer(found)
        return found

    def array(self):
        """Some array that is not a scalar."""
        return self.value(lambda x: x.shape.rank, self.pick(1, 2, 2, 2, 3))

    def tamed(self, x, most):
        """`x`, or if its floats may exceed `most`, small ones made from them."""
        type = x.shape.type
        if not is_inexact(type) or self.bound(x) <= max(most, SMALL) or (self.program.is_real and most):
            return x
        if type.is_complex:
            return self.apply(
                "complex", *(self.tamed(self.apply(part, x), most) for part in ("real", "imag"))
            )
        if self.chance(0.6) and not self.program.is_real:
            return self.emit(ops.Elementwise("remainder"), x, self.like(x, 7), bound=7)
        return self.emit(ops.Elementwise("clamp"), self.constant(-6, type), x, self.like(x, 6), bound=6)

    def converted(self, x, type):
        source = x.shape.type
        if source is type:
            return x
        if source.is_complex and not type.is_complex:
            return self.converted(self.apply(self.pick("real", "imag"), x), type)
        if source.is_integer and is_inexact(type) and self.bound(x) > 1000 and source.bits > 8:
            x = self.emit(ops.Elementwise("remainder"), x, self.like(x, 11), bound=11)
        if type.is_float and type.bits <= 8:
            x = self.tamed(x, SMALL)
        wraps = type.is_integer and (type.bits <= 8 or not type.is_signed)
        return self.emit(ops.Convert(), x, type=type, bound=2**type.bits if wraps else None)

    def computation(self, name, root):
        return Computation.of(name, root, self.parameters if self.is_entry else [self.state])

    def scalar_computation(self, name, types, build):
        """The computation `build(scope, *parameters)`, which may return a tuple."""
        inner = Scope(self.program)
        parameters = [Instruction(ops.Parameter(n), (), Shape(type)) for n, type in enumerate(types)]
        root = build(inner, *parameters)
        if isinstance(root, (tuple, list)):
            root = inner.emit(ops.Tuple(), *root) if len(root) > 1 else root[0]
        return Computation.of(name, root, parameters)
