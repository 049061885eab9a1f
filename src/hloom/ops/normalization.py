"""Batch normalisation."""

from __future__ import annotations

from collections.abc import Sequence

from hloom.ir import Op, Shape
from hloom.ir.factors import Factors, Role
from hloom.ops import checks
from hloom.records import record

__all__ = ["BatchNormGrad", "BatchNormInference", "BatchNormTraining"]


@record
class BatchNormInference(Op):
    """Normalises by given statistics. Its operands are (operand, scale, offset, mean, variance)."""

    OPCODE = "batch-norm-inference"
    epsilon: float
    feature_index: int

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        return _shapes(self.feature_index, operands, "scale", "offset", "mean", "variance")[0]

    def add_factors(self, factors: Factors) -> None:
        _add_feature(factors, self.feature_index)
        for dim in sorted(set(range(factors.shapes[0].rank)) - {self.feature_index}):
            factors.add(Role.PARALLEL, [(0, dim), (-1, dim)])

    def flops(self, operands: Sequence[Shape], size: int) -> int:
        return 3 * size


@record
class BatchNormTraining(Op):
    """Takes (operand, scale, offset), and gives (normalised, mean, variance)."""

    OPCODE = "batch-norm-training"
    epsilon: float
    feature_index: int

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        whole, features = _shapes(self.feature_index, operands, "scale", "offset")
        return Shape.tuple_of([whole, features, features])

    def add_factors(self, factors: Factors) -> None:
        _add_feature(factors, self.feature_index)

    def flops(self, operands: Sequence[Shape], size: int) -> int:
        return 7 * size


@record
class BatchNormGrad(Op):
    """Takes (operand, scale, mean, variance, gradient), and gives the gradients of operand, scale, offset."""

    OPCODE = "batch-norm-grad"
    epsilon: float
    feature_index: int

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        *rest, gradient = checks.count(operands, 5)
        whole, features = _shapes(self.feature_index, rest, "scale", "mean", "variance")
        checks.expect("the gradient", gradient, whole)
        return Shape.tuple_of([whole, features, features])

    def add_factors(self, factors: Factors) -> None:
        _add_feature(factors, self.feature_index)

    def flops(self, operands: Sequence[Shape], size: int) -> int:
        return 10 * size


def _shapes(feature_index: int, operands: Sequence[Shape], *names: str) -> tuple[Shape, Shape]:
    """The shape of the operand, and of the named vectors that follow it."""
    operand, *vectors = checks.arrays(operands, 1 + len(names))
    checks.of_kind("the operand", operand, "float")
    checks.dimension("feature_index", feature_index, operand.rank, operand)
    features = operand.with_dims([operand.dims[feature_index]])
    for name, vector in zip(names, vectors):
        checks.expect(f"the {name}", vector, features)
    return operand.with_dims(operand.dims), features


def _add_feature(factors: Factors, feature: int) -> None:
    rank = factors.shapes[0].rank
    factors.add(Role.PARALLEL, [(n, feature if s.rank == rank else 0) for n, s in enumerate(factors.shapes)])
