"""Sorts short rows with Batcher's merge exchange, one row to a vector lane.

An item is an element's key above its place. No two are equal, so the network is stable. It never branches.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from hloom.cpu.schedule.sorting.rows import FIRST_CACHE, Rows, nest
from hloom.loops.build import cast, maximum, minimum, select
from hloom.loops.keys import Keys
from hloom.loops.nodes import INDEX, Buffer, Expr, Type
from hloom.loops.spaces import power_of_two
from hloom.loops.statements import Nest

_LONGEST = 4096


def _stages(length: int) -> list[tuple[int, int, int, int]]:
    """As (bit, value, distance, count): the first `count` i with i & bit == value each meet i + distance."""
    stages = []
    top = 1 << (length - 1).bit_length() >> 1
    bit = top
    while bit:
        value, distance, reach = 0, bit, top
        while reach >= bit:
            blocks, rest = divmod(length - distance, 2 * bit)
            stages.append((bit, value, distance, blocks * bit + min(max(rest - value, 0), bit)))
            value, distance, reach = bit, reach - bit, reach >> 1
        bit >>= 1
    return stages


def _exchanged(a: Sequence[Expr], b: Sequence[Expr]) -> list[tuple[Expr, Expr]]:
    """For each word, minor first, that of the smaller item and that of the larger."""
    if len(a) == 1:
        return [(minimum(a[0], b[0]), maximum(a[0], b[0]))]
    ordered = a[0] < b[0]
    for x, y in zip(a[1:], b[1:]):
        ordered = (x < y) | (x.eq(y) & ordered)
    return [(select(ordered, x, y), select(ordered, y, x)) for x, y in zip(a, b)]


class Network:
    def __init__(self, rows: Rows, keys: Keys) -> None:
        self.rows, self.keys = rows, keys
        bits = keys.bits + rows.place_bits
        self.type = next((each for each in (Type.U8, Type.U16, Type.U32) if bits <= each.bits), Type.U64)
        self.words = max(1, -(-bits // self.type.bits))
        self.lanes = rows.target.vector_bytes // self.type.bytes if rows.count > 1 else 1
        self.groups = -(-rows.count // self.lanes)

    @property
    def cycles(self) -> float:
        rows = self.rows
        if rows.length > _LONGEST:
            return math.inf
        cached = rows.length * self.lanes * self.words * self.type.bytes <= FIRST_CACHE
        exchanges = sum(stage[3] + 4 for stage in _stages(rows.length))
        moves = rows.count * (2 * rows.length * self.words + 3 * rows.kept)
        # Only AVX-512 has a minimum of 64-bit lanes.
        each = (3 if cached else 7) + 3 * (self.type is Type.U64 and rows.target.vector_bytes < 64)
        return self.groups * exchanges * self.words * each + moves

    def _item(self, row: Expr, place: Expr) -> list[Expr]:
        elements, width, low = self.rows.elements(row, place), self.type.bits, self.rows.place_bits
        first = self.rows.item(self.keys.field(elements, 0, width - low, self.type), place)
        return [
            first,
            *(self.keys.field(elements, n * width - low, width, self.type) for n in range(1, self.words)),
        ]

    def nests(self) -> list[Nest]:
        rows, lanes, nests = self.rows, self.lanes, list[Nest]()
        stages = np.array(_stages(rows.length), np.int32).reshape(-1)
        table = Buffer("stages", Type.I32, stages.size, "constant", contents=stages.view(np.uint8))
        items, share = rows.scratch("items", self.type, rows.length * self.words * lanes, self.groups)
        with nest(nests, f"sorting network, {lanes} rows at a time", self.groups, self.cycles) as (
            code,
            group,
        ):

            def words_at(place: Expr, lane: Expr) -> list[Expr]:
                return [share(group) + (place * self.words + n) * lanes + lane for n in range(self.words)]

            present = minimum(rows.count - group * lanes, lanes)
            along = min(rows.lanes(self.type), power_of_two(rows.length)) if rows.length > 4 else 1
            with code.loop("lane", 0, present) as lane, code.loop("place", 0, rows.length, along) as place:
                row = minimum(group * lanes + lane, rows.count - 1)
                for position, word in zip(words_at(place, lane), self._item(row, place)):
                    code.store(items, position, word)
            with code.loop("stage", 0, stages.size // 4) as stage:
                bit, value, distance, count = (cast(table[stage * 4 + n], INDEX) for n in range(4))
                with code.loop("pair", 0, count) as pair, code.loop("lane", 0, lanes, lanes) as lane:
                    low = pair + (pair & -bit) + value
                    both = words_at(low, lane), words_at(low + distance, lane)
                    a, b = ([code.read(items, position) for position in side] for side in both)
                    for positions, words in zip(zip(*both), _exchanged(a, b)):
                        for position, word in zip(positions, words):
                            code.store(items, position, word)
            with code.loop("lane", 0, present) as lane, code.loop("rank", 0, rows.kept) as rank:
                row = minimum(group * lanes + lane, rows.count - 1)
                rows.deliver_item(code, row, rank, code.read(items, words_at(rank, lane)[0]))
        return nests
