"""Deals a tile out to a block's threads so that their accesses coalesce, and clamps it at an array's edge."""

from __future__ import annotations

from hloom.cuda.kernel import Kernel
from hloom.cuda.schedule.widths import placed
from hloom.loops.build import minimum
from hloom.loops.functions import extent_of
from hloom.loops.nodes import Expr
from hloom.loops.spaces import Variables
from hloom.records import record

Place = dict[Expr, Expr]


@record
class Side:
    """One side of a tile: a numbered stretch of `size` points of the variables' space."""

    variables: Variables
    size: int
    number: Expr

    def piece(self, at: Expr, width: int = 1) -> tuple[list[Place], Expr]:
        """The points of a piece, and whether it exists. One that does not repeats the last."""
        pieces, number = extent_of(self.variables) // width, self.number * (self.size // width) + at
        return placed(self.variables, minimum(number, pieces - 1), width), number < pieces


@record
class Point:
    slow: Expr
    fast: Expr
    """Within the tile, like `slow`."""
    place: Place
    slow_exists: Expr
    fast_exists: Expr


def dealt(kernel: Kernel, slow: Side, fast: Side, width: int) -> list[list[Point]]:
    """A thread's pieces of `width` neighbours along `fast`. In a small tile, several threads get the same."""
    pieces, found = fast.size // width, []
    for first in range(0, slow.size * pieces, kernel.threads):
        number = (kernel.thread + first) % (slow.size * pieces)
        line, at = number // pieces, number % pieces
        ((outer,), has_line), (inner, has_piece) = slow.piece(line), fast.piece(at, width)
        found.append(
            [Point(line, at * width + n, outer | own, has_line, has_piece) for n, own in enumerate(inner)]
        )
    return found
