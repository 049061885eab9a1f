"""Groups neighbouring nests into stages (loop tiling and fusion), and moves packing out of loops."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache

from hloom.backend.items import Branching, Item
from hloom.cpu.schedule.costs import CACHE_BYTES, THREADED_CYCLES, Machine
from hloom.cpu.schedule.nests import is_balanced
from hloom.cpu.schedule.repeats import Scheduler
from hloom.cpu.tiling.kernels import Kernel, Usage
from hloom.cpu.tiling.preparation import Level, outermost_place, prepare
from hloom.cpu.tiling.stages import Stage, alignment
from hloom.loops.nodes import Buffer
from hloom.loops.program import Control, External, Loop, Program, Step, Swap, steps_in, trips_of

LOOK_BACK = 6
MOST_KERNELS = 24


def touched_by(step: Step, program: Program) -> set[Buffer]:
    return set(map(program.home, (*step.reads, *step.writes, *step.updates)))


def group(
    steps: Sequence[Step],
    program: Program,
    machine: Machine,
    uses: Counter[Buffer],
    levels: Sequence[Level] = (),
) -> Iterator[Item[Stage]]:
    """Gives each item once no more kernels can join it.

    `uses` counts the steps that touch each buffer, and a step's kernels take its place there. `levels` are
    the blocks that the steps stand in, outermost first.
    """
    items: list[Item[Stage]] = []
    schedule, usage_of = Scheduler(machine, program.home), cache(Usage)
    for step in steps:
        if isinstance(step, Control):
            items.append(_branching(step, program, machine, uses, levels, items))
        elif isinstance(step, External | Swap):
            items.append(step)
        else:
            made: dict[Buffer, int] = {}
            uses.subtract(touched_by(step, program))
            nests, home = schedule(step)
            for nest in nests:
                kernel = Kernel(usage_of(nest), step, home)
                uses.update(kernel.positions.keys())
                depth = outermost_place(kernel, levels, made)
                made |= dict.fromkeys(kernel.writes, depth)
                if depth < len(levels):
                    prepare(kernel, levels, depth, program)
                else:
                    _place(kernel, items, machine)
        yield from items[:-LOOK_BACK]
        del items[:-LOOK_BACK]
    yield from items


def _branching(
    step: Control,
    program: Program,
    machine: Machine,
    uses: Counter[Buffer],
    levels: Sequence[Level],
    before: list[Item[Stage]],
) -> Branching[Stage]:
    inside, is_sure = machine.outside_loops, [False] * len(step.blocks)
    if isinstance(step, Loop):
        trips = trips_of(step)
        inside = replace(machine, changing=_written_by(step, program), trips=trips, runs=machine.runs * trips)
        is_sure = [True, bool(step.trips)]
    blocks = []
    for block, sure in zip(step.blocks, is_sure):
        level = Level(before, inside.changing, sure)
        items = list(group(block, program, inside, uses, [*levels, level]))
        blocks.append(level.first + items)
    return Branching(step, blocks)


def _written_by(loop: Loop, program: Program) -> Callable[[Buffer], bool]:
    steps = list(steps_in([loop]))
    written = {program.home(buffer) for step in steps for buffer in (*step.writes, *step.updates)}
    written |= {program.home(step.inputs[0]) for step in steps if isinstance(step, Swap)}
    return lambda buffer: program.home(buffer) in written


def _place(kernel: Kernel, items: list[Item[Stage]], machine: Machine) -> None:
    """Adds the kernel to a recent stage that it shares data with, or else to a new one."""
    recent = list(itertools.takewhile(lambda item: isinstance(item, Stage), reversed(items[-LOOK_BACK:])))
    stages = [each for each in recent if isinstance(each, Stage) and kernel.nest.unit is not None]
    # A fill can run at any time before its buffer is next touched: first of all, or with this kernel.
    fills = [
        stage
        for n, stage in enumerate(stages)
        if stage.is_fill
        and kernel.conflicts(stage.kernels[0])
        and not any(stage.kernels[0].conflicts(other) for later in stages[:n] for other in later.kernels)
    ]
    if _follow_large_array(kernel, stages, items, machine):
        return
    passed: list[Kernel] = []
    for stage in stages:
        if stage in fills:
            continue
        if grains := _joint_grains(stage, kernel, machine):
            late = [fill for fill in fills if stages.index(fill) < stages.index(stage)]
            if not any(fill.kernels[0].conflicts(other) for fill in late for other in passed + stage.kernels):
                stage.kernels.append(kernel)
                stage.grains = grains
                _move_before(items, late, stage)
                return
        if any(kernel.conflicts(other) for other in stage.kernels):
            break
        passed += stage.kernels
    stage = Stage([kernel], kernel.nest.units)
    for fill in fills:
        if len(stage.kernels) == 1 and (grains := _joint_grains(fill, kernel, machine)):
            stage = Stage([*fill.kernels, kernel], grains)
            _move_before(items, [fill], None)
    items.append(stage)


def _follow_large_array(
    kernel: Kernel, stages: list[Stage], items: list[Item[Stage]], machine: Machine
) -> bool:
    """Joins the stage that writes the kernel's largest operand, if that is not the latest of the `stages`.

    Where the kernel must wait for later stages, that one waits with it.
    """
    largest = max(kernel.positions, key=lambda each: each.bytes, default=None)
    at = next((n for n, s in enumerate(stages) if any(largest in each.writes for each in s.kernels)), 0)
    if not at or not largest or largest.bytes < CACHE_BYTES // 2 or stages[at].is_fill:
        return False
    stage, later = stages[at], [each for passed in stages[:at] for each in passed.kernels]
    is_held = any(kernel.conflicts(each) for each in later)
    if is_held and any(own.conflicts(each) for own in stage.kernels for each in later):
        return False
    if not (grains := _joint_grains(stage, kernel, machine)):
        return False
    stage.kernels.append(kernel)
    stage.grains = grains
    if is_held:
        items.append(items.pop(-1 - at))
    return True


def _move_before(items: list[Item[Stage]], moved: list[Stage], anchor: Stage | None) -> None:
    """Among the most recent items. With no anchor, removes them."""
    recent = [item for item in items[-LOOK_BACK:] if item not in moved]
    if anchor:
        recent[recent.index(anchor) : recent.index(anchor)] = moved
    items[-LOOK_BACK:] = recent


def _is_coarse(kernel: Kernel, grains: int) -> bool:
    """Whether what a grain writes would leave the cache before the next kernel reads it."""
    return sum(each.bytes for each in kernel.writes if each.kind == "temporary") > grains * CACHE_BYTES // 2


def _joint_grains(stage: Stage, kernel: Kernel, machine: Machine) -> int:
    """Into how many grains both can be cut, if they gain from running together; otherwise 0."""
    kernels, grains = [*stage.kernels, kernel], math.gcd(stage.grains, kernel.nest.units)
    shared = [buffer for buffer in stage.buffers if buffer in kernel.positions]
    if stage.cycles + kernel.nest.cycles < THREADED_CYCLES or len(kernels) > MOST_KERNELS or grains < 2:
        return 0
    if any(each.nest.unit is None for each in kernels) or not is_balanced(
        grains // alignment(kernels, grains) or 1, machine.threads
    ):
        return 0
    if stage.is_fill and grains < kernel.nest.units and _is_coarse(kernel, grains):
        return 0
    if not any(kernel.is_local(buffer, grains) for buffer in shared):
        return 0
    for other in stage.kernels:
        for buffer in kernel.conflicts(other):
            if not (kernel.is_local(buffer, grains) and other.is_local(buffer, grains)):
                return 0
    return grains
