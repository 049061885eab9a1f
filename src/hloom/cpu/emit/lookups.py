"""Gathers from small tables. One that fits a few registers is permuted by the indices."""

from __future__ import annotations

from collections.abc import Sequence

from hloom.backend.code import Code, Value, listed
from hloom.cpu.emit import arm, memory, x86
from hloom.cpu.target import Target
from hloom.loops.nodes import Type

NEAR_BYTES = 1 << 20
BYTE_ROW = 16
"""AVX2 shuffles bytes only within so many, and a NEON register has so many."""


def _permutes(target: Target) -> bool:
    return "avx2" in target.features or not target.is_x86


def most_entries(type: Type, target: Target) -> int:
    """Beyond so many, loading each lane costs less."""
    if "avx512f" in target.features and target.vector_bytes == 64:
        return {4: 256, 8: 64}.get(type.bytes, 0)
    return 32 if _permutes(target) and type.bytes == 4 else 0


def shuffles_bytes(type: Type, entries: int, lanes: int, target: Target) -> bool:
    """A shuffle for each row of the table pays if it fills a register, or is the only one."""
    register = _shuffled_bytes(target.is_x86)
    most = 256 if lanes == target.vector_bytes == register else BYTE_ROW
    return type.bytes == 1 and entries <= most and lanes <= register and _permutes(target)


def _shuffled_bytes(is_x86: bool) -> int:
    return 32 if is_x86 else arm.REGISTER_BYTES


def loads_singly(table_bytes: int, target: Target) -> bool:
    """A slow gather instruction still does better where loads wait for memory, by having more under way."""
    return target.has_slow_gathers and table_bytes <= NEAR_BYTES


def load_table(code: Code, first: memory.Place, entries: int, lanes: int) -> list[Value]:
    registers = []
    for at in range(0, entries, lanes):
        mask = listed((int(at + n < entries) for n in range(lanes)), "i1") if at + lanes > entries else None
        place = first._replace(start=code.binary("add", first.start, at), lanes=lanes, stride=1)
        in_pieces = mask and first.buffer.type.bytes == 1  # bytes may have no masked loads
        row = memory.load_first(code, place, entries - at) if in_pieces else memory.load(code, place, mask)
        registers.append(row)
    return registers


def look_up(code: Code, table: Sequence[Value], indices: Value) -> Value:
    lanes, wanted = table[0].lanes, indices.lanes
    indices = code.resize(indices, f"i{table[0].bits}")
    parts = [
        _permuted(code, table, code.shuffle(indices, None, [at + n % wanted for n in range(lanes)]))
        for at in range(0, wanted, lanes)
    ]
    return code.shuffle(code.concatenate(parts), None, range(wanted))


def _is_x86(code: Code) -> bool:
    assert isinstance(code.frame, x86.TargetFrame)
    return code.frame.target.is_x86


def _permuted(code: Code, table: Sequence[Value], indices: Value) -> Value:
    if not _is_x86(code):
        return arm.picked_words(code, table, indices)
    words = [code.convert("bitcast", register, indices.element) for register in table]
    candidates, covered = x86.permuted(code, words, indices)
    return code.convert("bitcast", _chosen(code, candidates, indices, covered), table[0].element)


def look_up_bytes(code: Code, rows: Sequence[Value], indices: Value) -> Value:
    wanted, register = range(indices.lanes), range(_shuffled_bytes(_is_x86(code)))
    indices = code.shuffle(code.resize(indices, "i8"), None, [n % len(wanted) for n in register])
    if not _is_x86(code):
        return code.shuffle(arm.picked_bytes(code, rows, indices), None, wanted)
    within = code.binary("and", indices, BYTE_ROW - 1)
    twice = (code.shuffle(row, None, [*range(BYTE_ROW)] * 2) for row in rows)
    candidates = [x86.shuffled_bytes(code, row, within) for row in twice]
    return code.shuffle(_chosen(code, candidates, indices, BYTE_ROW), None, wanted)


def _chosen(code: Code, candidates: list[Value], indices: Value, covered: int) -> Value:
    """Each candidate is right for so many indices. Each further bit of an index picks between two."""
    while len(candidates) > 1:
        upper = code.binary("icmp ne", code.binary("and", indices, covered), 0)
        chosen = [code.select(upper, high, low) for low, high in zip(candidates[::2], candidates[1::2])]
        candidates, covered = chosen + candidates[2 * len(chosen) :], 2 * covered
    return candidates[0]
