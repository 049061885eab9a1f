"""Alpha-equivalence: code that differs only in its variables and buffers has one form."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import fields, is_dataclass
from functools import cache
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

from hloom.loops import prim
from hloom.loops.functions import Combiner, Folding, Function
from hloom.loops.nodes import Buffer, Expr
from hloom.loops.statements import FIRST, LANE, LAST, TASK

_LABELS = "name", "reason", "position", "serial"
_traits = attrgetter(*(each.name for each in fields(Buffer) if each.name not in _LABELS))
_CALLS = frozenset((prim.CALL, prim.RARELY, prim.SHORTCUT))
_GIVEN: dict[object, Hashable] = {name: name for name in (FIRST, LAST, TASK, LANE)}


@cache
def _fields(kind: type) -> tuple[str, ...]:
    return tuple(each.name for each in fields(kind)) if is_dataclass(kind) else ()


class Form:
    """Numbers variables, nodes and buffers as it meets them. Constant buffers stand for themselves."""

    def __init__(self, *parts: object) -> None:
        self.buffers: list[Buffer] = []
        """Where two keys are equal, these correspond one to one."""
        self._numbers = dict(_GIVEN)
        self._entries: list[Hashable] = []
        self.add(*parts)

    def add(self, *parts: object) -> None:
        self._entries.append(self._of(parts))

    @property
    def key(self) -> Hashable:
        return tuple(self._entries)

    def _of(self, part: Any) -> Any:
        kind: type = type(part)
        if kind is Expr:
            return self._numbers[part] if part in self._numbers else self._expression(part)
        if kind is Buffer:
            return self._buffer(part)
        if kind is tuple or kind is list:
            return tuple([self._of(each) for each in part])
        if kind is Combiner and (closed := _closed_form(part)):
            return closed
        if kind is frozenset:  # of variables that have been met
            return frozenset(map(self._of, part))
        if kind is Function and part.buffers:
            return part, self._of(part.buffers)
        if names := _fields(kind):
            return kind, *[self._of(getattr(part, name)) for name in names]
        return part

    def _buffer(self, buffer: Buffer) -> Hashable:
        if buffer.kind == "constant":
            return buffer
        if buffer not in self._numbers:
            self.buffers.append(buffer)
            self._numbers[buffer] = len(self._entries)
            self._entries.append(_traits(buffer))
        return self._numbers[buffer]

    def _expression(self, root: Expr) -> Hashable:
        numbers, entries, stack = self._numbers, self._entries, [root]
        while stack:
            each = stack.pop()
            if each in numbers:
                continue
            args = tuple(map(numbers.get, each.args))
            if None in args:
                stack += each, *reversed(each.args)
                continue
            payload: Any = each.payload
            if type(payload) in (Buffer, Folding):
                payload = self._of(payload)
            elif each.op in _CALLS and each.function.buffers:
                payload = payload, self._of(each.function.buffers)
            numbers[each] = len(entries)
            entries.append((each.op, each.type, each.lo, each.hi, payload, args))
        return numbers[root]


_combiners: WeakKeyDictionary[Combiner, Hashable] = WeakKeyDictionary()


def _closed_form(combiner: Combiner) -> Hashable:
    """Of one that loads from no buffer, and so is the same wherever it stands. Many folds share it."""
    if combiner not in _combiners:
        form = Form(*[getattr(combiner, name) for name in _fields(Combiner)])
        _combiners[combiner] = None if form.buffers else form.key
    return _combiners[combiner]
