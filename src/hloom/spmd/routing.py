"""Gathers and scatters routed to the owners of their rows, as embedding tables are by all-to-all.

A routed plan splits the table's rows and the indices by the same digits. A lookup sends each distinct index
to its owner, and the row comes back. A scatter combines its own updates of a row, and sends the total.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from hloom import ops
from hloom.analysis.combiners import function_in_any_order, identity, recognise
from hloom.ir import Dims, ElementType, Instruction, Shape
from hloom.ir.factors import Role
from hloom.ops.access import Access, access_of
from hloom.passes.rewriter import Values
from hloom.records import record
from hloom.spmd.access import start_of
from hloom.spmd.device import Device
from hloom.spmd.grid import Digits
from hloom.spmd.plans import FactorTiling
from hloom.spmd.program import Node
from hloom.spmd.reshard import Tile
from hloom.spmd.rounds import Itinerary, Round, key_type
from hloom.spmd.site import Site


def routed_plans(node: Node, plans: Sequence[FactorTiling]) -> Iterator[FactorTiling]:
    """Each takes the split of the table from one of `plans`, and that of the indices from another."""
    if not isinstance(node.op, ops.Gather | ops.Scatter) or len(node.results) > 1 or node.factors is None:
        return
    access, dims, roles = access_of(node.instruction), node.factors.dims, node.factors.roles
    function = _function(node) if access.updates else "read"
    is_rowwise = all(a.batch is None and (a.start is None or a.extent == 1) for a in access.axes)
    if not roles or not function or not is_rowwise:
        return
    positions = [own[0] for own in dims[1] if own]
    rows = [own[0] for own, a in zip(dims[0], access.axes) if a.start is not None and a.size > 1]
    partial = [f for f, role in enumerate(roles) if role is Role.OWNED and f not in rows]
    for table in plans:
        owners = tuple(digit for factor in rows for digit in table[factor])
        taken = {digit for f, digits in enumerate(table) if f not in positions for digit in digits}
        for indices in plans if owners and not any(table[factor] for factor in partial) else ():
            plan = list(table)
            for factor in positions:
                plan[factor] = tuple(
                    d for d in indices[factor] if d in owners or not (access.updates or d in taken)
                )
            senders = {digit for factor in positions for digit in plan[factor]}
            # Overwrites arrive in the order of the group, which must be that of the updates.
            is_ordered = function != "overwrite" or (positions and plan[positions[0]] == owners)
            if senders.issuperset(owners) and is_ordered:
                yield tuple(plan)


def is_routed(plan: FactorTiling) -> bool:
    digits = [digit for own in plan for digit in own]
    return len(set(digits)) < len(digits)


def _function(node: Node) -> str | None:
    """What a scatter does, if a device may combine its own updates of a row first."""
    combiner, type = node.op.called[0], node.results[0].shape.type
    if combiner.root.shape.type is not type:
        return None
    if recognise(combiner).name == "overwrite":
        return "overwrite"
    is_exact = recognise(combiner).exact_identity and not type.is_narrow_float
    return function_in_any_order(combiner, type) if is_exact else None


class _Rows:
    """The rows of a device's tile, numbered along the dimensions that the indices choose."""

    def __init__(self, site: Site, access: Access, slices: Dims) -> None:
        self._site, self._access = site, access
        self.dims = tuple(dim for dim, axis in enumerate(access.axes) if axis.start is not None)
        self._sizes = [site.shapes[0].dims[dim] for dim in self.dims]
        self._digits: Digits = tuple(
            digit for dim in self.dims if access.axes[dim].size > 1 for digit in site.tilings[0][dim]
        )
        self.positions = tuple(slices[dim] for dim in access.position_dims)
        self.window_dims = tuple(dim for dim in range(len(slices)) if dim not in access.position_dims)
        self.window = tuple(slices[dim] for dim in self.window_dims)
        self.in_buffer = tuple(range(1, 1 + len(self.window)))
        """Where a round's buffer has the window."""
        self._block, self._owners = math.prod(self._sizes), site.grid.count(self._digits)
        largest = max(self._block, *(axis.size for axis in access.axes))
        self._type = key_type(math.prod(self.positions), self._owners, largest)

    def _start(self, dim: int, margin: int = 0) -> Instruction:
        access, axis = self._access, self._access.axes[dim]
        indices, ends = [self._site.operand(1)], (-margin, axis.last_start + margin)
        return start_of(self._site.device, access, indices, axis, ends, self._type)

    def is_kept(self) -> Instruction:
        """Which updates are neither out of range nor padding."""
        site, device = self._site, self._site.device
        kept = device.full(True, Shape(ElementType.PRED, self.positions))
        for dim in self.dims:
            kept = device.apply("and", kept, device.compare("EQ", self._start(dim), self._start(dim, 1)))
        for number, dim in enumerate(self._access.position_dims):
            kept = device.fill_padding(kept, number, site.tilings[2][dim], self._access.slices[dim], False)
        return kept

    def itinerary(self, kept: Instruction | None = None) -> Itinerary:
        """Of the indices that are `kept`, or of all, clamped."""
        device = self._site.device
        owner = row = device.full(0, Shape(self._type, self.positions))
        for dim, size in zip(self.dims, self._sizes):
            if self._access.axes[dim].size > 1:
                start, tiles = self._start(dim), device.grid.count(self._site.tilings[0][dim])
                owner = _appended(device, owner, tiles, device.apply("divide", start, size))
                row = _appended(device, row, size, device.apply("remainder", start, size))
        keys = _appended(device, owner, self._block, row)
        if kept:
            keys = device.apply("select", kept, keys, self._owners * self._block)
        key = device.reshape(keys, [keys.shape.size]), self._digits, self._block
        if key not in device.itineraries:
            device.itineraries[key] = Itinerary(device, *key)
        itinerary: Itinerary = device.itineraries[key]
        return itinerary

    def vectors(self, device: Device, rows: Instruction) -> Instruction:
        """The index vectors of rows. That of an empty slot is out of range."""
        parts, rows = [], device.reshape(rows, (rows.shape.size, 1))
        for size in reversed(self._sizes[1:]):
            parts.append(device.apply("remainder", rows, size))
            rows = device.apply("divide", rows, size)
        return device.make(ops.Concatenate(1), rows, *reversed(parts)) if parts else rows

    def numbers(self, device: Device, dims: Dims) -> Instruction:
        """For each element of the tile, its row."""
        row = device.full(0, Shape(self._type, dims))
        for dim, size in zip(self.dims, self._sizes):
            row = _appended(device, row, size, device.iota(self._type, dims, dim))
        return row


def _appended(device: Device, number: Instruction, base: int, digit: Instruction) -> Instruction:
    return device.apply("add", device.apply("multiply", number, base), digit)


def routed(site: Site, op: ops.Gather | ops.Scatter) -> list[Tile]:
    if isinstance(op, ops.Gather):
        return site.tiles(_lookup(site, op))
    delivery = site.rewriter.deliveries[site.node] = Delivery(site, op)
    (table,) = delivery.run([site.operand(0)], _scatter_into, delivery.function == "overwrite")
    return site.tiles(table)


def _lookup(site: Site, op: ops.Gather) -> Instruction:
    access, shape = access_of(site.node.instruction), site.shapes[-1]
    rows, table = _Rows(site, access, shape.dims), site.operand(0)
    sizes = tuple(1 if axis.window is None else shape.dims[axis.window] for axis in access.axes)
    serve = ops.Gather(rows.in_buffer, op.collapsed_slice_dims, rows.dims, 1, sizes)
    pick = ops.Gather(rows.window_dims, (0,), (0,), len(rows.positions), (1, *rows.window))
    itinerary = rows.itinerary()

    def work(round: Round, state: Values) -> Values:
        device = round.device
        device.reason = "the rows come back" if round.is_first else device.reason
        served = device.make(serve, state[0], rows.vectors(device, round.rows))
        slots = device.reshape(round.slots, rows.positions)
        found = device.make(pick, device.all_to_all(served, 0, itinerary.groups), slots)
        if not round.is_first:
            is_due = device.broadcast(device.compare("GE", slots, 0), shape.dims, access.position_dims)
            found = device.apply("select", is_due, found, state[1])
        return [state[0], found]

    site.device.reason = "each distinct index goes to its owner"
    return itinerary.run([table], work)[1]


@record
class Arrival:
    """The updates that one round brings to their owner, as the operands of a scatter into its tile."""

    device: Device
    op: ops.Scatter
    indices: Instruction
    updates: Instruction
    is_settled: Callable[[Device, Dims, Values], Instruction]
    """Given `span`: for each element of the tile, whether this round has all its updates."""
    span: Values


def _scatter_into(arrival: Arrival, state: Values) -> Values:
    return [arrival.device.make(arrival.op, state[0], arrival.indices, arrival.updates)]


class Delivery:
    """A routed scatter, apart from what the owner does with the updates."""

    def __init__(self, site: Site, op: ops.Scatter) -> None:
        self.site, self.function, self._op = site, _function(site.node), op
        self._rows = _Rows(site, access_of(site.node.instruction), site.shapes[2].dims)

    def run(self, state: Values, apply: Callable[[Arrival, Values], Values], in_step: bool) -> Values:
        """A dropped update keeps its slot if an identity can fill it, so as to share a lookup's route."""
        site, rows, op, type = self.site, self._rows, self._op, self.site.shapes[0].type
        kept, updates, overwrites = rows.is_kept(), site.operand(2), self.function == "overwrite"
        itinerary = rows.itinerary(kept if overwrites else None)
        neutral = 0 if overwrites else identity(str(self.function), type)
        pack = ops.Scatter(rows.window_dims, (0,), (0,), len(rows.positions), op.to_apply)
        unpack = ops.Scatter(rows.in_buffer, op.inserted_window_dims, rows.dims, 1, op.to_apply)

        def is_settled(device: Device, dims: Dims, span: Values) -> Instruction:
            row = rows.numbers(device, dims)
            return device.apply("and", device.compare("GE", row, span[0]), device.compare("LT", row, span[1]))

        def work(round: Round, given: Values) -> Values:
            device, (kept, updates, *state) = round.device, given
            device.reason = "each row's update goes to its owner" if round.is_first else device.reason
            slots = device.apply("select", kept, device.reshape(round.slots, rows.positions), -1)
            blank = device.full(neutral, Shape(type, (round.rows.shape.size, *rows.window)))
            arrived = device.all_to_all(device.make(pack, blank, slots, updates), 0, itinerary.groups)
            indices = rows.vectors(device, round.rows)
            arrival = Arrival(device, unpack, indices, arrived, is_settled, round.span or ())
            return [kept, updates, *apply(arrival, state)]

        site.device.reason = "each distinct index goes to its owner"
        return itinerary.run([kept, updates, *state], work, in_step)[2:]
