"""Tuples, tokens, calls and control flow."""

from __future__ import annotations

from collections.abc import Sequence

from hloom.errors import InvalidError
from hloom.ir import Computation, ElementType, Op, Shape
from hloom.ir.module import Runs
from hloom.ops import checks
from hloom.records import record

__all__ = [
    "AddDependency",
    "AfterAll",
    "Call",
    "Conditional",
    "Fusion",
    "GetTupleElement",
    "OptimizationBarrier",
    "Tuple",
    "While",
]


@record
class Tuple(Op):
    """Groups its operands."""

    OPCODE = "tuple"
    FREE = True
    PLAIN = True

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        return Shape.tuple_of(operands)


@record
class GetTupleElement(Op):
    """One element of a tuple."""

    OPCODE = "get-tuple-element"
    FREE = True
    PLAIN = True
    index: int

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        (operand,) = checks.count(operands, 1)
        if not operand.is_tuple:
            raise InvalidError(f"the operand is {operand}, but must be a tuple")
        if not 0 <= self.index < len(operand.elements):
            raise InvalidError(f"index is {self.index}, but must be in [0, {len(operand.elements)})")
        return operand.elements[self.index]


@record
class Call(Op):
    """Runs a computation, or the decomposition of a composite, on its operands."""

    OPCODE = "call"
    to_apply: Computation

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        return checks.signature("to_apply", self.to_apply, operands)


@record
class Fusion(Op):
    """A call that XLA's optimizer meant as one kernel."""

    OPCODE = "fusion"
    kind: str
    calls: Computation

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        checks.one_of("kind", self.kind, "kLoop", "kInput", "kOutput", "kCustom")
        return checks.signature("calls", self.calls, operands)

    def runs(self, operands: Sequence[Shape], size: int) -> Runs:
        return [(self.calls, 1)]


@record
class While(Op):
    """Applies `body` to the state for as long as `condition` holds."""

    OPCODE = "while"
    CONTROL = True
    condition: Computation
    body: Computation

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        (state,) = checks.count(operands, 1)
        checks.signature("condition", self.condition, operands, checks.PRED)
        checks.signature("body", self.body, operands, state)
        return state


@record
class Conditional(Op):
    """Runs one branch. Its operands are the selector, then one argument for each branch.

    On a pred the branches are (true, false). An s32 that is out of range selects the last.
    """

    OPCODE = "conditional"
    CONTROL = True
    branches: tuple[Computation, ...]

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        checks.at_least("the number of branches", len(self.branches), 1)
        selector, *arguments = checks.count(operands, 1 + len(self.branches))
        if selector not in (checks.PRED, Shape(ElementType.S32)):
            raise InvalidError(f"the selector is {selector}, but must be pred[] or s32[]")
        if selector == checks.PRED and len(self.branches) != 2:
            raise InvalidError(f"a pred selects between 2 branches, but there are {len(self.branches)}")
        result = self.branches[0].root.shape
        for number, (branch, argument) in enumerate(zip(self.branches, arguments)):
            checks.signature(f"branch {number}", branch, [argument], result)
        return result


@record
class AfterAll(Op):
    """A token that is ready once all its operands are."""

    OPCODE = "after-all"
    FREE = True

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        return checks.TOKEN


@record
class AddDependency(Op):
    """The first operand, once the second is ready."""

    OPCODE = "add-dependency"
    FREE = True

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        return checks.count(operands, 2)[0]


@record
class OptimizationBarrier(Op):
    """The identity, which asks that no computation be moved across it."""

    OPCODE = "opt-barrier"
    FREE = True

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        return checks.count(operands, 1)[0]
