"""The ordinal of the device that a thread runs, kept where native code can read it. It is 0 unless set."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

_libc = ctypes.PyDLL(None)  # keeps the GIL, which costs more to hand over than these calls take
_libc.pthread_getspecific.restype = ctypes.c_int64


def new_key() -> ctypes.c_uint32:
    """For `pthread_getspecific`."""
    key = ctypes.c_uint32()
    _libc.pthread_key_create(ctypes.byref(key), None)
    return key


KEY = new_key()


def current_ordinal() -> int:
    return int(_libc.pthread_getspecific(KEY))


@contextmanager
def holding(key: ctypes.c_uint32, word: int) -> Iterator[None]:
    outer = _libc.pthread_getspecific(key)
    try:
        _libc.pthread_setspecific(key, ctypes.c_int64(word))
        yield
    finally:
        _libc.pthread_setspecific(key, ctypes.c_int64(outer))


def as_ordinal(ordinal: int) -> AbstractContextManager[None]:
    return holding(KEY, ordinal)
