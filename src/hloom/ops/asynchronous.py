"""Work that is begun by one instruction and awaited by another, and its rewriting into plain ops."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

from hloom.errors import InvalidError, UnsupportedError
from hloom.ir import Computation, Instruction, Module, Op, Shape
from hloom.ops import checks
from hloom.records import record

__all__ = ["AsyncDone", "AsyncStart", "AsyncUpdate", "synchronous"]

_RESULT_AT = {"all-reduce": None, "copy": 0}
"""Where the result stands in the shape of a start, for the families that do not have it second."""
_BARE_OPERAND_AT = {"all-gather": 0, "collective-permute": 0, "copy": 1}
"""Where the operands stand, for the families that do not wrap a single one in a tuple."""


@record
class AsyncStart(Op):
    """Begins `work`. `family` is the opcode of that work, or "async" for a call of a computation."""

    family: str
    work: Op

    @property
    def opcode(self) -> str:
        return f"{self.family}-start"

    @property
    def has_effects(self) -> bool:
        return self.work.has_effects

    @property
    def called(self) -> tuple[Computation, ...]:
        return self.work.called

    def map_called(self, change: Callable[[Computation], Computation]) -> Self:
        return dataclasses.replace(self, work=self.work.map_called(change))

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        state = checks.declared(given)
        result = _result_in(self.family, state)
        checks.expect("the result of the work", result, self.work.infer(operands, result))
        if self.family != "all-reduce":
            bare = self.family in _BARE_OPERAND_AT
            held = checks.one_or_tuple(operands) if bare else Shape.tuple_of(operands)
            position = _BARE_OPERAND_AT.get(self.family, 0)
            checks.expect(f"element {position} of the result", state.elements[position], held)
        return state


@record
class AsyncUpdate(Op):
    """Passes begun work along."""

    FREE = True
    family: str

    @property
    def opcode(self) -> str:
        return f"{self.family}-update"

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        (state,) = checks.count(operands, 1)
        result = given or state
        checks.expect(
            "the result of the work", _result_in(self.family, result), _result_in(self.family, state)
        )
        return result


@record
class AsyncDone(Op):
    """Waits for begun work, and gives its result."""

    FREE = True
    family: str

    @property
    def opcode(self) -> str:
        return f"{self.family}-done"

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        return _result_in(self.family, checks.count(operands, 1)[0])


def _result_in(family: str, state: Shape) -> Shape:
    position = _RESULT_AT.get(family, 1)
    if position is None:
        return state
    if len(state.elements) < 2:
        raise InvalidError(
            f"the state is {state}, but must be a tuple that holds the operands and the result"
        )
    return state.elements[position]


def work_of(start: Instruction) -> Instruction:
    """The plain instruction that a start begins. Any other instruction is its own work."""
    if not isinstance(start.op, AsyncStart):
        return start
    shape = _result_in(start.op.family, start.shape)
    return Instruction(start.op.work, start.operands, shape, start.name, start.place, start.source)


def synchronous(module: Module) -> Module:
    """The module with all asynchronous work done, as a plain op, where it is begun."""
    changed: dict[Computation, Computation] = {}
    for computation in module.computations():
        if any(
            isinstance(i.op, AsyncStart | AsyncUpdate | AsyncDone) or any(c in changed for c in i.op.called)
            for i in computation.instructions
        ):
            changed[computation] = _synchronous(computation, lambda callee: changed.get(callee, callee))
    if not changed:
        return module
    return dataclasses.replace(module, entry=changed.get(module.entry, module.entry), unused=())


def _synchronous(computation: Computation, callee: Callable[[Computation], Computation]) -> Computation:
    new: dict[Instruction, Instruction] = {}
    for old in computation.instructions:
        awaits = isinstance(old.op, AsyncUpdate | AsyncDone)
        escapes = old is computation.root and _is_pending(old)
        if escapes or any(_is_pending(operand) != awaits for operand in old.operands):
            raise old.error(UnsupportedError, "asynchronous work must go straight from its start to its done")
        if awaits:
            new[old] = new[old.operands[0]]
            continue
        new[old] = work_of(old.copy((new[operand] for operand in old.operands), old.op.map_called(callee)))
        new[old].verbatim = old.verbatim
        new[old].after = tuple(new[before] for before in old.after)
    instructions = tuple(dict.fromkeys(new.values()))
    return Computation(computation.name, instructions, new[computation.root], computation.verbatim)


def _is_pending(instruction: Instruction) -> bool:
    return isinstance(instruction.op, AsyncStart | AsyncUpdate)
