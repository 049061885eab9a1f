"""What every method of sorting is asked, on any target."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hloom.loops.build import cast
from hloom.loops.nodes import Buffer, Expr
from hloom.loops.writer import BlockWriter
from hloom.records import record


@record
class RowsToSort:
    """A method sorts places within a row, and the elements move once, at the end."""

    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
    sources: Sequence[int | None]
    """For each output, the input whose elements it gets; or None, for their places."""
    length: int
    kept: int
    """How many elements of each sorted row are wanted."""

    @property
    def count(self) -> int:
        return self.inputs[0].size // self.length

    def elements(self, row: Expr, place: Expr) -> list[Expr]:
        return [buffer[row * self.length + place] for buffer in self.inputs]

    def deliver(self, code: BlockWriter[Any], row: Expr, rank: Expr, place: Expr) -> None:
        """Stores the elements at `place` as those of this rank."""
        elements = self.elements(row, place)
        for buffer, source in zip(self.outputs, self.sources):
            value = cast(place, buffer.type) if source is None else elements[source]
            code.store(buffer, row * self.kept + rank, value)
