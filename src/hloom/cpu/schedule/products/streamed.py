"""A few rows times a large matrix, which is read once and in order, and dequantised in registers.

A register tile would walk down the matrix, a cache line from each row. Here the sums wait in the cache while
one band of the matrix after another is swept from side to side.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from hloom.cpu.emit.memory import CACHE_LINE
from hloom.cpu.schedule.costs import BYTES_A_CYCLE, Machine, native_lanes
from hloom.cpu.schedule.nests import is_balanced, loops, shared_loops
from hloom.cpu.schedule.prefetch import prefetch_strands
from hloom.cpu.schedule.products.bit_fields import is_codebook, with_fields_as_floats
from hloom.loops import prim
from hloom.loops.blocking import MANY_SUMS
from hloom.loops.build import minimum
from hloom.loops.functions import Folding, extent_of, fold, substitute, walk, written_out
from hloom.loops.index import stride_in
from hloom.loops.nodes import Buffer, Expr, counter, integer, variable
from hloom.loops.passes.contractions import sums_products, with_totals
from hloom.loops.passes.unrolling import jammed, unroll, with_fields_unrolled
from hloom.loops.program import Map
from hloom.loops.spaces import Roots, Variables, extent, folds_in, fuse
from hloom.loops.statements import Block, Compute, For, Nest, Read, Statement, Store
from hloom.records import record

FEW_ROWS = 8
"""More repay packing the matrix for register tiles..."""
MOST_ROWS = 24
LEAST_SIDE = 256
"""...unless it has long sides and comes from memory, which delivers the narrow panels of a copy slowly."""
LEAST_SUMS_BYTES = 256
"""The sums of a narrower matrix fit the registers, so it is read in order anyway."""
LEAST_ELEMENTS = 1 << 17
"""A smaller matrix is likely to be in the cache, where any order of reading it will do."""
BAND = 8
"""Rows of the matrix in one sweep. More than the first cache has ways may evict each other."""
LEAST_RUN = 2048
"""In bytes. Memory delivers shorter pieces of rows slowly, so threads rather share the bands."""
BYTES_AHEAD = 512
LEAST_HINTED_BYTES = 16
"""A loop that takes fewer from each strand is bound by arithmetic, and would repeat each hint too often."""
SUMS_BYTES = 128 << 10
"""Long runs of the matrix matter more than that the sums stay in the nearest cache."""


@record
class Stream:
    """A sum of products. Only one factor varies with `rows`, and only the matrix with `column`."""

    sum: Expr
    rows: Variables
    column: Expr
    loads: list[Expr]
    """Those that walk through the matrix."""

    @property
    def element_bytes(self) -> int:
        return max(each.type.bytes for each in self.loads)

    @property
    def weights(self) -> set[Buffer]:
        """The matrix's own buffers, without the scales of its groups."""
        most = max(extent_of(each.free) for each in self.loads)
        return {each.buffer for each in self.loads if extent_of(each.free) == most}


class _Bands(NamedTuple):
    around: Variables
    """The loops around a sweep..."""
    within: Variables
    """...and those of the fold in it."""
    values: dict[Expr, Expr]
    is_rest: bool = False


def as_stream(whole: Expr, variables: Variables, machine: Machine) -> Stream | None:
    if not variables or not whole.free <= set(variables) or not sums_products(whole):
        return None
    if whole.type.bytes < 4 or any(each.type is not whole.type for each in whole.initial):
        return None
    column, depth = variables[-1], whole.folding.variables
    matrices = [factor for each in whole.elements for factor in each.args if column in factor.free]
    if len(matrices) != len(whole.elements) or any(each.free != matrices[0].free for each in matrices):
        return None
    rows = tuple(each for each in variables if each in whole.free - matrices[0].free)
    row_bytes = extent(column) * len(whole.initial) * whole.type.bytes
    if row_bytes < LEAST_SUMS_BYTES or extent_of(rows) > MOST_ROWS or extent_of(depth) < 2 * BAND:
        return None
    if extent_of(matrices[0].free) < LEAST_ELEMENTS or folds_in(walk(whole.args)):
        return None
    if extent_of(rows) > FEW_ROWS and not _packs_slowly(whole, matrices[0], column, machine):
        return None
    loads = [each for each in walk(matrices) if each.op is prim.LOAD and column in each.free]
    loads = [each for each in loads if not is_codebook(each)]
    if any(stride_in(each.args[0], column) != 1 for each in loads):
        return None
    loads = [each for each in loads if not each.free.isdisjoint(depth)]
    if not loads or any(extent_of(each.free) > 2 * each.buffer.size for each in loads):
        return None  # the windows of a filter overlap, and stay in the cache
    if any(each.op is prim.LOAD and not each.free.isdisjoint(depth) for e in loads for each in walk(e.args)):
        return None  # gathered rows lie in no order
    return Stream(whole, rows, column, loads)


def _packs_slowly(whole: Expr, matrix: Expr, column: Expr, machine: Machine) -> bool:
    is_large = min(extent(column), extent_of(matrix.free - {column})) >= LEAST_SIDE
    return is_large and machine.reads_memory and whole.type.is_float and len(whole.initial) == 1


def _panels(stream: Stream) -> int:
    """The fewest into which the columns can be cut, for the sums to stay in the cache."""
    each_column = extent_of(stream.rows) * sum(each.type.bytes for each in stream.sum.initial)
    return -(-extent(stream.column) * each_column // SUMS_BYTES)


def _most_panels(stream: Stream) -> int:
    return max(extent(stream.column) * stream.element_bytes // LEAST_RUN, _panels(stream))


def _matrices(stream: Stream) -> int:
    return extent_of(stream.sum.free - {*stream.rows, stream.column})


def parts_of_stream(stream: Stream, machine: Machine) -> int:
    """Into how many parts the sum is cut: for the threads, and so that no total takes too many bands."""
    depth, units = stream.sum.folding.variables, _most_panels(stream) * _matrices(stream)
    parts = -(-extent_of(depth) // (BAND * MANY_SUMS.longest))
    if units * parts < machine.threads:
        parts = -(-machine.threads // units)
    return max(min(parts, extent(depth[0]), extent_of(depth) // BAND), 1)


def _bands(depth: Variables) -> list[_Bands]:
    """The whole bands, and a shorter one if any is left over.

    The rows of a band lie far apart, and each is followed by its neighbour in the next band. The processor
    then sees a few long strands.
    """
    at = max((n for n in range(len(depth)) if extent_of(depth[n:]) >= BAND), default=0)
    cut, height = depth[at], min(-(-BAND // extent_of(depth[at + 1 :])), extent(depth[at]))
    count, left_over = divmod(extent(cut), height)
    if count % 2 == 0 and count > 2 * BAND:  # the strands would meet in one set of the cache
        count, left_over = count - 1, left_over + height
    band, within, rest = counter("band", count), counter("k", height), counter("k", left_over)
    whole = _Bands((*depth[:at], band), (within, *depth[at + 1 :]), {cut: within * count + band})
    short = _Bands(depth[:at], (rest, *depth[at + 1 :]), {cut: count * height + rest}, True)
    return [whole, short] if left_over else [whole]


def _partial_sums(total: Expr) -> list[Expr]:
    return [*_partial_sums(total.args[2]), total] if total.op is prim.FMA else [total]


def _sweep(totals: Roots, positions: Roots, at_once: int, sums: Buffer) -> Block:
    """Adds a band's totals to the sums. So many at a time share the matrix's elements."""
    block: list[Statement] = []
    for first in range(0, len(totals), at_once):
        group = jammed(totals[first : first + at_once])
        # Term by term, so that each of the matrix's elements is used up before the next is unpacked.
        block += [Compute(each) for terms in zip(*map(_partial_sums, group)) for each in terms]
        for new, at in zip(group, positions[first:]):
            old = variable("sum", sums.type)
            block += [Read(old, sums, at), Store(sums, at, old + new)]
    return block


def _panel_width(stream: Stream, machine: Machine) -> int:
    least, most, matrices = _panels(stream), _most_panels(stream), _matrices(stream)
    count = next((n for n in range(least, most) if is_balanced(n * matrices, machine.threads)), most)
    return -(-extent(stream.column) // (count * CACHE_LINE)) * CACHE_LINE


def schedule_stream(step: Map, machine: Machine) -> list[Nest] | None:
    stream = as_stream(step.folds[0], step.variables, machine) if len(step.folds) == 1 else None
    if not stream or extent_of(stream.sum.folding.variables) > 2 * BAND * MANY_SUMS.longest:
        return None
    column = stream.column
    whole = with_fields_as_floats(with_fields_unrolled(stream.sum, stream.loads), machine.target)
    combiner, width = replace(whole.folding.combiner, chained=True), _panel_width(stream, machine)
    row, places = fuse(stream.rows) if stream.rows else (integer(0), {})
    room, lanes = machine.target.registers * 3 // 4, native_lanes(walk([whole]), machine.target)
    count = len(whole.initial)
    at_once = count if count > 1 else -(-extent(row) // -(-2 * extent(row) // room))
    # Registers hold a band of a real matrix. Each strand then has a load of its own, whose stride is seen.
    if count == 1:
        vectors = 2 if extent(row) == 1 else 1
    else:
        vectors = next((n for n in (4, 2) if n * at_once <= room), 1)
    # Work on a line of each strand then fills the processor's window, which asks for the next too late.
    is_busy = extent(row) * count > 1 or stream.element_bytes < whole.type.bytes
    panel, across = counter("panel", -(-extent(column) // width)), counter("c", min(width, extent(column)))
    places[column] = panel * width + across
    pitch = width + CACHE_LINE // whole.type.bytes  # the rows then lie in different sets of the cache
    sums = Buffer("sums", whole.type, extent(row) * count * pitch, "local")
    positions = tuple((row * count + n) * pitch + across for n in range(count))

    def along(outer: Variables, body: Block, lanes: int) -> Block:
        stop = minimum(extent(column) - panel * width, width)
        loop = For(across, integer(0), stop, body, lanes, extent(column) % lanes == 0)
        return loops(tuple(each for each in outer if each.free), [loop], None)

    body = [*along((row,), [Store(sums, *each) for each in zip(positions, whole.initial)], lanes)]
    for around, within, values, is_rest in _bands(whole.folding.variables):
        terms = substitute(whole.elements, places | values)
        if is_busy and vectors * lanes * stream.element_bytes >= LEAST_HINTED_BYTES:
            terms = prefetch_strands(terms, stream.weights, BYTES_AHEAD)
        summed = written_out if count == 1 and not is_rest else fold
        totals = summed(Folding(within, combiner), combiner.identity or (), terms)
        sweep = _sweep(unroll(totals, row), unroll(positions, row), at_once, sums)
        body += along(around, sweep, vectors * lanes)
    reads = [Read(variable("sum", whole.type), sums, at) for at in positions]
    roots = with_totals([each.variable for each in reads], stream.sum, step.expressions)
    body += along((row,), [*reads, *step.stores_with(substitute(roots, places))], lanes)
    outer = (*(each for each in step.variables if each not in (*stream.rows, column)), panel)
    elements = _matrices(stream) * extent(column) * extent_of(stream.sum.folding.variables)
    cycles = elements * (stream.element_bytes / BYTES_A_CYCLE + extent(row) / lanes / 2)
    schedule = f"{extent(row)} by {vectors * lanes} in registers, sweeping the matrix in order"
    return [shared_loops(outer, body, cycles, schedule, machine)]
