"""The units of work that the host puts on a stream."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from hloom.backend.items import Unit
from hloom.cuda.kernel import Kernel
from hloom.loops.nodes import Buffer
from hloom.loops.program import Program, Step
from hloom.records import record


class Launch(Unit):
    def __init__(self, kernel: Kernel, steps: Sequence[Step], program: Program) -> None:
        """`steps` are those that the kernel does, or does a part of."""
        self.kernel, self.steps, self._program = kernel, steps, program

    @property
    def buffers(self) -> list[Buffer]:
        """The kernel's parameters, in order: a pointer to each."""
        return self._parameters

    def holder(self, buffer: Buffer) -> Buffer:
        """Where the kernel finds a buffer's elements."""
        home = self._program.home(buffer)
        return self.kernel.moved.get(home, home)

    @cached_property
    def _parameters(self) -> list[Buffer]:
        holders = dict.fromkeys(map(self.holder, (*self.kernel.reads, *self.kernel.writes)))
        return [each for each in holders if each.kind not in ("local", "shared")]

    @cached_property
    def written(self) -> set[Buffer]:
        return set(map(self.holder, self.kernel.writes))


@record
class Matrix:
    """A batch of matrices within a home, by rows unless transposed. Distances are in elements."""

    buffer: Buffer
    start: int
    pitch: int
    stride: int
    is_transposed: bool


@record(eq=False)
class Gemm(Unit):
    """result = left @ right, by cuBLAS: a call for each `part` of the terms, added to those before."""

    left: Matrix
    right: Matrix
    result: Matrix
    kind: str
    """The type of both factors, as `blas.TYPES` names it."""
    batch: int
    rows: int
    columns: int
    terms: int
    part: int
    steps: Sequence[Step]

    @property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(each.buffer for each in (self.left, self.right, self.result)))

    @property
    def schedule(self) -> str:
        sizes = f"{self.batch:,} x " * (self.batch > 1) + f"{self.rows:,} by {self.columns:,}"
        return f"cuBLAS: {sizes} sums of {self.terms:,} {self.kind} terms"


Work = Launch | Gemm
