"""How large a product's register tiles are, and how they cover its rows."""

from __future__ import annotations

import math

from hloom.cpu.schedule.costs import CACHE_BYTES, NEAREST_CACHE_BYTES
from hloom.loops.build import minimum
from hloom.loops.nodes import Expr
from hloom.loops.spaces import extent

MOST_ROWS = 8
"""More rows of the left factor than the first cache has ways may evict each other."""
MOST_VECTORS = 7
PANEL_BYTES = CACHE_BYTES // 2
LEAST_SUMS = 8
"""Fewer in a tile would wait for their own last additions."""
LEAST_SAVED_SHARE = 1 / 64
LEAST_SAVED_CYCLES = 20_000
"""Tiles of a second height have a loop of their own, which takes time to compile."""


def tile_shape(
    rows: int, columns: int, depth_bytes: int, lanes: int, registers: int, in_pairs: bool
) -> tuple[int, int]:
    """Rows and vectors of a tile: the fewest cycles, padding included, with a register for each sum.

    `in_pairs` says that the epilogue is long, and runs faster on an even number of vectors.
    """

    def cycles(shape: tuple[int, int]) -> float:
        height, width = shape
        panel = width * lanes * depth_bytes
        streaming = 2.7 * width if panel > NEAREST_CACHE_BYTES else 0
        step = max(height * width / 2, (height + 1.5 * width) / 1.6, streaming, 4) + 0.5
        spills = 1.3 if width > 2 and panel > PANEL_BYTES else 1
        alone = 1.1 if in_pairs and width % 2 else 1
        return math.ceil(rows / height) * math.ceil(columns / (width * lanes)) * step * spills * alone

    shapes = [
        (h, w)
        for w in (4, 3, 2, 1, *range(5, MOST_VECTORS + 1))
        for h in range(min(rows, MOST_ROWS), 0, -1)
        if (h + 1) * w < registers and h * w <= (registers + 1) * 3 // 4
    ]
    return min(shapes, key=cycles)


def repays_two_heights(rows: int, height: int, vectors: int, row_cycles: float) -> bool:
    """Whether some tiles should be a row lower than the others, so that no row is computed twice."""
    spare = -rows % height
    if (height - 1) * vectors < LEAST_SUMS or spare >= math.ceil(rows / height):
        return False
    return spare >= LEAST_SAVED_SHARE * rows and spare * row_cycles >= LEAST_SAVED_CYCLES


def rows_of_tile(tile: Expr, rows: int, height: int, two_heights: bool) -> tuple[Expr, Expr]:
    """Its first row, and how many of its first rows belong to the tile before.

    Either the last tile overlaps by all spare rows, or as many tiles overlap by one.
    """
    latest = rows - height - (extent(tile) - 1 - tile) * (height - 1) * two_heights
    top = minimum(tile * height, latest)
    return top, minimum(tile * height - top, 1 if two_heights else height)
