"""Sort keys as strings of bits."""

from __future__ import annotations

from collections.abc import Sequence

from hloom.loops.build import cast
from hloom.loops.functions import Function
from hloom.loops.nodes import Expr, Type, integer
from hloom.records import record


@record
class Keys:
    """The keys of an element as one string of bits, major first, to be cut into machine words."""

    function: Function

    @property
    def bits(self) -> int:
        return sum(key.hi.bit_length() for key in self.function.results)

    def field(self, elements: Sequence[Expr], low: int, width: int, type: Type) -> Expr:
        """`width` bits, from bit `low` up."""
        field, start = integer(0, type), -low
        for declared, key in zip(reversed(self.function.results), reversed(self.function(*elements))):
            size = declared.hi.bit_length()
            if max(start, 0) < min(start + size, width):
                field |= cast(key, type) << start if start >= 0 else cast(key >> -start, type)
            start += size
        return field & (1 << width) - 1 if start > width else field
