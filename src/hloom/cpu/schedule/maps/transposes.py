"""Maps that read across the grain of an array: square tiles are loaded by rows and turned in registers."""

from __future__ import annotations

from hloom.cpu.emit.memory import MOST_INTERLEAVED
from hloom.cpu.schedule.costs import BYTES_A_CYCLE, CACHE_BYTES, Machine, native_lanes
from hloom.cpu.schedule.nests import shared_loops
from hloom.loops import prim
from hloom.loops.build import minimum, prefetching
from hloom.loops.functions import extent_of, rewrite, substitute
from hloom.loops.index import stride_in
from hloom.loops.nodes import Buffer, Expr, counter, integer, variable
from hloom.loops.program import Map
from hloom.loops.spaces import extent, fuse
from hloom.loops.statements import Block, For, Nest, Prefetch, Read, Statement, Store, Transpose, substituted

LEAST_SIDE = 8
MOST_SIDE = 16
LEAST_ELEMENTS = 1024
BLOCK_BYTES = 128
"""The side of a block of tiles, which uses up the cache lines that it touches."""
ELEMENTS_AHEAD = 32
LEAST_PREFETCHED_BYTES = 2 * CACHE_BYTES
MOST_UNROLLED_NODES = 24


def _crosswise(nodes: list[Expr], row: Expr, column: Expr, way: int = 1) -> list[Expr]:
    loads = (each for each in nodes if each.op is prim.LOAD and stride_in(each.args[0], row) == way)
    return [each for each in loads if abs(stride_in(each.args[0], column) or 0) > MOST_INTERLEAVED]


def _read_forwards(step: Map) -> Map | None:
    """With a loop reversed that reads rows backwards, as a rotation or a flipped filter does."""
    *others, column = step.variables
    row = next((each for each in others if _crosswise(step.nodes, each, column, -1)), None)
    return None if row is None else step.rebuilt(substitute(step.expressions, {row: row.hi - row}))


def _with_longer_row(step: Map, row: Expr) -> Map | None:
    """Joins a short dimension with the one that goes on from it in the source, as pixels do from channels."""
    *others, column = step.variables
    positions = [each.args[0] for each in _crosswise(step.nodes, row, column)]
    outer = next((e for e in others if all(stride_in(at, e) == extent(row) for at in positions)), None)
    if outer is None:
        return None
    whole, values = fuse((outer, row))
    kept = (each for each in others if each is not outer and each is not row)
    return step.rebuilt(substitute(step.expressions, values), (whole, *kept, column))


def schedule_transpose(step: Map, machine: Machine) -> list[Nest] | None:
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
    if extent(row) < LEAST_SIDE <= extent(column) and (joined := _with_longer_row(step, row)):
        return schedule_transpose(joined, machine)
    side = min(
        native_lanes(nodes, machine.target), MOST_SIDE, 1 << min(extent(row), extent(column)).bit_length() - 1
    )
    if side < min(LEAST_SIDE, machine.target.vector_bytes // 8):
        return None
    loads = _crosswise(nodes, row, column)
    group = max(BLOCK_BYTES // (side * loads[0].type.bytes), 1)
    rows, columns = _Tiles(row, side, group), _Tiles(column, side, group)
    body = rows.within_block(columns.within_block(_tile(step, loads, rows, columns)))
    outer = [rows.block if each is row else columns.block if each is column else each for each in variables]
    cycles = extent_of(variables) * (len(nodes) / side + 2 * step.stores[0].value.type.bytes / BYTES_A_CYCLE)
    return [shared_loops(outer, body, cycles, f"tiles of {side} by {side}, turned in registers", machine)]


class _Tiles:
    """One dimension, in blocks of tiles. The last tile overlaps the one before."""

    def __init__(self, name: Expr, side: int, group: int) -> None:
        self.name, self.side, self._count = name, side, -(-extent(name) // side)
        self._group = group = min(group, self._count)
        self.block, self._tile = counter("block", -(-self._count // group)), counter("tile", group)
        wanted = (self.block * group + self._tile) * side
        self.start = minimum(wanted, extent(name) - side)
        self.overlap = wanted - self.start if extent(name) % side else integer(0)
        self.step = counter("at", side)

    def within_block(self, body: Block) -> Block:
        stop = minimum(self._count - self.block * self._group, self._group)
        return [For(self._tile, integer(0), stop, body)] if self._tile.free else body

    def each(self, body: Block, start: Expr, unrolled: bool) -> Block:
        if not unrolled:
            return [For(self.step, start, integer(self.side), body)]
        return [each for n in range(self.side) for each in substituted(body, {self.step: integer(n)})]

    def in_lanes(self, body: Block, start: Expr) -> Block:
        return [For(self.step, start, integer(self.side), body, self.side, not start.free)]


def _tile(step: Map, loads: list[Expr], rows: _Tiles, columns: _Tiles) -> Block:
    """Written out, a tile stays in registers."""
    side, down, across, zero = rows.side, rows.step, columns.step, integer(0)
    inner = {rows.name: rows.start + down, columns.name: columns.start + across}
    is_light = len(step.nodes) <= MOST_UNROLLED_NODES
    body: list[Statement] = []
    reads, turned = [], {}
    for load in loads:
        square = Buffer("square", load.type, side * side, "local")
        turned[load] = variable("turned", load.type)
        (value,) = substitute([load], inner)
        if value.op is prim.LOAD and value.buffer.bytes > LEAST_PREFETCHED_BYTES:
            (later,) = substitute(value.args, {across: across + ELEMENTS_AHEAD})
            value = prefetching(value, value.buffer, later + side - 1)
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
