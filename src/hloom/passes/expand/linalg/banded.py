"""Tridiagonal systems by Gaussian elimination with partial pivoting, as LAPACK's `gtsv` solves them.

One loop runs down the rows and one back up. Each trip takes that row of every system and right-hand side.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from hloom.ir import Instruction
from hloom.passes.expand.linalg.arrays import INT, ROWS, Array, Space, where
from hloom.passes.expand.linalg.formulas import first_failure
from hloom.passes.rewriter import Graph, Values


def _eliminated(lower: Array, diagonal: Array, upper: Array, b: Array) -> list[Array]:
    """`info`, the three diagonals of U, and the right-hand sides that go with it."""
    space, size = b.space, b.size[ROWS]
    upper = where(upper.rows < size - 1, upper, 0)

    def step(i: Array, info: Array, *state: Array) -> Sequence[Array]:
        given, (d, u, y), made = state[:4], state[4:7], state[7:]
        below, *rest = (each.line(ROWS, i + 1) for each in given)
        own, other = (d, u, d.like(0), y), (where(i < size - 1, below, 0), *rest)
        stays = d.magnitude >= other[0].magnitude
        pivot, row = ([where(stays, *pair) for pair in zip(*rows)] for rows in ((own, other), (other, own)))
        factor = row[0] / pivot[0]
        left = (x - factor * p for x, p in zip(row[1:], pivot[1:]))
        made = tuple(each.with_line(ROWS, i, p) for each, p in zip(made, pivot))
        return first_failure(info, pivot[0].eq(0), i + 1), *given, *left, *made

    firsts = (each.part(ROWS, 0, 1) for each in (diagonal, upper, b))
    blanks = (space.full(0, b.type, *each.size) for each in (diagonal, upper, lower, b))
    state = space.repeat(size, [space.full(0, INT), lower, diagonal, upper, b, *firsts, *blanks], step)
    return [state[0], *state[-4:]]


def _substituted(diagonal: Array, upper: Array, second: Array, y: Array) -> Array:
    size = y.size[ROWS]

    def step(count: Array, x: Array, near: Array, far: Array, *factors: Array) -> Sequence[Array]:
        i = count.like(size - 1) - count
        d, u, v, own = (each.line(ROWS, i) for each in (*factors, x))
        found = (own - u * near - v * far) / d
        return x.with_line(ROWS, i, found), found, near, *factors

    none = y.space.full(0, y.type, 1, y.size[1])
    return y.space.repeat(size, [y, none, none, diagonal, upper, second], step)[0]


def tridiagonal_solve(graph: Graph, node: Instruction) -> Values:
    """Of the three diagonals and the right-hand sides, none empty: what `gtsv` leaves in them, and `info`."""
    *batch, size, columns = node.operands[3].shape.dims
    space = Space(graph, False, tuple(batch), batch_last=math.prod(batch) >= columns)
    lower, diagonal, upper = (space.take_in(each).transposed for each in node.operands[:3])
    info, d, u, second, y = _eliminated(lower, diagonal, upper, space.take_in(node.operands[3]))
    rows = lower.rows
    below = where((rows > 0) & (rows < size - 1), second.take_rows(rows - 1), lower)
    results = below, d, where(rows < size - 1, u, upper), _substituted(d, u, second, y), info
    return [each.give_out(shape) for each, shape in zip(results, node.shape.leaves())]
