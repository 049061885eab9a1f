"""Floats of fewer than 32 bits: from their bits to `f32`, and back with one rounding."""

from __future__ import annotations

import math
from functools import cache

import ml_dtypes
import numpy as np

from hloom.ir import ElementType
from hloom.loops import build, prim
from hloom.loops.build import bitcast, cast, const, select
from hloom.loops.functions import Function, shortcut
from hloom.loops.nodes import Expr, Type
from hloom.lower.scalar.floats import is_nan
from hloom.records import record

F32, U32 = Type.F32, Type.U32
_HIGH_HALF = 0xFFFF0000


@record
class _Encoding:
    """Of a float of up to 8 bits. Codes are without the sign, except for a NaN that takes the place of -0."""

    mantissa: int
    bias: int
    sign: int
    largest: int
    infinity: int | None
    nan: int | None


@cache
def _encoding(type: ElementType) -> _Encoding:
    info = ml_dtypes.finfo(type.dtype)  # type: ignore[no-untyped-call]
    values = np.array([info.max, math.inf, math.nan], np.float32).astype(type.dtype)
    largest, infinity, nan = values.view(np.uint8).tolist()
    return _Encoding(
        info.nmant,
        1 - info.minexp,
        1 << type.bits - 1,
        largest,
        infinity if np.isinf(values[1]) else None,
        nan if np.isnan(values[2]) else None,
    )


def round_off(bits: Expr, dropped: int) -> Expr:
    """Adds what rounds to the nearest, ties to even, once the low bits are dropped."""
    return bits + ((1 << dropped - 1) - 1) + ((bits >> dropped) & 1)


def round_to_odd(x: Expr) -> Expr:
    """An `f64` as an `f32` whose last bit marks it inexact, so that a second rounding adds no error."""
    near = cast(x, F32)
    back, bits = cast(near, Type.F64), bitcast(near, U32)
    return bitcast(select(abs(back) > abs(x), bits - 1, bits) | cast(back.ne(x), U32), F32)


def decode(bits: Expr, type: ElementType) -> Expr:
    if type is ElementType.F16:
        if bits.op is prim.CONST:
            return const(float(np.uint16(bits.number).view(np.float16)), F32)
        return build.unary(prim.FROM_HALF, bits)
    wide = cast(bits, U32)
    if type is ElementType.BF16:
        just_encoded = wide.op is prim.SHR and wide.args[1] is const(16, U32)
        return bitcast(wide.args[0] & _HIGH_HALF if just_encoded else wide << 16, F32)
    if type is ElementType.F8E8M0FNU:
        return select(wide.eq(0xFF), math.nan, bitcast(build.maximum(wide << 23, 1 << 22), F32))
    form = _encoding(type)
    code = wide & form.sign - 1
    normal = bitcast((code << 23 - form.mantissa) + (127 - form.bias << 23), F32)
    subnormal = cast(cast(code, Type.I32), F32) * 2.0 ** (1 - form.bias - form.mantissa)
    magnitude = select(code < 1 << form.mantissa, subnormal, normal)
    if form.nan is not None:
        magnitude = select(
            wide.eq(form.nan) if form.nan == form.sign else code > form.largest, math.nan, magnitude
        )
    if form.infinity is not None:
        magnitude = select(code.eq(form.infinity), math.inf, magnitude)
    return bitcast(bitcast(magnitude, U32) | (wide & form.sign) << 32 - type.bits, F32)


def encode(x: Expr, type: ElementType) -> Expr:
    """The bits of the nearest number to an `f32`. What overflows becomes infinite, NaN or the largest."""
    if type is ElementType.F16:
        return build.unary(prim.TO_HALF, x)
    bits = bitcast(x, U32)
    if type is ElementType.BF16:
        return cast(_round_to_high_half(x) >> 16, Type.U16)
    if type is ElementType.F8E8M0FNU:
        code = select(bits < 3 << 21, 0, bits + (1 << 22) >> 23)
        return cast(select(build.between(bits, 1, 0x7F7FFFFF), code, 0xFF), Type.U8)
    form = _encoding(type)
    a, dropped = abs(x), 23 - form.mantissa
    normal = (round_off(bitcast(a, U32), dropped) >> dropped) - (127 - form.bias << form.mantissa)
    # The last place of this number is that of the subnormals, so adding it does their rounding.
    rounder = const(2.0 ** (1 - form.bias + dropped), F32)
    code = select(a < 2.0 ** (1 - form.bias), bitcast(a + rounder, U32) - bitcast(rounder, U32), normal)
    sign = bits >> 32 - type.bits & form.sign
    if form.nan == form.sign:
        code = select(code > form.largest, form.nan, select(code.eq(0), 0, code | sign))
    elif form.nan is None:
        code = select(is_nan(x), sign ^ form.sign, build.minimum(code, form.largest) | sign)
    else:
        code = select(is_nan(x), form.nan, build.minimum(code, form.largest + 1)) | sign
    return cast(code, Type.U8)


_SHORT_NAN = Function.of([U32], lambda bits: [cast(build.minimum(cast(bits, Type.I32), 0x7FFF0000), U32)])


def _round_to_high_half(x: Expr) -> Expr:
    """Bits whose high half is the nearest `bf16`. This is most of the work in a chain of `bf16` ops."""
    bits = bitcast(x, U32)
    if _fits_high_half(x):
        return bits
    # Rounding could carry a NaN's low half into its sign. But a CPU's arithmetic only passes on its operands'
    # NaNs, and a GPU's gives the largest signed integer, which a minimum mends.
    if x.op in (prim.ADD, prim.SUB, prim.MUL, prim.DIV, prim.SQRT) and all(map(_fits_high_half, x.args)):
        return round_off(shortcut("short_nan", _SHORT_NAN, bits), 16)
    return select(is_nan(x), bits | 1 << 22, round_off(bits, 16))


def _fits_high_half(x: Expr, depth: int = 3) -> bool:
    if x.op in (prim.ABS, prim.NEG, prim.MIN, prim.MAX, prim.FLOOR, prim.CEIL, prim.TRUNC, prim.ROUNDEVEN):
        return depth > 0 and all(_fits_high_half(arg, depth - 1) for arg in x.args)
    bits = bitcast(x, U32)
    if bits.op is prim.CONST:
        return not bits.number & 0xFFFF
    return bits.op in (prim.SHL, prim.AND) and bits.args[1] is const(
        16 if bits.op is prim.SHL else _HIGH_HALF, U32
    )
