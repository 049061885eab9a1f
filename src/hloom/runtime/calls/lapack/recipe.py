"""Checks a LAPACK call's buffers, and writes down the steps for one matrix as a table for the driver."""

from __future__ import annotations

import ctypes
import math
from dataclasses import replace
from typing import Any

import numpy as np

from hloom.backend.artifact import ExternalCall
from hloom.backend.objects import Code
from hloom.errors import InvalidError, UnsupportedError
from hloom.ir import Array, Dims, ElementType, Layout, Shape
from hloom.records import record
from hloom.runtime.buffers import ALIGNMENT, address_of, strides_of, words
from hloom.runtime.calls.attributes import read_attributes
from hloom.runtime.calls.externals import External, call_error
from hloom.runtime.calls.lapack.driver import ABSOLUTE, FIRST_BUFFER, SCRATCH, driver
from hloom.runtime.calls.lapack.library import integer_type, routine_address, thread_controls
from hloom.runtime.calls.lapack.own.vectors import for_type
from hloom.runtime.routines.writer import Routine
from hloom.runtime.workers import Workers

PREFIXES = {"s": ElementType.F32, "d": ElementType.F64, "c": ElementType.C64, "z": ElementType.C128}
_LEAST_THREADED = 256
"""From so many elements on, BLAS may share a matrix among threads of its own."""
_REPAYING_ELEMENTS, REPAYING_SIDE = 2_000_000, 700
"""That pays only with so many elements, or with both sides so long, though not for QR.

OpenBLAS's threads spin for milliseconds after a call, on the cores that the next kernels want.
"""
_MOST_TASKS = 48
"""OpenBLAS has working memory for 50 callers at once, or more."""
_CALL_CYCLES, _TASK_CYCLES = 500, 20_000
_TASK_TERMS, _SIDES_TOGETHER = 300_000, 32


@record
class Ref:
    """One matrix's part of a buffer, or scratch, or a constant."""

    base: int
    offset: int
    stride: int = 0
    type: ElementType = ElementType.U8
    size: int = 0

    def skip(self, elements: int) -> Ref:
        return replace(self, offset=self.offset + elements * self.type.bytes, size=self.size - elements)


@record
class Work:
    """Stands for two arguments, a workspace and its size, which the routine itself is asked for."""

    type: ElementType
    least: int
    """What the routine needs. Its own answer cannot show that this is too much, since it wraps around."""


Argument = Ref | Work | int | str
"""Numbers and letters are passed by reference."""


class Recipe:
    """A routine claims the operands and the results in order, and then lists its steps."""

    def __init__(
        self, call: ExternalCall, target: str, config: str, type: ElementType, workers: Workers
    ) -> None:
        self.type, self.integer = type, integer_type()
        self._largest = int(np.iinfo(self.integer.dtype).max)
        self._call, self._target, self._attributes = call, target, read_attributes(call, config)
        self._claimed = {"operand": 0, "result": 0}
        self._shapes = {"operand": call.operands, "result": call.results}
        self._batch: Dims | None = None
        self._workers, self._shares = workers, 1
        self._steps: list[int] = []
        self._constants: list[Array] = []
        self._routines: list[Code] = []
        self._scratch_bytes = 0

    def require(self, holds: bool, message: str) -> None:
        if not holds:
            raise call_error(self._call, InvalidError, f"{self._target}: {message}")

    def number(self, name: str) -> int:
        value = self._attributes.get(name)
        is_integer = isinstance(value, np.ndarray) and value.ndim == 0 and value.dtype.kind in "biu"
        self.require(is_integer, f"backend_config must give the integer {name}")
        return int(value)  # type: ignore[arg-type]

    def letter(self, name: str, choices: str) -> str:
        code = self.number(name)
        self.require(
            code in map(ord, choices), f"{name} is {code}, but must be the code of one of {choices!r}"
        )
        return chr(code)

    def dims(self, operand: int, rank: int) -> Dims:
        """An operand's last dimensions. Those before them, in the first operand asked for, are the batch."""
        self.require(operand < len(self._call.operands), f"operand {operand} is missing")
        shape = self._call.operands[operand]
        self.require(shape.rank >= rank, f"operand {operand} is {shape}, but must have rank {rank} or more")
        if self._batch is None:
            self._batch = shape.dims[:-rank]
        return shape.dims[-rank:]

    @property
    def count(self) -> int:
        """Of matrices in the batch."""
        return math.prod(self._batch or ())

    @property
    def has_more_operands(self) -> bool:
        return self._claimed["operand"] < len(self._call.operands)

    def operand(self, *dims: int, type: ElementType | None = None, batched: bool = True) -> Ref:
        return self._claim("operand", dims, type or self.type, batched)

    def result(self, *dims: int, type: ElementType | None = None) -> Ref:
        return self._claim("result", dims, type or self.type, True)

    def updated(self, *dims: int, type: ElementType | None = None) -> Ref:
        """The next result, which starts as the next operand."""
        return self.copy(self.operand(*dims, type=type), self.result(*dims, type=type))

    def unused_result(self) -> Ref:
        self._claimed["result"] += 1
        return self.scratch(1)

    def _claim(self, kind: str, dims: Dims, type: ElementType, batched: bool) -> Ref:
        index = self._claimed[kind]
        self._claimed[kind] += 1
        batch = (self._batch or ()) if batched else ()
        order = (*range(len(batch), len(batch) + len(dims)), *reversed(range(len(batch))))
        wanted = Shape(type, batch + dims, Layout(order))
        self.require(index < len(self._shapes[kind]), f"{kind} {index}, of shape {wanted}, is missing")
        given = self._shapes[kind][index]
        self.require(given == wanted, f"{kind} {index} must be {wanted}, but is {given}")
        strides = zip(wanted.dims, strides_of(given), strides_of(wanted))
        self.require(
            not wanted.size or all(size == 1 or has == due for size, has, due in strides),
            f"{kind} {index} must have the layout {{{','.join(map(str, order))}}}",
        )
        base = FIRST_BUFFER + index + (len(self._call.operands) if kind == "result" else 0)
        size = math.prod(dims)
        return Ref(base, 0, size * type.bytes * batched, type, size)

    def scratch(self, size: int, type: ElementType | None = None) -> Ref:
        type, offset = type or self.type, self._scratch_bytes
        self._scratch_bytes += -(-max(size, 1) * type.bytes // ALIGNMENT) * ALIGNMENT
        return Ref(SCRATCH, offset, 0, type, size)

    def constant(self, value: Any, type: ElementType) -> Ref:
        self._constants.append(np.array(value, type.dtype))
        return Ref(ABSOLUTE, address_of(self._constants[-1]), 0, type, 1)

    def share_sides(self, count: int, side: int) -> list[int]:
        """Deals a lone triangle's right-hand sides out to the threads. The shares then stand for a batch."""
        parts = min(self._workers.count, _MOST_TASKS, side * side * count // _TASK_TERMS)
        if self.count != 1 or parts < 2 or side >= REPAYING_SIDE:
            return [count]
        most = -(-count // (parts * _SIDES_TOGETHER)) * _SIDES_TOGETHER
        counts = [min(most, count - first) for first in range(0, count, most)]
        self._shares = len(counts)
        return counts

    def one_each(self, sizes: list[int]) -> Ref:
        """An integer for each share."""
        ref = self.constant([self.countable(size, "size") for size in sizes], self.integer)
        return replace(ref, stride=self.integer.bytes * (len(sizes) > 1))

    def copy(self, source: Ref, target: Ref | None = None) -> Ref:
        """Copies to `target`, or to new scratch."""
        target = target or self.scratch(source.size, source.type)
        self._step(driver()["copy"], [target, source, Ref(ABSOLUTE, source.size * source.type.bytes)])
        return target

    def stop_unless_finite(self, values: Ref, info: Ref) -> None:
        count = Ref(ABSOLUTE, values.size * (1 + self.type.is_complex))
        self._step(driver()[f"finite_{self.type.real}"], [values, count, info], guard=True)

    def fail_at_nan_pivot(self, factor: Ref, n: int, info: Ref) -> None:
        sizes = (Ref(ABSOLUTE, size) for size in (n, 1 + self.type.is_complex))
        self._step(driver()[f"fail_at_nan_{self.type.real}"], [factor, *sizes, info])

    def spread_nan_pivot(self, factors: Ref, m: int, n: int) -> None:
        sizes = (Ref(ABSOLUTE, size) for size in (m, n, 1 + self.type.is_complex))
        self._step(driver()[f"spread_nan_{self.type.real}"], [factors, *sizes])

    def unpack_eigenvectors(self, target: Ref, packed: Ref, imaginary: Ref) -> None:
        self._step(
            driver()[f"unpack_{self.type}"], [target, packed, imaginary, Ref(ABSOLUTE, imaginary.size)]
        )

    def run(self, routine: Routine, *arguments: Ref | int) -> None:
        """One of hloom's own, which takes integers by value."""
        self._routines.append(for_type(routine, self.type))
        refs = [each if isinstance(each, Ref) else Ref(ABSOLUTE, each) for each in arguments]
        self._step(self._routines[-1][routine.__name__], refs)

    def call(self, routine: str, *arguments: Argument, real: bool = False) -> None:
        wanted = self.type.real if real else self.type
        name = next(prefix for prefix, type in PREFIXES.items() if type is wanted) + routine
        function = routine_address(name)
        given = [self._by_reference(a) if isinstance(a, int | str) else a for a in arguments]
        sizes = iter(self._work_sizes(function, given))
        refs: list[Ref] = []
        widened: list[tuple[Ref, Ref]] = []
        for argument in given:
            if isinstance(argument, Work):
                size = next(sizes)
                refs += [self.scratch(size, argument.type), self._by_reference(size)]
            elif argument.type is ElementType.S32 and self.integer is not ElementType.S32:
                refs.append(self.scratch(argument.size, self.integer))
                widened.append((argument, refs[-1]))
            else:
                refs.append(argument)
        for own, wide in widened:
            self._step(driver()["widen"], [wide, own, Ref(ABSOLUTE, own.size)])
        self._step(function, refs)
        for own, wide in widened:
            self._step(driver()["narrow"], [own, wide, Ref(ABSOLUTE, own.size)])

    def countable(self, size: int, what: str = "workspace") -> int:
        """`size`, if LAPACK's integers reach that far."""
        if size > self._largest:
            limit = f"{self._largest:,}, the largest integer of SciPy's LAPACK"
            raise call_error(
                self._call, UnsupportedError, f"{self._target}: a {what} of {size:,} is past {limit}"
            )
        return size

    def _by_reference(self, value: int | str) -> Ref:
        if isinstance(value, str):
            return self.constant(ord(value), ElementType.U8)
        return self.constant(self.countable(value, "size"), self.integer)

    def _work_sizes(self, function: int, arguments: list[Ref | Work]) -> list[int]:
        """Given -1 for each size, a routine touches no matrix and writes the size that it wants."""
        needs = [max(self.countable(each.least), 1) for each in arguments if isinstance(each, Work)]
        answers, addresses, elsewhere = [], [], np.zeros(8)
        for argument in arguments:
            if isinstance(argument, Work):
                answers.append(np.zeros(1, argument.type.dtype))
                addresses += [address_of(answers[-1]), self._by_reference(-1).offset]
            else:
                addresses.append(argument.offset if argument.base == ABSOLUTE else address_of(elsewhere))
        if answers:
            ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(addresses))(function)(*addresses)
        # A size comes back as a float, which may have rounded it down; a negative one has overflowed.
        sizes = [self.countable(int(answer[0].real) % 2**self.integer.bits) for answer in answers]
        return [min(max(size + (size >> 22), need), self._largest) for size, need in zip(sizes, needs)]

    def _step(self, function: int, arguments: list[Ref], guard: bool = False) -> None:
        self._steps += [function, guard, len(arguments)]
        self._steps += [word for ref in arguments for word in (ref.base, ref.offset, ref.stride)]

    def _threading(self) -> tuple[int, tuple[int, int] | None]:
        """How many threads share the batch, and what keeps BLAS from adding its own."""
        batch, workers = self.count, self._workers
        if self._shares > 1:
            return self._shares, thread_controls()
        size = max((shape.size for shape in self._call.operands), default=0) // max(batch, 1)
        cycles = batch * (_CALL_CYCLES + size * (4 + math.isqrt(size) // 4))
        tasks = max(min(workers.count, batch, _MOST_TASKS, cycles // _TASK_CYCLES), 1)
        is_qr = self._target.endswith(("qrf_ffi", "gqr_ffi"))
        side = min(*self._call.operands[0].dims[-2:], math.isqrt(size))  # the operand may be a vector
        is_large = size >= _REPAYING_ELEMENTS or (side >= REPAYING_SIDE and not is_qr)
        fills_threads = batch > 1 and (batch % workers.count == 0 or batch >= 4 * workers.count)
        if is_large and workers.count > 1 and not (fills_threads and thread_controls()):
            return 1, None
        return tasks, thread_controls() if size >= _LEAST_THREADED else None

    def finish(self) -> External:
        for kind, claimed in self._claimed.items():
            count = len(self._shapes[kind])
            self.require(claimed == count, f"it has {count} {kind}s, but must have {claimed}")
        head = [self.count * self._shares, self._scratch_bytes, *self._claimed.values()]
        tasks, controls = self._threading()
        head += [tasks, self._workers.share, *(controls or (0, 0))]
        table = words([*head, *self._steps, 0])
        return External(
            driver()["run_table"], ctypes.addressof(table), (table, self._constants, self._routines)
        )
