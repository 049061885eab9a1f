"""Fourier transforms, factorisations and solves."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hloom.errors import InvalidError
from hloom.ir import Dims, ElementType, Op, Shape
from hloom.ir.factors import Factors
from hloom.ops import checks
from hloom.records import record

__all__ = ["Cholesky", "Fft", "TriangularSolve"]


@record
class Fft(Op):
    """Transforms the last `len(fft_length)` dimensions. `fft_type` is FFT, IFFT, RFFT or IRFFT."""

    OPCODE = "fft"
    PURE = True
    fft_type: str
    fft_length: Dims

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        (operand,) = checks.arrays(operands, 1)
        checks.one_of("fft_type", self.fft_type, "FFT", "IFFT", "RFFT", "IRFFT")
        lengths, most = self.fft_length, min(3, operand.rank)
        if not 1 <= len(lengths) <= most or min(lengths) < 0:
            raise InvalidError(
                f"fft_length is {checks.listed(lengths)}, but must hold 1 to {most} sizes for {operand}"
            )
        batch = operand.dims[: -len(lengths)]
        is_double = operand.type.real is ElementType.F64
        signal = spectrum = Shape(ElementType.C128 if is_double else ElementType.C64, batch + lengths)
        if "R" in self.fft_type:
            signal = signal.with_type(signal.type.real)
            spectrum = spectrum.with_dims((*spectrum.dims[:-1], lengths[-1] and lengths[-1] // 2 + 1))
        takes, gives = (spectrum, signal) if self.fft_type[0] == "I" else (signal, spectrum)
        checks.expect(f"with fft_length {checks.listed(lengths)}, the operand", operand, takes)
        return gives

    def add_factors(self, factors: Factors) -> None:
        factors.alike(range(factors.rank - len(self.fft_length)))

    def flops(self, operands: Sequence[Shape], size: int) -> int:
        """A real transform stores, and computes, half the spectrum."""
        return 5 * min(size, operands[0].size) * max(math.prod(self.fft_length) - 1, 0).bit_length()


@record
class Cholesky(Op):
    """Factors each matrix in the last two dimensions."""

    OPCODE = "cholesky"
    PURE = True
    lower: bool = False

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        (operand,) = checks.arrays(operands, 1)
        _check_square(operand)
        return operand.with_dims(operand.dims)

    def add_factors(self, factors: Factors) -> None:
        factors.alike(range(factors.rank - 2))

    def flops(self, operands: Sequence[Shape], size: int) -> int:
        return size * operands[0].dims[-1] // 3


@record
class TriangularSolve(Op):
    """Solves `a x = b`, or `x a = b`. `transpose_a` is NO_TRANSPOSE, TRANSPOSE or ADJOINT."""

    OPCODE = "triangular-solve"
    PURE = True
    left_side: bool = False
    lower: bool = False
    unit_diagonal: bool = False
    transpose_a: str = "NO_TRANSPOSE"

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        a, b = checks.arrays(operands, 2)
        _check_square(a)
        checks.same_type("the operands", operands)
        checks.one_of("transpose_a", self.transpose_a, "NO_TRANSPOSE", "TRANSPOSE", "ADJOINT")
        checks.per_dimension(f"the shape of the right-hand side {b}", b.dims, a)
        matrix = (a.dims[-1], b.dims[-1]) if self.left_side else (b.dims[-2], a.dims[-1])
        result = a.with_dims(a.dims[:-2] + matrix)
        checks.expect(f"with left_side={str(self.left_side).lower()}, the right-hand side", b, result)
        return result

    def add_factors(self, factors: Factors) -> None:
        factors.alike(range(factors.rank - 2))

    def flops(self, operands: Sequence[Shape], size: int) -> int:
        return size * operands[0].dims[-1]


def _check_square(shape: Shape) -> None:
    checks.of_kind("the matrix", shape, "float", "complex")
    if shape.rank < 2 or shape.dims[-1] != shape.dims[-2]:
        raise InvalidError(f"the matrix is {shape}, but must end in two dimensions of one size")
