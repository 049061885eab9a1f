"""What `hloom.compile` returns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from hloom.backend.artifact import Report
from hloom.errors import InvalidError, UnsupportedError
from hloom.ir import Array, Module, Shape
from hloom.options import Options
from hloom.records import record
from hloom.runtime.buffers import conform, dims_of
from hloom.runtime.calls.externals import Supplier
from hloom.runtime.status import error_of


@record
class Signature:
    """A program as its callers see it, with tuples flattened."""

    name: str
    argument_names: tuple[str, ...]
    arguments: tuple[Shape, ...]
    results: tuple[Shape, ...]

    @staticmethod
    def of(module: Module) -> Signature:
        names = tuple(
            parameter.name for parameter in module.entry.parameters for _ in parameter.shape.leaves()
        )
        return Signature(module.name, names, tuple(module.argument_shapes), tuple(module.result_shapes))

    @property
    def bytes(self) -> int:
        return sum(shape.bytes for shape in self.arguments + self.results)

    def describe(self, index: int) -> str:
        name = self.argument_names[index]
        return f"argument {index}" + (f" ({name[:80]})" if name else "")

    def check_count(self, count: int) -> None:
        if count != len(self.arguments):
            shapes = ", ".join(map(str, self.arguments[:8])) + ", ..." * (len(self.arguments) > 8)
            wanted = f"{len(self.arguments)} argument{'s' * (len(self.arguments) != 1)}"
            raise InvalidError(f"{self.name[:80]} takes {wanted} ({shapes}), but was given {count}")


class Executable(ABC):
    """A compiled program. Call it on arrays, from any number of threads, for a tuple of NumPy arrays."""

    def __init__(self, signature: Signature, read: Callable[[], Module]) -> None:
        self.signature, self._read = signature, read

    @abstractmethod
    def __call__(self, *arrays: Any) -> tuple[Array, ...]: ...

    @cached_property
    def module(self) -> Module:
        """The program as it was given, before any pass."""
        return self._read()

    @property
    def report(self) -> Report:
        """The kernels, temporaries and copies that the compiler decided on."""
        raise self._not_native()

    @property
    def temporary_bytes(self) -> int:
        """The memory that one call needs besides its arguments and results."""
        raise self._not_native()

    def timings(self) -> list[tuple[int, int]]:
        """Nanoseconds and runs so far for each of `report.kernels`, if compiled with `profile=True`."""
        raise self._not_native()

    @property
    def native(self) -> tuple[int, int]:
        """The addresses of `int32_t run(void *handle, void *const *arguments, void *const *results)` and of
        its handle, which are good while this object lives."""
        raise self._not_native()

    @staticmethod
    def raise_for(status: int) -> None:
        """Raises what a non-zero status from `native` stands for."""
        if status:
            raise error_of(status)

    def _not_native(self) -> UnsupportedError:
        return UnsupportedError(f"{self.signature.name[:80]} is not one static program in native code")

    def check_arguments(self, arrays: Sequence[Any]) -> list[Array]:
        """The arguments as dense, row-major arrays, or an error that names the wrong one."""
        if len(arrays) != len(self._expected):
            self.signature.check_count(len(arrays))
        checked = list(arrays)
        for index, (dims, dtype) in enumerate(self._expected):
            array = checked[index]
            if type(array) is np.ndarray and array.dtype is dtype and array.shape == dims:
                flags = array.flags
                if flags.c_contiguous and flags.aligned:
                    continue
            checked[index] = conform(array, self.signature.arguments[index], self.signature.describe(index))
        return checked

    @cached_property
    def _expected(self) -> list[tuple[tuple[int, ...], np.dtype[Any]]]:
        return [(dims_of(shape), shape.type.dtype) for shape in self.signature.arguments]

    def __repr__(self) -> str:
        return f"<hloom.Executable {self.signature.name}>"


class Loaded(Protocol):
    """An artifact that its back end has brought into this process."""

    def executable(
        self, signature: Signature, read: Callable[[], Module], options: Options, externals: Supplier | None
    ) -> Executable:
        """`externals` is asked first for each external call."""
