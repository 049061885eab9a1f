"""Element-wise ops. They never look at dimensions, so a scalar computation runs on whole arrays as it is."""

from __future__ import annotations

import operator
from functools import cache, partial

import ml_dtypes
import numpy as np

from hloom import ops
from hloom.errors import UnsupportedError
from hloom.ir import Array, ElementType, Instruction
from hloom.reference import arithmetic, numbers
from hloom.reference.combiners import apply
from hloom.reference.evaluator import Evaluator, rule

_DIRECTIONS: dict[str, arithmetic.Function] = {
    "EQ": operator.eq,
    "NE": operator.ne,
    "LT": operator.lt,
    "LE": operator.le,
    "GT": operator.gt,
    "GE": operator.ge,
}
_MOVES_BITS = {"abs", "complex", "imag", "negate", "real"}
"""These do no arithmetic, so they never flush a subnormal."""


@rule(ops.Elementwise)
def elementwise(ev: Evaluator, op: ops.Elementwise, at: Instruction, *xs: Array) -> Array:
    type = at.operands[0].shape.type
    function = _function(op.function, type, at.shape.type, ev.options.flush_subnormals)
    if function is None:
        raise at.error(UnsupportedError, f"{op.function} of {type} cannot be run")
    asked = op.result_accuracy
    if asked and not asked.highest and asked.epsilons(op.function, type) < 0.5:  # less than rounding needs
        raise asked.refusal(at, 0.5)
    return function(*xs)


@cache
def _function(name: str, type: ElementType, result: ElementType, flush: bool) -> arithmetic.Function | None:
    """The function `name` on arrays of `type`, with the widening and rounding that it needs."""
    if name == "select":
        return np.where
    if name == "clamp":
        larger, smaller = (_function(side, type, type, flush) for side in ("maximum", "minimum"))
        assert larger and smaller
        return lambda low, x, high: smaller(larger(x, low), high)
    if type is ElementType.PRED:
        return arithmetic.ON_PRED.get(name)
    if type.is_integer:
        if name in arithmetic.ON_BITS:
            return partial(arithmetic.ON_BITS[name], type)
        whole = arithmetic.ON_INTEGERS[name]
        if type.bits >= 8:
            return whole
        return lambda *xs: numbers.rounded(whole(*(numbers.native(x, type) for x in xs)), type)

    exact = (arithmetic.EXACT_ON_COMPLEX if type.is_complex else arithmetic.EXACT_ON_FLOATS).get(name)
    inexact = (arithmetic.INEXACT_ON_COMPLEX if type.is_complex else arithmetic.INEXACT_ON_FLOATS).get(name)
    function, flush = exact or inexact, flush and name not in _MOVES_BITS
    if function is None:
        return None

    def compute(*xs: Array) -> Array:
        values = [operand(x, type, flush) for x in xs]
        if not exact:
            values = [numbers.precise(x, type) for x in values]
        return finished(function(*values), result, flush)

    return compute


def operand(x: Array, type: ElementType, flush: bool) -> Array:
    """`x` as arithmetic sees it."""
    x = numbers.native(x, type)
    return numbers.flushed(x) if flush else x


def finished(x: Array, type: ElementType, flush: bool) -> Array:
    """The result of arithmetic, as it is stored."""
    x = numbers.rounded(x, type)
    return numbers.rounded(numbers.flushed(numbers.native(x, type)), type) if flush else x


@rule(ops.Compare)
def compare(ev: Evaluator, op: ops.Compare, at: Instruction, x: Array, y: Array) -> Array:
    type, flush = at.operands[0].shape.type, ev.options.flush_subnormals
    if op.total_order:
        return _DIRECTIONS[op.direction](numbers.order_key(x, type), numbers.order_key(y, type))
    return _DIRECTIONS[op.direction](operand(x, type, flush), operand(y, type, flush))


@rule(ops.Convert)
def convert(ev: Evaluator, op: ops.Convert, at: Instruction, x: Array) -> Array:
    source, target = at.operands[0].shape.type, at.shape.type
    # Between `f32` and the narrower floats a conversion only moves bits.
    rounds = target is ElementType.PRED or ElementType.F64 in (source.real, target.real)
    flush = ev.options.flush_subnormals and rounds and source.real is not target.real
    converted = numbers.convert(finished(x, source, flush), source, target)
    return finished(converted, target, flush)


@rule(ops.BitcastConvert)
def bitcast_convert(ev: Evaluator, op: ops.BitcastConvert, at: Instruction, x: Array) -> Array:
    source = at.operands[0].shape
    dims = x.shape if source.rank == at.shape.rank else at.shape.dims
    return numbers.reinterpreted(x, source.type, at.shape.type).reshape(dims)


@rule(ops.ReducePrecision)
def reduce_precision(ev: Evaluator, op: ops.ReducePrecision, at: Instruction, x: Array) -> Array:
    """Rounds the mantissa, ties to even; then what the exponent cannot hold becomes infinite or zero."""
    type = at.shape.type
    info, y = ml_dtypes.finfo(type.dtype), x  # type: ignore[no-untyped-call]
    if (dropped := info.nmant - op.mantissa_bits) > 0:
        bits = numbers.bits_of(x, type)
        just_under_half, odd = (1 << dropped - 1) - 1, (bits >> dropped) & 1
        y = numbers.from_bits((bits + just_under_half + odd) >> dropped << dropped, type)
    y = numbers.double(y)
    if op.exponent_bits < info.nexp:
        largest = (1 << op.exponent_bits - 1) - 1
        y = np.where(np.abs(y) >= 2.0 ** (largest + 1), np.copysign(np.inf, y), y)
        y = np.where(np.abs(y) < 2.0 ** (1 - largest), np.copysign(0, y), y)
    return np.where(np.isnan(x), x, numbers.rounded(y, type))


@rule(ops.EachElement)
def each_element(ev: Evaluator, op: ops.EachElement, at: Instruction, *xs: Array) -> tuple[Array, ...]:
    return tuple(apply(ev, op.to_apply, xs))


@rule(ops.Map)
def map_(ev: Evaluator, op: ops.Map, at: Instruction, *xs: Array) -> Array:
    return apply(ev, op.to_apply, xs)[0]
