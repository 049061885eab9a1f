"""Ops that compute each element from the same element of their operands."""

from __future__ import annotations

from collections.abc import Sequence

from hloom.errors import InvalidError
from hloom.ir import Computation, Dims, ElementType, Op, Shape
from hloom.ir.factors import Factors
from hloom.ir.module import Runs
from hloom.ops import checks
from hloom.ops.accuracy import Accuracy
from hloom.records import record

__all__ = ["BitcastConvert", "Compare", "Convert", "EachElement", "Elementwise", "Map", "ReducePrecision"]


@record
class Function:
    """The signature of an element-wise function."""

    arity: int
    kinds: tuple[str, ...]
    """The kinds of element type that it is defined on."""
    transcendental: bool = False


_FLOAT = ("float",)
_INEXACT = ("float", "complex")
_INTEGER = ("signed", "unsigned")
_BITS = ("pred", *_INTEGER)
_NUMBER = (*_INTEGER, *_INEXACT)
_ANY = ("pred", *_NUMBER)

FUNCTIONS: dict[str, Function] = {
    name: function
    for names, function in [
        ("abs sign", Function(1, ("signed", *_INEXACT))),
        ("negate", Function(1, _NUMBER)),
        ("not", Function(1, _BITS)),
        ("count-leading-zeros popcnt", Function(1, _INTEGER)),
        ("ceil floor round-nearest-afz round-nearest-even is-finite", Function(1, _FLOAT)),
        ("real imag", Function(1, _INEXACT)),
        ("exponential exponential-minus-one exp2 log log-plus-one log2", Function(1, _INEXACT, True)),
        ("logistic sqrt rsqrt cbrt sine cosine tan sinh cosh tanh", Function(1, _INEXACT, True)),
        ("asin acos asinh acosh atanh", Function(1, _INEXACT, True)),
        ("erf lgamma digamma", Function(1, _FLOAT, True)),
        ("add multiply maximum minimum", Function(2, _ANY)),
        ("subtract divide", Function(2, _NUMBER)),
        ("remainder", Function(2, (*_INTEGER, *_FLOAT))),
        ("power", Function(2, _NUMBER, True)),
        ("atan2", Function(2, _INEXACT, True)),
        ("and or xor", Function(2, _BITS)),
        ("shift-left shift-right-arithmetic shift-right-logical mulhi", Function(2, _INTEGER)),
        ("complex", Function(2, _FLOAT)),
        ("fma", Function(3, _INEXACT)),
        ("select clamp", Function(3, _ANY)),
    ]
    for name in names.split()
}
"""Every element-wise function, by its HLO opcode."""

_COMPLEX_OF = {ElementType.F32: ElementType.C64, ElementType.F64: ElementType.C128}


@record
class Elementwise(Op):
    """One of `FUNCTIONS`.

    All operands have the result's dimensions, except that the predicate of `select` and the bounds of
    `clamp` may be scalars.
    """

    POINTWISE = True
    function: str
    result_accuracy: Accuracy | None = None

    @property
    def opcode(self) -> str:
        return self.function

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        name = self.function
        if name not in FUNCTIONS:
            raise InvalidError(f"{name} is not an element-wise function")
        function = FUNCTIONS[name]
        if self.result_accuracy and not (function.transcendental and function.arity == 1):
            raise InvalidError("has no attribute result_accuracy")
        values = whole = checks.arrays(operands, function.arity)
        if name == "select":
            checks.of_kind("the predicate", operands[0], "pred")
            values = operands[1:]
            whole = operands if operands[0].dims else values
        elif name == "clamp":
            whole = [operands[1], *(bound for bound in operands[::2] if bound.dims)]
        checks.same_dims("the operands", whole)
        checks.same_type("the operands", values)
        checks.of_kind("the operand", values[0], *function.kinds)
        return whole[0].with_type(self._result_type(values[0].type))

    def _result_type(self, type: ElementType) -> ElementType:
        if self.function == "complex":
            if type not in _COMPLEX_OF:
                raise InvalidError(f"the parts are {type}, but must be f32 or f64")
            return _COMPLEX_OF[type]
        if self.function == "is-finite":
            return ElementType.PRED
        return type.real if self.function in ("abs", "real", "imag") else type

    def flops(self, operands: Sequence[Shape], size: int) -> int:
        return size * (2 if self.function in ("fma", "clamp") else 1)


@record
class Compare(Op):
    """Compares in `direction`: EQ, NE, LT, LE, GT or GE. The total order ranks NaNs and signed zeros too."""

    OPCODE = "compare"
    POINTWISE = True
    direction: str
    total_order: bool = False

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        checks.same_dims("the operands", checks.arrays(operands, 2))
        checks.same_type("the operands", operands)
        checks.one_of("direction", self.direction, "EQ", "NE", "LT", "LE", "GT", "GE")
        return operands[0].with_type(ElementType.PRED)


def check_signedness(comparison: str, direction: str, type: ElementType) -> None:
    """Integers are ordered as their type says, so a comparison must not say otherwise."""
    other = "UNSIGNED" if type.is_signed else "SIGNED"
    if type.is_integer and comparison == other and direction not in ("EQ", "NE"):
        raise InvalidError(f"the comparison is {comparison}, but the operands are {type}")


@record
class Convert(Op):
    """The same values in the result's element type."""

    OPCODE = "convert"
    POINTWISE = True

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        (operand,) = checks.arrays(operands, 1)
        return operand.with_type(checks.declared_array(given).type)


@record
class BitcastConvert(Op):
    """The same bits in the result's element type. The narrower side has one more, innermost, dimension."""

    OPCODE = "bitcast-convert"
    PLAIN = True

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        (operand,) = checks.arrays(operands, 1)
        old, new = operand.type, checks.declared_array(given).type
        if old.is_complex != new.is_complex:
            raise InvalidError(f"cannot change between real and complex types, as from {old} to {new}")
        # XLA gives a pred a whole byte.
        old_bits, new_bits = (8 if type is ElementType.PRED else type.bits for type in (old, new))
        parts, left_over = divmod(max(old_bits, new_bits), min(old_bits, new_bits))
        if left_over:
            raise InvalidError(f"the width of neither {old} nor {new} is a multiple of the other's")
        if old_bits >= new_bits:
            return Shape(new, operand.dims + (parts,) * (parts > 1))
        if operand.dims[-1:] != (parts,):
            raise InvalidError(f"the last dimension of {operand} must be {parts}, to fill one {new}")
        return Shape(new, operand.dims[:-1])

    def add_factors(self, factors: Factors) -> None:
        factors.alike(range(min(shape.rank for shape in factors.shapes)))


@record
class ReducePrecision(Op):
    """Rounds as if through a float with these numbers of bits."""

    OPCODE = "reduce-precision"
    POINTWISE = True
    exponent_bits: int
    mantissa_bits: int

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        (operand,) = checks.arrays(operands, 1)
        checks.of_kind("the operand", operand, "float")
        checks.at_least("exponent_bits", self.exponent_bits, 1)
        checks.at_least("mantissa_bits", self.mantissa_bits, 0)
        return operand.with_type(operand.type)


@record
class Map(Op):
    """Applies a computation on scalars to each element."""

    OPCODE = "map"
    to_apply: Computation
    dimensions: Dims = ()

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        checks.same_dims("the operands", checks.arrays(operands))
        every = tuple(range(operands[0].rank))
        if self.dimensions not in ((), every):
            raise InvalidError(
                f"dimensions is {checks.listed(self.dimensions)}, but must be {checks.listed(every)}"
            )
        result = checks.signature("to_apply", self.to_apply, [Shape(operand.type) for operand in operands])
        if result.dims or not result.is_array:
            raise InvalidError(f"to_apply %{self.to_apply.name} gives {result}, but must give a scalar")
        return operands[0].with_type(result.type)

    def add_factors(self, factors: Factors) -> None:
        factors.pointwise()

    def runs(self, operands: Sequence[Shape], size: int) -> Runs:
        return [(self.to_apply, size)]


@record
class EachElement(Op):
    """Like `map`, with a tuple of results. The passes make it, and XLA cannot read it."""

    OPCODE = "each-element"
    PURE = True
    to_apply: Computation

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        checks.same_dims("the operands", checks.arrays(operands))
        result = checks.signature("to_apply", self.to_apply, [Shape(operand.type) for operand in operands])
        if not result.elements or any(each.dims or not each.is_array for each in result.elements):
            raise InvalidError(
                f"to_apply %{self.to_apply.name} gives {result}, but must give a tuple of scalars"
            )
        return Shape.tuple_of(operands[0].with_type(each.type) for each in result.elements)

    def add_factors(self, factors: Factors) -> None:
        factors.pointwise()

    def runs(self, operands: Sequence[Shape], size: int) -> Runs:
        return [(self.to_apply, size)]
