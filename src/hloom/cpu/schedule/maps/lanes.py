"""The schedule of a map: which variable runs in vector lanes, how many, and what threads share."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from hloom.cpu.emit.memory import CACHE_LINE
from hloom.cpu.schedule.chains import chains
from hloom.cpu.schedule.costs import BYTES_A_CYCLE, CACHE_BYTES, Estimate, Machine, native_lanes
from hloom.cpu.schedule.maps.long_rows import with_short_rows_joined
from hloom.cpu.schedule.maps.paired_gathers import with_neighbours_paired
from hloom.cpu.schedule.maps.peeling import ends_in_scalars, pieces, unswitched, without_tail
from hloom.cpu.schedule.maps.short_loops import (
    with_short_loop_jammed,
    with_short_loops_unrolled,
    with_windows_written_out,
    without_row_folds,
)
from hloom.cpu.schedule.nests import is_balanced, loops, share
from hloom.cpu.schedule.prefetch import prefetch_rows
from hloom.loops import prim
from hloom.loops.functions import Folding, extent_of, rewrite, substitute, walk
from hloom.loops.index import stride_in
from hloom.loops.nodes import BOOL, Expr
from hloom.loops.passes.masks import mask_of
from hloom.loops.passes.packing import Pack, pack_loads
from hloom.loops.passes.unrolling import shortened
from hloom.loops.program import Map
from hloom.loops.spaces import Roots, extent, folds_in, power_of_two, refolded
from hloom.loops.statements import Block, If, Nest, Statement

LIGHT_NODES = 60
"""A body with fewer is cheap to copy."""
GATHERED_SUMS = 8
"""In registers. Each pass over a part of the rows must load and clamp their indices again."""
LEAST_SKIPPED_TERMS = 256
"""Fewer take less time than a branch that is guessed wrongly."""


class _Choice(NamedTuple):
    step: Map
    estimate: Estimate
    vectors: frozenset[Expr]
    """The variables that run in lanes: the map's, or those of folds."""
    cycles: float


def _with_fold_vectors(estimate: Estimate, outer: frozenset[Expr]) -> frozenset[Expr]:
    """Adds the best variable of each fold that does not already run in lanes, outermost folds first."""
    vectors = outer
    depends: dict[Folding, set[Expr]] = {}  # the copies of an unrolled fold share one schedule
    for fold in reversed(estimate.folds):
        depends.setdefault(fold.folding, set(fold.folding.variables)).update(fold.free)
    for folding, variables in depends.items():
        if folding.may_group and vectors.isdisjoint(variables):
            movable = folding.variables if folding.combiner.reorderable else folding.variables[-1:]
            options = [vectors | {each} for each in reversed(movable)]
            vectors = min([*options, vectors], key=estimate.cycles)
    return vectors


def _fold_lanes(fold: Expr, length: int, native: int) -> int:
    """Several registers at a time, since one accumulator would wait for itself."""
    accumulators = len(fold.initial)
    if not fold.folding.combiner.reorderable:  # each step ends in a scalar, so steps had better be few
        is_light = len(walk(fold.elements)) < LIGHT_NODES
        return min(native * (8 if is_light else 2), power_of_two(length))
    for lanes in (4 * native, 2 * native):
        if lanes * accumulators <= 4 * native and (length % lanes == 0 or length >= 4 * lanes):
            return lanes
    return min(native, power_of_two(length))


def _choose(step: Map, machine: Machine) -> _Choice:
    variables, native = step.variables, native_lanes(step.nodes, machine.target)
    estimate = Estimate(step.nodes, step.stores, native, variables, machine)
    outers = [frozenset([each]) for each in reversed(variables[-3:])] + [frozenset()]
    options = [_with_fold_vectors(estimate, each) for each in outers] if native > 1 else outers[-1:]
    vectors = min(options, key=estimate.cycles)
    return _Choice(step, estimate, vectors, estimate.cycles(vectors))


def _with_or_without_row_folds(step: Map, machine: Machine) -> _Choice:
    choice = _choose(step, machine)
    if step.variables and (flat := without_row_folds(step)):
        return min(choice, _choose(flat, machine), key=lambda each: each.cycles)
    return choice


def _best(step: Map, machine: Machine) -> _Choice:
    """Gathers are paired, unless they repay packing, after which they are no gathers at all."""
    if step.variables:
        paired, buffers = with_neighbours_paired(step, machine.target)
        if buffers:
            choice = _with_or_without_row_folds(paired, machine)
            if buffers.isdisjoint(load.buffer for load in choice.estimate.worth_packing(choice.vectors)):
                return choice
    return _with_or_without_row_folds(step, machine)


def _chains(step: Map, vector: Expr, native: int, machine: Machine) -> int:
    """Fewer than would be best, where the tail's code would be long and much used."""
    count, size = chains(step.nodes, vector.free, extent_of(step.variables), machine), extent(vector)
    while count > 1 and size % (count * native) and size < 8 * count * native:
        count //= 2
    return count


def _sums_gathered_rows(fold: Expr) -> bool:
    positions = (each.args[0] for each in walk(fold.elements) if each.op is prim.LOAD)
    is_sum = fold.folding.combiner.function.results[0].op is prim.ADD
    return is_sum and any(stride_in(at, fold.folding.variables[-1]) is None for at in positions)


def _lanes(step: Map, vector: Expr, estimate: Estimate, machine: Machine) -> tuple[int, int]:
    """How many values of the variable to take at a time, and how many accumulators each of them has."""
    native = estimate.lanes
    accumulators = sum(len(fold.initial) for fold in estimate.folds if vector in fold.free)
    if not accumulators and native < extent(vector) <= 4 * native and estimate.size < 100:
        return 1 << extent(vector).bit_length() - 1, 0  # a short row needs no loop
    if accumulators:
        room = (
            GATHERED_SUMS if all(map(_sums_gathered_rows, estimate.folds)) else machine.target.registers // 4
        )
        registers = max(room // accumulators, 1)
    else:
        registers = _chains(step, vector, native, machine)
    return min(native << registers.bit_length() - 1, power_of_two(extent(vector))), accumulators


def _most_lanes(step: Map, vector: Expr, machine: Machine) -> int:
    """Between blocks, LLVM keeps more booleans than one register has bytes as that many scalars."""
    has_booleans = any(each.type is BOOL and vector in each.free for each in step.nodes)
    return machine.target.vector_bytes if has_booleans else power_of_two(extent(vector))


def _vectorised(choice: _Choice, machine: Machine) -> tuple[list[Pack], Roots, Expr | None, int]:
    """What to pack first, the roots with their folds scheduled, the variable in lanes, and how many."""
    step, estimate, vectors, _ = choice
    variables = step.variables
    order = [*variables, *(each for fold in reversed(estimate.folds) for each in fold.folding.variables)]
    order = sorted(dict.fromkeys(order), key=vectors.__contains__)
    packs, roots = pack_loads(step.expressions, estimate.worth_packing(vectors), tuple(order), CACHE_LINE)
    foldings = {}
    for fold in estimate.folds:
        folding = fold.folding
        for own in vectors.intersection(folding.variables):
            lanes = _fold_lanes(fold, extent(own), estimate.lanes)
            if folding.combiner.reorderable or fold.type is BOOL:
                lanes = min(lanes, _most_lanes(step, own, machine))
            foldings[folding] = folding.in_lanes(own, lanes)
    roots = refolded(roots, foldings)
    vector = next((each for each in variables if each in vectors), None)
    if vector is None:
        return packs, roots, None, 1
    lanes, accumulators = _lanes(step, vector, estimate, machine)
    lanes = min(lanes, _most_lanes(step, vector, machine))
    is_light = estimate.size < LIGHT_NODES and estimate.bytes < CACHE_BYTES // 4
    if 0 < accumulators * lanes <= 4 * estimate.lanes and is_light:
        # So few accumulators wait for themselves.
        roots = rewrite(
            roots,
            lambda old, new: shortened(new, (4, 2)) if new.op is prim.FOLD and vector in new.free else new,
        )
    return packs, roots, vector, lanes


def _skipping_masked_folds(step: Map, roots: Roots) -> Block:
    terms = sum(extent_of(each.folding.variables) * len(each.initial) for each in step.folds)
    if terms < LEAST_SKIPPED_TERMS or not (mask := mask_of(roots)):
        return step.stores_with(roots)
    return [If(mask.is_needed, step.stores_with(roots), step.stores_with(mask.otherwise), apart=True)]


def describe(vector: Expr | None, lanes: int, roots: Roots) -> str:
    if vector is not None:
        return f"{lanes} lanes along a dimension of {extent(vector)}"
    widths = [fold.folding.lanes for fold in folds_in(walk(roots)) if fold.folding.lanes > 1]
    return f"{widths[0]} lanes along the reduction" if widths else "scalar"


def schedule_map(step: Map, machine: Machine) -> list[Pack | Nest]:
    if not step.variables and not step.folds:
        return [Nest(step.stores, cycles=len(step.nodes), schedule="scalar")]
    may_overlap = not step.may_be_in_place
    step = with_short_rows_joined(with_short_loop_jammed(step), native_lanes(step.nodes, machine.target))
    options = (_best(each, machine) for each in with_short_loops_unrolled(with_windows_written_out(step)))
    choice = min(options, key=lambda each: each.cycles)
    step, variables = choice.step, choice.step.variables
    packs, roots, vector, lanes = _vectorised(choice, machine)
    moved = choice.estimate.bytes, extent_of(variables) * sum(store.value.type.bytes for store in step.stores)
    cycles = choice.cycles + sum(size for size in moved if size > CACHE_BYTES) / BYTES_A_CYCLE
    roots = prefetch_rows(roots, variables, [] if vector is None else [vector])
    description = describe(vector, lanes, roots)
    if vector is not None and may_overlap and (found := without_tail(step, vector, lanes)):
        at, roots = variables.index(vector), substitute(roots, {vector: found[2]})
        variables, vector = (*variables[:at], *found[:2], *variables[at + 1 :]), found[1]
    unit = None
    if variables:
        outer = variables.index(vector) if vector is not None else len(variables)
        if machine.shares(cycles):
            variables, values = share(variables, outer, machine.threads)
            roots = substitute(roots, values)
        counts = [-(-extent(each) // (lanes if each is vector else 1)) for each in variables]
        fit = (each for each, count in zip(variables, counts) if is_balanced(count, machine.threads))
        unit = next(fit, variables[counts.index(max(counts))]) if machine.shares(cycles) else variables[0]
    units, align = 1 if unit is None else extent(unit), lanes if unit is vector else 1
    body = _skipping_masked_folds(step, roots) if vector is None else ()
    parts: list[Expr] = []
    if vector is not None:
        at, scalar_tail = variables.index(vector), ends_in_scalars(step, vector, lanes, machine.target)
        variables, within = variables[:at], variables[at + 1 :]

        def in_pieces(version: Roots) -> Block:
            made: list[Statement] = []
            for name, own, count in pieces(version, vector, lanes, scalar_tail):
                inner = loops(within, step.stores_with(own), unit)
                made += loops((name,), inner, name if unit is vector else None, name, count, of=vector)
                parts.extend([name] * (unit is vector))
            return made

        body = unswitched(roots, variables, vector, in_pieces)
    nest = Nest(loops(variables, body, unit), units, int(cycles), align, description, unit)
    return [*packs, replace(nest, unit_parts=parts)]
