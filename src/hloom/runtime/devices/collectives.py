"""What each collective means between processes, in terms of a few exchanges of arrays.

Floating-point parts are always combined in the order of their group, so that every device gets the same
bits, on every run, and the same as among threads.
"""

from __future__ import annotations

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from hloom import ops
from hloom.analysis.combiners import function_in_any_order
from hloom.backend.artifact import ExternalCall
from hloom.ir import Array, Computation, Dims, ElementType, Instruction, Module, Shape
from hloom.ops.collectives import Collective
from hloom.records import record
from hloom.runtime.calls.externals import External, in_place_external
from hloom.runtime.devices.groups import groups_of
from hloom.runtime.devices.ragged import ragged_all_to_all
from hloom.runtime.executable import Executable

UFUNCS: dict[str, np.ufunc] = {
    "add": np.add, "multiply": np.multiply, "maximum": np.maximum, "minimum": np.minimum,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
}  # fmt: skip
_SMALL_BYTES = 1 << 14
"""Up to this size for a whole group, an all-reduce takes one exchange and not two."""


@record
class Combiner:
    function: str | None
    """Its name, if it is a known one."""
    apply: Callable[[Array, Array], object]
    """Combines the second array into the first."""

    def fold(self, rows: Array, out: Array) -> None:
        out[...] = rows[0]
        with np.errstate(all="ignore"):
            for row in rows[1:]:
                self.apply(out, row)


class Transport(ABC):
    """One device's end of the exchanges. Arrays are dense; in those of rank 2, row `i` is member `i`'s."""

    device: int

    @abstractmethod
    def all_gather(self, group: Dims, data: Array, rows: Array) -> None: ...

    @abstractmethod
    def all_to_all(self, group: Dims, sent: Array, received: Array) -> None: ...

    @abstractmethod
    def ragged(self, group: Dims, sent: Sequence[Array], received: Sequence[Array]) -> None:
        """All-to-all of one vector for each member, whose length both ends know."""

    @abstractmethod
    def broadcast(self, group: Dims, data: Array) -> None:
        """Overwrites `data` with the first member's."""

    @abstractmethod
    def shift(self, target: int | None, data: Array, source: int | None, out: Array) -> None: ...

    def reduce_scatter(self, group: Dims, combiner: Combiner, rows: Array, out: Array) -> None:
        parts = np.empty_like(rows)
        self.all_to_all(group, rows, parts)
        combiner.fold(parts, out)

    def all_reduce(self, group: Dims, combiner: Combiner, data: Array, out: Array) -> None:
        count = len(group)
        share = data.size // count if data.nbytes * count > _SMALL_BYTES else 0
        even = share * count
        if share:
            own = np.empty(share, data.dtype)
            self.reduce_scatter(group, combiner, data[:even].reshape(count, share), own)
            self.all_gather(group, own, out[:even].reshape(count, share))
        if even < data.size:
            rows = np.empty((count, data.size - even), data.dtype)
            self.all_gather(group, data[even:], rows)
            combiner.fold(rows, out[even:])


_current = threading.local()


def current_transport() -> Transport:
    transport: Transport = _current.transport
    return transport


@contextmanager
def using(transport: Transport) -> Iterator[None]:
    """Makes it the calling thread's."""
    outer, _current.transport = getattr(_current, "transport", None), transport
    try:
        yield
    finally:
        _current.transport = outer


class Collectives:
    """Supplies a program's collectives and device numbers."""

    def __init__(
        self, module: Module, transport: Callable[[], Transport], compile: Callable[[Module], Executable]
    ) -> None:
        """`transport` gives the calling thread's, and `compile` makes the combiners that NumPy lacks."""
        self._module, self._transport, self._compile = module, transport, compile

    def __call__(self, call: ExternalCall) -> External | None:
        if isinstance(call.op, ops.PartitionId | ops.ReplicaId):
            return in_place_external(call, partial(self._identify, isinstance(call.op, ops.PartitionId)))
        if not isinstance(call.op, Collective):
            return None
        run = self._exchange(call, call.op)
        return in_place_external(call, lambda operands, results: run(self._transport(), operands, results))

    def _identify(self, wants_partition: bool, operands: list[Array], results: list[Array]) -> None:
        results[0][...] = divmod(self._transport().device, self._module.num_partitions)[wants_partition]

    def _exchange(self, call: ExternalCall, op: Any) -> Callable[[Transport, list[Array], list[Array]], None]:
        groups = groups_of(call, self._module)
        if isinstance(op, ops.CollectivePermute):
            sources = {target: source for source, target in groups}
            return _each(partial(_permute, {source: target for target, source in sources.items()}, sources))
        group_of = {device: group for group in groups for device in group}
        if isinstance(op, ops.CollectiveBroadcast):
            return _each(partial(_broadcast, group_of))
        if isinstance(op, ops.RaggedAllToAll):
            members = len(groups[0])
            return lambda t, *arrays: ragged_all_to_all(
                call, members, partial(t.ragged, group_of[t.device]), *arrays
            )
        if isinstance(op, ops.AllToAll):
            if op.dimension is None:
                return partial(_all_to_all_of_tuples, group_of)
            return _each(partial(_all_to_all, group_of, op.dimension))
        if isinstance(op, ops.AllGather):
            return _each(partial(_all_gather, group_of, op.dimension))
        combiner = self._combiner(op.to_apply, call.results[0].type)
        if isinstance(op, ops.ReduceScatter):
            return _each(partial(_reduce_scatter, group_of, op.dimension, combiner))
        return _each(lambda t, x, out: t.all_reduce(group_of[t.device], combiner, x.ravel(), out.ravel()))

    def _combiner(self, computation: Computation, type: ElementType) -> Combiner:
        name = function_in_any_order(computation, type)
        # NumPy's maximum does not rank the two zeros, and it has no loops for the narrowest types.
        if name and (type.bits >= 16 or type.dtype.kind in "biu") and not (type.is_float and "imum" in name):
            return Combiner(name, lambda total, part: UFUNCS[name](total, part, out=total))
        compiled: dict[int, Executable] = {}

        def apply(total: Array, part: Array) -> None:
            if total.size not in compiled:
                compiled[total.size] = self._compile(mapping(computation, Shape(type, (total.size,))))
            total[...] = compiled[total.size](total, part)[0]

        return Combiner(None, apply)


def mapping(combiner: Computation, shape: Shape) -> Module:
    """Combines two arrays element by element."""
    parameters = [Instruction(ops.Parameter(number), (), shape) for number in range(2)]
    inner = shape.with_type(combiner.root.shape.type)
    mapped = ops.make(ops.Map(combiner, (0,)), *(ops.make(ops.Convert(), x, shape=inner) for x in parameters))
    return Module(
        "combiner", Computation.of("main", ops.make(ops.Convert(), mapped, shape=shape), parameters)
    )


def _each(
    exchange: Callable[[Transport, Array, Array], None],
) -> Callable[[Transport, list[Array], list[Array]], None]:
    def run(transport: Transport, operands: list[Array], results: list[Array]) -> None:
        for operand, result in zip(operands, results):
            if result.size:
                exchange(transport, operand, result)

    return run


def _by_member(array: Array, dim: int, members: int) -> Array:
    """A view in which the first index picks a member's part of one dimension."""
    return array.reshape(math.prod(array.shape[:dim]), members, -1).transpose(1, 0, 2)


def _rows(array: Array, dim: int, members: int) -> Array:
    return np.ascontiguousarray(_by_member(array, dim, members)).reshape(members, -1)


def _receive(out: Array, dim: int, members: int, fill: Callable[[Array], None]) -> None:
    """Has `fill` write a row for each member: straight into `out`, if those rows lie one after another."""
    view = _by_member(out, dim, members)
    rows = view if view.flags.c_contiguous else np.empty(view.shape, out.dtype)
    fill(rows.reshape(members, -1))
    if rows is not view:
        view[...] = rows


def _all_gather(groups: dict[int, Dims], dim: int, transport: Transport, data: Array, out: Array) -> None:
    group = groups[transport.device]
    _receive(out, dim, len(group), partial(transport.all_gather, group, data.ravel()))


def _all_to_all(groups: dict[int, Dims], dim: int, transport: Transport, data: Array, out: Array) -> None:
    group = groups[transport.device]
    _receive(out, dim, len(group), partial(transport.all_to_all, group, _rows(data, dim, len(group))))


def _all_to_all_of_tuples(
    groups: dict[int, Dims], transport: Transport, parts: list[Array], results: list[Array]
) -> None:
    sent = np.stack([part.ravel() for part in parts])
    received = np.empty_like(sent)
    transport.all_to_all(groups[transport.device], sent, received)
    for result, row in zip(results, received):
        result[...] = row.reshape(result.shape)


def _reduce_scatter(
    groups: dict[int, Dims], dim: int, combiner: Combiner, transport: Transport, data: Array, out: Array
) -> None:
    group = groups[transport.device]
    transport.reduce_scatter(group, combiner, _rows(data, dim, len(group)), out.ravel())


def _permute(
    targets: dict[int, int], sources: dict[int, int], transport: Transport, data: Array, out: Array
) -> None:
    transport.shift(targets.get(transport.device), data.ravel(), sources.get(transport.device), out.ravel())
    if transport.device not in sources:
        out[...] = 0


def _broadcast(groups: dict[int, Dims], transport: Transport, data: Array, out: Array) -> None:
    out[...] = data if transport.device in groups else 0
    if transport.device in groups:
        transport.broadcast(groups[transport.device], out.ravel())
