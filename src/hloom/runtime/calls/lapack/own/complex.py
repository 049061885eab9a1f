"""Complex operands, which stand wherever a routine has real ones."""

from __future__ import annotations

from hloom.backend.code import Value, listed
from hloom.runtime.routines.numbers import Number, Operand, literal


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

    def differs(self, other: Operand) -> Number:
        """From a real number."""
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
