"""Arrays of structures become structures of arrays (AoS to SoA), where kernels take them field by field.

`vmap` leaves the few numbers of one state side by side, so lanes across the batch must move them one by one.
Turning a temporary changes only where its elements lie: every position in it is rewritten, and a copy to or
from an array that keeps its order becomes a transpose.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hloom.loops import prim
from hloom.loops.functions import extent_of, rewrite
from hloom.loops.index import stride_in
from hloom.loops.nodes import Buffer, Expr, counter
from hloom.loops.program import Control, Copy, Map, Program, Step, trips_of
from hloom.loops.spaces import extent, split
from hloom.loops.statements import Store
from hloom.records import record

MOST_FIELDS = 32
MOST_SHUFFLED_FIELDS = 4
SHUFFLING = 0.15
"""What moving one field of so short a record costs, where that of a longer one costs 1..."""
TRANSPOSING = 0.7
"""...and moving each field of whole records."""
CAUTION = 1.5
"""How many times over the gain must repay the loss, as both are rough."""
LEAST_GAIN = 1024
BLOCKS = (*range(256, 63, -16), *range(248, 63, -16))
"""Records in a block, the best first. The kernels of a stage then take turns on a block, on one thread."""


@record
class _Records:
    """A buffer holds one or more blocks of so many records."""

    count: int
    fields: int

    def turned(self, position: Expr, size: int) -> Expr:
        """Exact within the buffer. What is loaded from outside it is arbitrary anyway."""
        within = position % self.fields * self.count + position // self.fields
        block = self.count * self.fields
        return within if size == block else within + position // block * (block - self.count)

    def in_blocks(self) -> _Records:
        fitting = (n for n in BLOCKS if self.count % n == 0 and self.count >= 4 * n)
        return _Records(next(fitting, self.count), self.fields)


def _records_of(buffer: Buffer) -> _Records | None:
    dims = buffer.dims
    at = max((n for n, size in enumerate(dims) if size > MOST_FIELDS), default=len(dims))
    fields = math.prod(dims[at + 1 :])
    fits = buffer.kind == "temporary" and buffer.size and 1 < fields <= MOST_FIELDS
    return _Records(dims[at], fields) if fits else None


def _weighted(steps: Sequence[Step], runs: int = 1) -> Iterator[tuple[Step, int]]:
    for step in steps:
        yield step, runs
        if isinstance(step, Control):
            for block in step.blocks:
                yield from _weighted(block, runs * trips_of(step))


def _accesses(step: Map) -> list[tuple[Buffer, Expr]]:
    return [*((e.buffer, e.args[0]) for e in step.loads), *((s.buffer, s.position) for s in step.stores)]


class _Choice:
    """Buffers that are copied to each other, or walked record by record together, are turned together."""

    def __init__(self, steps: Sequence[tuple[Step, int]]) -> None:
        touched = {step: (*step.reads, *step.writes, *step.updates) for step, _ in steps}
        fixed = {each for step in touched if not isinstance(step, Map | Copy) for each in touched[step]}
        free = {each: None for buffers in touched.values() for each in buffers if each not in fixed}
        self._records = {each: found for each in free if (found := _records_of(each))}
        self._groups = {each: [each] for each in self._records}
        self._gain, self._loss = defaultdict[Buffer, float](float), defaultdict[Buffer, float](float)
        self._counted: set[tuple[Buffer, Expr, int]] = set()
        self._out_of_step: set[Buffer] = set()
        """Those that some loop does not walk from the first record to the last, and so cannot have blocks."""
        for step, runs in steps:
            if self._records.keys().isdisjoint(touched[step]):
                continue
            if isinstance(step, Map):
                self._weigh_map(step, runs)
            else:
                self._weigh_copy(step, runs)

    def _join(self, first: Buffer, second: Buffer) -> None:
        smaller, larger = sorted((self._groups[first], self._groups[second]), key=len)
        if smaller is not larger:
            larger += smaller
            self._groups.update(dict.fromkeys(smaller, larger))

    def _weigh_copy(self, step: Step, runs: int) -> None:
        (source,), (target,) = step.reads, step.writes
        if self._records.get(source) == self._records.get(target):
            self._join(source, target)
            return
        for each in source, target:  # it might otherwise have been no work at all
            self._loss[each] += runs * each.size

    def _weigh_map(self, step: Map, runs: int) -> None:
        walked, others = defaultdict[Expr, list[Buffer]](list), list[Expr]()
        for buffer, position in _accesses(step):
            if not (records := self._records.get(buffer)) or not position.free:
                others.append(position)
                continue
            moved, turned = runs * extent_of(position.free), records.turned(position, buffer.size)
            across = next((e for e in sorted(position.free, key=extent) if stride_in(turned, e) == 1), None)
            member = position // records.fields % records.count
            if member is not across or extent(member) < records.count:
                self._out_of_step.add(buffer)
            if across is None:  # single records, such as gathered rows
                self._loss[buffer] += moved
                others.append(position)
            elif (position % records.fields).free:
                walked[across].append(buffer)
            elif (buffer, position, runs) not in self._counted:  # kernels that share loads will be merged
                self._counted.add((buffer, position, runs))
                self._gain[buffer] += moved * (SHUFFLING if records.fields <= MOST_SHUFFLED_FIELDS else 1)
        for across, buffers in walked.items():
            for each in buffers:
                self._join(buffers[0], each)
            crossing = (each for each in others if stride_in(each, across) not in (0, 1))
            self._loss[buffers[0]] += runs * TRANSPOSING * sum(extent_of(each.free) for each in crossing)

    def worth_turning(self) -> dict[Buffer, _Records]:
        turned: dict[Buffer, _Records] = {}
        for group in {id(each): each for each in self._groups.values()}.values():
            if sum(self._gain[each] - CAUTION * self._loss[each] for each in group) > LEAST_GAIN:
                in_step = self._out_of_step.isdisjoint(group)
                turned |= {e: self._records[e].in_blocks() if in_step else self._records[e] for e in group}
        return turned


def _transposed(step: Copy, turned: dict[Buffer, _Records]) -> list[Step]:
    """The copy stays, as later passes count on it that only copies write a loop's state or a result."""
    (source,), (target,) = step.inputs, step.outputs
    records = turned.get(target) or turned[source]
    fresh = Buffer(target.name, target.type, target.size, reason="turned, to or from a row for each field")
    if target in turned:
        turned[fresh] = records
    block = counter("block", target.size // (records.count * records.fields))
    member, field = counter("record", records.count), counter("field", records.fields)
    at = (block * records.count + member) * records.fields + field
    variables, stores = tuple(e for e in (block, member, field) if e.free), (Store(fresh, at, source[at]),)
    moving = Map(variables, stores, origin=step.origin, after_barrier=step.after_barrier)
    return [_turned_map(moving, turned), replace(step, inputs=(fresh,), after_barrier=False)]


def _turned_map(step: Map, turned: dict[Buffer, _Records]) -> Map:
    def place(buffer: Buffer, position: Expr) -> Expr:
        return turned[buffer].turned(position, buffer.size) if buffer in turned else position

    def load(_: Expr, new: Expr) -> Expr:
        is_turned = new.op is prim.LOAD and new.buffer in turned
        return new.buffer[place(new.buffer, new.args[0])] if is_turned else new

    stores = step.stores_with(rewrite(step.expressions, load))
    step = replace(step, stores=tuple(replace(e, position=place(e.buffer, e.position)) for e in stores))
    leading = next((n for n, each in enumerate(stores) if each.buffer in turned), None)
    if leading is None or len(step.variables) < 2:
        return step
    variables, roots = split(step.variables, step.expressions)
    position = step.stores_with(roots)[leading].position
    return step.rebuilt(
        roots, tuple(sorted(variables, key=lambda v: -abs(stride_in(position, v) or math.inf)))
    )


def _rewritten(steps: Sequence[Step], turned: dict[Buffer, _Records]) -> list[Step]:
    made: list[Step] = []
    for step in steps:
        if isinstance(step, Control):
            step.blocks = [_rewritten(block, turned) for block in step.blocks]
        if isinstance(step, Copy) and turned.get(step.inputs[0]) != turned.get(step.outputs[0]):
            made += _transposed(step, turned)
        elif isinstance(step, Map) and any(buffer in turned for buffer, _ in _accesses(step)):
            made.append(_turned_map(step, turned))
        else:
            made.append(step)
    return made


def turn_records(program: Program) -> None:
    if turned := _Choice(list(_weighted(program.steps))).worth_turning():
        program.steps = _rewritten(program.steps, turned)
