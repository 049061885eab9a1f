"""Which devices a collective joins. Devices count partitions first, then replicas."""

from __future__ import annotations

from typing import Any

from hloom import ops
from hloom.backend.artifact import ExternalCall
from hloom.errors import InvalidError
from hloom.ir import Dims, Module
from hloom.runtime.calls.externals import call_error


def groups_of(call: ExternalCall, module: Module) -> list[Dims]:
    """For a permute, its pairs. They are checked against the module and the shapes."""
    op: Any = call.op
    if isinstance(op, ops.CollectivePermute):
        return _by_device(call, module, op.source_target_pairs)
    groups = _by_device(call, module, op.replica_groups)
    if not isinstance(op, ops.CollectiveBroadcast):
        if (
            len({device for group in groups for device in group})
            < module.num_partitions * module.replica_count
        ):
            raise call_error(call, InvalidError, "its replica_groups must hold every device")
        _check_sizes(call, op, len(groups[0]))
    return groups


def _by_device(call: ExternalCall, module: Module, listed: tuple[Dims, ...]) -> list[Dims]:
    """Whichever of the four kinds of number the op lists."""
    op: Any = call.op
    partitions, replicas = range(module.num_partitions), range(module.replica_count)
    size, spans = len(partitions), hasattr(op, "use_global_device_ids")
    if spans and op.use_global_device_ids:
        what, count, layouts = "num_partitions * replica_count", size * len(replicas), [(1, [0])]
    elif op.channel_id is None:
        what, count, layouts = "replica_count", len(replicas), [(size, [p]) for p in partitions]
    elif spans:
        what, count, layouts = "replica_count", len(replicas), [(size, list(partitions))]
    else:
        what, count, layouts = "num_partitions", size, [(1, [r * size]) for r in replicas]
    if not listed and not isinstance(op, ops.CollectivePermute):
        listed = (tuple(range(count)),)
    if (highest := max(map(max, listed), default=0)) >= count:
        raise call_error(call, InvalidError, f"it names device {highest}, but the module's {what} is {count}")
    return [
        tuple(number * stride + offset for offset in offsets for number in group)
        for stride, offsets in layouts
        for group in listed
    ]


def _check_sizes(call: ExternalCall, op: Any, members: int) -> None:
    """The verifier cannot know the size of a group that the op leaves to the module."""
    if isinstance(op, ops.RaggedAllToAll):
        fits = not call.operands[2].size % members
    elif isinstance(op, ops.AllToAll):
        dim, operands = op.dimension, call.operands
        fits = len(operands) == members if dim is None else not any(x.dims[dim] % members for x in operands)
    else:
        gathers, scatters = isinstance(op, ops.AllGather), isinstance(op, ops.ReduceScatter)
        pairs = zip(call.operands, call.results)
        fits = all(given.size * members**gathers == due.size * members**scatters for given, due in pairs)
    if not fits:
        raise call_error(call, InvalidError, f"its shapes do not fit groups of {members} devices")
