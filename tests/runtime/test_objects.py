"""Object code is made, loaded and unloaded without end in a long-lived process."""

import ctypes
import gc

import pytest

from hloom.backend.objects import Code, compiled
from hloom.backend.processor import this_processor

LIBC = ctypes.CDLL(None)


def returning(number):
    return Code(compiled(f"define i32 @f() {{\n ret i32 {number}\n}}", this_processor()), "f")


def heap_bytes():
    gc.collect()
    LIBC.mallinfo2.restype = type("Heap", (ctypes.Structure,), {"_fields_": [("at", ctypes.c_size_t * 10)]})
    return LIBC.mallinfo2().at[7]  # uordblks


def test_code_outlives_its_neighbours_and_the_linker_that_loaded_it():
    kept = [returning(number) for number in range(80)][::20]
    gc.collect()
    assert [ctypes.CFUNCTYPE(ctypes.c_int32)(code["f"])() for code in kept] == [0, 20, 40, 60]


@pytest.mark.skipif(not hasattr(LIBC, "mallinfo2"), reason="needs glibc's statistics")
def test_dropped_code_leaves_only_what_llvmlite_cannot_free():
    """That is 1.5 KB of each pass builder."""

    def after(count):
        for number in range(count):
            returning(number)
        return heap_bytes()

    before = after(64)
    assert after(256) - before < 256 * 3000
