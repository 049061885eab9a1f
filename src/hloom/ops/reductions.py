"""Reductions, over dimensions and over windows."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hloom.errors import InvalidError
from hloom.ir import Computation, Dims, Op, Shape
from hloom.ir.factors import Factors, Role
from hloom.ir.module import Runs
from hloom.ops import checks
from hloom.ops.window import Window, WindowDim, window_positions
from hloom.records import record

__all__ = ["Reduce", "ReduceWindow", "SelectAndScatter"]


@record
class Reduce(Op):
    """Folds dimensions away. Its operands are (*inputs, *initial values)."""

    OPCODE = "reduce"
    FOLD = True
    dimensions: Dims
    to_apply: Computation

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        first, initial = _check_fold(operands, self.to_apply)
        checks.dimensions("dimensions", self.dimensions, first.rank, first)
        kept = [size for dim, size in enumerate(first.dims) if dim not in self.dimensions]
        return checks.one_or_tuple([value.with_dims(kept) for value in initial])

    def add_factors(self, factors: Factors) -> None:
        count, kept = factors.first_result // 2, 0
        for dim in range(factors.shapes[0].rank):
            inputs = [(array, dim) for array in range(count)]
            if dim in self.dimensions:
                factors.add(Role.REDUCED, inputs)
            else:
                factors.add(Role.PARALLEL, [*inputs, *((2 * count + n, kept) for n in range(count))])
                kept += 1

    def runs(self, operands: Sequence[Shape], size: int) -> Runs:
        return [(self.to_apply, operands[0].size)]


@record
class ReduceWindow(Op):
    """Folds each place of a window. Its operands are (*inputs, *initial values)."""

    OPCODE = "reduce-window"
    FOLD = True
    window: Window
    to_apply: Computation

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        first, initial = _check_fold(operands, self.to_apply)
        positions = window_positions(self.window, first.dims)
        return checks.one_or_tuple([value.with_dims(positions) for value in initial])

    def add_factors(self, factors: Factors) -> None:
        for dim, window in enumerate(self.window):
            places = [(array, dim) for array, shape in enumerate(factors.shapes) if shape.rank]
            if window.scan_direction(factors.shapes[0].dims[dim]):
                factors.add(Role.SHIFTED, places)
            else:
                window.add_factor(factors, places)

    def runs(self, operands: Sequence[Shape], size: int) -> Runs:
        """Along a prefix sum, each element is combined once."""
        lengths = zip(self.window, operands[0].dims)
        return [(self.to_apply, size * math.prod(w.size for w, n in lengths if not w.scan_direction(n)))]


@record
class SelectAndScatter(Op):
    """Sends each source value to the element that `select` picks in its window.

    Its operands are (operand, source, initial value).
    """

    OPCODE = "select-and-scatter"
    window: Window
    select: Computation
    scatter: Computation

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        operand, source, initial = checks.arrays(operands, 3)
        scalar = Shape(operand.type)
        checks.expect("the source", source, operand.with_dims(window_positions(self.window, operand.dims)))
        checks.expect("the initial value", initial, scalar)
        checks.signature("select", self.select, [scalar, scalar], checks.PRED)
        checks.combiner("scatter", self.scatter, [scalar])
        return operand.with_dims(operand.dims)

    def add_factors(self, factors: Factors) -> None:
        for dim, window in enumerate(self.window):
            size, count = (shape.dims[dim] for shape in factors.shapes[:2])
            if window == WindowDim(1):
                factors.alike([dim])
            elif window == WindowDim(min(window.size, window.stride), window.stride):
                factors.add(
                    Role.EVEN, [(0, dim), (1, dim), (3, dim)], count if size == count * window.stride else 1
                )

    def runs(self, operands: Sequence[Shape], size: int) -> Runs:
        windows, length = operands[1].size, math.prod(dim.size for dim in self.window)
        return [(self.select, windows * (length - 1)), (self.scatter, windows)]


def _check_fold(operands: Sequence[Shape], to_apply: Computation) -> tuple[Shape, Sequence[Shape]]:
    """Returns the first input, and the initial values."""
    count, odd = divmod(len(checks.arrays(operands)), 2)
    if odd:
        raise InvalidError(
            f"takes N inputs and N initial values, but has {checks.counted(len(operands), 'operand')}"
        )
    inputs, initial = operands[:count], operands[count:]
    checks.same_dims("the inputs", inputs)
    for number, (operand, value) in enumerate(zip(inputs, initial)):
        checks.expect(f"initial value {number}", value, Shape(operand.type))
    checks.combiner("to_apply", to_apply, initial)
    return inputs[0], initial
