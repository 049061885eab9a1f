"""Sort and top-k."""

from __future__ import annotations

from collections.abc import Sequence

from hloom.errors import InvalidError
from hloom.ir import Computation, ElementType, Op, Shape
from hloom.ir.factors import Factors, Role
from hloom.ir.module import Runs
from hloom.ops import checks
from hloom.records import record

__all__ = ["Sort", "TopK"]


@record
class Sort(Op):
    """Sorts its operands together. `to_apply` takes two elements of each in turn, and means "less than"."""

    OPCODE = "sort"
    PURE = True
    dimension: int
    to_apply: Computation
    is_stable: bool = False

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        checks.same_dims("the operands", checks.arrays(operands))
        checks.dimension("dimensions[0]", self.dimension, operands[0].rank, operands[0])
        scalars = [Shape(operand.type) for operand in operands for _ in range(2)]
        checks.signature("to_apply", self.to_apply, scalars, checks.PRED)
        return checks.one_or_tuple([operand.with_dims(operand.dims) for operand in operands])

    def add_factors(self, factors: Factors) -> None:
        factors.whole_along(self.dimension)

    def runs(self, operands: Sequence[Shape], size: int) -> Runs:
        return [(self.to_apply, size * max(operands[0].dims[self.dimension] - 1, 0).bit_length())]


@record
class TopK(Op):
    """Gives (values, positions) of the `k` largest or smallest in the last dimension; ties keep order."""

    OPCODE = "topk"
    PURE = True
    k: int
    largest: bool = True

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        (operand,) = checks.arrays(operands, 1)
        checks.at_least(f"the rank of the operand {operand}", operand.rank, 1)
        if not 0 <= self.k <= operand.dims[-1]:
            raise InvalidError(f"k is {self.k}, but must be in [0, {operand.dims[-1]}] for {operand}")
        values = operand.with_dims((*operand.dims[:-1], self.k))
        return Shape.tuple_of([values, values.with_type(ElementType.S32)])

    def add_factors(self, factors: Factors) -> None:
        factors.alike(range(factors.rank - 1))
        factors.add(Role.REDUCED, [(0, factors.rank - 1)])

    def flops(self, operands: Sequence[Shape], size: int) -> int:
        return operands[0].size * self.k.bit_length()
