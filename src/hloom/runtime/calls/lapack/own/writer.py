"""Turns a Python function into a native routine, by running it on operands that write down what it does.

A `for` over `Writer.range` and a `with` of `Writer.when` run their bodies once, to make a loop or a branch.
What such a body changes must be in memory or in a `Variable`.
"""

from __future__ import annotations

import inspect
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import numpy as np

from hloom.backend import objects
from hloom.backend.code import METADATA, Code, Frame, Value, filled, listed
from hloom.backend.processor import this_processor
from hloom.ir import ElementType
from hloom.runtime.loader import load_tuned_ir

Routine = Callable[..., None]
"""Takes a `Writer`, then parameters that are annotated as `Pointer`, or else are integers."""
_ELEMENTS = {ElementType.F32: "float", ElementType.F64: "double"}


class Number:
    """An integer, float or truth value, or a vector of them. A scalar beside a vector is repeated."""

    def __init__(self, writer: Writer, value: Value) -> None:
        self._writer, self.value = writer, value

    def _with(self, *others: Operand) -> list[Value]:
        element = self.value.element
        given = [each.value if isinstance(each, Number) else _literal(each, element) for each in others]
        lanes = max(each.lanes for each in (self.value, *given))
        return [self._writer.code.splat(each, lanes) for each in (self.value, *given)]

    def _binary(self, of_integers: str, of_floats: str, other: Operand) -> Number:
        opcode = of_integers if self.value.element.startswith("i") else of_floats
        return Number(self._writer, self._writer.code.binary(opcode, *self._with(other)))

    def apply(self, intrinsic: str, *others: Operand) -> Number:
        values = self._with(*others)
        return Number(self._writer, self._writer.code.intrinsic(intrinsic, values[0], *values))

    def __add__(self, other: Operand) -> Number:
        return self._binary("add nsw", "fadd", other)

    def __sub__(self, other: Operand) -> Number:
        return self._binary("sub nsw", "fsub", other)

    def __mul__(self, other: Operand) -> Number:
        return self._binary("mul nsw", "fmul", other)

    def __truediv__(self, other: Operand) -> Number:
        return self._binary("sdiv", "fdiv", other)

    def __and__(self, other: Operand) -> Number:
        return self._binary("and", "", other)

    def __or__(self, other: Operand) -> Number:
        return self._binary("or", "", other)

    def __lt__(self, other: Operand) -> Number:
        return self._binary("icmp slt", "fcmp olt", other)

    def __gt__(self, other: Operand) -> Number:
        return self._binary("icmp sgt", "fcmp ogt", other)

    def differs(self, other: Operand) -> Number:
        """True of a NaN."""
        return self._binary("icmp ne", "fcmp une", other)

    def __invert__(self) -> Number:
        return self._binary("xor", "", 1)

    def __neg__(self) -> Number:
        return self * -1

    def __abs__(self) -> Number:
        return self.apply("fabs")

    def plus_product(self, a: Number, b: Operand) -> Number:
        return a.apply("fmuladd", b, self)

    def where(self, condition: Number, otherwise: Operand) -> Number:
        return Number(self._writer, self._writer.code.select(condition.value, *self._with(otherwise)))

    def folded(self, combine: Callable[[Number, Number], Number] = __add__) -> Number:
        """All lanes, by halves."""
        writer, half = self._writer, self.value.lanes // 2
        if not half:
            return self
        parts = (writer.code.shuffle(self.value, None, range(first, first + half)) for first in (0, half))
        return combine(*(Number(writer, each) for each in parts)).folded(combine)

    def larger(self, other: Number) -> Number:
        """Passes over a NaN in `other`."""
        return other.where(other > self, self)


Operand = Number | float


def _literal(number: float, element: str) -> Value:
    if element.startswith("i"):
        return Value(str(number), element)
    return Value(f"0x{struct.pack('>d', number).hex()}", element)


class Pointer:
    """To floats."""

    def __init__(self, writer: Writer, value: Value) -> None:
        self._writer, self.value = writer, value

    def __add__(self, index: Number | int) -> Pointer:
        writer = self._writer
        return Pointer(writer, writer.code.offset(self.value, writer.element, writer.integer(index).value))

    def __getitem__(self, index: Number | int) -> Number:
        return self._writer.load(self + index, self._writer.real(0))

    def vector(self, index: Number | int) -> Number:
        return self._writer.load(self + index, self._writer.zeros)

    def __setitem__(self, index: Number | int, number: Operand) -> None:
        stored = number if isinstance(number, Number) else self._writer.real(number)
        self._writer.code.do(f"store {stored.value}, {(self + index).value}, align 4")


class Variable:
    def __init__(self, writer: Writer, first: Number) -> None:
        self._writer, self._like = writer, first
        self._slot = Pointer(writer, writer.code.frame.allocate(first.value.type, 1, 64))
        self.now = first

    @property
    def now(self) -> Number:
        return self._writer.load(self._slot, self._like)

    @now.setter
    def now(self, number: Number) -> None:
        self._slot[0] = number


class Writer:
    def __init__(self, type: ElementType) -> None:
        self.code, self.element, self.lanes = Code(Frame()), _ELEMENTS[type], lanes_of(type)
        self.limits, self._bytes = np.finfo(type.dtype), type.bytes
        self.zeros = Number(self, filled("0.0", self.element, self.lanes))

    def integer(self, number: Number | int) -> Number:
        return number if isinstance(number, Number) else Number(self, _literal(number, "i64"))

    def real(self, number: float) -> Number:
        return Number(self, _literal(number, self.element))

    def load(self, pointer: Pointer, like: Number) -> Number:
        _, element, lanes = like.value
        return Number(self, self.code.op(f"load {like.value.type}, {pointer.value}, align 4", element, lanes))

    def lanes_after(self, lane: Number) -> Number:
        element = f"i{8 * self._bytes}"
        numbers = Number(self, listed(range(self.lanes), element))
        return numbers > Number(self, self.code.resize(lane.value, element))

    def copy(self, target: Pointer, source: Pointer, count: Number) -> None:
        size = (count * self._bytes).value
        self.code.do(f"call void @llvm.memcpy({target.value}, {source.value}, {size}, i1 false)")

    def clear(self, target: Pointer, count: Number) -> None:
        self.code.do(f"call void @llvm.memset({target.value}, i8 0, {(count * self._bytes).value}, i1 false)")

    def range(self, start: Number | int, stop: Number, step: int = 1) -> Iterator[Number]:
        counter, outer = Variable(self, self.integer(start)), self.code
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
    arguments = [
        Pointer(writer, Value(f"%{name}", "ptr"))
        if parameter.annotation == Pointer.__name__
        else Number(writer, Value(f"%{name}", "i64"))
        for name, parameter in list(inspect.signature(routine).parameters.items())[1:]
    ]
    routine(writer, *arguments)
    head = f"define void @run({', '.join(str(each.value) for each in arguments)}) nounwind"
    width = f'"min-legal-vector-width"="{8 * this_processor().vector_bytes}"'
    return load_tuned_ir(f"{head} {width} {{\n{writer.code.text()}\nret void\n}}{METADATA}", "run")
