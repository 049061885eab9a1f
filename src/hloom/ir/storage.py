"""What a layout says after its colon: tiles, tail padding and the size of an element."""

from __future__ import annotations

import re

from hloom import limits
from hloom.errors import UnsupportedError
from hloom.ir.shapes import Dims, Shape
from hloom.records import record

COMBINED = -1
"""In a tile, `*`: the dimension is merged into the next, more minor, one."""

_SIZE = r"[1-9]\d{0,17}"
_TILE = rf"\((?:(?:{_SIZE}|\*),)*+{_SIZE}\)"
_DETAILS = re.compile(
    rf"(?:T(?P<tiles>(?:{_TILE})++))?(?:L\((?P<alignment>{_SIZE})\))?"
    rf"(?:E\((?:0|(?P<bits>{_SIZE}))\))?(?:S\(\d++\))?",
    re.ASCII,
)


@record
class Storage:
    tiles: tuple[Dims, ...]
    """Each applies in turn to the most minor dimensions of what the one before has made."""
    alignment: int
    """Memory is padded at its end to a multiple of this many elements."""
    element_bits: int


def storage_of(shape: Shape) -> Storage:
    """Refuses sparse, split and other layouts whose bytes only their back end knows."""
    details = shape.layout.details if shape.layout else ""
    found = _DETAILS.fullmatch("".join(details.split()))
    if not found:
        raise UnsupportedError(f"hloom does not know where the layout {details[:80]!r} puts elements")
    tiles = tuple(
        tuple(COMBINED if size == "*" else int(size) for size in tile.split(","))
        for tile in re.findall(r"\((.*?)\)", found["tiles"] or "")
    )
    limits.RANK.check(sum(map(len, tiles)))
    return Storage(tiles, int(found["alignment"] or 1), int(found["bits"] or 8 * shape.type.bytes))
