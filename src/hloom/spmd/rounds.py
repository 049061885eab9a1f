"""Sends each distinct index to the device that owns its row: all-to-all in rounds of a fixed size.

A device sorts its indices once, which puts each owner's in one run. A round takes the next few of every run.
The first has room for indices that are spread evenly, and a loop of smaller ones takes whatever is left. So
any skew is exact, and memory follows the device's own batch.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from hloom import ops
from hloom.ir import Computation, ElementType, Instruction
from hloom.passes.rewriter import Graph, Values, index_type
from hloom.records import record
from hloom.spmd.device import Device
from hloom.spmd.grid import Digits

_LATER_SHARE = 4
"""A later round is so many times smaller than the first, since most have only a few stragglers to carry."""


def capacity(count: int, owners: int) -> int:
    """Room for one owner's share of `count` random indices, which hardly any pair of devices overflows."""
    mean = count / owners
    return math.ceil(mean + (1 + 2 * math.sqrt(math.log(owners))) * math.sqrt(mean))


@record
class Round:
    """Its buffers have the same number of slots for each device of the group."""

    device: Device
    is_first: bool
    slots: Instruction
    """For each of this device's indices, its slot in what is sent, or -1 if it is not in this round."""
    rows: Instruction
    """For each slot that arrives, its row of this device's tile, or the number of rows if it is empty."""
    span: tuple[Instruction, Instruction] | None
    """In step, the range of the tile's rows whose indices all arrive in this round."""


Work = Callable[[Round, Values], Values]
"""Takes a round and a state, and gives the next state."""


class Itinerary:
    """Where one array of indices goes. A lookup and its gradient share one."""

    def __init__(self, device: Device, keys: Instruction, digits: Digits, block: int) -> None:
        """A key is `owner * block + row`. One that is beyond the last owner's rows goes nowhere."""
        self._device, self._digits, self._block = device, digits, block
        self.groups, self._owners = device.grid.groups(digits), device.grid.count(digits)
        most = min(keys.shape.size, block)
        self._capacity = min(capacity(keys.shape.size, self._owners), most)
        self._may_overflow = self._capacity < most
        distinct, numbers = _distinct(device, keys, self._owners * block)
        owners = device.apply("divide", distinct, block)
        ones, zeros = device.full(1, keys.shape), device.full(0, keys.shape.with_dims([self._owners]))
        counts = device.make(_into_vector(device.combiner_of("add", keys.shape.type)), zeros, owners, ones)
        ends = _running_total(device, counts)
        self._starts = device.apply("subtract", ends, counts)
        rows = device.apply("remainder", distinct, block)
        self._tables = [rows, ends, numbers, device.apply("divide", keys, block)]
        self._first_rows: Instruction | None = None

    def run(self, state: Values, work: Work, in_step: bool = False) -> Values:
        """Does `work` for each round. `in_step` keeps all devices' indices of one row in the same round."""
        device, count = self._device, len(self._tables)
        start = [self._starts, device.scalar(0, self._starts.shape.type)]
        first, progress = self._round(device, self._tables, start, in_step)
        state = work(first, state)
        if not self._may_overflow:
            return state

        def later(inner: Graph, given: Values) -> Values:
            assert isinstance(inner, Device)
            inner.cause, inner.reason = device.cause, "only if the indices overflow the first round"
            round, progress = self._round(inner, given[3 : 3 + count], given[1:3], in_step)
            return [*progress, *given[3 : 3 + count], *work(round, given[3 + count :])]

        initial = [*progress, *self._tables, *state]
        more = device.region("more", initial, lambda _, given: given[:1], packed=False)
        return device.loop(more, device.region("round", initial, later), initial)[3 + count :]

    def _round(self, device: Device, tables: Values, start: Values, in_step: bool) -> tuple[Round, Values]:
        """From each run's cursor and the tile's first open row: whether more rounds follow, and those two."""
        (rows, ends, numbers, owners), (cursors, low), block = tables, start, self._block
        is_first, type = device is self._device, rows.shape.type
        size = self._capacity if is_first else -(-self._capacity // _LATER_SHARE)

        def each_slot(value: Instruction) -> Instruction:
            return device.broadcast(value, (self._owners, size), [0])

        def rows_at(at: Instruction, end: Instruction) -> Instruction:
            return device.apply("select", device.compare("LT", at, end), _take(device, rows, at), block)

        at = device.apply("add", each_slot(cursors), device.iota(type, (self._owners, size), 1))
        offered = rows_at(at, each_slot(ends))
        if is_first and self._first_rows:
            arrived = self._first_rows
        else:
            arrived = device.all_to_all(device.reshape(offered, [offered.shape.size]), 0, self.groups)
            self._first_rows = self._first_rows or arrived
        stops = device.apply("minimum", device.apply("add", cursors, size), ends)
        limits = rows_at(stops, ends)  # for each owner, the least row that does not fit
        least, high = device.reduce("minimum", limits, [0], block), device.scalar(block, type)
        reason = device.reason
        device.reason = "whether any index is left for another round" if is_first else reason
        if self._may_overflow and in_step:
            limits = device.all_reduce(limits, "minimum", self.groups)
            least = device.reduce("minimum", limits, [0], block)
            high = _take(device, limits, device.own(device.grid.position(self._digits), type))
            arrived = device.apply("select", device.compare("LT", arrived, high), arrived, block)
            taken = device.convert(device.compare("LT", offered, each_slot(limits)), type)
            stops = device.apply("add", cursors, device.reduce("add", taken, [1], 0))
        elif self._may_overflow:
            least = device.all_reduce(least, "minimum", self.groups)
        device.reason = reason
        ahead = device.apply("subtract", numbers, _take(device, cursors, owners))
        is_due = device.apply(
            "and", device.compare("GE", ahead, 0), device.compare("LT", numbers, _take(device, stops, owners))
        )
        slots = device.apply("add", device.apply("multiply", owners, size), ahead)
        slots = device.apply("select", is_due, slots, -1)
        round = Round(device, is_first, slots, arrived, (low, high) if in_step else None)
        return round, [device.compare("LT", least, block), stops, high]


def key_type(count: int, owners: int, block: int) -> ElementType:
    """Holds every key, and every slot of a round."""
    return index_type(4 * (count + owners * block))


def _distinct(device: Device, keys: Instruction, filler: int) -> tuple[Instruction, Instruction]:
    """The distinct keys in order, followed by `filler`; and for each key, its place among them."""
    type, (count,) = keys.shape.type, keys.shape.dims
    less = device.combiner([type] * 4, lambda graph, x: [graph.compare("LT", x[0], x[1])])
    ordered, origins = device.unpack(device.make(ops.Sort(0, less), keys, device.iota(type, (count,))))
    previous = device.pad(ordered, 0, (1, -1, 0), device.scalar(-1, type))
    ranks = _running_total(device, device.convert(device.compare("NE", ordered, previous), type))
    ranks = device.apply("subtract", ranks, 1)
    overwrite = _into_vector(device.combiner([type] * 2, lambda _, pair: pair[1:]))
    blank = device.full(filler, keys.shape)
    return device.make(overwrite, blank, ranks, ordered), device.make(overwrite, blank, origins, ranks)


def _running_total(device: Device, vector: Instruction) -> Instruction:
    type, (count,) = vector.shape.type, vector.shape.dims
    scan = ops.ReduceWindow((ops.WindowDim(count, low=count - 1),), device.combiner_of("add", type))
    return device.make(scan, vector, device.scalar(0, type))


def _into_vector(combiner: Computation) -> ops.Scatter:
    return ops.Scatter((), (0,), (0,), 1, combiner)


def _take(device: Device, vector: Instruction, at: Instruction) -> Instruction:
    return device.make(ops.Gather((), (0,), (0,), at.shape.rank, (1,)), vector, at)
