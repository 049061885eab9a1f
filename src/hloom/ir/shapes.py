"""Shapes and layouts."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import field

from hloom.ir.types import ElementType
from hloom.records import record

Dims = tuple[int, ...]


@record(slots=True)
class Layout:
    minor_to_major: Dims
    details: str = ""
    """What follows the colon in HLO text (tiles, element size, memory space), kept as written."""


@record(slots=True)
class Shape:
    """An array, a token or a tuple. Equality is logical: it ignores layouts."""

    type: ElementType
    dims: Dims = ()
    layout: Layout | None = field(default=None, compare=False)
    """None stands for the default, row-major one."""
    elements: tuple[Shape, ...] = ()
    """The parts of a tuple, or the one array that a pinned buffer holds."""
    dynamic: Dims = ()
    """The dimensions whose size in `dims` is only a bound, or -1 for no bound."""

    @staticmethod
    def tuple_of(elements: Iterable[Shape]) -> Shape:
        return Shape(ElementType.TUPLE, elements=tuple(elements))

    @property
    def is_tuple(self) -> bool:
        return self.type is ElementType.TUPLE

    @property
    def is_array(self) -> bool:
        return self.type.bits > 0

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def size(self) -> int:
        """The number of elements of an array; 0 for anything else."""
        return math.prod(self.dims) if self.type.bits else 0

    @property
    def bytes(self) -> int:
        if self.is_tuple:
            return sum(element.bytes for element in self.elements)
        return self.size * self.type.bytes

    @property
    def minor_to_major(self) -> Dims:
        return self.layout.minor_to_major if self.layout else tuple(reversed(range(self.rank)))

    @property
    def full_layout(self) -> Layout:
        """The layout, even where it is the default one."""
        return self.layout or Layout(self.minor_to_major)

    def with_dims(self, dims: Iterable[int]) -> Shape:
        return Shape(self.type, tuple(dims))

    def with_type(self, type: ElementType) -> Shape:
        return Shape(type, self.dims, dynamic=self.dynamic)

    def leaves(self) -> list[Shape]:
        """The arrays and tokens within, in order."""
        return [leaf for element in self.elements for leaf in element.leaves()] if self.is_tuple else [self]

    def __str__(self) -> str:
        if self.is_tuple or self.elements:
            return f"{'' if self.is_tuple else self.type}({', '.join(map(str, self.elements))})"
        sizes = (
            str(size) if dim not in self.dynamic else "?" if size < 0 else f"<={size}"
            for dim, size in enumerate(self.dims)
        )
        return f"{self.type}[{','.join(sizes)}]"

    __repr__ = __str__
