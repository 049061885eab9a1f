"""Removes what no result and no effect needs, through loops, conditionals and barriers."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from hloom import ops
from hloom.ir import Computation, Instruction, Module, Op, Shape
from hloom.options import Options


def remove_dead_code(module: Module, options: Options) -> Module:
    """For a flat module in which no two loops or conditionals share a computation."""
    return replace(module, entry=_Liveness(module.entry).pruned(module.entry))


class _Liveness:
    """One walk back from the results, over the whole module, that visits each instruction once."""

    def __init__(self, entry: Computation) -> None:
        self._live: set[Instruction] = set()
        self._elements: dict[Instruction, set[int]] = defaultdict(set)
        """The live elements of each tuple that enters or leaves a region."""
        self._group: dict[Instruction, list[Instruction]] = {}
        """The tuples that must keep the same elements, such as all that hold one loop's state."""
        self._pending = [entry.root]
        self._enter(entry)
        while self._pending:
            node = self._pending.pop()
            if node not in self._live:
                self._live.add(node)
                self._visit(node)

    def _enter(self, computation: Computation) -> None:
        self._pending += computation.parameters
        self._pending += [i for i in computation.instructions if not i.op.PLAIN and i.op.has_effects]

    def _visit(self, node: Instruction) -> None:
        op = node.op
        if isinstance(op, ops.GetTupleElement):
            source = node.operands[0]
            if _hands_on(source.op) and source not in self._live:
                self._live.add(source)
                self._visit(source)
            if source in self._group and op.index not in self._elements[source]:
                for member in self._group[source]:
                    self._elements[member].add(op.index)
                    if type(member.op) is ops.Tuple:
                        self._pending.append(member.operands[op.index])
            self._pending.append(source)
        elif isinstance(op, ops.While):
            self._link(node, node.operands[0], op.body.root, *op.body.parameters, *op.condition.parameters)
            self._pending.append(op.condition.root)
            self._enter(op.condition)
            self._enter(op.body)
        elif isinstance(op, ops.Conditional):
            self._link(node, *(branch.root for branch in op.branches))
            self._pending.append(node.operands[0])
            for branch, operand in zip(op.branches, node.operands[1:]):
                self._link(operand, *branch.parameters)
                self._enter(branch)
        elif isinstance(op, ops.OptimizationBarrier):
            self._link(node, node.operands[0])
        else:
            self._pending += node.operands

    def _link(self, *members: Instruction) -> None:
        for member in members:
            self._group[member] = list(members)
            if type(member.op) is ops.Tuple:
                self._live.add(member)

    def pruned(self, computation: Computation) -> Computation:
        new: dict[Instruction, Instruction] = {}
        numbering: dict[Instruction, dict[int, int]] = {}
        for old in computation.instructions:
            if old not in self._live:
                continue
            op, operands = old.op, old.operands
            if old in self._group:
                kept = sorted(self._elements[old])
                numbering[old] = {index: n for n, index in enumerate(kept)}
                operands = tuple(operands[n] for n in kept) if type(op) is ops.Tuple else operands
                new[old] = old.copy([new[x] for x in operands], op.map_called(self.pruned))
                new[old].shape = Shape.tuple_of(old.shape.elements[n] for n in kept)
            elif isinstance(op, ops.GetTupleElement) and operands[0] in numbering:
                new[old] = old.copy([new[operands[0]]], ops.GetTupleElement(numbering[operands[0]][op.index]))
            else:
                operands = tuple([new[x] for x in operands])
                new[old] = old if operands == old.operands and not old.after else old.copy(operands)
        return Computation(computation.name, tuple(new.values()), new[computation.root])


def _hands_on(op: Op) -> bool:
    return op.CONTROL or type(op) is ops.OptimizationBarrier
