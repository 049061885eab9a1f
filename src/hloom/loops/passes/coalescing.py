"""In-place updates, by giving the two sides of a copy the same memory wherever that changes nothing.

This is copy coalescing as register allocators do it. A buffer *conflicts* with all that are live where it
is written. Two buffers with no conflict can share memory, and a copy between them is then no work at all.
A copy that stays in a loop, as where a stencil reads the old state, becomes a swap of two buffers.
Sets of buffers are integers, with a bit for each buffer that takes part in a copy.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from hloom.loops.index import meet_only_in_step
from hloom.loops.nodes import Buffer
from hloom.loops.program import Control, Copy, Loop, Map, Program, Step, Swap, steps_in

LEAST_SWAPPED_BYTES = 512


def remove_copies(program: Program, register_bytes: int) -> None:
    """A loop's state of up to `register_bytes` is taken to stay in registers."""
    copies = sorted(_copies(program.steps, 0), key=lambda pair: (-pair[0], -pair[1].outputs[0].bytes))
    liveness = _Liveness(buffer for _, copy in copies for buffer in copy.inputs + copy.outputs)
    lasting = liveness.set_of(buffer for buffer in liveness.bit if buffer.kind != "temporary")
    liveness.through(program.steps, lasting, record=True)
    groups = {buffer: [buffer] for buffer in liveness.bit}
    members, conflicts = dict(liveness.bit), liveness.conflicts
    swapped, in_registers = 0, liveness.set_of(_small_state(program.steps, register_bytes))

    def can_swap(copy: Copy) -> bool:
        a, b = program.home(copy.inputs[0]), program.home(copy.outputs[0])
        is_dead = not members[a] & liveness.after[copy]
        return a.kind == b.kind == "temporary" and a.bytes >= LEAST_SWAPPED_BYTES and is_dead

    for depth, copy in copies:
        a, b = program.home(copy.inputs[0]), program.home(copy.outputs[0])
        both = members[a] | members[b]
        if a is b or (a.kind != "temporary" and b.kind != "temporary"):
            continue
        if both & lasting and both & (swapped | in_registers):
            continue
        if conflicts[a] & members[b] or conflicts[b] & members[a]:
            swapped |= both if depth and can_swap(copy) else 0
            continue
        if b.kind != "temporary" or (a.kind == "temporary" and len(groups[a]) < len(groups[b])):
            a, b = b, a
        members[a] = both
        conflicts[a] |= conflicts[b]
        program.storage.update(dict.fromkeys(groups[b], a))
        groups[a] += groups.pop(b)
    replacements: dict[Step, list[Step]] = {}
    for depth, copy in copies:
        if program.home(copy.inputs[0]) is program.home(copy.outputs[0]):
            replacements[copy] = []
        elif depth and can_swap(copy):
            replacements[copy] = [Swap(copy.inputs, copy.outputs, origin=copy.origin)]
    program.steps = _replaced(program.steps, replacements)


def _copies(steps: Sequence[Step], depth: int) -> Iterable[tuple[int, Copy]]:
    """Each with how many loops it is in."""
    for step in steps:
        if isinstance(step, Copy):
            yield depth, step
        elif isinstance(step, Control):
            for block in step.blocks:
                yield from _copies(block, depth + isinstance(step, Loop))


def _small_state(steps: Sequence[Step], register_bytes: int) -> Iterable[Buffer]:
    """What loops change and a back end can keep in registers, unless it lives in the caller's memory."""
    for loop in (step for step in steps_in(steps) if isinstance(step, Loop)):
        changed = (buffer for step in steps_in([loop]) for buffer in (*step.writes, *step.updates))
        yield from (buffer for buffer in changed if buffer.bytes <= register_bytes)


def _replaced(steps: list[Step], replacements: dict[Step, list[Step]]) -> list[Step]:
    for step in steps:
        if isinstance(step, Control):
            step.blocks = [_replaced(block, replacements) for block in step.blocks]
    return [new for step in steps for new in replacements.get(step, [step])]


class _Liveness:
    def __init__(self, buffers: Iterable[Buffer]) -> None:
        self.bit = {buffer: 1 << n for n, buffer in enumerate(dict.fromkeys(buffers))}
        self.conflicts = dict.fromkeys(self.bit, 0)
        self.after: dict[Step, int] = {}
        """What is live after each copy."""
        self._needs: dict[Loop, int] = {}

    def set_of(self, buffers: Iterable[Buffer]) -> int:
        found = 0
        for buffer in buffers:
            found |= self.bit.get(buffer, 0)
        return found

    def through(self, steps: Sequence[Step], live: int, record: bool) -> int:
        """What is live before the steps, given what is live after them."""
        for step in reversed(steps):
            reads = self.set_of(step.reads)
            if isinstance(step, Loop):
                live = self._through_loop(step, live | reads, record)
            elif isinstance(step, Control):
                before = reads
                for block in step.blocks:
                    before |= self.through(block, live, record)
                live = before
            else:
                writes, updates = self.set_of(step.writes), self.set_of(step.updates)
                if record and (writes or updates):
                    self._record(step, live | writes | updates, reads)
                live = live & ~writes | reads | updates
        return live

    def _through_loop(self, loop: Loop, after_test: int, record: bool) -> int:
        test, body = loop.blocks
        if loop not in self._needs:
            self._needs[loop] = self.through(test, self.through(body, 0, False), False)
        # Going round again makes nothing live but what one trip needs, so no iteration to a fixed point.
        at_top = self._needs[loop] | self.through(test, after_test, False)
        if record:
            self.through(test, after_test | self.through(body, at_top, True), True)
        return at_top

    def _record(self, step: Step, live: int, reads: int) -> None:
        for buffer in (*step.writes, *step.updates):
            if buffer not in self.bit:
                continue
            if isinstance(step, Copy):
                clash, self.after[step] = live & ~reads, live
            else:
                clash = live | reads & ~self.set_of(_read_only_where_written(step, buffer))
            self.conflicts[buffer] |= clash & ~self.bit[buffer]


def _read_only_where_written(step: Step, written: Buffer) -> Iterable[Buffer]:
    """The inputs whose every element is read before the same element of `written` is stored."""
    if not isinstance(step, Map):
        return ()
    if not step.variables:
        return step.reads
    places = list({store.position for store in step.stores if store.buffer is written})
    others = (x for x in step.loads if len(places) != 1 or not meet_only_in_step(places[0], x.args[0]))
    return set(step.reads) - {load.buffer for load in others}
