"""The private names of jax that hloom hooks into."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from typing import Any

# `jax.extend` has these too, but imports Pallas, which takes time and makes JAX forget its traces.
from jax._src.core import Jaxpr, jaxpr_as_fun
from jax._src.custom_partitioning import custom_partitioning_p
from jax._src.pjit import jit_p
from jax._src.random.threefry2x32 import threefry2x32_p
from jax._src.source_info_util import is_user_filename, register_exclusion

from hloom.formats.jaxlib import bytecode, parse_bytecode
from hloom.formats.jaxprs import Rules
from hloom.records import record

__all__ = [
    "Jaxpr", "custom_partitioning_p", "is_user_filename", "jaxpr_as_fun", "jit_p", "register_exclusion",
    "threefry2x32_p",
]  # fmt: skip


def replace_portable_rule(primitive: Any, rule: Callable[..., Any]) -> None:
    from jax._src.interpreters import mlir

    mlir._lowerings[primitive] = replace(mlir._lowerings[primitive], rule=rule)


def lower_with_rules(traced: Any, rules: Rules) -> Any:
    from jax._src.interpreters import mlir

    parameters: Any = mlir.LoweringParameters
    return traced.lower(_private_parameters=parameters(override_lowering_rules=rules))


def prefer_on_cpu(primitive: Any, rule: Callable[..., Any]) -> None:
    """Replaces the rule that the CPU would use. An exported program keeps it."""
    from jax._src.interpreters import mlir

    table = mlir._platform_specific_lowerings["cpu"]
    own = table.get(primitive) or mlir._lowerings[primitive]

    def either(ctx: Any, *operands: Any, **params: Any) -> Any:
        exports = ctx.module_context.lowering_parameters.for_export
        return (own.rule if exports else rule)(ctx, *operands, **params)

    table[primitive] = replace(own, rule=either)


@record
class Compilation:
    """What JAX asks XLA to compile."""

    backend: Any
    module: Any
    options: Any
    callbacks: list[Callable[..., Any]]
    devices: Any

    @property
    def runs_on_cpu(self) -> bool:
        from jaxlib import _jax

        return self.backend.platform == "cpu" and not isinstance(self.backend, _jax.CompileOnlyPyClient)

    @property
    def open_results(self) -> list[bool]:
        """For each result, whether the compiler may choose its sharding."""
        return list(self.options.executable_build_options.allow_spmd_sharding_propagation_to_output)

    @property
    def key(self) -> str:
        """What decides XLA's executable, besides the module."""
        from jax._src.lib import version_str

        return f"{version_str} {os.environ.get('XLA_FLAGS')} {self.options.SerializeAsString()!r}"

    def with_own(self, module: Any, context: Any) -> Compilation:
        """For a copy of that module in `context`. It shares no options either, so any thread may use it."""
        options = self.options.SerializeAsString()
        return _compilation(self.backend, bytecode(module), options, self.callbacks, self.devices, context)

    def compiled(self, callbacks: list[Any]) -> Any:
        from jax._src.compiler import backend_compile_and_load

        self.options.executable_build_options.use_shardy_partitioner = True
        return backend_compile_and_load(self.backend, self.module, self.devices, self.options, callbacks)

    def deserialized(self, executable: bytes, callbacks: list[Any]) -> Any:
        return self.backend.deserialize_executable(executable, self.devices, self.options, callbacks)

    def __reduce__(self) -> tuple[Any, ...]:
        options = self.options.SerializeAsString()
        return _compilation, (self.backend, bytecode(self.module), options, self.callbacks, [*self.devices])


def _compilation(
    backend: Any, module: bytes, options: bytes, callbacks: Any, devices: Any, context: Any = None
) -> Compilation:
    from jax._src.interpreters.mlir import make_ir_context
    from jaxlib import xla_client

    context = context or make_ir_context()
    parsed = parse_bytecode(module, context), xla_client.CompileOptions.ParseFromString(options)
    return Compilation(backend, *parsed, callbacks, xla_client.DeviceList(tuple(devices)))


def intercept_compilation(compile: Callable[[Compilation, Callable[[], Any]], Any]) -> None:
    """`compile` is given each request, and a function that leaves it to XLA."""
    from jax._src import compiler

    original = compiler.compile_or_get_cached
    signature = inspect.signature(original)
    names = "backend", "computation", "compile_options", "host_callbacks", "executable_devices"

    signature.bind_partial(**dict.fromkeys(names))  # fails now, if they have been renamed

    @wraps(original)
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        backend, module, options, callbacks, devices = (given[name] for name in names)
        request = Compilation(backend, module, options, list(callbacks), devices)
        return compile(request, lambda: original(*args, **kwargs))

    compiler.compile_or_get_cached = intercepted


def intercept_contexts(offered: Callable[[], Any | None]) -> None:
    """`offered` is asked first, whenever JAX wants an MLIR context."""
    from jax._src.interpreters import mlir

    original = mlir.make_ir_context
    mlir.make_ir_context = lambda: offered() or original()


def intercept_question(name: str, answer: Callable[[Any, Callable[[], Any]], Any]) -> None:
    """For a method of `Compiled`, `answer` is given XLA's executable and a function for JAX's answer."""
    from jax._src.interpreters.pxla import MeshExecutable

    original = getattr(MeshExecutable, name)
    setattr(MeshExecutable, name, lambda self: answer(self.xla_executable, partial(original, self)))


def intercept_serialization(recipe_for: Callable[[Any], tuple[Any, ...] | None]) -> None:
    """`recipe_for` may say, as `__reduce__` does, how to make an executable of XLA's anew."""
    from jax.experimental import serialize_executable
    from jaxlib import xla_client

    pickler: Any = serialize_executable._JaxPjrtPickler
    original = pickler.persistent_id

    def recipe(value: Any) -> Any:
        return recipe_for(value) if isinstance(value, xla_client.LoadedExecutable) else None

    pickler.persistent_id = lambda self, value: None if recipe(value) else original(self, value)
    pickler.reducer_override = lambda self, value: recipe(value) or NotImplemented


def intercept_parting(part: Callable[[Callable[[], None]], None]) -> None:
    """As Python exits, JAX waits for its other processes. `part` is given the function that does so."""
    from jax._src import distributed

    original: Callable[[], None] = distributed.shutdown
    distributed.shutdown = lambda: part(original) if distributed.is_initialized() else original()


def intercept_indexing(take: Callable[..., Any]) -> None:
    """`take` is given JAX's function for `x[i]` and `x.at[i].get()`, and its arguments."""
    from jax._src.numpy import indexing

    indexing.rewriting_take = partial(take, indexing.rewriting_take)


def forget_effects() -> None:
    """JAX would raise a call's failure once more at the next `effects_barrier`, or as Python exits."""
    from jax._src.dispatch import runtime_tokens

    runtime_tokens.clear()  # type: ignore[no-untyped-call]


def flushes_subnormals() -> bool:
    from jax._src import config

    setting = getattr(config, "cpu_flush_subnormals", None)
    return setting is None or bool(setting.value)


def lowers_for_shardy() -> bool:
    """Older versions of jax have a setting against it, which newer ones ignore."""
    from jax._src.compiler import get_compile_options

    return bool(get_compile_options(1, 1).executable_build_options.use_shardy_partitioner)


def ir_type(ctx: Any, aval: Any) -> Any:
    from jax._src.interpreters import mlir

    convert: Any = mlir.aval_to_ir_type
    return convert(ctx.module_context, aval) if convert.__code__.co_argcount > 1 else convert(aval)


def with_sharding_of(ctx: Any, value: Any, aval: Any) -> Any:
    """Constrained to the sharding in its type, if its mesh has explicit axes."""
    from jax._src.interpreters import mlir

    constrain: Any = mlir.lower_with_sharding_in_types
    return constrain(ctx, value, aval)


def key_data(keys: Any) -> Any:
    """`jax.random.key_data`, which also works during a trace."""
    return keys._base_array


def with_fast_dispatch(compiled: Any) -> Any:
    """Lets a `jax.stages.Compiled` with host callbacks dispatch from C++, as a `jax.jit` function does."""
    compiled._executable.unsafe_call.has_host_callbacks = False
    return compiled
