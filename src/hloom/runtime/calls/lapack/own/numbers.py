"""The operands of a routine that is being written. Their operators add instructions to it."""

from __future__ import annotations

import struct
from collections.abc import Callable
from dataclasses import dataclass

from hloom.backend.code import Code, Value, listed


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

    def differs(self, other: float) -> Number:
        """True of a NaN."""
        return self._binary("icmp ne", "fcmp une", other)

    def plus_product(self, a: Number, b: Number) -> Number:
        return a.apply("fmuladd", b, self)

    def where(self, condition: Number, otherwise: Operand) -> Number:
        return type(self)(self.cursor, self.cursor.code.select(condition.value, *self._with(otherwise)))

    def larger(self, other: Number) -> Number:
        """Passes over a NaN in `other`."""
        return other.where(other > self, self)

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


class Complex(Number):
    """Real and imaginary parts in alternate lanes. A real operand scales both, and comes second."""

    def _with(self, *others: Operand) -> list[Value]:
        lanes = max(each.value.lanes for each in (self, *others) if isinstance(each, Number))
        first, *rest = (_repeated(each, lanes) for each in (self, *others))
        assert isinstance(first, Number)
        return first._with(*rest)

    def _signed(self, real: float, imaginary: float) -> Number:
        element, pairs = self.value.element, self.value.lanes // 2
        signs = [literal(each, element).ref for each in (real, imaginary)]
        return self.parts * Number(self.cursor, listed(signs * pairs, element))

    def _terms(self, other: Complex) -> list[tuple[Number, Number]]:
        """Two products, whose sum is the complex one. `other` should be the one that more products share."""
        lanes = range(max(self.value.lanes, other.value.lanes))
        own, theirs = self.value.lanes, other.value.lanes
        imaginary = Complex(self.cursor, other.picked([(n | 1) % theirs for n in lanes]).value)
        return [
            (self.picked([n % own for n in lanes]), other.picked([(n & -2) % theirs for n in lanes])),
            (self.picked([(n ^ 1) % own for n in lanes]), imaginary._signed(-1, 1)),
        ]

    def __mul__(self, other: Operand) -> Number:
        if not isinstance(other, Complex):
            return super().__mul__(other)
        (a, b), second = self._terms(other)
        return Complex(self.cursor, (a * b).plus_product(*second).value)

    def plus_product(self, a: Number, b: Number) -> Number:
        if not isinstance(a, Complex) or not isinstance(b, Complex):
            return super().plus_product(a, b)
        first, second = a._terms(b)
        return Complex(self.cursor, self.parts.plus_product(*first).plus_product(*second).value)

    def differs(self, other: float) -> Number:
        return self.real.differs(other) | self.picked([1]).differs(0)

    @property
    def sum(self) -> Number:
        return Complex(self.cursor, self.folded(into=2).value)

    @property
    def real(self) -> Number:
        return self.picked([0])

    @property
    def conj(self) -> Number:
        return Complex(self.cursor, self._signed(1, -1).value)

    @property
    def reciprocal(self) -> Number:
        """Of a scalar whose real part is the larger, as in Smith's method."""
        ratio = self / self.real
        return ratio.conj / (ratio.parts * self.parts).sum


def _repeated(operand: Operand, lanes: int) -> Operand:
    return (
        operand.picked([n % operand.value.lanes for n in range(lanes)])
        if isinstance(operand, Complex)
        else operand
    )
