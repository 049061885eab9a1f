"""Builds one device's program: values that differ by device, collectives, and the record of them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hloom import ops
from hloom.ir import Array, Computation, Dims, ElementType, Instruction, Op, Shape
from hloom.options import Options
from hloom.passes.rewriter import Graph, Sweep, index_type
from hloom.records import record
from hloom.spmd.grid import Digits, Grid, replaced


@record
class Transfer:
    """A collective of the per-device program, and why it is there."""

    collective: Instruction
    cause: Instruction
    """The op of the whole program that needs it."""
    reason: str

    @property
    def opcode(self) -> str:
        return self.collective.op.opcode

    @property
    def bytes(self) -> int:
        """The larger of what one device gives and gets."""
        return max(self.collective.shape.bytes, sum(x.shape.bytes for x in self.collective.operands))

    @property
    def cost(self) -> int:
        return self.bytes * (1 + isinstance(self.collective.op, ops.AllReduce))


@record
class Decision:
    """For a gather or scatter that could be routed: the bytes that each way to do it would move."""

    cause: Instruction
    chosen: str
    costs: dict[str, int]


@dataclass
class Fleet:
    """What all computations of the per-device program share."""

    grid: Grid
    replicas: int
    options: Options
    first_channel: int
    transfers: list[Transfer] = field(default_factory=list)
    replicated: list[Instruction] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    combiners: dict[tuple[str, ElementType], Computation] = field(default_factory=dict)


class Device(Graph):
    """One computation of the per-device program, under construction."""

    def __init__(self, fleet: Fleet, origin: Instruction) -> None:
        super().__init__(Sweep({}, fleet.options), origin)
        self.fleet, self.grid = fleet, fleet.grid
        self.cause, self.reason = origin, ""
        """For the record of the collectives that are added next."""
        self.itineraries: dict[tuple[Instruction, Digits, int], Any] = {}
        """Those of `rounds.py`, so that equal indices are routed once."""
        self._exchanges: dict[Instruction, tuple[Instruction, Array]] = {}

    def child(self) -> Device:
        return Device(self.fleet, self.origin)

    # Values that differ by device

    def own(self, values: Array, type: ElementType) -> Instruction:
        """The running device's element of `values`, which has one for each."""
        if (values == values[0]).all():
            return self.scalar(values[0], type)
        table = self.add(ops.Constant(values.astype(type.dtype)), (), Shape(type, values.shape))
        return self.reshape(self.dynamic_slice(table, [self.make(ops.PartitionId())], (1,)), ())

    def cut(self, value: Instruction, dim: int, starts: Array, size: int) -> Instruction:
        """`size` elements along one dimension, from each device's own start."""
        shape, dims = value.shape, replaced(value.shape.dims, dim, size)
        if dims == shape.dims:
            return value
        if (starts == starts[0]).all():
            return self.slice(value, replaced((0,) * shape.rank, dim, int(starts[0])), dims)
        type = index_type(shape.dims[dim])
        at = [self.own(starts, type) if d == dim else self.scalar(0, type) for d in range(shape.rank)]
        return self.dynamic_slice(value, at, dims)

    def between(self, dims: Dims, dim: int, low: Array, high: Array) -> Instruction:
        """Whether each element lies, along one dimension, in the running device's own range [low, high)."""
        size, type = dims[dim], index_type(dims[dim] + 1)
        low, high, at = np.clip(low, 0, size), np.clip(high, 0, size), self.iota(type, (size,))
        inside = self.compare("LT", at, self.own(high, type))
        if low.any():
            inside = self.apply("and", self.compare("GE", at, self.own(low, type)), inside)
        return self.broadcast(inside, dims, [dim])

    def fill_padding(self, value: Instruction, dim: int, digits: Digits, size: int, fill: Any) -> Instruction:
        """Overwrites what the last tiles hold beyond the `size` of the whole dimension."""
        block = value.shape.dims[dim]
        if block * self.grid.count(digits) == size:
            return value
        ends = size - self.grid.position(digits) * block
        return self.apply("select", self.between(value.shape.dims, dim, 0 * ends, ends), value, fill)

    def pad(self, value: Instruction, dim: int, edges: Dims, fill: Instruction | None = None) -> Instruction:
        """`edges` are the low, high and interior padding of one dimension."""
        if not any(edges):
            return value
        op = ops.Pad(*(replaced((0,) * value.shape.rank, dim, amount) for amount in edges))
        return self.make(op, value, fill or self.scalar(0, value.shape.type))

    # Collectives

    def combiner_of(self, function: str, type: ElementType) -> Computation:
        known = self.fleet.combiners
        if (function, type) not in known:
            parameters = [Instruction(ops.Parameter(n), (), Shape(type), name) for n, name in enumerate("ab")]
            root = ops.make(ops.Elementwise(function), *parameters)
            known[function, type] = Computation.of(f"{function}_{type}", root, parameters)
        return known[function, type]

    def all_gather(self, value: Instruction, dim: int, groups: Array) -> Instruction:
        return self._send(ops.AllGather(dim, *self._among(groups)), value)

    def all_reduce(self, value: Instruction, function: str, groups: Array) -> Instruction:
        op = ops.AllReduce(self.combiner_of(function, value.shape.type), *self._among(groups))
        return self._send(op, value)

    def reduce_scatter(self, value: Instruction, dim: int, function: str, groups: Array) -> Instruction:
        op = ops.ReduceScatter(dim, self.combiner_of(function, value.shape.type), *self._among(groups))
        return self._send(op, value)

    def all_to_all(self, value: Instruction, dim: int, groups: Array) -> Instruction:
        return self._send(ops.AllToAll(dim, _rows(groups.tolist()), self._channel), value)

    def permute(self, value: Instruction, pairs: Iterable[Sequence[int]]) -> Instruction:
        return self._send(ops.CollectivePermute(_rows(sorted(map(tuple, pairs))), self._channel), value)

    def exchange(self, value: Instruction, have: Array, want: Array) -> Instruction:
        """Gives each device the tile numbered `want` for it. Each tile is wanted as often as it is held."""
        moves = have != want
        if not moves.any():
            return value
        sources = np.lexsort((moves, have))[np.argsort(np.lexsort((moves, want)))]
        if value in self._exchanges:  # Two in a row are one.
            value, earlier = self._exchanges[value]
            sources = earlier[sources]
        moved = self.permute(value, zip(sources.tolist(), range(len(sources))))
        self._exchanges[moved] = value, sources
        return moved

    @property
    def _channel(self) -> int:
        return self.fleet.first_channel + len(self.fleet.transfers)

    def _among(self, groups: Array) -> tuple[tuple[Dims, ...], int, bool]:
        """The same groups within each replica, by global device numbers."""
        rows = np.concatenate([groups + replica * self.grid.size for replica in range(self.fleet.replicas)])
        return _rows(rows.tolist()), self._channel, True

    def _send(self, op: Op, value: Instruction) -> Instruction:
        """Unlike the program's own collectives, these are dropped if nothing comes to use them."""
        collective = ops.make(op, value, like=self.cause)
        collective.name = op.opcode
        self._order.append(collective)
        self.fleet.transfers.append(Transfer(collective, self.cause, self.reason))
        return collective


def _rows(rows: Iterable[Iterable[int]]) -> tuple[Dims, ...]:
    return tuple(map(tuple, rows))
