"""Lays temporaries out in one block of memory, reusing the space of those that are dead."""

from __future__ import annotations

import bisect
import heapq
import itertools
from collections.abc import Collection, Sequence

from hloom.backend.items import Branching, Item, Unit, buffers_of, items_in
from hloom.loops.nodes import Buffer
from hloom.loops.program import Loop, Program, Swap
from hloom.records import record

ALIGNMENT = 64


@record
class Arena:
    offsets: dict[Buffer, int]
    sizes: dict[Buffer, int]
    bytes: int
    slots: dict[Buffer, int]
    """For each buffer that is swapped: which word of the arena holds its present address."""


class _Lives:
    """When each temporary is first and last needed, and its size."""

    def __init__(self, program: Program, on_stack: Collection[Buffer]) -> None:
        self.spans: dict[Buffer, list[int]] = {}
        self.sizes: dict[Buffer, int] = {}
        self._program, self._on_stack, self._clock = program, on_stack, itertools.count()

    def visit(self, items: Sequence[Item[Unit]]) -> set[Buffer]:
        seen: set[Buffer] = set()
        for item in items:
            start, buffers = next(self._clock), buffers_of(item, self._program)
            touched = [each for each in buffers if each.kind == "temporary" and each not in self._on_stack]
            for buffer in touched:
                self.spans.setdefault(buffer, [start, start])[1] = start
                self.sizes[buffer] = item.room_for(buffer) if isinstance(item, Unit) else buffer.bytes
            seen.update(touched)
            if isinstance(item, Branching):
                inside = set(touched).union(*map(self.visit, item.blocks))
                end = next(self._clock)
                for buffer in inside if isinstance(item.step, Loop) else ():
                    if self.spans[buffer][0] <= start:  # from before the loop, so every trip needs it
                        self.spans[buffer][1] = end
                seen |= inside
        return seen


def plan_arena(items: Sequence[Item[Unit]], program: Program, on_stack: Collection[Buffer]) -> Arena:
    lives = _Lives(program, on_stack)
    lives.visit(items)
    spans, sizes = lives.spans, lives.sizes
    rings = _rings(items, program)
    for ring in {id(each): each for each in rings.values()}.values():
        joint = [min(spans[buffer][0] for buffer in ring), max(spans[buffer][1] for buffer in ring)]
        spans |= dict.fromkeys(ring, joint)
    offsets: dict[Buffer, int] = {}
    free: list[tuple[int, int]] = [(ALIGNMENT - -8 * len(rings) // ALIGNMENT * ALIGNMENT, 1 << 200)]
    ending: list[tuple[int, int, int]] = []
    top = 0
    for buffer, (start, end) in sorted(spans.items(), key=lambda pair: pair[1][0]):
        while ending and ending[0][0] < start:
            _release(free, *heapq.heappop(ending)[1:])
        size = max(-(-sizes[buffer] // ALIGNMENT), 1) * ALIGNMENT
        at = min(
            (n for n, (lo, hi) in enumerate(free) if hi - lo >= size), key=lambda n: free[n][1] - free[n][0]
        )
        lo, hi = free[at]
        free[at : at + 1] = [(lo + size, hi)] * (lo + size < hi)
        offsets[buffer], top = lo, max(top, lo + size + ALIGNMENT)
        heapq.heappush(ending, (end, lo, lo + size))
    return Arena(offsets, sizes, top, {buffer: slot for slot, buffer in enumerate(rings)})


def _rings(items: Sequence[Item[Unit]], program: Program) -> dict[Buffer, list[Buffer]]:
    """For each buffer that is swapped: all whose memory it may come to have."""
    rings: dict[Buffer, list[Buffer]] = {}
    for item in items_in(items):
        if isinstance(item, Swap):
            a, b = (rings.get(buffer, [buffer]) for buffer in buffers_of(item, program))
            if a is not b:
                rings |= dict.fromkeys(a + b, a + b)
    return rings


def _release(free: list[tuple[int, int]], lo: int, hi: int) -> None:
    at = bisect.bisect(free, (lo, hi))
    if free[at][0] == hi:
        hi = free.pop(at)[1]
    if at and free[at - 1][1] == lo:
        at -= 1
        lo = free.pop(at)[0]
    free.insert(at, (lo, hi))
