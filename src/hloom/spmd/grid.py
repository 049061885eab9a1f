"""The devices as a grid whose axes all have prime sizes: the digits of a device's place.

Every axis or sub-axis of a mesh is a run of digits, so the partitioner never compares or cuts axes.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from hloom.formats.hlo.shardings import print_sharding
from hloom.ir import Array, Dims, Shape, Sharding
from hloom.ir.sharding import Axes, DimSharding, Mesh, MeshAxis
from hloom.records import record

Digits = tuple[int, ...]
"""By their numbers in the grid, major first."""
Tiling = tuple[Digits, ...]
"""The digits that split each dimension of an array."""


def whole(rank: int) -> Tiling:
    return ((),) * rank


def digits_in(tiling: Tiling) -> Digits:
    return tuple(digit for digits in tiling for digit in digits)


def primes(number: int) -> list[int]:
    found, prime = [], 2
    while number > 1:
        if number % prime:
            prime += 1
        else:
            found.append(prime)
            number //= prime
    return found


@record
class Placement:
    """A sharding in the grid's terms."""

    tiling: Tiling
    unreduced: Digits = ()
    is_exact: bool = True
    """Otherwise the tiles are the same, but other devices hold them."""


class Grid:
    def __init__(self, mesh: Mesh, cuts: Iterable[MeshAxis] = ()) -> None:
        self.mesh, self.size = mesh, mesh.size
        self.axes = tuple(
            MeshAxis(part.name, part.before * math.prod(sizes[:n]), size)
            for part in mesh.parts(cuts)
            for sizes in [primes(part.size)]
            for n, size in enumerate(sizes)
        )
        self.sizes = tuple(axis.size for axis in self.axes)
        self.digits = tuple(range(len(self.axes)))
        self._positions: dict[Digits, Array] = {}
        self._found: dict[tuple[Mesh, Axes], Digits | None] = {}

    @staticmethod
    def choose(devices: int, shardings: Sequence[Sharding]) -> Grid:
        """The grid that expresses the most of `shardings`; of equals, that of the earliest."""
        distinct = [sharding for sharding in dict.fromkeys(shardings) if sharding.mesh.size == devices]
        best, most = Grid(Mesh((("_0", devices),))), -1
        for mesh, parts in dict.fromkeys((s.mesh, s.mesh.parts(s.axes)) for s in distinct):
            grid = Grid(mesh, parts)
            fitting = sum(grid.place(sharding, len(sharding.dims)).is_exact for sharding in distinct)
            if fitting > most:
                best, most = grid, fitting
            if most == len(distinct):
                break
        return best

    def count(self, digits: Iterable[int]) -> int:
        return math.prod([self.sizes[digit] for digit in digits])

    def local(self, shape: Shape, tiling: Tiling) -> Shape:
        if not any(tiling):
            return shape
        return shape.with_dims([-(-size // self.count(digits)) for size, digits in zip(shape.dims, tiling)])

    def position(self, digits: Digits) -> Array:
        """For each device, which tile it holds of a dimension that these digits split."""
        if digits not in self._positions:
            self._positions[digits] = self.mesh.position(self.axes[digit] for digit in digits)
        return self._positions[digits]

    def others(self, digits: Iterable[int]) -> Digits:
        return tuple(sorted(set(self.digits).difference(digits)))

    def groups(self, digits: Digits) -> Array:
        """Rows of devices that differ in these digits alone, each in the order of their tiles."""
        return np.argsort(self.position(self.others(digits) + digits)).reshape(-1, self.count(digits))

    def find(self, mesh: Mesh, axes: Axes) -> Digits | None:
        """The digits that put each device where these axes do, if there are any."""
        if (mesh, axes) not in self._found:
            self._found[mesh, axes] = self._spell(mesh.position(axes), math.prod(axis.size for axis in axes))
        return self._found[mesh, axes]

    def _spell(self, position: Array, count: int) -> Digits | None:
        found: list[int] = []
        while count > 1:
            for digit, size in enumerate(self.sizes):
                if count % size == 0 and np.array_equal(position // (count // size), self.position((digit,))):
                    break
            else:
                return None
            found.append(digit)
            count //= size
            position = position % count
        return tuple(found)

    def place(self, sharding: Sharding, rank: int) -> Placement:
        if sharding.everywhere == "unreduced":
            return Placement(whole(rank), self.digits)
        runs = [*([dim.axes for dim in sharding.dims] or [()] * rank), sharding.unreduced]
        exact = [digits for axes in runs if (digits := self.find(sharding.mesh, axes)) is not None]
        if len(exact) == len(runs):
            return Placement(tuple(exact[:-1]), exact[-1])
        free = list(self.digits)

        def take(prime: int) -> int:
            return free.pop([self.sizes[digit] for digit in free].index(prime))

        near = [tuple(take(prime) for axis in axes for prime in primes(axis.size)) for axes in runs]
        return Placement(tuple(near[:-1]), near[-1], is_exact=False)

    def sharding(self, tiling: Tiling, unreduced: Digits = ()) -> Sharding:
        dims = tuple(DimSharding(self._joined(digits)) for digits in tiling)
        return Sharding(self.mesh, dims, unreduced=self._joined(unreduced))

    def _joined(self, digits: Digits) -> Axes:
        axes: list[MeshAxis] = []
        for axis in (self.axes[digit] for digit in digits):
            if axes and (axes[-1].name, axes[-1].before * axes[-1].size) == (axis.name, axis.before):
                axes[-1] = MeshAxis(axis.name, axes[-1].before, axes[-1].size * axis.size)
            else:
                axes.append(axis)
        return tuple(axes)

    def describe(self, tiling: Tiling, unreduced: Digits = ()) -> str:
        """In the mesh's own names if it has any, and otherwise as HLO would."""
        sharding = self.sharding(tiling, unreduced)
        if not self.mesh.axes or self.mesh.axes[0][0] == "_0":
            return print_sharding(sharding)

        def names(axes: Axes) -> str:
            words = (
                a.name if a == self.mesh.axis(a.name) else f"{a.name}:({a.before}){a.size}" for a in axes
            )
            return f"{{{','.join(words)}}}"

        text = f"[{', '.join(names(dim.axes) for dim in sharding.dims)}]"
        return f"{text} unreduced={names(sharding.unreduced)}" if unreduced else text


def replaced(dims: Dims, dim: int, size: int) -> Dims:
    return (*dims[:dim], size, *dims[dim + 1 :])
