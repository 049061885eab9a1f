"""Sorts and top-k. Each method estimates its cycles, and the cheapest is used."""

from __future__ import annotations

from collections.abc import Sequence

from hloom.cpu.schedule.costs import Machine
from hloom.cpu.schedule.sorting.counting import Counting
from hloom.cpu.schedule.sorting.insertion import as_map
from hloom.cpu.schedule.sorting.merge import Merge
from hloom.cpu.schedule.sorting.network import Network
from hloom.cpu.schedule.sorting.radix import Radix
from hloom.cpu.schedule.sorting.rows import Rows
from hloom.cpu.schedule.sorting.selection import Selection
from hloom.cpu.schedule.sorting.threshold import Threshold
from hloom.loops import prim
from hloom.loops.functions import Function
from hloom.loops.keys import Keys
from hloom.loops.program import Largest, Map, Sort
from hloom.loops.statements import Nest

__all__ = ["schedule_largest", "schedule_sort"]


def _cheapest(*methods: Counting | Network | Radix | Selection | Threshold | None) -> list[Nest]:
    return min(filter(None, methods), key=lambda method: method.cycles).nests()


def _flips(step: Sort) -> int | None:
    """Of a sort of integers alone: the bits in which each differs from its key."""
    if not step.key or step.sources != (0,) or len(step.inputs) > 1 or len(step.key.results) > 1:
        return None
    (key,), type, flips = step.key.results, step.inputs[0].type, 0
    while key.op is prim.CAST or (key.op is prim.XOR and key.args[1].op is prim.CONST):
        if key.type.is_float or key.type.bits != type.bits:
            return None
        key, flips = key.args[0], flips ^ (key.args[1].number if key.op is prim.XOR else 0)
    return flips % (1 << type.bits) if key.op is prim.VAR and not type.is_float else None


def schedule_sort(step: Sort, machine: Machine) -> Sequence[Map | Nest]:
    target, threads = machine.target, machine.threads
    rows = Rows(
        step.inputs, step.outputs, step.sources, step.length, step.length, target, threads, _flips(step)
    )
    if step.key is None:
        return Merge(rows, step.less).nests()
    if whole := as_map(rows, step.key, machine.runs):
        return [whole]
    return _cheapest(Network(rows, Keys(step.key)), Radix(rows, Keys(step.key)), Counting.of(rows, step.key))


def schedule_largest(step: Largest, machine: Machine) -> Sequence[Map | Nest]:
    """The largest elements are the first in the order of the inverted key."""
    rows = Rows(
        step.inputs, step.outputs, (0, None), step.length, step.count, machine.target, machine.threads
    )
    keys = Keys(Function(step.key.parameters, (~step.key.results[0],)))
    if whole := as_map(rows, keys.function, machine.runs):
        return [whole]
    return _cheapest(Threshold(rows, keys), Network(rows, keys), Radix(rows, keys), Selection(rows, keys))
