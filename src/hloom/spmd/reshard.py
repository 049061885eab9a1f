"""What a device holds of a value, and turning that into another tiling of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from hloom.analysis.combiners import identity
from hloom.ir import Dims, ElementType, Instruction, Shape
from hloom.records import record
from hloom.spmd.device import Device
from hloom.spmd.grid import Digits, Grid, Tiling, digits_in
from hloom.spmd.routes import Route, Step, route


@record
class Tile:
    """One device's part of a value. Beyond the end of a dimension it may hold anything."""

    data: Instruction
    tiling: Tiling
    unreduced: Digits = ()
    """Digits along which the devices' data have yet to be combined. Till then it may be of a wider type."""
    function: str = "add"
    """What combines them."""
    owned: Instruction | None = None
    """If given, exactly one of those devices has each element, and this says which are this one's."""
    cause: tuple[Instruction, Sequence[Tiling]] | None = None
    """The op that first left the value in parts, and the tilings of its operands."""


def masked(device: Device, tile: Tile, function: str | None = None) -> Tile:
    """Replaces what others own with the identity of `function`. A product would let NaN through."""
    if tile.owned is None:
        return tile
    type = tile.data.shape.type
    function = function or {ElementType.PRED: "or", ElementType.F8E8M0FNU: "minimum"}.get(type, "add")
    data = device.apply("select", tile.owned, tile.data, device.scalar(identity(function, type), type))
    return replace(tile, data=data, function=function, owned=None)


def route_of(grid: Grid, shape: Shape, tile: Tile, target: Tiling) -> Route:
    return route(grid.sizes, shape.dims, tile.tiling, tile.unreduced, target)


def cost_of(grid: Grid, shape: Shape, tile: Tile, target: Tiling) -> int:
    """In bytes for one device."""
    return route_of(grid, shape, tile, target).cost * tile.data.shape.type.bytes


def reshard(device: Device, shape: Shape, tile: Tile, target: Tiling) -> Instruction:
    """The running device's tile, under `target`, of a value whose whole shape is `shape`."""
    grid = device.grid
    if tile.tiling == target and not tile.unreduced:
        return tile.data
    if not shape.size:
        return device.full(0, grid.local(shape, target))
    device.reason = f"{shape} from {grid.describe(tile.tiling, tile.unreduced)} to {grid.describe(target)}"
    tile, user = masked(device, tile), device.cause
    if tile.cause:
        device.cause, tilings = tile.cause
        device.reason += f", as its operands are {' and '.join(grid.describe(own) for own in tilings if own)}"
    data, state = tile.data, Step("resize", tile.tiling, tile.unreduced, tile.data.shape.dims)
    for step in route_of(grid, shape, tile, target).steps:
        data, state = _take(device, data, state, step, tile.function), step
        if not step.unreduced:
            data = device.convert(data, shape.type)
    device.cause = user
    return data


def _take(device: Device, data: Instruction, state: Step, step: Step, function: str) -> Instruction:
    grid = device.grid
    gained = [new[len(old) :] for old, new in zip(state.tiling, step.tiling)]
    lost = [old[len(new) :] for old, new in zip(state.tiling, step.tiling)]
    changed = [dim for dim, digits in enumerate(zip(gained, lost)) if any(digits)]
    match step.kind:
        case "resize":
            for dim, (old, new) in enumerate(zip(state.dims, step.dims)):
                data = device.pad(data, dim, (0, new - old, 0))
        case "slice":
            for dim in changed:
                data = device.cut(data, dim, grid.position(gained[dim]) * step.dims[dim], step.dims[dim])
        case "reduce-scatter":
            data = device.reduce_scatter(data, changed[0], function, grid.groups(gained[changed[0]]))
        case "all-reduce":
            data = device.all_reduce(data, function, grid.groups(state.unreduced))
        case "all-gather":
            data = device.all_gather(data, changed[0], grid.groups(lost[changed[0]]))
        case "all-to-all":
            data = _all_to_all(device, data, tuple(gained), tuple(lost), step.dims)
        case "permute":
            # Devices that differ in other digits may hold different values: they are in a manual region.
            have, want = digits_in(state.tiling), digits_in(step.tiling)
            fixed = grid.others(have + want)
            data = device.exchange(data, grid.position(fixed + have), grid.position(fixed + want))
    return data


def _all_to_all(device: Device, data: Instruction, gained: Tiling, lost: Tiling, dims: Dims) -> Instruction:
    """Gives each moving digit a dimension of its own, and exchanges along all of those at once."""
    sizes, moving, rank = device.grid.sizes, digits_in(gained), len(dims)
    rest = tuple(map(min, data.shape.dims, dims))

    def labels(tiling: Tiling) -> list[int]:
        """Dimension `d` is labelled `d`, and digit `g` is labelled `rank + g`."""
        return [label for dim in range(rank) for label in (*(rank + digit for digit in tiling[dim]), dim)]

    def extents(order: list[int]) -> list[int]:
        return [rest[label] if label < rank else sizes[label - rank] for label in order]

    before, front, after = labels(gained), [*(rank + digit for digit in moving), *range(rank)], labels(lost)
    data = device.transpose(device.reshape(data, extents(before)), map(before.index, front))
    data = device.reshape(data, (math.prod(sizes[digit] for digit in moving), *rest))
    data = device.reshape(device.all_to_all(data, 0, device.grid.groups(moving)), extents(front))
    return device.reshape(device.transpose(data, map(front.index, after)), dims)
