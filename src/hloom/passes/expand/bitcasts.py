"""A bitcast as pads, reshapes and transposes: into the operand's memory order, and out of the result's."""

from __future__ import annotations

import math

from hloom import limits, ops
from hloom.errors import UnsupportedError
from hloom.ir import Dims, ElementType, Instruction, Shape
from hloom.ir.storage import COMBINED, storage_of
from hloom.passes.rewriter import Graph
from hloom.records import record


@record
class _Tiling:
    """One level of tiles. An array is reshaped to `merged`, padded, reshaped to `split` and transposed."""

    before: Dims
    merged: Dims
    padded: Dims
    split: Dims
    order: Dims

    @staticmethod
    def of(dims: Dims, tile: Dims) -> _Tiling:
        whole = (1,) * (len(tile) - len(dims)) + dims
        kept = whole[: len(whole) - len(tile)]
        merged, padded, split, size = [*kept], [*kept], [*kept], 1
        for dim, step in zip(whole[len(kept) :], tile):
            size *= dim
            if step != COMBINED:
                count = -(-size // step)
                merged.append(size)
                padded.append(count * step)
                split += count, step
                size = 1
        first, rank = len(kept), len(split)
        order = (*range(first), *range(first, rank, 2), *range(first + 1, rank, 2))
        return _Tiling(dims, tuple(merged), tuple(padded), tuple(split), order)

    @property
    def after(self) -> Dims:
        return tuple(self.split[dim] for dim in self.order)


class _Memory:
    """How an array lies in memory."""

    def __init__(self, shape: Shape) -> None:
        storage = storage_of(shape)
        self.order = shape.minor_to_major[::-1]
        self.dims = tuple(shape.dims[dim] for dim in self.order)
        self.tilings: list[_Tiling] = []
        for tile in storage.tiles:
            self.tilings.append(_Tiling.of(self.dims, tile))
            self.dims = self.tilings[-1].after
        self.size = -(-math.prod(self.dims) // storage.alignment) * storage.alignment
        self.element_bits = storage.element_bits
        limits.ELEMENTS.check(self.size)

    def store(self, graph: Graph, value: Instruction) -> Instruction:
        value = graph.transpose(value, self.order)
        for tiling in self.tilings:
            value = _resized(graph, value, tiling.merged, tiling.padded)
            value = graph.transpose(graph.reshape(value, tiling.split), tiling.order)
        return _resized(graph, value, (math.prod(self.dims),), (self.size,))

    def load(self, graph: Graph, value: Instruction) -> Instruction:
        value = graph.reshape(_resized(graph, value, (self.size,), (math.prod(self.dims),)), self.dims)
        for tiling in reversed(self.tilings):
            value = graph.transpose(value, _inverse(tiling.order))
            value = graph.reshape(_resized(graph, value, tiling.padded, tiling.merged), tiling.before)
        return graph.transpose(value, _inverse(self.order))


def bitcast(graph: Graph, op: ops.Bitcast, node: Instruction) -> Instruction:
    # The graph's own shapes have lost their layouts.
    source, target = graph.origin.operands[0].shape, graph.origin.shape
    try:
        old, new = _Memory(source), _Memory(target)
    except UnsupportedError as error:
        raise node.error(UnsupportedError, error.message) from None
    if old.size * old.element_bits != new.size * new.element_bits:
        raise node.error(UnsupportedError, f"cannot read {source} as {target}, whose size in memory differs")
    widths, declared = (old.element_bits, new.element_bits), (source.type.bits, target.type.bits)
    if widths != declared and (len(set(widths)) > 1 or len(set(declared)) > 1):
        raise node.error(UnsupportedError, f"cannot read {source} as {target}: their elements hold padding")
    value = old.store(graph, node.operands[0])
    if source.type is not target.type:
        if any(type.kind in ("pred", "complex") for type in (source.type, target.type)):
            raise node.error(UnsupportedError, f"cannot read {source.type} as {target.type}")
        value = _retyped(graph, value, target.type, new.size)
    return new.load(graph, value)


def _retyped(graph: Graph, value: Instruction, type: ElementType, size: int) -> Instruction:
    narrow, wide = sorted((value.shape.type.bits, type.bits))
    whole = (min(value.shape.size, size),)
    split = (*whole, wide // narrow) if narrow < wide else whole
    before, after = (split, whole) if type.bits == wide else (whole, split)
    return graph.add(ops.BitcastConvert(), (graph.reshape(value, before),), Shape(type, after))


def _resized(graph: Graph, value: Instruction, old: Dims, new: Dims) -> Instruction:
    """`value`, seen with the dimensions `old`, padded or cut to `new`; or as it is, if they are equal."""
    if old == new:
        return value
    value, zeros = graph.reshape(value, old), (0,) * len(old)
    if math.prod(new) < math.prod(old):
        return graph.slice(value, zeros, new)
    pad = ops.Pad(zeros, tuple(after - before for before, after in zip(old, new)), zeros)
    return graph.make(pad, value, graph.scalar(0, value.shape.type))


def _inverse(order: Dims) -> Dims:
    return tuple(map(order.index, range(len(order))))
