"""Hints at memory that the processor cannot guess will be wanted."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from hloom.cpu.costs import CACHE_BYTES, PREFETCH_ROWS
from hloom.loops.build import prefetching
from hloom.loops.functions import rewrite, substitute, walk
from hloom.loops.index import stride_in, terms_of
from hloom.loops.nodes import Expr
from hloom.loops.spaces import Roots, Variables, folds_in
from hloom.loops.statements import Block, For, Prefetch, Store


def prefetch_rows(
    roots: Roots, order: Variables, vectors: Sequence[Expr], ahead: Callable[[Expr, Expr], Expr] | None = None
) -> Roots:
    """Hints at the rows that later trips will load from large arrays, where hardware cannot guess them."""
    nodes = walk(roots)
    folds = folds_in(nodes)
    vectors = [*vectors, *(fold.data.variables[-1] for fold in folds if fold.data.lanes > 1)]
    order = (*order, *(each for fold in reversed(folds) for each in fold.data.variables))
    inside_folds = {each for fold in folds for each in fold.data.variables}
    later: dict[Expr, Expr] = {}
    for load in nodes:
        if load.op != "load" or load.data.bytes < CACHE_BYTES // 2:
            continue
        (position,), lanes = load.args, [each for each in vectors if each in load.free]
        if not lanes or stride_in(position, lanes[0]) != 1:
            continue
        loaded = [atom for atom in terms_of(position)[0] if any(each.op == "load" for each in walk([atom]))]
        steps = [each for each in order if any(each in atom.free for atom in loaded)]
        if not steps and lanes[0] not in inside_folds:  # a fold down the columns of a wide array
            steps = [
                e
                for e in order
                if e in inside_folds and abs(stride_in(position, e) or 0) * load.type.bytes >= 1024
            ]
        if steps:
            step = steps[-1]
            future = (
                ahead(position, step) if ahead else substitute([position], {step: step + PREFETCH_ROWS})[0]
            )
            later[load] = future
    if not later:
        return roots
    return rewrite(roots, lambda old, new: prefetching(new, old.data, later[old]) if old in later else new)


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
