"""What routines on matrices are written with: vectors of one element type, and pointers to them."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from functools import cache, partial

import numpy as np

from hloom.backend.code import filled, listed
from hloom.backend.objects import Code
from hloom.backend.processor import this_processor
from hloom.ir import ElementType
from hloom.runtime.calls.lapack.own.complex import Complex
from hloom.runtime.routines.numbers import Number, Operand, literal
from hloom.runtime.routines.writer import Integer, Routine, Writer, native

_ELEMENTS = {ElementType.F32: "float", ElementType.F64: "double"}


class Pointer:
    """To elements of the routine's type."""

    def __init__(self, at: Number) -> None:
        assert isinstance(at.cursor, VectorWriter)
        self.at, self._writer = at, at.cursor

    @property
    def _like(self) -> Number:
        return self._writer.element(0)

    def __add__(self, index: Integer) -> Pointer:
        like = self._like.value
        return type(self)(self.at + index * (like.lanes * like.bits // 8))

    def __getitem__(self, index: Integer) -> Number:
        return self._like.loaded_from((self + index).at.pointer)

    def vector(self, index: Integer) -> Number:
        return self._writer.zeros.loaded_from((self + index).at.pointer)

    def __setitem__(self, index: Integer, number: Number) -> None:
        number.store_at((self + index).at.pointer)


class Reals(Pointer):
    """To real numbers, whatever the routine's type."""

    @property
    def _like(self) -> Number:
        return self._writer.real(0)


class VectorWriter(Writer):
    def __init__(self, type: ElementType) -> None:
        super().__init__()
        self.type, self.lanes, self.limits = type, lanes_of(type), np.finfo(type.dtype)
        self._element, self._parts = _ELEMENTS[type.real], 1 + type.is_complex
        self._kind = Complex if type.is_complex else Number
        self.zeros = self._kind(self, filled("0.0", self._element, self.lanes * self._parts))

    def real(self, number: float) -> Number:
        return Number(self, literal(number, self._element))

    def element(self, real: Operand) -> Number:
        """A real number in the routine's type."""
        parts = [real.value if isinstance(real, Number) else self.real(real).value, self.real(0).value]
        return self._kind(self, self.code.concatenate(parts[: self._parts]))

    def lanes_after(self, lane: Number) -> Number:
        element = f"i{self.type.real.bits}"
        numbers = Number(self, listed((n // self._parts for n in range(self.zeros.value.lanes)), element))
        return numbers > Number(self, self.code.resize(lane.value, element))

    def copy(self, target: Pointer, source: Pointer, count: Number) -> None:
        self.copy_bytes(target.at, source.at, count * self.type.bytes)

    def clear(self, target: Pointer, count: Number) -> None:
        self.clear_bytes(target.at, count * self.type.bytes)

    def vectors(self, start: Integer, stop: Number) -> Iterator[Number]:
        """The aligned vectors that cover a range."""
        return self.range(self.integer(start) & -self.lanes, stop, self.lanes)

    def groups(self, start: Integer, stop: Number, size: int) -> Iterator[Sequence[Number]]:
        """So many indices at a time, a power of two, and then the rest one by one. Runs its body twice."""
        rest = stop - ((stop - start) & (size - 1))
        for first in self.range(start, rest, size):
            yield [first + n for n in range(size)]
        for index in self.range(rest, stop):
            yield [index]


def lanes_of(type: ElementType) -> int:
    return this_processor().vector_bytes // type.bytes


_lock = threading.Lock()


def for_type(routine: Routine, type: ElementType) -> Code:
    with _lock:
        return _for_type(routine, type)


@cache
def _for_type(routine: Routine, type: ElementType) -> Code:
    return native(routine, writer=partial(VectorWriter, type))
