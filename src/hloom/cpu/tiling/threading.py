"""How many threads share each stage, and how large its tiles are."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from hloom.backend.items import Branching, Item
from hloom.cpu.schedule.costs import CACHE_BYTES, Machine
from hloom.cpu.tiling.bypass import bypass_caches
from hloom.cpu.tiling.grouping import group, touched_by
from hloom.cpu.tiling.prefetch import Hinted, fetch_ahead
from hloom.cpu.tiling.stages import Stage
from hloom.loops.nodes import Buffer
from hloom.loops.program import Program, steps_in, trips_of

TILE_BYTES = 96 << 10
SLEEPING_CYCLES = 500_000
"""Threads fall asleep during so much work that they have no part in..."""
WAKING_CYCLES = 250_000
"""...and then a program with less than this to share does not wake them."""
HANDED_BYTES_A_CYCLE = 4
"""A stage in a loop is not shared if it takes over more than this from stages that one thread runs."""
MOST_LOADED_WHOLE = 1024
"""A buffer of up to so many bytes may be taken into registers, so it cannot shrink to a tile."""
CLAIM_CYCLES = 40_000
CLAIMS_A_TASK = 16
LEAST_STRIP_BYTES = 8 << 10


def build_stages(program: Program, machine: Machine) -> Iterator[Item[Stage]]:
    """Gives each item as soon as no later one can change it."""
    uses = Counter(buffer for step in steps_in(program.steps) for buffer in touched_by(step, program))
    waiting: list[Item[Stage]] = []
    settled = partial(_settled, program=program, machine=machine, uses=uses, hinted={})
    shared_cycles = serial_cycles = 0
    for item in group(program.steps, program, machine, uses):
        waiting.append(item)
        for stage, own in _stages_in([item], machine):
            if own.shares(stage.cycles):
                shared_cycles += stage.cycles * own.runs
            else:
                serial_cycles += stage.cycles * own.runs
        if shared_cycles >= WAKING_CYCLES:
            yield from (settled(each, alone=False) for each in waiting)
            waiting.clear()
    yield from (settled(each, alone=serial_cycles > SLEEPING_CYCLES) for each in waiting)


def _settled(
    item: Item[Stage], program: Program, machine: Machine, uses: Counter[Buffer], hinted: Hinted, alone: bool
) -> Item[Stage]:
    stages = list(_stages_in([item], machine))
    serial = (stage for stage, own in stages if own.runs > 1 and not own.shares(stage.cycles))
    in_one_cache = {buffer for stage in serial for kernel in stage.kernels for buffer in kernel.writes}
    bouncing = _bouncing([stage for stage, own in stages if own.runs > 1])
    for stage, own in stages:
        small = (each for each in stage.buffers if each.bytes < CACHE_BYTES)
        handed = sum(each.bytes * (2 if each in bouncing else each in in_one_cache) for each in small)
        stays = alone or (own.runs > 1 and handed > HANDED_BYTES_A_CYCLE * stage.cycles)
        _settle(stage, uses, replace(own, threads=1) if stays else own)
        if machine.target.is_x86:  # Arm's processors notice a stream by themselves
            bypass_caches(stage, program, uses, machine)
        fetch_ahead(stage, hinted)
    return item


def _bouncing(stages: Sequence[Stage]) -> set[Buffer]:
    """What a loop changes, and a light stage would share by columns. It would change cores twice a trip."""
    changed = {buffer for stage in stages for kernel in stage.kernels for buffer in kernel.writes}
    return {
        buffer
        for stage in stages
        for kernel in stage.kernels
        for buffer in changed.intersection(kernel.positions)
        if buffer.bytes > HANDED_BYTES_A_CYCLE * stage.cycles and kernel.cut_row(buffer)
    }


def _stages_in(items: Sequence[Item[Stage]], machine: Machine) -> Iterator[tuple[Stage, Machine]]:
    for item in items:
        if isinstance(item, Stage):
            yield item, machine
        elif isinstance(item, Branching):
            for block in item.blocks:
                yield from _stages_in(block, replace(machine, runs=machine.runs * trips_of(item.step)))


def _most_strips(stage: Stage) -> Iterator[int]:
    """Tiles that take a piece of every row of a large array must be wide enough for memory to stream."""
    for kernel in stage.kernels:
        for buffer in kernel.positions:
            if buffer.bytes > CACHE_BYTES and (row := kernel.cut_row(buffer)):
                yield max(row * buffer.type.bytes // LEAST_STRIP_BYTES, stage.tasks)


def _settle(stage: Stage, uses: Counter[Buffer], machine: Machine) -> None:
    if stage.grains > 1 and machine.shares(stage.cycles):
        stage.tasks = min(machine.threads, -(-stage.grains // stage.align))
    if any(kernel.nest.rescans for kernel in stage.kernels):
        return
    claims = min(stage.cycles // CLAIM_CYCLES, CLAIMS_A_TASK * stage.tasks, *_most_strips(stage))
    stage.steals = (
        stage.tasks > 1 and claims >= 2 * stage.tasks and all(k.is_anonymous for k in stage.kernels)
    )
    most = -(-stage.grains // (claims if stage.steals else stage.tasks))
    if len(stage.kernels) == 1:
        stage.tile = -(-most // stage.align) * stage.align * stage.steals
        return
    local = [
        buffer
        for buffer in stage.buffers
        if all(
            kernel.is_local(buffer, stage.grains) for kernel in stage.kernels if buffer in kernel.positions
        )
    ]
    grain_bytes = sum(buffer.bytes for buffer in local) / stage.grains
    stage.tile = max(min(int(TILE_BYTES / max(grain_bytes, 1)), most) // stage.align, 1) * stage.align
    inside = Counter(buffer for kernel in stage.kernels for buffer in kernel.positions)
    own = (buffer for buffer in local if buffer.kind == "temporary" and uses[buffer] == inside[buffer])
    stage.shrunk = {buffer for buffer in own if buffer.bytes > MOST_LOADED_WHOLE}
    stage.streamed = [buffer for buffer in local if buffer not in stage.shrunk]
