"""Merges element-wise maps over the same space that share data, such as the updates of a loop's state.

The merged map loads each input once, and hands values on in registers. Since it computes all values before
it stores any, each of its outputs can also take the place of an input that the others read.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from hloom.loops import prim
from hloom.loops.functions import rewrite, substitute, walk
from hloom.loops.index import flatten, split_offset, stride_in
from hloom.loops.nodes import INDEX, Buffer, Expr
from hloom.loops.passes.sibling_folds import in_one_pass, lone_fold
from hloom.loops.program import Control, Map, Program, Step, steps_in
from hloom.loops.spaces import extent, folds_in
from hloom.loops.statements import Store

LOOK_BACK = 8
MOST_NODES = 800
MOST_FIELDS = 32
MOST_STREAMS = 16
"""Arrays that one loop walks through. More would crowd each other out of the first cache."""


@dataclass
class _Plain:
    """A map with no fold, each of whose stores is at `position`."""

    step: Map
    position: Expr
    size: int
    widest: int

    @property
    def shifted(self) -> set[Buffer]:
        """The inputs that are read elsewhere than at the position."""
        return {load.buffer for load in self.step.loads if load.args[0] is not self.position}


def merge_maps(program: Program) -> None:
    readers = Counter(buffer for step in steps_in(program.steps) for buffer in step.reads)
    program.steps = _merged(program.steps, readers)


def _plain(step: Step) -> _Plain | None:
    if not isinstance(step, Map) or step.partial or not step.variables:
        return None
    position = flatten(step.variables, [extent(each) for each in step.variables])
    if any(s.position is not position or s.buffer.size != position.hi + 1 for s in step.stores):
        return None
    nodes = walk(step.expressions)
    widest = max(each.type.bytes for each in nodes if each.type is not INDEX)
    return None if folds_in(nodes) else _Plain(step, position, len(nodes), widest)


def _merged(steps: list[Step], readers: Counter[Buffer]) -> list[Step]:
    done: list[tuple[Step, _Plain | None]] = []
    for step in steps:
        if isinstance(step, Control):
            step.blocks = [_merged(block, readers) for block in step.blocks]
        plain = _plain(step)
        if not (_join(plain, done, readers) if plain else _join_folds(step, done)):
            done.append((step, plain))
    return [step for step, _ in done]


def _within_reach(late: Step, done: list[tuple[Step, _Plain | None]]) -> Iterator[int]:
    """The recent steps after which nothing changes what this one reads, the latest first."""
    if late.after_barrier:
        return
    for at in reversed(range(max(len(done) - LOOK_BACK, 0), len(done))):
        yield at
        step = done[at][0]
        if step.after_barrier or isinstance(step, Control):
            return
        if not {*step.writes, *step.updates}.isdisjoint(late.reads):
            return


def _join(late: _Plain, done: list[tuple[Step, _Plain | None]], readers: Counter[Buffer]) -> bool:
    for at in _within_reach(late.step, done):
        if (early := done[at][1]) and _fit(early, late):
            both = _together(early, late, readers)
            both.after_barrier = early.step.after_barrier
            done[at] = both, _plain(both)
            return True
    return False


def _join_folds(late: Step, done: list[tuple[Step, _Plain | None]]) -> bool:
    if not isinstance(late, Map) or lone_fold(late) is None:
        return False
    for at in _within_reach(late, done):
        early = done[at][0]
        if isinstance(early, Map) and (both := in_one_pass(early, late)):
            both.after_barrier = early.after_barrier
            done[at] = both, None
            return True
    return False


def _fit(early: _Plain, late: _Plain) -> bool:
    spaces = [[extent(each) for each in side.step.variables] for side in (early, late)]
    if spaces[0] != spaces[1] or early.widest != late.widest or early.size + late.size > MOST_NODES:
        return False
    mine, theirs = ({*side.step.reads, *side.step.writes} for side in (early, late))
    shared = {buffer for buffer in mine & theirs if buffer.size == early.position.hi + 1}
    # A buffer that only one side reads out of place could no longer be overwritten by the other.
    crossed = (early.shifted ^ late.shifted) & mine & theirs
    return (
        bool(shared or _read_neighbours(early.step, late.step))
        and not crossed
        and sum(buffer.size > 1 for buffer in mine | theirs) <= MOST_STREAMS
    )


def _read_neighbours(early: Map, late: Map) -> bool:
    """Whether they take fields of the same records."""
    bases = {(load.buffer, split_offset(load.args[0])[0]) for load in early.loads if load.free}
    loads = substitute(late.loads, dict(zip(late.variables, early.variables)))
    return any(
        (load.buffer, split_offset(load.args[0])[0]) in bases
        and 1 < (stride_in(load.args[0], early.variables[-1]) or 0) <= MOST_FIELDS
        for load in loads
    )


def _together(early: _Plain, late: _Plain, readers: Counter[Buffer]) -> Map:
    first, second = early.step, late.step
    made = {store.buffer: store.value for store in first.stores}
    values = substitute(
        (store.value for store in second.stores), dict(zip(second.variables, first.variables))
    )
    values = rewrite(values, lambda old, new: made.get(old.buffer, new) if old.op is prim.LOAD else new)
    readers.subtract(buffer for buffer in second.reads if buffer in made or buffer in first.reads)
    kept = [s for s in first.stores if readers[s.buffer] or s.buffer not in second.reads]
    added = [Store(store.buffer, early.position, value) for store, value in zip(second.stores, values)]
    return Map(first.variables, (*kept, *added), origin=list(dict.fromkeys((*first.origin, *second.origin))))
