"""From a jaxpr to StableHLO, with large closed-over arrays as parameters."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import jax
import numpy as np
from jax import lax
from jax.interpreters import mlir

from hloom.formats import jaxprs
from hloom.formats.jaxlib import ir, stablehlo
from hloom.ir import Array
from hloom.jax import hooks, intended
from hloom.jax.constants import EMBEDDED_BYTES, make_parameters
from hloom.jax.hooks import custom_partitioning_p, jaxpr_as_fun, jit_p, threefry2x32_p
from hloom.jax.threefry import lower_threefry
from hloom.records import record

_PLACEHOLDER = "hloom_closed_over"


def _unpartitioned(ctx: mlir.LoweringRuleContext, *operands: Any, call: Any, **_: Any) -> Any:
    """The rules of `custom_partitioning` are for XLA's partitioner. hloom's splits the function itself."""
    return mlir.lower_fun(jaxpr_as_fun(call), multiple_results=True)(ctx, *operands)


PORTABLE: jaxprs.Rules = (
    (threefry2x32_p, lower_threefry),
    (custom_partitioning_p, _unpartitioned),
)


@record
class Lowering:
    module: Any
    """In MLIR. It takes and returns a token for each of `ordered_effects`, before all else."""
    ordered_effects: tuple[Any, ...]
    has_effects: bool
    first_argument: int
    """The position of the function's own first argument among the parameters."""
    bound: dict[int, Array]
    """The parameters that hold closed-over arrays, by position. The caller passes the others, in order."""
    callbacks: list[Callable[..., Any]]
    keepalive: list[object]


Rule = Callable[..., Any]


def lower(
    name: str,
    jaxpr: Any,
    jax_rule: Rule,
    own_rule: Callable[[str], Rule | None],
    devices: jaxprs.Devices | None,
    checks_bounds: bool,
    assigned: Any = None,
) -> Lowering:
    """A nested `jit` call becomes a function of the module, unless `own_rule` has a rule for its name.

    `assigned` holds the device of a program for one, where JAX has said which.
    """
    jaxpr = intended.with_scopes(jaxpr) if checks_bounds else jaxpr
    hoisted = jaxprs.hoisted_constants(jaxpr)
    held: list[Any] = []

    def hide(closed: Any) -> Any:
        # Unless JAX hoists them itself, which is a setting, it would copy the arrays into the module.
        if hoisted or not any(map(_is_large, closed.consts)):
            return closed
        return closed.replace(consts=[_Held(c, held) if _is_large(c) else c for c in closed.consts])

    def nested(ctx: mlir.LoweringRuleContext, *operands: Any, jaxpr: Any, **params: Any) -> Any:
        if rule := own_rule(params["name"]):
            return rule(ctx, *operands, jaxpr=jaxpr, **params)
        return jax_rule(ctx, *operands, jaxpr=hide(jaxpr), **params)

    rules: jaxprs.Rules = ((jit_p, nested), *PORTABLE)
    if checks_bounds:
        rules += ((lax.gather_p, _gather_for_checks),)
    result, effects = jaxprs.lower_jaxpr(name, hide(jaxpr), rules, devices, assigned=assigned)
    module, bound = result.module, {}
    with module.context, ir.Location.unknown():
        if checks_bounds:
            intended.mark_accesses(module)
        for position, (value, aval) in enumerate(hoisted, len(effects)):
            bound[position] = snapshot(value)
            if not _is_large(value):
                entry = ir.SymbolTable(module.operation)["main"].entry_block
                with ir.InsertionPoint.at_block_begin(entry):
                    entry.arguments[position].replace_all_uses_with(mlir.ir_constant(value, aval=aval))
        if held:
            bound = {
                position: snapshot(held[i]) for i, position in make_parameters(module, _held_number).items()
            }
    first = len(effects) + len(hoisted)
    return Lowering(
        module,
        effects,
        bool(jaxpr.effects),
        first,
        bound,
        list(result.host_callbacks),
        list(result.keepalive or ()),
    )


def _gather_for_checks(ctx: mlir.LoweringRuleContext, operand: Any, indices: Any, **params: Any) -> Any:
    """JAX leaves `mode="clip"` to the gather's own clamping, which a bounds check would report."""
    if params["mode"] == lax.GatherScatterMode.CLIP:
        source, starts = cast(Any, ctx.avals_in)
        room = np.subtract(source.shape, params["slice_sizes"])[
            list(params["dimension_numbers"].start_index_map)
        ]
        last = np.array([min(int(n), np.iinfo(starts.dtype).max) for n in room], starts.dtype)
        clip = mlir.lower_fun(
            lambda x: jax.numpy.clip(x, 0, lax.broadcast(last, x.shape[:-1])), multiple_results=False
        )
        (indices,) = clip(replace(ctx, primitive=None, avals_in=[starts], avals_out=[starts]), indices)
    return jaxprs.portable_rule(lax.gather_p)(ctx, operand, indices, **params)


def _is_large(value: Any) -> bool:
    return getattr(value, "nbytes", 0) > EMBEDDED_BYTES


def snapshot(value: Any) -> Array:
    """The elements as they are now. A JAX array cannot change, so its memory is shared."""
    if not isinstance(value, jax.Array):
        return np.array(value, jax.dtypes.canonicalize_dtype(value.dtype), order="C")
    return np.asarray(_data_of(value), order="C")


def _data_of(value: Any) -> Any:
    return hooks.key_data(value) if jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key) else value


class _Held:
    """Stands in a jaxpr for a large array, and lowers to a placeholder that holds its place in `held`."""

    def __init__(self, value: Any, held: list[Any]) -> None:
        self.number = next((i for i, known in enumerate(held) if known is value), len(held))
        held[self.number : self.number + 1] = [value]
        data = _data_of(value)
        self.shape, self.dtype = data.shape, jax.dtypes.canonicalize_dtype(data.dtype)

    def lower(self) -> Any:
        type = ir.RankedTensorType.get(self.shape, mlir.dtype_to_ir_type(self.dtype))
        call = stablehlo.CustomCallOp([type], [], _PLACEHOLDER)
        call.attributes[_PLACEHOLDER] = mlir.ir_attribute(self.number)
        return call.result


mlir.register_constant_handler(_Held, lambda val, aval: val.lower())


def _held_number(op: Any) -> int | None:
    return op.attributes[_PLACEHOLDER].value if _PLACEHOLDER in op.attributes else None
