"""The accuracy that a program may ask for: a function's `result_accuracy`, and a product's `algorithm`."""

from __future__ import annotations

import re

import ml_dtypes

from hloom.errors import UnsupportedError
from hloom.ir import ElementType, Instruction
from hloom.records import record

_LARGEST_RESULT = {
    name: bound
    for names, bound in [
        ("sine cosine tanh logistic erf", 1), ("asin acos", 4), ("atanh", 20),
        ("log log-plus-one asinh acosh", 745), ("log2", 1075),
    ]
    for name in names.split()
}  # fmt: skip
"""A bound on the finite results of each real function that has one."""
_ALGORITHM = re.compile(
    r"unset|dot_(?:(?:any_f8|b?f16|tf32|f32)_){2}(?:b?f16|f32|fp8x\d)(?:_x\d|_fast_accum)?|(dot_f64_f64_f64)"
)


@record
class Accuracy:
    """`|result - exact| <= max(|exact| * max(rtol, ulps * epsilon), atol)`; or else the `highest`."""

    atol: float = 0.0
    rtol: float = 0.0
    ulps: int = 0
    highest: bool = False

    def epsilons(self, function: str, type: ElementType) -> float:
        """The relative error, in epsilons of the type, that is within the tolerance for every argument."""
        epsilon = float(ml_dtypes.finfo(type.real.dtype).eps)  # type: ignore[no-untyped-call]
        bound = None if type.is_complex else _LARGEST_RESULT.get(function)
        return max(self.ulps, self.rtol / epsilon, self.atol / bound / epsilon if bound else 0)

    def refusal(self, instruction: Instruction, least: float) -> UnsupportedError:
        return instruction.error(
            UnsupportedError,
            f"result_accuracy asks for atol={self.atol}, rtol={self.rtol}, ulps={self.ulps}, "
            f"but on {instruction.shape.type} hloom can promise only {least:g} ULP",
        )


def sum_type(algorithm: str, product: Instruction) -> ElementType:
    """The result's type, or a wider one if the algorithm asks for sums in `f64`.

    No other algorithm exceeds what hloom does anyway: it keeps factors whole, and sums in `f32` or wider.
    """
    known, type = _ALGORITHM.fullmatch(algorithm or "unset"), product.shape.type
    if not known:
        raise product.error(UnsupportedError, f"hloom knows no algorithm {algorithm[:80]}")
    return double(type) if known[1] and (type.is_float or type.is_complex) else type


def double(type: ElementType) -> ElementType:
    return ElementType.C128 if type.is_complex else ElementType.F64
