"""Picks a schedule for each kernel.

A map is first cut up by `_ALGEBRA`. Each piece then gets the first of `_SCHEDULES` that fits it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from hloom.cpu.schedule.bands import STREAMED_BAND_BYTES, bands
from hloom.cpu.schedule.costs import Machine
from hloom.cpu.schedule.maps.lanes import schedule_map
from hloom.cpu.schedule.maps.long_rows import in_whole_periods
from hloom.cpu.schedule.maps.packed_calls import expand_calls
from hloom.cpu.schedule.maps.speculation import speculate
from hloom.cpu.schedule.maps.tiny import schedule_tiny
from hloom.cpu.schedule.maps.transposes import schedule_transpose
from hloom.cpu.schedule.products.along_rows import as_along_rows, schedule_along_rows
from hloom.cpu.schedule.products.fixed_matrices import schedule_in_panels
from hloom.cpu.schedule.products.forms import (
    as_matrices,
    find_product,
    repays_halving,
    with_long_columns,
    with_long_rows,
    with_small_factor_packed,
)
from hloom.cpu.schedule.products.narrow import narrowed
from hloom.cpu.schedule.products.streamed import as_stream, parts_of_stream, schedule_stream
from hloom.cpu.schedule.products.tiles import schedule_product
from hloom.cpu.schedule.scans import as_map, schedule_scan
from hloom.cpu.schedule.scatters.sharing import schedule_scatter
from hloom.cpu.schedule.split_choice import parts_to_split
from hloom.loops.nodes import counter
from hloom.loops.passes.interchange import with_folds_in_memory_order
from hloom.loops.passes.packing import Pack
from hloom.loops.passes.split_k import split_fold
from hloom.loops.passes.symmetry import mirrored
from hloom.loops.program import Accumulate, Copy, Fourier, Largest, Map, Scan, Sort, Step
from hloom.loops.spaces import regroup, regroup_folds
from hloom.loops.statements import Nest, Store


def schedule(step: Step, machine: Machine) -> list[Nest]:
    if isinstance(step, Map):
        return _map(step, machine)
    if isinstance(step, Copy):
        (source,), (target,) = step.inputs, step.outputs
        at = counter("i", target.size)
        return _map(Map((at,) if at.free else (), (Store(target, at, source[at]),)), machine)
    if isinstance(step, Accumulate):
        return _flattened(schedule_scatter(step, machine), machine)
    if isinstance(step, Fourier):
        from hloom.cpu.schedule.fourier.four_step import schedule_fourier

        return _flattened(list(schedule_fourier(step, machine)), machine)
    if isinstance(step, Scan):
        return _flattened([as_map(step) or schedule_scan(step, machine)], machine)
    from hloom.cpu.schedule import sorting

    if isinstance(step, Sort):
        return _flattened(sorting.schedule_sort(step, machine), machine)
    assert isinstance(step, Largest)
    return _flattened(sorting.schedule_largest(step, machine), machine)


def _flattened(parts: Sequence[Map | Nest], machine: Machine) -> list[Nest]:
    nests = []
    for part in parts:
        made = [part] if isinstance(part, Nest) else _map(part, machine.outside_loops)
        nests += [replace(each, prepares=True) for each in made] if isinstance(part, Pack) else made
    return nests


@dataclass(eq=False)
class _Piece(Map):
    """A map, or what algebra has made of one."""

    upper_half: bool = False
    """Whether it is a symmetric product, of which nothing below the diagonal will be used."""
    may_split: bool = True


def _map(step: Map, machine: Machine) -> list[Nest]:
    nests = []
    for piece in _pieces(step, machine):
        parts = next(filter(None, (attempt(piece, machine) for attempt in _SCHEDULES)))
        nests += _flattened(parts, machine)
    return nests


def _pieces(step: Map, machine: Machine) -> Iterator[_Piece]:
    """Maps that do the step's work between them, in order, and that no algebra cuts further."""
    waiting = [_Piece(step.variables, step.stores)]
    while waiting:
        piece = _simplified(waiting.pop(), machine)
        if cut := next(filter(None, (rule(piece, machine) for rule in _ALGEBRA)), None):
            waiting += reversed(cut)
        else:
            yield piece


def _simplified(piece: _Piece, machine: Machine) -> _Piece:
    if piece.variables:
        variables, roots = regroup(piece.variables, piece.expressions)
        piece = piece.rebuilt(roots, variables)
    else:
        piece = piece.rebuilt(expand_calls(piece.expressions, machine.target))
        if machine.trips > 1 and not piece.folds:
            piece = piece.rebuilt(speculate(piece.expressions))
    if any(len(each.folding.variables) > 1 for each in piece.folds):
        piece = piece.rebuilt(with_folds_in_memory_order(piece.expressions))
    return piece.rebuilt(regroup_folds(piece.expressions)) if piece.folds else piece


def _matrices(piece: _Piece, machine: Machine) -> tuple[_Piece, ...] | None:
    maps = as_matrices(piece, machine) if piece.may_split and not piece.upper_half else None
    return tuple(_Piece(each.variables, each.stores) for each in maps) if maps else None


def _symmetry(piece: _Piece, machine: Machine) -> tuple[_Piece, _Piece] | None:
    product = find_product(piece)
    if not product or piece.upper_half or not repays_halving(product):
        return None
    half, rest = mirrored(product, piece)
    return _Piece(half.variables, half.stores, upper_half=True), _Piece(rest.variables, rest.stores)


def _split_k(piece: _Piece, machine: Machine) -> tuple[_Piece, _Piece] | None:
    if not piece.may_split or as_along_rows(piece, machine):
        return None
    product = find_product(piece)
    for whole in piece.folds:
        if stream := as_stream(whole, piece.variables, machine):
            parts = bands(whole, machine, STREAMED_BAND_BYTES) or parts_of_stream(stream, machine)
            parts *= parts > 1 or len(piece.folds) > 1  # each is swept by a kernel of its own
        else:
            parts = parts_to_split(whole, piece.variables, product, machine)
        if parts:
            sums, rest = split_fold(whole, parts, piece)
            first = _Piece(sums.variables, sums.stores, upper_half=piece.upper_half, may_split=False)
            return first, _Piece(rest.variables, rest.stores)
    return None


def _periods(piece: _Piece, machine: Machine) -> tuple[_Piece, _Piece] | None:
    if piece.folds or not (cut := in_whole_periods(piece)):
        return None
    return _Piece(cut[0].variables, cut[0].stores), _Piece(cut[1].variables, cut[1].stores)


def _register_tiles(piece: _Piece, machine: Machine) -> list[Pack | Nest] | None:
    if not (product := find_product(piece)):
        return None
    product = replace(product, upper_half=piece.upper_half and repays_halving(product))
    lanes = machine.target.vector_bytes // product.sum.type.bytes
    product, step = with_long_columns(product, piece, lanes)
    product, step = with_long_rows(product, step)
    product = with_small_factor_packed(product, lanes)
    sums, product, roots = narrowed(product, step.variables, step.expressions, machine)
    return [*sums, *schedule_product(product, step.rebuilt(roots), machine)]


_ALGEBRA = _matrices, _symmetry, _split_k, _periods
_SCHEDULES: tuple[Callable[[_Piece, Machine], Sequence[Map | Nest] | None], ...] = (
    schedule_tiny,
    schedule_transpose,
    schedule_stream,
    schedule_along_rows,
    _register_tiles,
    schedule_in_panels,
    schedule_map,  # fits every map
)
