"""What each nest reads and writes, and whether its units stay within their own shares."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

from hloom.loops import prim
from hloom.loops.functions import extent_of, substitute, walk
from hloom.loops.index import stride_in
from hloom.loops.nodes import Buffer, Expr, counter
from hloom.loops.program import Homes, Step
from hloom.loops.statements import (
    LAST,
    TASK,
    Append,
    EachLane,
    For,
    Nest,
    Read,
    Statement,
    Store,
    While,
    expressions_of,
    statements_in,
)


def _runs_once(part: Statement | Expr, units: int) -> bool:
    if isinstance(part, For):
        trips = units if part.stop is LAST else part.stop.hi - part.start.lo
        return trips < 2 * part.lanes
    if isinstance(part, Expr):
        return part.op is not prim.FOLD or extent_of(part.folding.variables) < 2 * part.folding.lanes
    return not isinstance(part, While)


def _stores_constant(statement: Statement) -> bool:
    return isinstance(statement, Store) and statement.value.op is prim.CONST


class Usage:
    """Where a nest reads and writes, by its own names for buffers. Like kernels share one."""

    def __init__(self, nest: Nest) -> None:
        self.nest = nest
        self.positions: dict[Buffer, list[Expr | None]] = defaultdict(list)
        self.writes: set[Buffer] = set()
        statements = list(statements_in(nest.body))
        nodes = walk(each for statement in statements for each in expressions_of(statement))
        self.is_anonymous = TASK not in nodes
        self.size = len(nodes) + len(statements)
        self.is_straight = all(_runs_once(each, nest.units) for each in (*statements, *nodes))
        lane_values = {
            name: value
            for s in statements
            if isinstance(s, EachLane)
            for name, value in zip(s.variables, s.values)
        }
        for load in nodes:
            if load.op in (prim.LOAD, prim.PREFETCH) and load.buffer.kind != "local":
                self.positions[load.buffer] += load.args[:1] if load.op is prim.LOAD else []
        for statement in statements:
            if isinstance(statement, Store | Read | Append) and statement.buffer.kind != "local":
                at = None if isinstance(statement, Append) else statement.position
                if lane_values and at is not None:
                    (at,) = substitute([at], lane_values)
                self.positions[statement.buffer].append(at)
                if not isinstance(statement, Read):
                    self.writes.add(statement.buffer)
        acts = [each for each in statements if not isinstance(each, For)]
        self.only_fills = len(self.positions) == len(acts) == 1 and _stores_constant(acts[0])
        self._proofs: dict[Hashable, bool] = {}

    def stays_within(self, positions: Sequence[Expr | None], size: int, grains: int) -> bool:
        key = size, grains, *positions
        if key not in self._proofs:
            self._proofs[key] = self._prove(positions, size, grains)
        return self._proofs[key]

    def _prove(self, positions: Sequence[Expr | None], size: int, grains: int) -> bool:
        unit, known = self.nest.unit, [each for each in positions if each is not None]
        if unit is None or size % grains or len(known) < len(positions):
            return False
        units, share, grain = self.nest.units // grains, size // grains, counter("grain", grains)
        at = grain * units + counter("unit", units)
        placed = substitute(known, dict.fromkeys((unit, *self.nest.unit_parts), at))
        start = grain * share
        return all(offset.lo >= 0 and offset.hi < share for offset in (each - start for each in placed))


class Kernel:
    """A nest, on the memory that `home` gives for each buffer that it names."""

    def __init__(self, usage: Usage, step: Step, home: Homes) -> None:
        self.usage, self.nest, self.step, self.home = usage, usage.nest, step, home
        self.positions: dict[Buffer, list[Expr | None]] = {}
        for buffer, positions in usage.positions.items():
            self.positions.setdefault(home(buffer), []).extend(positions)
        self.writes = set(map(home, usage.writes))
        self.size, self.only_fills = usage.size, usage.only_fills
        self.is_anonymous = usage.is_anonymous
        """Whether its result is the same whichever task runs a unit."""
        self.is_straight = usage.is_straight
        """Whether it has no loop left once vectors are taken into account."""
        self._owned = set(map(home, self.nest.owned))

    def name_for(self, buffer: Buffer) -> Buffer:
        """For code that is added to the nest, in which the buffer itself may stand for another."""
        name, home = buffer.twin(buffer.name), self.home
        self.home = lambda each: buffer if each is name else home(each)
        return name

    def is_local(self, buffer: Buffer, grains: int) -> bool:
        """Whether, with units and buffer both cut into so many grains, each grain stays within its own."""
        return buffer in self._owned or self.usage.stays_within(self.positions[buffer], buffer.size, grains)

    def cut_row(self, buffer: Buffer) -> int:
        """The length of the rows if each unit takes a piece of every one, and 0 if it has rows of its own."""
        unit, positions = self.nest.unit, [each for each in self.positions[buffer] if each is not None]
        spans = ((abs(stride_in(at, unit) or 0), at.hi - at.lo) for at in positions if unit is not None)
        rows = ((stride * self.nest.units, span) for stride, span in spans)
        return max((row for row, span in rows if 2 * row <= span), default=0)

    def conflicts(self, other: Kernel) -> set[Buffer]:
        return (self.writes & other.positions.keys()) | (other.writes & self.positions.keys())
