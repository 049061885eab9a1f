"""The calls that leave a compiled program. Both back ends make them through the same native signature."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from hloom.backend.artifact import ExternalCall
from hloom.errors import Error, InvalidError
from hloom.ir import Array, Instruction, Shape
from hloom.ops import CustomCall
from hloom.ops.custom import leaf_positions
from hloom.records import record
from hloom.runtime.buffers import address_of, conform, empty_in_layout, viewer, words
from hloom.runtime.calls.callbacks import Callback
from hloom.runtime.status import error_of

E = TypeVar("E", bound=Error)
_POINTERS = ctypes.POINTER(ctypes.c_int64)
SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, _POINTERS, _POINTERS)


@record
class External:
    """The addresses of `struct External`, and whatever must live for them to stay good."""

    call: int
    state: int
    owner: object


Supplier = Callable[[ExternalCall], External | None]
"""Implements the calls that it knows, and gives None for the others."""


def call_error(call: ExternalCall, kind: type[E], message: str) -> E:
    name = f" %{call.name[:80]}" if call.name else ""
    return kind(f"{call.op.opcode}{name}: {message}", None, call.source)


def function_address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def capsule_address(capsule: object) -> int:
    """The pointer in a PyCapsule."""
    python, given = ctypes.pythonapi, ctypes.py_object
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, given)(("PyCapsule_GetName", python))(capsule)
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, given, ctypes.c_char_p)(("PyCapsule_GetPointer", python))
    return int(get(capsule, name))


def in_place_external(call: ExternalCall, function: Callable[[list[Array], list[Array]], object]) -> External:
    """Calls `function(operands, results)` with views of the program's buffers, which it must not keep."""
    operand_views, result_views = list(map(viewer, call.operands)), list(map(viewer, call.results))
    operand_table, result_table = (ctypes.c_int64 * len(views) for views in (operand_views, result_views))

    def enter(operands: int, results: int) -> None:
        inputs = [view(at) for view, at in zip(operand_views, operand_table.from_address(operands))]
        for array in inputs:
            array.flags.writeable = False
        function(inputs, [view(at) for view, at in zip(result_views, result_table.from_address(results))])

    callback = Callback(enter, 2)
    return External(callback.call, callback.state, callback)


def python_external(call: ExternalCall, function: Callable[[list[Array]], Sequence[Any]]) -> External:
    """Calls `function(operands)` with views that it must not keep. It returns all the results, flat."""

    def fill(operands: list[Array], results: list[Array]) -> None:
        store_results(call, function(operands), results)

    return in_place_external(call, fill)


def _is_like(value: Any, result: Array) -> bool:
    """As nearly all are, and much sooner told than by `conform`."""
    return isinstance(value, np.ndarray) and value.shape == result.shape and value.dtype == result.dtype


def store_results(call: ExternalCall, values: Sequence[Any], results: Sequence[Array]) -> None:
    if len(values) != len(results):
        raise call_error(call, InvalidError, f"{len(results)} results are due, but {len(values)} came back")
    try:
        arrays = [
            value if _is_like(value, result) else conform(value, shape, f"result {i}")
            for i, (value, result, shape) in enumerate(zip(values, results, call.results))
        ]
    except InvalidError as error:
        raise call_error(call, InvalidError, error.message) from None
    if len(arrays) > 1 and isinstance(call.op, CustomCall) and call.op.output_to_operand_aliasing:
        arrays = [array.copy() for array in arrays]  # a value may be a view of another result's buffer
    for result, array in zip(results, arrays):
        result[...] = array


class InterpretedCall:
    """An instruction's external call on logical arrays, for the reference back end."""

    def __init__(self, instruction: Instruction, resolve: Callable[[ExternalCall], External]) -> None:
        op = instruction.op
        shapes = [operand.shape for operand in instruction.operands]
        operands = [Shape(leaf.type, leaf.dims) for shape in shapes for leaf in shape.leaves()]
        results = [Shape(leaf.type, leaf.dims) for leaf in instruction.shape.leaves()]
        self._aliases: dict[int, int] = {}
        if isinstance(op, CustomCall):
            whole = Shape.tuple_of(op.operand_layout_constraints or shapes)
            operands, results = whole.leaves(), instruction.shape.leaves()
            for result_path, operand, path in op.output_to_operand_aliasing:
                pairs = zip(
                    leaf_positions(instruction.shape, result_path), leaf_positions(whole, (operand, *path))
                )
                self._aliases.update(pairs)
        self._call = ExternalCall(op, tuple(operands), tuple(results), instruction.name, instruction.source)
        self._external = resolve(self._call)

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        operands = [empty_in_layout(shape) for shape in self._call.operands]
        for buffer, array in zip(operands, arrays, strict=True):
            buffer[...] = array
        results = [
            operands[self._aliases[i]] if i in self._aliases else empty_in_layout(shape)
            for i, shape in enumerate(self._call.results)
        ]
        addresses = [words([address_of(array) for array in group]) for group in (operands, results)]
        if status := SIGNATURE(self._external.call)(self._external.state, *addresses):
            raise error_of(status)
        return results
