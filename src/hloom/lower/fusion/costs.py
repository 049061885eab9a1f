"""The cost model of fusion: what an element costs to compute or to store, and how many are read."""

from __future__ import annotations

import math
from collections import defaultdict

from hloom import ops
from hloom.ir import Instruction, Op
from hloom.loops.functions import UNROLLED_FOLD
from hloom.lower import scalar
from hloom.lower.fusion.legality import Legality
from hloom.lower.fusion.sizes import fold_length, size_of
from hloom.lower.policy import Policy
from hloom.lower.rules.elements import dims_of
from hloom.lower.rules.scans import cumulative_dim

_EDGE_SHARE = 1 / 32
"""So thin a piece of a concatenation, such as a roll's, is cut off its reader's loop."""


def is_addressing(op: Op) -> bool:
    """Whether it is no more than arithmetic on indices."""
    return op.VIEW or isinstance(op, ops.GetTupleElement | ops.Iota)


def in_pieces(instruction: Instruction, policy: Policy) -> bool:
    """Whether, if stored, it is written a part at a time."""
    op = instruction.op
    if isinstance(op, ops.Pad):
        return any(op.interior) and min(op.low + op.high) >= 0
    if not isinstance(op, ops.Concatenate) or is_stack(instruction, policy):
        return False
    return size_of(instruction) > policy.most_shuffled or len(instruction.operands) > policy.most_stacked


def joins_fields(instruction: Instruction, policy: Policy) -> bool:
    """A concatenation of thin columns. If it is stored, one loop writes all of them, a row at a time."""
    op, dims = instruction.op, dims_of(instruction)
    if not isinstance(op, ops.Concatenate) or not in_pieces(instruction, policy):
        return False
    widths = [math.prod(each.shape.dims[op.dimension :]) for each in instruction.operands]
    is_thin = max(widths) <= policy.most_stacked and sum(widths) <= policy.most_fields
    return is_thin and math.prod(dims[: op.dimension]) > policy.register_elements


def interleaves(instruction: Instruction, policy: Policy) -> bool:
    """A pad with so short a period that its tests dissolve when its reader's loop is unrolled."""
    op = instruction.op
    return isinstance(op, ops.Pad) and 1 < math.prod(gap + 1 for gap in op.interior) <= policy.most_stacked


def is_stack(instruction: Instruction, policy: Policy) -> bool:
    """A concatenation of a few single layers, which dissolves when its dimension is unrolled."""
    op = instruction.op
    return isinstance(op, ops.Concatenate) and instruction.shape.dims[op.dimension] <= policy.most_stacked


def _takes_rows(gather: Instruction) -> bool:
    """Whether whole rows can be loaded, and not only single elements."""
    assert isinstance(gather.op, ops.Gather)
    return gather.shape.rank - 1 in gather.op.offset_dims and gather.shape.dims[-1] > UNROLLED_FOLD


def _is_affine(instruction: Instruction) -> bool:
    """On iotas and scalars, such an op dissolves into the index algebra."""
    return instruction.shape.type.is_integer and instruction.op.opcode in ("add", "subtract", "multiply")


class Costs:
    def __init__(
        self,
        order: list[Instruction],
        users: dict[Instruction, list[Instruction]],
        legality: Legality,
        policy: Policy,
    ) -> None:
        self.users, self.legality, self.policy = users, legality, policy
        self.element: dict[Instruction, float] = {}
        """What one element costs, with all that would be fused into it."""
        self.height: dict[Instruction, int] = defaultdict(int)
        """How far each value is from what cannot be fused."""
        self.loads: dict[Instruction, int] = defaultdict(lambda: 1)
        """How many elements of arrays it would load, at most."""
        self._sources: dict[Instruction, set[Instruction]] = {}
        """What an element-wise formula is made from. It loads each once, however often it uses it."""
        for instruction in order:
            self._estimate(instruction)

    def _estimate(self, instruction: Instruction) -> None:
        if not self.legality.is_fusible(instruction):
            self.element[instruction] = 0 if instruction in self.legality.small else 1
            return
        inputs = [self._as_input(operand, instruction) for operand in instruction.operands]
        weight = 0 if _is_affine(instruction) and not any(inputs) else self.weight(instruction)
        self.element[instruction] = min((weight + sum(inputs)) * fold_length(instruction), 1e6)
        arrays = {each for each in instruction.operands if size_of(each) > 1}
        if instruction.op.POINTWISE:
            arrays = {source for each in arrays for source in self._sources.get(each, [each])}
            if len(arrays) <= self.policy.most_uses:
                self._sources[instruction] = arrays
        loads = sum(self.loads[each] for each in arrays) * fold_length(instruction)
        self.loads[instruction] = min(loads, self.policy.most_uses)
        self.height[instruction] = 1 + max((self.height[each] for each in instruction.operands), default=0)

    def _as_input(self, operand: Instruction, user: Instruction) -> float:
        cost, share = self.element[operand], size_of(operand) / max(size_of(user), 1)
        if cost > self.policy.storing and len(set(self.users[operand])) > 1:
            return 1
        if is_stack(user, self.policy) or (isinstance(user.op, ops.Concatenate) and share <= _EDGE_SHARE):
            return cost * share
        if share < 1 and isinstance(user.op, ops.Broadcast | ops.Gather | ops.DynamicSlice):
            return min(cost * share * 4, 1)
        return cost / user.operands.count(operand) if len(user.operands) < 4 else cost

    def weight(self, instruction: Instruction) -> int:
        """What one element costs, given those of the operands."""
        op = instruction.op
        if op.POINTWISE:
            return scalar.weight(op, instruction.operands[-1].shape.type)
        if isinstance(op, ops.EachElement):
            return sum(self.weight(each) for each in op.to_apply.instructions if each.op.POINTWISE)
        if isinstance(op, ops.Gather):
            return 1 if _takes_rows(instruction) else self.policy.gathering
        return 0 if is_addressing(op) or isinstance(op, ops.DynamicSlice) else 2

    def storing(self, instruction: Instruction) -> int:
        policy = self.policy
        return policy.storing if instruction.shape.bytes <= policy.cached_bytes else policy.storing_uncached

    def is_stored_slab(self, instruction: Instruction) -> bool:
        """Whether it lies in memory as its copy would, as one layer of a stack of weights does."""
        shape = instruction.shape
        if not isinstance(instruction.op, ops.DynamicSlice) or shape.bytes < self.policy.least_slab_bytes:
            return False
        whole = instruction.operands[0]
        return not self.legality.is_fusible(whole) and whole.shape.dims[1:] == shape.dims[1:]

    def reads(self, instruction: Instruction, slot: int, count: float, is_stored: bool) -> float:
        """How many elements of an operand are evaluated for `count` of the result."""
        op, size, policy = instruction.op, size_of(instruction.operands[slot]), self.policy
        share = count / max(size_of(instruction), 1)
        if isinstance(op, ops.Broadcast):
            return min(count, policy.unhoisted_repeats * size * max(share, 1))
        if isinstance(op, ops.Scatter | ops.DynamicUpdateSlice | ops.EachMatrix) or cumulative_dim(
            instruction
        ):
            return size
        if isinstance(op, ops.Gather | ops.DynamicSlice) and slot:
            takes_rows = size_of(instruction) > UNROLLED_FOLD * size
            return size * share * (policy.row_indices if takes_rows else 1)
        if isinstance(op, ops.Gather) and not _takes_rows(instruction):
            return count * max(self.loads[instruction.operands[0]], 1)  # each load would become a gather
        if isinstance(op, ops.Concatenate) and (is_stored or is_stack(instruction, policy)):
            return size * share
        if isinstance(op, ops.Pad) and in_pieces(instruction, policy):
            return size
        if isinstance(op, ops.Dot) and size * instruction.shape.type.bytes > policy.cached_bytes // 4:
            sharers = size_of(instruction) * fold_length(instruction) // size
            is_light = self.element[instruction.operands[slot]] <= policy.most_shared
            if is_light and sharers <= policy.sharing_rows < fold_length(instruction):
                return size * share
        return count * fold_length(instruction)
