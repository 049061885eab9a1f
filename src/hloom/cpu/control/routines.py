"""Cuts the control flow into functions (outlining), and finds what each can keep on its stack.

Scalar code stands right in the control flow, with its small buffers on the stack, where LLVM keeps them in
registers. Long runs of it are cut into functions, since LLVM's time grows faster than a function does.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from hloom.backend.items import Branching, Item, buffers_of, items_in
from hloom.cpu.policy import STACK_BUFFER_BYTES
from hloom.cpu.tiling.stages import Stage
from hloom.loops.nodes import Buffer
from hloom.loops.program import Loop, Program

FUNCTION_SIZE = 4000


@dataclass(eq=False)
class Routine:
    """A function that holds a part of the control flow."""

    items: Sequence[Item[Stage]]
    in_loop: bool = False

    @property
    def runs_once(self) -> bool:
        """Whether no step of it is repeated in a run of the program."""
        return not self.in_loop and not any(isinstance(item, Branching) for item in self.items)


class Routines:
    def __init__(self, items: Sequence[Item[Stage]], program: Program) -> None:
        self.main, self._program = Routine(items), program
        self._parts: dict[int, list[Routine]] = {}
        self._cut(items, in_loop=False)

    def parts_of(self, items: Sequence[Item[Stage]]) -> Sequence[Routine]:
        """The routines that stand for this block, if it was too long."""
        return self._parts.get(id(items), ())

    def _cut(self, items: Sequence[Item[Stage]], in_loop: bool) -> int:
        """Moves a long block into routines of its own, and returns the size of what stays."""
        sizes = []
        for item in items:
            if isinstance(item, Branching):
                repeats = in_loop or isinstance(item.step, Loop)
                sizes.append(5 + sum(self._cut(block, repeats) for block in item.blocks))
            else:
                sizes.append(item.kernels[0].size if isinstance(item, Stage) and item.is_inline else 12)
        if sum(sizes) <= FUNCTION_SIZE:
            return sum(sizes)
        numbers = (end // (FUNCTION_SIZE // 2) for end in itertools.accumulate(sizes))
        runs = itertools.groupby(zip(numbers, items), key=lambda pair: pair[0])
        parts = [part for _, run in runs for part in self._apart_from_loops([item for _, item in run])]
        self._parts[id(items)] = [Routine(part, in_loop) for part in parts]
        return 5 * len(parts)

    def _apart_from_loops(self, run: list[Item[Stage]]) -> list[list[Item[Stage]]]:
        """Cuts off what precedes and follows the control flow, where that takes no buffer off the stack."""
        branching = [n for n, item in enumerate(run) if isinstance(item, Branching)]
        if not branching:
            return [run]
        spans: dict[Buffer, list[int]] = {}
        for n, outer in enumerate(run):
            for buffer in (each for item in items_in([outer]) for each in buffers_of(item, self._program)):
                if _fits_stack(buffer):
                    spans.setdefault(buffer, [n, n])[1] = n
        bridged = {n + 1 for first, last in spans.values() for n in range(first, last)}
        free = [n for n in range(len(run) + 1) if n not in bridged]
        start, stop = max(n for n in free if n <= branching[0]), min(n for n in free if n > branching[-1])
        return [part for part in (run[:start], run[start:stop], run[stop:]) if part]

    def stack_buffers(self) -> set[Buffer]:
        """The small temporaries that only one routine uses, on its own thread."""
        owners: dict[Buffer, set[object]] = defaultdict(set)

        waiting = [(self.main.items, self.main)]
        while waiting:
            items, routine = waiting.pop()
            waiting += [(part.items, part) for part in self.parts_of(items)]
            for item in () if self.parts_of(items) else items:
                users = (routine, None) if isinstance(item, Stage) and item.has_tasks else (routine,)
                for buffer in filter(_fits_stack, buffers_of(item, self._program)):
                    owners[buffer].update(users)
                waiting += [(block, routine) for block in item.blocks] if isinstance(item, Branching) else ()
        return {buffer for buffer, by in owners.items() if len(by) == 1}


def _fits_stack(buffer: Buffer) -> bool:
    return buffer.kind == "temporary" and buffer.bytes <= STACK_BUFFER_BYTES
