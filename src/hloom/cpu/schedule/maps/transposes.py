"""Maps that read across the grain of an array: square tiles are loaded by rows and turned in registers."""

from __future__ import annotations

from collections.abc import Sequence

from hloom.cpu.emit.memory import MOST_INTERLEAVED
from hloom.cpu.schedule.costs import BYTES_A_CYCLE, CACHE_BYTES, Machine, native_lanes
from hloom.cpu.schedule.nests import shared_loops
from hloom.loops import prim
from hloom.loops.build import minimum, prefetching
from hloom.loops.functions import extent_of, rewrite, substitute
from hloom.loops.index import stride_in, unflatten
from hloom.loops.nodes import Buffer, Expr, counter, integer, variable
from hloom.loops.passes.packing import pack_loads
from hloom.loops.program import Map
from hloom.loops.spaces import Variables, extent, power_of_two
from hloom.loops.statements import Block, For, Nest, Prefetch, Read, Statement, Store, Transpose, substituted

LEAST_SIDE = 4
MOST_SIDE = 16
LEAST_ELEMENTS = 1024
BLOCK_BYTES = 128
"""The side of a block of tiles, which uses up the cache lines that it touches."""
ELEMENTS_AHEAD = 32
LEAST_PREFETCHED_BYTES = 2 * CACHE_BYTES
MOST_UNROLLED_NODES = 24
MOST_WASTE = 1.5
"""If tiles would take so many lanes for each element, a longer body runs after them, in full vectors."""


def _crosswise(nodes: list[Expr], row: Expr, column: Expr, way: int = 1) -> list[Expr]:
    loads = (each for each in nodes if each.op is prim.LOAD and stride_in(each.args[0], row) == way)
    loads = (each for each in loads if extent_of(each.free) >= LEAST_ELEMENTS)  # less is packed, once
    return [each for each in loads if abs(stride_in(each.args[0], column) or 0) > MOST_INTERLEAVED]


def _read_forwards(step: Map) -> Map | None:
    """With a loop reversed that reads rows backwards, as a rotation or a flipped filter does."""
    *others, column = step.variables
    row = next((each for each in others if _crosswise(step.nodes, each, column, -1)), None)
    return None if row is None else step.rebuilt(substitute(step.expressions, {row: row.hi - row}))


def _run(first: Expr, positions: Sequence[Expr], others: Sequence[Expr], length: int) -> Variables:
    """A short dimension after those that go on from it in memory, as pixels do from channels."""
    run: Variables = (first,)
    while (size := extent_of(run)) < length:
        outer = next((e for e in others if all(stride_in(at, e) == size for at in positions)), None)
        if outer is None:
            break
        run = (outer, *run)
    return run


def schedule_transpose(step: Map, machine: Machine) -> list[Map | Nest] | None:
    variables, nodes = step.variables, step.nodes
    if step.folds or extent_of(variables) < LEAST_ELEMENTS:
        return None
    if stride_in(step.stores[0].position, column := variables[-1]) != 1:
        return None
    row = next((each for each in reversed(variables[:-1]) if _crosswise(nodes, each, column)), None)
    if row is None and (forwards := _read_forwards(step)):
        return schedule_transpose(forwards, machine)
    if row is None or (row is variables[-2] and extent(column) <= MOST_INTERLEAVED):  # stores interleave
        return None
    loads, native = _crosswise(nodes, row, column), native_lanes(nodes, machine.target)
    side = min(native, MOST_SIDE)
    others = [each for each in variables[:-1] if each is not row]
    across = _run(column, [store.position for store in step.stores], others, side)
    down = _run(row, [load.args[0] for load in loads], [e for e in others if e not in across], side)
    # The loads of a short row may run on into the next one, but its stores may not.
    height = power_of_two(extent_of(down)) if extent_of(down) > MOST_INTERLEAVED else extent_of(down)
    side = min(side, 1 << min(height, extent_of(across)).bit_length() - 1)
    if side < min(LEAST_SIDE, machine.target.vector_bytes // 8):
        return None
    vectors = -(-extent_of(down) // side) * min(side, extent_of(down)) * -(-extent_of(across) // side)
    is_widened = any(store.value.type.bytes > 4 * loads[0].type.bytes for store in step.stores)
    is_widened &= len({load.type for load in loads}) == 1
    is_long = len(nodes) > MOST_UNROLLED_NODES and any(s.value.op is not prim.LOAD for s in step.stores)
    if (is_long and vectors * native >= MOST_WASTE * extent_of(down + across)) or is_widened:
        return _turned_first(step, loads)
    group = max(BLOCK_BYTES // (side * loads[0].type.bytes), 1)
    rows, columns = _Tiles(down, side, group), _Tiles(across, side, group)
    body = rows.within_block(columns.within_block(_tile(step, loads, rows, columns)))
    blocks = {down[0]: rows.block, across[0]: columns.block}
    outer = [blocks.get(each, each) for each in variables if each not in (*down[1:], *across[1:])]
    cycles = extent_of(variables) * (len(nodes) / side + 2 * step.stores[0].value.type.bytes / BYTES_A_CYCLE)
    return [shared_loops(outer, body, cycles, f"tiles of {side} by {side}, turned in registers", machine)]


def _turned_first(step: Map, loads: list[Expr]) -> list[Map | Nest]:
    packs, roots = pack_loads(step.expressions, loads, step.variables, 0)
    return [*packs, step.rebuilt(roots)]


class _Tiles:
    """A run of dimensions, in blocks of tiles. The last tile overlaps the one before."""

    def __init__(self, run: Variables, side: int, group: int) -> None:
        self._run, self.length = run, extent_of(run)
        self.side, self._count = side, -(-self.length // side)
        # A second block that is not full would leave one thread with little to do.
        self._group = group = self._count if self._count < 2 * group else group
        self.block, self._tile = counter("block", -(-self._count // group)), counter("tile", group)
        wanted = (self.block * group + self._tile) * side
        last = max(self.length - side, 0)
        self.start = minimum(wanted, last) if self.length % side or self._count % group else wanted
        self.overlap = wanted - self.start if self.length % side else integer(0)
        self.step = counter("at", side)

    def values(self, ahead: int = 0) -> dict[Expr, Expr]:
        return dict(zip(self._run, unflatten(self.start + self.step + ahead, [*map(extent, self._run)])))

    def within_block(self, body: Block) -> Block:
        stop = minimum(self._count - self.block * self._group, self._group)
        return [For(self._tile, integer(0), stop, body)] if self._tile.free else body

    def each(self, body: Block, start: Expr, unrolled: bool) -> Block:
        count = min(self.side, self.length)
        if not unrolled:
            return [For(self.step, start, integer(count), body)]
        return [each for n in range(count) for each in substituted(body, {self.step: integer(n)})]

    def in_lanes(self, body: Block, start: Expr) -> Block:
        return [For(self.step, start, integer(self.side), body, self.side, not start.free)]


def _tile(step: Map, loads: list[Expr], rows: _Tiles, columns: _Tiles) -> Block:
    """Written out, a tile stays in registers."""
    side, down, across, zero = rows.side, rows.step, columns.step, integer(0)
    inner = rows.values() | columns.values()
    later = inner | (columns if columns.length > 2 * ELEMENTS_AHEAD else rows).values(ELEMENTS_AHEAD)
    is_light = len(step.nodes) <= MOST_UNROLLED_NODES
    body: list[Statement] = []
    reads, turned = [], {}
    for load in loads:
        square = Buffer("square", load.type, side * side, "local")
        turned[load] = variable("turned", load.type)
        (value,) = substitute([load], inner)
        if value.op is prim.LOAD and value.buffer.bytes > LEAST_PREFETCHED_BYTES:
            value = prefetching(value, value.buffer, substitute(load.args, later)[0] + side - 1)
        fill = rows.in_lanes([Store(square, across * side + down, value)], zero)
        body += [*columns.each(fill, zero, is_light), Transpose(square, side)]
        reads.append(Read(turned[load], square, down * side + across))
    stores = step.stores_with(substitute(rewrite(step.expressions, turned.get), inner))
    hints = [
        Prefetch(s.buffer, s.position + ELEMENTS_AHEAD)
        for s in stores
        if s.buffer.bytes > LEAST_PREFETCHED_BYTES
    ]
    top, left = (rows.overlap, columns.overlap) if step.may_be_in_place else (zero, zero)
    line = columns.in_lanes([*reads, *stores, *hints], left)
    return [*body, *rows.each(line, top, is_light and top is left is zero)]
