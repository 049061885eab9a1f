"""The two `jax.jit` wrappers of a function, kept while it lives, so that wrapping it again costs no trace."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax

from hloom.jax import hooks, rules

hooks.register_exclusion(__file__)  # so that no instruction is traced back to these wrappers

Function = Callable[..., Any]
_known: dict[int, dict[Hashable, Any]] = {}
"""By the function's identity, and then by options or by marked name. All hold the function weakly."""


def wrapped(function: Function, options: dict[str, Any]) -> tuple[Any, Any]:
    """The marked `jit` of the function, and the plain one around that. The caller keeps the function."""
    leaves, structure = jax.tree.flatten(options)
    key = structure, *((type(leaf), leaf) for leaf in leaves)
    try:
        weak, _ = weakref.proxy(function), hash(key)
    except TypeError:
        return _wrap(function, options, {})
    if id(function) not in _known:
        _known[id(function)] = {}
        weakref.finalize(function, _known.pop, id(function), None).atexit = False
    known = _known[id(function)]
    pair: tuple[Any, Any] = known.get(key) or known.setdefault(key, _wrap(weak, options, known))
    return pair


def _wrap(function: Function, options: dict[str, Any], known: dict[Hashable, Any]) -> tuple[Any, Any]:
    options, name = dict(options), getattr(function, "__name__", function.__class__.__name__)
    marked = rules.mark(name, options.pop("check_bounds", False))
    pins = options.pop("backend", None) == "cpu" and jax.default_backend() != "cpu"
    # JAX keeps traces by function, so other options must wrap the same one.
    inner = jax.jit(known.setdefault(marked, _renamed(function, function, marked)), **options)
    return inner, jax.jit(_renamed(inner, function, name), **options, backend="cpu" if pins else None)


def _renamed(function: Function, model: Function, name: str) -> Function:
    """`function`, under this name and with the signature and source position of `model`."""

    @functools.wraps(model, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    call.__name__ = name
    return call
