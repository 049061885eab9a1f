"""JAX's own lowering of jaxprs to StableHLO, through its private names. It never computes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

from hloom.formats.jaxlib import bytecode
from hloom.ir import ElementType, Shape
from hloom.records import record

Rules = tuple[tuple[Any, Callable[..., Any]], ...]
"""Lowering rules by primitive, which replace JAX's for one module."""


def portable_rule(primitive: Any) -> Callable[..., Any]:
    """The lowering rule for platforms that have none of their own."""
    from jax._src.interpreters import mlir

    return mlir._lowerings[primitive].rule


def lowered_function(name: str, shape: Shape, working: ElementType) -> bytes:
    """A unary function of `jax.lax`, computed in the `working` type without jaxlib's kernels, as bytecode."""
    import jax

    def function(x: Any) -> Any:
        return getattr(jax.lax, name)(x.astype(working.dtype)).astype(x.dtype)

    primitive, no_mesh = getattr(jax.lax, f"{name}_p"), jax.sharding.AbstractMesh((), ())
    with jax.enable_x64(working is ElementType.F64), jax.sharding.use_abstract_mesh(no_mesh):
        jaxpr = jax.make_jaxpr(function)(cast(Any, jax.ShapeDtypeStruct)(shape.dims, shape.type.dtype))
        lowered, _ = lower_jaxpr(name, jaxpr, ((primitive, portable_rule(primitive)),), backend=False)
    return bytecode(lowered.module)


def hoisted_constants(jaxpr: Any) -> list[tuple[Any, Any]]:
    """The closed-over arrays that JAX passes as leading arguments, with their abstract values."""
    from jax._src import core

    return list(core.jaxpr_const_args(jaxpr.jaxpr))


@record
class Devices:
    """Where a function runs: JAX's axis context, and the shardings that are given, or None for each other."""

    context: Any
    arguments: list[Any]
    results: list[Any]


def device_count(axis_context: Any) -> int:
    return int(
        axis_context.mesh.size if hasattr(axis_context, "mesh") else getattr(axis_context, "num_devices", 1)
    )


def lower_jaxpr(
    name: str,
    jaxpr: Any,
    rules: Rules,
    devices: Devices | None = None,
    *,
    backend: bool = True,
    assigned: Any = None,
) -> tuple[Any, tuple[Any, ...]]:
    """JAX's `LoweringResult`, by default for one device, and the ordered effects that it takes tokens for."""
    from jax._src import effects, sharding_impls, xla_bridge
    from jax._src.interpreters import mlir

    lower, parameters = cast(Any, mlir.lower_jaxpr_to_module), cast(Any, mlir.LoweringParameters)
    ordered = tuple(effects.ordered_effects.filter_in(jaxpr.effects))
    hoisted = [aval for _, aval in hoisted_constants(jaxpr)]
    newer = {"out_avals": jaxpr.out_avals} if "out_avals" in lower.__code__.co_varnames else {}
    result = lower(
        name,
        jaxpr,
        num_const_args=len(hoisted),
        in_avals=[*hoisted, *jaxpr.in_avals],
        ordered_effects=list(ordered),
        platforms=("cpu",),
        backend=xla_bridge.get_backend("cpu") if backend else None,  # starting it fixes JAX's devices
        axis_context=devices.context if devices else sharding_impls.ShardingContext(1, assigned),
        num_partitions=device_count(devices.context) if devices else 1,
        arg_shardings=devices and [None] * len(hoisted) + devices.arguments,
        result_shardings=devices and devices.results,
        donated_args=[False] * (len(hoisted) + len(jaxpr.in_avals)),
        lowering_parameters=parameters(override_lowering_rules=rules, hoist_constants_as_args=bool(hoisted)),
        **newer,
    )
    return result, ordered
