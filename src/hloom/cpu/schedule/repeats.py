"""Memoised scheduling: the like layers of a model, or leaves of a tree, are scheduled once."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import fields
from functools import cache

from hloom.cpu.schedule.costs import Machine
from hloom.cpu.schedule.table import schedule
from hloom.loops.forms import Form
from hloom.loops.nodes import Buffer
from hloom.loops.program import Homes, Map, Step
from hloom.loops.statements import Nest


class Scheduler:
    def __init__(self, machine: Machine, home: Homes) -> None:
        self._machine, self._home = machine, home
        self._firsts: dict[Hashable, tuple[list[Nest], list[Buffer]]] = {}

    def __call__(self, step: Step) -> tuple[list[Nest], Homes]:
        """The nests may be those of an earlier step, whose buffers then stand for this one's."""
        machine = self._machine
        if type(step) is Map and not step.variables:
            return schedule(step, machine), self._home
        kind: type = type(step)
        form = Form(kind, *[getattr(step, name) for name in _meaning(kind)])
        if machine.changing:
            form.add(*map(machine.changing, form.buffers))
        if first := self._firsts.get(key := form.key):
            return first[0], _Renaming(first[1], form.buffers, self._home).__getitem__
        nests = schedule(step, machine)
        self._firsts[key] = nests, form.buffers
        return nests, self._home


@cache
def _meaning(kind: type[Step]) -> list[str]:
    labels = "reason", *(each.name for each in fields(Step))
    return [each.name for each in fields(kind) if each.name not in labels]


class _Renaming(dict[Buffer, Buffer]):
    """The temporaries that the schedule has added are made anew."""

    def __init__(self, old: list[Buffer], new: list[Buffer], home: Homes) -> None:
        super().__init__(zip(old, map(home, new), strict=True))
        self._home, self._names = home, {first.name: other.name for first, other in zip(old, new)}

    def __missing__(self, buffer: Buffer) -> Buffer:
        name = self._names.get(buffer.name, buffer.name)
        self[buffer] = buffer.twin(name) if buffer.kind == "temporary" else self._home(buffer)
        return self[buffer]
