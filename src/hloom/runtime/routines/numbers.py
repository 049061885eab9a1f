"""The operands of a routine that is being written. Their operators add instructions to it."""

from __future__ import annotations

import struct
from collections.abc import Callable
from dataclasses import dataclass

from hloom.backend.code import Code, Value


@dataclass
class Cursor:
    code: Code
    """Where the next instruction goes."""


def literal(number: float, element: str) -> Value:
    return Value(str(number) if element.startswith("i") else f"0x{struct.pack('>d', number).hex()}", element)


@dataclass(frozen=True, eq=False)
class Number:
    """An integer, float or truth value, or a vector of them. A scalar beside a vector is repeated."""

    cursor: Cursor
    value: Value

    def _with(self, *others: Operand) -> list[Value]:
        element = self.value.element
        given = [each.value if isinstance(each, Number) else literal(each, element) for each in others]
        lanes = max(each.lanes for each in (self.value, *given))
        return [self.cursor.code.splat(each, lanes) for each in (self.value, *given)]

    def _binary(self, of_integers: str, of_floats: str, other: Operand) -> Number:
        opcode = of_integers if self.value.element.startswith("i") else of_floats
        return type(self)(self.cursor, self.cursor.code.binary(opcode, *self._with(other)))

    def apply(self, intrinsic: str, *others: Operand) -> Number:
        values = self._with(*others)
        return type(self)(self.cursor, self.cursor.code.intrinsic(intrinsic, values[0], *values))

    def __add__(self, other: Operand) -> Number:
        return self._binary("add nsw", "fadd", other)

    def __sub__(self, other: Operand) -> Number:
        return self._binary("sub nsw", "fsub", other)

    def __rsub__(self, other: float) -> Number:
        return -self + other

    def __mod__(self, other: Operand) -> Number:
        return self._binary("srem", "", other)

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

    def __invert__(self) -> Number:
        return self._binary("xor", "", 1)

    def __neg__(self) -> Number:
        return self * -1

    def __abs__(self) -> Number:
        return self.apply("fabs")

    def equals(self, other: Operand) -> Number:
        return self._binary("icmp eq", "fcmp oeq", other)

    def differs(self, other: Operand) -> Number:
        """True of a NaN."""
        return self._binary("icmp ne", "fcmp une", other)

    def plus_product(self, a: Number, b: Number) -> Number:
        return a.apply("fmuladd", b, self)

    def where(self, condition: Number, otherwise: Operand) -> Number:
        return type(self)(self.cursor, self.cursor.code.select(condition.value, *self._with(otherwise)))

    def larger(self, other: Number) -> Number:
        """Passes over a NaN in `other`."""
        return other.where(other > self, self)

    def loaded_from(self, pointer: Value) -> Number:
        """Another of this one's type."""
        _, element, lanes = self.value
        loaded = self.cursor.code.op(f"load {self.value.type}, {pointer}, align 4", element, lanes)
        return type(self)(self.cursor, loaded)

    def store_at(self, pointer: Value) -> None:
        self.cursor.code.do(f"store {self.value}, {pointer}, align 4")

    @property
    def pointer(self) -> Value:
        return self.cursor.code.convert("inttoptr", self.value, "ptr")

    @property
    def narrowed(self) -> Number:
        return Number(self.cursor, self.cursor.code.resize(self.value, "i32"))

    @property
    def low(self) -> Number:
        """The low 32 bits, as a word. A C function that gives an `int` leaves the others undefined."""
        return Number(self.cursor, self.cursor.code.resize(self.narrowed.value, "i64"))

    def picked(self, lanes: range | list[int]) -> Number:
        return Number(self.cursor, self.cursor.code.shuffle(self.value, None, lanes))

    def folded(self, combine: Callable[[Number, Number], Number] = __add__, into: int = 1) -> Number:
        """The lanes, by halves."""
        half = self.value.lanes // 2
        if half < into:
            return self
        return combine(self.picked(range(half)), self.picked(range(half, 2 * half))).folded(combine, into)

    @property
    def sum(self) -> Number:
        return self.folded()

    @property
    def parts(self) -> Number:
        """As floats."""
        return Number(self.cursor, self.value)

    @property
    def real(self) -> Number:
        return self

    @property
    def conj(self) -> Number:
        return self

    @property
    def reciprocal(self) -> Number:
        return Number(self.cursor, literal(1, self.value.element)) / self


Operand = Number | float
