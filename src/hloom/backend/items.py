"""A scheduled program: a back end's own units of work, under the program's control flow."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Generic, TypeAlias, TypeVar

from hloom.loops.nodes import Buffer
from hloom.loops.program import Control, External, Program, Swap
from hloom.records import record


class Unit(ABC):
    """Work that ends before the next item begins."""

    @property
    @abstractmethod
    def buffers(self) -> list[Buffer]:
        """The homes of all that it reads or writes."""

    def room_for(self, buffer: Buffer) -> int:
        """The bytes that it needs of a temporary."""
        return buffer.bytes


U = TypeVar("U", bound=Unit, covariant=True)


@record(eq=False)
class Branching(Generic[U]):
    step: Control
    blocks: Sequence[Sequence[Item[U]]]


Item: TypeAlias = U | Branching[U] | External | Swap


def items_in(items: Sequence[Item[U]]) -> Iterator[Item[U]]:
    for item in items:
        yield item
        if isinstance(item, Branching):
            for block in item.blocks:
                yield from items_in(block)


def buffers_of(item: Item[Unit], program: Program) -> list[Buffer]:
    """What the item itself touches, apart from the blocks within it."""
    if isinstance(item, Unit):
        return item.buffers
    step = item.step if isinstance(item, Branching) else item
    return [program.home(buffer) for buffer in (*step.reads, *step.writes)]
