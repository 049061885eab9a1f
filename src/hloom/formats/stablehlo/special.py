"""CHLO's functions as plain StableHLO, no less accurate than what `hloom.jit` compiles for them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from hloom.errors import UnsupportedError
from hloom.formats import jaxlib, jaxprs
from hloom.formats.jaxlib import ir
from hloom.formats.stablehlo.values import shape_of
from hloom.ir import ElementType, Shape

BY_JAX = frozenset(f"chlo.{name}" for name in ("lgamma", "digamma", "erfc", "erf_inv", "bessel_i1e"))
"""JAX may have better formulas for these than jaxlib's decompositions."""
_NATIVE = frozenset(f"chlo.{name}" for name in ("acos", "acosh", "asin", "asinh", "atanh", "sinh"))
"""Not `cosh`, for which StableHLO's own tests expect the rounding of the decomposition."""
_CANCELLING = ("chlo.lgamma", "chlo.digamma")
"""Their decompositions lose most digits near a zero, so narrower types are computed in `f64`."""
_JAX_TYPES = (ElementType.BF16, ElementType.F16, ElementType.F32, ElementType.F64)


def is_native(name: str, results: Sequence[Shape]) -> bool:
    """Whether HLO's op of that name is shorter than the decomposition, and at least as accurate."""
    return name in _NATIVE and results[0].type in _JAX_TYPES


def decomposed(op: Any, name: str | None) -> Any:
    """A module whose `main` does what `op` does, or the CHLO op `name` that it stands for."""
    inputs, function = [x.type for x in op.operands], name or op.name
    shapes = list(map(shape_of, inputs))
    if function in BY_JAX and len(shapes) == 1 and shapes[0].type in _JAX_TYPES:
        module = _by_jax(function, shapes[0], op.context)
    else:
        module = _alone(op, name)
    with jaxlib.reporting("jaxlib cannot decompose it", UnsupportedError):
        jaxlib.run_passes(module, "func.func(chlo-legalize-to-stablehlo)")
    if _holds_chlo(module):
        raise UnsupportedError(f"jaxlib cannot decompose it for {', '.join(map(str, inputs))}")
    return module


def _by_jax(name: str, shape: Shape, context: Any) -> Any:
    lowered = partial(jaxprs.lowered_function, name.removeprefix("chlo."), shape)
    module = jaxlib.parse_bytecode(lowered(shape.type), context)
    if name in _CANCELLING and _holds_chlo(module):  # an older JAX
        return jaxlib.parse_bytecode(lowered(ElementType.F64), context)
    return module


def _holds_chlo(module: Any) -> bool:
    blocks = (function.regions[0].blocks[0] for function in module.body.operations)
    return any(view.operation.name.startswith("chlo.") for block in blocks for view in block.operations)


def _alone(op: Any, name: str | None) -> Any:
    with op.context, ir.Location.unknown():
        inputs, outputs = [x.type for x in op.operands], [x.type for x in op.results]
        module, signature = ir.Module.create(), ir.TypeAttr.get(ir.FunctionType.get(inputs, outputs))
        header = {"sym_name": ir.StringAttr.get("main"), "function_type": signature}
        function = ir.Operation.create(
            "func.func", attributes=header, regions=1, ip=ir.InsertionPoint(module.body)
        )
        block = function.regions[0].blocks.append(*inputs)
        with ir.InsertionPoint(block):
            inner = ir.Operation.create(name, outputs, list(block.arguments)) if name else op.clone()
            for position, argument in enumerate(block.arguments):
                inner.operands[position] = argument
            ir.Operation.create("func.return", operands=list(inner.results))
    return module
