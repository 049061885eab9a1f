"""The nodes that a processor spells in its own way."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from hloom.backend.code import Code, Value, filled
from hloom.backend.instructions import SPELLINGS, Spelling
from hloom.cpu.emit import arm, x86
from hloom.cpu.target import Target
from hloom.loops import prim
from hloom.loops.nodes import Expr
from hloom.loops.prim import Prim

_SMALL = 1 << 50
_ROUNDER = 0x4338000000000000
"""The bits of 1.5 * 2**52. Near it, a double's last place counts in ones."""


def _divide(code: Code, node: Expr, args: Sequence[Value]) -> Value:
    """No machine divides integer lanes. Floats with digits to spare give the same quotient, and do."""
    a, b = args
    divisor = abs(node.args[1].number) if node.args[1].op is prim.CONST else None
    if a.element == "i64" and a.lanes > 1 and (divisor is None or divisor.bit_count() > 1):
        return _divide_wide(code, node, args)
    if node.type.is_float or node.type.bits > 32 or a.lanes == 1 or divisor is not None:
        return SPELLINGS[node.op](code, node, args)
    sign, element = "s" if node.type.is_signed else "u", "double" if node.type.bits == 32 else "float"
    quotient = code.binary("fdiv", *(code.convert(f"{sign}itofp", each, element) for each in args))
    quotient = code.convert(f"fpto{sign}i", quotient, a.element)
    return quotient if node.op is prim.DIV else code.binary("sub", a, code.binary("mul", quotient, b))


def _divide_wide(code: Code, node: Expr, args: Sequence[Value]) -> Value:
    """Most 64-bit integers are small enough for that, and to be converted by adding `_ROUNDER`."""
    lanes, reach = args[0].lanes, _SMALL * node.type.is_signed
    spread = code.binary("or", *(code.binary("add", each, reach) for each in args))
    large = code.convert("bitcast", code.binary("icmp uge", spread, _SMALL + reach), f"i{lanes}", 1)
    fast, slow, rounder = code.nested(), code.nested(), filled(f"0x{_ROUNDER:X}", "double", lanes)
    sums = (fast.convert("bitcast", fast.binary("add", each, _ROUNDER), "double") for each in args)
    a, b = (fast.binary("fsub", each, rounder) for each in sums)
    result = fast.intrinsic("trunc", a, fast.binary("fdiv", a, b))
    if node.op is prim.REM:
        result = fast.binary("fsub", a, fast.binary("fmul", result, b))
    bits = fast.convert("bitcast", fast.binary("fadd", result, rounder), "i64")
    values = fast.binary("sub", bits, _ROUNDER), SPELLINGS[node.op](slow, node, args)
    return code.either(code.binary("icmp eq", large, 0), (fast, slow), values)


def _from_half(code: Code, node: Expr, args: Sequence[Value]) -> Value:
    """A scalar is hidden on both sides. LLVM would load it into a register that waits for its last value,
    and compare it as a half, after which it chooses with branches."""
    if args[0].lanes > 1:
        return SPELLINGS[node.op](code, node, args)
    word = code.op(f'call i32 asm "", "=r,0"({code.resize(args[0], "i32", signed=False)})', "i32")
    value = SPELLINGS[node.op](code, node, [code.resize(word, "i16")])
    return code.intrinsic("arithmetic.fence", value, value)


def shortcut_for(name: str, target: Target) -> x86.Shortcut | None:
    if name == "short_nan":  # a processor's arithmetic makes no NaN with a low half
        return lambda code, type, args: args[0]
    if name == "unless_flushed" and target.flushes_subnormals:
        return lambda code, type, args: filled(0, "i1", args[0].lanes)
    return x86.shortcut_for(name, target) if target.is_x86 else arm.shortcut_for(name, target)


@cache
def spellings_for(target: Target) -> dict[Prim, Spelling]:
    return (
        SPELLINGS
        | {prim.DIV: _divide, prim.REM: _divide, prim.FROM_HALF: _from_half}
        | x86.spellings_for(target)
    )
