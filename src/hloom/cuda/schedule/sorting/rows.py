"""Rows to sort on a GPU: their keys, and room for them."""

from __future__ import annotations

from hloom.loops.functions import Function
from hloom.loops.keys import Keys
from hloom.loops.nodes import Buffer, Type, variable
from hloom.loops.rows import RowsToSort
from hloom.records import record


@record
class Rows(RowsToSort):
    @property
    def place_type(self) -> Type:
        """With room to count past the end of a row."""
        return Type.I32 if self.length < 1 << 30 else Type.I64

    def keys(self, key: Function) -> Keys:
        """With no more bits than the bounds of the inputs leave."""
        elements = tuple(variable("x", each.type, each.bounds) for each in self.inputs)
        return Keys(Function(elements, key(*elements)))

    def scratch(self, source: int | None) -> Buffer:
        """Room for an input, or for places."""
        size, reason = self.inputs[0].size, "scratch of a sort"
        if source is None:
            return Buffer("places", self.place_type, size, reason=reason, bounds=(0, self.length - 1))
        return Buffer(
            "sorted", self.inputs[source].type, size, reason=reason, bounds=self.inputs[source].bounds
        )
