"""What a module says about its sharding, in any of the ways that XLA and JAX have of saying it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from hloom import ops
from hloom.errors import InvalidError
from hloom.formats.hlo.shardy_attributes import frontend_attribute, manual_view, meshes_in, shardings_in
from hloom.ir import Computation, Instruction, Module, Op, Shape, Sharding
from hloom.ir.sharding import DimSharding
from hloom.records import record

_HINTS = frozenset(("Sharding", "xla.sdy.FuncResultSharding", "xla.sdy.PropagationBarrier"))
_GROUP = "xla.sdy.ShardingGroup"
_ENTERS = {
    "SPMDFullToShardShape": True, "xla.sdy.GlobalToLocalShape": True,
    "SPMDShardToFullShape": False, "xla.sdy.LocalToGlobalShape": False,
}  # fmt: skip


@record
class Constraint(Op):
    """Gives its operand the sharding that its result is annotated with."""

    OPCODE = "sharding"


@record
class Border(Op):
    """Where an array enters or leaves a manual region, within which each device sees its own part."""

    OPCODE = "manual-region"
    enters: bool
    outside: Sharding
    inside: Sharding
    """Says which axes are manual."""


def is_hint(instruction: Instruction) -> bool:
    """Whether it is a custom call that only annotates its operand."""
    op, operands = instruction.op, instruction.operands
    if not isinstance(op, ops.CustomCall) or len(operands) != 1:
        return False
    return op.custom_call_target in _HINTS and operands[0].shape == instruction.shape


def is_group_hint(op: Op) -> bool:
    return isinstance(op, ops.CustomCall) and op.custom_call_target == _GROUP


def is_border(op: Op) -> bool:
    return isinstance(op, ops.CustomCall) and op.custom_call_target in _ENTERS


class Annotations:
    def __init__(self, module: Module) -> None:
        self._meshes = meshes_in(frontend_attribute(module.verbatim, "xla.sdy.meshes") or "")

    def of(self, instruction: Instruction) -> tuple[Sharding, ...] | None:
        """One for each array of the value. Shardy's annotation wins over HLO's, which says less."""
        try:
            found = self._shardy(instruction, "xla.sdy.sharding") if self._meshes else None
            sharding = Sharding(elements=tuple(found)) if found else instruction.sharding
            if sharding and not found and is_hint(instruction):
                sharding = _with_unspecified_dims(sharding, instruction)
            return sharding.leaves(instruction.shape) if sharding else None
        except InvalidError as error:
            raise instruction.error(InvalidError, error.message) from None

    def _shardy(self, instruction: Instruction, name: str) -> list[Sharding] | None:
        text = frontend_attribute(instruction.verbatim, name)
        return None if text is None else shardings_in(text, self._meshes)

    def borders(self, instruction: Instruction) -> list[Border]:
        """One for each array that passes."""
        assert isinstance(instruction.op, ops.CustomCall)
        enters = _ENTERS[instruction.op.custom_call_target]
        before = [leaf for operand in instruction.operands for leaf in operand.shape.leaves()]
        after = instruction.shape.leaves()
        try:
            outside = self._shardy(instruction, f"xla.sdy.{'in' if enters else 'out'}_shardings")
            if outside is not None:
                manual = frontend_attribute(instruction.verbatim, "xla.sdy.manual_axes") or ""
                inside = [manual_view(sharding, manual) for sharding in outside]
            else:
                given = [s for operand in instruction.operands for s in self.of(operand) or ()]
                own = list(self.of(instruction) or ())
                outside, inside = (given, own) if enters else (own, given)
            if not len(before) == len(after) == len(outside) == len(inside):
                raise InvalidError("it needs a sharding on each side, for each array")
            for sharding, pair in zip(outside, zip(before, after)):
                _check_border(sharding, *(pair if enters else pair[::-1]))
        except InvalidError as error:
            raise instruction.error(InvalidError, error.message) from None
        return [Border(enters, *pair) for pair in zip(outside, inside)]


def _check_border(sharding: Sharding, outside: Shape, inside: Shape) -> None:
    sharding.leaves(outside)
    sizes = zip(outside.dims, inside.dims, sharding.counts(outside.rank))
    fits = all(
        whole == part or (0 < part < whole and not whole % part + count % (whole // part))
        for whole, part, count in sizes
    )
    if not fits or (outside.type, outside.rank) != (inside.type, inside.rank):
        raise InvalidError(f"{inside} is not one device's part of {outside} under its sharding")


def _with_unspecified_dims(sharding: Sharding, hint: Instruction) -> Sharding:
    assert isinstance(hint.op, ops.CustomCall)
    name, _, listed = hint.op.backend_config.partition("=")
    if name != "unspecified_dims" or hint.shape.is_tuple:
        return sharding
    opened = listed.strip("[]").replace(" ", "").split(",")
    dims = sharding.dims or (DimSharding(),) * hint.shape.rank
    return replace(sharding, dims=tuple(replace(d, is_open=str(n) in opened) for n, d in enumerate(dims)))


def without_hints(computation: Computation, callee: Callable[[Computation], Computation]) -> Computation:
    """Without any annotation but those that give manual regions their meaning."""
    borders = [i for i in computation.instructions if is_border(i.op)]
    needed = {*borders, *(operand for border in borders for operand in border.operands)}
    new: dict[Instruction, Instruction] = {}
    for old in computation.instructions:
        if is_hint(old) and old not in needed:
            new[old] = new[old.operands[0]]
        elif is_group_hint(old.op):
            new[old] = Instruction(ops.Tuple(), (), old.shape)
        else:
            new[old] = old.copy((new[operand] for operand in old.operands), old.op.map_called(callee))
            if old not in needed:
                new[old].sharding = None
                new[old].verbatim = tuple(pair for pair in old.verbatim if "xla.sdy.sharding" not in pair[1])
    return Computation(computation.name, tuple(dict.fromkeys(new.values())), new[computation.root])


def unsharded(module: Module) -> Module:
    """The same program with nothing split. Its manual regions, which mean nothing on one device, stay."""
    plain: dict[Computation, Computation] = {}
    has_regions = False
    for computation in module.computations():
        plain[computation] = without_hints(computation, plain.__getitem__)
        has_regions |= any(is_border(instruction.op) for instruction in computation.instructions)
    partitions = module.num_partitions if has_regions else 1
    return replace(module, entry=plain[module.entry], unused=(), num_partitions=partitions)
