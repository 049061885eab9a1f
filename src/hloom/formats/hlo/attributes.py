"""Ops from their attributes in HLO text, and back.

An op's fields say how it is written: each by its type, under its own name. So a new op needs nothing
here, unless HLO gives it a syntax of its own.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from difflib import get_close_matches
from functools import cache
from typing import Any

from hloom import ops
from hloom.errors import InvalidError
from hloom.formats.hlo import syntax, values
from hloom.ir import Computation, ElementType, Instruction, Op
from hloom.ops import OP_CLASSES
from hloom.ops.checks import listed
from hloom.ops.elementwise import FUNCTIONS, check_signedness
from hloom.records import record

Attributes = dict[str, str]
Lookup = Callable[[str], Computation]

CALLEE_LISTS = ("called_computations", "branch_computations")
CALLEE_ATTRIBUTES = (
    "to_apply", "calls", "condition", "body", "select", "scatter", "true_computation", "false_computation",
    *CALLEE_LISTS,
)  # fmt: skip


@record
class _Spelling:
    """How one attribute holds one field of an op, or a tuple of several."""

    name: str
    read: Callable[[str], Any]
    write: Callable[[Any], str]
    fields: tuple[str, ...] = ()
    default: Any = None


_BY_TYPE: dict[str, tuple[Callable[[str], Any], Callable[[Any], str]]] = {
    "int": (syntax.read_integer, str),
    "float": (values.read_float, lambda value: repr(float(value))),
    "bool": (values.read_bool, lambda value: str(value).lower()),
    "str": (values.read_word, str),
    "Dims": (values.read_dims, listed),
    "Groups": (values.read_groups, values.write_groups),
    "Window": (values.read_window, values.write_window),
    "tuple[Shape, ...]": (
        lambda text: syntax.read_shapes(syntax.inside(text)),
        lambda shapes: f"{{{', '.join(map(syntax.write_shape, shapes))}}}",
    ),
    # Computations pass through these as their names.
    "Computation": (str, str),
    "tuple[Computation, ...]": (lambda text: read_names(text), lambda names: f"{{{', '.join(names)}}}"),
}

_BY_FIELD = {
    spelling.fields[0]: spelling
    for spelling in [
        _Spelling("dimensions", values.read_dimension, lambda dim: f"{{{dim}}}", ("dimension",)),
        _Spelling("slice", values.read_slice, values.write_slice, ("starts", "limits", "strides")),
        _Spelling("padding", values.read_padding, values.write_padding, ("low", "high", "interior")),
        _Spelling(
            "dim_labels", values.read_labels, values.write_labels,
            ("input_dims", "kernel_dims", "output_dims"),
        ),
        _Spelling("type", values.read_total_order, lambda _: "TOTALORDER", ("total_order",)),
        _Spelling("branch_computations", *_BY_TYPE["tuple[Computation, ...]"], ("branches",)),
        _Spelling("custom_call_target", syntax.read_string, syntax.write_string, ("custom_call_target",)),
        _Spelling("backend_config", values.read_config, values.write_config, ("backend_config",)),
        _Spelling(
            "output_to_operand_aliasing", values.read_aliasing, values.write_aliasing,
            ("output_to_operand_aliasing",),
        ),
    ]
}  # fmt: skip

_WITHOUT_ATTRIBUTES = (ops.Elementwise, ops.AsyncUpdate, ops.AsyncDone, ops.Parameter, ops.Constant)
_ALWAYS_WRITTEN = ("transpose_a", "largest", "replica_groups")
_EMPTY_IF_ABSENT = {
    ("broadcast", "dimensions"),
    ("convolution", "window"),
    ("reduce-window", "window"),
    ("select-and-scatter", "window"),
}
_OLD_NAMES = {
    "gather": {
        "output_window_dims": "offset_dims",
        "elided_window_dims": "collapsed_slice_dims",
        "gather_dims_to_operand_dims": "start_index_map",
        "window_bounds": "slice_sizes",
    },
    "custom-call": {"opaque": "backend_config"},
}
_BEYOND_THE_OP = {
    "collective-broadcast": ("has_dynamic_root",),
    "collective-permute": ("slice_sizes",),
    "compare": ("order",),
    "convolution": ("sparsity_config", "block_scaling_config"),
    "dot": ("sparsity", "sparsity_config", "block_scaling_config"),
}
"""Attributes that change what an op computes in a way that hloom does not have. They make it opaque."""


@cache
def _spellings(opcode: str) -> tuple[_Spelling, ...]:
    found: list[_Spelling] = []
    for field in dataclasses.fields(OP_CLASSES[opcode]):
        if not any(field.name in spelling.fields for spelling in found):
            spelling = _BY_FIELD.get(field.name) or _Spelling(
                field.name, *_BY_TYPE[str(field.type).removesuffix(" | None")], (field.name,)
            )
            default = () if (opcode, field.name) in _EMPTY_IF_ABSENT else field.default
            found.append(dataclasses.replace(spelling, default=default))
    return tuple(found)


def read_names(text: str) -> tuple[str, ...]:
    """Reads `{%a, %b}`."""
    body = syntax.inside(text)
    return tuple(name.strip() for name in body.split(",")) if body.strip() else ()


def modernize(opcode: str, attributes: Attributes, operands: Sequence[Instruction]) -> None:
    """Rewrites the spellings of other years, and of other versions of XLA, into the one that is read."""
    opcode = opcode.removesuffix("-start")
    for old, new in _OLD_NAMES.get(opcode, {}).items():
        if old in attributes:
            if new in attributes:
                raise InvalidError(f"has both {new} and its old name, {old}")
            attributes[new] = attributes.pop(old)
    if opcode == "gather" and "index_vector_dim" not in attributes and len(operands) == 2:
        rank = operands[1].shape.rank
        attributes["index_vector_dim"] = str(rank - 1 if rank > 1 else rank)
    elif opcode == "compare" and attributes.get("order") in ("TOTAL", "PARTIAL"):
        attributes["type"] = attributes.pop("order") + "ORDER"
    elif opcode == "compare" and "type" in attributes and operands:
        check_signedness(attributes["type"], attributes.get("direction", ""), operands[0].shape.type)
    elif opcode == "collective-broadcast" and attributes.get("has_dynamic_root") == "false":
        del attributes["has_dynamic_root"]
    elif opcode == "custom-call" and "to_apply" in attributes:
        attributes["called_computations"] = f"{{{attributes.pop('to_apply')}}}"
    elif opcode == "topk" and attributes.get("is_stable") == "true":
        del attributes["is_stable"]
    elif opcode == "conditional" and attributes.keys() >= {"true_computation", "false_computation"}:
        branches = attributes.pop("true_computation"), attributes.pop("false_computation")
        attributes["branch_computations"] = f"{{{','.join(branches)}}}"
    if "device_ids" in attributes:  # the comma before it stood within one value
        if not attributes.get("replica_groups", "").startswith("mesh"):
            raise InvalidError("device_ids must follow the mesh of replica_groups")
        attributes["replica_groups"] += f", device_ids={attributes.pop('device_ids')}"


def read_op(opcode: str, attributes: Attributes, lookup: Lookup) -> Op:
    """Builds the op, and removes from `attributes` those that it took."""
    if opcode in FUNCTIONS:
        return _read_elementwise(opcode, attributes)
    family, _, phase = opcode.rpartition("-")
    if any(name in attributes for name in _BEYOND_THE_OP.get(opcode) or _BEYOND_THE_OP.get(family, ())):
        return _read_opaque(opcode, attributes, lookup)
    if opcode in OP_CLASSES:
        return _read_fields(opcode, attributes, lookup)
    if family in ("", "send", "recv", "parameter", "constant") or family.endswith("-start"):
        return _read_opaque(opcode, attributes, lookup)
    if phase == "start" and family == "async":
        return ops.AsyncStart(family, ops.Call(lookup(_take(attributes, "calls"))))
    if phase == "start":
        return ops.AsyncStart(family, read_op(family, attributes, lookup))
    if phase in ("update", "done"):
        attributes.pop("calls", None)  # older XLA repeats the start's
        return ops.AsyncUpdate(family) if phase == "update" else ops.AsyncDone(family)
    return _read_opaque(opcode, attributes, lookup)


def _read_elementwise(opcode: str, attributes: Attributes) -> Op:
    if "result_accuracy" not in attributes:
        return ops.Elementwise(opcode)
    return ops.Elementwise(opcode, _read("result_accuracy", values.read_accuracy, attributes))


def _read(name: str, read: Callable[[str], Any], attributes: Attributes) -> Any:
    text = _take(attributes, name)
    try:
        return read(text)
    except InvalidError as error:
        raise InvalidError(f"{name} is {syntax.brief(text)}: {error.message}") from None


def _take(attributes: Attributes, name: str) -> str:
    if name not in attributes:
        raise InvalidError(f"the attribute {name} is missing")
    return attributes.pop(name)


def _read_fields(opcode: str, attributes: Attributes, lookup: Lookup) -> Op:
    fields: dict[str, Any] = {}
    _refuse_misspellings(attributes, [spelling.name for spelling in _spellings(opcode)])
    for spelling in _spellings(opcode):
        value = spelling.default
        if spelling.name in attributes or value is dataclasses.MISSING:
            value = _read(spelling.name, spelling.read, attributes)
        if spelling.name in CALLEE_ATTRIBUTES:
            value = tuple(map(lookup, value)) if spelling.name in CALLEE_LISTS else lookup(value)
        fields.update(zip(spelling.fields, value if len(spelling.fields) > 1 else [value]))
    return OP_CLASSES[opcode](**fields)


def _refuse_misspellings(attributes: Attributes, known: list[str]) -> None:
    """An unknown attribute is kept until the program is run, but a slip in a known one is told at once."""
    for name in attributes:
        if name not in known and (close := get_close_matches(name[:80], known, n=1, cutoff=0.85)):
            raise InvalidError(f"has no attribute {name[:80]}; did you mean {close[0]}?")


def _read_opaque(opcode: str, attributes: Attributes, lookup: Lookup) -> Op:
    calls, roles = [], []
    for role in CALLEE_ATTRIBUTES:
        if role in attributes:
            text = attributes.pop(role)
            for name in read_names(text) if role in CALLEE_LISTS else [text]:
                calls.append(lookup(name))
                roles.append(role)
    return ops.Opaque(opcode, tuple(calls), tuple(roles))


def write_attributes(
    op: Op, operands: Sequence[Instruction], name_of: Callable[[Computation], str]
) -> Iterator[tuple[str, str]]:
    """The attributes that `read_op` builds this op from."""
    if isinstance(op, ops.Elementwise) and op.result_accuracy:
        yield "result_accuracy", values.write_accuracy(op.result_accuracy)
    if isinstance(op, _WITHOUT_ATTRIBUTES):
        return
    if isinstance(op, ops.AsyncStart):
        for name, text in write_attributes(op.work, operands, name_of):
            yield "calls" if op.family == "async" else name, text
    elif isinstance(op, ops.Opaque):
        roles = op.roles or ("to_apply" if len(op.calls) == 1 else "called_computations",) * len(op.calls)
        for role in dict.fromkeys(roles):
            names = ", ".join(name_of(callee) for callee, its in zip(op.calls, roles) if its == role)
            yield role, f"{{{names}}}" if role in CALLEE_LISTS else names
    elif isinstance(op, ops.Conditional) and _is_on_pred(op, operands):
        yield from zip(("true_computation", "false_computation"), map(name_of, op.branches))
    else:
        for spelling in _spellings(op.opcode):
            value: Any = tuple(getattr(op, field) for field in spelling.fields)
            value = value if len(value) > 1 else value[0]
            is_required = spelling.name in _ALWAYS_WRITTEN or isinstance(op, ops.Broadcast)
            if value == spelling.default and not is_required:
                continue
            if spelling.name in CALLEE_ATTRIBUTES:
                value = map(name_of, value) if spelling.name in CALLEE_LISTS else name_of(value)
            yield spelling.name, spelling.write(value)


def _is_on_pred(op: ops.Conditional, operands: Sequence[Instruction]) -> bool:
    return len(op.branches) == 2 and bool(operands) and operands[0].shape.type is ElementType.PRED
