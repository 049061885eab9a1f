"""Turns a module's large arrays into parameters, so that they cost no compile time and reach no cache."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from hloom.formats.jaxlib import func, ir, sdy
from hloom.formats.stablehlo.values import constant_of, shape_of
from hloom.ir import Array, post_order

EMBEDDED_BYTES = 4096
"""An array up to this size stays a constant, which the compiler can fold and unroll."""
_WIDEST_ELEMENT = 16
_MANUAL = "sdy.manual_computation"

Numbering = Callable[[Any], int | None]
"""The number of the array that an op stands for, or None for an op that stays."""


def without_large_constants(module: Any) -> tuple[Any, dict[int, Array], str]:
    """The module, or a copy with more parameters; their values by position; and its text."""
    text = module.operation.get_asm(
        large_elements_limit=EMBEDDED_BYTES // _WIDEST_ELEMENT, assume_verified=True
    )
    if "__elided__" not in text:
        return module, {}, text
    copy = copy_of(module)
    numbers: dict[Any, int] = {}
    arrays: list[Array] = []

    def number_of(op: Any) -> int | None:
        if op.name != "stablehlo.constant":
            return None
        shape = shape_of(op.result.type)
        if shape.bytes <= EMBEDDED_BYTES or getattr(value := _value_of(op), "is_splat", False):
            return None
        if value not in numbers:
            array = constant_of(op, shape)
            if array is None or array.shape != shape.dims:
                return None
            numbers[value] = len(arrays)
            arrays.append(array)
        return numbers[value]

    with module.context, ir.Location.unknown():
        bound = {position: arrays[n] for n, position in make_parameters(copy, number_of).items()}
    return copy, bound, copy.operation.get_asm()


def _value_of(constant: Any) -> Any:
    """Its attribute, which equal constants share. jaxlib 0.10.2 cannot give a complex one to Python."""
    try:
        return constant.attributes["value"]
    except TypeError:
        return constant


def copy_of(module: Any, only: str | None = None) -> Any:
    """A module with the same attributes, and all its top-level ops or those of one name."""
    copy = ir.Module.create(ir.Location.unknown(module.context))
    for name in module.operation.attributes:
        copy.operation.attributes[name] = module.operation.attributes[name]
    for view in module.body.operations:
        if only in (None, view.operation.name):
            view.operation.clone(ir.InsertionPoint(copy.body))
    return copy


def make_parameters(module: Any, number_of: Numbering) -> dict[int, int]:
    """Passes arrays down from `main` to the ops that stand for them. Gives each number's position there."""
    symbols = ir.SymbolTable(module.operation)
    needs: dict[str, dict[int, Any]] = {}

    @cache
    def sites(name: str) -> list[Any]:
        found = []

        def visit(op: Any) -> Any:
            if _callee(op) or number_of(op) is not None:
                found.append(op)
            return ir.WalkResult.ADVANCE

        symbols[name].operation.walk(visit)
        return found

    for name in post_order(["main"], lambda name: [*filter(None, map(_callee, sites(name)))]):
        needs[name] = _pass_down(symbols[name], sites(name), needs, number_of)
    return {number: parameter.arg_number for number, parameter in needs["main"].items()}


def _callee(op: Any) -> str | None:
    key = {"func.call": "callee", "stablehlo.composite": "decomposition"}.get(op.name)
    return op.attributes[key].value if key else None


def _pass_down(
    function: Any, sites: list[Any], needs: dict[str, dict[int, Any]], number_of: Numbering
) -> dict[int, Any]:
    """Adds a parameter for each array that the function or its callees need, and returns them by number."""
    entry, added = function.entry_block, {}

    def parameter(site: Any, number: int, type: Any) -> Any:
        if number not in added:
            added[number] = entry.add_argument(type, ir.Location.unknown())
        return _seen_from(site, added[number])

    for site in sites:
        if (number := number_of(site)) is not None:
            values = [parameter(site, number, site.result.type)]
        elif (callee := _callee(site)) and needs[callee]:
            extra = [parameter(site, number, value.type) for number, value in needs[callee].items()]
            with ir.InsertionPoint(site), site.location:
                types = [result.type for result in site.results]
                values = func.CallOp(types, callee, [*site.operands, *extra]).results
        else:
            continue
        for result, value in zip(site.results, values):
            result.replace_all_uses_with(value)
        site.erase()
    types = [value.type for value in entry.arguments]
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(types, function.type.results))
    if "arg_attrs" in function.attributes:
        function.arg_attrs = [*function.arg_attrs, *[ir.DictAttr.get({})] * len(added)]
    return added


def _seen_from(site: Any, value: Any) -> Any:
    """A manual region sees nothing outside itself, so each one around `site` gets a replicated operand."""
    region = site.parent
    while region.name not in (_MANUAL, "func.func"):
        region = region.parent
    if region.name != _MANUAL:
        return value
    given, wanted = (
        sdy.TensorShardingPerValueAttr(region.attributes[key]).shardings
        for key in ("in_shardings", "out_shardings")
    )
    if not given and not wanted:  # nothing names its mesh
        return value
    mesh = sdy.TensorShardingAttr([*given, *wanted][0]).mesh_or_ref
    replicated = ir.Attribute.parse(
        f"#sdy.sharding<{_mesh_text(mesh)}, [{', '.join(['{}'] * value.type.rank)}]>"
    )
    attributes = {name: region.attributes[name] for name in region.attributes}
    attributes["in_shardings"] = sdy.TensorShardingPerValueAttr.get([*given, replicated])
    wider = ir.Operation.create(
        _MANUAL,
        [result.type for result in region.results],
        [*region.operands, _seen_from(region, value)],
        attributes,
        regions=1,
        loc=region.location,
        ip=ir.InsertionPoint(region),
    )
    block = region.regions[0].blocks[0]
    block.append_to(wider.regions[0])
    for old, new in zip(region.results, wider.results):
        old.replace_all_uses_with(new)
    region.erase()
    return wider.regions[0].blocks[0].add_argument(value.type, ir.Location.unknown())


def _mesh_text(mesh: Any) -> str:
    return str(mesh).removeprefix("#sdy.")
