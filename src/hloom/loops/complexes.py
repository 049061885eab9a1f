"""A complex number as two expressions, and as the one integer that holds both in memory."""

from __future__ import annotations

import math

from hloom.loops import prim
from hloom.loops.build import bitcast, cast, const
from hloom.loops.nodes import Expr, Operand, Type
from hloom.records import record

_PART_OF = {Type.U64: Type.F32, Type.U128: Type.F64}
_BITS_OF = {Type.F32: Type.U32, Type.F64: Type.U64}
_WHOLE_OF = {part: whole for whole, part in _PART_OF.items()}


@record(eq=False)
class Complex:
    real: Expr
    imag: Expr

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Complex) -> Complex:
        a, b, c, d = self.real, self.imag, other.real, other.imag
        return Complex(a * c - b * d, a * d + b * c)

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def plus(self, real: Operand) -> Complex:
        return Complex(self.real + real, self.imag)

    def times(self, real: Operand) -> Complex:
        return Complex(self.real * real, self.imag * real)

    def times_i(self) -> Complex:
        return Complex(-self.imag, self.real)

    def over_i(self) -> Complex:
        return Complex(self.imag, -self.real)

    def cast(self, type: Type) -> Complex:
        return Complex(cast(self.real, type), cast(self.imag, type))

    def is_infinite(self) -> Expr:
        return abs(self.real).eq(math.inf) | abs(self.imag).eq(math.inf)

    def is_zero(self) -> Expr:
        return self.real.eq(0) & self.imag.eq(0)


def pack(z: Complex) -> Expr:
    whole, half = _WHOLE_OF[z.real.type], _BITS_OF[z.real.type]
    low, high = (cast(bitcast(part, half), whole) for part in (z.real, z.imag))
    return low | high << half.bits


def unpack(bits: Expr) -> Complex:
    """Gives back the very parts that `pack` was given."""
    part = _PART_OF[bits.type]
    half = _BITS_OF[part]
    low = high = const(0, half)
    for piece in bits.args if bits.op is prim.OR else (bits,):
        if piece.op is prim.SHL and piece.args[1] is const(half.bits, bits.type):
            high |= cast(piece.args[0], half)
        else:
            low, high = low | cast(piece, half), high | cast(piece >> half.bits, half)
    return Complex(bitcast(low, part), bitcast(high, part))


def is_packed(value: Expr) -> bool:
    """Whether it is as wide as a complex number."""
    return value.type in _PART_OF
