"""The forms that a StableHLO program comes in: text, bytecode, portable artifacts and `jax.export` files."""

from __future__ import annotations

import re
import struct
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from hloom import limits
from hloom.errors import InvalidError, UnsupportedError
from hloom.formats import jaxlib
from hloom.formats.jaxlib import ir, stablehlo
from hloom.formats.stablehlo.reader import read_mlir
from hloom.formats.stablehlo.values import Origins, main_function, type_text
from hloom.ir import Module

_NOT_BRACKETS = re.compile(rb'"[^"\\\n]*(?:\\.[^"\\\n]*)*"|//.*|->|[<>]=')
_BRACKETS = limits.Limit("the nesting of brackets", limits.NESTING.most + 2 * limits.CALL_DEPTH.most)
"""A region opens two brackets."""
_TRIAL = """
import resource, sys
from hloom.formats import jaxlib
from hloom.formats.stablehlo import reader
data = sys.stdin.buffer.read()
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_CPU, (10 + len(data) // 20_000,) * 2)
reader.read_mlir(jaxlib.parse_bytecode(data, jaxlib.new_context()))
"""
_ESCAPED_LOCATION = re.compile(rb'loc\("[^"\n]*?\\[89A-Fa-f][0-9A-Fa-f][^"\n]*')
_MHLO_OP = re.compile(r'= "?mhlo\.\w+"?[ (]')


def read_text(text: str, file: str) -> Module:
    data = _ESCAPED_LOCATION.sub(_as_utf8, text.encode(errors="replace"))
    _check_nesting(data)
    origins, context = Origins(file, text), jaxlib.new_context()
    try:
        module = ir.Module.parse(data, context)
    except ir.MLIRError as error:
        if not error.error_diagnostics:
            raise InvalidError(f"{file}: this is not StableHLO") from None
        first = error.error_diagnostics[0]
        place, source = origins.of(ir.Location.from_attr(first.location.attr, context))
        raise InvalidError(f"{'' if place else f'{file}: '}{first.message[:600]}", place, source) from None
    module = _only_module(module, file)
    if any(view.operation.name.startswith("vhlo.") for view in module.body.operations):
        with jaxlib.reporting(f"{file}: this VHLO is damaged, or newer than the installed jaxlib"):
            newest = stablehlo.get_current_version()
            jaxlib.run_passes(module, f"vhlo-to-version{{target={newest}}},vhlo-legalize-to-stablehlo")
    if _MHLO_OP.search(text):
        with suppress(RuntimeError):  # An op that only MHLO has is read, or refused, by name.
            module = jaxlib.parse_bytecode(jaxlib.mhlo_to_stablehlo(text), context)
    return _read(module, origins)


def _only_module(module: Any, file: str) -> Any:
    """MLIR's parser wraps several modules in one more, and some tools wrap a single one."""
    parts = [view.operation for view in module.body.operations]
    inner = [part for part in parts if part.name == "builtin.module"]
    if not inner or any("func" in part.name for part in parts):
        return module
    if len(inner) > 1:
        raise InvalidError(f"{file} holds {len(inner)} modules; give each a file of its own")
    return _only_module(ir.Module.parse(jaxlib.bytecode(inner[0]), module.context), file)


def _read(module: Any, origins: Origins) -> Module:
    with jaxlib.reporting(f"{origins.file}: a name or an attribute is malformed"):
        return read_mlir(module, origins)


def _as_utf8(location: re.Match[bytes]) -> bytes:
    """The bindings abort on a location's name that is not UTF-8, such as a file's in Latin-1."""
    raw = re.sub(
        rb"\\\\|\\([89A-Fa-f][0-9A-Fa-f])", lambda m: bytes([int(m[1], 16)]) if m[1] else m[0], location[0]
    )
    return raw.decode(errors="replace").encode()


def _check_nesting(data: bytes) -> None:
    """MLIR's parser recurses at each bracket, and would overflow the stack."""
    steps = np.zeros(256, np.int8)
    steps[list(b"([{<")], steps[list(b")]}>")] = 1, -1
    changes = steps[np.frombuffer(_NOT_BRACKETS.sub(b"", data), np.uint8)]
    _BRACKETS.check(int(changes[changes != 0].cumsum().max(initial=0)))


def read_bytecode(data: bytes, file: str) -> Module:
    return _read(_parse_bytecode(data, file), Origins(file))


def _parse_bytecode(data: bytes, file: str) -> Any:
    """MLIR's reader aborts or spins on some damaged bytecode, so another process tries it first."""
    trouble = f"{file}: this StableHLO bytecode is damaged, or newer than the installed jaxlib"
    if subprocess.run([sys.executable, "-P", "-c", _TRIAL], input=data, capture_output=True).returncode < 0:
        raise InvalidError(trouble)
    with jaxlib.reporting(trouble):
        return jaxlib.parse_bytecode(data, jaxlib.new_context())


def read_exported(data: bytes, file: str) -> Module:
    try:
        exported = jaxlib.read_exported(data)
    except (struct.error, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        raise InvalidError(f"{file}: this jax.export file is damaged") from None
    module = _parse_bytecode(exported.bytecode, file)
    with jaxlib.reporting(f"{file}: this jax.export file is damaged"), module.context, ir.Location.unknown():
        _restore_signature(main_function(module), exported)
    return replace(_read(module, Origins(file)), argument_dims=exported.dims)


def _argument_locations(main: Any) -> list[Any]:
    """They hold the names. Where JAX has wrapped the user's function, that ends with the same arguments."""
    symbols, wrapped = ir.SymbolTable(main.parent), "_wrapped_jax_export_main"
    function = symbols[wrapped].operation if wrapped in symbols else main
    return [argument.location for argument in function.regions[0].blocks[0].arguments]


def _restore_signature(main: Any, exported: jaxlib.Exported) -> None:
    """Makes `main` take and return what the user's function did.

    As exported, it takes a platform's number if there are several, a token for each ordered effect, and
    only the arguments that it uses. It returns the tokens first.
    """
    block, tokens = main.regions[0].blocks[0], exported.ordered_effects
    supplied = []
    with ir.InsertionPoint.at_block_begin(block):
        if len(exported.platforms) > 1:
            if "cpu" not in exported.platforms:
                raise UnsupportedError(
                    f"the program was exported for {', '.join(exported.platforms)}, not cpu"
                )
            number = f"dense<{exported.platforms.index('cpu')}> : {block.arguments[0].type}"
            supplied.append(stablehlo.constant(ir.Attribute.parse(number)))
        supplied += [stablehlo.create_token() for _ in range(tokens)]
    old, empty = list(block.arguments), ir.DictAttr.get({})
    if len(old) != len(supplied) + len(exported.kept):
        raise InvalidError("the arguments that this jax.export file lists are not those of its program")
    old_attributes = list(main.attributes.get("arg_attrs", [empty] * len(old)))
    positions = {argument: position for position, argument in enumerate(exported.kept, len(supplied))}
    attributes, locations = [], _argument_locations(main)
    for argument, shape in enumerate(exported.arguments):
        if (position := positions.get(argument)) is None:
            path = exported.paths[argument] if len(exported.paths) == len(exported.arguments) else ""
            location = ir.Location.name(path) if "[" in path else ir.Location.unknown()
            block.add_argument(ir.Type.parse(type_text(shape)), location)
        else:
            supplied.append(block.add_argument(old[position].type, locations[position - len(old)]))
        attributes.append(empty if position is None else old_attributes[position])
    for argument, value in zip(old, supplied):
        argument.replace_all_uses_with(value)
    for _ in old:
        block.erase_argument(0)
    end = block.operations[len(block.operations) - 1]
    results = list(end.operands)[tokens:]
    ir.Operation.create("func.return", operands=results, ip=ir.InsertionPoint(end))
    end.erase()
    signature = ir.FunctionType.get([x.type for x in block.arguments], [x.type for x in results])
    main.attributes["function_type"] = ir.TypeAttr.get(signature)
    main.attributes["arg_attrs"] = ir.ArrayAttr.get(attributes)
    if "res_attrs" in main.attributes:
        main.attributes["res_attrs"] = ir.ArrayAttr.get(list(main.attributes["res_attrs"])[tokens:])
