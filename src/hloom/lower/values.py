"""Where each value is: in a buffer, in registers, or nowhere, to be computed where it is read."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from hloom import ops
from hloom.ir import Computation, Dims, ElementType, Instruction, Op, Shape
from hloom.loops import prim
from hloom.loops.build import assume, const, select, term
from hloom.loops.functions import UNROLLED_FOLD, Combiner, Function, call
from hloom.loops.index import Index, flatten, linear, strides_of, terms_of
from hloom.loops.nodes import Buffer, Expr, integer
from hloom.loops.program import Map, Step
from hloom.loops.statements import Store
from hloom.lower import scalar
from hloom.lower.policy import Policy
from hloom.lower.rules import (
    indexing,  # noqa: F401  (they register their rules)
    reductions,  # noqa: F401  (they register their rules)
)
from hloom.lower.rules.elements import Elements, compute, dims_of, every_index
from hloom.lower.storage import storage_type
from hloom.records import record

Combiners = Callable[[Computation, bool], tuple[Combiner, Sequence[ElementType]]]


@record
class Stored:
    buffer: Buffer
    strides: Dims
    bounds: tuple[int, int] | None = None
    offset: int = 0

    def position(self, index: Index) -> Expr:
        return linear(zip(index, self.strides), self.offset)

    def at(self, index: Index) -> Expr:
        value = self.buffer[self.position(index)]
        return assume(value, *self.bounds) if self.bounds else value


@dataclass
class Registers:
    """A small array, element by element. It is stored only if something outside its block reads it."""

    elements: list[Expr]
    block: Map
    owner: Instruction
    buffer: Buffer | None = None

    def spilled(self) -> Buffer:
        if self.buffer is None:
            first = self.elements[0]
            self.buffer = Buffer(
                self.owner.name, first.type, len(self.elements), reason="read by a later kernel"
            )
            if not first.type.is_float:
                self.buffer.bounds = min(e.lo for e in self.elements), max(e.hi for e in self.elements)
            if all(each.op is prim.CONST for each in self.elements):
                size = first.type.bytes
                parts = ((each.number % 256**size).to_bytes(size, "little") for each in self.elements)
                self.buffer.kind, self.buffer.contents = "constant", np.frombuffer(b"".join(parts), np.uint8)
            else:
                self.block.stores += tuple(
                    Store(self.buffer, integer(n), e) for n, e in enumerate(self.elements)
                )
        return self.buffer


def new_buffer(name: str, shape: Shape, reason: str) -> Buffer:
    return Buffer(name, storage_type(shape.type), shape.size, reason=reason, dims=shape.dims)


def constant_buffer(instruction: Instruction) -> Buffer:
    assert isinstance(instruction.op, ops.Constant)
    buffer = new_buffer(instruction.name, instruction.shape, "a constant")
    buffer.kind = "constant"
    buffer.contents = np.ascontiguousarray(instruction.op.value).reshape(-1).view(np.uint8)
    if buffer.size and instruction.shape.type.is_integer:
        numbers = buffer.contents.view(f"{'i' if buffer.type.is_signed else 'u'}{buffer.type.bytes}")
        buffer.bounds = int(numbers.min()), int(numbers.max())
    return buffer


def _long_function(instruction: Instruction, policy: Policy) -> Function | None:
    op, type = instruction.op, instruction.shape.type
    is_real = isinstance(op, ops.Elementwise) and storage_type(type).is_float
    if (
        is_real
        and all(each.shape.type is type for each in instruction.operands)
        and scalar.weight(op, type) >= policy.long_function
    ):
        return _function(op, type, len(instruction.operands))
    return None


@cache
def _function(op: Op, type: ElementType, arity: int) -> Function:
    return Function.of([storage_type(type)] * arity, lambda *x: [scalar.apply(op, [type] * arity, type, x)])


@dataclass
class Values:
    """Reads the values of one computation, and gathers runs of small ops into blocks of scalar code."""

    combiners: Combiners
    policy: Policy | None = None
    """None within a scalar function, which has no memory and no loops: everything is written out."""
    drops_elements: bool = False
    terms: set[Instruction] = field(default_factory=set)
    """The products that a sum may take unrounded."""
    steps: list[Step] = field(default_factory=list)
    unrolled: int = UNROLLED_FOLD
    homes: dict[Instruction, Sequence[Stored | Registers]] = field(default_factory=dict)
    block: Map | None = None
    fused: dict[Instruction, None] = field(default_factory=dict)
    """What has been computed for the step that is being made."""
    _known: dict[tuple[Instruction, Index], Elements] = field(default_factory=dict)

    @property
    def has_fma(self) -> bool:
        return self.policy is not None and self.policy.has_fma

    def combiner(self, computation: Computation, widen: bool) -> tuple[Combiner, Sequence[ElementType]]:
        return self.combiners(computation, widen)

    def __call__(self, instruction: Instruction, index: Index) -> Expr:
        return self.all_at(instruction, index)[0]

    def all_at(self, instruction: Instruction, index: Index) -> Elements:
        homes = self.homes.get(instruction)
        if homes is not None:
            return tuple([self._read(home, index, instruction) for home in homes])
        found = self._known.get((instruction, index))
        if found is None:
            if not math.prod(dims_of(instruction)):
                return tuple(const(0, storage_type(leaf.type)) for leaf in instruction.shape.leaves())
            found = compute(instruction, index, self)
            found = self._known[instruction, index] = (term(*found),) if instruction in self.terms else found
            self.fused[instruction] = None
        return found

    def _read(self, home: Stored | Registers, index: Index, instruction: Instruction) -> Expr:
        if isinstance(home, Stored):
            return home.at(index)
        elements, position = home.elements, flatten(index, dims_of(instruction))
        step = math.gcd(*terms_of(position)[0].values()) or 1
        choices = [
            n
            for n in range(len(elements))
            if position.lo <= n <= position.hi and (n - position.lo) % step == 0
        ]
        distinct = {elements[n] for n in choices}
        if len(distinct) <= 1:
            value = elements[choices[0] if choices else 0]
            if value.op is prim.CONST or home.block is self.block:
                return value
        elif (
            home.block is self.block
            and not position.free - self.parameters
            and (self.policy is None or len(choices) <= self.policy.most_choices)
        ):
            value = elements[choices[0]]
            for n in choices[1:]:
                value = select(position.eq(n), elements[n], value)
            return value
        if home.block is self.block:
            self.close_block()
        return home.spilled()[position]

    parameters: frozenset[Expr] = frozenset()
    """The variables that a block's values may depend on."""

    def bind(self, instruction: Instruction, buffers: Sequence[Buffer]) -> None:
        leaves = instruction.shape.leaves()
        self.homes[instruction] = [
            Stored(buffer, strides_of(leaf.dims)) for buffer, leaf in zip(buffers, leaves)
        ]

    def open_block(self) -> Map:
        if self.block is None:
            self.block = Map((), (), origin=[])
            self.steps.append(self.block)
        return self.block

    def close_block(self) -> None:
        self.block = None
        self._known.clear()

    def hold(self, instruction: Instruction) -> None:
        """Computes every element of a small result, in the current block."""
        self.unrolled = max(self.policy.unrolled_in_registers, self.unrolled) if self.policy else sys.maxsize
        self.open_block()
        elements: list[Elements]
        indices, function = (
            every_index(dims_of(instruction)),
            _long_function(instruction, self.policy) if self.policy else None,
        )
        if function:
            elements = [
                (call(function, *(self(each, index) for each in instruction.operands)),) for index in indices
            ]
        else:
            elements = [compute(instruction, index, self) for index in indices]
        block = self.open_block()
        self.homes[instruction] = [Registers(list(array), block, instruction) for array in zip(*elements)]
        assert isinstance(block.origin, list)
        block.origin += [*self.fused, instruction]
        self.fused = {}

    def begin_step(self) -> None:
        """What is read from here on is read from memory."""
        self.close_block()
        self.unrolled = UNROLLED_FOLD

    def add(self, step: Step, owner: Instruction) -> None:
        step.origin = list({**self.fused, owner: None})
        self.fused = {}
        self.steps.append(step)
        self.close_block()
