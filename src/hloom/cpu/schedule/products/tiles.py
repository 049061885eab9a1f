"""Matrix products and convolutions: any map over a sum of products whose factors each get reused.

A tile of sums stays in registers while the fold runs. The rest of the map is its epilogue.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from hloom.cpu.schedule.chains import chains
from hloom.cpu.schedule.costs import CACHE_BYTES, NEAREST_CACHE_BYTES, Machine
from hloom.cpu.schedule.nests import is_balanced, shared_loops
from hloom.cpu.schedule.products.blocks import block_rows, owned_by_blocks
from hloom.cpu.schedule.products.panels import (
    LITTLE_REUSE,
    STEPS_AHEAD,
    fetching_later_panels,
    in_wide_runs,
    leaves_cache,
    packs_right,
    row_by_row,
)
from hloom.cpu.schedule.products.tile_shapes import repays_two_heights, rows_of_tile, tile_shape
from hloom.loops import prim
from hloom.loops.blocking import MANY_SUMS
from hloom.loops.build import const, minimum, prefetching
from hloom.loops.functions import Combiner, Folding, Function, extent_of, fold, substitute, walk
from hloom.loops.index import stride_in
from hloom.loops.nodes import Buffer, Expr, counter, integer, variable
from hloom.loops.passes.contractions import Product, is_contiguous, is_plain, with_totals
from hloom.loops.passes.masks import anywhere, mask_of
from hloom.loops.passes.packing import Pack, packed
from hloom.loops.program import Map
from hloom.loops.spaces import Roots, extent
from hloom.loops.statements import Block, For, If, Nest, Read, Statement, Store

LEAST_SKIPPED_DEPTH = 32
"""A shorter sum does not repay looking whether a mask discards its whole tile."""
MOST_MASK_NODES = 32


def schedule_product(product: Product, step: Map, machine: Machine) -> list[Pack | Nest]:
    """The maps that pack the factors, and the product's own nest."""
    row, column, depth, type = product.row, product.column, product.depth, product.sum.type
    lanes = machine.target.vector_bytes // type.bytes
    span = block_rows(product)
    registers = machine.target.registers - (not type.is_float)  # a product waits in one for its addition
    total = variable("sum", type)
    roots = with_totals([total], product.sum, step.expressions)
    side_by_side = chains(walk(roots), {total, column}, extent_of(step.variables), machine)
    depth_bytes = extent_of(depth) * type.bytes
    height, vectors = tile_shape(span, extent(column), depth_bytes, lanes, registers, side_by_side > 1)
    width = vectors * lanes
    block, tile = counter("block", extent(row) // span), counter("tile", -(-span // height))
    panel = counter("panel", -(-extent(column) // width))
    down, across, lane = counter("r", height), counter("c", width), counter("lane", lanes)
    row_cycles = extent_of(step.variables) // span * extent_of(depth) * machine.runs / lanes / 2
    two_heights = repays_two_heights(span, height, vectors, row_cycles)
    top, overlap = rows_of_tile(tile, span, height, two_heights)
    top += block * span
    others = [each for each in step.variables if each is not row and each is not column]
    only_left = (*(each for each in others if each not in product.right.free), block, tile)
    only_right = (*(each for each in others if each in product.right.free - product.left.free), panel)
    batch = tuple(each for each in others if each in product.left.free & product.right.free)
    reuse, panels = extent_of(only_left) * height, extent_of(only_right)

    # Whichever factor the inner loops stream over should be the one that stays in the cache.
    small_right = panels * width * extent_of(depth) * type.bytes <= CACHE_BYTES // 2
    by_rows = small_right and (reuse >= panels * width or not is_balanced(panels, machine.threads))
    by_rows |= panels < machine.threads or span < extent(row)

    # Unpacked, each vector of the right factor stays within its row by overlapping the one before.
    starts = [panel * width + n * lanes for n in range(vectors)]
    inside = [minimum(start, max(extent(column) - lanes, 0)) for start in starts]
    (left,) = substitute([product.left], {row: top + down})
    rights = [substitute([product.right], {column: start + lane})[0] for start in inside]
    packs, hints = [], list[Statement]()
    if extent(column) < lanes or packs_right(product, width, reuse, machine):
        (right,) = substitute([product.right], {column: panel * width + across})
        pack, right = packed(right, "columns", (*batch, *only_right, *depth, across))
        if batch and (by_row := row_by_row(pack, product, panel)):
            pack = by_row
        elif reuse <= LITTLE_REUSE:
            pack = in_wide_runs(pack, product, panel, machine)
        elif not by_rows:
            hints += fetching_later_panels(product, panel, width, only_left)
        rights, inside = [substitute([right], {across: lane + n * lanes})[0] for n in range(vectors)], starts
        packs.append(pack)
    if extent_of(depth) * width * type.bytes > NEAREST_CACHE_BYTES and extent(depth[-1]) > STEPS_AHEAD:
        later = {depth[-1]: depth[-1] + STEPS_AHEAD}
        rights = [
            prefetching(each, each.buffer, substitute(each.args, later)[0]) if each.op is prim.LOAD else each
            for each in rights
        ]
    if not is_plain(left) or (
        panels > 2 and not is_contiguous(left, depth[-1]) and leaves_cache(left, depth)
    ):
        along_rows = height > 1 and any(
            e.op is prim.LOAD and depth[-1] in e.free and stride_in(e.args[0], down) == 1
            for e in walk([left])
        )
        pack, left = packed(
            left, "rows", (*batch, *only_left, *((*depth, down) if along_rows else (down, *depth)))
        )
        packs.append(pack)

    sums = Buffer("sums", type, lanes + height * width, "local")
    lefts = [substitute([left], {down: integer(r)} if down.free else {})[0] for r in range(height)]
    places = [lanes + r * width + start - panel * width + lane for r in range(height) for start in inside]

    def keeping(totals: Roots) -> Block:
        """Of the last rows. An overlapping first vector reaches into the unused end of the row before."""
        stores = [Store(sums, place, each) for place, each in zip(places[-len(totals) :], totals)]
        return [For(lane, integer(0), integer(lanes), stores, lanes, True)]

    summing = keeping(_sums(product, lefts, rights))
    if two_heights:
        summing = [If(overlap.eq(0), summing, keeping(_sums(product, lefts[1:], rights)))]
    if (is_needed := _is_needed(product, step, (top, panel * width), (height, width), lanes)) is not None:
        summing = [If(is_needed, summing, keeping((const(0, type),) * len(places)))]
    roots = substitute(roots, {row: top + down, column: panel * width + across})
    epilogue: Block = [Read(total, sums, lanes + down * width + across), *step.stores_with(roots)]
    stop = minimum(extent(column) - panel * width, width)
    whole = extent(column) % lanes == 0
    at_once = lanes * math.gcd(side_by_side, vectors, extent(column) // lanes) if whole else lanes
    epilogue = [For(across, integer(0), stop, epilogue, at_once, whole)]
    if height > 1:
        epilogue = [For(down, overlap, integer(height), epilogue)]
    body: Block = [*hints, *summing, *epilogue]
    if product.upper_half:
        body = [If(top < panel * width + width, body)]

    outer = (*batch, *only_left, *only_right) if by_rows else (*batch, *only_right, *only_left)
    if block.free and not small_right and extent_of(depth) > extent(column):
        outer = (*batch, *only_left[:-1], *only_right, tile)
    cycles = extent_of(outer) * (extent_of(depth) + 8) * height * vectors // 2
    schedule = f"tiles of {height} by {width} in registers" + ", of the upper half" * product.upper_half
    schedule += f", {len(packs)} of 2 operands packed" * bool(packs)
    if not block.free:
        return [*packs, shared_loops(outer, body, cycles, schedule, machine, len(batch))]
    units = outer[: outer.index(block) + 1]
    nest = shared_loops(outer, body, cycles, schedule, machine, len(units))
    owned = owned_by_blocks(step, row, units) if nest.units == extent_of(units) else ()
    return [*packs, replace(nest, owned=owned)]


def _is_needed(
    product: Product, step: Map, corner: tuple[Expr, Expr], shape: tuple[int, int], lanes: int
) -> Expr | None:
    """Whether a mask keeps any of a tile's sums, if there is one that is quick to look at."""
    if extent_of(product.depth) < LEAST_SKIPPED_DEPTH or not (mask := mask_of(step.expressions)):
        return None
    nodes = walk([mask.is_needed])
    loads = [each for each in nodes if each.op is prim.LOAD]
    if len(nodes) > MOST_MASK_NODES or any(stride_in(e.args[0], product.column) not in (0, 1) for e in loads):
        return None
    if any(each.free.issuperset(step.variables) for each in loads):
        return None  # a mask with an element for each sum, such as a ReLU's, seldom has empty blocks
    down, across = counter("r", shape[0]), counter("c", shape[1])
    place = {product.row: corner[0] + down, product.column: corner[1] + across}
    return anywhere(substitute([mask.is_needed], place)[0], (down, across), lanes)


def _sums(product: Product, lefts: Sequence[Expr], rights: Sequence[Expr]) -> Roots:
    """For each pair of factors. A fold has as many elements as totals, so the shorter list is padded."""
    count, factors = len(lefts) * len(rights), [*lefts, *rights]
    starts = [product.sum.args[0]] * max(count, len(factors))
    factors += starts[len(factors) :]

    def step(*values: Expr) -> list[Expr]:
        totals, new = values[: len(starts)], values[len(starts) :]
        pairs = itertools.product(new[: len(lefts)], new[len(lefts) :][: len(rights)])
        return [*(product.multiply_add(total, *pair) for total, pair in zip(totals, pairs)), *totals[count:]]

    combiner, type = Combiner(Function.of([each.type for each in (*starts, *factors)], step)), starts[0].type
    if type.is_float:
        join = Function.of([type] * 2 * len(starts), lambda *x: [a + b for a, b in zip(x, x[len(starts) :])])
        combiner = replace(
            combiner, identity=(const(-0.0, type),) * len(starts), blocking=MANY_SUMS, join=join
        )
    return fold(Folding(product.depth, combiner), starts, factors)[:count]
