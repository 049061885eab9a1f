"""Ops whose meaning lies outside hloom."""

from __future__ import annotations

from collections.abc import Sequence

from hloom.errors import InvalidError
from hloom.ir import Computation, Dims, Instruction, Op, Shape
from hloom.ops import checks
from hloom.ops.lapack_flops import call_flops
from hloom.ops.sorting import TopK
from hloom.ops.stateful import STATEFUL_RULES
from hloom.ops.views import Copy
from hloom.records import record

__all__ = ["CustomCall", "Opaque"]

OPAQUE_OPCODES = (
    *STATEFUL_RULES, "atan", "collective-reduce", "domain", "dot-general", "dynamic-reshape",
    "get-dimension-size", "ragged-dot", "scaled-dot", "scan", "set-dimension-size",
    "shuffle", "stochastic-convert",
)  # fmt: skip
"""The opcodes of XLA that hloom reads and prints, but does not run."""
_ANNOTATIONS = frozenset({
    "Sharding", "xla.sdy.FuncResultSharding",
    "annotate_device_placement", "MoveToHost", "MoveToDevice", "LayoutConstraint",
})  # fmt: skip

PARTITIONED_CALLBACK = "xla_ffi_partitioned_python_cpu_callback"
UNCHECKED = "hloom_unchecked"
"""The frontend attribute of an access that is meant to go out of range."""
OUT_OF_BOUNDS = "hloom.out_of_bounds"
"""The target that a failed bounds check calls with the index. Its config is the message, with "{index}"."""

STAND_IN = "unsupported: "


@record
class CustomCall(Op):
    """Calls a function that is registered by name."""

    OPCODE = "custom-call"
    EXTERNAL = True
    custom_call_target: str
    backend_config: str = ""
    """Unescaped. For a typed FFI call, an MLIR dictionary in text, as XLA prints it.

    Bytes that are not UTF-8 are held as Python's "surrogateescape" holds them.
    """
    api_version: str = "API_VERSION_ORIGINAL"
    operand_layout_constraints: tuple[Shape, ...] | None = None
    output_to_operand_aliasing: tuple[tuple[Dims, int, Dims], ...] = ()
    """Each is a path into the result, an operand's number, and a path into that operand."""
    custom_call_has_side_effect: bool = False
    called_computations: tuple[Computation, ...] = ()

    @property
    def stands_in_for(self) -> str:
        """The op of another format that HLO has no form for, if this call only holds its place."""
        target = self.custom_call_target
        return target.removeprefix(STAND_IN) if target.startswith(STAND_IN) else ""

    @property
    def has_effects(self) -> bool:
        return self.custom_call_has_side_effect or super().has_effects

    def known_flops(self, operands: Sequence[Shape]) -> int | None:
        return call_flops(self.custom_call_target, self.backend_config, operands)

    def flops(self, operands: Sequence[Shape], size: int) -> int:
        return self.known_flops(operands) or 0

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        result = checks.declared(given)
        if self.operand_layout_constraints is not None:
            _check_constraints(self.operand_layout_constraints, operands)
        for path, number, operand_path in self.output_to_operand_aliasing:
            if not 0 <= number < len(operands):
                raise InvalidError(
                    f"output_to_operand_aliasing names operand {number}, but must be in [0, {len(operands)})"
                )
            output, operand = _aliased(result, path), _aliased(operands[number], operand_path)
            if output.is_array and operand.is_array and output.bytes != operand.bytes:
                raise InvalidError(
                    f"output_to_operand_aliasing joins {output} and {operand}, which differ in size"
                )
        return result


@record
class Opaque(Op):
    """Any other HLO opcode. It parses and prints, and is refused when run."""

    name: str
    calls: tuple[Computation, ...] = ()
    roles: tuple[str, ...] = ()
    """For each of `calls`, the attribute that names it in HLO text; `to_apply` where none is given."""

    @property
    def opcode(self) -> str:
        return self.name

    @property
    def has_effects(self) -> bool:
        communicates = self.name == "collective-reduce"
        return communicates or self.name in STATEFUL_RULES or super().has_effects

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        rule = STATEFUL_RULES.get(self.name)
        return rule(operands, checks.declared(given)) if rule else checks.declared(given)


def plain_op(call: Instruction) -> Copy | TopK | None:
    """The op that a custom call stands for, if its target is one of XLA's own and not a function."""
    if not isinstance(call.op, CustomCall) or len(call.operands) != 1:
        return None
    target, operand, results = call.op.custom_call_target, call.operands[0].shape, call.shape.elements
    if target in _ANNOTATIONS and operand == call.shape:
        return Copy()
    if target == "TopK" and operand.dims and results and results[0].dims:
        op = TopK(results[0].dims[-1])
        return op if op.k <= operand.dims[-1] and op.infer([operand], None) == call.shape else None
    return None


def leaf_positions(shape: Shape, path: Dims) -> range:
    """Where the leaves under `path` stand among all the leaves of `shape`."""
    start = 0
    for index in path:
        start += sum(len(element.leaves()) for element in shape.elements[:index])
        shape = shape.elements[index]
    return range(start, start + len(shape.leaves()))


def _check_constraints(constraints: Sequence[Shape], operands: Sequence[Shape]) -> None:
    if len(constraints) != len(operands):
        raise InvalidError(
            f"operand_layout_constraints has {checks.counted(len(constraints), 'shape')}, "
            f"but must have {len(operands)}: one for each operand"
        )
    for number, (constraint, operand) in enumerate(zip(constraints, operands)):
        checks.expect(f"operand_layout_constraints[{number}]", constraint, operand)
        for leaf in constraint.leaves():
            checks.layout(f"operand_layout_constraints[{number}]", leaf)


def _aliased(whole: Shape, path: Dims) -> Shape:
    shape = whole
    for index in path:
        if not 0 <= index < len(shape.elements):
            raise InvalidError(f"output_to_operand_aliasing names {checks.listed(path)}, which {whole} lacks")
        shape = shape.elements[index]
    return shape
