"""The table of CUDA driver functions that hloom uses, and a GPU as Python sees it through them.

`nvidia.py` fills the table from NVIDIA's driver. `emulator/` fills it too, and must supply:

- `emulated_driver() -> Driver` in `hloom.cuda.emulator`, the same object each time, with `loads="llvm"`.
- A C function for each of `SIGNATURES`, good for the life of the process, and callable from any thread with
  or without the GIL. Each returns a `CUresult`, and does what the remark beside it says.
- Streams that may do all work at once. A fault in a kernel is the status of its launch or of a later call.

Handles and device addresses are any non-zero 64-bit numbers. Nothing else reads or writes at a device
address. No copy or allocation is empty.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Mapping, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cached_property
from typing import Any, Literal

from hloom.cuda import blas
from hloom.cuda.blas import Blas
from hloom.cuda.device import ARCHITECTURES
from hloom.errors import Error, InternalError, UnsupportedError
from hloom.records import record

_P, _ADDRESS = c_void_p, c_uint64
SIGNATURES: dict[str, tuple[Any, ...]] = {
    # (status, const char **name): "CUDA_ERROR_...", to which an emulator may add what went wrong
    "cuGetErrorName": (c_int, _P),
    "cuDeviceGet": (_P, c_int),  # (int *device, ordinal)
    # (int *value, attribute, device): only 75 and 76, the compute capability's two digits
    "cuDeviceGetAttribute": (_P, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (_P, c_int),  # (context *, device)
    # Every function below these two needs a context on its thread's stack.
    "cuCtxPushCurrent": (_P,),  # (context)
    "cuCtxPopCurrent": (_P,),  # (context *)
    "cuCtxSynchronize": (),
    # (module *, text ending in a zero, count, int *options, void **values): options 5 and 6, an error log
    "cuModuleLoadDataEx": (_P, c_char_p, c_uint, _P, _P),
    "cuModuleGetFunction": (_P, _P, c_char_p),  # (function *, module, name)
    "cuModuleUnload": (_P,),  # (module)
    # A pool only decides when freed memory goes back to the system.
    "cuMemPoolCreate": (_P, _P),  # (pool *, const properties *)
    "cuMemPoolSetAttribute": (_P, c_int, _P),  # (pool, attribute, value *)
    "cuMemPoolTrimTo": (_P, c_size_t),  # (pool, bytes to keep)
    # (address *, bytes, pool, stream): aligned to 256 and with any contents, or OUT_OF_MEMORY
    "cuMemAllocFromPoolAsync": (_P, c_size_t, _P, _P),
    "cuMemFreeAsync": (_ADDRESS, _P),  # (address, stream)
    "cuMemcpyHtoDAsync": (_ADDRESS, _P, c_size_t, _P),  # (to, from, bytes, stream)
    "cuMemcpyDtoHAsync": (_P, _ADDRESS, c_size_t, _P),
    "cuMemcpyDtoDAsync": (_ADDRESS, _ADDRESS, c_size_t, _P),
    "cuStreamCreate": (_P, c_uint),  # (stream *, flags)
    "cuStreamSynchronize": (_P,),  # (stream)
    "cuEventCreate": (_P, c_uint),  # (event *, flags)
    "cuEventRecord": (_P, _P),  # (event, stream)
    "cuEventSynchronize": (_P,),  # (event)
    "cuEventElapsedTime": (_P, _P, _P),  # (float *milliseconds, start, end)
    "cuEventDestroy": (_P,),  # (event)
    # (function, blocks, 1, 1, threads, 1, 1, 0 shared bytes, stream, void **parameters, null), where
    # `parameters[n]` points to the device address that is parameter n, and is good only during the call
    "cuLaunchKernel": (_P, *[c_uint] * 7, _P, _P, _P),
}
"""The parameters of each function, as in the `cuda.h` of `VERSION`. Native code has them in this order."""
NUMBERS = {name: number for number, name in enumerate(SIGNATURES)}
VERSION = 12010
OUT_OF_MEMORY = 2
PADDING = 256
"""Allocations are aligned to this, and a multiple of it."""

_MAJOR, _MINOR = 75, 76
_ERROR_LOG, _ERROR_LOG_BYTES = 5, 6
_RELEASE_THRESHOLD = 4
_NON_BLOCKING = 1


@record(eq=False)
class Driver:
    addresses: Mapping[str, int]
    """Of each of `SIGNATURES`."""
    loads: Literal["ptx", "llvm"]
    """Whether a module's text is `Kernels.ptx()` or `Kernels.llvm()`."""
    load_blas: Callable[[], Mapping[str, int]]
    """Gives the address of each of `blas.SIGNATURES`."""


class Gpu:
    """One device, with a stream and a pool of memory that last as long as the process.

    It works in the primary context, which JAX and PyTorch use too. `with gpu:` makes that current.
    """

    def __init__(self, driver: Driver, ordinal: int = 0) -> None:
        self.driver, self.ordinal = driver, ordinal
        self.table = (c_void_p * len(SIGNATURES))(*(driver.addresses[name] for name in SIGNATURES))
        self._functions: dict[str, Callable[..., int]] = {
            name: ctypes.CFUNCTYPE(c_int, *parameters)(driver.addresses[name])
            for name, parameters in SIGNATURES.items()
        }
        device = self._get(c_int, "cuDeviceGet", ordinal)
        major, minor = (self._get(c_int, "cuDeviceGetAttribute", each, device) for each in (_MAJOR, _MINOR))
        usable = [each for each in ARCHITECTURES if each <= 10 * major + minor]
        if not usable:
            raise UnsupportedError(f"the GPU is sm_{major}{minor}, but hloom needs sm_{ARCHITECTURES[0]}")
        self.architecture = max(usable)
        self.context = self._get(c_void_p, "cuDevicePrimaryCtxRetain", device)
        with self:
            self.stream = self._get(c_void_p, "cuStreamCreate", _NON_BLOCKING)
            # A `CUmemPoolProps` of 88 bytes: pinned, not shared with other processes, on a device, this one.
            self._pool = self._get(c_void_p, "cuMemPoolCreate", (c_uint * 22)(1, 0, 1, ordinal))
            # Otherwise each wait gives freed memory back, and mapping it again takes longer than a kernel.
            self.call("cuMemPoolSetAttribute", self._pool, _RELEASE_THRESHOLD, byref(c_uint64(2**64 - 1)))

    def __enter__(self) -> Gpu:
        self.call("cuCtxPushCurrent", self.context)
        return self

    def __exit__(self, *_: object) -> None:
        self.call("cuCtxPopCurrent", byref(c_void_p()))

    def call(self, name: str, *arguments: object) -> None:
        if status := self._functions[name](*arguments):
            raise self.error(status, name)

    def _get(self, kind: Any, name: str, *arguments: object) -> int:
        """What a function writes through its first parameter."""
        result = kind()
        self.call(name, byref(result), *arguments)
        return int(result.value or 0)

    def error(self, status: int, doing: str) -> Error:
        if status in (OUT_OF_MEMORY, blas.ALLOC_FAILED):
            return UnsupportedError(f"the GPU has not enough free memory for {doing}")
        if status > blas.FAILED:
            return InternalError(f"cuBLAS failed in {doing}: status {status - blas.FAILED}")
        name = c_char_p()
        known = not self._functions["cuGetErrorName"](status, byref(name)) and name.value
        text = known.decode(errors="replace") if known else f"status {status}"
        return InternalError(f"CUDA failed in {doing}: {text}")

    def allocate(self, size: int) -> int:
        """The address of memory that is good for work on `stream`."""
        address, padded = c_uint64(), max(size + -size % PADDING, PADDING)
        allocate = self._functions["cuMemAllocFromPoolAsync"]
        if status := allocate(byref(address), padded, self._pool, self.stream):
            raise self.error(status, f"an allocation of {size:,} bytes")
        return address.value

    def free(self, address: int) -> None:
        """Takes effect after the work that is now on `stream`."""
        self.call("cuMemFreeAsync", address, self.stream)

    def upload(self, to: int, source: int, size: int) -> None:
        """The source must be left as it is until `wait`."""
        if size:
            self.call("cuMemcpyHtoDAsync", to, source, size, self.stream)

    def download(self, to: int, source: int, size: int) -> None:
        """The bytes are there after `wait`."""
        if size:
            self.call("cuMemcpyDtoHAsync", to, source, size, self.stream)

    def copy(self, to: int, source: int, size: int) -> None:
        if size:
            self.call("cuMemcpyDtoDAsync", to, source, size, self.stream)

    def wait(self) -> None:
        self.call("cuStreamSynchronize", self.stream)

    def trim(self) -> None:
        """Gives the pool's free memory back, for other libraries to use."""
        self.wait()
        self.call("cuMemPoolTrimTo", self._pool, 0)

    def load(self, text: str, names: Sequence[str]) -> tuple[int, list[int]]:
        """A module, for `cuModuleUnload`, and its kernels of those names."""
        module, log = c_void_p(), ctypes.create_string_buffer(2048)
        options = (c_int * 2)(_ERROR_LOG, _ERROR_LOG_BYTES)
        values = (c_void_p * 2)(ctypes.addressof(log), len(log) - 1)
        if status := self._functions["cuModuleLoadDataEx"](byref(module), text.encode(), 2, options, values):
            said = log.value.decode(errors="replace").strip()
            raise self.error(status, "loading the kernels" + f" ({said})" * bool(said))
        kernels = [self._get(c_void_p, "cuModuleGetFunction", module, name.encode()) for name in names]
        return int(module.value or 0), kernels

    @cached_property
    def blas(self) -> Blas:
        """One handle serves all programs, since each takes megabytes of the GPU's memory."""
        addresses, handle = self.driver.load_blas(), c_void_p()
        create, set_stream, gemm = (addresses[name] for name in blas.SIGNATURES)
        with self:
            if status := ctypes.CFUNCTYPE(c_int, _P)(create)(byref(handle)):
                raise self.error(blas.FAILED + status, "setting up matrix products")
        return Blas(handle, set_stream, gemm, 0)

    def event(self) -> int:
        """A new one, for `cuEventDestroy`."""
        return self._get(c_void_p, "cuEventCreate", 0)

    def release_with(self, owner: object, release: Callable[[], object]) -> None:
        """Calls `release` in this context when `owner` dies. At exit the driver releases all by itself."""
        weakref.finalize(owner, self._release, release).atexit = False

    def _release(self, release: Callable[[], object]) -> None:
        with self:
            release()
