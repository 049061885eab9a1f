"""Hints at memory that the processor cannot guess will be wanted."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Sequence
from dataclasses import replace

from hloom.cpu.schedule.costs import CACHE_BYTES, PREFETCH_ROWS
from hloom.loops import prim
from hloom.loops.build import prefetching
from hloom.loops.functions import extent_of, rewrite, substitute, walk, with_args
from hloom.loops.index import linear, stride_in, terms_of
from hloom.loops.nodes import Buffer, Expr
from hloom.loops.spaces import Roots, Variables, folds_in
from hloom.loops.statements import Block, EachLane, For, If, Prefetch, Statement, Store

STREAM_AHEAD = 2048
"""In bytes."""
MOST_BYTES_AHEAD = 8192
"""Of long rows. More would leave the first cache again before they are wanted."""
LONGEST_RECORD = 32


def unchecked(position: Expr) -> Expr:
    """Without the clamps and wraps of its indices, which seldom change anything. A hint can do no harm."""
    if position.op in (prim.MIN, prim.MAX) and position.args[1].op is prim.CONST:
        return unchecked(position.args[0])
    if position.op is prim.SELECT and position.args[0].args[:1] == position.args[2:]:
        return unchecked(position.args[2])
    if position.op in (prim.SUM, prim.CAST):
        return with_args(position, tuple(map(unchecked, position.args)))
    return position


def prefetch_rows(
    roots: Roots, order: Variables, vectors: Sequence[Expr], ahead: Callable[[Expr, Expr], Expr] | None = None
) -> Roots:
    """Hints at the rows that later trips will load from large arrays, where hardware cannot guess them."""
    nodes = walk(roots)
    folds = folds_in(nodes)
    vectors = [*vectors, *(fold.folding.variables[-1] for fold in folds if fold.folding.lanes > 1)]
    order = (*order, *(each for fold in reversed(folds) for each in fold.folding.variables))
    inside_folds = {each for fold in folds for each in fold.folding.variables}
    later: dict[Expr, Expr] = {}
    for load in nodes:
        if load.op is not prim.LOAD or load.buffer.bytes < CACHE_BYTES // 2:
            continue
        (position,), lanes = load.args, [each for each in vectors if each in load.free]
        if not lanes or stride_in(position, lanes[0]) != 1:
            continue
        loaded = [
            atom for atom in terms_of(position)[0] if any(each.op is prim.LOAD for each in walk([atom]))
        ]
        steps = [each for each in order if any(each in atom.free for atom in loaded)]
        if not steps and lanes[0] not in inside_folds:  # a fold down the columns of a wide array
            steps = [
                e
                for e in order
                if e in inside_folds and abs(stride_in(position, e) or 0) * load.type.bytes >= 1024
            ]
        if steps and not loaded and steps[-1].hi < 2 * PREFETCH_ROWS:  # few rows, each of which goes on
            later[load] = position + STREAM_AHEAD // 4 // load.type.bytes
        elif steps:
            step = steps[-1]
            within = load.free.intersection((*order[order.index(step) + 1 :], *lanes))
            row = extent_of(within) * load.type.bytes if loaded else 1
            distance = max(min(PREFETCH_ROWS, MOST_BYTES_AHEAD // row), 1)
            future = ahead(position, step) if ahead else substitute([position], {step: step + distance})[0]
            later[load] = unchecked(future)
    if not later:
        return roots
    return rewrite(roots, lambda old, new: prefetching(new, old.buffer, later[old]) if old in later else new)


def _hinted(roots: Roots, is_stream: Callable[[Expr], bool], bytes_ahead: int) -> Roots:
    def change(old: Expr, new: Expr) -> Expr:
        if new.op is not prim.LOAD or not is_stream(new):
            return new
        return prefetching(new, new.buffer, new.args[0] + bytes_ahead // new.type.bytes)

    return rewrite(roots, change)


def prefetch_along(roots: Roots, lane: Expr) -> Roots:
    """For one of several streams in a loop, which is known to go on where its vector ends."""

    def is_stream(load: Expr) -> bool:
        return load.buffer.bytes >= CACHE_BYTES and stride_in(load.args[0], lane) == 1

    return _hinted(roots, is_stream, STREAM_AHEAD // 4)


def prefetch_strands(roots: Roots, buffers: Container[Buffer], bytes_ahead: int) -> Roots:
    """For loops that are known to go on in order, from each place where they read these buffers."""
    return _hinted(roots, lambda load: load.buffer in buffers, bytes_ahead)


def stream_of(block: Block) -> Store | None:
    """The store, if there is one, by which a nest of plain loops fills a buffer vector after vector."""
    loop = block[0] if len(block) == 1 else None
    if not isinstance(loop, For):
        return None
    if loop.lanes == 1:
        return stream_of(loop.body)
    store = loop.body[0]
    return store if isinstance(store, Store) and stride_in(store.position, loop.variable) == 1 else None


def with_hints(block: Block, hints: Sequence[Prefetch]) -> Block:
    """For a block that has a stream: with the hints in its vector loop."""
    (loop,) = block
    assert isinstance(loop, For)
    return [replace(loop, body=[*loop.body, *hints] if loop.lanes > 1 else with_hints(loop.body, hints))]


def _is_stream(position: Expr, order: Variables, size: int) -> bool:
    """Whether loops in this order walk forwards through memory, at least as far as a hint reaches."""
    covered = 1
    for each in reversed(order):
        stride = stride_in(position, each)
        if (
            stride is None
            or not 0 <= stride <= max(2 * covered, LONGEST_RECORD)
            or (stride == 0 and covered == 1)
        ):
            return False
        covered = max(covered, stride * (each.hi - each.lo + 1))
        if covered * size >= 4 * STREAM_AHEAD:
            return True
    return False


def _next_row(load: Expr, vector: Expr | None) -> Expr | None:
    """If lanes gather from all over one row after another: a position that sweeps a later row meanwhile."""
    terms = terms_of(load.args[0])[0].items()
    picked = linear(term for term in terms if vector in term[0].free)
    rows = [(atom, pitch) for atom, pitch in terms if vector not in atom.free]
    if vector is None or not rows or any(atom.op is not prim.VAR or pitch < 0 for atom, pitch in rows):
        return None
    if stride_in(picked, vector) is not None:
        return None
    step, pitch = -(-(picked.hi - picked.lo + 1) // (vector.hi + 1)), min(pitch for _, pitch in rows)
    if step * load.type.bytes > LONGEST_RECORD or pitch * load.type.bytes > CACHE_BYTES // 4:
        return None
    ahead = -(-STREAM_AHEAD // (pitch * load.type.bytes)) * pitch
    return load.args[0] - picked + picked.lo + vector * step + ahead


def _next_trip(load: Expr) -> Expr | None:
    """If a scalar in memory picks one short row, as a loop's counter does: the same place in a later row."""
    (position,), terms = load.args, terms_of(load.args[0])[0].items()
    pitches = [pitch for atom, pitch in terms if not atom.free]
    if len(pitches) != 1 or any(atom.free and atom.op is not prim.VAR for atom, _ in terms):
        return None
    row = abs(pitches[0]) * load.type.bytes
    return position + -(-STREAM_AHEAD // row) * pitches[0] if row < 4 * STREAM_AHEAD else None


def _streaming(roots: Roots, order: Variables, vector: Expr | None, large: Callable[[Buffer], bool]) -> Roots:
    nodes = walk(roots)
    folds, hinted = folds_in(nodes), {each.args[0] for each in nodes if each.op is prim.PREFETCH}
    vectors = {vector, *(fold.folding.variables[-1] for fold in folds if fold.folding.lanes > 1)}
    chosen, later = {}, {}
    for load in nodes:
        if (
            load.op is prim.LOAD
            and large(load.buffer)
            and load not in hinted
            and not vectors.isdisjoint(load.free)
        ):
            inner = [e for fold in reversed(folds) for e in fold.folding.variables if e in load.free]
            if _is_stream(load.args[0], (*order, *dict.fromkeys(inner)), load.type.bytes):
                chosen[load.buffer, round(terms_of(load.args[0])[1] * load.type.bytes / CACHE_BYTES)] = load
            elif (hint := _next_row(load, vector)) is not None or (hint := _next_trip(load)) is not None:
                later[load] = hint
    later |= {load: load.args[0] + STREAM_AHEAD // load.type.bytes for load in chosen.values()}
    if not later:
        return roots
    return rewrite(roots, lambda old, new: prefetching(new, old.buffer, later[old]) if old in later else new)


def _strand(store: Store) -> int:
    """The same for stores that lie near each other, as a record's fields do, and not for a stack's layers."""
    return round(terms_of(store.position)[1] * store.buffer.type.bytes / (8 * STREAM_AHEAD))


def prefetch_streams(
    block: Block, large: Callable[[Buffer], bool], order: Variables = (), vector: Expr | None = None
) -> Block:
    """Hints a little ahead in large arrays. The processor's own guesses stop at each page, and at stores."""
    made: list[Statement] = []
    for kind, run in itertools.groupby(block, type):
        if kind is Store:
            stores = [each for each in run if isinstance(each, Store)]
            values = _streaming(tuple(each.value for each in stores), order, vector, large)
            made += [replace(store, value=value) for store, value in zip(stores, values)]
            written = {
                (each.buffer, _strand(each)): each.position
                for each in stores
                if large(each.buffer) and not each.bypasses
            }
            for (buffer, _), at in written.items():
                if vector in at.free and _is_stream(at, order, buffer.type.bytes):
                    made.append(Prefetch(buffer, at + STREAM_AHEAD // buffer.type.bytes))
            continue
        for each in run:
            if isinstance(each, For):
                inner = each.variable if each.lanes > 1 else vector
                each = replace(each, body=prefetch_streams(each.body, large, (*order, each.variable), inner))
            elif isinstance(each, If):
                body, otherwise = (
                    prefetch_streams(b, large, order, vector) for b in (each.body, each.otherwise)
                )
                each = replace(each, body=body, otherwise=otherwise)
            elif isinstance(each, EachLane):
                *values_, condition = _streaming((*each.values, each.condition), order, vector, large)
                each = replace(each, values=values_, condition=condition)
            made.append(each)
    return made
