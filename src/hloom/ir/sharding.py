"""How a value is laid out over devices.

One form holds Shardy's annotations and HLO's: an HLO tile assignment is a mesh with an axis for each of its
dimensions.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

import numpy as np

from hloom import limits
from hloom.errors import InvalidError
from hloom.ir.shapes import Dims, Shape
from hloom.ir.types import Array
from hloom.records import record


@dataclass(frozen=True, order=True)
class MeshAxis:
    """An axis of a mesh, or the part of one that Shardy writes as `"name":(before)size`."""

    name: str
    before: int
    size: int

    def is_in(self, other: MeshAxis) -> bool:
        return self.name == other.name and other.before <= self.before < other.before * other.size


Axes = tuple[MeshAxis, ...]


@record
class Mesh:
    """Devices in a grid with named axes. Without axes it is one device, or stands for any mesh."""

    axes: tuple[tuple[str, int], ...] = ()
    devices: Dims = ()
    """Their numbers in row-major order. Empty if they count up from 0."""

    def __post_init__(self) -> None:
        if len(dict(self.axes)) < len(self.axes) or any(size < 1 for _, size in self.axes):
            raise InvalidError(f"the axes of a mesh need distinct names and positive sizes: {self.axes}")
        limits.DEVICES.check(self.size)
        if self.devices and not len(self.devices) == len(set(self.devices)) == self.size:
            raise InvalidError(f"a mesh of {self.size} devices lists {len(set(self.devices))} distinct ones")

    @property
    def size(self) -> int:
        return math.prod(size for _, size in self.axes)

    def axis(self, name: str) -> MeshAxis:
        sizes = dict(self.axes)
        if name not in sizes:
            raise InvalidError(f"the mesh has no axis {name!r}, only {list(sizes)}")
        return MeshAxis(name, 1, sizes[name])

    def parts(self, used: Iterable[MeshAxis]) -> Axes:
        """All axes, major first, cut wherever one of `used` begins or ends."""
        cuts = {name: {1, size} for name, size in self.axes}
        for axis in used:
            cuts[axis.name] |= {axis.before, axis.before * axis.size}
        return tuple(
            MeshAxis(name, low, high // low) for name in cuts for low, high in pairwise(sorted(cuts[name]))
        )

    def position(self, axes: Iterable[MeshAxis]) -> Array:
        """For each device by its number, where it stands along `axes`, of which the first is major."""
        places = np.argsort(self.devices) if self.devices else np.arange(self.size)
        spans, span = {}, self.size
        for name, size in self.axes:
            spans[name], span = span, span // size
        position = np.zeros_like(places)
        for axis in axes:
            stride = spans[axis.name] // (axis.before * axis.size)
            position = position * axis.size + places // stride % axis.size
        return position


@record
class DimSharding:
    axes: Axes = ()
    is_open: bool = False
    """Whether propagation may split the dimension further."""
    priority: int = 0

    @property
    def count(self) -> int:
        return math.prod(axis.size for axis in self.axes)


@record
class Sharding:
    """An HLO or Shardy annotation. The default one is replicated."""

    mesh: Mesh = Mesh()
    dims: tuple[DimSharding, ...] = ()
    """Empty if no dimension is split."""
    replicated: Axes = ()
    """Axes that propagation must not add."""
    unreduced: Axes = ()
    """Axes along which devices hold parts that `reduction` has yet to combine."""
    manual: Axes = ()
    """Axes along which the value is each device's own."""
    reduction: str = "add"
    everywhere: Literal["manual", "unreduced", "unknown"] | None = None
    """What holds along every axis of whatever the mesh is."""
    elements: tuple[Sharding, ...] | None = None
    """For a tuple: one for each array within it."""
    text: str = field(default="", compare=False)
    """The HLO text that it was read from, which has details of no meaning here, such as metadata."""

    def __post_init__(self) -> None:
        axes = sorted(self.axes)
        for axis in axes:
            whole = self.mesh.axis(axis.name).size
            if axis.before < 1 or axis.size < 1 or whole % (axis.before * axis.size):
                raise InvalidError(
                    f"{axis.name!r}:({axis.before}){axis.size} is not a part of an axis of size {whole}"
                )
        for first, second in pairwise(axes):
            if first.name == second.name and second.before % (first.before * first.size):
                raise InvalidError(f"a sharding uses the mesh axis {first.name!r} twice")

    @property
    def axes(self) -> Axes:
        split = (axis for dim in self.dims for axis in dim.axes)
        return (*split, *self.replicated, *self.unreduced, *self.manual)

    @property
    def only_device(self) -> int | None:
        """The device that holds all of the value, if it is placed on one."""
        mesh = self.elements[0].mesh if self.elements else self.mesh
        return mesh.devices[0] if mesh.devices and not mesh.axes else None

    def leaves(self, shape: Shape) -> tuple[Sharding, ...]:
        """The sharding of each array within a value of this shape, or an `InvalidError`."""
        shapes = shape.leaves()
        found = (self,) * len(shapes) if self.elements is None else self.elements
        if not shapes:
            return ()
        if len(found) != len(shapes):
            raise InvalidError(f"the sharding has {len(found)} elements, but {shape} has {len(shapes)}")
        for sharding, leaf in zip(found, shapes):
            if sharding.dims and len(sharding.dims) != leaf.rank:
                raise InvalidError(
                    f"the sharding has {len(sharding.dims)} dimensions, but {leaf} has {leaf.rank}"
                )
        return found

    def counts(self, rank: int) -> Dims:
        """Into how many tiles each dimension is split."""
        return tuple(dim.count for dim in self.dims) or (1,) * rank

    def local(self, shape: Shape) -> Shape:
        """The shape of one device's tile. Where a size does not divide, the last tiles end in padding."""
        return shape.with_dims(-(-size // count) for size, count in zip(shape.dims, self.counts(shape.rank)))


UNKNOWN = Sharding(everywhere="unknown")
