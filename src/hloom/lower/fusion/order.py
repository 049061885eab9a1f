"""The order in which instructions run. An update waits for the readers of what it overwrites."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict

from hloom import ops
from hloom.analysis.counters import state_index, unchanged_state
from hloom.ir import Computation, Instruction
from hloom.lower.fusion.sizes import fits_registers
from hloom.lower.policy import Policy

_LOOKED_AT = 64


def overwritten(instruction: Instruction, policy: Policy) -> list[Instruction]:
    """The operands whose memory the instruction would like to change in place."""
    op, operands = instruction.op, instruction.operands
    if isinstance(op, ops.DynamicUpdateSlice | ops.Scatter):
        found = list(operands[: len(instruction.shape.leaves())])
    elif isinstance(op, ops.While):
        kept = unchanged_state(op.body)
        found = [value for index, value in enumerate(operands[0].operands) if index not in kept]
    elif isinstance(op, ops.Conditional):
        results = set(instruction.shape.leaves())
        found = [value for operand in operands[1:] for value in operand.operands if value.shape in results]
    else:
        return []
    return [
        value
        for value in map(under_reshapes, found)
        if not fits_registers(value, policy) and not isinstance(value.op, ops.Broadcast)
    ]


def under_reshapes(value: Instruction) -> Instruction:
    """The array that has the same memory."""
    return under_reshapes(value.operands[0]) if isinstance(value.op, ops.Reshape) else value


def views_of(value: Instruction, users: dict[Instruction, list[Instruction]]) -> list[Instruction]:
    """The value and its reshapes."""
    reshapes = (user for user in users[value] if isinstance(user.op, ops.Reshape))
    return [value, *(view for each in reshapes for view in views_of(each, users))]


def ordered(
    computation: Computation, users: dict[Instruction, list[Instruction]], policy: Policy
) -> list[Instruction]:
    instructions = computation.instructions
    targets = {each: found for each in instructions if (found := overwritten(each, policy))}
    if not targets:
        return list(instructions)
    targets = {each: [view for x in found for view in views_of(x, users)] for each, found in targets.items()}
    number = {instruction: position for position, instruction in enumerate(instructions)}
    waits = {instruction: len(instruction.operands) for instruction in instructions}
    unread = {instruction: len(users[instruction]) for instruction in instructions}
    followers: dict[Instruction, list[Instruction]] = defaultdict(list)
    effects = itertools.pairwise(each for each in instructions if each.op.has_effects)
    for first, second in (*effects, *((first, each) for each in instructions for first in each.after)):
        followers[first].append(second)
        waits[second] += 1
    ready = [number[instruction] for instruction in instructions if not waits[instruction]]
    held: list[Instruction] = []
    order: list[Instruction] = []
    while ready or held:
        if ready:
            instruction = instructions[heapq.heappop(ready)]
        else:
            last_readers = (each for each in held[:_LOOKED_AT] if all(unread[t] <= 1 for t in targets[each]))
            held.remove(instruction := next(last_readers, held[0]))
        order.append(instruction)
        for operand in instruction.operands:
            unread[operand] -= 1
        for user in users[instruction] + followers.get(instruction, []):
            waits[user] -= 1
            if waits[user]:
                continue
            if any(len(users[target]) > 1 for target in targets.get(user, ())) or _in_a_loop_body(
                user, targets
            ):
                held.append(user)
            else:
                heapq.heappush(ready, number[user])
    return order


def _in_a_loop_body(update: Instruction, targets: dict[Instruction, list[Instruction]]) -> bool:
    """Updates of a loop's state go last too, so that the scalar code before them stays in one block."""
    return any(state_index(target) is not None for target in targets.get(update, ()))
