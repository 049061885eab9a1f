"""Reads one part of an array in a file straight into its buffer, and neither holds nor maps the rest."""

from __future__ import annotations

import json
import math
import operator
import struct
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors

from hloom.formats.arrays.files import read_npy_header, reporting_damage, safetensors_dtype
from hloom.formats.arrays.names import Unordered, in_parameter_order, true_dtype
from hloom.ir import Array, Dims, Module
from hloom.records import record

_CHUNK_BYTES = 1 << 24
_CHECKED_BYTES = 1 << 20
_MAX_HEADER_BYTES = 100_000_000


@record
class StoredArray:
    path: Path
    shape: Dims
    dtype: np.dtype[Any]
    offset: int
    is_fortran: bool = False
    member: str | None = None
    """Its name in an `.npz`."""
    is_compressed: bool = False
    """If so, `offset` counts within the member."""

    def check(self) -> None:
        """Reads a member of an `.npz` to its end, since its checksum covers the whole."""
        if self.member is not None:
            with (
                reporting_damage(self.path),
                zipfile.ZipFile(self.path) as archive,
                archive.open(self.member) as stream,
            ):
                while stream.read(_CHECKED_BYTES):
                    pass

    def read(self, index: Sequence[slice], out: Array) -> None:
        """Fills `out`; through a small buffer, if it is laid out otherwise than the file."""
        shape, starts = self.shape, [piece.start for piece in index]
        if self.is_fortran:
            shape, starts, out = shape[::-1], starts[::-1], out.T
        if not out.size:
            return
        # From the last dimension that is cut onwards, the part lies in the file in unbroken runs.
        outer = max((dim for dim, size in enumerate(shape) if size != out.shape[dim]), default=0)
        strides = [math.prod(shape[dim + 1 :]) * self.dtype.itemsize for dim in range(len(shape))]
        first = self.offset + sum(map(operator.mul, starts, strides))
        with reporting_damage(self.path), self._open() as stream:
            for at in np.ndindex(out.shape[:outer]):
                stream.seek(first + sum(map(operator.mul, at, strides)))
                run = np.atleast_1d(out)[at]
                step = max(_CHUNK_BYTES // (run.nbytes // len(run)), 1)
                for start in range(0, len(run), step):
                    self._fill(stream, run[start : start + step])

    def _fill(self, stream: Any, out: Array) -> None:
        buffer = (
            out if out.flags.c_contiguous and out.dtype == self.dtype else np.empty(out.shape, self.dtype)
        )
        rest = buffer.reshape(-1).view(np.uint8)
        while rest.size:
            count = stream.readinto(rest.data)
            if not count:
                raise ValueError("it ends before its array does")
            rest = rest[count:]
        if buffer is not out:
            out[...] = buffer

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        if self.member is None or not self.is_compressed:
            with self.path.open("rb", buffering=0) as stream:
                yield stream
        else:
            with zipfile.ZipFile(self.path) as archive, archive.open(self.member) as stream:
                yield stream


def stored_arguments(module: Module, paths: Sequence[Path]) -> list[StoredArray]:
    """What `read_arguments` would read, from the headers alone."""
    arrays = in_parameter_order(module, [_contents(path) for path in paths])
    for number, (array, shape) in enumerate(zip(arrays, module.argument_shapes)):
        arrays[number] = replace(array, dtype=true_dtype(array.dtype, shape))
    return arrays


def _contents(path: Path) -> list[tuple[str, StoredArray]]:
    with reporting_damage(path), path.open("rb") as stream:
        start = stream.peek(9)
        if start.startswith(b"\x93NUMPY"):
            return [("", _npy(path, stream))]
        if start.startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:
                return [
                    (m.filename.removesuffix(".npy"), _member(path, stream, archive, m))
                    for m in archive.filelist
                ]
        if start[8:9] == b"{":
            return Unordered(_safetensors(path, stream))
        raise ValueError("it is not an .npy, .npz or .safetensors file")


def _npy(path: Path, stream: IO[bytes]) -> StoredArray:
    shape, is_fortran, dtype = read_npy_header(stream)
    return StoredArray(path, shape, dtype, stream.tell(), is_fortran)


def _member(path: Path, stream: IO[bytes], archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> StoredArray:
    with archive.open(member) as inner:
        array = replace(_npy(path, inner), member=member.filename)
    if array.offset + math.prod(array.shape) * array.dtype.itemsize > member.file_size:
        raise ValueError(f"its member {member.filename!r} ends before its array does")
    if member.compress_type != zipfile.ZIP_STORED:
        return replace(array, is_compressed=True)
    # The data follow the member's local header, which ends in the lengths of its name and its extra field.
    stream.seek(member.header_offset + 26)
    lengths = struct.unpack("<HH", stream.read(4))
    return replace(array, offset=stream.tell() + sum(lengths) + array.offset)


def _safetensors(path: Path, stream: IO[bytes]) -> Iterator[tuple[str, StoredArray]]:
    with safetensors.safe_open(path, "numpy"):  # checks that the tensors fill the file, and reads none
        length = int.from_bytes(stream.read(8), "little")
    try:
        tensors = json.loads(stream.read(min(length, _MAX_HEADER_BYTES)))
        for name in tensors.keys() - {"__metadata__"}:
            shape, dtype = (
                tuple(map(int, tensors[name]["shape"])),
                safetensors_dtype(name, tensors[name]["dtype"]),
            )
            start, end = map(int, tensors[name]["data_offsets"])
            if start < 0 or end - start != math.prod(shape) * dtype.itemsize:
                raise ValueError(f"the offsets of {name!r} do not fit its shape")
            yield name, StoredArray(path, shape, dtype, 8 + length + start)
    except (KeyError, TypeError):
        raise ValueError("its header is damaged") from None
