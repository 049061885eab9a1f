"""`hloom.jit` and its stages.

The function is wrapped in `jax.jit` twice. The inner call carries the function's jaxpr and a mark in its
name; `hloom.jax.rules` lowers it to one FFI call. The outer one lends its C++ dispatch, its cache of
signatures and its handling of pytrees and donation, and holds nothing else for XLA to compute.
"""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack, overload

import jax

from hloom.errors import InvalidError, UnsupportedError
from hloom.formats.jaxlib import xla_computation
from hloom.jax import answers, handler, hooks, rules
from hloom.jax.specialization import Specialization
from hloom.jax.wrappers import wrapped

if TYPE_CHECKING:
    from hloom.ir import Module
    from hloom.runtime.executable import Executable

hooks.register_exclusion(__file__)  # so that no instruction is traced back to this file


class JitOptions(TypedDict, total=False):
    static_argnums: int | Sequence[int] | None
    static_argnames: str | Iterable[str] | None
    donate_argnums: int | Sequence[int] | None
    donate_argnames: str | Iterable[str] | None
    in_shardings: Any
    out_shardings: Any
    keep_unused: bool
    backend: Literal["cpu"] | None
    check_bounds: bool | Literal["reads"]


# Options of `jax.jit` that hloom lacks, each with the values that ask for nothing.
_LACKING: dict[str, tuple[object, ...]] = {
    "compiler_options": (None, {}),
    "device": (None,),
    "inline": (False,),
}


@overload
def jit(function: Callable[..., Any], /, **options: Unpack[JitOptions]) -> Jitted: ...
@overload
def jit(**options: Unpack[JitOptions]) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Like `jax.jit`, but the function and all its transformations are compiled by hloom.

    `check_bounds=True` makes an out-of-range gather, scatter or dynamic slice raise, and
    `check_bounds="reads"` leaves writes unchecked. The other options are those of `jax.jit`.
    """
    for name in options.keys() - JitOptions.__annotations__:
        if name not in _LACKING:
            known = ", ".join(JitOptions.__annotations__)
            raise InvalidError(f"hloom.jit has no option {name!r}; its options are {known}")
        _refuse_lacking(name, options.pop(name))
    if options.get("backend") not in (None, "cpu"):
        raise UnsupportedError(f"hloom.jit lacks the option 'backend' of jax.jit for {options['backend']!r}")
    if function is None:
        return functools.partial(jit, **options)
    if not callable(function):
        raise InvalidError(f"hloom.jit needs a function, but got {function!r}")
    return Jitted(function, options)


def _refuse_lacking(name: str, value: object) -> None:
    if value not in _LACKING[name]:
        raise UnsupportedError(f"hloom.jit lacks the option {name!r} of jax.jit")


class Jitted:
    """A function that hloom compiles for each signature with which it is called."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options
        options = {key: tuple(v) if isinstance(v, Iterator) else v for key, v in options.items()}
        self._inner, self._dispatch = wrapped(function, options)
        self._waits = bool(options.get("check_bounds"))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            results = self._dispatch(*args, **kwargs)
            return _checked(results) if self._waits else results
        except handler.XLA_ERRORS as error:
            handler.reraise(error)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        # A decorated function has given its name away, so it cannot be pickled by that name; we can.
        module: Any = sys.modules.get(self.__module__)
        name = getattr(self, "__qualname__", "")
        if functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module) is self:
            return name
        return Jitted, (self._function, self._options)

    def __repr__(self) -> str:
        return f"<hloom.jit of {self._function!r}>"

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        """JAX's own `Traced`, for tools that take a jitted function, such as `jax.export`."""
        return self._dispatch.trace(*args, **kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> Lowered:
        """Traces and lowers the function for these arguments, or for their shapes, without compiling."""
        return Lowered(self.trace(*args, **kwargs))

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """The shapes and types of the results."""
        return self._dispatch.eval_shape(*args, **kwargs)

    def clear_cache(self) -> None:
        """Forgets every trace and executable of this function. The disk cache keeps its entries."""
        self._inner.clear_cache()
        self._dispatch.clear_cache()


def _checked(results: Any) -> Any:
    """On several devices, or after its arguments, a call fails only when its results are awaited."""
    try:
        for leaf in jax.tree.leaves(results):
            if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer):
                leaf.block_until_ready()
    except handler.XLA_ERRORS:
        hooks.forget_effects()
        raise
    return results


class Lowered:
    """A function at one signature, traced but not compiled."""

    def __init__(self, traced: jax.stages.Traced) -> None:
        self._call, self._program = rules.lower_without_compiling(traced)
        self.args_info, self.out_info = self._call.args_info, self._call.out_info
        self.in_tree, self.out_tree = self._call.in_tree, self._call.out_tree

    @property
    def module(self) -> Module:
        """The program. Unused arguments are left out, and large closed-over arrays are parameters."""
        return self._program.module

    def as_text(self, dialect: Literal["stablehlo", "hlo"] | None = None, *, debug_info: bool = False) -> str:
        if dialect == "hlo":
            return str(self.module)
        return str(self.compiler_ir(dialect).operation.get_asm(enable_debug_info=debug_info))

    def compiler_ir(self, dialect: Literal["stablehlo", "hlo"] | None = None) -> Any:
        """As under `jax.jit`: an MLIR module, or for `hlo` an `XlaComputation`."""
        if dialect not in (None, "stablehlo", "hlo"):
            raise InvalidError(f"dialect is {dialect!r}, but must be 'stablehlo' or 'hlo'")
        return xla_computation(self._program.mlir) if dialect == "hlo" else self._program.mlir

    def cost_analysis(self) -> dict[str, float]:
        return answers.cost_analysis(self.module)

    def compile(self, compiler_options: dict[str, Any] | None = None) -> Compiled:
        _refuse_lacking("compiler_options", compiler_options)
        return Compiled(self._call, self._program)


class Compiled:
    """A function at one signature, compiled. It takes the function's arguments without the static ones.

    It also has all that `jax.stages.Compiled` has, such as `cost_analysis` and `output_shardings`.
    """

    def __init__(self, call: jax.stages.Lowered, program: Specialization) -> None:
        self.executable: Executable = program.load()
        self._call, self._waits = call, program.checks_bounds

    @functools.cached_property
    def _dispatch(self) -> Any:
        return hooks.with_fast_dispatch(self._call.compile())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"'Compiled' object has no attribute {name!r}")
        return getattr(self._dispatch, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            results = self._dispatch(*args, **kwargs)
            return _checked(results) if self._waits else results
        except handler.XLA_ERRORS as error:
            handler.reraise(error)
