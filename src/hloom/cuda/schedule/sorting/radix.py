"""Sorts long rows by their keys, a digit at a time from the lowest (LSD radix sort).

In each pass blocks count the digits of their tiles, and the counts are scanned. Each block then ranks its
tile by ballots, puts it in order in shared memory, and stores each digit's elements side by side.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from hloom.cuda.device import WARP
from hloom.cuda.kernel import Kernel
from hloom.cuda.schedule.scans import before_in_block
from hloom.cuda.schedule.sorting.rows import Rows
from hloom.loops import prim
from hloom.loops.build import binary, cast, minimum, select, unary
from hloom.loops.functions import Combiner, Function
from hloom.loops.index import flatten
from hloom.loops.keys import Keys
from hloom.loops.nodes import INDEX, Buffer, Expr, Type, counter, integer
from hloom.loops.program import Scan
from hloom.loops.statements import Store
from hloom.records import record

BITS = 8
DIGITS = 1 << BITS
"""A block has a thread for each."""
WARPS = DIGITS // WARP
MOST_ITEMS = 8
TILE_BYTES = 24 << 10

Columns = Mapping[int | None, Expr]
"""What moves with an element: some of the inputs, and under None its place."""


def schedule(rows: Rows, keys: Keys) -> list[Kernel | Scan] | None:
    used = frozenset[Expr]().union(*(each.free for each in keys.function.results))
    keyed: list[int | None] = [n for n, each in enumerate(keys.function.parameters) if each in used]
    rest = set(rows.sources).difference(keyed)
    moved = keyed + (list(rest) if len(rest) < 2 else [None])
    scratch = [{source: rows.scratch(source) for source in moved} for _ in range(2)]
    items = min(MOST_ITEMS, TILE_BYTES // (DIGITS * sum(each.type.bytes for each in scratch[0].values())))
    if not items:
        return None
    passes = max(-(-keys.bits // BITS), 1)
    bits, steps = -(-keys.bits // passes), list[Kernel | Scan]()
    for n in range(passes):
        source, target = scratch[n % 2] if n else None, scratch[1 - n % 2] if n < passes - 1 else None
        steps += _Pass(rows, keys, n * bits, bits, items, moved, source, target).steps()
    return steps


def _adding(type: Type, count: int) -> Combiner:
    function = Function.of([type] * 2 * count, lambda *x: [a + b for a, b in zip(x, x[count:])])
    return Combiner(function, True, (integer(0, type),) * count)


@record
class _Pass:
    rows: Rows
    keys: Keys
    low: int
    bits: int
    items: int
    """For each thread."""
    moved: Sequence[int | None]
    source: Mapping[int | None, Buffer] | None
    """None in the first pass, as `target` is in the last."""
    target: Mapping[int | None, Buffer] | None

    @property
    def tiles(self) -> int:
        return -(-self.rows.length // (self.items * DIGITS))

    def steps(self) -> list[Kernel | Scan]:
        dims, type = (self.rows.count, self.tiles, DIGITS), self.rows.place_type
        counts, ends = (
            Buffer("counts", type, dims[0] * dims[1] * DIGITS, reason="the digits of a sort")
            for _ in range(2)
        )
        index = [counter("i", each) for each in dims]
        at, adding, same = flatten(index, dims), _adding(type, 1), Function.of([type], lambda x: [x])
        variables = tuple(each for each in index if each.free)
        scan = Scan(variables, index[1], adding, (integer(0, type),), (counts[at],), same, (ends,), at)
        return [self._count(counts), scan, self._move(ends)]

    def _kernel(self, verb: str) -> Kernel:
        name = f"{verb} by bits {self.low} to {self.low + self.bits} of a radix sort"
        return Kernel(name, DIGITS, self.rows.count * self.tiles)

    def _digit(self, columns: Columns) -> Expr:
        elements = [columns.get(n, each) for n, each in enumerate(self.keys.function.parameters)]
        return cast(self.keys.field(elements, self.low, self.bits, Type.U32), INDEX)

    def _loaded(self, kernel: Kernel) -> tuple[list[Columns], list[Expr]]:
        """A thread's elements and their digits. A warp's are neighbours, and those past the end rank last."""
        rows, row, thread = self.rows, kernel.block // self.tiles, kernel.thread
        first = (kernel.block % self.tiles * DIGITS + thread // WARP * WARP) * self.items + thread % WARP
        places = [first + n * WARP for n in range(self.items)]
        loaded: list[Columns] = []
        for at in (minimum(each, rows.length - 1) for each in places):
            if self.source:
                loaded.append({n: buffer[row * rows.length + at] for n, buffer in self.source.items()})
            else:
                given = rows.elements(row, at)
                loaded.append({n: cast(at, rows.place_type) if n is None else given[n] for n in self.moved})
        last = (1 << self.bits) - 1
        digits = (select(at < rows.length, self._digit(own), last) for at, own in zip(places, loaded))
        return loaded, [kernel.let(each, DIGITS) for each in digits]

    def _count(self, counts: Buffer) -> Kernel:
        kernel, own = self._kernel("counts"), Buffer("counts", Type.I32, DIGITS, "shared")
        kernel.store(own, kernel.thread, 0)
        digits = self._loaded(kernel)[1]
        kernel.barrier()
        for digit in digits:
            kernel.fetch_and(prim.ADD, own, digit, 1)
        kernel.barrier()
        total = cast(kernel.read(own, kernel.thread), counts.type)
        kernel.store(counts, kernel.block * DIGITS + kernel.thread, total)
        return kernel

    def _move(self, ends: Buffer) -> Kernel:
        kernel, size = self._kernel("moves"), self.items * DIGITS
        counts = Buffer("counts", Type.I32, WARPS * DIGITS, "shared")
        kernel.add(*(Store(counts, n * DIGITS + kernel.thread, integer(0, Type.I32)) for n in range(WARPS)))
        loaded, digits = self._loaded(kernel)
        kernel.barrier()
        ranks = [self._rank_in_warp(kernel, counts, digit) for digit in digits]
        kernel.barrier()
        shifts = self._shifts(kernel, counts, ends)
        kernel.barrier()
        staged = {n: Buffer("staged", each.type, size, "shared") for n, each in loaded[0].items()}
        for own, digit, rank in zip(loaded, digits, ranks):
            at = kernel.let(
                cast(kernel.read(counts, kernel.thread // WARP * DIGITS + digit) + rank, INDEX), size
            )
            kernel.add(*(Store(staged[n], at, value) for n, value in own.items()))
        kernel.barrier()
        stop = minimum(self.rows.length - kernel.block % self.tiles * size, size)
        with kernel.loop(kernel.thread, stop, DIGITS) as at:
            columns = {n: kernel.read(buffer, at) for n, buffer in staged.items()}
            shift = kernel.read(shifts, kernel.let(self._digit(columns), DIGITS))
            self._put(kernel, kernel.let(cast(shift, INDEX) + at, self.rows.length), columns)
        return kernel

    def _rank_in_warp(self, kernel: Kernel, counts: Buffer, digit: Expr) -> Expr:
        """How many earlier elements of the warp have the digit. The last lane that has it counts for all."""
        peers, lane = integer(-1, Type.U32), cast(kernel.thread % WARP, Type.U32)
        for bit in range(self.bits):
            is_set = (digit & 1 << bit).ne(0)
            lanes = kernel.ballot(is_set)
            peers &= select(is_set, lanes, ~lanes)
        leader, earlier = WARP - 1 - unary(prim.CLZ, peers), peers & binary(prim.SHL, 1, lane) - 1
        before = kernel.cells("before", [integer(0, Type.I32)])
        with kernel.when(lane.eq(leader)):
            count = cast(unary(prim.POPCOUNT, peers), Type.I32)
            before.set([kernel.fetch_and(prim.ADD, counts, kernel.thread // WARP * DIGITS + digit, count)])
        first = kernel.shuffle(before.get()[0], "idx", cast(leader, INDEX))
        return kernel.let(first + cast(unary(prim.POPCOUNT, earlier), Type.I32))

    def _shifts(self, kernel: Kernel, counts: Buffer, ends: Buffer) -> Buffer:
        """Turns each warp's counts into starts in the tile. Gives how far each digit then moves."""
        digit, type = kernel.thread, ends.type
        own = [kernel.read(counts, n * DIGITS + digit) for n in range(WARPS)]
        in_tile = cast(sum(own[1:], own[0]), type)
        in_row = ends[(kernel.block // self.tiles * self.tiles + self.tiles - 1) * DIGITS + digit]
        tile_start, row_start = before_in_block(kernel, (in_tile, in_row), _adding(type, 2))
        start = cast(tile_start, Type.I32)
        for n, count in enumerate(own):
            kernel.store(counts, n * DIGITS + digit, start)
            start += count
        shifts = Buffer("shifts", type, DIGITS, "shared")
        kernel.store(shifts, digit, row_start + ends[kernel.block * DIGITS + digit] - in_tile - tile_start)
        return shifts

    def _put(self, kernel: Kernel, rank: Expr, columns: Columns) -> None:
        rows, row = self.rows, kernel.block // self.tiles
        if self.target:
            kernel.add(*(Store(self.target[n], row * rows.length + rank, x) for n, x in columns.items()))
            return
        with kernel.when(rank < rows.kept):
            if not columns.keys() >= set(rows.sources):
                rows.deliver(kernel, row, rank, kernel.let(cast(columns[None], INDEX), rows.length))
                return
            for buffer, source in zip(rows.outputs, rows.sources):
                kernel.store(buffer, row * rows.kept + rank, cast(columns[source], buffer.type))
