"""Inlines every call and fusion, and refuses what can be read but not run."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from hloom import ops
from hloom.errors import Source, UnsupportedError
from hloom.ir import Computation, Instruction, Module
from hloom.ops.asynchronous import synchronous
from hloom.ops.values import ELIDED
from hloom.ops.verbatim import refuse_unknown_attributes
from hloom.passes.expand.formulas import applied, as_formula


def refuse_unsupported(module: Module) -> None:
    for computation in replace(module, unused=()).computations():
        for node in computation.instructions:
            op, shape = node.op, node.shape
            if isinstance(op, ops.Opaque):
                raise node.error(UnsupportedError, "hloom can read and print this op, but not run it")
            refuse_unknown_attributes(node)
            if isinstance(op, ops.Constant) and op.is_elided:
                raise node.error(UnsupportedError, ELIDED)
            if shape.dynamic or (shape.elements and any(leaf.dynamic for leaf in shape.leaves())):
                raise node.error(UnsupportedError, f"the dynamic shape {shape} cannot be run")


def inline_calls(module: Module, keeps_formulas: bool = False) -> Module:
    """For a verified module, whose depth of calls and size after inlining are therefore within the limits.

    Asynchronous work becomes plain and control predecessors go. Shardings stay: where a call or a callee's
    parameter has one, a `copy` carries it.
    """
    module = synchronous(module)
    return replace(module, entry=_Inliner(keeps_formulas).inlined(module.entry), unused=())


class _Inliner:
    def __init__(self, keeps_formulas: bool) -> None:
        self._of_scalars = _Inliner(False) if keeps_formulas else None
        """For combiners and the like, which other passes recognise and widen op by op."""
        self._formula_of = cache(as_formula) if keeps_formulas else lambda _: None
        self._done: dict[Computation, Computation] = {}

    def inlined(self, computation: Computation) -> Computation:
        if computation not in self._done:
            order = [parameter.copy(()) for parameter in computation.parameters]
            root = self._expand(computation, list(order), order, None)
            self._done[computation] = Computation(computation.name, tuple(order), root)
        return self._done[computation]

    def _expand(
        self,
        callee: Computation,
        arguments: list[Instruction],
        order: list[Instruction],
        source: Source | None,
    ) -> Instruction:
        values = {old: _like(old, new, order) for old, new in zip(callee.parameters, arguments)}
        for old in callee.instructions:
            op, operands = old.op, [values[x] for x in old.operands]
            if not op.PLAIN:
                if isinstance(op, ops.Parameter):
                    continue
                if isinstance(op, ops.Call) and (formula := self._formula_of(op.to_apply)):
                    order += applied(formula, replace(old.copy(operands), source=_within(old, source)))
                    values[old] = order[-1]
                    continue
                if isinstance(op, ops.Call | ops.Fusion):
                    values[old] = _like(
                        old, self._expand(op.called[0], operands, order, _within(old, source)), order
                    )
                    continue
                op = op.map_called((self if op.CONTROL else self._of_scalars or self).inlined)
            new = values[old] = old.copy(operands, op)
            new.source = _within(old, source)
            order.append(new)
        return values[callee.root]


def _within(old: Instruction, call: Source | None) -> Source | None:
    return old.source.within(call) if old.source else call


def _like(old: Instruction, value: Instruction, order: list[Instruction]) -> Instruction:
    """`value`, with the sharding of `old`, and with its layout, which a `bitcast` may read."""
    same_layout = old.shape.full_layout == value.shape.full_layout
    if same_layout and (old.sharding is None or old.sharding == value.sharding):
        return value
    order.append(Instruction(ops.Copy(), (value,), old.shape, old.name, old.place, old.source, old.sharding))
    return order[-1]
