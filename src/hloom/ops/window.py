"""The sliding window of convolution, reduce-window and select-and-scatter."""

from __future__ import annotations

from collections.abc import Sequence

from hloom.errors import InvalidError
from hloom.ir import Dims
from hloom.ir.factors import Factors, Place, Role
from hloom.ops import checks
from hloom.records import record

__all__ = ["Window", "WindowDim"]


@record
class WindowDim:
    """The window along one dimension. The operand is dilated, then padded by `low` and `high`."""

    size: int
    stride: int = 1
    low: int = 0
    high: int = 0
    base_dilation: int = 1
    window_dilation: int = 1
    reversed: bool = False

    def scan_direction(self, size: int) -> int:
        """1 if the windows are the prefixes of a dimension of this size, -1 if its suffixes, and else 0."""
        return (self == WindowDim(size, low=size - 1)) - (self == WindowDim(size, high=size - 1))

    def positions(self, length: int) -> int:
        """How many places the window takes on a dimension of this length."""
        padded = self.low + _dilated(length, self.base_dilation) + self.high
        span = _dilated(self.size, self.window_dilation)
        return (padded - span) // self.stride + 1 if padded >= max(span, 1) else 0

    def add_factor(self, factors: Factors, places: Sequence[Place]) -> None:
        """A window that spans much of its dimension leaves no gain in a halo."""
        array, dim = places[0]
        if self == WindowDim(1):
            factors.add(Role.PARALLEL, places)
        elif 2 * self.size <= factors.shapes[array].dims[dim]:
            factors.add(Role.SHIFTED, places)


Window = tuple[WindowDim, ...]


def window_positions(window: Window, lengths: Sequence[int], smallest: int = 1) -> Dims:
    """Checks the window, and counts its places along each dimension."""
    if len(window) != len(lengths):
        raise InvalidError(
            f"window has {checks.counted(len(window), 'dimension')}, but must have {len(lengths)}"
        )
    for number, dim in enumerate(window):
        checks.at_least(f"window size[{number}]", dim.size, smallest)
        checks.at_least(f"window stride[{number}]", dim.stride, 1)
        checks.at_least(f"window lhs_dilate[{number}]", dim.base_dilation, 1)
        checks.at_least(f"window rhs_dilate[{number}]", dim.window_dilation, 1)
    return tuple(dim.positions(length) for dim, length in zip(window, lengths))


def _dilated(length: int, dilation: int) -> int:
    return (length - 1) * dilation + 1 if length else 0
