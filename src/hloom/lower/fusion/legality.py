"""What may be fused, whatever it costs: by the op, and by when its sources are updated in place."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from hloom import ops
from hloom.analysis.combiners import recognise
from hloom.ir import Dims, Instruction, Op
from hloom.lower.fusion.order import overwritten
from hloom.lower.fusion.sizes import size_of
from hloom.lower.policy import Policy
from hloom.lower.rules.elements import has_rule
from hloom.lower.rules.scans import cumulative_dim
from hloom.lower.values import Combiners
from hloom.ops.access import access_of


class Deadline(NamedTuple):
    """The place in the order at which a source is overwritten, and the size of that source."""

    position: int
    at_risk: int


def _makes_elements(op: Op) -> bool:
    """Whether its several results can be computed an element at a time."""
    return op.FOLD or type(op) is ops.EachElement


def _window_of(place: tuple[Instruction, ...], dims: Dims) -> tuple[tuple[Instruction, ...], Dims]:
    """`place` is an array and starts. Single rows are the same or apart, so their starts do not matter."""
    skipped = next((n for n, size in enumerate(dims) if size != 1), len(dims))
    return place[:1] if dims[skipped:] == place[0].shape.dims[skipped:] else place, dims


class Legality:
    def __init__(
        self,
        order: list[Instruction],
        users: dict[Instruction, list[Instruction]],
        small: set[Instruction],
        combiners: Combiners,
        policy: Policy,
    ) -> None:
        self.users, self.small, self.combiners = users, small, combiners
        self.position = {instruction: position for position, instruction in enumerate(order)}
        self.deadline: dict[Instruction, Deadline] = {}
        self._window: dict[Instruction, tuple[tuple[Instruction, ...], Dims]] = {}
        """For a value that is element-wise in one dynamic slice of what is updated: that slice."""
        overwritten_at = {target: at for at, each in enumerate(order) for target in overwritten(each, policy)}
        for position, instruction in enumerate(order):
            inherited = [self.deadline[each] for each in instruction.operands if each in self.deadline]
            if inherited and min(inherited).position > position and self.is_fusible(instruction):
                self.deadline[instruction] = min(inherited)
                self._note_window(instruction)
            if instruction in overwritten_at:
                self.deadline[instruction] = Deadline(overwritten_at[instruction], size_of(instruction))

    def is_fusible(self, instruction: Instruction) -> bool:
        """Whether a kernel can compute any one element of it."""
        op = instruction.op
        if isinstance(op, ops.GetTupleElement) and not _makes_elements(instruction.operands[0].op):
            return False
        if instruction in self.small or isinstance(op, ops.Scatter | ops.DynamicUpdateSlice):
            return False
        return has_rule(op) and not cumulative_dim(instruction)

    def is_in_time(self, instruction: Instruction, position: int) -> bool:
        return instruction not in self.deadline or position < self.deadline[instruction].position

    def _note_window(self, instruction: Instruction) -> None:
        sources = [operand for operand in instruction.operands if operand in self.deadline]
        if isinstance(instruction.op, ops.DynamicSlice) and sources == [instruction.operands[0]]:
            self._window[instruction] = _window_of(instruction.operands, instruction.shape.dims)
        elif instruction.op.POINTWISE or isinstance(instruction.op, ops.Reshape):
            first, *others = {self._window.get(source) for source in sources}
            if first and not others:
                self._window[instruction] = first

    def modifies_in_place(self, instruction: Instruction, kernel: Instruction) -> bool:
        """Whether, as the kernel's update, the value reads no element that is written but its own."""
        if not isinstance(kernel.op, ops.DynamicUpdateSlice):
            return False
        target, update, *starts = kernel.operands
        in_time = self.position[kernel] == self.deadline[instruction].position
        return in_time and self._window.get(instruction) == _window_of((target, *starts), update.shape.dims)

    def may_chain(self, outer: Instruction) -> bool:
        """Whether it is a scatter into the result of another, and their updates may be interleaved."""
        op = outer.op
        if not isinstance(op, ops.Scatter) or outer.shape.is_tuple:
            return False
        inner = outer.operands[0]
        if not isinstance(inner.op, ops.Scatter) or len(self.users[inner]) > 1:
            return False
        name = recognise(op.to_apply).name
        return (
            dataclasses.replace(inner.op, to_apply=op.to_apply) == op
            and name != ""
            and name == recognise(inner.op.to_apply).name
            and not {outer, inner} & self.small
            and access_of(inner).slices == access_of(outer).slices
            and all(self.combiners(each.to_apply, False)[0].identity for each in (op, inner.op))
        )
