"""Loads of neighbouring elements, such as a point's coordinates, in lanes that are not neighbours.

A gather for each element would visit every lane's cache line again. Instead each lane loads a short
window once, and the windows are turned in registers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hloom.cpu import memory
from hloom.cpu.code import Code, Value, listed
from hloom.loops.index import terms_of
from hloom.loops.nodes import Buffer, Expr

WINDOW_BYTES = 16
"""Shuffles within so many bytes are cheap on every target."""


class Window(NamedTuple):
    """The elements from base + start on. Only the first `present` of `width` are known to exist."""

    buffer: Buffer
    base: Expr
    start: int
    width: int
    present: int


def windows_of(nodes: Iterable[Expr]) -> dict[Expr, Window]:
    """For each load that has a neighbour among the nodes: the window that holds it."""
    groups: dict[tuple[Buffer, Expr], dict[int, Expr]] = defaultdict(dict)
    for load in nodes:
        if load.op == "load" and load.free and load.type.bytes < WINDOW_BYTES:
            (position,) = load.args
            if position.lo >= 0 and position.hi < load.data.size:
                offset = terms_of(position)[1]
                groups[load.data, position - offset][offset] = load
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
    return found


def load_window(code: Code, window: Window, base: memory.Place, steps: Sequence[Value]) -> list[Value]:
    """A vector for each element of the window, given how far each lane is from `base`."""
    width = window.width
    mask = listed((int(n < window.present) for n in range(width)), "i1") if window.present < width else None
    origin = base._replace(start=code.binary("add", base.start, window.start)).address(code)
    own = [memory.load(code, memory.Place(window.buffer, origin, step, width, 1), mask) for step in steps]
    return memory.turned(code, [code.concatenate(own[n::width]) for n in range(width)])
