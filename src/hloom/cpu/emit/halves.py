"""Vectors of wide integers that hold two halves, as complex numbers do: packed and unpacked by shuffles."""

from __future__ import annotations

from hloom.backend.code import Code, Value
from hloom.backend.emitter import Emitter
from hloom.backend.instructions import ELEMENTS, SPELLINGS
from hloom.ir import post_order
from hloom.loops import prim
from hloom.loops.build import bitcast, const
from hloom.loops.complexes import Complex, pack
from hloom.loops.nodes import Expr, Type

_HALF_OF = {Type.U64: Type.U32, Type.U128: Type.U64}
_PART_OF = {Type.U32: Type.F32, Type.U64: Type.F64}
_ALIKE = {(op, op) for op in (prim.ADD, prim.SUB, prim.MUL, prim.NEG)} | {(prim.SUB, prim.ADD)}
_Pair = tuple[Expr, Expr]


def shuffled(emitter: Emitter, node: Expr, code: Code) -> Value | None:
    """The node's vector, if it joins, parts or chooses halves. Its arguments have been emitted."""
    if node.op is prim.SELECT:
        return _selected(emitter, node, code) if node.type is Type.U128 else None
    if node.op is prim.CAST and _HALF_OF.get(node.args[0].type) is node.type is Type.U64:
        is_high = _is_shift(node.args[0], prim.SHR)
        whole = emitter(node.args[0].args[0] if is_high else node.args[0])
        if whole.lanes == 1:
            return None
        both = code.convert("bitcast", whole, ELEMENTS[node.type], 2 * whole.lanes)
        return code.shuffle(both, None, range(is_high, both.lanes, 2))
    if not (halves := _halves(node)):
        return None
    lanes = max(emitter(each).lanes for each in halves)
    if parts := _side_by_side(emitter, halves, lanes, code):
        return code.convert("bitcast", parts, ELEMENTS[node.type], lanes)
    if lanes == 1:
        return None
    low, high = (emitter.widened(each, lanes) for each in halves)
    both = code.shuffle(low, high, [n // 2 + n % 2 * lanes for n in range(2 * lanes)])
    return code.convert("bitcast", both, ELEMENTS[node.type], lanes)


def _side_by_side(emitter: Emitter, halves: tuple[Expr, Expr], lanes: int, code: Code) -> Value | None:
    """Sums and products of complex numbers treat both parts nearly alike, so those stay interleaved (SLP)."""
    part = _PART_OF[halves[0].type]
    root = bitcast(halves[0], part), bitcast(halves[1], part)
    pairs = post_order([root], _operands)
    sources = {pair: _source(*pair) for pair in pairs if not _operands(pair)}
    if root in sources or None in sources.values():
        return None
    values: dict[_Pair, Value] = {}
    for pair in pairs:
        if source := sources.get(pair):
            whole, picks = source
            both = code.convert("bitcast", emitter.widened(whole, lanes), ELEMENTS[part], 2 * lanes)
            order = [2 * lane + pick for lane in range(lanes) for pick in picks]
            values[pair] = both if picks == (0, 1) else code.shuffle(both, None, order)
            continue
        operands = [values[each] for each in _operands(pair)]
        values[pair] = SPELLINGS[pair[0].op](code, pair[0], operands)
        if pair[0].op is not pair[1].op:
            imag = SPELLINGS[pair[1].op](code, pair[1], operands)
            values[pair] = code.shuffle(values[pair], imag, [n + n % 2 * 2 * lanes for n in range(2 * lanes)])
    return values[root]


def _operands(pair: _Pair) -> list[_Pair]:
    real, imag = pair
    return list(zip(real.args, imag.args)) if (real.op, imag.op) in _ALIKE else []


def _source(first: Expr, second: Expr) -> tuple[Expr, tuple[int, int]] | None:
    """The complex number of which these are parts, if it is at hand, and which of its parts they are."""
    if first.op is second.op is prim.CONST:
        return pack(Complex(first, second)), (0, 1)
    a, b = _part(first), _part(second)
    return (a[0], (a[1], b[1])) if a and b and a[0] is b[0] else None


def _part(value: Expr) -> tuple[Expr, int] | None:
    if value.op is not prim.BITCAST or (half := value.args[0]).op is not prim.CAST:
        return None
    (whole,) = half.args
    if _HALF_OF.get(whole.type) is not half.type:
        return None
    return (whole.args[0], 1) if _is_shift(whole, prim.SHR) else (whole, 0)


def _selected(emitter: Emitter, node: Expr, code: Code) -> Value | None:
    """Half by half, since LLVM would choose each whole with a branch."""
    condition, *sides = emitter.alike(node.args)
    if (lanes := condition.lanes) == 1:
        return None
    doubled = code.shuffle(condition, None, [n // 2 for n in range(2 * lanes)])
    chosen = code.select(doubled, *(code.convert("bitcast", each, "i64", 2 * lanes) for each in sides))
    return code.convert("bitcast", chosen, ELEMENTS[node.type], lanes)


def _is_shift(node: Expr, op: prim.Prim) -> bool:
    return node.op is op and node.args[1] is const(node.type.bits // 2, node.type)


def _halves(node: Expr) -> tuple[Expr, Expr] | None:
    """The low and the high one. A half that is zero has left no trace."""
    half = _HALF_OF.get(node.type)
    if half is None or (node.op is not prim.OR and node.type is Type.U64):
        return None
    found: dict[bool, Expr] = {}
    for piece in node.args if node.op is prim.OR else (node,):
        is_high = _is_shift(piece, prim.SHL)
        part = piece.args[0] if is_high else piece
        if part.op is not prim.CAST or part.args[0].type is not half or is_high in found:
            return None
        found[is_high] = part.args[0]
    return found.get(False, const(0, half)), found.get(True, const(0, half))
