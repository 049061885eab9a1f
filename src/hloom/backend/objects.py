"""Object code from LLVM IR, and into this process."""

from __future__ import annotations

import ctypes
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, wraps
from typing import Any, TypeVar

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from hloom.backend.processor import Processor, this_processor

T = TypeVar("T")
_numbers = itertools.count()
_LIBRARIES_PER_LINKER = 32
"""A linker keeps 10 KB of each library that it has unloaded, and weighs as much as 12 of those."""


def once(make: Callable[[], T]) -> Callable[[], T]:
    """`functools.cache` for what must never be made twice: a loser's code would be freed while in use."""
    lock = threading.Lock()
    made: list[T] = []

    @wraps(make)
    def get() -> T:
        if not made:
            with lock:
                if not made:
                    made.append(make())
                    ctypes.pythonapi.Py_IncRef(
                        ctypes.py_object(made)
                    )  # threads may use it while Python exits
        return made[0]

    return get


class Code:
    """One object or several, linked against the process's libraries, and unloaded when this object dies."""

    def __init__(self, objects: bytes | Sequence[bytes], *exports: str) -> None:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for object_code in [objects] if isinstance(objects, bytes) else objects:
            builder.add_object_img(object_code)
        for name in exports:
            builder.export_symbol(name)
        number = next(_numbers)
        self._library = builder.link(_linker(number // _LIBRARIES_PER_LINKER), f"hloom{number}")

    def __getitem__(self, name: str) -> int:
        return int(self._library[name])


@lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    """One that is no longer the newest lives as long as any of its libraries."""
    # JITLink keeps an object's sections together, which the small code model relies on.
    return llvm.create_lljit_compiler(this_processor().machine(), use_jit_link=True)


def assemble(text: str, target: Processor) -> bytes:
    """Object code for any processor of the target's architecture, from IR that needs no optimising."""
    machine = Processor(target.triple, "", ()).machine(level=1)
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        return bytes(machine.emit_object(module))


def optimized(text: str, machine: Any) -> Any:
    """An LLVM module. Vectors, hoisting and sharing are explicit already, so LLVM has little to do."""
    context = llvm.create_context()
    code = llvm.parse_assembly(text, context)
    # Holds the context from outside. In one cycle of garbage it would go first, and free the module too.
    weakref.finalize(code, id, context)
    code.triple, code.data_layout = machine.triple, str(machine.target_data)
    code.verify()
    with _Passes() as passes:
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(code, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return code


class _Passes(llvm.ModulePassManager):  # type: ignore[misc]
    """llvmlite's own inherits a method that frees nothing, ahead of this one."""

    _dispose = llvm.NewPassManager._dispose


def compiled(text: str, target: Processor, level: int = 2) -> bytes:
    """The object code of `optimized`. Several threads can be in LLVM's code generator at once."""
    with (
        target.lent_machine(level) as machine,
        optimized(text, machine) as code,
        ffi.OutputString() as message,
    ):
        buffer = _emit_unlocked()(machine, code, 1, message)
        if not buffer:
            raise RuntimeError(str(message))
    try:
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


@cache
def _emit_unlocked() -> Any:
    """`machine.emit_object` without llvmlite's one lock, which LLVM needs only for a shared context."""
    locked = ffi.lib.LLVMPY_TargetMachineEmitToMemory
    prototype = ctypes.CFUNCTYPE(locked.restype, *locked.argtypes)
    return prototype(("LLVMPY_TargetMachineEmitToMemory", ffi.lib))


@cache
def llvm_version() -> str:
    return ".".join(map(str, llvm.llvm_version_info))
