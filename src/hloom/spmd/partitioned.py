"""A per-device program together with what it means on whole arrays, and how HLO text records that."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from hloom import ops
from hloom.errors import InvalidError
from hloom.formats.hlo.shardy_attributes import frontend_attribute
from hloom.ir import Instruction, Module, Op, Shape, Sharding
from hloom.ir.module import Verbatim
from hloom.ops.asynchronous import AsyncStart
from hloom.ops.collectives import Collective
from hloom.records import record
from hloom.spmd.annotations import is_border
from hloom.spmd.device import Decision, Transfer

_WHOLE_DIMS = "hloom.whole_dims"
"""The frontend attribute that marks a per-device program. Padding hides these sizes from its shapes."""


@record
class Spread:
    """A whole argument or result, and how it lies on the devices of one replica."""

    shape: Shape
    sharding: Sharding

    @property
    def local(self) -> Shape:
        return self.sharding.local(self.shape)

    def index(self, partition: int) -> tuple[slice, ...]:
        """The part of the whole array that a device holds. Its tile may go on, with padding."""
        dims, mesh = self.sharding.dims, self.sharding.mesh
        tiles = [int(mesh.position(dim.axes)[partition]) if dim.axes else 0 for dim in dims] or [
            0
        ] * self.shape.rank
        blocks = zip(tiles, self.local.dims, self.shape.dims)
        return tuple(
            slice(min(tile * block, size), min((tile + 1) * block, size)) for tile, block, size in blocks
        )

    def part(self, partition: int) -> int:
        """Which of the parts of an unreduced array a device holds; 0 for any other array."""
        sharding = self.sharding
        if sharding.everywhere == "unreduced":
            return partition
        return int(sharding.mesh.position(sharding.unreduced)[partition]) if sharding.unreduced else 0


@record
class Partitioned:
    module: Module
    """The program of each device."""
    arguments: tuple[Spread, ...]
    results: tuple[Spread, ...]
    transfers: tuple[Transfer, ...]
    replicated: tuple[Instruction, ...] = ()
    """Ops on split arrays that have no rule, so that every device does them whole."""
    decisions: tuple[Decision, ...] = ()

    @property
    def devices(self) -> int:
        return self.module.num_partitions * self.module.replica_count


def mark(spreads: Sequence[Spread]) -> Verbatim:
    dims = json.dumps([spread.shape.dims for spread in spreads], separators=(",", ":"))
    return (("frontend_attributes", f'{{{_WHOLE_DIMS}="{dims}"}}'),)


def all_ops(module: Module) -> Iterator[Op]:
    for computation in module.computations():
        for instruction in computation.instructions:
            yield instruction.op.work if isinstance(instruction.op, AsyncStart) else instruction.op


def transfers_in(module: Module, added: Iterable[Transfer]) -> tuple[Transfer, ...]:
    """Every collective of a per-device program: those of `added` that are left, and its own."""
    known = {transfer.collective: transfer for transfer in added}
    return tuple(
        known.get(instruction) or Transfer(instruction, instruction, "the program asks for it")
        for computation in module.computations()
        for instruction in computation.instructions
        if isinstance(getattr(instruction.op, "work", instruction.op), Collective)
    )


def with_device_counts(module: Module) -> Module:
    """Older dumps leave the number of devices out of their header, but their groups and shardings show it."""
    if module.num_partitions * module.replica_count > 1:
        return module
    shardings = (end.sharding for end in (*module.entry.parameters, module.entry.root) if end.sharding)
    sizes = [leaf.mesh.size for sharding in shardings for leaf in sharding.elements or [sharding]]
    partitions, replicas, devices = max(sizes, default=1), 1, 1
    for op in all_ops(module):
        groups = getattr(op, "replica_groups", ()) or getattr(op, "source_target_pairs", ())
        count, is_global = 1 + max(map(max, groups), default=0), getattr(op, "use_global_device_ids", None)
        if is_global:
            devices = max(devices, count)
        elif is_global is None and getattr(op, "channel_id", None) is not None:
            partitions = max(partitions, count)
        else:
            replicas = max(replicas, count)
    return replace(module, num_partitions=max(partitions, devices // replicas), replica_count=replicas)


def is_per_device(module: Module) -> bool:
    """Whether a module is partitioned already: it says so, or addresses partitions but has no region."""
    if frontend_attribute(module.verbatim, _WHOLE_DIMS) is not None:
        return True
    found = list(all_ops(module))
    crosses = (isinstance(op, Collective) and getattr(op, "channel_id", None) is not None for op in found)
    addresses = any(crosses) or any(isinstance(op, ops.PartitionId) for op in found)
    return addresses and not any(map(is_border, found))


def as_partitioned(module: Module) -> Partitioned:
    """Reads a per-device program, whose annotations say of which whole arrays its own are tiles."""
    ends = [*module.entry.parameters, module.entry.root]
    spreads = []
    for end in ends:
        try:
            shardings = (end.sharding or Sharding()).leaves(end.shape)
        except InvalidError as error:
            raise end.error(InvalidError, error.message) from None
        for shape, sharding in zip(end.shape.leaves(), shardings):
            if sharding.mesh.size not in (1, module.num_partitions):
                raise end.error(
                    InvalidError, f"is split over {sharding.mesh.size} devices, not {module.num_partitions}"
                )
            dims = (size * count for size, count in zip(shape.dims, sharding.counts(shape.rank)))
            spreads.append(Spread(shape.with_dims(dims), sharding))
    if (text := frontend_attribute(module.verbatim, _WHOLE_DIMS)) is not None:
        spreads = _with_recorded_dims(spreads, text)
    count = len(module.argument_shapes)
    return Partitioned(module, tuple(spreads[:count]), tuple(spreads[count:]), transfers_in(module, ()))


def _with_recorded_dims(spreads: list[Spread], text: str) -> list[Spread]:
    try:
        recorded = [
            Spread(spread.shape.with_dims(map(int, dims)), spread.sharding)
            for spread, dims in zip(spreads, json.loads(text), strict=True)
        ]
    except (ValueError, TypeError, OverflowError):
        recorded = []
    if [spread.local for spread in recorded] != [spread.local for spread in spreads]:
        raise InvalidError(f"the module's {_WHOLE_DIMS} do not fit its arguments and results")
    return recorded
