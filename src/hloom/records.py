"""Frozen dataclasses that are quick to define and to make.

`dataclass(frozen=True)` compiles six methods for each class, and sets each field by a call. A record compiles
only `__init__`, and leaves it to the type checker to refuse changes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform, overload

T = TypeVar("T")


@overload
def record(kind: type[T], /) -> type[T]: ...
@overload
def record(
    *, eq: bool = True, slots: bool = False, kw_only: bool = False
) -> Callable[[type[T]], type[T]]: ...
@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record(kind: Any = None, /, *, eq: bool = True, **options: bool) -> Any:
    if kind is None:
        return partial(record, eq=eq, **options)
    kind = dataclass(kind, eq=False, repr=False, **options)
    if "__repr__" not in vars(kind):
        kind.__repr__ = _repr
    if eq:
        _compare_by_fields(kind)
    return kind


def _repr(self: Any) -> str:
    shown = (f"{each.name}={getattr(self, each.name)!r}" for each in fields(self) if each.repr)
    return f"{type(self).__qualname__}({', '.join(shown)})"


def _compare_by_fields(kind: Any) -> None:
    key = attrgetter("__class__", *(each.name for each in fields(kind) if each.compare))

    def equals(self: Any, other: object) -> Any:
        if other.__class__ is not self.__class__:
            return NotImplemented
        return self is other or key(self) == key(other)

    kind.__eq__, kind.__hash__ = equals, lambda self: hash(key(self))
