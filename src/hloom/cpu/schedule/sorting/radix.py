"""Sorts long rows by digits of their keys, least significant first.

An item is a word of an element's key above its place. Items move between the two halves of one buffer, once
for each digit in which the keys differ. Keys too long for one word take several rounds, minor word first.
"""

from __future__ import annotations

from functools import partial, reduce
from operator import or_

from hloom.cpu.emit.memory import CACHE_LINE
from hloom.cpu.schedule.sorting.rows import FIRST_CACHE, Part, Phase, Rows, in_phases, place_in
from hloom.loops import prim
from hloom.loops.build import cast, minimum, unary
from hloom.loops.functions import Combiner, Folding, Function, fold
from hloom.loops.keys import Keys
from hloom.loops.nodes import INDEX, Expr, Type, counter, integer
from hloom.loops.statements import Nest, Prefetch

_WIDEST_DIGIT = 11
_CYCLES_PER_MOVE = 7
_CYCLES_PER_BUCKET = 2


class Radix:
    def __init__(self, rows: Rows, keys: Keys) -> None:
        self.rows, self.keys = rows, keys
        self.type = Type.U32 if keys.bits + rows.place_bits <= 32 else Type.U64
        self.spills = 2 * rows.length * self.type.bytes > FIRST_CACHE
        self.digit = min(range(4, _WIDEST_DIGIT + 1), key=self._cycles_with)
        room = self.type.bits - rows.place_bits
        word = max(keys.bits, 1) if keys.bits <= room else room - room % self.digit
        self.rounds = [(low, min(word, keys.bits - low)) for low in range(0, max(keys.bits, 1), word)]
        """The lowest bit and the width of each round's word."""
        tally, count = Type.U32 if rows.length <= 1 << 31 else Type.U64, rows.count
        self.items, self.items_at = rows.scratch("items", self.type, 2 * rows.length, count)
        self.counts, self.counts_at = rows.scratch("counts", tally, rows.parts << self.digit, count)
        self.heads, self.heads_at = rows.scratch("heads", tally, rows.parts << self.digit, count)
        self.varying, self.varying_at = rows.scratch(
            "varying", self.type, rows.parts * len(self.rounds), count
        )

    def _cycles_with(self, digit: int) -> int:
        moves = -(-self.keys.bits // digit)
        return moves * (self.rows.length * _CYCLES_PER_MOVE + (_CYCLES_PER_BUCKET << digit))

    @property
    def cycles(self) -> float:
        rows = self.rows
        return rows.count * (self._cycles_with(self.digit) + rows.length + 3 * rows.kept + 200)

    def nests(self) -> list[Nest]:
        phases = []
        for round in range(len(self.rounds)):
            moves = [partial(self._count, round), partial(self._move, round)]
            phases += [Phase([partial(self._fill, round)]), Phase(moves, self._digits(round))]
        schedule = f"radix sort, {self.digit} bits at a time"
        return in_phases(self.rows, [*phases, Phase([self._deliver])], schedule, self.cycles)

    def _digits(self, round: int) -> int:
        return -(-self.rounds[round][1] // self.digit)

    def _bucket(self, item: Expr, digit: Expr) -> Expr:
        shift = cast(digit * self.digit + self.rows.place_bits, self.type)
        return cast(item >> shift & (1 << self.digit) - 1, INDEX)

    def _progress(self, round: int, part: Part, digit: Expr) -> tuple[Expr, Expr]:
        """Whether the keys differ in this digit, and in which half the items lie when its turn comes."""
        at = self.varying_at(part.row) + round * self.rows.parts
        varying = reduce(or_, [part.code.read(self.varying, at + n) for n in range(self.rows.parts)])
        moving = integer(0, Type.U32)
        for n in range(self._digits(round)):
            moving |= cast(self._bucket(varying, integer(n)).ne(0), Type.U32) << n
        own = integer(1, Type.U32) << cast(digit, Type.U32)
        return (moving & own).ne(0), cast(unary(prim.POPCOUNT, moving & own - 1) & 1, INDEX)

    def _start_of(self, part: Part, half: Expr) -> Expr:
        return self.items_at(part.row) + half * self.rows.length

    def _sorted_by(self, round: int, part: Part) -> Expr:
        """Where the items lie after the round."""
        return self._start_of(part, self._progress(round, part, integer(self._digits(round)))[1])

    def _fill(self, round: int, part: Part, _: Expr) -> None:
        """Makes the round's items in the first half, and notes the bits in which their words differ."""
        rows, code, lanes = self.rows, part.code, self.rows.lanes(self.type)

        def word(place: Expr) -> Expr:
            return self.keys.field(rows.elements(part.row, place), *self.rounds[round], self.type)

        each, zero = counter("each", rows.part_size), integer(0, self.type)
        either = Combiner(Function.of([self.type] * 2, lambda a, b: [a | b]), True, (zero,))
        differences = word(minimum(part.start, rows.length - rows.part_size) + each) ^ word(integer(0))
        (varying,) = fold(Folding((each,), either, lanes), [zero], [differences])
        code.store(
            self.varying,
            self.varying_at(part.row) + round * rows.parts + part.number,
            varying << rows.place_bits,
        )
        earlier = self._sorted_by(round - 1, part) if round else None
        with code.loop("rank", part.start, part.stop, 1 if round else lanes) as rank:
            place = rank if earlier is None else place_in(code.read(self.items, earlier + rank), rows)
            item = rows.item(word(place), place)
            code.store(self.items, self.items_at(part.row) + rank, item)

    def _count(self, round: int, part: Part, digit: Expr) -> None:
        code, counts = part.code, self.counts_at(part.row) + part.number * (1 << self.digit)
        moves, half = self._progress(round, part, digit)
        with code.when(moves):
            with code.loop("bucket", 0, 1 << self.digit, self.rows.lanes(self.counts.type)) as bucket:
                code.store(self.counts, counts + bucket, 0)
            with code.loop("rank", part.start, part.stop) as rank:
                item = code.read(self.items, self._start_of(part, half) + rank)
                at = counts + self._bucket(item, digit)
                code.store(self.counts, at, code.read(self.counts, at) + 1)

    def _move(self, round: int, part: Part, digit: Expr) -> None:
        """Within a bucket, the items of earlier parts come first."""
        rows, code, buckets = self.rows, part.code, 1 << self.digit
        heads = self.heads_at(part.row) + part.number * buckets
        moves, half = self._progress(round, part, digit)
        with code.when(moves):
            total = code.register("total", 0, rows.length + 1)
            with code.loop("bucket", 0, buckets) as bucket, code.loop("other", 0, rows.parts) as other:
                before = total.get()
                with code.when(other.eq(part.number)):
                    code.store(self.heads, heads + bucket, cast(before, self.heads.type))
                count = code.read(self.counts, self.counts_at(part.row) + other * buckets + bucket)
                total.set(before + cast(count, INDEX))
            with code.loop("rank", part.start, part.stop) as rank:
                item = code.read(self.items, self._start_of(part, half) + rank)
                at = heads + self._bucket(item, digit)
                head = code.read(self.heads, at)
                code.store(self.heads, at, head + 1)
                end = self._start_of(part, 1 - half) + cast(head, INDEX)
                code.store(self.items, end, item)
                if self.spills:  # there are too many streams of stores for the processor to foresee
                    code.add(Prefetch(self.items, end + CACHE_LINE // self.type.bytes))

    def _deliver(self, part: Part, _: Expr) -> None:
        rows, start = self.rows, self._sorted_by(len(self.rounds) - 1, part)
        with part.code.loop("rank", part.start, minimum(part.stop, rows.kept)) as rank:
            rows.deliver_item(part.code, part.row, rank, part.code.read(self.items, start + rank))
