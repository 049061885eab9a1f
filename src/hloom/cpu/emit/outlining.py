"""Outlining: a long, rare path is compiled once for each width of vector, and then called."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from functools import lru_cache

from hloom.backend.code import Code, Value
from hloom.backend.emitter import Lanes, Scope
from hloom.backend.instructions import ELEMENTS
from hloom.cpu.emit.values import ValueEmitter
from hloom.cpu.emit.x86 import TargetFrame
from hloom.cpu.target import Target
from hloom.loops import prim
from hloom.loops.functions import Function, walk
from hloom.loops.nodes import INDEX, counter

LEAST_NODES = 24


def is_worth_it(function: Function) -> bool:
    nodes = walk(function.results)
    if function.buffers or any(each.type is INDEX for each in (*function.parameters, *function.results)):
        return False
    return len(nodes) >= LEAST_NODES or any(each.op is prim.FOLD for each in nodes)


def call(emitter: ValueEmitter, function: Function, arguments: Sequence[Value], code: Code) -> Value:
    element, lanes = ELEMENTS[function.results[0].type], arguments[0].lanes
    head, definitions = _defined(type(emitter), function, lanes, emitter.target)
    code.frame.declarations |= definitions
    tables = map(emitter.pointer_to, dict.fromkeys(function.tables))
    return code.op(f"call {head}({', '.join(map(str, (*arguments, *tables)))})", element, lanes)


@lru_cache(64)
def _defined(
    kind: type[ValueEmitter], function: Function, lanes: int, target: Target
) -> tuple[str, set[str]]:
    """The type and name of the LLVM function, and what a module needs in order to call it."""
    code = Code(TargetFrame(target))
    arguments = [Value(f"%x{n}", ELEMENTS[each.type], lanes) for n, each in enumerate(function.parameters)]
    tables = {each: Value(f"%t{n}", "ptr") for n, each in enumerate(dict.fromkeys(function.tables))}
    lane = counter("lane", lanes)
    scope = Scope(code, 1, Lanes(lane, lane, lanes, None, None) if lanes > 1 else None)
    (result,) = kind(code, tables.__getitem__, lambda table: table, target).call(function, arguments, scope)
    code.do(f"ret {result}")
    text = f"({', '.join(map(str, (*arguments, *tables.values())))}) #0 {{\n{code.text()}\n}}"
    head = f"{result.type} @rare{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    return head, {f"define internal {head}{text}", *code.frame.declarations}
