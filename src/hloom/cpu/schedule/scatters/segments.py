"""A scatter whose indices a loop never changes: its updates are sorted once, before the loop.

The sorted updates are cut into equal chains, which run side by side in lanes. Each chain keeps a running
total that starts anew with each output element. An element then gathers the total at its last update, and
a chain that ends within an element adds what it has. No size depends on how the indices are distributed.
"""

from __future__ import annotations

from dataclasses import replace

from hloom.cpu.schedule.costs import CACHE_BYTES, MOST_PREPARED_BYTES, Estimate, Machine, native_lanes
from hloom.cpu.schedule.nests import loops
from hloom.cpu.schedule.scans import schedule_scan
from hloom.cpu.schedule.scatters.updates import Scatter
from hloom.ir import post_order
from hloom.loops import prim
from hloom.loops.build import assume, cast, const, maximum, select
from hloom.loops.functions import Combiner, Function, extent_of, rewrite, substitute, walk
from hloom.loops.index import flatten, stride_in
from hloom.loops.nodes import BOOL, INDEX, Buffer, Expr, Type, counter, integer, variable
from hloom.loops.passes.packing import Pack
from hloom.loops.program import Map, Scan
from hloom.loops.spaces import Roots, extent, folds_in, fuse
from hloom.loops.statements import Block, For, If, Nest, Read, Store
from hloom.records import record

LEAST_TRIPS = 12
"""For each thread that would share the scatter. Sorting costs about five scatters, on one thread."""
LEAST_CHAIN = 8
LONGEST_CHAIN = 256
_REASON = "a scatter's updates, sorted once before the loop"


@record
class _Chains:
    """So many blocks of chains, with a chain in each lane."""

    blocks: int
    length: int
    lanes: int

    @property
    def slots(self) -> int:
        return self.blocks * self.length * self.lanes

    def slot(self, rank: Expr) -> Expr:
        """Where the update lies that has so many before it."""
        rank = assume(rank, 0, self.slots - 1)
        chain = rank // self.length
        return flatten(
            (chain // self.lanes, rank % self.length, chain % self.lanes),
            (self.blocks, self.length, self.lanes),
        )


@record
class _Tables:
    order: Buffer
    """For each slot: its update. Spare slots repeat the first, and nothing reads their totals."""
    starts: Buffer
    """For each slot: whether its update is its element's first."""
    last: Buffer
    """For each element: the slot of its last update, or -1."""
    unfinished: Buffer
    """For each chain: the element that goes on in the next, or -1."""


def _table(name: str, size: int, lo: int, hi: int) -> Buffer:
    return Buffer(name, Type.I32, size, reason=_REASON, bounds=(lo, hi))


def schedule_segments(scatter: Scatter, cycles: float, machine: Machine) -> list[Map | Nest] | None:
    """`cycles` is what the scatter would take as it stands."""
    count, size, identity = extent_of(scatter.outer), scatter.buffers[0].size, scatter.combiner.identity
    if scatter.vector is None or len(scatter.changes) > 1 or not identity or not 1 < size <= count:
        return None
    if machine.trips < LEAST_TRIPS * (machine.threads if machine.shares(cycles) else 1):
        return None
    update, values = fuse(scatter.outer)
    position, condition, *roots = substitute(scatter.roots(), values)
    nodes = walk(roots)
    lanes = max(native_lanes(nodes, machine.target), machine.target.vector_bytes // 4)
    if not (machine.is_fixed(position) and machine.is_fixed(condition)) or count < LEAST_CHAIN * lanes:
        return None
    if folds_in(nodes) or _streamed_bytes(nodes, update, machine) > CACHE_BYTES // 2:
        return None
    blocks = -(-count // (lanes * LONGEST_CHAIN))
    chains = _Chains(blocks, -(-count // (blocks * lanes)), lanes)
    tables = _Tables(
        _table("order", chains.slots, 0, count - 1),
        Buffer("starts", BOOL, chains.slots, reason=_REASON),
        _table("last", size, -1, chains.slots - 1),
        _table("unfinished", blocks * lanes, -1, size - 1),
    )
    space = counter("block", blocks), counter("k", chains.length), counter("lane", lanes)
    slot = flatten(space, [extent(each) for each in space])
    packs, elements = _in_sorted_order(tuple(roots), update, tables.order, slot, machine)
    sorting = _counting_sort(update, position, condition, chains, tables)
    stores = [Store(scatter.buffers[0], slot, elements[0])]
    adding = Estimate(walk(elements), stores, lanes, space).cycles(frozenset(space[-1:]))
    if adding + size > cycles or 2 * tables.order.bytes + 2 * tables.last.bytes > MOST_PREPARED_BYTES:
        return None
    totals = tuple(
        Buffer(buffer.name, buffer.type, chains.slots, reason="running totals of sorted updates")
        for buffer in scatter.buffers
    )
    scan = _running_totals(scatter.combiner, space, (*elements, tables.starts[slot]), totals, slot)
    running = replace(
        schedule_scan(scan, machine),
        cycles=int(adding),
        schedule=f"updates sorted before the loop, {lanes} lanes",
    )
    return [sorting, *packs, running, *_finish(scatter, chains, tables, totals)]


def _streamed_bytes(nodes: list[Expr], update: Expr, machine: Machine) -> int:
    """Of what changes from trip to trip, and could no longer be read in order."""
    loads = (each for each in nodes if each.op is prim.LOAD and stride_in(each.args[0], update))
    return sum(each.buffer.bytes for each in loads if not machine.is_fixed(each))


def _counting_sort(update: Expr, position: Expr, condition: Expr, chains: _Chains, tables: _Tables) -> Nest:
    size, zero, count = tables.last.size, integer(0), extent(update)
    cursor, placed = _table("cursor", size, 0, count), Buffer("placed", INDEX, 1, "local")

    def put(buffer: Buffer, at: Expr, value: Expr) -> Store:
        return Store(buffer, at, cast(value, buffer.type))

    def fill(buffer: Buffer, number: int) -> Block:
        at = counter("i", buffer.size)
        return loops((at,), [Store(buffer, at, const(number, buffer.type))], None, at, chains.lanes)

    seen, many, before, rank = (
        variable(name, INDEX, (0, count)) for name in ("seen", "many", "before", "rank")
    )
    element, chain, end = counter("i", size), counter("chain", tables.unfinished.size), before + many - 1
    tally: Block = [Read(seen, cursor, position), put(cursor, position, seen + 1)]
    mark: Block = [
        Store(tables.starts, chains.slot(before), const(1, BOOL)),
        put(tables.last, element, chains.slot(end)),
        For(chain, before // chains.length, end // chains.length, [put(tables.unfinished, chain, element)]),
    ]
    allot: Block = [
        Read(many, cursor, element),
        Read(before, placed, zero),
        put(cursor, element, before),
        Store(placed, zero, before + many),
        If(many > 0, mark),
    ]
    place: Block = [
        Read(rank, cursor, position),
        put(cursor, position, rank + 1),
        put(tables.order, chains.slot(rank), update),
    ]
    body: Block = [
        *(each for buffer in (cursor, tables.order, tables.starts) for each in fill(buffer, 0)),
        *(each for buffer in (tables.last, tables.unfinished) for each in fill(buffer, -1)),
        *loops((update,), [If(condition, tally)], None),
        Store(placed, zero, zero),
        *loops((element,), allot, None),
        *loops((update,), [If(condition, place)], None),
    ]
    return Nest(body, cycles=15 * count, schedule="a counting sort of the updates", prepares=True)


def _in_sorted_order(
    roots: Roots, update: Expr, order: Buffer, slot: Expr, machine: Machine
) -> tuple[list[Pack], Roots]:
    """Packs each largest part of the values that no trip changes. The roots then read those at the slot."""
    varying = post_order(roots, lambda e: e.args if update in e.free and not machine.is_fixed(e) else ())
    at, packs, copies = counter("i", order.size), [], {}
    for part in (each for each in varying if update in each.free and machine.is_fixed(each)):
        fits = part.type is INDEX and Type.I32.lo <= part.lo and part.hi <= Type.I32.hi
        buffer = Buffer("sorted", Type.I32 if fits else part.type, order.size, reason=_REASON)
        buffer.bounds = None if part.type.is_float else (part.lo, part.hi)
        (value,) = substitute([part], {update: cast(order[at], INDEX)})
        packs.append(Pack((at,), (Store(buffer, at, cast(value, buffer.type)),)))
        copies[part] = cast(buffer[slot], part.type)
    return packs, rewrite(roots, copies.get)


def _running_totals(
    combiner: Combiner, space: Roots, elements: Roots, totals: tuple[Buffer, ...], slot: Expr
) -> Scan:
    """The last element tells where a total starts anew."""
    types, count = [each.type for each in elements], len(totals)

    def advance(*values: Expr) -> list[Expr]:
        old, (*new, starts) = values[:count], values[count + 1 :]
        return [*(select(starts, *pair) for pair in zip(new, combiner.function(*old, *new))), starts]

    return Scan(
        tuple(each for each in space if each.free),
        space[1],
        Combiner(Function.of(types * 2, advance)),
        (*(combiner.identity or ()), const(0, BOOL)),
        elements,
        Function.of(types, lambda *values: values[:count]),
        totals,
        slot,
    )


def _finish(
    scatter: Scatter, chains: _Chains, tables: _Tables, totals: tuple[Buffer, ...]
) -> list[Map | Nest]:
    at, chain = counter("i", tables.last.size), counter("chain", tables.unfinished.size)
    last, element = cast(tables.last[at], INDEX), cast(tables.unfinished[chain], INDEX)
    own = (
        select(last >= 0, buffer[maximum(last, 0)], nothing)
        for buffer, nothing in zip(totals, scatter.combiner.identity or ())
    )
    new = scatter.combiner.function(*(buffer[at] for buffer in scatter.buffers), *own)
    gather = Map((at,), tuple(Store(buffer, at, value) for buffer, value in zip(scatter.buffers, new)), True)
    end = chains.slot((chain + 1) * chains.length - 1)
    rest = scatter.combine(assume(element, 0, at.hi), [buffer[end] for buffer in totals])
    carry = Nest(loops((chain,), [If(element >= 0, rest)], None), 1, 5 * extent(chain), 1, "the chains' ends")
    return [carry, gather]
