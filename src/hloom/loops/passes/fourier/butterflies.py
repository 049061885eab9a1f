"""Short Fourier transforms written out (codelets), by the prime-factor algorithm and by Cooley-Tukey."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import reduce

import numpy as np

from hloom.loops import build
from hloom.loops.complexes import Complex
from hloom.loops.nodes import Expr, Operand, Type
from hloom.loops.passes.fourier.roots import divisors, products, roots_of_unity
from hloom.records import record

MOST_ROOTS = 1 << 15
"""A larger table is split into two, whose entries are multiplied."""


@record
class Butterflies:
    type: Type
    has_fma: bool

    def _fma(self, a: Expr, b: Operand, c: Expr) -> Expr:
        return build.fma(a, b, c) if self.has_fma else a * b + c

    def multiply_add(self, z: Complex, weight: Operand, total: Complex) -> Complex:
        return Complex(self._fma(z.real, weight, total.real), self._fma(z.imag, weight, total.imag))

    def product(self, a: Complex, b: Complex) -> Complex:
        real = self._fma(-a.imag, b.imag, a.real * b.real)
        return Complex(real, self._fma(a.real, b.imag, a.imag * b.real))

    def twiddled(
        self, z: Complex, order: int, row: Expr, rows: range, column: Expr, columns: range
    ) -> Complex:
        """z times the root of this order to the power `rows[row] * columns[column]`. Rows start from 0."""
        if len(rows) * len(columns) <= MOST_ROOTS:
            return self.product(z, products(rows, columns, order, self.type)[row * len(columns) + column])
        size = 1 << len(rows).bit_length() // 2
        coarse, fine = (products(each, columns, order, self.type) for each in (rows[::size], rows[:size]))
        z = self.product(z, coarse[row // size * len(columns) + column])
        return self.product(z, fine[row % size * len(columns) + column])

    def transform(self, x: Sequence[Complex]) -> list[Complex]:
        length, factors = len(x), divisors(len(x))[1:-1]
        if length <= 2:
            return [x[0] + x[1], x[0] - x[1]] if length == 2 else list(x)
        if not factors:
            return self._of_odd_length(x)
        coprime = next((each for each in factors if math.gcd(each, length // each) == 1), None)
        height = coprime or factors[len(factors) // 2]
        width = length // height
        if coprime:  # The Chinese remainder theorem orders both sides so that no twiddles are needed.
            columns = [
                self.transform([x[(i * width + j * height) % length] for i in range(height)])
                for j in range(width)
            ]
            rows = [self.transform(row) for row in zip(*columns)]
            return [rows[k % height][k % width] for k in range(length)]
        columns = [
            [self._turned(z, j * k, length) for k, z in enumerate(self.transform(x[j::width]))]
            for j in range(width)
        ]
        rows = [self.transform(row) for row in zip(*columns)]
        return [rows[k % height][k // height] for k in range(length)]

    def _root(self, power: int, order: int) -> complex:
        return complex(roots_of_unity(np.array(power), order, self.type))

    def _turned(self, z: Complex, power: int, order: int) -> Complex:
        eighths, rest = divmod(8 * power, order)
        if rest:
            root = self._root(power, order)
            return self.product(z, Complex(*(build.const(x, self.type) for x in (root.real, root.imag))))
        for _ in range(eighths // 2):
            z = z.over_i()
        return (z + z.over_i()).times(math.sqrt(0.5)) if eighths % 2 else z

    def _of_odd_length(self, x: Sequence[Complex]) -> list[Complex]:
        """Sums of mirrored elements meet the cosines, and their differences the sines."""
        length, half = len(x), range(1, len(x) // 2 + 1)
        sums, differences = [x[j] + x[-j] for j in half], [x[j] - x[-j] for j in half]
        roots = [self._root(power, length) for power in range(length)]
        spectrum = [reduce(operator.add, sums) + x[0]] * length
        for k in half:
            even = self._weighted(x[0], sums, [roots[j * k % length].real for j in half])
            first, *sines = [roots[j * k % length].imag for j in half]
            odd = self._weighted(differences[0].times(first), differences[1:], sines).times_i()
            spectrum[k], spectrum[-k] = even + odd, even - odd
        return spectrum

    def _weighted(self, total: Complex, terms: Sequence[Complex], weights: Sequence[float]) -> Complex:
        for z, weight in zip(terms, weights, strict=True):
            total = self.multiply_add(z, weight, total)
        return total
