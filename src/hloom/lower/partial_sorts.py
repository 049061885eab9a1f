"""Partial sorting: where only one end of each sorted row is read, as in `argsort(x)[:k]`, that is a top-k."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from hloom import ops
from hloom.ir import Instruction
from hloom.loops.build import assume, cast
from hloom.loops.functions import Function
from hloom.loops.index import flatten, strides_of
from hloom.loops.nodes import INDEX, Buffer, Expr, Type, counter
from hloom.loops.program import Largest, Map
from hloom.loops.statements import Store
from hloom.lower.rules.elements import counters, dims_of
from hloom.lower.sort_keys import key_of
from hloom.lower.storage import storage_type
from hloom.lower.values import Stored, Values

LEAST_SHARE = 4
"""A row must be so many times as long as the part that is read, to repay a pass that stores the keys."""
Users = Mapping[Instruction, Sequence[Instruction]]


def _ranks_read(value: Instruction, along: int, users: Users) -> range:
    """All that may be read of each row."""
    length, spans = dims_of(value)[along], []
    for user in users[value]:
        if isinstance(user.op, ops.Slice):
            spans.append(range(user.op.starts[along], user.op.limits[along]))
        elif isinstance(user.op, ops.GetTupleElement | ops.Reverse):
            span = _ranks_read(user, along, users)
            is_mirrored = isinstance(user.op, ops.Reverse) and along in user.op.dimensions
            spans.append(range(length - span.stop, length - span.start) if is_mirrored else span)
        else:
            return range(length)
    return range(min(s.start for s in spans), max(s.stop for s in spans)) if spans else range(length)


def sort_one_end(sort: Instruction, users: Users, values: Values) -> bool:
    """Adds the steps, if that is all that is needed. The results then hold only that end."""
    op, dims = sort.op, dims_of(sort)
    assert isinstance(op, ops.Sort)
    along = op.dimension % len(dims)
    length, ranks, others = dims[along], _ranks_read(sort, along, users), (*dims[:along], *dims[along + 1 :])
    count, rows = min(ranks.stop, length - ranks.start), math.prod(others)
    key = key_of(op.to_apply) if 0 < count * LEAST_SHARE <= length < 1 << 31 and rows else None
    if not key or len(key.results) > 1:
        return False
    # The last of equal elements is the first of the reversed row, so the order is that of a stable sort.
    is_last, type = count < ranks.stop, key.results[0].type

    def elements(row: Sequence[Expr], place: Expr) -> list[Expr]:
        index = (*row[:along], length - 1 - place if is_last else place, *row[along:])
        return [values(operand, index) for operand in sort.operands]

    def add_map(index: Sequence[Expr], buffers: Sequence[Buffer], results: Sequence[Expr]) -> None:
        position = flatten(index, [each.hi + 1 for each in index])
        stores = tuple(Store(buffer, position, result) for buffer, result in zip(buffers, results))
        values.add(Map(tuple(each for each in index if each.free), stores), sort)

    def new(type: Type, width: int) -> Buffer:
        return Buffer(sort.name, type, rows * width, reason="for one end of a sort")

    values.begin_step()
    keys, row, place = new(type, length), counters(others), counter("place", length)
    (own,) = key(*elements(row, place))
    add_map((*row, place), [keys], [own if is_last else ~own])
    places, identity = new(Type.I32, count), Function.of([type], lambda x: [x])
    values.add(Largest((keys,), (new(type, count), places), length, count, identity), sort)
    index = (*counters(others), counter("rank", count))
    found = assume(cast(places[flatten(index, (*others, count))], INDEX), 0, length - 1)
    outputs = [new(storage_type(each.shape.type), count) for each in sort.operands]
    add_map(index, outputs, elements(index[:-1], found))
    pitches = strides_of((*others, count))[:-1]
    strides = (*pitches[:along], -1 if is_last else 1, *pitches[along:])
    values.homes[sort] = [Stored(each, strides, offset=(length - 1) * is_last) for each in outputs]
    return True
