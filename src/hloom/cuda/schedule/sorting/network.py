"""Sorts stretches of rows in shared memory (a bitonic network, and bitonic top-k).

Every exchange puts the earlier record lower, so slots past the end of a row simply take no part. Once sorted
runs are as long as what is wanted of them, each merge drops its upper half.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hloom.cuda.device import WARP, Device
from hloom.cuda.kernel import Kernel
from hloom.loops import prim
from hloom.loops.build import binary, maximum, minimum, select
from hloom.loops.nodes import Buffer, Expr, Type
from hloom.loops.spaces import power_of_two
from hloom.loops.statements import Store
from hloom.records import record

MOST_RECORDS = 4096
MOST_BYTES = 32 << 10
LEAST_RECORDS = 1024
"""A block takes several rows if they are shorter."""
MOST_THREADS = 512

Record = Sequence[Expr]


def longest(types: Sequence[Type]) -> int:
    """How many such records a block can sort."""
    return min(MOST_RECORDS, power_of_two(MOST_BYTES // sum(each.bytes for each in types) + 1) // 2)


@record
class Network:
    rows: int
    length: int
    stretch: int
    """Each row is cut into stretches of this power of two."""
    kept: int
    """How many records of each sorted stretch are wanted."""
    types: Sequence[Type]
    fetch: Callable[[Expr, Expr], Record]
    """From a row and a place in it."""
    precedes: Callable[[Expr, Record, Record], Expr]
    """From a row and two of its records."""
    deliver: Callable[[Kernel, Expr, Expr, Record, Expr], None]
    """Is given a row, a rank among all that is kept of it, the record, and whether there is one."""

    @property
    def parts(self) -> int:
        return -(-self.length // self.stretch)

    def kernel(self, device: Device) -> Kernel:
        count = self.rows * self.parts
        each = max(min(min(LEAST_RECORDS, longest(self.types)) // self.stretch, power_of_two(count)), 1)
        size, tiles = each * self.stretch, -(-count // each)
        threads = device.threads if device.resident else min(max(size // 4, WARP), MOST_THREADS)
        name = f"a sorting network on {self.stretch} elements"
        kernel = Kernel(name, threads, 1 if device.resident else tiles)
        slots = [Buffer("records", type, size, "shared") for type in self.types]
        with kernel.together(tiles, threads) as (tile, _):
            self._fill(kernel, slots, tile * each)
            self._sort(kernel, slots, tile * each)
            with kernel.loop(kernel.thread, each * self.kept, threads) as number:
                own, rank = tile * each + number // self.kept, number % self.kept
                with kernel.when(own < count):
                    row, part = self._located(own)
                    record = [kernel.read(slot, number // self.kept * self.stretch + rank) for slot in slots]
                    exists = part * self.stretch + rank < self.length
                    self.deliver(kernel, row, part * self.kept + rank, record, exists)
            if tiles > kernel.blocks:
                kernel.barrier()
        return kernel

    def _located(self, number: Expr) -> tuple[Expr, Expr]:
        """The row and the part of a stretch. Those past the end repeat the last."""
        number = minimum(number, self.rows * self.parts - 1)
        return number // self.parts, number % self.parts

    def _fill(self, kernel: Kernel, slots: Sequence[Buffer], first: Expr) -> None:
        size = slots[0].size
        with kernel.when(kernel.thread < size):
            for start in range(0, size, kernel.threads):
                at = kernel.thread + start
                row, part = self._located(first + at // self.stretch)
                record = self.fetch(row, minimum(part * self.stretch + at % self.stretch, self.length - 1))
                kernel.add(*(Store(slot, at, word) for slot, word in zip(slots, record)))
        kernel.barrier()

    def _sort(self, kernel: Kernel, slots: Sequence[Buffer], first: Expr) -> None:
        size, run = slots[0].size, power_of_two(self.kept)
        with kernel.loop(0, self.stretch.bit_length() - 1) as level:
            top = minimum(level, run.bit_length() - 1)
            dropped = maximum(level - (run.bit_length() - 1), 0)
            pairs = kernel.let(binary(prim.SHR, size // 2, dropped), size + 1)
            with kernel.loop(0, top + 1) as stage:
                distance = kernel.let(binary(prim.SHL, 1, top - stage), size + 1)
                mirror = select(stage.eq(0), 2 * distance - 1, distance)
                with kernel.loop(kernel.thread, pairs, kernel.threads) as pair:
                    lower = 2 * pair - (pair & distance - 1)
                    low, high = (
                        kernel.let(
                            at if run >= self.stretch else (at // run * run << dropped) + at % run, size
                        )
                        for at in (lower, lower ^ mirror)
                    )
                    row, part = self._located(first + high // self.stretch)
                    with kernel.when(part * self.stretch + high % self.stretch < self.length):
                        self._exchange(kernel, slots, row, low, high)
                kernel.barrier()

    def _exchange(self, kernel: Kernel, slots: Sequence[Buffer], row: Expr, low: Expr, high: Expr) -> None:
        a, b = ([kernel.read(slot, at) for slot in slots] for at in (low, high))
        with kernel.when(self.precedes(row, b, a)):
            for slot, x, y in zip(slots, a, b):
                kernel.add(Store(slot, low, y), Store(slot, high, x))
