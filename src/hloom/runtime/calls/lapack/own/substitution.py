"""Forward substitution, with the right-hand sides in lanes."""

from __future__ import annotations

from hloom.runtime.calls.lapack.own.vectors import Pointer, VectorWriter
from hloom.runtime.routines.numbers import Number
from hloom.runtime.routines.writer import Variable

UNKNOWNS, VECTORS = 4, 2
"""A tile of this size stays in registers."""


def substitute(
    w: VectorWriter,
    a: Pointer,
    n: Number,
    step: Number,
    is_unit: Number,
    b: Pointer,
    result: Pointer,
    lead: Number,
    rows_left: Number,
    most_rows: Number,
    panel: Pointer,
) -> None:
    """Solves `x a = b` for an upper triangle, or with a `step` of -1 for a lower one from its far end.

    Matrices are column-major. `panel` has room for the rows of one tile, in all columns and `UNKNOWNS` more.
    """
    width, count = VECTORS * w.lanes, rows_left.apply("smin", most_rows)
    offsets = range(0, width, w.lanes)

    def move(target: Pointer, source: Pointer, rows: Number) -> None:
        with w.when(rows < width):
            w.copy(target, source, rows)
        with w.when(rows > width - 1):
            for i in offsets:
                target[i] = source.vector(i)

    w.clear(panel, (n + UNKNOWNS) * width)
    for first in w.range(0, count, width):
        for j in w.range(0, n):
            move(panel + j * width, b + (j * step * lead + first), count - first)
        for j in w.range(0, n, UNKNOWNS):
            # Past the last unknown, a tile reads its coefficients again, for values that nothing uses.
            places = [(j + c).apply("smin", n - 1) * step for c in range(UNKNOWNS)]
            columns = [a + place * n for place in places]
            sums = [[Variable(w.zeros) for _ in offsets] for _ in columns]
            for k in w.range(0, j):
                known = [panel.vector(k * width + i) for i in offsets]
                for column, totals in zip(columns, sums):
                    for x, total in zip(known, totals):
                        total.now = total.now.plus_product(x, column[k * step])
            for c, (place, column) in enumerate(zip(places, columns)):
                pivot = column[place].where(is_unit < 1, 1)
                for part, i in enumerate(offsets):
                    at = (j + c) * width + i
                    panel[at] = x = (panel.vector(at) - sums[c][part].now) / pivot
                    for later, totals in zip(columns[c + 1 :], sums[c + 1 :]):
                        totals[part].now = totals[part].now.plus_product(x, later[place])
        for j in w.range(0, n):
            move(result + (j * step * lead + first), panel + j * width, count - first)
