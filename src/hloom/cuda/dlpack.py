"""DLPack's capsules, by which libraries lend each other arrays without a copy."""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from hloom.ir import ElementType, Shape
from hloom.records import record
from hloom.runtime.calls.externals import capsule_address

CUDA, EXTENSION, CUDA_MANAGED = 2, 12, 13
"""Kinds of device. The second is for those that DLPack does not know, such as an emulator."""

_KINDS = {"signed": 0, "unsigned": 1, "float": 2, "complex": 5}
_EIGHT_BITS = "e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"
_NAMED = {"bf16": 4, "pred": 6} | {f"f8{name}": code for code, name in enumerate(_EIGHT_BITS, 7)}
_CODES = {
    type: (_NAMED.get(type.text) or _KINDS[type.kind], 8 * type.bytes)
    for type in ElementType
    if type.bits >= 8 or type.text in _NAMED
}
"""Narrower types are left out: DLPack packs them, and hloom gives each a byte."""
_TYPES = {code: type for type, code in _CODES.items()}


class _Tensor(ctypes.Structure):
    """`DLTensor`, with which a `DLManagedTensor` begins."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("dims", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset", ctypes.c_uint64),
    )


@record
class Loan:
    """Another library's array. The capsule is never marked as used, so it ends the loan when it dies."""

    address: int
    shape: Shape
    capsule: object


def borrow(array: Any, stream: int) -> Loan:
    """The lender makes `stream` wait until the array is ready. Raises `BufferError` if it will not do."""
    capsule = array.__dlpack__(stream=stream)
    tensor = _Tensor.from_address(capsule_address(capsule))
    type, dims = _TYPES.get((tensor.code, tensor.bits)), tuple(tensor.dims[: tensor.rank])
    if type is None or tensor.lanes != 1:
        raise BufferError(f"hloom has no type for DLPack's code {tensor.code} of {tensor.bits} bits")
    step = 1
    for dim in reversed(range(len(dims))) if tensor.strides and 0 not in dims else ():
        if dims[dim] > 1 and tensor.strides[dim] != step:
            raise BufferError("it is not dense and row-major; pass a contiguous copy")
        step *= dims[dim]
    return Loan(tensor.data + tensor.offset, Shape(type, dims), capsule)


def lend(address: int, shape: Shape, device: tuple[int, int], owner: object) -> object:
    """A capsule that keeps `owner` alive.

    NumPy makes it, for an array that it never reads, and so supplies the native code that ends the loan.
    """
    if shape.type not in _CODES:
        raise BufferError(f"DLPack cannot carry {shape.type} with a byte for each element")
    alike = np.dtype(np.complex128 if shape.type.bytes == 16 else f"u{shape.type.bytes}")
    interface = {"version": 3, "data": (address, False), "shape": shape.dims, "typestr": alike.str}
    capsule = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).__dlpack__()
    tensor = _Tensor.from_address(capsule_address(capsule))
    tensor.device[:] = device
    tensor.code, tensor.bits = _CODES[shape.type]
    return capsule
