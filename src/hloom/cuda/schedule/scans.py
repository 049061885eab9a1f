"""The schedules of a prefix sum or the like (Kogge-Stone within warps, reduce-then-scan between blocks).

A group of threads takes a line tile by tile, and carries its total on. Lines that are few or long are cut
into parts: one kernel finds each part's total, those are scanned in turn, and a last kernel starts each part
from there. So no block waits for another, and operands never change sides.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from hloom.cuda.device import FULL, WARP, Device
from hloom.cuda.kernel import Kernel
from hloom.cuda.schedule.folds import IN_CACHE
from hloom.cuda.schedule.widths import MOST_NODES, accesses_in, placed, width_along
from hloom.loops.blocking import PRODUCT, SUM, UNBLOCKED
from hloom.loops.build import maximum, minimum, select
from hloom.loops.functions import Combiner, Function, extent_of, substitute
from hloom.loops.index import flatten, stride_in
from hloom.loops.nodes import Buffer, Expr, counter, integer
from hloom.loops.program import Scan
from hloom.loops.spaces import Roots, Variables, extent, power_of_two
from hloom.loops.statements import Store
from hloom.records import record

IN_FLIGHT = 64
"""A thread loads up to so many bytes before it waits for any."""
COLUMN_TURNS = 8
"""The tiles in a part, where a thread has it alone."""


@record
class _Tile:
    """Each warp of a group takes a stretch, in rounds of `width` neighbours for each lane."""

    group: int
    width: int
    rounds: int = 1

    @property
    def size(self) -> int:
        return self.group * self.width * self.rounds


def schedule_scan(step: Scan, device: Device) -> list[Kernel | Scan]:
    others = tuple(each for each in step.variables if each is not step.along)
    lines, tile = extent_of(others), _tile_for(step, device)
    turns, in_part = -(-extent(step.along) // tile.size), 1 if tile.group > 1 else COLUMN_TURNS
    is_idle = turns > 2 * in_part and lines * tile.group < FULL // 4
    is_inexact = turns > SUM.terms and step.combiner.blocking is not UNBLOCKED
    if device.resident or _is_serial(step) or not (is_idle or is_inexact):
        return [_kernel(step, tile, others, integer(0), turns, device)]
    part = counter("part", -(-turns // in_part))
    space = (*others, part) if tile.group > 1 else (part, *others)
    position, types = flatten(space, [*map(extent, space)]), [each.type for each in step.initial]
    totals, running = (
        tuple(Buffer("partial", type, extent_of(space), reason="a long scan, in parts") for type in types)
        for _ in range(2)
    )
    plain = replace(step, finish=Function.of(types, lambda *same: same), position=position)
    first = replace(plain, initial=step.combiner.identity or (), buffers=totals)
    elements = tuple(each[position] for each in totals)
    middle = replace(plain, variables=space, along=part, elements=elements, buffers=running)
    before = substitute([each[position] for each in running], {part: maximum(part - 1, 0)})
    last = replace(step, initial=_chosen(part.eq(0), step.initial, before))
    return [
        _kernel(first, tile, space, part, in_part, device, only_totals=True),
        middle,
        _kernel(last, tile, space, part, in_part, device),
    ]


def _is_serial(step: Scan) -> bool:
    """A short product is taken factor by factor, since a stretch of it may overflow where no prefix does."""
    is_short_product = step.combiner.blocking is PRODUCT and extent(step.along) <= PRODUCT.longest
    return step.combiner.identity is None or is_short_product


def _tile_for(step: Scan, device: Device) -> _Tile:
    length, count = extent(step.along), extent_of(step.variables)
    nodes = len(step.nodes) + 8
    most = min(IN_FLIGHT // max(4, *(each.type.bytes for each in step.initial)), max(MOST_NODES // nodes, 1))
    is_row = stride_in(step.position, step.along) in (1, -1)
    is_small = count <= IN_CACHE and length > 2 * WARP
    if _is_serial(step) or not (is_row or is_small):
        return _Tile(1, min(length, 8, most))
    accesses = [*accesses_in(step.nodes), *((each, step.position) for each in step.buffers)]
    width = math.gcd(width_along(step.along, accesses, nodes), length)
    rounds = min(max(most // width, 1), 8)
    pieces = length // width
    group = min(power_of_two(pieces), WARP)
    room = device.threads if device.resident else FULL
    while group < device.threads and group * rounds < pieces and count // length * group < room:
        group *= 2
    return _Tile(group, width, min(rounds, -(-pieces // group)))


def _kernel(
    step: Scan,
    tile: _Tile,
    space: Variables,
    part: Expr,
    turns: int,
    device: Device,
    only_totals: bool = False,
) -> Kernel:
    """A group for each point of the space, which takes so many tiles."""
    count = extent_of(space)
    what = "the totals of a scan's parts" if only_totals else "a scan"
    kernel = Kernel.over(count * tile.group, f"{what}, {tile.size} elements at a time", device)
    with kernel.together(count, tile.group) as (number, is_own):
        (place,) = placed(space, number)
        carried = kernel.cells("total", substitute(step.initial, place))
        with kernel.loop(0, turns) as turn:
            pieces = _pieces(kernel, step, tile, place.get(part, part) * turns + turn)
            loaded = [
                [tuple(map(kernel.let, substitute(step.elements, place | {step.along: at}))) for at, _ in own]
                for own in pieces
            ]
            results, total = _scanned(kernel, step, tile, carried.get(), loaded)
            carried.set(total)
            elements = zip(itertools.chain(*pieces), results if not only_totals else ())
            for exists, alike in itertools.groupby(elements, lambda each: each[0][1]):
                with kernel.when(is_own & exists):
                    for (at, _), result in alike:
                        (position,) = substitute([step.position], place | {step.along: at})
                        kernel.add(*_stores(step, position, result))
        if only_totals:
            with kernel.when(is_own & (kernel.thread % tile.group).eq(0)):
                kernel.add(*_stores(step, number, carried.get()))
    return kernel


def _stores(step: Scan, position: Expr, totals: Roots) -> list[Store]:
    return [Store(buffer, position, value) for buffer, value in zip(step.buffers, step.finish(*totals))]


def _pieces(kernel: Kernel, step: Scan, tile: _Tile, number: Expr) -> list[list[tuple[Expr, Expr]]]:
    """Round by round, a thread's places in a tile, and whether each exists.

    One past the end repeats the last. That comes after all that is stored, so it needs no identity.
    """
    length, width, lanes = extent(step.along), tile.width, min(tile.group, WARP)
    first = (number * tile.group + kernel.thread % tile.group // lanes * lanes) * tile.rounds
    pieces = [first + n * lanes + kernel.thread % lanes for n in range(tile.rounds)]
    if length % width:
        places = [[piece * width + n for n in range(width)] for piece in pieces]
        return [[(minimum(at, length - 1), at < length) for at in own] for own in places]
    whole = length // width
    return [
        [(minimum(piece, whole - 1) * width + n, piece < whole) for n in range(width)] for piece in pieces
    ]


def _scanned(
    kernel: Kernel, step: Scan, tile: _Tile, carried: Roots, loaded: Sequence[Sequence[Roots]]
) -> tuple[list[Roots], Roots]:
    """The result for each of a thread's elements, and the total at the end of the tile."""
    combiner, combine = step.combiner, step.combiner.function
    if _is_serial(step):
        results = _running(combine, [carried, *loaded[0]])[1:]
        return results, results[-1]
    runs = [_running(combine, own) for own in loaded]
    if tile.group == 1:
        results = [combine(*carried, *each) for each in runs[0]]
        return results, results[-1]
    lanes = [_over_lanes(kernel, run[-1], combiner, min(tile.group, WARP)) for run in runs]
    rounds = _running(combine, (total for _, total in lanes))
    start, total = carried, rounds[-1]
    if tile.group > WARP:
        before, total = _over_warps(kernel, total, combiner, tile.group)
        start = combine(*carried, *before)
    starts = [start, *(combine(*start, *each) for each in rounds[:-1])]
    starts = [combine(*each, *before) for each, (before, _) in zip(starts, lanes)]
    return [combine(*own, *each) for own, run in zip(starts, runs) for each in run], combine(*carried, *total)


def _running(combine: Function, terms: Iterable[Roots]) -> list[Roots]:
    return list(itertools.accumulate(terms, lambda total, term: combine(*total, *term)))


def _chosen(condition: Expr, if_true: Roots, if_false: Roots) -> Roots:
    return tuple(select(condition, a, b) for a, b in zip(if_true, if_false, strict=True))


def _over_lanes(kernel: Kernel, values: Roots, combiner: Combiner, lanes: int) -> tuple[Roots, Roots]:
    """Among so many neighbouring lanes: the total of those before this one, and that of all."""
    lane = kernel.thread % lanes
    for distance in (1 << n for n in range(lanes.bit_length() - 1)):
        earlier = [kernel.shuffle(each, "up", distance) for each in values]
        values = _chosen(lane >= distance, combiner.function(*earlier, *values), values)
    before = tuple(kernel.shuffle(each, "up", 1) for each in values)
    total = tuple(kernel.shuffle(each, "idx", kernel.thread % WARP - lane + lanes - 1) for each in values)
    return _chosen(lane.eq(0), combiner.identity or (), before), total


def _over_warps(kernel: Kernel, totals: Roots, combiner: Combiner, group: int) -> tuple[Roots, Roots]:
    """The same among the warps of a group, given each warp's total."""
    warps, warp = group // WARP, kernel.thread // WARP
    slots = [Buffer("totals", each.type, kernel.threads // WARP, "shared") for each in totals]
    with kernel.when((kernel.thread % WARP).eq(0)):
        kernel.add(*(Store(slot, warp, total) for slot, total in zip(slots, totals)))
    kernel.barrier()
    totals = tuple(kernel.read(slot, warp // warps * warps + kernel.thread % warps) for slot in slots)
    kernel.barrier()
    before, total = _over_lanes(kernel, totals, combiner, warps)
    return tuple(kernel.shuffle(each, "idx", warp % warps) for each in before), total


def before_in_block(kernel: Kernel, values: Roots, combiner: Combiner) -> Roots:
    """The total of the threads before this one, in a block of several warps. All must take part."""
    in_warp, total = _over_lanes(kernel, values, combiner, WARP)
    return combiner.function(*_over_warps(kernel, total, combiner, kernel.threads)[0], *in_warp)
