"""MLIR's types, constants and locations, as hloom's, and a module's main function."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import numpy as np

from hloom.errors import InvalidError, Place, Source, UnsupportedError
from hloom.formats.jaxlib import ir, stablehlo
from hloom.ir import Array, ElementType, Shape
from hloom.ir.types import BY_TEXT

UNNAMED_FILE = "-"
"""What MLIR calls the text that it is parsing."""

_SPELLINGS = {"i1": "pred", "index": "s64", "complex<f32>": "c64", "complex<f64>": "c128"}
_TT_XLA_NAME = re.compile(r"(?:\d+\|)?((?:\w+\[[^|]*\]\|)*)([^|]+):\d+\|([^|]*)\|(\d{1,9})\|([^|]*)")
_QUANTIZED = re.compile(r"!quant\.\w+<([iu])(\d+)")


def main_function(module: Any) -> Any:
    """The function `main`, or else the only public one."""
    functions = [view.operation for view in module.body.operations if view.operation.name == "func.func"]
    named = [f for f in functions if f.attributes["sym_name"].value == "main"]
    public = [f for f in functions if "private" not in str(f.attributes.get("sym_visibility"))]
    found = named or public or functions
    if len(found) != 1:
        raise InvalidError(f"the module has no function @main, and {len(found)} others to choose from")
    return found[0]


def shape_of(type: Any) -> Shape:
    """A quantized tensor has the shape of its storage."""
    if isinstance(type, ir.RankedTensorType):
        element, dims = _element_type(str(type.element_type)), tuple(type.shape)
        if type.has_static_shape:
            return Shape(element, dims)
        bounded = type.encoding is not None and stablehlo.TypeExtensions.isinstance(type.encoding)
        bounds = stablehlo.TypeExtensions(type.encoding).bounds if bounded else dims
        dynamic = tuple(dim for dim, size in enumerate(dims) if size < 0)
        return Shape(
            element, tuple(max(size, bound, -1) for size, bound in zip(dims, bounds)), dynamic=dynamic
        )
    if isinstance(type, ir.TupleType):
        return Shape.tuple_of(shape_of(type.get_type(index)) for index in range(type.num_types))
    text = str(type)
    if text.endswith("hlo.token"):
        return Shape(ElementType.TOKEN)
    if text.startswith("!stablehlo.future"):
        return one_or_tuple([shape_of(held) for held in stablehlo.FutureType(type).types])
    raise UnsupportedError(f"the type {text[:80]} is not a ranked tensor, a token or a tuple")


def one_or_tuple(shapes: list[Shape]) -> Shape:
    """HLO's way to hold the several results of an MLIR op."""
    return shapes[0] if len(shapes) == 1 else Shape.tuple_of(shapes)


def _element_type(text: str) -> ElementType:
    if quantized := _QUANTIZED.match(text):
        bits = max(2, 1 << (int(quantized[2]) - 1).bit_length())
        text = f"{'ui' if quantized[1] == 'u' else 'i'}{bits}"
    found = BY_TEXT.get(_SPELLINGS.get(text) or re.sub("^s?i", "s", text.lower().replace("ui", "u")))
    if found is None:
        raise UnsupportedError(f"XLA has no element type for {text[:80]}")
    return found


def type_text(shape: Shape) -> str:
    """The MLIR type of an array or a token."""
    if shape.type is ElementType.TOKEN:
        return "!stablehlo.token"
    special = {ours: theirs for theirs, ours in _SPELLINGS.items() if theirs != "index"}
    element = special.get(shape.type.text) or re.sub("^s", "i", shape.type.text.replace("u", "ui"))
    if shape.type.is_float and shape.type.bits <= 8:
        element = "f" + shape.type.text[1:].upper()
    return f"tensor<{''.join(f'{size}x' if size >= 0 else '?x' for size in shape.dims)}{element}>"


def constant_of(op: Any, shape: Shape) -> Array | None:
    """A constant op's elements: a scalar for a splat, and None if they were elided."""
    try:
        view = np.asarray(memoryview(op.attributes["value"]))
    except (BufferError, TypeError):  # The bindings give no buffer for complex and narrow types.
        return _printed_constant(op.clone(ip=False).get_asm(print_generic_op_form=True), shape)
    if view.size and not any(view.strides):
        view = view[(0,) * view.ndim + (...,)]
    return np.array(view, shape.type.dtype)


def _printed_constant(text: str, shape: Shape) -> Array | None:
    """MLIR prints raw bytes, or each element either in decimal or, where that is inexact, as its bits."""
    if "dense_resource<" in text:
        blob = re.search(r'"0x[0-9A-F]{8}([0-9A-F]*)"', text.partition("{-#")[2])  # After the alignment.
        return _from_bytes(bytes.fromhex(blob[1]), shape) if blob else None
    dense = re.search(r"value = dense<([^>]*)>", text)
    if dense is None:
        raise UnsupportedError("only dense constants can be read")
    if dense[1].startswith('"'):
        return _from_bytes(bytes.fromhex(dense[1][3:-1]), shape)
    part = shape.type.real
    words = re.findall(r"[^\s,()\[\]]+", dense[1])
    parts = np.empty(len(words), part.dtype)
    for index, word in enumerate(words):
        if word.startswith("0x"):
            parts.view(f"u{part.bytes}")[index] = int(word, 16)
        else:
            parts[index] = int(word) if part.is_integer else float(word)
    values = parts.view(shape.type.dtype)
    return values.reshape(() if values.size == 1 else shape.dims)


def _from_bytes(data: bytes, shape: Shape) -> Array:
    if len(data) != shape.bytes:
        raise InvalidError(f"a constant of shape {shape} needs {shape.bytes} bytes, but has {len(data)}")
    return np.frombuffer(data, shape.type.dtype).reshape(shape.dims)


def _from_tt_xla(name: str) -> Source | None:
    """tt-xla packs modules and the line into a name: `Net[net]|Linear[net.up]|file:1|forward|9|op`."""
    found = _TT_XLA_NAME.fullmatch(name[:2000]) if "|" in name else None
    if not found:
        return None
    modules, file, function, line, op = found.groups()
    paths = [module.partition("[")[2][:-1] for module in modules.split("|")[:-1]]
    scopes = [path.removeprefix(f"{outer}.") for outer, path in zip(["", *paths], paths)]
    return Source(file, int(line), function, re.sub(r"\[(\d+)\]", r"_\1", "/".join([*scopes, op])))


class Origins:
    """Tells positions in the program's own text from those in the user's code."""

    def __init__(self, file: str = "<stablehlo>", text: str = "") -> None:
        self.file, self._lines = file, text.split("\n")
        self._own_lines: dict[Any, Source | None] = {}

    def of(self, location: Any) -> tuple[Place | None, Source | None]:
        """JAX's locations are a stack of calls; the innermost frame is the user's line."""
        function, name, stack = "", "", None
        while True:
            if isinstance(location, ir.NameLoc):
                name = function if "/" in function or not name or name.endswith(":") else name
                function, location = location.name_str, location.child_loc
            elif isinstance(location, ir.CallSiteLoc):
                name, stack = function or name, stack or location
                function, location = "", location.callee
            elif isinstance(location, ir.FusedLoc) and location.locations:
                location = location.locations[0]
            elif not isinstance(location, ir.FileLineColLoc):
                return None, _from_tt_xla(function)
            elif location.filename != UNNAMED_FILE:
                source = Source(location.filename, location.start_line, function, name)
                if stack and source.is_in_library:
                    source = replace(source, caller=self._own_line(stack))
                return None, source
            else:
                line = location.start_line
                text = self._lines[line - 1] if 0 < line <= len(self._lines) else ""
                return (
                    Place(self.file, line, location.start_col, text[:200].rstrip()) if line else None
                ), None

    def _own_line(self, stack: Any) -> Source | None:
        """The first line outside the libraries. Stacks share their outer parts, so each is walked once."""
        passed, found = [], None
        while isinstance(stack, ir.CallSiteLoc):
            stack = stack.caller
            if (key := stack.attr) in self._own_lines:
                found = self._own_lines[key]
                break
            passed.append(key)
            source = self._innermost(stack)
            if source and not source.is_in_library:
                found = source
                break
        self._own_lines |= dict.fromkeys(passed, found)
        return found

    def _innermost(self, stack: Any) -> Source | None:
        while isinstance(stack, ir.CallSiteLoc):
            stack = stack.callee
        return self.of(stack)[1]
