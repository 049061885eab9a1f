"""From an element-wise op and its types to the function that computes it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from hloom import ops
from hloom.errors import UnsupportedError
from hloom.ir import ElementType, Op
from hloom.loops import build, prim
from hloom.loops.complexes import Complex, pack, unpack
from hloom.loops.functions import walk
from hloom.loops.nodes import Expr, Type, variable
from hloom.lower.scalar import complexes, conversions, exponentials, integers, logarithms, reals
from hloom.lower.scalar.conversions import decode, encode
from hloom.lower.storage import storage_type
from hloom.ops.elementwise import FUNCTIONS

_COMPARISONS = {"EQ": prim.EQ, "NE": prim.NE, "LT": prim.LT, "LE": prim.LE, "GT": prim.LT, "GE": prim.LE}
_NODE_WEIGHTS = {prim.VAR: 0, prim.CONST: 0, prim.BITCAST: 0, prim.DIV: 8, prim.REM: 8, prim.SQRT: 8}


def apply(
    op: Op, operand_types: Sequence[ElementType], result_type: ElementType, operands: Sequence[Expr]
) -> Expr:
    """One element of the op's result, from one of each operand. All are in their storage types."""
    type = operand_types[-1]
    if isinstance(op, ops.Elementwise) and op.result_accuracy:
        return logarithms.FAITHFUL[op.function](*operands)
    if isinstance(op, ops.Elementwise):
        return _function(op.function, type, operands)
    if isinstance(op, ops.Compare):
        return _compare(op, type, *operands)
    if isinstance(op, ops.Convert):
        return conversions.convert(operands[0], type, result_type)
    if isinstance(op, ops.BitcastConvert):
        return conversions.reinterpret(operands[0], type, result_type)
    assert isinstance(op, ops.ReducePrecision)
    return conversions.reduce_precision(operands[0], type, op.exponent_bits, op.mantissa_bits)


def exp_of_negative(x: Expr, type: ElementType) -> Expr:
    """As `apply` gives it, but shorter, for a float that is never positive."""
    return encode(exponentials.exp_of_negative(decode(x, type)), type)


def _compare(op: ops.Compare, type: ElementType, a: Expr, b: Expr) -> Expr:
    if op.direction in ("GT", "GE"):
        a, b = b, a
    if type.is_complex:
        return complexes.compare(_COMPARISONS[op.direction], unpack(a), unpack(b))
    a, b = (conversions.comparable(side, type, op.total_order) for side in (a, b))
    return build.compare(_COMPARISONS[op.direction], a, b)


def _function(name: str, type: ElementType, operands: Sequence[Expr]) -> Expr:
    if name == "select":
        return build.select(*operands)
    if name == "clamp":
        lo, x, hi = operands
        return _function("minimum", type, [_function("maximum", type, [x, lo]), hi])
    if name == "complex":
        return pack(Complex(*operands))
    if type.is_complex:
        return _complex_function(name, type, [unpack(operand) for operand in operands])
    xs = [decode(operand, type) for operand in operands]
    if type is ElementType.PRED:
        return integers.FUNCTIONS[integers.ON_PRED.get(name, name)](1, *xs)
    if type.is_integer:
        return encode(integers.FUNCTIONS[name](type.bits, *xs), type)
    result = reals.FUNCTIONS[name](*xs)
    return encode(result, type) if result.type.is_float else result


def _complex_function(name: str, type: ElementType, zs: Sequence[Complex]) -> Expr:
    if name in complexes.PLAIN:
        result = complexes.PLAIN[name](*zs)
        return result if isinstance(result, Expr) else pack(result)
    if name not in complexes.IN_DOUBLE:
        raise UnsupportedError(f"{name} of {type} cannot be run")
    return pack(complexes.IN_DOUBLE[name](*(z.cast(Type.F64) for z in zs)).cast(zs[0].real.type))


@cache
def weight(op: Op, type: ElementType) -> int:
    """Roughly how many machine instructions `apply` makes of the op, on operands of this type."""
    if not isinstance(op, ops.Elementwise) or op.function in ("select", "complex"):
        return 6 if type.is_narrow_float or isinstance(op, ops.ReducePrecision) else 1
    if type.kind not in FUNCTIONS[op.function].kinds:
        return 1
    operands = [variable("x", storage_type(type)) for _ in range(FUNCTIONS[op.function].arity)]
    nodes = walk([_function(op.function, type, operands)])
    if type.is_complex:  # between fused ops, the parts stay apart
        nodes = [each for each in nodes if each.type.is_float or each.type is Type.BOOL]
    return sum(_NODE_WEIGHTS.get(each.op, 1) for each in nodes)
