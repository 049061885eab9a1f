"""Who answers each external call: the caller's supplier, a registered target, or one that is built in."""

from __future__ import annotations

import ctypes
import gc
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from hloom.backend.artifact import ExternalCall
from hloom.backend.objects import Code, once
from hloom.backend.templates import template
from hloom.errors import InvalidError, UnsupportedError
from hloom.ir import Array
from hloom.ops import CustomCall
from hloom.ops.custom import OUT_OF_BOUNDS
from hloom.runtime.buffers import words
from hloom.runtime.calls import tickets
from hloom.runtime.calls.attributes import read_attributes
from hloom.runtime.calls.callbacks import Callback
from hloom.runtime.calls.externals import (
    External,
    Supplier,
    call_error,
    function_address,
    in_place_external,
    python_external,
    store_results,
)
from hloom.runtime.loader import load_ir
from hloom.runtime.workers import CALLER_ALONE, Workers

PythonTarget = Callable[[list[Array], list[Array], str], Any]
_registered: dict[str, Callable[[ExternalCall, str], External]] = {}


def register_custom_call(name: str, target: PythonTarget | int | ctypes.c_void_p) -> None:
    """Makes `target` answer the custom calls named `name`, in programs that are compiled from now on.

    A Python function is called as `target(operands, results, backend_config)`, with flat lists of views of
    the program's buffers, in the layouts that the call asks for. It fills `results`, or returns their values.

    A C function, given as a ctypes function or an address, returns 0 on success:

        int target(void *const *operands, void *const *results, const char *config, size_t config_size);
    """
    if not isinstance(name, str) or not name:
        raise InvalidError(f"a custom call's name must be a non-empty string, not {name!r}")
    if isinstance(target, int | ctypes.c_void_p | ctypes._CFuncPtr) and not isinstance(target, bool):  # type: ignore[attr-defined]
        if function_address(target) == 0:
            raise InvalidError(f"the target of the custom call {name!r} is a null pointer")
        _registered[name] = lambda call, config: _c_target(call, config, name, target)
    elif callable(target):
        _registered[name] = lambda call, config: _python_target(call, config, target)
    else:
        raise InvalidError(
            f"the target of the custom call {name!r} must be a Python function, a ctypes function or an "
            f"address, not {type(target).__name__}"
        )


def registered_lapack() -> tuple[str, ...]:
    return tuple(sorted(name for name in _registered if name.startswith("lapack_")))


def registered_targets() -> list[str]:
    return sorted(_registered)


def resolve(
    call: ExternalCall, externals: Supplier | None = None, workers: Workers = CALLER_ALONE
) -> External:
    """The implementation of `call`, or its refusal by name."""
    if external := (externals and externals(call)) or _known(call, workers):
        return external
    if not isinstance(call.op, CustomCall):
        raise call_error(call, UnsupportedError, "it can run only on a mesh of devices")
    message = f"the target {call.op.custom_call_target[:80]!r} is unknown; see hloom.register_custom_call"
    if call.op.stands_in_for:
        message = f"{call.op.stands_in_for[:120]} is not supported"
    raise call_error(call, UnsupportedError, message)


def _known(call: ExternalCall, workers: Workers) -> External | None:
    # SciPy takes longer to import than most programs take to compile.
    op = call.op
    if not isinstance(op, CustomCall):
        return None
    if op.custom_call_target in _registered:
        return _registered[op.custom_call_target](call, op.backend_config)
    if op.custom_call_target.startswith(("lapack_", "tridiagonal_solve_")):
        from hloom.runtime.calls.lapack import lapack_external

        return lapack_external(call, op, workers)
    if op.custom_call_target == OUT_OF_BOUNDS and [shape.size for shape in call.operands] == [1]:
        return _out_of_bounds(call, op.backend_config)
    if op.custom_call_target == "dce_sink":  # it only keeps its operand from being dropped
        return python_external(call, lambda operands: ())
    if op.custom_call_target in (tickets.TARGET, tickets.MESH_TARGET, tickets.BACKGROUND_TARGET):
        _check_ticket(call, op)
    if op.api_version == "API_VERSION_TYPED_FFI" and "jax" in sys.modules:
        from hloom.runtime.calls.ffi.handlers import ffi_external

        return ffi_external(call, op)
    return None


def _check_ticket(call: ExternalCall, op: CustomCall) -> None:
    """A dump of a `jax.jit` program holds only a reference to each `hloom.jit` function that it calls."""
    ticket = read_attributes(call, op.backend_config).get("record")
    is_number = isinstance(ticket, np.ndarray) and ticket.ndim == 0 and ticket.dtype.kind in "iu"
    if not is_number or not tickets.is_valid(int(ticket)):  # type: ignore[arg-type]
        raise call_error(call, UnsupportedError, tickets.STALE)
    if op.custom_call_target == tickets.MESH_TARGET:
        raise call_error(
            call, UnsupportedError, "only XLA can make this call of a sharded hloom.jit function"
        )


def bounds_error(call: ExternalCall, template: str, index: int) -> InvalidError:
    return InvalidError(template.replace("{index}", str(index), 1), None, call.source)


def _out_of_bounds(call: ExternalCall, template: str) -> External:
    def fail(operands: list[Array], results: list[Array]) -> None:
        raise bounds_error(call, template, operands[0].item())

    return in_place_external(call, fail)


def _python_target(call: ExternalCall, config: str, target: PythonTarget) -> External:
    def run(operands: list[Array], results: list[Array]) -> None:
        values = target(operands, list(results), config)
        if values is not None:
            store_results(call, values if isinstance(values, tuple | list) else [values], results)

    return in_place_external(call, run)


_C_ADAPTER = template(__file__, "c_target.ll")


@once
def _c_adapter() -> Code:
    return load_ir(_C_ADAPTER.substitute(), "call_c")


def _c_target(call: ExternalCall, config: str, name: str, target: Any) -> External:
    def failed(code: int) -> None:
        raise call_error(call, InvalidError, f"the target {name!r} failed with status {code}")

    report = Callback(failed, 1)
    text = ctypes.create_string_buffer(config.encode(errors="surrogateescape"))
    if isinstance(target, ctypes._CFuncPtr) and (function := _wrapped_function(target)):  # type: ignore[attr-defined]

        def enter(*tables: int) -> None:
            given = (*tables, ctypes.addressof(text), len(text) - 1)
            if code := function(*map(_as_ctypes_passes, target.argtypes, given)):
                failed(code)

        callback = Callback(enter, 2)
        return External(callback.call, callback.state, callback)
    state = words(
        [function_address(target), ctypes.addressof(text), len(text) - 1, report.call, report.state]
    )
    return External(_c_adapter()["call_c"], ctypes.addressof(state), (state, text, report, target))


def _wrapped_function(target: Any) -> Callable[..., int] | None:
    """The Python function inside a ctypes callback. Called through ctypes, it would fail unnoticed."""
    kept = target._objects or {}
    thunks = [each for each in kept.values() if type(each).__name__ == "CThunkObject"]
    return next(
        (each for each in gc.get_referents(*thunks) if callable(each) and not isinstance(each, type)), None
    )


def _as_ctypes_passes(kind: Any, word: int) -> Any:
    value = kind.from_buffer_copy(ctypes.c_int64(word))
    return value.value if kind.__base__ is ctypes._SimpleCData else value
