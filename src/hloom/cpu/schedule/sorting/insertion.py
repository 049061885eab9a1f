"""Sorts very short rows by an insertion network that is written out, as a map with lanes across the rows.

Only neighbours are exchanged, so it is stable without comparing places.
"""

from __future__ import annotations

from collections.abc import Sequence

from hloom.cpu.schedule.sorting.rows import Rows
from hloom.loops.build import bitcast, cast, select
from hloom.loops.functions import Function
from hloom.loops.nodes import BOOL, Expr, Type, counter, integer
from hloom.loops.program import Map
from hloom.loops.statements import Store

SELECTS = 64, 500
"""The code may always have the first number of selects, and never more than the second..."""
ELEMENTS_A_SELECT = 256
"""...and between those, one for so many sorted elements, which repay compiling it."""
LONGEST = 127
_SIGNED = {Type.U8: Type.I8, Type.U16: Type.I16, Type.U32: Type.I32, Type.U64: Type.I64}


def _signed(key: Expr) -> Expr:
    """In the same order. Only AVX-512 compares unsigned lanes."""
    return bitcast(key ^ 1 << key.type.bits - 1, _SIGNED[key.type])


def _bits(element: Expr) -> Expr:
    """A select of scalar floats would be a branch."""
    return (
        bitcast(element, Type.I32 if element.type.bytes == 4 else Type.I64)
        if element.type.is_float
        else element
    )


def _precedes(a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    result = integer(0, BOOL)
    for x, y in zip(reversed(a), reversed(b)):
        result = (x < y) | (x.eq(y) & result)
    return result


def _repays(rows: Rows, key: Function, runs: int) -> bool:
    if rows.length > LONGEST:
        return False
    exchanges = sum(min(place, rows.kept) for place in range(rows.length))
    repaid = rows.count * rows.length * runs // ELEMENTS_A_SELECT
    return 2 * exchanges * (len(key.results) + len(rows.outputs)) <= min(max(repaid, SELECTS[0]), SELECTS[1])


def as_map(rows: Rows, key: Function, runs: int) -> Map | None:
    """For a step that runs so many times."""
    if not _repays(rows, key, runs):
        return None
    row, count, ordered = counter("row", rows.count), len(key.results), list[list[Expr]]()
    for place in range(rows.length):
        elements = rows.elements(row, integer(place))
        keys = [_signed(each) for each in key(*elements)]
        # A place is as wide as a key, so that one mask chooses both.
        moved = (integer(place, keys[0].type) if n is None else _bits(elements[n]) for n in rows.sources)
        ordered.append([*keys, *moved])
        for at in reversed(range(len(ordered) - 1)):
            early, late = ordered[at : at + 2]
            swaps = _precedes(late[:count], early[:count])
            ordered[at] = [select(swaps, b, a) for a, b in zip(early, late)]
            ordered[at + 1] = [select(swaps, a, b) for a, b in zip(early, late)]
        del ordered[rows.kept :]
    stores = (
        Store(output, row * rows.kept + rank, (bitcast if output.type.is_float else cast)(value, output.type))
        for rank, item in enumerate(ordered)
        for output, value in zip(rows.outputs, item[count:])
    )
    return Map(tuple(row.free), tuple(stores))
