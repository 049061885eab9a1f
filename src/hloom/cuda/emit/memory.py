"""Loads and stores, with neighbouring elements joined into accesses of up to 16 bytes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from hloom.backend.code import Code, Value, i64
from hloom.backend.instructions import IN_MEMORY
from hloom.cuda.device import VECTOR_BYTES
from hloom.loops.index import terms_of
from hloom.loops.nodes import BOOL, Buffer, Expr
from hloom.records import record

GLOBAL, SHARED = "ptr addrspace(1)", "ptr addrspace(3)"


@record(eq=False)
class Array:
    """A buffer as a kernel has it."""

    buffer: Buffer
    pointer: Value
    is_fixed: bool = False
    """Whether nothing writes it while the kernel runs."""


class Run(NamedTuple):
    """Neighbouring elements that one aligned access moves."""

    start: Expr
    length: int


def runs_of(buffer: Buffer, positions: Iterable[Expr], spare: bool) -> dict[Expr, Run]:
    """The run of each position that has one. With `spare`, up to half of a run may be unwanted."""
    found: dict[Expr, Run] = {}
    alike: dict[Hashable, dict[int, Expr]] = defaultdict(dict)
    for position in positions if buffer.kind != "local" else ():
        terms, offset = terms_of(position)
        alike[tuple(terms.items())][offset] = position
    for left in (each for each in alike.values() if len(each) > 1):
        pitch, count = (
            math.gcd(*terms_of(next(iter(left.values())))[0].values()),
            VECTOR_BYTES // buffer.type.bytes,
        )
        while count > 1:
            for first in sorted({offset - offset % count for offset in left}) if pitch % count == 0 else ():
                members = [offset for offset in range(first, first + count) if offset in left]
                start = left[members[0]] - (members[0] - first)
                inside = start.lo >= 0 and start.hi + count <= buffer.size
                if len(members) == count or (spare and inside and 2 * len(members) > count):
                    found |= {left.pop(offset): Run(start, count) for offset in members}
            count //= 2
    return found


def address(code: Code, array: Array, index: Value, offset: int = 0) -> Value:
    """The constant part comes last, where it folds into the instruction."""
    pointer, element = array.pointer, IN_MEMORY[array.buffer.type]
    for step in (index, i64(offset)):
        if step.ref != "0":
            pointer = code.op(f"getelementptr {element}, {pointer}, {step}", pointer.element)
    return pointer


def load(code: Code, array: Array, at: Value, count: int = 1) -> list[Value]:
    type = array.buffer.type
    like, note = Value("", IN_MEMORY[type], count), ", !invariant.load !{}" * array.is_fixed
    whole = code.op(f"load {like.type}, {at}, align {type.bytes * count}{note}", like.element, count)
    values = [code.shuffle(whole, None, [n]) for n in range(count)] if count > 1 else [whole]
    return [code.binary("icmp ne", each, 0) for each in values] if type is BOOL else values


def store(code: Code, array: Array, at: Value, values: Sequence[Value]) -> None:
    type = array.buffer.type
    held = [
        each if type.is_float else code.resize(each, IN_MEMORY[type], type is not BOOL) for each in values
    ]
    code.do(f"store {code.concatenate(held)}, {at}, align {type.bytes * len(values)}")
