"""The four-step FFT: a long transform, or one with no batch to fill the lanes, as two batches.

The signal is taken as a matrix. Its columns are transformed and twiddled, and then its rows.
"""

from __future__ import annotations

from collections.abc import Iterator

from hloom.cpu.schedule.costs import Machine
from hloom.cpu.schedule.fourier import tiles
from hloom.loops.complexes import Complex
from hloom.loops.functions import extent_of
from hloom.loops.nodes import INDEX, Expr, counter, variable
from hloom.loops.passes.fourier.expansion import WholeBatch
from hloom.loops.passes.fourier.roots import divisors
from hloom.loops.passes.fourier.sweeps import Sink, Source, complex_length, core_length
from hloom.loops.program import Fourier, Map
from hloom.loops.spaces import extent, regroup
from hloom.loops.statements import Nest

LEAST_GAIN = 1.6
"""By how many times splitting must fill the lanes better, to repay its twiddles and its transposition."""
LEAST_VECTORS = 3
"""Of transforms of a large prime's length, for those to repay a pass of their own."""


def schedule_fourier(step: Fourier, machine: Machine) -> Iterator[Map | Nest]:
    variables, roots = regroup(step.variables, step.expressions)
    step = step.rebuilt(roots, variables)
    cofactor = _around_a_prime(step, machine)
    height = cofactor or _height(step, machine)
    if height is None:
        yield tiles.schedule_tiles(step, machine)
        return
    for part in _FourStep(step, height, cofactor is not None).expanded():
        assert isinstance(part, Map | Fourier)
        yield from [part] if isinstance(part, Map) else schedule_fourier(part, machine)


def _around_a_prime(step: Fourier, machine: Machine) -> int | None:
    """A height that sets a large prime apart, so that the convolution is only twice that prime's length."""
    length = complex_length(step)
    if length == core_length(step):
        return None
    prime = max(each for each in divisors(length) if len(divisors(each)) == 2)
    count = extent_of(step.variables) * (length // prime)
    repays = count >= LEAST_VECTORS * tiles.native_lanes(step, machine.target)
    return length // prime if prime < length and (repays or not tiles.fits(step, machine.target)) else None


def _height(step: Fourier, machine: Machine) -> int | None:
    """The length of the columns, if the transforms are better split."""
    length, native = core_length(step), tiles.native_lanes(step, machine.target)
    batch = max(map(extent, step.variables), default=1)

    def cost(*rows: int) -> float:
        """Vectors for each transform, with lanes along the best of these dimensions."""
        return min(tiles.vectors_a_row(each, native) for each in (batch, *rows))

    def split_cost(height: int) -> float:
        return (cost(height) + cost(length // height)) / 2

    heights = [each for each in divisors(length)[1:] if each * each <= length]
    if not heights:
        return None
    if not tiles.fits(step, machine.target):
        return min(heights, key=lambda each: split_cost(each) * (length / each**2) ** 0.1)
    height = min(reversed(heights), key=split_cost)
    return height if LEAST_GAIN * split_cost(height) <= cost() else None


class _FourStep(WholeBatch):
    def __init__(self, step: Fourier, height: int, is_unpadded: bool) -> None:
        super().__init__(step, height)
        self.height, self.is_unpadded = height, is_unpadded

    def padded(self, length: int) -> int:
        """A length that splits needs no padding here, since each part pads itself."""
        return length if self.is_unpadded else super().padded(length)

    def core(self, length: int, source: Source, sink: Sink) -> None:
        height, width, matrix = self.height, length // self.height, self.scratch(length)
        row, column = counter("row", height), counter("column", width)

        def twiddle(k: Expr, z: Complex) -> None:
            z = self.butterflies.twiddled(z, length, k, range(height), column, range(width))
            matrix.write(k * width + column, z)

        self._batch(column, height, lambda j: source(j * width + column), twiddle)
        self._batch(
            row, width, lambda j: matrix.read(row * width + j), lambda k, z: sink(k * height + row, z)
        )

    def _batch(self, across: Expr, length: int, source: Source, sink: Sink) -> None:
        along, to = (variable("j", INDEX, (0, length - 1)) for _ in range(2))
        element, results = source(along), (variable("result", self.type), variable("result", self.type))
        sink(to, Complex(*results))
        variables, elements = (*self.outer, across, *self.inner), (element.real, element.imag)
        stores, self.stores = tuple(self.stores), []
        self.steps.append(
            Fourier(variables, length, False, along, elements, to, results, stores, self.step.has_fma)
        )
