"""The XLA FFI handler that runs a compiled program, with no Python on its path unless the program fails.

One handler serves every program. Its only attribute is the ticket of a `Record`.
"""

from __future__ import annotations

import copy
import ctypes
import re
import sys
import traceback
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import jax
import numpy as np

from hloom.backend.objects import Code, once
from hloom.backend.templates import template
from hloom.errors import Error, InternalError
from hloom.ir import Array
from hloom.jax.interrupts import raise_on_return
from hloom.runtime import ordinal
from hloom.runtime.buffers import address_of, words
from hloom.runtime.calls import tickets
from hloom.runtime.calls.callbacks import Callback, is_from_signal
from hloom.runtime.executable import Executable
from hloom.runtime.loader import load_ir
from hloom.runtime.status import error_of

XLA_ERRORS = (jax.errors.JaxRuntimeError, ValueError)
"""What JAX raises for a failed call: the second on its C++ path."""

_CREATE_ERROR, _SET_STATE, GET_STATE, _CREATE_FUTURE, _SET_AVAILABLE, _SET_ERROR, RUN_ID, _ORDINAL = (
    6, 13, 14, 19, 20, 21, 22, 23,
)  # fmt: skip
"""The words of XLA_FFI_Api that hold these functions."""
INSTANTIATE, _INTERNAL = 0, 13
_LOST = "a program of hloom's failed, and so did the report of it"

_HANDLER = template(__file__, "handler.ll")
_SITES = np.zeros(tickets.SLOTS, np.int64)
_held: dict[int, object] = {}
"""By slot, the programs that XLA may still be running after their executables are gone from Python."""


@once
def _register() -> tuple[Code, Any, object]:
    """The handler's code, its `@process`, and what else must stay alive."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    version = dict(re.findall(r"#define XLA_FFI_API_(MAJOR|MINOR) (\d+)", header))
    text = _HANDLER.substitute(
        major=version["MAJOR"], minor=version["MINOR"], slots=tickets.SLOTS,
        stale=tickets.STALE, stale_length=len(tickets.STALE) + 1, lost=_LOST, lost_length=len(_LOST) + 1,
        CREATE_ERROR=_CREATE_ERROR, SET_STATE=_SET_STATE, ORDINAL=_ORDINAL,
        INSTANTIATE=INSTANTIATE, INTERNAL=_INTERNAL,
    )  # fmt: skip
    code, report = load_ir(text, "hloom_handler", "hloom_drop_site", "process"), Callback(_report, 3)
    process = (ctypes.c_int64 * 6).from_address(code["process"])
    process[:4] = [address_of(tickets.TABLE), ordinal.KEY.value, report.call, report.state]
    process[5] = address_of(_SITES)
    site_type = words([24, 0, code["hloom_drop_site"], 0, 0])
    handler = _capsule(code["hloom_handler"])
    jax.ffi.register_ffi_type(
        "hloom_site",
        {"type_id": _capsule(_site_type_id(process)), "type_info": _capsule(ctypes.addressof(site_type))},
    )
    jax.ffi.register_ffi_target(tickets.TARGET, handler)
    for target in tickets.MESH_TARGET, tickets.BACKGROUND_TARGET:
        jax.ffi.register_ffi_target(target, {"instantiate": handler, "execute": handler})
    return code, process, (report, site_type, tickets.TABLE, _SITES, _held)


def register_for(platform: str) -> None:
    """Makes the handler known on another platform than the CPU, for calls on one device."""
    jax.ffi.register_ffi_target(tickets.TARGET, _capsule(_register()[0]["hloom_handler"]), platform)


def _capsule(address: int) -> Any:
    return jax.ffi.pycapsule(ctypes.c_void_p(address))  # type: ignore[no-untyped-call]


def _site_type_id(process: Any) -> int:
    return ctypes.addressof(process) + 32


def site_type() -> int:
    return _site_type_id(_register()[1])


class Record:
    """`%Record` in `handler.ll`. XLA is given its ticket before the program is compiled."""

    def __init__(self) -> None:
        _register()
        self.ticket = tickets.issue(self)

    def fill(self, executable: Executable, bound: Mapping[int, Array]) -> None:
        """`bound` holds the arguments that XLA does not pass. They and the executable outlive all calls."""
        signature = executable.signature
        self.point_at(*executable.native, len(signature.arguments), len(signature.results), bound)

    def point_at(
        self, run: int, handle: int, count: int, results: int, bound: Mapping[int, Array | int]
    ) -> None:
        """Has the handler call `run(handle, arguments, results, frame)`, with so many of each.

        A bound argument on a GPU is given by its address there.
        """
        addresses = {i: each if isinstance(each, int) else address_of(each) for i, each in bound.items()}
        self._arguments = words([addresses.get(i, 0) for i in range(count)])
        self._results = words([0] * results)
        self._fields = words([run, handle, count, *map(ctypes.addressof, (self._arguments, self._results))])
        tickets.validate(self.ticket, ctypes.addressof(self._fields))


def hold_for_xla(ticket: int, program: object) -> None:
    """Keeps a program alive until XLA has dropped its call sites, which must exist by now."""
    if not _SITES[ticket % tickets.SLOTS]:
        raise InternalError("XLA has not announced the call site of a program")
    _held[ticket % tickets.SLOTS] = program


def release_dropped() -> None:
    for slot in list(_held):
        if not _SITES[slot]:
            _held.pop(slot, None)


_FRAME = ctypes.c_int64 * 22
_QUICK = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
_RESUMING = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
"""Without the GIL, since XLA goes on with its program inside such a call."""
_failures: deque[tuple[str, BaseException]] = deque(maxlen=64)
"""Recent ones, by message. A program may fail on another thread than its caller's."""


class Call:
    """One call of the handler, as XLA's API tells of it. `finish` alone may be used after it has returned."""

    def __init__(self, frame: int) -> None:
        self._frame = _FRAME.from_address(frame)
        self._api, self._context = ctypes.cast(self._frame[2], ctypes.POINTER(ctypes.c_int64)), self._frame[3]

    def _ask(self, function: int, *fields: int, kind: Any = _QUICK) -> int:
        """Returns the last field, where XLA puts its answer."""
        arguments = words([8 * (2 + len(fields)), 0, *fields])
        if kind(self._api[function])(arguments):
            raise InternalError(f"XLA refused function {function} of its FFI")
        return int(arguments[-1])

    def defer(self) -> None:
        """Lets XLA do other work, and keep the buffers, until `finish`."""
        self._frame[-1] = self._future = self._ask(_CREATE_FUTURE, 0)

    def finish(self, error: BaseException | None) -> None:
        if error is None:
            self._ask(_SET_AVAILABLE, self._future, kind=_RESUMING)
        else:
            self._ask(_SET_ERROR, self._future, self.xla_error(error), kind=_RESUMING)

    def xla_error(self, error: BaseException) -> int:
        """XLA carries only a message, so the exception waits for `reraise`."""
        if isinstance(error, Error):
            message = str(error)
        else:
            message = "a callback failed:\n" + "".join(traceback.format_exception(error))
        encoded = message.encode(errors="backslashreplace").partition(b"\0")[0]
        if isinstance(error, Error) or is_from_signal(error):
            _failures.appendleft((encoded.decode(), error.with_traceback(None)))
        text = ctypes.create_string_buffer(encoded)
        return int(_QUICK(self._api[_CREATE_ERROR])(words([32, 0, ctypes.addressof(text), _INTERNAL])))


def _report(frame: int, status: int, out: int) -> None:
    error = error_of(status)
    is_interrupt = is_from_signal(error)
    ctypes.c_int64.from_address(out).value = Call(frame).xla_error(error)
    if is_interrupt:
        raise_on_return(error, sys._getframe().f_back)


def reraise(error: Exception) -> NoReturn:
    """Raises the `hloom.Error` or the interrupt behind XLA's error, if there is one.

    A callback's exception stays wrapped as it is under `jax.jit`, since libraries catch it in that form.
    """
    for message, original in list(_failures):
        if message in str(error):
            raise copy.copy(original) from None  # a traceback on the original would keep the caller's arrays
    raise error
