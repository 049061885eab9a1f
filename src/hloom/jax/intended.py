"""Exempts from bounds checks the accesses that are meant to go out of range.

Those are reads with `mode="clip"`, and the accesses inside JAX's own functions: `nonzero(size=)`, for one,
has a scatter drop its padding. In StableHLO they look like any other, so they are found by the Python stack
under which each was traced.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from functools import cache
from types import CodeType
from typing import Any

import jax
from jax import lax

from hloom.backend.objects import once
from hloom.formats.jaxlib import ir
from hloom.jax import hooks
from hloom.ops.custom import UNCHECKED

hooks.register_exclusion(__file__)

_JAX = os.path.dirname(jax.__file__) + os.sep
_OWN_FUNCTIONS = re.compile(
    r"_src/numpy/(?!indexing|array_methods|ufunc_api)|_src/numpy/indexing.py:place$"
    r"|_src/(scipy|random|image|third_party)|experimental/sparse"
)
"""The files and functions of JAX's library, but for those that index where the user says."""
_ACCESS = re.compile(r"gather|scatter.*|dynamic_(update_)?slice")


def _clipped(take: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Its frame on the stack is the only trace of the mode, where JAX reads with a dynamic slice."""
    return take(*args, **kwargs)


@once
def note_clipped_reads() -> None:
    def take(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("mode") in ("clip", lax.GatherScatterMode.CLIP):
            return _clipped(original, *args, **kwargs)
        return original(*args, **kwargs)

    hooks.intercept_indexing(take)


def _callers(equation: Any) -> Iterator[CodeType]:
    """From the innermost up to the user's. Frames beyond the start of a trace are of whoever called first."""
    traceback = equation.source_info.traceback
    for code in traceback.raw_frames()[0] if traceback else ():
        if code.co_filename.startswith(_JAX) and code.co_name.startswith("trace_to_jaxpr"):
            return
        yield code
        if hooks.is_user_filename(code.co_filename):
            return


def _is_intended(equation: Any, inherited: bool) -> bool:
    for code in _callers(equation):
        file = code.co_filename
        is_own = file.startswith(_JAX) and _OWN_FUNCTIONS.match(f"{file}:{code.co_name}", len(_JAX))
        if is_own or code is _clipped.__code__:
            return True
        if hooks.is_user_filename(file):
            return False
    return inherited


def _is_batched_slice(equation: Any) -> bool:
    """`vmap` makes a gather of a dynamic slice, in the mode `clip`, which nobody asked for."""
    names = (code.co_name for code in _callers(equation) if code.co_filename.startswith(_JAX))
    return equation.primitive is lax.gather_p and any("dynamic_slice" in name for name in names)


def _is_open(value: Any) -> bool:
    return isinstance(value, hooks.Jaxpr)


def _holds_jaxpr(value: Any) -> bool:
    return any(map(_holds_jaxpr, value)) if type(value) is tuple else _is_open(getattr(value, "jaxpr", value))


def with_scopes(jaxpr: Any) -> Any:
    """The same jaxpr, with each such access in a named scope, which its location in StableHLO will show."""

    @cache
    def visit(value: Any, inherited: bool) -> Any:
        if not _is_open(value):
            return value.replace(jaxpr=visit(value.jaxpr, inherited))
        return value.replace(eqns=[rewrite(each, _is_intended(each, inherited)) for each in value.eqns])

    def inside(value: Any, inherited: bool) -> Any:
        if type(value) is tuple:
            return tuple(inside(each, inherited) for each in value)
        return visit(value, inherited) if _holds_jaxpr(value) else value

    def rewrite(equation: Any, is_intended: bool) -> Any:
        source = equation.source_info
        if not _ACCESS.fullmatch(equation.primitive.name) and _holds_jaxpr((*equation.params.values(),)):
            return equation.replace(params={k: inside(v, is_intended) for k, v in equation.params.items()})
        if is_intended:  # any primitive may be lowered to accesses, as those of sparse arrays are
            return equation.replace(
                source_info=source.replace(name_stack=source.name_stack.extend(UNCHECKED))
            )
        if _is_batched_slice(equation):
            return equation.replace(
                params=equation.params | {"mode": lax.GatherScatterMode.PROMISE_IN_BOUNDS}
            )
        return equation

    return visit(jaxpr, False)


def mark_accesses(module: Any) -> None:
    """Turns the scopes into attributes."""

    def visit(op: Any) -> Any:
        if _ACCESS.fullmatch(op.name.removeprefix("stablehlo.")) and UNCHECKED in str(op.location):
            op.attributes["mhlo.frontend_attributes"] = ir.DictAttr.get(
                {UNCHECKED: ir.StringAttr.get("true")}
            )
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
