"""Which matrix products repay register tiles, and the form in which each takes the least work."""

from __future__ import annotations

from dataclasses import replace

from hloom.cpu.schedule.costs import Machine
from hloom.loops import prim
from hloom.loops.functions import extent_of, rewrite, walk
from hloom.loops.index import stride_in
from hloom.loops.nodes import Expr
from hloom.loops.passes.contractions import (
    Product,
    as_product,
    is_contiguous,
    is_plain,
    with_columns_joined,
    with_rows_joined,
)
from hloom.loops.passes.packing import packed
from hloom.loops.passes.symmetry import is_symmetric
from hloom.loops.program import Map
from hloom.loops.spaces import Variables, extent, merge

LEAST_PRODUCTS = 2048
LEAST_JOINED = 48
LEAST_RUN = 8
"""A shorter innermost loop of the sum spends much of its time on starting."""
LEAST_SYMMETRIC = 64
LEAST_TURNED = 32
"""With so many rows and columns, a tile repays storing its results one by one."""


def find_product(step: Map) -> Product | None:
    """The map's product, if tiles suit it."""
    product = as_product(step)
    if not product or product.sum.type.bytes < 4:
        return None
    rows, columns = product.rows(step.variables), product.columns(step.variables)
    if extent(product.column) < 4 and min(extent_of(rows), max(map(extent, columns))) < LEAST_TURNED:
        return None
    if extent_of(step.variables) * extent_of(product.depth) < LEAST_PRODUCTS:
        return None
    if extent_of(rows) < 4 and not is_contiguous(product.right, product.column):
        return None
    return product if extent(product.row) >= 4 else replace(product, row=max(rows, key=extent))


def with_small_factor_packed(product: Product, lanes: int) -> Product:
    """With rows and columns exchanged, where that packs a small factor in place of a large one.

    Packing across the grain takes about half a cycle an element, and the results are then stored singly.
    """
    rows, depth, along = extent(product.row), extent_of(product.depth), product.depth[-1]
    loads = [each for each in walk([product.right]) if each.op is prim.LOAD and along in each.free]
    is_along = {stride_in(each.args[0], along) for each in loads} == {1}
    if not is_along or product.left.free - product.right.free != {product.row}:
        return product
    idle_lanes = -rows % lanes / lanes / 2
    if idle_lanes + 8 * rows / depth >= 0.5 or extent(product.column) < 4 * rows:
        return product
    return replace(product, left=product.right, right=product.left, row=product.column, column=product.row)


def repays_halving(product: Product) -> bool:
    return min(extent(product.row), extent_of(product.depth)) >= LEAST_SYMMETRIC and is_symmetric(product)


def with_long_rows(product: Product, step: Map) -> tuple[Product, Map]:
    """Joins dimensions of the left factor, until the last tile of each wastes little."""
    rows = product.rows(step.variables)
    if product.upper_half or (extent(rows[-1]) % 12 == 0 and product.row is rows[-1]):
        return product, step
    count = next((n for n in range(1, len(rows)) if extent_of(rows[-n:]) >= LEAST_JOINED), len(rows))
    return with_rows_joined(product, step, count) if count > 1 else (product, step)


def as_matrices(step: Map, machine: Machine) -> list[Map] | None:
    """For a contraction of many short axes: the maps that lay its factors out as matrices, and its rest."""
    product = as_product(step)
    if not product:
        return None
    variables, depth = step.variables, product.depth
    rows, columns = tuple(product.rows(variables)), tuple(product.columns(variables))
    batch = tuple(each for each in variables if each in product.left.free & product.right.free)
    if min(map(extent_of, (rows, columns, depth))) < LEAST_TURNED:
        return None
    is_narrow = extent(product.column) * product.sum.type.bytes < 2 * machine.target.vector_bytes
    is_shallow = extent(depth[-1]) < LEAST_RUN

    def is_scattered(factor: Expr, axes: Variables) -> bool:
        return len(merge(axes, (factor,))[0]) > 1

    orders = {product.left: (*batch, *rows, *depth), product.right: (*batch, *depth, *columns)}
    wanted = [each for each in orders if is_shallow and is_scattered(each, depth)]
    if is_narrow and is_scattered(product.right, columns):
        wanted.append(product.right)
    # The windows of a convolution overlap, so a copy of them would be many times as large as the image.
    if not wanted or any(is_plain(each) and extent_of(each.free) > each.buffer.size for each in wanted):
        return None
    copies = {each: packed(each, "matrix", order) for each, order in orders.items() if each in wanted}
    roots = rewrite(step.expressions, lambda old, new: copies[old][1] if old in copies else new)
    return [*(pack for pack, _ in copies.values()), step.rebuilt(roots)]


def with_long_columns(product: Product, step: Map, lanes: int) -> tuple[Product, Map]:
    """Joins the last two dimensions of the right factor, where the last alone would leave lanes idle.

    Failing that, a very short one gives way to the longest.
    """
    width = extent(product.column)
    if -width % (2 * lanes) * 8 <= width:
        return product, step
    if joined := with_columns_joined(product, step):
        return joined
    longest = max(product.columns(step.variables), key=extent)
    return replace(product, column=longest) if width < 4 else product, step
