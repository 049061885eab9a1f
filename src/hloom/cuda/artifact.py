"""What the CUDA back end hands to its executables.

The object code runs on the host. It exports one function, and imports nothing:

    int32_t hloom_main(const CUdeviceptr *arguments, const CUdeviceptr *results, struct Context *context);

That puts the whole program on a stream, and waits only where the host must read a value to go on. The GPU's
context must be current. Buffers are dense, row-major and aligned to 16 bytes, and do not overlap unless
donated. A positive status is the driver's or cuBLAS's. Status -1 - n means that bounds check n of `externals`
failed.
"""

from __future__ import annotations

import ctypes

from hloom.backend.artifact import Artifact
from hloom.records import record


class Context(ctypes.Structure):
    """Of one call, which changes it. Every field is a word."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            "driver",  # the table of driver functions
            "blas",  # a `Blas`, if the program needs one
            "kernels",  # a `CUfunction` for each of `kernel_names`
            "constants",  # on the device
            "arena",  # on the device: `arena_bytes`, with any contents
            "stream",
            "timers",  # when profiling: nanoseconds and runs for each kernel record, added to
            "start",  # when profiling: two events
            "end",
            "status",  # 0 at first. Once it is not, nothing more is launched
            "index",  # the one that failed a bounds check
        )
    )


OFFSETS = {name: getattr(Context, name).offset for name, *_ in Context._fields_}


@record
class GpuArtifact(Artifact):
    module: str
    """The kernels, as the driver loads them."""
    kernel_names: tuple[str, ...]
    needs_blas: bool
