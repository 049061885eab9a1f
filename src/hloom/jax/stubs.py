"""The module that XLA is given in place of a program: the same signature around one FFI call.

XLA takes longer over a stub than hloom takes to load a small program. But stubs of one signature differ only
in their tickets, so XLA's executable is kept in the disk cache with a blank in the ticket's place. It is
loaded or compiled on another thread, while hloom loads or compiles the program.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from hloom.background import Job
from hloom.compiler import backend_named
from hloom.formats.jaxlib import func, ir, stablehlo
from hloom.formats.stablehlo.values import main_function
from hloom.jax import contexts, handler, hooks
from hloom.jax.constants import copy_of
from hloom.jax.specialization import Specialization
from hloom.runtime.cache import disk
from hloom.runtime.calls import tickets

Call = Callable[[Any, Sequence[Any], Sequence[Any]], list[Any]]
"""Emits the call of a program on these operands, for results of these types."""

_NAME = "hloom_stub"
_BLANK = "?" * tickets.DIGITS
_BALLAST = 2048
"""XLA runs a program on its caller's thread unless it counts 1,000 flops in it."""
_AROUND_THE_CALL = frozenset((
    "builtin.module", "func.func", "func.return", "sdy.mesh", "sdy.manual_computation", "sdy.return",
    "stablehlo.partition_id", "stablehlo.convert", "stablehlo.bitcast_convert",
))  # fmt: skip
_programs: weakref.WeakValueDictionary[int, Specialization] = weakref.WeakValueDictionary()


def stub_of(module: Any, program: Specialization, call: Call) -> Any:
    """It keeps the attributes that say how arguments and results are donated, laid out and sharded."""
    main = main_function(module)
    signature = main.attributes["function_type"].value
    with module.context, ir.Location.unknown():
        stub = copy_of(module, only="sdy.mesh")
        attributes = {name: main.attributes[name] for name in main.attributes}
        if "res_attrs" in attributes:
            attributes["res_attrs"] = ir.ArrayAttr.get([*map(_unnamed, attributes["res_attrs"])])
        function = ir.Operation.create(
            "func.func", attributes=attributes, regions=1, ip=ir.InsertionPoint(stub.body)
        )
        block = function.regions[0].blocks.append(*signature.inputs)
        with ir.InsertionPoint(block):
            func.ReturnOp(call(program, list(block.arguments), signature.results))
    return stub


def _unnamed(attributes: Any) -> Any:
    return ir.DictAttr.get({each.name: each.attr for each in attributes if each.name != "jax.result_info"})


def only_call(module: Any) -> Any | None:
    """The call of one of hloom's programs, if the module holds nothing else, as `hloom.jit`'s does."""
    found = []

    def visit(op: Any) -> Any:
        if op.name not in _AROUND_THE_CALL:
            found.append(op)
        return ir.WalkResult.INTERRUPT if len(found) > 1 else ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    if len(found) != 1 or found[0].name != "stablehlo.custom_call":
        return None
    target = found[0].attributes["call_target_name"].value
    return found[0] if target in (tickets.TARGET, tickets.MESH_TARGET) else None


def load(request: hooks.Compilation, stub: Any, program: Specialization) -> Any:
    """Loads the program. XLA's executable keeps it alive, and passes by JAX's persistent cache."""
    handler.release_dropped()
    _programs[program.record.ticket] = program
    with stub.context, ir.Location.unknown():
        stub.operation.attributes["sym_name"] = ir.StringAttr.get(_NAME)
        if program.is_long:
            _move_to_background(only_call(heavier := copy_of(stub)))
            executable = _executable(request, heavier, program, [])
            # As under XLA, one that calls Python stays on its thread: it may fail when Python is gone.
            if not program.calls_out:
                handler.hold_for_xla(program.record.ticket, program)
                return executable
        # XLA's executable owns its host callbacks, and a call of one that has any ends before it returns.
        return _executable(request, stub, program, [program])


def _executable(request: hooks.Compilation, stub: Any, program: Specialization, callbacks: list[Any]) -> Any:
    ticket = str(program.record.ticket)
    text = stub.operation.get_asm().replace(ticket, _BLANK)
    key = disk.key_of(text, request.key, backend_named("cpu").key)
    if stored := disk.load(key):
        stored = stored.replace(_BLANK.encode(), ticket.encode())
        return _while_loading(program, partial(request.deserialized, stored, callbacks))
    with contexts.lent() as context:
        own = request.with_own(stub, context)
        if "!stablehlo.token" in text:  # jaxlib 0.10.2 may crash if it serializes such a signature
            return _while_loading(program, partial(own.compiled, callbacks))
        return _while_loading(program, partial(_compiled, own, callbacks, ticket, key))


def _while_loading(program: Specialization, make_stub: Callable[[], Any]) -> Any:
    job = Job("hloom-stub", make_stub)
    try:
        program.load()
    finally:
        job.wait()
    return job.result()


def _compiled(request: hooks.Compilation, callbacks: list[Any], ticket: str, key: str) -> Any:
    serialized = request.backend.serialize_executable(request.compiled(callbacks))
    if ticket.encode() in serialized:
        disk.store(key, serialized.replace(ticket.encode(), _BLANK.encode()))
    return request.deserialized(serialized, callbacks)  # the compiled one holds three times the memory


def _move_to_background(call: Any) -> None:
    """Adds an operand for XLA to work on, which the handler ignores."""
    attributes = {name: call.attributes[name] for name in call.attributes}
    attributes["call_target_name"] = ir.StringAttr.get(tickets.BACKGROUND_TARGET)
    vector = ir.Attribute.parse("dense<0> : tensor<1xindex>")
    attributes["operand_layouts"] = ir.ArrayAttr.get([*attributes["operand_layouts"], vector])
    with ir.InsertionPoint(call):
        zeros = stablehlo.constant(ir.DenseElementsAttr.get(np.zeros(_BALLAST, np.int8)))
        ballast = stablehlo.negate(stablehlo.OptimizationBarrierOp([zeros]).results[0])
        types = [result.type for result in call.results]
        heavier = ir.Operation.create(call.name, types, [*call.operands, ballast], attributes)
    for old, new in zip(call.results, heavier.results):
        old.replace_all_uses_with(new)
    call.erase()


def program_behind(executable: Any) -> Specialization | None:
    """The program that an executable of XLA's stands for, if it is a stub's."""
    if not _programs or getattr(getattr(executable, "client", None), "platform", None) != "cpu":
        return None
    module = executable.hlo_modules()[0]
    ticket = module.name == _NAME and re.search(r"record = (\d+)", module.to_string())
    return _programs.get(int(ticket[1])) if ticket else None
