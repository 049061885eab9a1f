"""Packing of a product's factors: when it pays, and how the copies get their elements from memory in time."""

from __future__ import annotations

from hloom.cpu.emit.memory import CACHE_LINE
from hloom.cpu.schedule.costs import CACHE_BYTES, Machine
from hloom.cpu.schedule.nests import is_balanced, loops
from hloom.loops import prim
from hloom.loops.build import prefetching
from hloom.loops.functions import extent_of, substitute, walk
from hloom.loops.index import flatten, stride_in
from hloom.loops.nodes import Expr, counter
from hloom.loops.passes.contractions import Product, is_contiguous, is_plain
from hloom.loops.passes.packing import Pack
from hloom.loops.spaces import Variables, extent, fuse
from hloom.loops.statements import Block, Prefetch

PANELS_TOGETHER = 4
LITTLE_REUSE = 64
"""With so few rows, packing the right factor takes much of the time."""
STEPS_AHEAD = 8
"""How far ahead of the sum a panel is prefetched, if the first cache cannot hold it."""


def _pitch(factor: Expr, depth: Variables) -> int:
    """The bytes from one term's element to the next's."""
    return abs(stride_in(factor.args[0], depth[-1]) or 0) * factor.type.bytes


def leaves_cache(factor: Expr, depth: Variables) -> bool:
    """Whether the terms' elements span too much, or lie so evenly that they meet in a few of its sets."""
    pitch = _pitch(factor, depth)
    return pitch % (8 * CACHE_LINE) == 0 or pitch * extent_of(depth) > CACHE_BYTES // 2


def packs_right(product: Product, width: int, reuse: int, machine: Machine) -> bool:
    """Whether a panel is better read from a copy, which `reuse` rows will share."""
    right, depth = product.right, product.depth
    if not is_contiguous(right, product.column):
        return True
    if reuse > 1 and machine.is_fixed(right) and extent_of(right.free) * right.type.bytes <= CACHE_BYTES:
        return True
    far_apart = _pitch(right, depth) > 2 * width * right.type.bytes
    return far_apart and reuse >= (32 if leaves_cache(right, depth) else 256)


def in_wide_runs(pack: Pack, product: Product, panel: Expr, machine: Machine) -> Pack:
    """Neighbouring panels of a large matrix are packed together, as memory delivers single lines slowly."""
    right, (position, value), term = product.right, pack.expressions, product.depth[-1]
    groups, left_over = divmod(extent(panel), PANELS_TOGETHER)
    if not is_contiguous(right, product.column) or right.buffer.bytes <= CACHE_BYTES // 2:
        return pack
    if left_over or not is_balanced(groups, machine.threads) or value.op is not prim.LOAD:
        return pack
    value = prefetching(value, value.buffer, substitute(value.args, {term: term + STEPS_AHEAD})[0])
    group, within = counter("group", groups), counter("panel", PANELS_TOGETHER)
    *outer, across = (group if each is panel else each for each in pack.variables)
    roots = substitute((position, value), {panel: group * PANELS_TOGETHER + within})
    return pack.rebuilt(roots, (*(each for each in outer if each.free), within, across))


def row_by_row(pack: Pack, product: Product, panel: Expr) -> Pack | None:
    """Of a batch of narrow matrices that is computed from a large array, all panels are packed together."""
    loads = [e for e in walk([product.right]) if e.op is prim.LOAD and product.column in e.free]
    if is_plain(product.right) or not 1 < extent(panel) <= 2 * PANELS_TOGETHER or len(loads) != 1:
        return None
    if loads[0].buffer.bytes <= CACHE_BYTES or stride_in(loads[0].args[0], product.column) != 1:
        return None
    *outer, across = (each for each in pack.variables if each is not panel)
    return pack.rebuilt(pack.expressions, (*outer, panel, across))


def fetching_later_panels(product: Product, panel: Expr, width: int, tiles: Variables) -> Block:
    """Each of a panel's tiles fetches its share of what will be packed soon, while it waits for no memory."""
    loads = [e for e in walk([product.right]) if e.op is prim.LOAD and e.free == product.right.free]
    if len(loads) != 1 or stride_in(loads[0].args[0], product.column) != 1:
        return []
    (load,), line = loads, CACHE_LINE // loads[0].type.bytes
    if load.buffer.bytes <= CACHE_BYTES // 2:
        return []
    term, places = fuse(product.depth)
    k = counter("k", -(-extent(term) // extent_of(tiles)))
    values = {term: flatten(tiles, [extent(each) for each in tiles]) * extent(k) + k}
    start = panel * width + PANELS_TOGETHER * max(width, line)
    positions = (
        substitute(substitute(load.args, places), values | {product.column: start + at})[0]
        for at in range(0, width, line)
    )
    return loops(tuple(k.free), [Prefetch(load.buffer, each, soon=False) for each in positions], None)
