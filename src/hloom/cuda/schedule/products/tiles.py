"""Products and convolutions as tiles in shared memory and in registers, with split-K where results are few.

A block computes slabs of both factors into shared memory, whatever is fused into them, and loads the next
slabs while it multiplies these. Each thread keeps a small tile of sums, and applies the rest of the
map to them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from hloom.cuda.device import FULL, WARP, Device
from hloom.cuda.kernel import Kernel
from hloom.cuda.schedule.staging import Place, Side, dealt
from hloom.cuda.schedule.widths import MOST_NODES, accesses_in, placed
from hloom.loops import prim
from hloom.loops.blocking import MANY_SUMS, UNBLOCKED
from hloom.loops.build import const, minimum, select
from hloom.loops.functions import Folding, extent_of, fold, rewrite, substitute, walk
from hloom.loops.index import flatten, stride_in
from hloom.loops.nodes import Buffer, Expr, counter, variable
from hloom.loops.passes.contractions import Product, as_product
from hloom.loops.program import Map
from hloom.loops.spaces import Variables, extent, power_of_two
from hloom.loops.statements import Store
from hloom.records import record

LEAST_SIDE = 8
LEAST_PRODUCTS = 1 << 18
LONGEST_SIDE = 128
SUM_BYTES = 256
"""What a thread's sums may take of its registers."""
LEAST_BLOCKS = 128
"""Tiles shrink until there are so many, or until they are small."""
LEAST_PART = 128
MOST_STAGED = 12
"""Elements that a thread holds for the next slabs."""


def with_sum(step: Map, total: Expr) -> Map:
    """What the map does with its product, given that in another form."""
    return step.rebuilt(rewrite(step.expressions, lambda old, new: total if old.op is prim.RESULT else new))


@record
class _Shape:
    """A block's tile, a thread's, and how many terms a slab has."""

    rows: int
    columns: int
    own_rows: int
    own_columns: int
    slab: int

    @property
    def threads(self) -> int:
        return self.rows * self.columns // (self.own_rows * self.own_columns)


def _shape_for(batch: int, rows: int, columns: int, depth: int, most: int, threads: int) -> _Shape:
    down, across = (min(power_of_two(each), LONGEST_SIDE) for each in (rows, columns))
    smallest = 16 * threads if depth >= 4 * LEAST_PART else 4 * threads
    while (area := down * across) > most * threads or (
        area > smallest and batch * -(-rows // down) * -(-columns // across) < LEAST_BLOCKS
    ):
        down, across = (down // 2, across) if down > across else (down, across // 2)
    own = min(max(area // threads, 4), area // WARP)
    own_columns, slab = 8 if own == 64 else 4 if own >= 16 else 2, min(power_of_two(depth), WARP)
    while slab > 8 and (down + across) * slab > MOST_STAGED * area // own:
        slab //= 2
    return _Shape(down, across, own // own_columns, own_columns, slab)


def schedule_tiles(step: Map, device: Device) -> list[Kernel | Map] | None:
    if device.resident or not (product := as_product(step)):
        return None
    sides = product.rows(step.variables), product.columns(step.variables), product.depth
    (rows, columns, depth), results = map(extent_of, sides), extent_of(step.variables)
    if min(rows, columns, depth) < LEAST_SIDE or results * depth < LEAST_PRODUCTS:
        return None
    type, combiner, batch = product.sum.type, product.sum.folding.combiner, results // (rows * columns)
    is_blocked = combiner.blocking is not UNBLOCKED and depth > MANY_SUMS.longest
    # A costly factor is computed once for each element that a thread stages, which takes registers too.
    halved = is_blocked or len(walk([product.left, product.right])) * MOST_STAGED > MOST_NODES
    most = max(SUM_BYTES // max(type.bytes, 4) // (1 + halved), 4)
    shape = _shape_for(batch, rows, columns, depth, most, device.threads)
    threads = batch * -(-rows // shape.rows) * -(-columns // shape.columns) * shape.threads
    parts = max(min(FULL // 2 // threads, depth // LEAST_PART), 1)
    if is_blocked:
        parts = max(parts, -(-depth // (MANY_SUMS.terms * MANY_SUMS.blocks)))
    slabs = -(-depth // (parts * shape.slab))
    part, name = counter("part", -(-depth // (slabs * shape.slab))), variable("sum", type)
    rest = with_sum(step, name)
    if not part.free and len(rest.nodes) * shape.own_rows * shape.own_columns <= 2 * MOST_NODES:
        whole = rest.rebuilt(substitute(rest.expressions, {name: _started(product, name)}))
        return [_Tiles(product, step.variables, shape, part, slabs, is_blocked).finished(whole, name)]
    space = (part, *step.variables)
    position = flatten(space, [*map(extent, space)])
    sums = Buffer("partial", type, extent_of(space), reason="a product, in parts")
    first = _Tiles(product, step.variables, shape, part, slabs, is_blocked)
    (total,) = fold(Folding((part,), combiner), product.sum.initial, [sums[position]])
    return [first.finished(Map(space, (Store(sums, position, name),)), name), with_sum(step, total)]


def _started(product: Product, total: Expr) -> Expr:
    return product.sum.folding.combiner.of(product.sum.initial, [(total,)])[0]


def _bytes_along(factor: Expr, along: Expr) -> int:
    accesses = accesses_in(walk([factor]))
    return sum(buffer.bytes for buffer, at in accesses if stride_in(at, along) in (1, -1))


class _Slab:
    """What a block has of one factor, term by term."""

    def __init__(
        self, kernel: Kernel, factor: Expr, side: Side, depth: Variables, slab: int, zero: Expr
    ) -> None:
        self._kernel, self._factor, self._side, self._depth, self._slab = kernel, factor, side, depth, slab
        self._zero = zero
        self._pitch = side.size + 4  # spreads the terms of one row over the banks
        self._shared = Buffer("slab", factor.type, slab * self._pitch, "shared")
        self._by_terms = _bytes_along(factor, depth[-1]) > _bytes_along(factor, side.variables[-1])

    def fetched(self, number: Expr) -> list[tuple[Expr, Expr]]:
        """This thread's elements of a slab, each with its position in shared memory."""
        terms, side, threads = Side(self._depth, self._slab, number), self._side, self._kernel.threads
        slow, fast = (side, terms) if self._by_terms else (terms, side)
        width = math.gcd(4, extent(fast.variables[-1]), max(side.size * terms.size // threads, 1))
        found = []
        for point in (each for piece in dealt(self._kernel, slow, fast, width) for each in piece):
            at, term = (point.slow, point.fast) if self._by_terms else (point.fast, point.slow)
            exists = point.fast_exists if self._by_terms else point.slow_exists
            value = select(exists, substitute([self._factor], point.place)[0], self._zero)
            found.append((term * self._pitch + at, value))
        return found

    def put(self, positions: Sequence[Expr], values: Sequence[Expr]) -> None:
        self._kernel.add(*(Store(self._shared, at, value) for at, value in zip(positions, values)))

    def read(self, term: int, places: Sequence[Expr]) -> list[Expr]:
        return [self._kernel.read(self._shared, term * self._pitch + at) for at in places]


def _spaced(lane: Expr, lanes: int, own: int) -> list[Expr]:
    """A thread's places along a side, in fours, so that neighbours read neighbouring vectors."""
    width = min(own, 4)
    return [(n // width * lanes + lane) * width + n % width for n in range(own)]


class _Tiles:
    def __init__(
        self, product: Product, variables: Variables, shape: _Shape, part: Expr, slabs: int, is_blocked: bool
    ) -> None:
        rows = tuple(sorted(product.rows(variables), key=lambda each: _bytes_along(product.left, each)))
        columns = tuple(product.columns(variables))
        batch = tuple(each for each in (part, *variables) if each.free and each not in {*rows, *columns})
        band = counter("band", -(-extent_of(rows) // shape.rows))
        tile = counter("tile", -(-extent_of(columns) // shape.columns))
        name = f"tiles of {shape.rows} by {shape.columns}, {shape.own_rows} by {shape.own_columns} a thread"
        space = (*batch, band, tile)
        self._kernel = kernel = Kernel(
            name + f", in {extent(part)} parts" * bool(part.free), shape.threads, extent_of(space)
        )
        (place,) = placed(space, kernel.block)
        self._product, self._shape, self._outer = product, shape, {each: place[each] for each in batch}
        self._sides = Side(rows, shape.rows, place[band]), Side(columns, shape.columns, place[tile])
        lanes = shape.columns // shape.own_columns
        self._places = (
            _spaced(kernel.thread // lanes, shape.rows // shape.own_rows, shape.own_rows),
            _spaced(kernel.thread % lanes, lanes, shape.own_columns),
        )
        # Terms past the end are -0, which changes no sum.
        factors, zeros = substitute([product.left, product.right], self._outer), (-0.0, 0.0)
        self._slabs = [
            _Slab(kernel, factor, side, product.depth, shape.slab, const(zero, factor.type))
            for factor, side, zero in zip(factors, self._sides, zeros)
        ]
        self._sums = self._summed(self._outer.get(part, part) * slabs, slabs, is_blocked)

    def _summed(self, first: Expr, slabs: int, is_blocked: bool) -> Sequence[Expr]:
        kernel, shape = self._kernel, self._shape
        zeros = [*(self._product.sum.folding.combiner.identity or ())] * (shape.own_rows * shape.own_columns)
        positions, values = zip(*(zip(*each.fetched(first)) for each in self._slabs))
        ahead = [kernel.cells("ahead", each) for each in values]

        def run(start: Expr | int, stop: Expr | int) -> Sequence[Expr]:
            sums = kernel.cells("sum", zeros)
            with kernel.loop(start, stop) as turn:
                for slab, at, cells in zip(self._slabs, positions, ahead):
                    slab.put(at, cells.get())
                kernel.barrier()
                following = first + minimum(turn + 1, slabs - 1)
                for slab, cells in zip(self._slabs, ahead if slabs > 1 else ()):
                    cells.set([value for _, value in slab.fetched(following)])
                for term in range(shape.slab):
                    sums.set(self._advanced(sums.get(), term))
                kernel.barrier()
            return sums.get()

        if not is_blocked or slabs * shape.slab <= MANY_SUMS.longest:
            return run(0, slabs)
        totals, size = kernel.cells("total", zeros), MANY_SUMS.terms // shape.slab
        with kernel.loop(0, slabs, size) as start:
            block = run(start, minimum(start + size, slabs))
            totals.set([a + b for a, b in zip(totals.get(), block)])
        return totals.get()

    def _advanced(self, sums: Sequence[Expr], term: int) -> list[Expr]:
        left, right = (slab.read(term, places) for slab, places in zip(self._slabs, self._places))
        pairs = ((a, b) for a in left for b in right)
        return [self._product.multiply_add(total, a, b) for total, (a, b) in zip(sums, pairs)]

    def finished(self, rest: Map, name: Expr) -> Kernel:
        """Does the stores of a map in which `name` stands for the sum."""
        kernel, (rows, columns), own = self._kernel, self._sides, self._shape.own_columns
        width = math.gcd(own, 4, extent(columns.variables[-1]))
        for n, at in enumerate(self._places[0]):
            (row,), has_row = rows.piece(at)
            for start in range(0, own, width):
                points, has_columns = columns.piece(self._places[1][start] // width, width)
                places: list[Place] = [
                    self._outer | row | point | {name: total}
                    for point, total in zip(points, self._sums[n * own + start :])
                ]
                with kernel.when(has_row & has_columns):
                    kernel.add(
                        *rest.stores_with([x for at in places for x in substitute(rest.expressions, at)])
                    )
        return kernel
