"""The rewriting helper that every pass uses.

A `Graph` is a computation under construction. Whatever is added to it is first looked up among what it
already holds, then offered to the pass's rules, so one sweep does CSE and rewriting together, and what a
rule builds is rewritten in turn. A pass is a table of rules and a call of `rewrite`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np

from hloom import ops
from hloom.analysis.counters import state_index, unchanged_state
from hloom.analysis.intervals import Interval
from hloom.analysis.ranges import Ranges, range_of
from hloom.ir import Computation, Dims, ElementType, Instruction, Module, Op, Shape
from hloom.options import Options

Values = Sequence[Instruction]
Rule = Callable[["Graph", Any, Instruction], Instruction | None]
"""Takes an instruction's op and the instruction, and gives a replacement or None."""
Rules = Mapping[type[Op], Sequence[Rule]]
Region = Callable[["Graph", Values], Values]
"""Builds the results of a loop's body or a branch from its inputs."""

MAX_DEPTH = 24
"""How deep rules may nest, so that none follows a long chain of instructions down the stack."""


_TUPLE, _RESHAPE, _CONVERT = ops.Tuple(), ops.Reshape(), ops.Convert()


@dataclass
class Sweep:
    """What the graphs of one pass share."""

    rules: Rules
    options: Options
    rewritten: dict[Computation, Computation] = field(default_factory=dict)
    by_structure: dict[Hashable, Computation] = field(default_factory=dict)


class Graph:
    def __init__(self, sweep: Sweep, origin: Instruction) -> None:
        self.sweep, self.options = sweep, sweep.options
        self.origin = origin
        """The instruction being replaced. New ones take its name, place and source."""
        self.uses: dict[Instruction, int] = {}
        """About how many users each value will have. What a rule has just made is not listed."""
        self.ranges: Ranges = {}
        """The least and greatest values of integers, as far as they have been worked out."""
        self._order: list[Instruction] = []
        self._kept: list[Instruction] = []
        self._known: dict[Hashable, Instruction] = {}
        self._depth = 0

    def add(self, op: Op, operands: tuple[Instruction, ...], shape: Shape) -> Instruction:
        """The value of `op` on `operands`, after CSE and the rules."""
        kind, origin = type(op), self.origin
        key: Hashable = (op.key, operands, shape.type, shape.dims)
        if type(op) is ops.GetTupleElement:
            if type(operands[0].op) is ops.Tuple:
                return operands[0].operands[op.index]
        elif kind is ops.Tuple:
            return self.emit(op, operands, shape)
        elif kind is ops.Bitcast:  # what it gives depends on layouts, which these shapes have lost
            key = object()
        elif not kind.PLAIN:
            is_unique = kind.CONTROL or kind is ops.OptimizationBarrier or op.has_effects
            key = object() if is_unique else (key, shape, _layouts(op, shape))
        found = self._known.get(key)
        if found is not None:
            return found
        node = Instruction(op, operands, shape, origin.name, origin.place, origin.source)
        if (rules := self.sweep.rules.get(kind)) and self._depth < MAX_DEPTH:
            self._depth += 1
            for rule in rules:
                found = rule(self, op, node)
                if found is not None:
                    break
            self._depth -= 1
        self._known[key] = found = found or self._append(node)
        return found

    def emit(self, op: Op, operands: Iterable[Instruction], shape: Shape) -> Instruction:
        """A new instruction, just as given."""
        origin = self.origin
        return self._append(Instruction(op, tuple(operands), shape, origin.name, origin.place, origin.source))

    def _append(self, node: Instruction) -> Instruction:
        self._order.append(node)
        if not node.op.PLAIN and (type(node.op) is ops.Parameter or node.op.has_effects):
            self._kept.append(node)
        return node

    def make(self, op: Op, *operands: Instruction) -> Instruction:
        """Like `add`, for an op whose shape follows from its operands."""
        return self.add(op, operands, op.infer([operand.shape for operand in operands], None))

    def find(self, op: Op, operands: tuple[Instruction, ...], shape: Shape) -> Instruction | None:
        """What `add` gave for the same arguments, if it has been asked."""
        return self._known.get((op.key, operands, shape.type, shape.dims))

    def range_of(self, value: Instruction) -> Interval:
        return range_of(value, self.ranges)

    def is_shared(self, value: Instruction) -> bool:
        return self.uses.get(value, 1) > 1

    # Whole computations

    def replay(
        self, computation: Computation, arguments: Values, known: dict[Instruction, Instruction] | None = None
    ) -> Instruction:
        """Adds a computation's instructions, but for those already `known`, and gives its result."""
        values = dict(zip(computation.parameters, arguments)) | (known or {})
        counts = Counter(chain.from_iterable([old.operands for old in computation.instructions]))
        counts[computation.root] += 1
        outer, depth, uses = self.origin, self._depth, self.uses
        self._depth = 0
        for old in computation.instructions:
            op, shape = old.op, old.shape
            kind = type(op)
            if old in values:
                uses[values[old]] = uses.get(values[old], 0) + counts[old]
                continue
            self.origin = old
            if not kind.PLAIN:
                if not kind.CONTROL:
                    op = op.map_called(self.function)
                elif kind not in self.sweep.rules:
                    op = op.map_called(self.visited)
            if (shape.layout or shape.elements) and kind is not ops.CustomCall:
                shape = without_layout(shape)
            operands = tuple([values[operand] for operand in old.operands])
            new = values[old] = self.add(op, operands, shape)
            uses[new] = uses.get(new, 0) + counts.get(old, 0) - (new in operands)
        self.origin, self._depth = outer, depth
        return values[computation.root]

    def finish(self, name: str, root: Instruction) -> Computation:
        """The computation of `root`, the parameters and the effects, without what none of them needs."""
        live = {root, *self._kept}
        order = []
        for node in reversed(self._order):
            if node in live:
                live.update(node.operands)
                order.append(node)
        computation = Computation(name, tuple(reversed(order)), root)
        computation.has_effects = len(self._kept) > len(computation.parameters)
        return computation

    def child(self) -> Graph:
        return Graph(self.sweep, self.origin)

    def parameter(self, number: int, shape: Shape, like: Instruction | None = None) -> Instruction:
        self.origin = like or self.origin
        return self.emit(ops.Parameter(number), (), without_layout(shape))

    def rewritten(self, computation: Computation) -> Computation:
        """A computation with the same signature, after this pass's rules."""
        graph = self.child()
        inputs = [graph.parameter(n, old.shape, old) for n, old in enumerate(computation.parameters)]
        return graph.finish(computation.name, graph.replay(computation, inputs))

    def visited(self, computation: Computation) -> Computation:
        """`rewritten`, unless no rule could apply."""
        kinds = {type(node.op) for node in computation.instructions}
        is_idle = kinds.isdisjoint(self.sweep.rules) and not any(kind.CONTROL for kind in kinds)
        return computation if is_idle else self.rewritten(computation)

    def function(self, computation: Computation) -> Computation:
        """`rewritten`, for combiners and comparators. Equal ones become one, so that their callers can."""
        sweep = self.sweep
        if computation not in sweep.rewritten:
            new = self.rewritten(computation)
            sweep.rewritten[computation] = sweep.by_structure.setdefault(_structure(new), new)
        return sweep.rewritten[computation]

    def combiner(self, types: Iterable[ElementType], build: Region) -> Computation:
        """A function of scalars."""
        graph = self.child()
        results = build(graph, [graph.parameter(n, Shape(type)) for n, type in enumerate(types)])
        return graph.finish("combiner", results[0] if len(results) == 1 else graph.pack(results))

    def region(self, name: str, inputs: Values, build: Region, *, packed: bool = True) -> Computation:
        """A body, branch or (not `packed`) condition, which takes values like `inputs` as one tuple."""
        graph = self.child()
        results = build(graph, graph.unpack(graph.parameter(0, Shape.tuple_of(x.shape for x in inputs))))
        return graph.finish(name, graph.pack(results) if packed else results[0])

    def loop(self, condition: Computation, body: Computation, initial: Values) -> list[Instruction]:
        """The final state of a loop. What the body never changes is read from `initial`."""
        state = self.pack(initial)
        final = self.unpack(self._control(ops.While(condition, body), [state], state.shape))
        unchanged = unchanged_state(body)
        return [initial[n] if n in unchanged else value for n, value in enumerate(final)]

    def conditional(
        self, selector: Instruction, branches: Sequence[Computation], inputs: Sequence[Values]
    ) -> list[Instruction]:
        """The results of a conditional. One that every branch hands through is read from `inputs`."""
        operands = [selector, *map(self.pack, inputs)]
        results = self.unpack(
            self._control(ops.Conditional(tuple(branches)), operands, branches[0].root.shape)
        )
        for n in range(len(results)):
            slots = [state_index(branch.root.operands[n]) for branch in branches]
            sources = {None if slot is None else given[slot] for slot, given in zip(slots, inputs)}
            if len(sources) == 1:
                results[n] = sources.pop() or results[n]
        return results

    def _control(self, op: Op, operands: Values, shape: Shape) -> Instruction:
        """A loop or conditional, or the last one on the same inputs if that does the same."""
        key: Hashable = (op.opcode, *(x.operands if type(x.op) is ops.Tuple else x for x in operands))
        twin = self._known.get(key)
        if (
            twin is None
            or op.has_effects
            or [*map(_structure, twin.op.called)] != [*map(_structure, op.called)]
        ):
            twin = self._known[key] = self.emit(op, operands, shape)
        return twin

    def repeat(self, count: int, initial: Values, step: Region) -> list[Instruction]:
        """Applies `step` to (counter, *state) `count` times."""
        state = [self.scalar(0, index_type(count)), *initial]
        condition = self.region("more", state, lambda g, s: [g.compare("LT", s[0], count)], packed=False)
        body = self.region("step", state, lambda g, s: [g.apply("add", s[0], 1), *step(g, s)])
        return self.loop(condition, body, state)[1:]

    # Shorthands for single instructions

    def pack(self, values: Values) -> Instruction:
        return self.emit(_TUPLE, values, Shape.tuple_of([value.shape for value in values]))

    def unpack(self, value: Instruction) -> list[Instruction]:
        """The elements of a tuple; anything else stands for itself."""
        if not value.shape.is_tuple:
            return [value]
        if type(value.op) is ops.Tuple:
            return list(value.operands)
        shapes = without_layout(value.shape).elements
        return [self.add(ops.GetTupleElement(n), (value,), shape) for n, shape in enumerate(shapes)]

    def barrier(self, values: Values) -> list[Instruction]:
        held = self.pack(values)
        return self.unpack(self.emit(ops.OptimizationBarrier(), [held], held.shape))

    def scalar(self, value: Any, type: ElementType) -> Instruction:
        return self.add(ops.Constant(np.asarray(value, type.dtype)), (), Shape(type))

    def full(self, value: Any, shape: Shape) -> Instruction:
        return self.broadcast(self.scalar(value, shape.type), shape.dims)

    def iota(self, type: ElementType, dims: Dims, dimension: int = 0) -> Instruction:
        return self.add(ops.Iota(dimension), (), Shape(type, dims))

    def apply(self, function: str, *operands: Instruction | complex) -> Instruction:
        """An element-wise op. Scalars are broadcast, and numbers take the last instruction's type."""
        return self.make(ops.Elementwise(function), *self._alike(operands))

    def compare(self, direction: str, *operands: Instruction | complex) -> Instruction:
        return self.make(ops.Compare(direction), *self._alike(operands))

    def _alike(self, operands: Sequence[Instruction | complex]) -> list[Instruction]:
        shapes = [x.shape for x in operands if isinstance(x, Instruction)]
        dims = max((shape.dims for shape in shapes), key=len)
        values = [x if isinstance(x, Instruction) else self.scalar(x, shapes[-1].type) for x in operands]
        return [x if x.shape.dims == dims else self.broadcast(x, dims) for x in values]

    def convert(self, value: Instruction, type: ElementType) -> Instruction:
        if value.shape.type is type:
            return value
        return self.add(_CONVERT, (value,), Shape(type, value.shape.dims))

    def broadcast(
        self, value: Instruction, dims: Iterable[int], dimensions: Iterable[int] = ()
    ) -> Instruction:
        shape, op = value.shape.with_dims(dims), ops.Broadcast(tuple(dimensions))
        return self.add(op, (value,), shape) if shape.dims else value

    def reshape(self, value: Instruction, dims: Iterable[int]) -> Instruction:
        shape = value.shape.with_dims(dims)
        return value if shape.dims == value.shape.dims else self.add(_RESHAPE, (value,), shape)

    def transpose(self, value: Instruction, order: Iterable[int]) -> Instruction:
        op = ops.Transpose(tuple(order))
        if list(op.dimensions) == sorted(op.dimensions):
            return value
        return self.add(op, (value,), value.shape.with_dims(value.shape.dims[d] for d in op.dimensions))

    def slice(self, value: Instruction, starts: Iterable[int], dims: Iterable[int]) -> Instruction:
        first, shape = tuple(starts), value.shape.with_dims(dims)
        limits = tuple(start + size for start, size in zip(first, shape.dims))
        return self.add(ops.Slice(first, limits, (1,) * len(first)), (value,), shape)

    def dynamic_slice(self, value: Instruction, starts: Values, dims: Dims) -> Instruction:
        return self.add(ops.DynamicSlice(dims), (value, *starts), value.shape.with_dims(dims))

    def update(self, value: Instruction, window: Instruction, starts: Values) -> Instruction:
        return self.add(ops.DynamicUpdateSlice(), (value, window, *starts), value.shape)

    def reduce(
        self, function: str, value: Instruction, dimensions: Iterable[int], initial: Any
    ) -> Instruction:
        type = value.shape.type
        op = ops.Reduce(tuple(dimensions), self.combiner_of(function, type))
        return self.make(op, value, self.scalar(initial, type))

    def combiner_of(self, function: str, type: ElementType) -> Computation:
        return self.combiner([type, type], lambda graph, pair: [graph.apply(function, *pair)])


def rewrite(module: Module, rules: Rules, options: Options) -> Module:
    """One sweep over a module that has no calls."""
    graph = Graph(Sweep(rules, options), module.entry.root)
    return replace(module, entry=graph.visited(module.entry))


def index_type(count: int) -> ElementType:
    return ElementType.S32 if count < 2**31 else ElementType.S64


@lru_cache(maxsize=1024)
def without_layout(shape: Shape) -> Shape:
    return Shape(shape.type, shape.dims, None, tuple(map(without_layout, shape.elements)))


def _structure(computation: Computation) -> Hashable:
    number = {node: n for n, node in enumerate(computation.instructions)}
    nodes = tuple((i.op.key, i.shape, _layouts(i.op, i.shape), *map(number.get, i.operands)) for i in number)
    return nodes, number[computation.root]


def _layouts(op: Op, result: Shape) -> tuple[Dims, ...]:
    """The layouts that matter, which equal ops and shapes may differ in."""
    if not isinstance(op, ops.CustomCall):
        return ()
    shapes = (*(op.operand_layout_constraints or ()), result)
    return tuple(leaf.minor_to_major for shape in shapes for leaf in shape.leaves())
