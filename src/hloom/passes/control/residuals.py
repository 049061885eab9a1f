"""Keeps what a loop's saved masks are made from, in place of the masks.

`grad` of a `scan` stacks up values for the backward loop, one row a step. Some are as large as the state but
made from very little: the elements that a scatter overwrote, or a broadcast predicate. This pass stacks the
small inputs too, and has readers make the row from them. The large stack then dies, unless it has other uses.
"""

from __future__ import annotations

from hloom import ops
from hloom.analysis.combiners import recognise
from hloom.analysis.counters import unchanged_state
from hloom.analysis.ranges import is_integral
from hloom.analysis.tapes import tapes_of
from hloom.ir import Computation, Instruction, Module, Shape, post_order
from hloom.ops.access import access_of
from hloom.options import Options
from hloom.passes.rewriter import Graph, Values, rewrite
from hloom.passes.simplify.folding import is_literal
from hloom.passes.updates.in_place import MIN_ELEMENTS
from hloom.records import record

_MAX_STEPS = 32
_SAVING = 4
"""How many times fewer elements than a row its inputs must have."""


@record
class _Recipe:
    """How a loop's body makes a row of one of its stacks."""

    slot: int
    position: Instruction
    inputs: list[Instruction]
    steps: list[Instruction]
    """In order; the last is the row."""


def shrink_residuals(module: Module, options: Options) -> Module:
    loops = (node for c in module.computations() for node in c.instructions if type(node.op) is ops.While)
    recipes = {loop: found for loop in loops if (found := _recipes(loop))}
    if not recipes:
        return module
    stacks = _Stacks(recipes)
    return rewrite(module, {ops.While: [stacks.loop], ops.DynamicSlice: [stacks.read]}, options)


def _recipes(loop: Instruction) -> list[_Recipe]:
    rows = ((slot, write.operands[2], write.operands[1]) for slot, write in tapes_of(loop).items())
    recipes = (_recipe(slot, position, row) for slot, position, row in rows if row.shape.size >= MIN_ELEMENTS)
    return [recipe for recipe in recipes if recipe]


def _recipe(slot: int, position: Instruction, row: Instruction) -> _Recipe | None:
    def is_step(node: Instruction) -> bool:
        kind = type(node.op)
        is_cheap = kind.VIEW or kind is ops.DynamicUpdateSlice or _is_repeatable_scatter(node)
        is_cheap |= kind.POINTWISE and is_integral(node.shape.type)
        return is_literal(node) or (is_cheap and _SAVING * node.shape.size > row.shape.size)

    order = post_order([row], lambda node: node.operands if is_step(node) else ())
    inputs, steps = [x for x in order if not is_step(x)], [x for x in order if is_step(x)]
    if len(steps) > _MAX_STEPS or any(x.op.has_effects for x in steps):
        return None
    size, room = sum(x.shape.size for x in inputs), sum(x.shape.bytes for x in inputs)
    is_smaller = _SAVING * size <= row.shape.size and room < row.shape.bytes
    return _Recipe(slot, position, inputs, steps) if is_smaller else None


def _is_repeatable_scatter(node: Instruction) -> bool:
    """Whether it gives the same bits under any schedule, as a row that is made again must."""
    if not isinstance(node.op, ops.Scatter):
        return False
    access, combiner = access_of(node), recognise(node.op.to_apply)
    never_meet = access.is_unique or all(access.slices[dim] == 1 for dim in access.position_dims)
    return never_meet or not combiner.reorderable or not combiner.rounds


class _Stacks:
    def __init__(self, recipes: dict[Instruction, list[_Recipe]]) -> None:
        self._recipes = recipes
        self._sources: dict[Instruction, tuple[_Recipe, Values]] = {}
        """For a finished stack, its recipe and the stacks of the recipe's inputs."""

    def loop(self, graph: Graph, op: ops.While, node: Instruction) -> Instruction:
        initial, recipes = node.operands[0].operands, self._recipes.get(graph.origin, [])
        read = {
            n: self._sources[initial[n]]
            for n in sorted(unchanged_state(op.body))
            if initial[n] in self._sources
        }
        passed = [stack for _, stacks in read.values() for stack in stacks]
        saved = [(x, recipe) for recipe in recipes for x in recipe.inputs]
        fresh = [
            graph.full(0, x.shape.with_dims((initial[r.slot].shape.dims[0], *x.shape.dims))) for x, r in saved
        ]
        state, count, first_fresh = [*initial, *passed, *fresh], len(initial), len(initial) + len(passed)

        def step(inner: Graph, values: Values) -> Values:
            received = iter(values[count:])
            for n, (recipe, stacks) in read.items():
                self._sources[values[n]] = recipe, [next(received) for _ in stacks]
            body = _also_giving(op.body, [value for x, recipe in saved for value in (x, recipe.position)])
            results = inner.replay(body, [inner.pack(values[:count])]).operands
            written = [
                inner.update(stack, inner.reshape(x, (1, *x.shape.dims)), _row_at(inner, stack, position))
                for stack, x, position in zip(received, results[count::2], results[count + 1 :: 2])
            ]
            return [*results[:count], *values[count:first_fresh], *written]

        def test(inner: Graph, values: Values) -> Values:
            return [inner.replay(op.condition, [inner.pack(values[:count])])]

        condition = graph.region(op.condition.name, state, test, packed=False)
        final = graph.loop(condition, graph.region(op.body.name, state, step), state)
        filled = iter(final[first_fresh:])
        for recipe in recipes:
            self._sources[final[recipe.slot]] = recipe, [next(filled) for _ in recipe.inputs]
        return graph.pack(final[:count])

    def read(self, graph: Graph, op: ops.DynamicSlice, node: Instruction) -> Instruction | None:
        if node.operands[0] not in self._sources:
            return None
        recipe, stacks = self._sources[node.operands[0]]
        if node.shape != recipe.steps[-1].shape:
            return None
        values = {}
        for x, stack in zip(recipe.inputs, stacks):
            row = graph.dynamic_slice(stack, _row_at(graph, stack, node.operands[1]), (1, *x.shape.dims))
            values[x] = graph.reshape(row, x.shape.dims)
        for old in recipe.steps:
            values[old] = graph.add(old.op, tuple(values[x] for x in old.operands), old.shape)
        return values[recipe.steps[-1]]


def _row_at(graph: Graph, stack: Instruction, position: Instruction) -> Values:
    return [position, *[graph.scalar(0, position.shape.type)] * (stack.shape.rank - 1)]


def _also_giving(body: Computation, extra: Values) -> Computation:
    results = (*body.root.operands, *extra)
    root = Instruction(ops.Tuple(), results, Shape.tuple_of(x.shape for x in results))
    return Computation(body.name, (*body.instructions, root), root)
