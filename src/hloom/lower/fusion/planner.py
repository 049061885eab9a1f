"""Which values are stored, and which are computed where they are read.

Instructions are visited from consumers to producers. Each learns who would evaluate it, and how often, if
it were not stored. It is stored, with a reason, when `legality` forbids evaluating it there, or when
`costs` say that it would cost more.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest

from hloom import ops
from hloom.ir import Instruction
from hloom.loops.functions import UNROLLED_FOLD
from hloom.lower.fusion.costs import Costs, in_pieces, interleaves, is_addressing, is_stack, joins_fields
from hloom.lower.fusion.legality import Legality
from hloom.lower.fusion.order import overwritten, under_reshapes, views_of
from hloom.lower.fusion.sizes import fold_length, in_registers, size_of
from hloom.lower.policy import Policy
from hloom.lower.rules.elements import has_rule
from hloom.lower.sort_keys import counts_places
from hloom.lower.values import Combiners

Use = tuple[Instruction, int]
"""A kernel, and which way it indexes the value. Way 0 reads the element at the place that it writes."""


@dataclass
class Placement:
    """Where the values of a computation are. One that is not named here is computed where it is read."""

    small: set[Instruction]
    """Held in registers."""
    stored: dict[Instruction, str] = field(default_factory=dict)
    """Each with the reason."""
    also_stores: dict[Instruction, list[Instruction]] = field(default_factory=lambda: defaultdict(list))
    """For a kernel: values that it computes on the way, and stores for later kernels."""
    chained: set[Instruction] = field(default_factory=set)
    """Scatters that run in the loop of the scatter that takes their result."""
    frames: dict[Instruction, Instruction] = field(default_factory=dict)
    """For a value that is written straight into the middle of a pad: that pad."""


_IN_PLACE = ops.Reshape, ops.GetTupleElement, ops.EachElement
"""Like pointwise ops, these read their operands at the same flat position."""


def _pattern(instruction: Instruction, slot: int, kernel: Instruction, policy: Policy) -> tuple[object, int]:
    """Equal for operands that are read at the same indices, and so computed once."""
    op = instruction.op
    if instruction is kernel and joins_fields(instruction, policy):
        return instruction, instruction.operands[slot].shape.size
    if (isinstance(op, ops.Gather) and slot) or (
        isinstance(op, ops.Concatenate) and is_stack(instruction, policy)
    ):
        return (op, instruction.shape.dims, *(each.shape.dims for each in instruction.operands)), slot
    # Chained scatters read their operands alike, and so do the arrays of one reduction.
    return kernel if isinstance(op, ops.Scatter) else instruction, 0 if isinstance(op, ops.Reduce) else slot


def _held_operands(instruction: Instruction) -> Iterator[Instruction]:
    """A transpose that a call wants in just the layout that undoes it is the memory of what it transposes."""
    op = instruction.op
    layouts = op.operand_layout_constraints if isinstance(op, ops.CustomCall) else None
    for operand, wanted in zip_longest(instruction.operands, layouts or ()):
        order = operand.op.dimensions if wanted and isinstance(operand.op, ops.Transpose) else None
        is_undone = order and all(order[dim] == n for n, dim in enumerate(reversed(wanted.minor_to_major)))
        yield operand.operands[0] if is_undone else operand


def plan_fusion(
    order: list[Instruction],
    users: dict[Instruction, list[Instruction]],
    combiners: Combiners,
    policy: Policy,
) -> Placement:
    return _Planner(order, users, combiners, policy).placement


class _Planner:
    def __init__(
        self,
        order: list[Instruction],
        users: dict[Instruction, list[Instruction]],
        combiners: Combiners,
        policy: Policy,
    ) -> None:
        self.placement, self.users, self.policy = Placement(in_registers(order, policy)), users, policy
        self.legality = Legality(order, users, self.placement.small, combiners, policy)
        self.costs = Costs(order, users, self.legality, policy)
        self.position = self.legality.position
        self.uses: dict[Instruction, dict[Use, float]] = defaultdict(dict)
        self.depth: dict[Instruction, int] = defaultdict(int)
        """How far each value is from the kernel that computes it."""
        self.load: dict[Instruction, int] = defaultdict(int)
        self.needed: dict[Instruction, str] = {}
        self.needed_at: dict[Instruction, int] = {}
        self.maps: set[Instruction] = set()
        self.with_fold: set[Instruction] = set()
        self.ways: dict[tuple[int, object, int], int] = {}
        self.in_step = {0}
        """The ways that walk through a value as the kernel does through its result, or backwards."""
        for instruction in reversed(order):
            self._decide(instruction)

    def _decide(self, instruction: Instruction) -> None:
        op, uses = instruction.op, self.uses.pop(instruction, {})
        if not uses and instruction not in self.needed and not op.has_effects and not self.users[instruction]:
            self.needed[instruction] = "a result"
        if isinstance(op, ops.Scatter) and instruction in self.placement.chained:
            self._demand_operands(instruction, uses)
        elif isinstance(op, ops.EachMatrix):  # what is fused into it is written out for each element
            self.load[instruction] = int(self.policy.most_weight * (1 - 0.5 / len(op.function.parameters)))
            self._demand_operands(instruction, {(instruction, 0): size_of(instruction)})
            for matrices in filter(None, map(self._shared_matrices, instruction.operands)):
                self._need(matrices, "laid out across lanes, for many columns", self.position[instruction])
        elif not has_rule(op) or (
            isinstance(op, ops.GetTupleElement) and not self.legality.is_fusible(instruction)
        ):
            at = min([self.position[instruction], *(self.position[user] for user in self.users[instruction])])
            for operand in _held_operands(instruction):
                if not counts_places(operand, instruction):
                    self._need(operand, f"handed whole to {self._taker(instruction)}", at)
        elif not self.legality.is_fusible(instruction):
            if instruction not in self.placement.small:
                self.placement.stored[instruction] = "the result of a scan" if op.FOLD else "updated in place"
            self._demand_operands(instruction, {(instruction, 0): size_of(instruction)})
        elif instruction in self.needed and isinstance(op, ops.Reshape | ops.GetTupleElement):
            self._need(instruction.operands[0], self.needed[instruction], self.needed_at.get(instruction, 0))
            self._demand_operands(instruction, uses)
        elif reason := self.needed.get(instruction) or self._reason_to_store(instruction, uses):
            self._store(instruction, reason, uses)
        else:
            self._demand_operands(instruction, uses)

    def _store(self, instruction: Instruction, reason: str, uses: dict[Use, float]) -> None:
        self.placement.stored[instruction], kernel = reason, instruction
        if self._frames_its_operand(instruction):
            self.placement.frames[instruction.operands[0]] = instruction
            self._need(instruction.operands[0], "written within its padding", 0)
        elif host := self._host(instruction, uses):
            self.placement.also_stores[kernel := host].append(instruction)
        else:
            self.depth[instruction] = 0
            if not in_pieces(instruction, self.policy):
                self.maps.add(kernel)
        self._demand_operands(instruction, {(kernel, 0): size_of(instruction)})

    def _frames_its_operand(self, pad: Instruction) -> bool:
        """Whether it is a border round a large computed array, which then need not be copied into it."""
        op, least = pad.op, self.policy.least_framed_bytes
        if not isinstance(op, ops.Pad) or any(op.interior) or min(op.low + op.high, default=-1) < 0:
            return False
        inner = pad.operands[0]
        is_computed = (inner.op.POINTWISE or inner.op.FOLD) and self.legality.is_fusible(inner)
        is_large = least is not None and inner.shape.bytes >= least
        return is_computed and is_large and inner not in self.needed and pad not in self.needed

    def _shared_matrices(self, operand: Instruction) -> Instruction | None:
        """A transposed batch of large matrices that many columns share. A loop turns it in far less code."""
        if not isinstance(operand.op, ops.Broadcast) or not isinstance(operand.operands[0].op, ops.Transpose):
            return None
        dims = operand.operands[0].shape.dims
        is_large = len(dims) > 2 and dims[0] * dims[1] > self.policy.unrolled_in_registers
        return operand.operands[0] if is_large else None

    def _taker(self, instruction: Instruction) -> str:
        users = self.users[instruction]
        if isinstance(instruction.op, ops.Tuple):
            return str(users[0]) if users else "the caller or the next trip"
        return str(instruction)

    def _need(self, instruction: Instruction, reason: str, at: int) -> None:
        self.needed[instruction] = reason
        self.needed_at[instruction] = min(self.needed_at.get(instruction, at), at)

    def _reason_to_store(self, instruction: Instruction, uses: dict[Use, float]) -> str | None:
        op, size = instruction.op, size_of(instruction)
        if not uses or not size:
            return None
        if (
            self.depth[instruction] > self.policy.most_depth
            and self.costs.height[instruction] > self.policy.spare_depth
        ):
            return "its consumer's kernel is large enough"
        if self._is_read_too_late(instruction, uses):
            return "read before its source is updated in place"
        if is_addressing(op) or self.costs.is_stored_slab(instruction):
            return None
        if len(uses) > self.policy.most_uses:
            return f"read in {len(uses)} places"
        if any(self.load[kernel] > self.policy.most_weight for kernel, _ in uses):
            return "its consumer's kernel is large enough"
        if self._needs_own_loop(instruction, uses):
            return "needs a loop of its own"
        times = sum(uses.values()) / size
        in_step = all(way in self.in_step and kernel in self.maps for kernel, way in uses)
        if not in_step and op.POINTWISE and any(interleaves(x, self.policy) for x in instruction.operands):
            return "interleaves its operands"
        if in_step and times <= 1 and interleaves(instruction, self.policy):
            return None
        cost, storing = self.costs.element[instruction], self.costs.storing(instruction)
        is_repeated = times > 1.01  # a probe of a few elements does not count
        if in_pieces(instruction, self.policy) and (is_repeated or cost > storing or isinstance(op, ops.Pad)):
            return "cheaper to write piece by piece"
        if cost * (times - 1) > storing:
            return f"would be computed {times:.3g} times"
        return None

    def _is_read_too_late(self, instruction: Instruction, uses: dict[Use, float]) -> bool:
        """Whether its source would have to be copied, where storing the value itself is no dearer."""
        deadline, legality = self.legality.deadline.get(instruction), self.legality
        if deadline is None or size_of(instruction) > deadline.at_risk:
            return False
        late = sum(
            self.position[kernel] >= deadline.position
            and not (way == self.ways.get((0, kernel, 1)) and legality.modifies_in_place(instruction, kernel))
            for kernel, way in uses
        )
        source = under_reshapes(instruction)
        users = (user for view in views_of(instruction, self.users) for user in self.users[view])
        return late > any(source in overwritten(user, self.policy) for user in users)

    def _needs_own_loop(self, instruction: Instruction, uses: dict[Use, float]) -> bool:
        """A long fold joins only a kernel that would loop over it just as its own would."""
        if fold_length(instruction) <= UNROLLED_FOLD:
            return False
        (kernel, way), *others = uses
        return bool(others) or way != 0 or not self._may_take_fold(kernel, instruction)

    def _may_take_fold(self, kernel: Instruction, fold: Instruction) -> bool:
        op = fold.op
        if (
            kernel not in self.maps
            or kernel in self.with_fold
            or size_of(fold) < self.policy.least_fused_fold
        ):
            return False
        if isinstance(op, ops.Reduce):
            shape = fold.operands[0].shape
            return shape.rank - 1 not in op.dimensions and shape.dims[-1] > UNROLLED_FOLD
        return not isinstance(op, ops.Dot) or all(
            operand.shape.size > fold_length(fold) for operand in fold.operands
        )

    def _host(self, instruction: Instruction, uses: dict[Use, float]) -> Instruction | None:
        """The first kernel to read the value, if it computes each element anyway and can store it too."""
        if (
            not uses
            or in_pieces(instruction, self.policy)
            or instruction.shape.is_tuple
            or is_addressing(instruction.op)
        ):
            return None
        kernel = min((kernel for kernel, _ in uses), key=self.position.__getitem__)
        at = self.position[kernel]
        if kernel not in self.maps or [way for user, way in uses if user is kernel] != [0]:
            return None
        if self.depth[instruction] > self.policy.most_depth or self.load[kernel] > self.policy.most_weight:
            return None
        if at >= self.needed_at.get(instruction, at + 1) or not self.legality.is_in_time(instruction, at):
            return None
        if fold_length(instruction) > UNROLLED_FOLD and not self._may_take_fold(kernel, instruction):
            return None
        return kernel

    def _demand_operands(self, instruction: Instruction, uses: dict[Use, float]) -> None:
        weight, depth = self.costs.weight(instruction), self.depth[instruction] + 1
        for kernel, _ in uses:
            self.load[kernel] += weight
            if fold_length(instruction) > UNROLLED_FOLD:
                self.with_fold.add(kernel)
        same_place = instruction.op.POINTWISE or isinstance(instruction.op, _IN_PLACE)
        if self.legality.may_chain(instruction) and self.depth[instruction] < self.policy.most_chained:
            self.placement.chained.add(instruction.operands[0])
        for slot, operand in enumerate(instruction.operands):
            self.depth[operand] = max(self.depth[operand], depth)
            theirs = self.uses[operand]
            for (kernel, way), count in uses.items():
                if same_place:
                    theirs[kernel, way] = count
                    continue
                new = self.ways.setdefault(
                    (way, *_pattern(instruction, slot, kernel, self.policy)), len(self.ways) + 1
                )
                if isinstance(instruction.op, ops.Reverse) and way in self.in_step:
                    self.in_step.add(new)
                theirs[kernel, new] = self.costs.reads(
                    instruction, slot, count, instruction in self.placement.stored
                )
