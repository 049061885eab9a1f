"""The program as the partitioner sees it: arrays and the ops between them, without tuples or calls.

Each use of a computation gets its own values, since each may be sharded differently.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from hloom import ops
from hloom.ir import Computation, Instruction, Module, Op, Shape, Sharding, post_order
from hloom.ir.factors import Factors, Role, pointwise
from hloom.ir.sharding import UNKNOWN
from hloom.ops.custom import plain_op
from hloom.ops.factors import factors_of
from hloom.options import Options
from hloom.passes.simplify.folding import splat_of
from hloom.spmd.annotations import (
    Annotations,
    Border,
    Constraint,
    is_border,
    is_group_hint,
    is_hint,
    without_hints,
)
from hloom.spmd.grid import Tiling, whole
from hloom.spmd.static import static_form

_TRANSPARENT = (ops.Tuple, ops.Copy)
_REARRANGING = (ops.Broadcast, ops.Reshape, ops.Transpose, Constraint)
_MAX_RECOMPUTED = 8
"""The longest chain of ops that is done again to spare a reshard."""


@dataclass(eq=False)
class Value:
    """An array or a token."""

    shape: Shape
    node: Node | None = None
    annotation: Sharding | None = None
    users: list[Node | None] = field(default_factory=list)
    """None stands for the end of its region."""
    tiling: Tiling = ()
    """What propagation chose."""
    depth: int = 0
    """If not 0, the value grows out of smaller ones through this many cheap ops, and can be made anew."""
    source_bytes: int = 0
    """The size of those smaller ones, or else its own. Scalars, which every device has, count for nothing."""
    is_free: bool = False
    """Whether any tile of it can be made from scalars and constants, so that it needs no tiling."""
    splat: Any = None
    """The number in every element, if that is known."""

    def __post_init__(self) -> None:
        self.tiling, self.source_bytes = whole(self.shape.rank), self.shape.bytes if self.shape.dims else 0

    @property
    def only_user(self) -> Node | None:
        return self.users[0] if len(set(self.users)) == 1 else None


@dataclass(eq=False)
class Node:
    instruction: Instruction
    operands: list[Value]
    factors: Factors | None
    results: list[Value] = field(default_factory=list)
    regions: list[Region] = field(default_factory=list)

    @property
    def op(self) -> Op:
        return self.instruction.op


@dataclass(eq=False)
class Region:
    name: str
    parameters: list[Value]
    nodes: list[Node] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)


class FlowGraph:
    def __init__(self, module: Module, options: Options, open_results: Sequence[bool] = ()) -> None:
        """Propagation chooses the sharding of each flat result that is marked in `open_results`."""
        self._annotations, self._options = Annotations(module), options
        self._plain = cache(lambda computation: without_hints(computation, self._plain))
        self.nodes: list[Node] = []
        self.links: list[tuple[Value, Value]] = []
        """Pairs that control flow hands from one to the other."""
        entry, root = module.entry, module.entry.root
        parameters = [
            Value(shape, None, sharding)
            for parameter in entry.parameters
            for shape, sharding in zip(parameter.shape.leaves(), self._or_replicated(parameter))
        ]
        self.main = Region(entry.name, parameters)
        self._entry = entry
        results = self._walk(entry, parameters, self.main)
        for number, (value, sharding) in enumerate(zip(results, self._or_replicated(root))):
            is_open = number < len(open_results) and open_results[number]
            cause = Instruction(Constraint(), (), value.shape, f"result.{number}", root.place, root.source)
            self.main.results.append(
                self._constrain(self.main, cause, value, UNKNOWN if is_open else sharding)
            )
            self.main.results[-1].users.append(None)

    def _or_replicated(self, instruction: Instruction) -> Sequence[Sharding]:
        return self._annotations.of(instruction) or [Sharding()] * len(instruction.shape.leaves())

    def _walk(self, computation: Computation, arguments: Sequence[Value], region: Region) -> list[Value]:
        values: dict[Instruction, list[Value]] = {}
        given = iter(arguments)
        for parameter in computation.parameters:
            values[parameter] = [next(given) for _ in parameter.shape.leaves()]
        ends = {*computation.parameters, computation.root} if computation is self._entry else set()
        for instruction in computation.instructions:
            form = static_form(instruction, self._options) or instruction
            for step in post_order([form], lambda node: [x for x in node.operands if x not in values]):
                if step not in values:
                    values[step] = self._visit(
                        step, [x for operand in step.operands for x in values[operand]], region
                    )
            values[instruction] = values[form]
            annotated = instruction.sharding or instruction.verbatim
            if annotated and instruction not in ends and not is_border(instruction.op):
                for n, sharding in enumerate(self._annotations.of(instruction) or ()):
                    values[instruction] = list(values[instruction])
                    values[instruction][n] = self._constrain(
                        region, instruction, values[instruction][n], sharding
                    )
        return values[computation.root]

    def _visit(self, instruction: Instruction, operands: list[Value], region: Region) -> list[Value]:
        op = instruction.op
        if isinstance(plain_op(instruction) or op, _TRANSPARENT) or is_hint(instruction):
            return operands
        if isinstance(op, ops.GetTupleElement | ops.AddDependency):
            earlier = instruction.operands[0].shape.elements[: getattr(op, "index", 0)]
            first = sum(len(element.leaves()) for element in earlier)
            return operands[first : first + len(instruction.shape.leaves())]
        if isinstance(op, ops.Call | ops.Fusion):
            return self._walk(op.called[0], operands, region)
        if is_group_hint(op):
            return []
        if is_border(op):
            crossings = zip(self._annotations.borders(instruction), operands, instruction.shape.leaves())
            return [self._cross(region, instruction, *crossing) for crossing in crossings]
        if isinstance(op, ops.While | ops.Conditional):
            return self._control(self._add(region, instruction, operands, None))
        if isinstance(op, ops.OptimizationBarrier):
            results = self._add(region, instruction, operands, None).results
            self.links += zip(operands, results)
            return results
        if op.called:
            instruction = instruction.copy(instruction.operands, op.map_called(self._plain))
        factors = factors_of(instruction, drops_windows=self._options.scatter_drops == "window")
        return self._add(region, instruction, operands, factors).results

    def _add(
        self, region: Region, instruction: Instruction, operands: list[Value], factors: Factors | None
    ) -> Node:
        node = Node(instruction, operands, factors)
        node.results = [Value(shape, node) for shape in instruction.shape.leaves()]
        for operand in operands:
            operand.users.append(node)
        if factors and (node.op.POINTWISE or isinstance(node.op, (*_REARRANGING, ops.Constant, ops.Iota))):
            _find_sources(node)
        region.nodes.append(node)
        self.nodes.append(node)
        return node

    def _constrain(self, region: Region, like: Instruction, value: Value, sharding: Sharding) -> Value:
        instruction = Instruction(Constraint(), (), value.shape, like.name, like.place, like.source)
        (result,) = self._add(region, instruction, [value], pointwise([value.shape], [value.shape])).results
        result.annotation = sharding
        return result

    def _cross(self, region: Region, like: Instruction, border: Border, value: Value, shape: Shape) -> Value:
        before, after = (border.outside, border.inside) if border.enters else (border.inside, border.outside)
        factors, outside = Factors([value.shape], [shape]), int(not border.enters)
        for dim in range(shape.rank if shape.size else 0):
            size, part = factors.shapes[outside].dims[dim], factors.shapes[1 - outside].dims[dim]
            factors.add(Role.EVEN, [(outside, dim)], size // part)
            factors.add(Role.EVEN, [(0, dim), (1, dim)], part)
        instruction = Instruction(border, (), shape, like.name, like.place, like.source)
        (result,) = self._add(
            region, instruction, [self._constrain(region, like, value, before)], factors
        ).results
        result.annotation = after
        return result

    def _control(self, node: Node) -> list[Value]:
        is_loop, given = isinstance(node.op, ops.While), iter(node.operands[1:])
        if is_loop:
            self.links += zip(node.operands, node.results)
        for number, computation in enumerate(node.op.called):
            region = Region(
                computation.name, [Value(shape) for shape in computation.parameters[0].shape.leaves()]
            )
            region.results = self._walk(computation, region.parameters, region)
            for value in region.results:
                value.users.append(None)
            self.links += zip(region.parameters, node.results if is_loop else given)
            if number or not is_loop:
                self.links += zip(region.results, node.results)
            node.regions.append(region)
        return node.results


def _find_sources(node: Node) -> None:
    (value,), operands = node.results, node.operands
    value.splat = operands[0].splat if isinstance(node.op, _REARRANGING) else splat_of(node.instruction)
    size = sum(operand.source_bytes for operand in operands)
    depth = 1 + max((operand.depth for operand in operands), default=0)
    if size < value.source_bytes and depth <= _MAX_RECOMPUTED:
        value.source_bytes, value.depth = size, depth
        value.is_free = not isinstance(node.op, Constraint) and all(
            x.is_free or not x.shape.dims for x in operands
        )
