"""Fourier transforms side by side in vector lanes. All passes over such a tile stay in the nearest caches.

Where memory runs along the transforms and not across them, squares are turned on the way in or out.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from hloom.cpu.schedule.costs import BYTES_A_CYCLE, CACHE_BYTES, Machine
from hloom.cpu.schedule.fourier.prefetch import Stream
from hloom.cpu.schedule.nests import shared_loops
from hloom.cpu.target import Target
from hloom.loops import prim
from hloom.loops.build import assume, const, minimum
from hloom.loops.complexes import Complex
from hloom.loops.functions import extent_of, walk
from hloom.loops.index import Index, flatten, stride_in
from hloom.loops.nodes import Buffer, Expr, counter, integer
from hloom.loops.passes.fourier.sweeps import Scratch, Sink, Source, Sweeps, complex_length, core_length
from hloom.loops.program import Fourier
from hloom.loops.spaces import extent
from hloom.loops.statements import TASK, Compute, Nest, Store, Transpose
from hloom.loops.writer import Writer

MOST_TILE_BYTES = 80 << 10
"""Of each of the two arrays that a tile passes between. They are on the stack."""
MOST_CONVOLVED_BYTES = CACHE_BYTES // 2
"""A convolution that is split passes through memory four times, so its arrays rather leave the stack."""
MOST_RADIX = {16: 10, 32: 16}
"""By the count of registers. A larger butterfly spills as much as it spares."""
WAY_BYTES = 4096
"""Addresses so far apart meet in one set of the nearest cache, so a tile's arrays leave gaps."""
MOST_REPEATED_NODES = 40
"""A longer prologue or epilogue gets a loop of its own, and no copy for each point of a butterfly."""
_CYCLES_A_LEVEL = 2.5
"""For one vector of complex numbers, and each doubling of the length."""


def native_lanes(step: Fourier, target: Target) -> int:
    return target.vector_bytes // step.elements[0].type.bytes


def _lanes(rows: int, native: int) -> int:
    return min(native, 1 << rows.bit_length() - 1)


def vectors_a_row(rows: int, native: int) -> float:
    """The last vector overlaps the one before."""
    return -(-rows // _lanes(rows, native)) / rows


def fits(step: Fourier, target: Target) -> bool:
    most = MOST_TILE_BYTES if core_length(step) == complex_length(step) else MOST_CONVOLVED_BYTES
    return 2 * core_length(step) * target.vector_bytes <= most


def _positions(roots: Sequence[Expr], stores: Sequence[Store] = ()) -> list[Expr]:
    loads = [each.args[0] for each in walk(roots) if each.op is prim.LOAD]
    return loads + [store.position for store in stores]


def _scattered(positions: Sequence[Expr], variable: Expr) -> int:
    """How many of the accesses would be gathers or scatters, with lanes along the variable."""
    return sum(stride_in(each, variable) not in (-1, 0, 1, 2) for each in positions)


def schedule_tiles(step: Fourier, machine: Machine) -> Nest:
    native = native_lanes(step, machine.target)
    positions = _positions(step.expressions, step.stores)
    row = min(
        reversed(step.variables),
        key=lambda each: (
            vectors_a_row(extent(each), native) * (1 + 0.2 * min(_scattered(positions, each), 4))
        ),
        default=None,
    )
    tile = _Tile(step, row, native, machine)
    tile.write_out()
    outer = [tile.number if each is row else each for each in step.variables]
    length = core_length(step)
    cycles = extent_of(outer) * length * (_CYCLES_A_LEVEL * math.log2(2 * length) + len(step.nodes) / 3)
    cycles += sum(b.bytes for b in (*step.reads, *step.writes) if b.bytes > CACHE_BYTES) / BYTES_A_CYCLE
    schedule = f"Fourier transforms of {step.length}, {tile.lanes} side by side"
    return shared_loops(outer, tile.code.body, cycles, schedule, machine)


class _Tile(Sweeps):
    """Its arrays hold a vector of real parts and a vector of imaginary parts for each element."""

    def __init__(self, step: Fourier, row: Expr | None, native: int, machine: Machine) -> None:
        super().__init__(step, MOST_RADIX[machine.target.registers])
        rows = 1 if row is None else extent(row)
        self.row, self.lanes, self.code = row, _lanes(rows, native), Writer()
        self.number = counter("tile", -(-rows // self.lanes))
        self.top = minimum(self.number * self.lanes, rows - self.lanes)
        self.lane = integer(0)
        self.stores: list[Store] = []
        """Of the innermost loop, where they follow all its reads."""
        self.streams: list[list[Stream]] = []
        """What each of the next sweeps prefetches."""
        self.arrays = [Buffer("tile", self.type, 0, "local") for _ in range(2)]
        self.share = integer(0)
        """Where this thread's part of each array begins, in vectors."""
        if 2 * core_length(step) * self.lanes * self.type.bytes > MOST_TILE_BYTES:
            room = self._room(core_length(step), 2)
            size, reason = machine.threads * room * self.lanes, "scratch of a Fourier transform"
            self.arrays = [Buffer("tile", self.type, size, reason=reason) for _ in range(2)]
            self.share = assume(TASK, 0, machine.threads - 1) * room

    def write_out(self) -> None:
        step = self.step
        source = self._prologue()
        self.streams = self._streams()
        roots = [part for store in step.stores for part in (store.position, store.value)]
        is_turned = self._runs_along(_positions(roots, step.stores), step.to)
        if not is_turned and _is_short(roots):
            self.run(source, lambda k, z: self._store(k, z, self.lane))
            return
        result = self.scratch(extent(step.to), len(step.results))
        self.run(source, result.write)
        if is_turned:
            self._turn_out(result.read, _is_short(roots))
            return
        with self.sweep(extent(step.to)) as (k,):
            self._store(k, result.read(k), self.lane)

    def _streams(self) -> list[list[Stream]]:
        """The first pass fetches the next tile's elements, and the second where this one's results go."""
        step, row, top, lanes = self.step, self.row, self.top, self.lanes
        if row is None or core_length(step) <= self.most_radix:
            return []
        loads = [each for each in walk(step.elements) if each.op is prim.LOAD]
        return [
            [Stream(each.buffer, each.args[0], row, top + lanes, lanes, step.along) for each in loads],
            [Stream(each.buffer, each.position, row, top, lanes, step.to) for each in step.stores],
        ]

    def _prologue(self) -> Source:
        step = self.step
        is_turned = self._runs_along(_positions(step.elements), step.along)
        if not is_turned and _is_short(step.elements):
            return lambda j: self._element(j, self.lane)
        signal = self.scratch(extent(step.along), len(step.elements))
        if is_turned:
            self._turn_in(signal.write, _is_short(step.elements))
        else:
            with self.sweep(extent(step.along)) as (j,):
                signal.write(j, self._element(j, self.lane))
        return signal.read

    def _runs_along(self, positions: Sequence[Expr], along: Expr) -> bool:
        if self.row is None or extent(along) < self.lanes:
            return False
        return _scattered(positions, along) < _scattered(positions, self.row)

    def _in_row(self, row: Expr) -> dict[Expr, Expr]:
        return {} if self.row is None else {self.row: self.top + row}

    def _element(self, j: Expr, row: Expr) -> Complex:
        return self.step.element_at(j, self._in_row(row))

    def _store(self, k: Expr, z: Complex, row: Expr) -> None:
        self.stores += self.step.stores_at(k, z, self._in_row(row))

    def _with_gaps(self, vector: Expr) -> Expr:
        way = WAY_BYTES // (self.lanes * self.type.bytes)
        return vector + vector // way * (2 if core_length(self.step) % 32 == 0 else 0)

    def _room(self, length: int, parts: int) -> int:
        return self._with_gaps(integer(length * parts)).number

    def scratch(self, length: int, parts: int = 2) -> Scratch:
        chosen: list[Buffer] = []

        def vectors(at: Expr) -> list[tuple[Buffer, Expr]]:
            first = self.share + self._with_gaps(at * parts)
            return [(chosen[0], first + n) for n in range(parts)]

        def write(at: Expr, z: Complex) -> None:
            if not chosen:  # the array that was not written last
                self.arrays.reverse()
                chosen.append(self.arrays[0])
                chosen[0].size = max(chosen[0].size, self._room(length, parts) * self.lanes)
            self._write(vectors(at), z)

        return Scratch(lambda at: self._read(vectors(at)), write)

    def _read(self, vectors: Sequence[tuple[Buffer, Expr]]) -> Complex:
        parts = [self.code.read(buffer, at * self.lanes + self.lane) for buffer, at in vectors]
        return Complex(*(*parts, const(0, self.type))[:2])

    def _write(self, vectors: Sequence[tuple[Buffer, Expr]], z: Complex) -> None:
        for (buffer, at), part in zip(vectors, (z.real, z.imag)):
            self.stores.append(Store(buffer, at * self.lanes + self.lane, part))

    @contextmanager
    def sweep(self, *extents: int) -> Iterator[Index]:
        with ExitStack() as loops:
            index = tuple(loops.enter_context(self.code.loop("k", 0, each)) for each in extents)
            for stream in self.streams.pop(0) if self.streams else ():
                self.code.body += stream.share(flatten(index, extents), math.prod(extents))
            with self.code.loop("lane", 0, self.lanes, self.lanes) as self.lane:
                yield index
                self.code.body += [*_sums_in_order(self.stores), *self.stores]
                self.stores = []

    def settle(self, z: Complex) -> Complex:
        self.code.body += [Compute(z.real), Compute(z.imag)]
        return z

    def _each_line(self, body: Callable[[Expr], None], unrolled: bool = True) -> None:
        """Of a square. If all its lines are written out, it stays in registers."""
        with self.sweep(1 if unrolled else self.lanes) as (line,):
            for each in map(integer, range(self.lanes)) if unrolled else [line]:
                body(each)

    @contextmanager
    def _squares(self, along: Expr, parts: int) -> Iterator[tuple[Expr, list[Buffer]]]:
        """Where each begins, and a buffer for each part. The last overlaps the one before."""
        with self.code.loop("square", 0, -(-extent(along) // self.lanes)) as number:
            left = minimum(number * self.lanes, extent(along) - self.lanes)
            yield left, [Buffer("square", self.type, self.lanes**2, "local") for _ in range(parts)]

    def _turn(self, squares: Sequence[Buffer]) -> None:
        self.code.body += [Transpose(square, self.lanes) for square in squares]

    def _turn_in(self, sink: Sink, unrolled: bool) -> None:
        with self._squares(self.step.along, len(self.step.elements)) as (left, squares):

            def load(row: Expr) -> None:
                self._write([(each, row) for each in squares], self._element(left + self.lane, row))

            self._each_line(load, unrolled)
            self._turn(squares)
            self._each_line(lambda j: sink(left + j, self._read([(each, j) for each in squares])))

    def _turn_out(self, source: Source, unrolled: bool) -> None:
        with self._squares(self.step.to, len(self.step.results)) as (left, squares):

            def store(row: Expr) -> None:
                self._store(left + self.lane, self._read([(each, row) for each in squares]), row)

            self._each_line(lambda k: self._write([(each, k) for each in squares], source(left + k)))
            self._turn(squares)
            self._each_line(store, unrolled)


def _sums_in_order(stores: Sequence[Store]) -> list[Compute]:
    """As the butterflies made them: each difference beside its sum, which frees both operands at once."""
    nodes = walk(store.value for store in stores)
    sums = [each for each in nodes if each.op in (prim.ADD, prim.SUB) and each.type.is_float]
    return [Compute(each) for each in sorted(sums, key=lambda each: each.serial)]


def _is_short(roots: Sequence[Expr]) -> bool:
    return len(walk(roots)) <= MOST_REPEATED_NODES
