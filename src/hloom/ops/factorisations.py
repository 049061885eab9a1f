"""Factorisations that XLA has only as custom calls. Each works on the matrices in the last two dimensions.

`passes/expand/linalg/` raises the calls to these ops while compiling, so no file that hloom writes has one.
An `info` is an `s32` for each matrix, which is 0 on success.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from hloom.errors import InvalidError
from hloom.ir import Computation, Dims, ElementType, Op, Shape
from hloom.ir.factors import Factors
from hloom.ir.module import Runs
from hloom.ops import checks
from hloom.ops.lapack_flops import routine_flops
from hloom.records import record

__all__ = [
    "CheckedCholesky",
    "EachMatrix",
    "Eigh",
    "Factorisation",
    "HouseholderProduct",
    "Lu",
    "PivotsToPermutation",
    "Qr",
    "Svd",
]

_INT = ElementType.S32


@record
class Factorisation(Op):
    """An op of hloom's own, which XLA cannot read."""

    PURE = True
    ROUTINE: ClassVar[str] = ""
    """LAPACK's name for it, if it does arithmetic."""

    def add_factors(self, factors: Factors) -> None:
        factors.alike(range(factors.shapes[0].rank - 2))

    def flops(self, operands: Sequence[Shape], size: int) -> int:
        return routine_flops(self.ROUTINE, operands) or 0


@record
class Lu(Factorisation):
    """LAPACK's `getrf`. Gives L and U in one matrix, the pivots counted from 0, and `info`.

    `info` counts from 1 to the first pivot that is zero.
    """

    OPCODE = "lu"
    ROUTINE = "getrf"

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        a, batch, m, n = _matrices(checks.arrays(operands, 1)[0])
        return Shape.tuple_of([a, Shape(_INT, (*batch, min(m, n))), Shape(_INT, batch)])


@record
class PivotsToPermutation(Factorisation):
    """Starts from 0, 1, ..., `size` - 1, and swaps each place in turn with the one that its pivot names.

    A pivot that is out of range swaps nothing.
    """

    OPCODE = "pivots-to-permutation"
    size: int

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        (pivots,) = checks.arrays(operands, 1)
        if pivots.type is not _INT or not pivots.rank or pivots.dims[-1] > self.size:
            raise InvalidError(f"the pivots are {pivots}, but must be rows of at most {self.size} s32")
        return Shape(_INT, (*pivots.dims[:-1], self.size))

    def add_factors(self, factors: Factors) -> None:
        factors.alike(range(factors.rank - 1))


@record
class CheckedCholesky(Factorisation):
    """LAPACK's `potrf`. Gives the matrix with its factor in place of one triangle, and `info`.

    `info` counts from 1 to the first pivot that is not positive. The triangle then has no meaning.
    """

    OPCODE = "checked-cholesky"
    ROUTINE = "potrf"
    lower: bool = False

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        a, batch, _, _ = _matrices(checks.arrays(operands, 1)[0], square=True)
        return Shape.tuple_of([a, Shape(_INT, batch)])


@record
class Qr(Factorisation):
    """LAPACK's `geqrf`. Gives R with the Householder vectors below it, and their factors."""

    OPCODE = "qr"
    ROUTINE = "geqrf"

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        a, batch, m, n = _matrices(checks.arrays(operands, 1)[0])
        return Shape.tuple_of([a, a.with_dims((*batch, min(m, n)))])


@record
class HouseholderProduct(Factorisation):
    """LAPACK's `orgqr`. From Householder vectors and their factors, gives the first columns of Q."""

    OPCODE = "householder-product"
    ROUTINE = "orgqr"

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        vectors, taus = checks.arrays(operands, 2)
        a, batch, m, n = _matrices(vectors)
        checks.same_type("the operands", operands)
        if not taus.rank or taus.dims[:-1] != batch or not m >= n >= taus.dims[-1]:
            raise InvalidError(
                f"the operands are {vectors} and {taus}, but must have one batch, "
                "no more columns than rows, and no more factors than columns"
            )
        return a

    def add_factors(self, factors: Factors) -> None:
        factors.alike(range(factors.rank - 2))


@record
class Eigh(Factorisation):
    """Of a Hermitian matrix, given by one triangle: eigenvectors as columns, rising eigenvalues, and `info`.

    Each vector's sign is open. The vectors' first row is real, or their last if the upper triangle is given.
    """

    OPCODE = "eigh"
    ROUTINE = "syevd"
    lower: bool = False

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        a, batch, n, _ = _matrices(checks.arrays(operands, 1)[0], square=True)
        return Shape.tuple_of([a, Shape(a.type.real, (*batch, n)), Shape(_INT, batch)])


@record
class Svd(Factorisation):
    """Gives the falling singular values, U, the adjoint of V, and `info`.

    The phase of each pair of vectors is open. `info` is -4 for a matrix that is not finite.
    """

    OPCODE = "svd"
    ROUTINE = "gesdd"
    full_matrices: bool = False
    by_qr: bool = False
    """Whether LAPACK, if it is called, uses QR iteration, and not the faster divide and conquer."""

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        a, batch, m, n = _matrices(checks.arrays(operands, 1)[0])
        k = min(m, n)
        u, v = ((m, m), (n, n)) if self.full_matrices else ((m, k), (k, n))
        values = Shape(a.type.real, (*batch, k))
        return Shape.tuple_of([values, a.with_dims(batch + u), a.with_dims(batch + v), Shape(_INT, batch)])


@record
class EachMatrix(Op):
    """Applies a function of scalars to each member of a batch. It exists only on the way into lowering.

    Every array has a matrix's two dimensions first and the batch after them. The function takes all the
    elements of the operands' matrices in order, and returns those of the results'.
    """

    PURE = True
    function: Computation

    @property
    def opcode(self) -> str:
        return "each-matrix"

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        return checks.declared(given)

    def runs(self, operands: Sequence[Shape], size: int) -> Runs:
        rows, columns = operands[0].dims[:2]
        return [(self.function, operands[0].size // (rows * columns))]


def _matrices(shape: Shape, square: bool = False) -> tuple[Shape, Dims, int, int]:
    """The shape without its layout, the batch, the rows and the columns."""
    checks.of_kind("the matrix", shape, "float", "complex")
    if shape.rank < 2 or (square and shape.dims[-1] != shape.dims[-2]):
        raise InvalidError(f"the matrix is {shape}, but must end in two dimensions{' of one size' * square}")
    return shape.with_dims(shape.dims), shape.dims[:-2], shape.dims[-2], shape.dims[-1]
