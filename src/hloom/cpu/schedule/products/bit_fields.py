"""Bit fields become floats with no conversion.

Where one register holds sixteen floats, half of a byte picks its value from it. Elsewhere a field stays where
it lies, as the low digits of a magic number.
"""

from __future__ import annotations

from functools import cache

import numpy as np

from hloom.cpu.target import Target
from hloom.ir import post_order
from hloom.loops import prim
from hloom.loops.build import bitcast, cast, number_of
from hloom.loops.functions import rewrite, substitute, walk
from hloom.loops.nodes import INDEX, Buffer, Expr, Type, integer, variable

_DIGITS = 23
_BIAS = 127
_ENTRIES = 16
_BYTES = {type: variable("byte", type) for type in (Type.U8, Type.I8)}


def is_codebook(load: Expr) -> bool:
    """Whether it looks up the meaning of another load's byte, or of a part of that."""
    return load.buffer.size <= _ENTRIES**2 and any(each.op is prim.LOAD for each in walk(load.args))


def _magic(place: int) -> int:
    """The bits of the power of two in which this bit counts one."""
    return _BIAS + _DIGITS - place << _DIGITS


def _field(value: Expr) -> tuple[Expr, int, int] | None:
    """(byte, place, mask) if the value is the float of `byte >> place & mask`."""
    if value.op is not prim.CAST or value.type is not Type.F32:
        return None
    while value.op is prim.CAST and (value := value.args[0]).op is prim.CAST:
        if value.type.is_float or value.args[0].hi > value.type.hi:
            return None
    whole, place, mask = value, 0, 0xFF
    if value.op is prim.AND and value.args[1].op is prim.CONST:
        value, mask = value.args[0], value.args[1].number
    if value.op is prim.SHR and value.args[1].op is prim.CONST:
        value, place = value.args[0], value.args[1].number
    is_field = value is not whole and value.type is Type.U8 and place < 8
    return (value, place, mask & 0xFF >> place) if is_field else None


@cache
def _table(field: Expr, offset: float) -> tuple[Buffer, int] | None:
    """If it depends on only one half of its byte: its floats less the offset, and that half's place."""
    (byte,) = field.free
    cases = [substitute([field], {byte: integer(n, byte.type)})[0] for n in range(_ENTRIES**2)]
    if any(each.op is not prim.CONST or abs(each.number) >> _DIGITS for each in cases):
        return None
    floats = np.array([each.number for each in cases], np.float32) - np.float32(offset)
    by_halves = floats.reshape(_ENTRIES, _ENTRIES)
    for place, rows in (0, by_halves), (4, by_halves.T):
        if (rows == rows[0]).all():
            contents = rows[0].copy().view(np.uint8)
            return Buffer("field", Type.F32, _ENTRIES, "constant", contents=contents), place
    return None


def _looked_up(value: Expr) -> Expr | None:
    """For the float of a field, or that less a constant."""
    offset = 0.0
    if value.op is prim.SUB and value.args[1].op is prim.CONST:
        value, offset = value.args[0], number_of(value.args[1])
    if value.op is not prim.CAST or value.type is not Type.F32 or value.args[0].type.is_float:
        return None
    nodes = post_order(value.args, lambda each: () if each.op is prim.LOAD else each.args)
    byte, *others = [each for each in nodes if each.op in (prim.LOAD, prim.VAR)] or [value]
    if others or byte.type not in _BYTES or value.args[0].hi - value.args[0].lo > 0xFF:
        return None
    (field,) = rewrite(value.args, lambda old, new: _BYTES[byte.type] if old is byte else new)
    if not (found := _table(field, offset)):
        return None
    return found[0][cast(cast(bitcast(byte, Type.U8), Type.U32) >> found[1] & _ENTRIES - 1, INDEX)]


def with_fields_as_floats(whole: Expr, target: Target) -> Expr:
    if target.vector_bytes == _ENTRIES * Type.F32.bytes:
        return rewrite([whole], lambda old, new: new if (found := _looked_up(old)) is None else found)[0]
    return _with_magic_numbers(whole)


def _with_magic_numbers(whole: Expr) -> Expr:
    """For a field less a small whole number, where both subtractions are exact and so become one."""

    def change(old: Expr, new: Expr) -> Expr:
        if new.op is not prim.SUB or new.args[1].op is not prim.CONST or not (field := _field(new.args[0])):
            return new
        (byte, place, mask), offset = field, float(number_of(new.args[1]))
        if not offset.is_integer() or abs(offset) > 0xFF:
            return new
        # The fields of one byte share the first step. The mask then picks the exponent with the digits.
        exponents = _magic(0) | _magic(place)
        bits = (cast(byte, Type.U32) | exponents) & (_magic(place) | mask << place)
        return bitcast(bits, Type.F32) - (2.0 ** (_DIGITS - place) + offset)

    return rewrite([whole], change)[0]
