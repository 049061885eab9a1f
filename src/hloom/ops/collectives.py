"""Communication between devices."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from hloom.errors import InvalidError
from hloom.ir import Computation, Dims, ElementType, Module, Op, Shape
from hloom.ir.factors import Factors
from hloom.ir.module import Runs
from hloom.ops import checks
from hloom.ops.asynchronous import AsyncStart
from hloom.records import record

__all__ = [
    "AllGather",
    "AllReduce",
    "AllToAll",
    "Collective",
    "CollectiveBroadcast",
    "CollectivePermute",
    "PartitionId",
    "RaggedAllToAll",
    "ReduceScatter",
    "ReplicaId",
]

Groups = tuple[Dims, ...]
"""Lists of devices. No list at all stands for one that holds every device."""


@record
class Collective(Op):
    """An op that every device of a group must reach, in the same order."""

    PER_DEVICE = True

    @property
    def has_effects(self) -> bool:
        return True


@record
class AllReduce(Collective):
    """Combines each operand over a group, and gives every member the result."""

    OPCODE = "all-reduce"
    to_apply: Computation
    replica_groups: Groups = ()
    channel_id: int | None = None
    use_global_device_ids: bool = False

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        _check_global_ids(self)
        _group_sizes(self.replica_groups)
        checks.combiner("to_apply", self.to_apply, checks.arrays(operands)[:1])
        checks.same_type("the operands", operands)
        return checks.one_or_tuple(operands)

    def add_factors(self, factors: Factors) -> None:
        factors.pointwise()

    def runs(self, operands: Sequence[Shape], size: int) -> Runs:
        return [(self.to_apply, sum(operand.size for operand in operands))]


@record
class AllGather(Collective):
    """Joins each operand over a group, along one dimension."""

    OPCODE = "all-gather"
    dimension: int
    replica_groups: Groups = ()
    channel_id: int | None = None
    use_global_device_ids: bool = False

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        return _resized(self, operands, given)

    def add_factors(self, factors: Factors) -> None:
        factors.whole_along(self.dimension)


@record
class ReduceScatter(Collective):
    """Combines each operand over a group, and gives each member one part of a dimension."""

    OPCODE = "reduce-scatter"
    dimension: int
    to_apply: Computation
    replica_groups: Groups = ()
    channel_id: int | None = None
    use_global_device_ids: bool = False

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        checks.combiner("to_apply", self.to_apply, checks.arrays(operands)[:1])
        checks.same_type("the operands", operands)
        return _resized(self, operands, given)

    def add_factors(self, factors: Factors) -> None:
        factors.whole_along(self.dimension)

    def runs(self, operands: Sequence[Shape], size: int) -> Runs:
        return [(self.to_apply, sum(operand.size for operand in operands))]


@record
class AllToAll(Collective):
    """Sends part `i` of a dimension to member `i`, and joins what arrives along the same dimension."""

    OPCODE = "all-to-all"
    dimension: int | None = None
    """None for the form with one operand for each member, and a tuple as its result."""
    replica_groups: Groups = ()
    channel_id: int | None = None

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        members = _group_size(self.replica_groups)
        if self.dimension is None:
            checks.same_dims("the operands", checks.arrays(operands, members))
            checks.same_type("the operands", operands)
            return Shape.tuple_of(operands)
        for operand in checks.arrays(operands):
            checks.dimension("dimensions[0]", self.dimension, operand.rank, operand)
            _check_split(operand, self.dimension, members or 1)
        return checks.one_or_tuple(operands)

    def add_factors(self, factors: Factors) -> None:
        factors.whole_along(self.dimension)


@record
class RaggedAllToAll(Collective):
    """Sends runs of rows to each member, which writes them over a copy of its second operand.

    Its operands are (input, output, input_offsets, send_sizes, output_offsets, recv_sizes). The four vectors
    have as many elements for one member as for another, and `output_offsets` count in the receiver's rows.
    """

    OPCODE = "ragged-all-to-all"
    replica_groups: Groups = ()
    channel_id: int | None = None

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        data, output, *vectors = checks.arrays(operands, 6)
        checks.at_least(f"the rank of the input {data}", data.rank, 1)
        checks.expect("the output", output, data.with_dims((*(output.dims[:1] or (1,)), *data.dims[1:])))
        checks.same_dims("the offsets and sizes", vectors)
        for vector in vectors:
            checks.of_kind("each of the offsets and sizes", vector, "signed", "unsigned")
        if vectors[0].rank != 1 or not vectors[0].size:
            raise InvalidError(f"the offsets and sizes must be vectors with elements, but are {vectors[0]}")
        _check_split(vectors[0], 0, _group_size(self.replica_groups) or 1)
        return output


@record
class CollectivePermute(Collective):
    """Sends the operands from each source to its target. A device that is no target gets zeros."""

    OPCODE = "collective-permute"
    source_target_pairs: Groups
    channel_id: int | None = None

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        for pair in self.source_target_pairs:
            if len(pair) != 2:
                raise InvalidError(f"source_target_pairs holds {checks.listed(pair)}, which is not a pair")
        for end, devices in zip(("sources", "targets"), zip(*self.source_target_pairs)):
            _check_devices(f"the {end} of source_target_pairs", devices)
        return checks.one_or_tuple(checks.arrays(operands))

    def add_factors(self, factors: Factors) -> None:
        factors.pointwise()


@record
class CollectiveBroadcast(Collective):
    """Gives each member of a group the first member's operands. A device in no group gets zeros."""

    OPCODE = "collective-broadcast"
    replica_groups: Groups = ()
    channel_id: int | None = None

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        _group_sizes(self.replica_groups)
        return checks.one_or_tuple(checks.arrays(operands))

    def add_factors(self, factors: Factors) -> None:
        factors.pointwise()


@record
class PartitionId(Op):
    """Which partition this is."""

    OPCODE = "partition-id"
    PER_DEVICE = True

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        checks.count(operands, 0)
        return Shape(ElementType.U32)


@record
class ReplicaId(Op):
    """Which replica this is."""

    OPCODE = "replica-id"
    PER_DEVICE = True

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        checks.count(operands, 0)
        return Shape(ElementType.U32)


def depends_on_device(op: Op) -> bool:
    """Whether an op communicates, or asks which device it is on."""
    return (op.work if isinstance(op, AsyncStart) else op).PER_DEVICE


def mentions_devices(module: Module) -> bool:
    """Whether a module has a sharding, or an op that depends on the device."""
    instructions = (instruction for c in module.computations() for instruction in c.instructions)
    return module.num_partitions > 1 or any(i.sharding or depends_on_device(i.op) for i in instructions)


def _resized(op: AllGather | ReduceScatter, operands: Sequence[Shape], given: Shape | None) -> Shape:
    _check_global_ids(op)
    dim, gathers = op.dimension, isinstance(op, AllGather)
    for operand in checks.arrays(operands):
        checks.dimension("dimensions[0]", dim, operand.rank, operand)
    members = _group_size(op.replica_groups)
    # With a channel and replica ids, a group spans all partitions too: only the result says how many.
    spans_partitions = op.channel_id is not None and not op.use_global_device_ids
    if members is None or (spans_partitions and given is not None):
        result = next(iter(checks.declared(given).leaves()), operands[0])
        sizes = (result.dims[dim] if dim < result.rank else 0, operands[0].dims[dim])
        whole, part = sizes if gathers else reversed(sizes)
        members = (members or 1) * max(whole // max(part * (members or 1), 1), 1)
    results = []
    for operand in operands:
        if not gathers:
            _check_split(operand, dim, members)
        size = operand.dims[dim] * members if gathers else operand.dims[dim] // members
        results.append(operand.with_dims((*operand.dims[:dim], size, *operand.dims[dim + 1 :])))
    return checks.one_or_tuple(results)


def _check_split(operand: Shape, dim: int, members: int) -> None:
    if operand.dims[dim] % members:
        raise InvalidError(f"dimension {dim} of {operand} must divide evenly among {members} devices")


def _check_global_ids(op: AllReduce | AllGather | ReduceScatter) -> None:
    if op.use_global_device_ids and op.channel_id is None:
        raise InvalidError("use_global_device_ids needs a channel_id")


def _check_devices(what: str, devices: Sequence[int]) -> None:
    seen: set[int] = set()
    for device in devices:
        if device < 0 or device in seen:
            raise InvalidError(f"{what} must be different and not negative, but hold {device}")
        seen.add(device)


@lru_cache(maxsize=64)
def _group_sizes(groups: Groups) -> frozenset[int]:
    if not all(groups):
        raise InvalidError("replica_groups must not hold an empty group")
    _check_devices("the devices of replica_groups", [device for group in groups for device in group])
    return frozenset(map(len, groups))


def _group_size(groups: Groups) -> int | None:
    sizes = _group_sizes(groups)
    if len(sizes) > 1:
        raise InvalidError(
            f"replica_groups must be of one size, but have sizes {checks.listed(sorted(sizes))}"
        )
    return next(iter(sizes), None)
