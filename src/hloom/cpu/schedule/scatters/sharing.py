"""The schedule of a scatter: how threads share its updates without atomics.

Each element gets its updates in index order, except in private copies, sorted segments and runs. Those need
a combiner with an identity, which only a reorderable one has.
"""

from __future__ import annotations

from dataclasses import replace

from hloom.cpu.schedule.costs import BYTES_A_CYCLE, CACHE_BYTES, PREFETCH_ROWS, Estimate, Machine
from hloom.cpu.schedule.nests import is_balanced, loops
from hloom.cpu.schedule.prefetch import prefetch_rows, unchecked
from hloom.cpu.schedule.scatters.few_slots import as_folds
from hloom.cpu.schedule.scatters.runs import any_updates, sorted_updates
from hloom.cpu.schedule.scatters.segments import schedule_segments
from hloom.cpu.schedule.scatters.updates import Scatter, arrange, with_updates_turned, with_whole_rows
from hloom.loops.build import assume, cast, minimum, select
from hloom.loops.functions import Folding, extent_of, fold, substitute, walk
from hloom.loops.nodes import INDEX, Buffer, Expr, Type, counter, integer, variable
from hloom.loops.program import Accumulate, Map
from hloom.loops.spaces import Variables, extent, fuse
from hloom.loops.statements import (
    FIRST,
    LAST,
    TASK,
    Append,
    Block,
    For,
    Nest,
    Prefetch,
    Read,
    Statement,
    Store,
    While,
)

UPDATE_CYCLES = 2.5
LEAST_PIECE_BYTES = 4096
"""Memory delivers shorter pieces of rows slowly."""
CHUNK = 1024
"""An owner picks its updates from so many at a time."""


def schedule_scatter(step: Accumulate, machine: Machine) -> list[Map | Nest]:
    if folds := as_folds(step, machine.target):
        return [folds]
    step = with_whole_rows(step)
    if turned := with_updates_turned(step):
        return [*turned[0], *schedule_scatter(turned[1], machine)]
    scatter, key, disjoint = arrange(step, machine)
    roots, size, threads = scatter.roots(), step.buffers[0].size, machine.threads
    estimate = Estimate(walk(roots), (), scatter.lanes, scatter.outer)
    count = extent_of(step.variables) * len(step.changes)
    along = scatter.vector if scatter.row is None else scatter.row
    cycles = estimate.cycles(frozenset([] if along is None else [along])) + estimate.bytes / BYTES_A_CYCLE
    cycles += UPDATE_CYCLES * count / (1 if scatter.row is None else min(scatter.lanes, 8))
    output_bytes = sum(buffer.bytes for buffer in step.buffers)
    if sorted_once := schedule_segments(scatter, cycles, machine):
        return sorted_once
    if not machine.shares(cycles):
        return [_nest(scatter, None, cycles, "one thread")]
    for unit in scatter.outer:
        if unit in disjoint and is_balanced(
            extent(unit) // (scatter.lanes if unit is scatter.vector else 1), threads
        ):
            return [_nest(scatter, unit, cycles, "threads take updates that cannot meet")]
    if (
        (row := scatter.row) is not None
        and row in disjoint
        and extent(row) * step.buffers[0].type.bytes >= LEAST_PIECE_BYTES * threads
    ):
        return [_nest(scatter, scatter.row, cycles, "threads take pieces of the rows")]
    positions = tuple(each for each in scatter.outer if each not in step.window)
    has_owner = (
        key is not None and positions == scatter.outer[: len(positions)] != () and step.rows >= threads
    )
    if has_owner and key is not None and step.is_sorted and len(positions) == 1:
        return [_by_sorted_runs(scatter, key, step.rows, cycles, machine)]
    small = output_bytes <= (CACHE_BYTES // 4 if has_owner and scatter.row is not None else 4 * CACHE_BYTES)
    if step.combiner.identity and small and 2 * threads * size <= count and scatter.outer:
        return _with_private_copies(scatter, cycles, threads)
    if has_owner and key is not None and scatter.row is not None and extent_of(positions) < 1 << 31:
        return [_by_owner(scatter, positions, key, step.rows, cycles, machine)]
    if has_owner and key is not None and output_bytes > CACHE_BYTES:
        body = any_updates(scatter.only_owned(key), None)
        return [_owning(body, scatter, step.rows, cycles, _OWNERS, rescans=True)]
    return [_nest(scatter, None, cycles, "one thread, to keep the order of the updates")]


_OWNERS = "each thread owns a range of output rows"


def _nest(scatter: Scatter, unit: Expr | None, cycles: float, threads: str) -> Nest:
    units, align = (
        1 if unit is None else extent(unit),
        scatter.lanes if unit in (scatter.vector, scatter.row) else 1,
    )
    body = any_updates(scatter, unit)
    return Nest(body, units, int(cycles), align, scatter.describe(threads), unit)


def _owning(body: Block, scatter: Scatter, rows: int, cycles: float, threads: str, rescans: bool) -> Nest:
    return Nest(
        body, rows, int(cycles), 1, scatter.describe(threads), counter("row", rows), scatter.buffers, rescans
    )


def _with_private_copies(scatter: Scatter, cycles: float, threads: int) -> list[Map | Nest]:
    assert scatter.combiner.identity
    size = scatter.buffers[0].size
    pitch = size + -size % 32  # keeps the copies out of each other's cache lines
    reason = "a private copy of a scatter's output for each thread"
    copies = tuple(
        Buffer(buffer.name, buffer.type, threads * pitch, reason=reason) for buffer in scatter.buffers
    )
    everywhere, at = counter("i", threads * pitch), counter("i", size)
    clear = Map(
        (everywhere,), tuple(Store(c, everywhere, zero) for c, zero in zip(copies, scatter.combiner.identity))
    )
    offset = assume(TASK, 0, threads - 1) * pitch
    changes = tuple(replace(each, position=each.position + offset) for each in scatter.changes)
    unit = next((each for each in scatter.outer if extent(each) >= 4 * threads), scatter.outer[0])
    private = replace(scatter, buffers=copies, changes=changes)
    apply = _nest(private, unit, cycles, "a private copy for each thread")
    task = counter("task", threads)
    parts = [copy[task * pitch + at] for copy in copies]
    totals = fold(Folding((task,), scatter.combiner), [buffer[at] for buffer in scatter.buffers], parts)
    stores = tuple(Store(buffer, at, total) for buffer, total in zip(scatter.buffers, totals))
    return [clear, apply, Map((at,) if at.free else (), stores, partial=True)]


def _first_at_least(key: Expr, position: Expr, bound: Expr) -> tuple[Block, Expr]:
    """A binary search for the first position whose key is at least `bound`."""
    cells, limits = [Buffer(name, INDEX, 1, "local") for name in ("low", "high")], (0, extent(position))
    low, high, found = (variable(name, INDEX, limits) for name in ("low", "high", "found"))
    middle, zero = (low + high) // 2, integer(0)
    below = substitute([key], {position: assume(middle, 0, position.hi)})[0] < bound
    narrow = [
        Store(cells[0], zero, select(below, middle + 1, low)),
        Store(cells[1], zero, select(below, high, middle)),
    ]
    search: Statement = While([Read(low, cells[0], zero), Read(high, cells[1], zero)], low < high, narrow)
    start = [Store(cells[0], zero, zero), Store(cells[1], zero, integer(limits[1]))]
    return [*start, search, Read(found, cells[0], zero)], found


def _by_sorted_runs(scatter: Scatter, key: Expr, rows: int, cycles: float, machine: Machine) -> Nest:
    if scatter.vector is not None and machine.target.vector_bytes == 16:  # more lanes of indices would spill
        scatter = replace(scatter, lanes=min(scatter.lanes, 8))
    position = scatter.outer[0]
    (find_start, start), (find_stop, stop) = (
        _first_at_least(key, position, bound) for bound in (FIRST, LAST)
    )
    fetching = scatter.only_owned(key).prefetched()[0]
    run = sorted_updates(fetching, start, stop, machine)
    threads = "each thread finds the run of sorted indices for its output rows"
    return _owning([*find_start, *find_stop, *run], scatter, rows, cycles, threads, rescans=False)


def _by_owner(
    scatter: Scatter, positions: Variables, key: Expr, rows: int, cycles: float, machine: Machine
) -> Nest:
    """Picks this thread's updates from a chunk without branching, then applies them, fetching ahead."""
    assert scatter.row is not None
    whole, values = fuse(positions)
    key, *roots = substitute([key, *scatter.roots()], values)
    count, lanes = extent(whole), machine.target.vector_bytes // 4
    kept = Buffer("kept", Type.I32, CHUNK + lanes + PREFETCH_ROWS, "local")
    tally, zero = Buffer("count", INDEX, 1, "local"), integer(0)
    chunk, total, slot = (
        counter("chunk", -(-count // CHUNK)),
        variable("count", INDEX, (0, CHUNK)),
        counter("n", CHUNK),
    )
    now, soon = (variable(name, INDEX, (0, count - 1)) for name in ("now", "soon"))
    pick = Append(kept, tally, cast(whole, Type.I32), scatter.owns(key))

    def ahead(position: Expr, step: Expr) -> Expr:
        return substitute([position], {whole: soon})[0]

    inner = scatter.outer[len(positions) :]
    hints = [Prefetch(buffer, unchecked(ahead(roots[0], whole))) for buffer in scatter.buffers]
    fetching = prefetch_rows(tuple(roots), (whole,), [scatter.row], ahead)
    mine = scatter.with_roots(substitute(fetching, {whole: now}))
    apply = [Read(now, kept, slot), Read(soon, kept, minimum(slot + PREFETCH_ROWS // 2, total - 1))]
    body: Block = [
        Store(tally, zero, zero),
        For(whole, chunk * CHUNK, minimum(chunk * CHUNK + CHUNK, count), [pick], lanes, count % lanes == 0),
        Read(total, tally, zero),
        For(slot, zero, total, [*apply, *loops(inner, mine.updates(hints), None)]),
    ]
    return _owning(
        loops((chunk,) if chunk.free else (), body, None), scatter, rows, cycles, _OWNERS, rescans=True
    )
