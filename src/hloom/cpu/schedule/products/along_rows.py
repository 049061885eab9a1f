"""A few rows that each meet all long rows of a matrix, as in `x @ w.T`, by unroll-and-jam.

Lanes run along the sum, so the matrix is read where it lies and dequantised once for all of the rows.
"""

from __future__ import annotations

from hloom.cpu.schedule.bands import STREAMED_BAND_BYTES, band_count
from hloom.cpu.schedule.costs import CACHE_BYTES, Machine
from hloom.cpu.schedule.maps.lanes import schedule_map
from hloom.cpu.schedule.prefetch import STREAM_AHEAD, prefetch_strands
from hloom.cpu.schedule.products.bit_fields import is_codebook, with_fields_as_floats
from hloom.loops import prim
from hloom.loops.functions import extent_of, substitute, walk
from hloom.loops.index import stride_in
from hloom.loops.nodes import Buffer, Expr, counter, node
from hloom.loops.passes.contractions import factors_of, with_totals
from hloom.loops.passes.packing import Pack
from hloom.loops.passes.unrolling import jammed, unroll, with_fields_apart, with_fields_unrolled
from hloom.loops.program import Map
from hloom.loops.spaces import Variables, extent
from hloom.loops.statements import Nest
from hloom.records import record

FEW_ROWS = 8
"""Up to so many rows do not repay turning the other factor."""
LEAST_DEPTH = 32
DEPTH_A_ROW = 16
"""Each row's lanes must be added up in the end, which a shorter sum does not repay..."""
VERY_FEW_ROWS = 4
"""...but so few rows would leave a register tile half empty."""
LEAST_RUN = 16
MOST_SUMS = 12
STRANDS = 4
"""A large matrix is read in so many places at once, since memory delivers one stream slowly."""


@record
class AlongRows:
    sums: list[Expr]
    """They add up to the product. No loop over the fields of the matrix's elements is left in them."""
    rows: Variables
    line: Expr
    """Counts the rows of the matrix."""
    line_bytes: int
    strands: int
    streams: set[Buffer]
    """Those of a large matrix that the lanes walk through."""


def _walking(factor: Expr, depth: Variables) -> list[Expr]:
    loads = (each for each in walk([factor]) if each.op is prim.LOAD and not each.free.isdisjoint(depth))
    return [each for each in loads if not is_codebook(each)]


def as_along_rows(step: Map, machine: Machine) -> AlongRows | None:
    variables, folds = step.variables, step.folds
    if len(folds) != 1 or not (factors := factors_of(folds[0])):
        return None
    depth, (few, matrix) = folds[0].folding.variables, sorted(factors, key=lambda each: extent_of(each.free))
    loads = _walking(matrix, depth)
    whole = with_fields_unrolled(folds[0], loads)
    along = whole.folding.variables[-1]
    if extent_of(depth) < LEAST_DEPTH or extent(along) < LEAST_RUN:
        return None
    if {stride_in(each.args[0], along) for each in loads} - {0} != {1}:
        return None
    fields = extent_of(depth) // extent_of(whole.folding.variables)
    if not {stride_in(each.args[0], along) for each in _walking(few, depth)} <= {0, 1, fields}:
        return None
    rows = tuple(each for each in variables if each in few.free - matrix.free)
    lines = [each for each in variables if each in matrix.free - few.free]
    size = sum(extent_of(each.free) * each.type.bytes for each in loads)
    is_large = size > CACHE_BYTES // 4
    most_rows = min(max(extent_of(depth) // DEPTH_A_ROW, VERY_FEW_ROWS), FEW_ROWS)
    if extent_of(rows) > most_rows or not lines or not (rows or is_large or fields > 1):
        return None
    wanted = STRANDS if machine.target.registers > 16 else STRANDS // fields**2  # fields take registers too
    line, most = max(lines, key=extent), min(wanted, MOST_SUMS // extent_of(rows)) * is_large
    strands = next((n for n in range(most, 1, -1) if extent(line) % n == 0), 1)
    sums = with_fields_apart(folds[0], loads) if extent_of(rows) * fields <= MOST_SUMS else [whole]
    streams = {each.buffer for each in loads if is_large and {along, line} <= each.free}
    return AlongRows(sums, rows, line, max(size // extent(line), 1), strands, streams)


def schedule_along_rows(step: Map, machine: Machine) -> list[Pack | Nest] | None:
    if not (found := as_along_rows(step, machine)):
        return None
    sums = (with_fields_as_floats(each, machine.target) for each in found.sums)
    first, *others = (node(prim.RESULT, each.type, (each,), 0) for each in sums)
    roots = with_totals([sum(others, first)], step.folds[0], step.expressions)
    # Within the bands that a product from the other side would take, so that the two can share a pass.
    lines, strands = extent(found.line), found.strands
    count = band_count(lines, found.line_bytes, STREAMED_BAND_BYTES, machine) if strands > 1 else 0
    band = counter("band", count if count and lines // count % strands == 0 else 1)
    strand, within = counter("strand", strands), counter("i", lines // extent(band) // strands)
    roots = substitute(roots, {found.line: (band * strands + strand) * extent(within) + within})
    kept = (each for each in step.variables if each not in found.rows)
    variables = (part for each in kept for part in ((band, within) if each is found.line else (each,)))
    if machine.reads_memory:
        roots = prefetch_strands(roots, found.streams, STREAM_AHEAD)
    for name in (*found.rows, strand):
        roots = unroll(roots, name)
    return schedule_map(step.rebuilt(jammed(roots), tuple(each for each in variables if each.free)), machine)
