"""Non-temporal stores, for arrays that will have left the caches before anything reads them.

An ordinary store first fetches its cache line, which is a third of a copy's traffic. Kernels of the same
stage that read such an array get a tile-sized copy of their own, which is written along with it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from hloom.cpu.schedule.costs import CACHE_BYTES, SHARED_CACHE_BYTES, Machine
from hloom.cpu.tiling.kernels import Kernel, Usage
from hloom.cpu.tiling.stages import Stage
from hloom.loops.index import stride_in
from hloom.loops.nodes import Buffer, Expr
from hloom.loops.program import Program
from hloom.loops.spaces import Variables, extent
from hloom.loops.statements import Block, For, Statement, Store, statements_in

LEAST_RUN_BYTES = 4096
"""The ends of a run share cache lines with other stores, and such lines go to memory slowly."""
LEAST_VECTOR_BYTES = 16
LEAST_SHARE = 16
"""The kernel that fills an array must do so many times the work of those that then update it."""


def bypass_caches(stage: Stage, program: Program, uses: Counter[Buffer], machine: Machine) -> None:
    """`uses` counts the program's kernels that touch each buffer."""
    if machine.footprint <= SHARED_CACHE_BYTES:
        return
    for buffer in stage.buffers:
        if buffer.bytes < CACHE_BYTES // 4 or buffer in stage.shrunk:
            continue
        first, *others = (each for each in stage.kernels if buffer in each.positions)
        is_done = buffer.kind == "result" and uses[buffer] == 1 + len(others) and _has_large_results(program)
        if not is_done and (others or buffer.bytes <= SHARED_CACHE_BYTES):
            continue
        if first.only_fills or not (stream := _only_stream(first, buffer)):
            continue
        if not others:
            _bypass(first, stream)
        elif buffer in stage.streamed and _can_share_a_copy(first, others, buffer):
            _write_through(stage, buffer, first)
        else:
            continue
        stage.streamed = [each for each in stage.streamed if each is not buffer]


def _has_large_results(program: Program) -> bool:
    """Few would still be in the cache for the caller."""
    return sum(each.bytes for each in program.results if each.kind == "result") > SHARED_CACHE_BYTES // 4


def _only_stream(kernel: Kernel, buffer: Buffer) -> Store | None:
    """The store by which the kernel writes the buffer line after line, if it touches it in no other way."""
    if len(kernel.positions[buffer]) > 1:
        return None
    return next((each for each in _streams(kernel.nest.body) if kernel.home(each.buffer) is buffer), None)


def _streams(block: Block, outer: Variables = ()) -> Iterator[Store]:
    for loop in block:
        if not isinstance(loop, For):
            continue
        order = (*outer, loop.variable)
        if loop.lanes == 1:
            yield from _streams(loop.body, order)
        elif loop.variable.lo == 0 and (loop.whole or not outer):  # so vectors are aligned if the buffer is
            for each in loop.body:
                if isinstance(each, Store) and _is_long_and_wide(each, order, loop.lanes):
                    yield each


def _is_long_and_wide(store: Store, order: Variables, lanes: int) -> bool:
    size = store.buffer.type.bytes
    return lanes * size >= LEAST_VECTOR_BYTES and _run(store.position, order) * size >= LEAST_RUN_BYTES


def _run(position: Expr, order: Variables) -> int:
    """How many neighbouring elements the inner loops visit in turn."""
    run = 1
    for each in reversed(order):
        if stride_in(position, each) != run:
            break
        run *= extent(each)
    return run if run >= extent(order[-1]) else 0


def _can_share_a_copy(first: Kernel, others: Sequence[Kernel], buffer: Buffer) -> bool:
    writers = [each for each in others if buffer in each.writes]
    return sum(each.nest.cycles for each in writers) * LEAST_SHARE <= first.nest.cycles and all(
        isinstance(s, For | Store) for each in writers for s in statements_in(each.nest.body)
    )


def _bypass(kernel: Kernel, stream: Store) -> None:
    body = _with_stores(kernel.nest.body, lambda s: [replace(s, bypasses=True) if s is stream else s])
    kernel.nest = replace(kernel.nest, body=body)


def _write_through(stage: Stage, buffer: Buffer, first: Kernel) -> None:
    copy = Buffer(buffer.name, buffer.type, buffer.size, reason="a tile of a result that bypasses the caches")

    def on_copy(kernel: Kernel) -> Kernel:
        original = buffer.twin(buffer.name)

        def home(named: Buffer) -> Buffer:
            return (
                buffer if named is original else copy if kernel.home(named) is buffer else kernel.home(named)
            )

        def twice(store: Store) -> list[Store]:
            through = replace(store, buffer=original, bypasses=kernel is first)
            return [store, through] if home(store.buffer) is copy else [store]

        return Kernel(
            Usage(replace(kernel.nest, body=_with_stores(kernel.nest.body, twice))), kernel.step, home
        )

    stage.kernels = [on_copy(each) if buffer in each.positions else each for each in stage.kernels]
    stage.shrunk.add(copy)


def _with_stores(block: Block, change: Callable[[Store], Sequence[Store]]) -> Block:
    """Changes those that stand in nothing but loops."""
    made: list[Statement] = []
    for each in block:
        if isinstance(each, For):
            made.append(replace(each, body=_with_stores(each.body, change)))
        else:
            made += change(each) if isinstance(each, Store) else [each]
    return made
