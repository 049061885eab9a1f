"""Supplies the collectives of a program whose devices are threads, by planning each for a native routine."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any

from hloom import ops
from hloom.analysis.combiners import function_in_any_order
from hloom.backend.artifact import ExternalCall
from hloom.backend.objects import Code, once
from hloom.errors import InvalidError, UnsupportedError
from hloom.ir import Array, Computation, Dims, ElementType, Module, Shape
from hloom.ops.collectives import Collective
from hloom.runtime.buffers import address_of, words
from hloom.runtime.calls.callbacks import Callback
from hloom.runtime.calls.externals import SIGNATURE, External, call_error, in_place_external, python_external
from hloom.runtime.devices import exchanges, meetings
from hloom.runtime.devices.collectives import mapping
from hloom.runtime.devices.exchanges import CHUNK_BYTES, Plan
from hloom.runtime.devices.groups import groups_of
from hloom.runtime.devices.ragged import ragged_all_to_all
from hloom.runtime.devices.rendezvous import SEAT_KEY
from hloom.runtime.executable import Executable
from hloom.runtime.routines.writer import native

Shares = list[tuple[int, int, int, int]]
"""An `exchanges.Share` for each operand."""
_NO_CALL = External(0, 0, None)


@once
def _routines() -> Code:
    moves = exchanges.gather, exchanges.trade, exchanges.shift, exchanges.fold, exchanges.identify
    return native(*moves, exchanges.chunk_of, meetings.meet)


class SharedMemory:
    def __init__(self, module: Module, compile: Callable[[Module], Executable]) -> None:
        """`compile` makes the combiners."""
        self._module, self._compile = module, compile
        self._devices = range(module.num_partitions * module.replica_count)
        self._combiners: dict[tuple[object, ElementType], External] = {}
        self._party = cache(lambda kind, members: words([len(members), *members]))
        """Devices meet if they have the same party. So they do in like collectives of different branches."""

    def __call__(self, call: ExternalCall) -> External | None:
        op: Any = call.op
        if isinstance(op, ops.PartitionId | ops.ReplicaId):
            numbers = (divmod(device, self._module.num_partitions) for device in self._devices)
            roles = [(0, number[isinstance(op, ops.PartitionId)]) for number in numbers]
            return self._external(call, "identify", roles, [])
        if not isinstance(op, Collective):
            return None
        groups = groups_of(call, self._module)
        whole: Shares = [(1, each.bytes, 0, 0) for each in call.operands]
        if isinstance(op, ops.CollectivePermute | ops.CollectiveBroadcast):
            return self._external(call, "shift", self._sources(call, groups), whole)
        members, dim = len(groups[0]), getattr(op, "dimension", None)
        functions = tuple(function_in_any_order(each, call.results[0].type) for each in op.called)
        roles = self._roles((type(op), dim, functions, call.operands), groups)
        if isinstance(op, ops.RaggedAllToAll):
            swap = partial(self._swap, call, roles)
            return in_place_external(call, partial(ragged_all_to_all, call, members, swap))
        parts = 1 if isinstance(op, ops.AllGather) else members
        shares = whole if dim is None else [_share(each, dim, parts) for each in call.operands]
        if isinstance(op, ops.AllGather | ops.AllToAll):
            return self._external(call, "trade" if dim is None else "gather", roles, shares)
        return self._external(call, "fold", roles, shares, self._combiner(call, call.op.called[0]))

    def _roles(self, kind: object, groups: Iterable[Dims]) -> list[tuple[int, int]]:
        """A party and a place for each device. One that is in no group is a party of its own."""
        places = {device: (group, place) for group in groups for place, device in enumerate(group)}
        found = (places.get(device, ((device,), 0)) for device in self._devices)
        return [(ctypes.addressof(self._party(kind, group)), place) for group, place in found]

    def _sources(self, call: ExternalCall, groups: list[Dims]) -> list[tuple[int, int]]:
        """A device waits only for those that pairs connect it with."""
        first = isinstance(call.op, ops.CollectivePermute)
        sources = {target: group[0] for group in groups for target in group[first:]}
        connected = {device: {device} for device in self._devices}
        for target, source in sources.items():
            smaller, larger = sorted((connected[target], connected[source]), key=len)
            larger |= smaller
            connected.update(dict.fromkeys(smaller, larger))
        parties = [tuple(sorted(each)) for each in {id(each): each for each in connected.values()}.values()]
        roles = self._roles((call.operands, frozenset(sources.items())), parties)
        return [(party, sources.get(device, -1)) for device, (party, _) in enumerate(roles)]

    def _combiner(self, call: ExternalCall, computation: Computation) -> External:
        type = call.results[0].type
        key = function_in_any_order(computation, type) or computation, type
        if key not in self._combiners:
            chunk = Shape(type, (CHUNK_BYTES // type.bytes,))
            combine = self._compile(mapping(computation, chunk))
            try:
                self._combiners[key] = External(*combine.native, combine)
            except UnsupportedError:  # the reference back end
                shapes = ExternalCall(call.op, (chunk, chunk), (chunk,), call.name, call.source)
                self._combiners[key] = python_external(shapes, lambda operands: combine(*operands))
        return self._combiners[key]

    def _external(
        self,
        call: ExternalCall,
        routine: str,
        roles: Sequence[tuple[int, int]],
        shares: Shares,
        combiner: External = _NO_CALL,
    ) -> External:
        def complain(device: int, awaited: int) -> None:
            raise call_error(
                call, InvalidError, f"device {device} waits for device {awaited}, which does not come"
            )

        callback = Callback(complain, 2)
        tables = [words([word for row in rows for word in row]) for rows in (roles, shares)]
        plan = Plan.packed(
            seat_key=SEAT_KEY.value, roles=ctypes.addressof(tables[0]),
            array_count=len(shares), arrays=ctypes.addressof(tables[1]),
            combine=combiner.call, combine_state=combiner.state,
            complain=callback.call, complain_state=callback.state,
        )  # fmt: skip
        return External(
            _routines()[routine], ctypes.addressof(plan), (plan, tables, callback, self._party, combiner)
        )

    def _swap(
        self,
        call: ExternalCall,
        roles: list[tuple[int, int]],
        sent: Sequence[Array],
        received: Sequence[Array],
    ) -> None:
        trade = self._external(call, "trade", roles, [(1, part.nbytes, 0, 0) for part in received])
        tables = (words([*map(address_of, parts)]) for parts in (sent, received))
        Executable.raise_for(SIGNATURE(trade.call)(trade.state, *tables))


def _share(operand: Shape, dim: int, parts: int) -> tuple[int, int, int, int]:
    """Of so many equal parts along a dimension."""
    row = math.prod(operand.dims[dim:]) * operand.type.bytes
    return math.prod(operand.dims[:dim]), row // parts, row, row // parts * (parts > 1)
