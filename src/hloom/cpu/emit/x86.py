"""All that emission knows of x86: its own instructions, and the ways round LLVM's faults on it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from hloom.backend.code import Code, Frame, Value, filled
from hloom.backend.instructions import ELEMENTS, SPELLINGS, Spelling, literal
from hloom.cpu.target import Target
from hloom.loops import prim
from hloom.loops.build import const, number_of
from hloom.loops.nodes import Expr, Type
from hloom.loops.prim import Prim

_NAN = "0x7FF8000000000000"
_STEPS_BEFORE_LABEL = 3
_CURRENT_ROUNDING = "i32 4"
_ONE_TO_TWO_OR_NAN = "i32 12"
"""Asks `getmant` for a mantissa from 1 to 2, and NaN of a negative number."""


def _instruction(code: Code, name: str, type: Type, args: Sequence[Value], *settings: str) -> Value:
    """Each of these comes in three widths only, so other vectors are halved or repeated."""
    lanes = args[0].lanes
    bits = lanes * type.bits
    if bits > 512:
        halves = (range(at, at + lanes // 2) for at in (0, lanes // 2))
        low, high = (
            _instruction(code, name, type, [code.shuffle(a, None, h) for a in args], *settings)
            for h in halves
        )
        return code.shuffle(low, high, range(lanes))
    if bits < 128:
        count = 128 // type.bits
        wide = [code.splat(a, count) if lanes == 1 else code.shuffle(a, a, range(count)) for a in args]
        return code.shuffle(_instruction(code, name, type, wide, *settings), None, range(lanes))
    rest = [args[0], f"i{max(lanes, 8)} -1", *[_CURRENT_ROUNDING] * (bits == 512)]
    suffix = "ps" if type is Type.F32 else "pd"
    return code.intrinsic(f"x86.avx512.mask.{name}.{suffix}.{bits}", args[0], *args, *settings, *rest)


def _constant(number: float, type: Type, lanes: int) -> Value:
    return filled(literal(const(number, type)).ref, ELEMENTS[type], lanes)


def _fields(code: Code, type: Type, x: Value) -> tuple[Value, Value]:
    """The mantissa from 1 to 2, and whether it is in the upper part, which counts as the next binade."""
    mantissa = _instruction(code, "getmant", type, [x], _ONE_TO_TWO_OR_NAN)
    return mantissa, code.binary("fcmp oge", mantissa, _constant(math.sqrt(2), type, x.lanes))


def _mantissa(code: Code, type: Type, args: Sequence[Value]) -> Value:
    mantissa, upper = _fields(code, type, *args)
    return code.select(upper, code.binary("fmul", mantissa, _constant(0.5, type, upper.lanes)), mantissa)


def _exponent(code: Code, type: Type, args: Sequence[Value]) -> Value:
    exponent, upper = _instruction(code, "getexp", type, args), _fields(code, type, *args)[1]
    return code.select(upper, code.binary("fadd", exponent, _constant(1, type, upper.lanes)), exponent)


Shortcut = Callable[[Code, Type, Sequence[Value]], Value]
_AVX512: dict[str, Shortcut] = {
    "exponent": _exponent,
    "mantissa": _mantissa,
    "scale": lambda code, type, args: _instruction(code, "scalef", type, args),
}


def _pair_sum(code: Code, type: Type, args: Sequence[Value]) -> Value:
    """For one whole register."""
    lanes = args[0].lanes
    name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[lanes]
    return code.intrinsic(
        f"x86.{name}", args[0], *(code.convert("bitcast", a, "i16", 2 * lanes) for a in args)
    )


def _add_halves(code: Code, type: Type, args: Sequence[Value]) -> Value:
    """For one whole register."""
    total, *pairs = args
    halves = (code.convert("bitcast", each, "bfloat", 2 * each.lanes) for each in pairs)
    return code.intrinsic("x86.avx512bf16.dpbf16ps.512", total, total, *halves)


def _add_bytes(code: Code, type: Type, args: Sequence[Value]) -> Value:
    """For one whole register."""
    total, *words = args
    parts = (code.convert("bitcast", each, "i8", 4 * each.lanes) for each in words)
    return code.intrinsic(f"x86.avx512.vpdpbusd.{32 * total.lanes}", total, total, *parts)


def shortcut_for(name: str, target: Target) -> Shortcut | None:
    if name == "add_bytes":
        return _add_bytes if {"avx512vnni", "avxvnni"}.intersection(target.features) else None
    if name == "add_halves":  # Intel's is no faster than two multiply-adds
        return _add_halves if "avx512bf16" in target.features and target.cpu.startswith("znver") else None
    if name == "pair_sum":
        return _pair_sum
    return _AVX512.get(name) if "avx512vl" in target.features else None


def _extreme(target: Target, code: Code, node: Expr, args: Sequence[Value]) -> Value:
    """x86's own min and max mind neither NaN nor the sign of zero, and LLVM's repair of that is long."""
    if not node.type.is_float:
        return SPELLINGS[node.op](code, node, args)
    is_max = node.op is prim.MAX
    for bound, value, limit in zip(node.args[::-1], args, args[::-1]):
        if bound.op is prim.CONST and not math.isnan(number := number_of(bound)):
            wins_ties = number == 0 and (math.copysign(1, number) > 0) == is_max
            test = f"fcmp o{'l' if is_max else 'g'}{'e' if wins_ties else 't'}"
            return code.select(code.binary(test, value, limit), limit, value)
    extreme = _extreme_of_numbers(code, node.type, is_max, args, target)
    return code.select(code.binary("fcmp ord", *args), extreme, filled(_NAN, extreme.element, extreme.lanes))


def _extreme_of_numbers(code: Code, type: Type, is_max: bool, args: Sequence[Value], target: Target) -> Value:
    """Minds the sign of zero, but not NaN. Taken in both orders, a plain choice differs only in that sign."""
    if "avx512dq" in target.features and target.vector_bytes == 64:
        return _range(code, type, args, 4 + is_max)
    test, merge = ("fcmp ogt", "and") if is_max else ("fcmp olt", "or")
    choices = (code.select(code.binary(test, a, b), a, b) for a, b in (args, args[::-1]))
    bits = (code.convert("bitcast", each, f"i{type.bits}") for each in choices)
    return code.convert("bitcast", code.binary(merge, *bits), args[0].element)


def extreme_of_lanes(code: Code, type: Type, is_max: bool, vector: Value, target: Target) -> Value | None:
    """On x86, one test for NaN does for all of the halvings."""
    if not type.is_float or not target.is_x86:
        return None
    strays = code.convert("bitcast", code.binary("fcmp uno", vector, vector), f"i{vector.lanes}", 1)
    while (half := vector.lanes // 2) > 0:
        halves = [code.shuffle(vector, None, range(at, at + half)) for at in (0, half)]
        vector = _extreme_of_numbers(code, type, is_max, halves, target)
    return code.select(code.binary("icmp eq", strays, 0), vector, Value(_NAN, vector.element))


def _range(code: Code, type: Type, args: Sequence[Value], mode: int) -> Value:
    """AVX-512's `vrange`, on vectors of any length."""
    lanes, least = args[0].lanes, 128 // type.bits
    if lanes * type.bits > 512:
        halves = [
            [code.shuffle(arg, None, range(at, at + lanes // 2)) for arg in args] for at in (0, lanes // 2)
        ]
        return code.shuffle(
            _range(code, type, halves[0], mode), _range(code, type, halves[1], mode), range(lanes)
        )
    if lanes == 1:
        wide = [
            code.op(f"insertelement <{least} x {arg.element}> poison, {arg}, i32 0", arg.element, least)
            for arg in args
        ]
        name = f"x86.avx512.mask.range.s{'s' if type is Type.F32 else 'd'}"
        return code.shuffle(
            code.intrinsic(name, wide[0], *wide, wide[0], "i8 -1", f"i32 {mode}", "i32 4"), None, [0]
        )
    if lanes < least:
        wide = [code.shuffle(arg, None, [n % lanes for n in range(least)]) for arg in args]
        return code.shuffle(_range(code, type, wide, mode), None, range(lanes))
    name, rounding = (
        f"x86.avx512.mask.range.p{'s' if type is Type.F32 else 'd'}.{lanes * type.bits}",
        ["i32 4"],
    )
    mask = f"i{max(lanes, 8)} -1"
    return code.intrinsic(
        name, args[0], *args, f"i32 {mode}", args[0], mask, *rounding * (lanes * type.bits == 512)
    )


def _halves_as_doubles(code: Code, value: Value, less: tuple[float, float]) -> list[Value]:
    """Of unsigned 64-bit lanes: 2**84 plus the high half, and 2**52 plus the low one, each less a number."""
    high = code.binary("or", code.binary("lshr", value, 32), 0x4530000000000000)
    low = code.binary("or", code.binary("and", value, 0xFFFFFFFF), 0x4330000000000000)
    halves = (code.convert("bitcast", each, "double") for each in (high, low))
    return [code.binary("fsub", x, _constant(n, Type.F64, x.lanes)) for x, n in zip(halves, less)]


def _cast(code: Code, node: Expr, args: Sequence[Value]) -> Value:
    """Only AVX-512 converts 64-bit lanes. Each half is exact in a double, and their sum rounds once."""
    (value,) = args
    if node.type is not Type.F64 or value.element != "i64" or value.lanes == 1 or node.args[0].lo >= 0:
        return SPELLINGS[node.op](code, node, args)
    lifted = code.binary("xor", value, -(1 << 63))
    return code.binary("fadd", *_halves_as_doubles(code, lifted, (2.0**84 + 2.0**63 + 2.0**52, 0)))


def _leading_zeros(code: Code, node: Expr, args: Sequence[Value]) -> Value:
    """Of 64-bit lanes, from the exponent of the larger half. Half of one is added, for zero to have one."""
    (value,) = args
    if value.element != "i64" or value.lanes == 1:
        return SPELLINGS[node.op](code, node, args)
    high, low = _halves_as_doubles(code, value, (2.0**84, 2.0**52 - 0.5))
    larger = code.convert("bitcast", code.select(code.binary("fcmp ogt", high, low), high, low), "i64")
    return code.binary("sub", filled(1023 + 63, "i64", value.lanes), code.binary("lshr", larger, 52))


def _fma_in_step(code: Code, node: Expr, args: Sequence[Value]) -> Value:
    """Keeps the registers of a wide polynomial side by side, with a label that no instruction may cross.

    Its constants outnumber sixteen registers, so LLVM would finish one chain before it began the next.
    """
    value, steps = SPELLINGS[node.op](code, node, args), 0
    while node.op is prim.FMA and node.args[2].op is prim.CONST:
        node, steps = node.args[0], steps + 1
    if steps == _STEPS_BEFORE_LABEL and value.lanes * value.bits > 256:
        code.do("call void @llvm.codeview.annotation(metadata !{})")
    return value


def spellings_for(target: Target) -> dict[Prim, Spelling]:
    if not target.is_x86:
        return {}
    spellings: dict[Prim, Spelling] = dict.fromkeys((prim.MIN, prim.MAX), partial(_extreme, target))
    return (
        spellings
        if "avx512dq" in target.features
        else spellings | {prim.CAST: _cast, prim.CLZ: _leading_zeros, prim.FMA: _fma_in_step}
    )


def permuted(code: Code, words: Sequence[Value], indices: Value) -> tuple[list[Value], int]:
    """What the indices pick from each part of a table in registers, and how many entries a part has."""
    if indices.bits * indices.lanes < 512:
        return [code.intrinsic("x86.avx2.permd", indices, each, indices) for each in words], 8
    if len(words) == 1:
        name = f"x86.avx512.permvar.{'si' if indices.bits == 32 else 'di'}.512"
        return [code.intrinsic(name, indices, *words, indices)], indices.lanes
    name = f"x86.avx512.vpermi2var.{'d' if indices.bits == 32 else 'q'}.512"
    pairs = zip(words[::2], [*words[1::2], words[-1]])
    return [code.intrinsic(name, indices, low, indices, high) for low, high in pairs], 2 * indices.lanes


_SET_BITS = "".join(
    f"\\{lane:02X}" for bits in range(256) for lane in sorted(range(8), key=lambda n: ~bits >> n & 1)
)
"""For each mask of eight lanes: their numbers, with those of the chosen ones first."""


def compressed(code: Code, words: Value, bits: Value) -> Value:
    """The chosen of eight words first. AVX2 has no instruction for it, and LLVM moves them one by one."""
    code.frame.declarations.add(f'@set_bits = internal constant [2048 x i8] c"{_SET_BITS}", align 64')
    row = code.offset(Value("@set_bits", "ptr"), "i64", bits)
    lanes = code.resize(code.op(f"load <8 x i8>, {row}", "i8", 8), "i32", signed=False)
    return code.intrinsic("x86.avx2.permd", words, words, lanes)


def shuffled_bytes(code: Code, row: Value, indices: Value) -> Value:
    return code.intrinsic("x86.avx2.pshuf.b", indices, row, indices)


class TargetFrame(Frame):
    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target


def hidden(frame: Frame, truth: bool) -> Value:
    """A constant that LLVM cannot see through."""
    name = f"%h{next(frame.numbers)}"
    frame.prologue += [
        f'{name}.word = call i32 asm "", "=r,0"(i32 {int(truth)})',
        f"{name} = icmp ne i32 {name}.word, 0",
    ]
    return Value(name, "i1")


def store_past_caches(code: Code, address: Value, value: Value, align: int, target: Target) -> None:
    """The instruction needs an aligned address. Any other, known only to have `align`, is stored as usual."""
    needed = min(value.bits * value.lanes // 8, target.vector_bytes)
    past, usual = code.nested(), code.nested()
    past.do(f"store {value}, {address}, align {needed}, !nontemporal !{{i32 1}}")
    usual.do(f"store volatile {value}, {address}, align {align}")  # or LLVM would merge the two
    spare = code.binary("and", code.convert("ptrtoint", address, "i64"), needed - 1)
    code.branch(code.binary("icmp eq", spare, 0), past, usual, likely=True)


def order_stores(code: Code) -> None:
    """Stores past the caches could otherwise be overtaken by the one that tells other threads of them."""
    code.do("call void @llvm.x86.sse.sfence()")


def safe_to_split(code: Code, mask: Value, bits: int) -> Value:
    """With AVX2, LLVM 22 loads a whole register if it finds that register's part of a computed mask empty."""
    assert isinstance(code.frame, TargetFrame)
    target = code.frame.target
    if not target.is_x86 or target.vector_bytes == 64 or bits <= 256 or not mask.ref.startswith("%"):
        return mask
    return code.binary("xor", mask, code.splat(hidden(code.frame, False), mask.lanes))
