"""JAX's Threefry hash as plain arithmetic, which fuses. JAX's rule for a CPU is a loop over whole arrays.

Its rule for other platforms would do, but traces the 20 rounds anew for each shape.
"""

from __future__ import annotations

from functools import cache
from typing import Any

from jax.interpreters import mlir

from hloom.formats.jaxlib import func, ir, stablehlo
from hloom.jax import hooks
from hloom.ops.random import threefry_block


def lower_threefry(ctx: mlir.LoweringRuleContext, *operands: Any) -> list[Any]:
    """As the call of a function, which the passes keep whole."""
    type = hooks.ir_type(ctx, ctx.avals_out[0])
    words = [
        x if x.type == type else stablehlo.broadcast_in_dim(type, x, [*range(x.type.rank)]) for x in operands
    ]
    results = func.CallOp(_function(ctx.module_context, type), words).results
    return [hooks.with_sharding_of(ctx, value, aval) for value, aval in zip(results, ctx.avals_out)]


def _function(context: mlir.ModuleContext, type: Any) -> Any:
    @cache
    def number(value: int) -> Any:
        element = ir.IntegerAttr.get(type.element_type, value)
        return stablehlo.constant(ir.DenseElementsAttr.get_splat(type, element))

    def apply(function: str, *given: Any) -> Any:
        values = [number(each) if isinstance(each, int) else each for each in given]
        return ir.Operation.create(f"stablehlo.{function.replace('-', '_')}", [type], values).result

    function = func.FuncOp("threefry2x32", ([type] * 4, [type] * 2), visibility="private", ip=context.ip)
    context.symbol_table.insert(function)
    with ir.InsertionPoint(function.add_entry_block()):
        words = list(function.arguments)
        func.ReturnOp(threefry_block(apply, words[:2], words[2:]))
    return function
