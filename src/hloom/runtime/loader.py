"""The runtime's own LLVM IR into this process, by way of the disk cache."""

from __future__ import annotations

from collections.abc import Callable

from hloom.backend.objects import Code, assemble, compiled, llvm_version
from hloom.backend.processor import Processor, this_processor
from hloom.runtime.cache import disk


def load_ir(text: str, *exports: str) -> Code:
    """Fixed glue."""
    return Code(_object_code(text, assemble, this_processor().triple), *exports)


def load_tuned_ir(text: str, *exports: str) -> Code:
    """Optimised, for this very processor."""
    return Code(_object_code(text, compiled, repr(this_processor())), *exports)


def _object_code(text: str, make: Callable[[str, Processor], bytes], made_for: str) -> bytes:
    key = disk.key_of(text, made_for, llvm_version())
    object_code = disk.load(key)
    if object_code is None:
        object_code = make(text, this_processor())
        disk.store(key, object_code)
    return object_code
