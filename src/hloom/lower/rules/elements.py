"""Each op as a function from an index of its result to a value. Fusion is a call."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from hloom import ops
from hloom.analysis.signs import is_never_positive
from hloom.errors import UnsupportedError
from hloom.ir import Dims, ElementType, Instruction, Op
from hloom.loops.build import between, bitcast, cast, select
from hloom.loops.functions import Combiner, Folding, fold
from hloom.loops.index import Index, flatten, unflatten
from hloom.loops.nodes import BOOL, Expr, Type, counter, integer
from hloom.lower import scalar
from hloom.lower.storage import storage_type

Elements = tuple[Expr, ...]
"""One element of each array that an instruction makes."""


class Reader(Protocol):
    """What an op's lowering sees of the rest of the program."""

    unrolled: int
    """Reductions of up to so many elements are written out."""
    drops_elements: bool
    """Whether a scatter keeps the part of a window that is in range."""

    @property
    def has_fma(self) -> bool:
        """Whether the target fuses a multiplication and an addition."""

    def __call__(self, instruction: Instruction, index: Index, /) -> Expr: ...

    def all_at(self, instruction: Instruction, index: Index) -> Elements: ...

    def combiner(self, computation: Any, widen: bool) -> tuple[Combiner, Sequence[ElementType]]: ...


Rule = Callable[[Any, Instruction, Index, Reader], Expr | Elements]
R = TypeVar("R", bound=Rule)
_RULES: dict[type[Op], Rule] = {}


def lowers(*kinds: type[Op]) -> Callable[[R], R]:
    def register(rule: R) -> R:
        _RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def has_rule(op: Op) -> bool:
    return type(op) in _RULES


def compute(instruction: Instruction, index: Index, read: Reader) -> Elements:
    rule = _RULES.get(type(instruction.op))
    if rule is None:
        raise instruction.error(UnsupportedError, "hloom cannot compute this op here")
    value = rule(instruction.op, instruction, index, read)
    return (value,) if isinstance(value, Expr) else value


def dims_of(instruction: Instruction) -> Dims:
    """Of the result, or of each result of an op that makes several alike."""
    shape = instruction.shape
    return (shape.elements[0] if shape.elements else shape).dims


def counters(dims: Sequence[int], name: str = "i") -> Index:
    return tuple(counter(f"{name}{dim}", size) for dim, size in enumerate(dims))


def every_index(dims: Sequence[int]) -> list[Index]:
    return list(itertools.product(*([integer(n) for n in range(size)] for size in dims)))


def reduce_over(
    dims: Sequence[int],
    combiner: Combiner,
    initial: Elements,
    element: Callable[[Index], Elements],
    read: Reader,
) -> Elements:
    if math.prod(dims) > read.unrolled:
        index = counters(dims, "k")
        return fold(Folding(index, combiner), initial, element(index))
    return combiner.of(initial, [element(index) for index in every_index(dims)])


_EXPONENTIAL = ops.Elementwise("exponential")


@lowers(ops.Elementwise, ops.Compare, ops.Convert, ops.ReducePrecision)
def _elementwise(op: Op, instruction: Instruction, index: Index, read: Reader) -> Expr:
    operands = instruction.operands
    values = [read(operand, index if operand.shape.dims else ()) for operand in operands]
    type = instruction.shape.type
    if op == _EXPONENTIAL and type.kind == "float" and is_never_positive(operands[0]):
        return scalar.exp_of_negative(values[0], type)
    return scalar.apply(op, [operand.shape.type for operand in operands], type, values)


_UNSIGNED = {8: Type.U8, 16: Type.U16, 32: Type.U32, 64: Type.U64, 128: Type.U128}


@lowers(ops.BitcastConvert)
def _bitcast_convert(op: Op, instruction: Instruction, index: Index, read: Reader) -> Expr:
    (operand,) = instruction.operands
    source, target = operand.shape.type, instruction.shape.type
    if operand.shape.rank == instruction.shape.rank:
        return _elementwise(op, instruction, index, read)
    narrow, wide = sorted((source, target), key=lambda type: type.bits)
    small, large = _UNSIGNED[8 * narrow.bytes], _UNSIGNED[8 * wide.bytes]
    mask = (1 << narrow.bits) - 1
    if wide is source:
        whole = bitcast(read(operand, index[:-1]), large)
        bits = cast(whole >> cast(index[-1] * narrow.bits, large), small) & mask
    else:
        bits = integer(0, large)
        for part in range(operand.shape.dims[-1]):
            piece = bitcast(read(operand, (*index, integer(part))), small) & mask
            bits |= cast(piece, large) << part * narrow.bits
    return bits.ne(0) if target is ElementType.PRED else bitcast(bits, storage_type(target))


@lowers(ops.Iota)
def _iota(op: ops.Iota, instruction: Instruction, index: Index, read: Reader) -> Expr:
    counting = ElementType.S32 if instruction.shape.dims[op.iota_dimension] < 1 << 31 else ElementType.S64
    return scalar.convert(
        cast(index[op.iota_dimension], storage_type(counting)), counting, instruction.shape.type
    )


@lowers(ops.GetTupleElement)
def _element(op: ops.GetTupleElement, instruction: Instruction, index: Index, read: Reader) -> Expr:
    return read.all_at(instruction.operands[0], index)[op.index]


@lowers(ops.Broadcast)
def _broadcast(op: ops.Broadcast, instruction: Instruction, index: Index, read: Reader) -> Expr:
    (operand,) = instruction.operands
    sizes = zip(op.dimensions, operand.shape.dims)
    return read(operand, tuple(index[dim] if size != 1 else integer(0) for dim, size in sizes))


@lowers(ops.Reshape)
def _reshape(op: Op, instruction: Instruction, index: Index, read: Reader) -> Expr:
    (operand,) = instruction.operands
    return read(operand, reshaped(index, instruction.shape.dims, operand.shape.dims))


def reshaped(index: Index, new: Dims, old: Dims) -> Index:
    """The same element under other dimensions. Only runs of equal size are regrouped."""
    found: list[Expr] = []
    for old_run, new_run in _matching_runs(old, new):
        found += unflatten(flatten(index[new_run], new[new_run]), old[old_run])
    return tuple(integer(0) if size == 1 else part for part, size in zip(found, old))


def _matching_runs(old: Dims, new: Dims) -> list[tuple[slice, slice]]:
    ends = {size: end for end, size in enumerate(itertools.accumulate(new, int.__mul__), 1)}
    cuts = {
        size: (end, ends[size])
        for end, size in enumerate(itertools.accumulate(old, int.__mul__), 1)
        if size in ends
    }
    marks = [(0, 0), *cuts.values()] if cuts else [(0, 0), (len(old), len(new))]
    return [(slice(a[0], b[0]), slice(a[1], b[1])) for a, b in itertools.pairwise(marks)]


@lowers(ops.Transpose)
def _transpose(op: ops.Transpose, instruction: Instruction, index: Index, read: Reader) -> Expr:
    return read(instruction.operands[0], tuple(index[op.dimensions.index(dim)] for dim in range(len(index))))


@lowers(ops.Reverse)
def _reverse(op: ops.Reverse, instruction: Instruction, index: Index, read: Reader) -> Expr:
    dims = instruction.shape.dims
    mirrored = (dims[dim] - 1 - part if dim in op.dimensions else part for dim, part in enumerate(index))
    return read(instruction.operands[0], tuple(mirrored))


@lowers(ops.Slice)
def _slice(op: ops.Slice, instruction: Instruction, index: Index, read: Reader) -> Expr:
    moved = (part * stride + start for part, start, stride in zip(index, op.starts, op.strides))
    return read(instruction.operands[0], tuple(moved))


def replaced(index: Index, dim: int, part: Expr) -> Index:
    return (*index[:dim], part, *index[dim + 1 :])


def is_false(condition: Expr) -> bool:
    return condition.hi == 0


@lowers(ops.Concatenate)
def _concatenate(op: ops.Concatenate, instruction: Instruction, index: Index, read: Reader) -> Expr:
    along, end = index[op.dimension], instruction.shape.dims[op.dimension]
    value = None
    for operand in reversed(instruction.operands):
        size = operand.shape.dims[op.dimension]
        start = end - size
        if size and along.lo < end and along.hi >= start:
            piece = read(operand, replaced(index, op.dimension, along - start if size > 1 else integer(0)))
            value = piece if value is None else select(along < end, piece, value)
        end = start
    return read(instruction.operands[0], index) if value is None else value


def padded(
    operand: Instruction, index: Index, low: Sequence[int], spacing: Sequence[int], filler: Expr, read: Reader
) -> Expr:
    """An element of the operand once it is spread out by `spacing` and shifted by `low`."""
    inside, source = integer(operand.shape.size > 0, BOOL), []
    for part, size, before, step in zip(index, operand.shape.dims, low, spacing):
        shifted = part - before
        inside &= between(shifted, 0, (size - 1) * step) & (shifted % step).eq(0)
        source.append(shifted // step if size > 1 else integer(0))
    return filler if is_false(inside) else select(inside, read(operand, tuple(source)), filler)


@lowers(ops.Pad)
def _pad(op: ops.Pad, instruction: Instruction, index: Index, read: Reader) -> Expr:
    operand, filler = instruction.operands
    return padded(operand, index, op.low, [gap + 1 for gap in op.interior], read(filler, ()), read)
