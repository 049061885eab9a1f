"""Turns a Python function into a native routine, by running it on operands that write down what it does.

A `for` over `Writer.range` and a `with` of `Writer.when` run their bodies once, to make a loop or a branch.
What such a body changes must be in memory or in a `Variable`.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import numpy as np

from hloom.backend import objects
from hloom.backend.code import METADATA, Code, Frame, Value, filled, listed
from hloom.backend.processor import this_processor
from hloom.ir import ElementType
from hloom.runtime.calls.lapack.own.numbers import Complex, Cursor, Number, Operand, literal
from hloom.runtime.loader import load_tuned_ir

Routine = Callable[..., None]
"""Takes a `Writer`, then parameters that are annotated as `Pointer`, `Reals` or, for an integer, `Number`."""
_ELEMENTS = {ElementType.F32: "float", ElementType.F64: "double"}


class Pointer:
    """To elements of the routine's type."""

    def __init__(self, value: Value, scalar: Number, vector: Number) -> None:
        """`scalar` and `vector` are like those that it loads."""
        self.value, self._scalar, self._vector, self._cursor = value, scalar, vector, scalar.cursor

    def __add__(self, index: Number | int) -> Pointer:
        offset = index.value if isinstance(index, Number) else literal(index, "i64")
        moved = self._cursor.code.offset(self.value, self._scalar.value.type, offset)
        return Pointer(moved, self._scalar, self._vector)

    def _load(self, like: Number) -> Number:
        _, element, lanes = like.value
        loaded = self._cursor.code.op(f"load {like.value.type}, {self.value}, align 4", element, lanes)
        return type(like)(self._cursor, loaded)

    def __getitem__(self, index: Number | int) -> Number:
        return (self + index)._load(self._scalar)

    def vector(self, index: Number | int) -> Number:
        return (self + index)._load(self._vector)

    def __setitem__(self, index: Number | int, number: Number) -> None:
        self._cursor.code.do(f"store {number.value}, {(self + index).value}, align 4")


class Reals(Pointer):
    """To real numbers, whatever the routine's type."""


class Variable:
    def __init__(self, first: Number) -> None:
        self._slot = Pointer(first.cursor.code.frame.allocate(first.value.type, 1, 64), first, first)
        self.now = first

    @property
    def now(self) -> Number:
        return self._slot[0]

    @now.setter
    def now(self, number: Number) -> None:
        self._slot[0] = number


class Writer(Cursor):
    def __init__(self, type: ElementType) -> None:
        super().__init__(Code(Frame()))
        self.type, self.lanes, self.limits = type, lanes_of(type), np.finfo(type.dtype)
        self._element, self._parts = _ELEMENTS[type.real], 1 + type.is_complex
        self._kind = Complex if type.is_complex else Number
        self.zeros = self._kind(self, filled("0.0", self._element, self.lanes * self._parts))

    def integer(self, number: Number | int) -> Number:
        return number if isinstance(number, Number) else Number(self, literal(number, "i64"))

    def real(self, number: float) -> Number:
        return Number(self, literal(number, self._element))

    def element(self, real: Operand) -> Number:
        """A real number in the routine's type."""
        parts = [real.value if isinstance(real, Number) else self.real(real).value, self.real(0).value]
        return self._kind(self, self.code.concatenate(parts[: self._parts]))

    def parameter(self, name: str, annotation: str) -> Pointer | Number:
        if annotation == Number.__name__:
            return Number(self, Value(f"%{name}", "i64"))
        scalar = self.real(0) if annotation == Reals.__name__ else self.element(0)
        return Pointer(Value(f"%{name}", "ptr"), scalar, self.zeros)

    def lanes_after(self, lane: Number) -> Number:
        element = f"i{self.type.real.bits}"
        numbers = Number(self, listed((n // self._parts for n in range(self.zeros.value.lanes)), element))
        return numbers > Number(self, self.code.resize(lane.value, element))

    def copy(self, target: Pointer, source: Pointer, count: Number) -> None:
        size = (count * self.type.bytes).value
        self.code.do(f"call void @llvm.memcpy({target.value}, {source.value}, {size}, i1 false)")

    def clear(self, target: Pointer, count: Number) -> None:
        size = (count * self.type.bytes).value
        self.code.do(f"call void @llvm.memset({target.value}, i8 0, {size}, i1 false)")

    def range(self, start: Number | int, stop: Number, step: int = 1) -> Iterator[Number]:
        counter, outer = Variable(self.integer(start)), self.code
        head = self.code = outer.nested()
        index = counter.now
        goes_on = index < stop
        body = self.code = outer.nested()
        yield index
        counter.now = index + step
        self.code = outer
        outer.repeat(head, goes_on.value, body)

    def vectors(self, start: Number | int, stop: Number) -> Iterator[Number]:
        """The aligned vectors that cover a range."""
        return self.range(self.integer(start) & -self.lanes, stop, self.lanes)

    def groups(self, start: Number | int, stop: Number, size: int) -> Iterator[Sequence[Number]]:
        """So many indices at a time, a power of two, and then the rest one by one. Runs its body twice."""
        rest = stop - ((stop - start) & (size - 1))
        for first in self.range(start, rest, size):
            yield [first + n for n in range(size)]
        for index in self.range(rest, stop):
            yield [index]

    @contextmanager
    def when(self, condition: Number) -> Iterator[None]:
        outer = self.code
        arm = self.code = outer.nested()
        yield
        self.code = outer
        outer.branch(condition.value, arm)


def lanes_of(type: ElementType) -> int:
    return this_processor().vector_bytes // type.bytes


_lock = threading.Lock()


def native(routine: Routine, type: ElementType) -> objects.Code:
    """Exports the routine as `run`."""
    with _lock:
        return _native(routine, type)


@cache
def _native(routine: Routine, type: ElementType) -> objects.Code:
    writer = Writer(type)
    _, *parameters = inspect.signature(routine).parameters.values()
    arguments = [writer.parameter(each.name, each.annotation) for each in parameters]
    routine(writer, *arguments)
    head = f"define void @run({', '.join(str(each.value) for each in arguments)}) nounwind"
    width = f'"min-legal-vector-width"="{8 * this_processor().vector_bytes}"'
    return load_tuned_ir(f"{head} {width} {{\n{writer.code.text()}\nret void\n}}{METADATA}", "run")
