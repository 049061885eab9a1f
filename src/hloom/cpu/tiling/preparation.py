"""Where an operand that loops never change is packed: before them all (LICM), and only if it will be used.

Within a loop or branch that may not run, the packing waits for its first use, and a flag remembers it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from hloom.backend.items import Branching, Item
from hloom.cpu.schedule.costs import MOST_PREPARED_BYTES
from hloom.cpu.tiling.kernels import Kernel, Usage
from hloom.cpu.tiling.stages import Stage
from hloom.loops.build import const
from hloom.loops.nodes import Buffer, Type, integer
from hloom.loops.program import Program, Switch
from hloom.loops.statements import Nest, Store


@dataclass(eq=False)
class Level:
    """A block of a loop or branch."""

    before: list[Item[Stage]]
    """What runs up to the loop or branch."""
    changing: Callable[[Buffer], bool] | None
    """Of a loop: whether it writes a buffer."""
    is_sure: bool
    """Whether the block runs whenever the loop or branch is reached."""
    first: list[Item[Stage]] = field(default_factory=list)
    """What the block begins with."""


def outermost_place(kernel: Kernel, levels: Sequence[Level], made: dict[Buffer, int]) -> int:
    """Within how many of the levels it must stay. `made` says that of its step's earlier kernels' buffers."""
    depth = len(levels)
    if not kernel.nest.prepares or sum(buffer.bytes for buffer in kernel.writes) > MOST_PREPARED_BYTES:
        return depth
    for at in reversed(range(max((made.get(buffer, 0) for buffer in kernel.positions), default=0), depth)):
        if changing := levels[at].changing:
            if any(map(changing, kernel.positions)):
                break
            depth = at
    return depth


def prepare(kernel: Kernel, levels: Sequence[Level], depth: int, program: Program) -> None:
    """Runs the kernel at most once for each time that the loop at this depth is reached."""
    stage, before = Stage([kernel], kernel.nest.units), levels[depth].before
    # What the outermost loop does not use after all is wasted only once.
    unsure = [level for level in levels[max(depth, 1) :] if not level.is_sure]
    if not unsure:
        before.append(stage)
        return

    def setting(buffers: Sequence[Buffer], value: int) -> Stage:
        stores = [Store(buffer, integer(0), const(value, buffer.type)) for buffer in buffers]
        return Stage([Kernel(Usage(Nest(stores, schedule="scalar")), kernel.step, program.home)], 1)

    done = Buffer("prepared", Type.I32, 1, reason="whether an operand has been packed")
    # One element is written, since memory lasts for all trips only if its use begins before the loop.
    before.append(setting([done, *sorted(kernel.writes, key=lambda buffer: buffer.serial)], 0))
    once = Switch(done[0], [[], []], origin=kernel.step.origin)
    unsure[-1].first.append(Branching(once, [[stage, setting([done], 1)], []]))
