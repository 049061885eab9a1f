"""Ops that make a value from nothing."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from hloom.ir import Array, ElementType, Op, Shape
from hloom.ir.factors import Factors
from hloom.ops import checks
from hloom.records import record

__all__ = ["Constant", "Iota"]

Literal = Array | tuple[Any, ...] | None

ELIDED = (
    "its value was elided from the text, so it cannot be run; XLA keeps it with --xla_dump_large_constants"
)

_HASHED_ELEMENTS = 64


@record(eq=False)
class Constant(Op):
    """A fixed value.

    Constants are compared by their bits: NaN equals itself, and 0.0 differs from -0.0.
    """

    OPCODE = "constant"
    FREE = True
    PLAIN = True
    value: Literal
    """An array, which may repeat elements through zero strides; a tuple for a tuple shape; None if elided.

    An elided value is unknown, so it equals no other.
    """
    spelling: str = ""
    """The value in HLO text, where it must be printed as it was read."""

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        checks.count(operands, 0)
        return _shape_of(self.value, given)

    @property
    def is_elided(self) -> bool:
        return _is_elided(self.value)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Constant):
            return NotImplemented
        return self is other or (self._hash == other._hash and _same_bits(self.value, other.value))

    def __hash__(self) -> int:
        return self._hash

    @property
    def key(self) -> Hashable:
        return self

    @cached_property
    def _hash(self) -> int:
        return hash(_sample(self.value))

    def add_factors(self, factors: Factors) -> None:
        factors.pointwise()


@record
class Iota(Op):
    """Counts from zero along one dimension."""

    OPCODE = "iota"
    PLAIN = True
    iota_dimension: int

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        checks.count(operands, 0)
        shape = checks.declared_array(given)
        checks.dimension("iota_dimension", self.iota_dimension, shape.rank, shape)
        return shape

    def add_factors(self, factors: Factors) -> None:
        factors.pointwise()


def without_repeats(array: Array) -> Array:
    """The smallest view that broadcasts to `array`: each dimension of stride zero is cut to one element."""
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]


def _is_elided(value: Literal) -> bool:
    return any(map(_is_elided, value)) if isinstance(value, tuple) else value is None


def _shape_of(value: Literal, given: Shape | None) -> Shape:
    if value is None:
        return checks.declared(given)
    if isinstance(value, tuple):
        fitting = given.elements if given and len(given.elements) == len(value) else [None] * len(value)
        return Shape.tuple_of(map(_shape_of, value, fitting))
    return Shape(ElementType.of(value.dtype), value.shape)


def _sample(value: Literal) -> object:
    """Evenly spaced elements, so that hashing takes the same time for any size."""
    if value is None:
        return None
    if isinstance(value, tuple):
        return tuple(map(_sample, value))
    if value.size <= _HASHED_ELEMENTS:
        return value.dtype, value.shape, value.tobytes()
    step = value.size // _HASHED_ELEMENTS
    return (
        value.dtype,
        value.shape,
        value[np.unravel_index(range(0, value.size, step), value.shape)].tobytes(),
    )


def _same_bits(a: Literal, b: Literal) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same_bits, a, b))
    if a is None or b is None or isinstance(a, tuple) or isinstance(b, tuple):
        return False
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    if a.size > _HASHED_ELEMENTS:
        a, b = np.broadcast_arrays(without_repeats(a), without_repeats(b))
    return a.tobytes() == b.tobytes()
