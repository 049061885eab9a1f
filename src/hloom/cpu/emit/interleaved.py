"""Interleaved accesses: neighbouring elements, such as a point's coordinates, in lanes that lie apart.

A gather or scatter for each element would visit every lane's cache line again. Instead each lane moves a
short window at once, and the windows are turned in registers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hloom.backend.code import Code, Value, i64, listed
from hloom.cpu.emit import memory
from hloom.cpu.policy import MOST_SHUFFLED
from hloom.loops import prim
from hloom.loops.functions import substitute
from hloom.loops.index import linear, split_offset, stride_in, terms_of
from hloom.loops.nodes import Buffer, Expr, Type, integer
from hloom.loops.statements import Store

WINDOW_BYTES = 16
"""Shuffles within so many bytes are cheap on every target."""


class Window(NamedTuple):
    """The elements from base + start on. Only the first `present` of `width` are known to exist."""

    buffer: Buffer
    base: Expr
    start: int
    width: int
    present: int

    def around(self, offset: int, most: int) -> Window:
        """The part that holds this element, of a window that is cut into parts no wider than `most`."""
        width = min(self.width, most)
        skipped = (offset - self.start) // width * width
        return self._replace(
            start=self.start + skipped, width=width, present=min(self.present - skipped, width)
        )


def windows_of(nodes: Iterable[Expr]) -> dict[Expr, Window]:
    """For each load that has a neighbour among the nodes: the window that holds it."""
    groups: dict[tuple[Buffer, Expr], dict[int, Expr]] = defaultdict(dict)
    for load in nodes:
        if load.op is prim.LOAD and load.free and load.type.bytes < WINDOW_BYTES:
            (position,) = load.args
            if position.lo >= 0 and position.hi < load.buffer.size:
                base, offset = split_offset(position)
                groups[load.buffer, base][offset] = load
    found: dict[Expr, Window] = {}
    for (buffer, base), loads in groups.items():
        runs: list[list[int]] = []
        for offset in sorted(loads):
            if not runs or (offset - runs[-1][0]) * buffer.type.bytes >= WINDOW_BYTES:
                runs.append([])
            runs[-1].append(offset)
        for run in runs if len(runs) < len(loads) else ():
            present = run[-1] - run[0] + 1
            width = 1 << (present - 1).bit_length()
            start = min(run[0], buffer.size - width - base.hi)
            if base.lo + start >= 0:
                found |= {loads[offset]: Window(buffer, base, start, width, width) for offset in run}
            elif buffer.type.bytes >= 4:  # narrower elements have no masked loads
                found |= {loads[offset]: Window(buffer, base, run[0], width, present) for offset in run}
            else:
                halves = (
                    Window(buffer, base, at, width // 2, width // 2)
                    for at in (run[0], run[-1] + 1 - width // 2)
                )
                found |= {loads[n]: each for each in halves for n in run if 0 <= n - each.start < each.width}
    return found


def load_window(code: Code, window: Window, base: memory.Place, steps: Sequence[Value]) -> list[Value]:
    """A vector for each element of the window, given how far each lane is from `base`."""
    width = window.width
    mask = listed((int(n < window.present) for n in range(width)), "i1") if window.present < width else None
    origin = base._replace(start=code.binary("add", base.start, window.start)).address(code)
    if window.buffer.type is Type.U128:  # as a pair of words, each goes straight into a vector register
        addresses = (memory.Place(window.buffer, origin, step).address(code) for step in steps)
        pairs = code.concatenate([code.op(f"load <2 x i64>, {at}, align 8", "i64", 2) for at in addresses])
        return [code.convert("bitcast", pairs, "i128", len(steps))]
    own = [memory.load(code, memory.Place(base.buffer, origin, step, width, 1), mask) for step in steps]
    return memory.turned(code, [code.concatenate(own[n::width]) for n in range(width)])


def runs_of(stores: Iterable[Store], vector: Expr) -> dict[Store, list[Store]]:
    """For each store that has a neighbour, and whose lanes lie evenly apart: all its neighbours, in order."""
    groups: dict[tuple[Buffer, Expr], dict[int, Store]] = defaultdict(dict)
    for store in stores:
        if abs(stride_in(store.position, vector) or 0) > 1:
            base, offset = split_offset(store.position)
            groups[store.buffer, base][offset] = store
    found: dict[Store, list[Store]] = {}
    for (_, base), fields in groups.items():
        room, run = abs(stride_in(base, vector) or 0), list[Store]()
        for offset in sorted(fields):
            run = run if offset - 1 in fields and len(run) < room else []
            run.append(fields[offset])
            found[fields[offset]] = run
    return {store: run for store, run in found.items() if len(run) > 1}


def is_whole_record(fields: int, stride: int) -> bool:
    """Whether the lanes' runs leave no gaps, and are so short that a few shuffles join them."""
    return fields == stride <= memory.MOST_INTERLEAVED


def window_starts(fields: int, type: Type, lanes: int) -> tuple[int, list[int]]:
    """The width of the windows that cover a run, and where each starts. The last may overlap."""
    width = min(1 << fields.bit_length() - 1, WINDOW_BYTES // type.bytes, lanes)
    return width, [min(at, fields - width) for at in range(0, fields, width)]


def store_windows(code: Code, place: memory.Place, fields: Sequence[Value], mask: Value | int | None) -> None:
    """A run for each lane. A number stands for so many lanes; a mask must have the first."""
    steps = [i64(n * place.stride) for n in range(mask if isinstance(mask, int) else place.lanes)]
    lanes = range(len(steps))
    if isinstance(mask, Value):  # idle lanes store where the first then does
        steps, lanes = (
            [code.select(code.shuffle(mask, None, [n]), steps[n], steps[0]) for n in lanes],
            lanes[::-1],
        )
    width, starts = window_starts(len(fields), place.buffer.type, place.lanes)
    words = -(-width * place.buffer.type.bytes // 8)
    word = f"i{8 * width * place.buffer.type.bytes // words}"
    for start in starts:
        origin = place._replace(start=code.binary("add", place.start, start)).address(code)
        rows = memory.turned(code, fields[start : start + width])
        rows = [code.convert("bitcast", row, word, place.lanes // width * words) for row in rows]
        for lane in lanes:
            at, row = lane // width * words, rows[lane % width]
            window = row if row.lanes == words else code.shuffle(row, None, range(at, at + words))
            code.do(
                f"store {window}, {memory.Place(place.buffer, origin, steps[lane]).address(code)}, align 1"
            )


def lane_offsets(load: Expr, variable: Expr, values: range) -> tuple[Expr, list[int]] | None:
    """If the load stays within a few elements for these values: a position, and how far each is past it."""
    position, size = load.args[0], load.buffer.size
    moving = linear(term for term in terms_of(position)[0].items() if variable in term[0].free)
    if len(moving.free) > 1 or (len(position.free) > 1 and (position.lo < 0 or position.hi >= size)):
        return None
    shared, offsets = position - moving, list[int]()
    for value in values:
        (offset,) = substitute([moving], {variable: integer(value)})
        if offset.op is not prim.CONST or (offsets and abs(offset.number - offsets[0]) >= MOST_SHUFFLED):
            return None
        offsets.append(offset.number)
    if shared.op is prim.CONST:
        shared, offsets = integer(0), [min(max(shared.number + n, 0), size - 1) for n in offsets]
        if size <= MOST_SHUFFLED:
            return shared, offsets
    elif position.lo < 0 or position.hi >= size:
        return None
    least = min(offsets)
    return (shared + least, [n - least for n in offsets]) if max(offsets) - least < MOST_SHUFFLED else None
