"""How a sorting method shares rows between threads."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from hloom.cpu.target import Target
from hloom.loops.build import assume, cast, minimum
from hloom.loops.nodes import INDEX, Buffer, Expr, Type, integer
from hloom.loops.rows import RowsToSort
from hloom.loops.statements import FIRST, LAST, TASK, Nest
from hloom.loops.writer import Integer, Writer
from hloom.records import record

FIRST_CACHE = 32 << 10
SMALLEST_PART = 8192
"""A thread that shares a row takes at least this many of its elements."""


@record
class Rows(RowsToSort):
    target: Target
    threads: int
    flips: int | None = None
    """Where an element is its key with these bits flipped, and nothing else moves, items need no places."""

    @property
    def place_bits(self) -> int:
        return (self.length - 1).bit_length() if self.flips is None else 0

    def item(self, word: Expr, place: Expr) -> Expr:
        return word << self.place_bits | cast(place, word.type) if self.flips is None else word

    def deliver_item(self, code: Writer, row: Expr, rank: Expr, item: Expr) -> None:
        if self.flips is None:
            self.deliver(code, row, rank, place_in(item, self))
        else:
            code.store(self.outputs[0], row * self.kept + rank, cast(item ^ self.flips, self.outputs[0].type))

    @property
    def parts(self) -> int:
        """Between how many threads each row is best split."""
        return max(1, min(self.threads // self.count, self.length // SMALLEST_PART))

    @property
    def part_size(self) -> int:
        return -(-self.length // self.parts)

    def lanes(self, type: Type) -> int:
        return self.target.vector_bytes // max(type.bytes, 4)

    def scratch(self, name: str, type: Type, size: int, units: int) -> tuple[Buffer, Callable[[Expr], Expr]]:
        """Memory for units of work that may run at once, and from a unit to where its share starts."""
        size += -size % 64
        buffer = Buffer(name, type, size * min(units, self.threads), reason="scratch of a sort")
        return buffer, lambda unit: (unit if units <= self.threads else TASK) * size


@contextmanager
def nest(nests: list[Nest], schedule: str, units: int, cycles: float) -> Iterator[tuple[Writer, Expr]]:
    """Appends a nest, whose code for one unit is written within."""
    code = Writer()
    span: tuple[Integer, Integer] = (FIRST, LAST) if units > 1 else (0, 1)
    with code.loop("unit", *span, below=units) as unit:
        yield code, unit
    nests.append(Nest(code.body, units, int(cycles), schedule=schedule))


@record
class Part:
    """The share of one row that the code being written works on."""

    code: Writer
    row: Expr
    number: Expr
    start: Expr
    stop: Expr


@record
class Phase:
    """Steps that run in order, for some turns. Each is told the turn, and sees all that earlier ones did."""

    steps: Sequence[Callable[[Part, Expr], None]]
    turns: int = 1


def in_phases(rows: Rows, phases: Sequence[Phase], schedule: str, cycles: float) -> list[Nest]:
    """One nest if each row has one thread. If threads share a row, the end of a nest is where they meet."""
    nests: list[Nest] = []
    if rows.parts == 1:
        with nest(nests, schedule, rows.count, cycles) as (code, row):
            for phase in phases:
                with code.loop("turn", 0, phase.turns) as turn:
                    for step in phase.steps:
                        step(Part(code, row, integer(0), integer(0), integer(rows.length)), turn)
        return nests
    steps = [(step, turn) for phase in phases for turn in range(phase.turns) for step in phase.steps]
    for step, number in steps:
        with nest(nests, schedule, rows.count * rows.parts, cycles / len(steps)) as (code, unit):
            row, part = unit // rows.parts, unit % rows.parts
            start, stop = (minimum(n * rows.part_size, rows.length) for n in (part, part + 1))
            step(Part(code, row, part, start, stop), integer(number))
    return nests


def place_in(item: Expr, rows: Rows) -> Expr:
    """The place that an item has in its low bits."""
    return assume(cast(item & (1 << rows.place_bits) - 1, INDEX), 0, rows.length - 1)
