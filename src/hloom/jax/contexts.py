"""MLIR contexts. Each weighs a megabyte, only grows, and lives as long as any module in it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from hloom.formats.jaxlib import new_context
from hloom.jax import hooks

_MOST_LOANS = 64
_idle: list[tuple[Any, int]] = []
_shared: ContextVar[Any] = ContextVar("hloom_context", default=None)
hooks.intercept_contexts(_shared.get)


@contextmanager
def lent() -> Iterator[Any]:
    """One that nobody else uses meanwhile. Passes load dialects, so two threads may not run them in one."""
    try:
        context, loans = _idle.pop()
    except IndexError:
        context, loans = new_context(), 0
    yield context
    if loans < _MOST_LOANS:
        _idle.append((context, loans + 1))


@contextmanager
def lowering_in(context: Any) -> Iterator[None]:
    """Has JAX make its modules in a context that it keeps anyway."""
    before = _shared.set(context)
    try:
        yield
    finally:
        _shared.reset(before)
