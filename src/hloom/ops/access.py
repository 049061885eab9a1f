"""The one form of gather, scatter, dynamic-slice and dynamic-update-slice.

Each moves elements between an operand and an array of *slices*: the result of a read, or the updates
of a write. Lowering, sharding, cost and explanation all start from here.
"""

from __future__ import annotations

from typing import Literal

from hloom.ir import Dims, Instruction
from hloom.ops.indexing import DynamicUpdateSlice, Gather, Scatter
from hloom.records import record


@record
class Axis:
    """One dimension of the operand. A slice element lies at start + batch position + window position."""

    size: int
    extent: int
    """The length of a slice along this dimension."""
    start: int | None = None
    """Which component of the index vector gives the start."""
    batch: int | None = None
    """The dimension of the slices that this one moves in step with."""
    window: int | None = None
    """The dimension of the slices that walks through the window."""

    @property
    def last_start(self) -> int:
        return self.size - self.extent


@record
class Access:
    operands: tuple[Instruction, ...]
    indices: tuple[Instruction, ...]
    """One array of index vectors, or for the dynamic slices one scalar a component."""
    updates: tuple[Instruction, ...]
    """Empty for a read."""
    axes: tuple[Axis, ...]
    slices: Dims
    """The dimensions of the slices."""
    index_dims: tuple[int | None, ...]
    """For each dimension of the index array, that of the slices which it follows; None for the vector's."""
    out_of_range: Literal["clamp", "drop"]
    is_sorted: bool = False
    is_unique: bool = False

    @property
    def position_dims(self) -> Dims:
        """The dimensions of the slices that choose an index vector."""
        return tuple(dim for dim in self.index_dims if dim is not None)


def access_of(instruction: Instruction) -> Access:
    op, operands = instruction.op, instruction.operands
    if isinstance(op, Gather):
        slices = instruction.shape.dims
        index_dims = _index_dims(operands[1], op.index_vector_dim, len(slices), op.offset_dims)
        batches = zip(op.operand_batching_dims, (index_dims[d] for d in op.start_indices_batching_dims))
        axes = _axes(
            operands[0], slices, op.start_index_map, dict(batches), op.collapsed_slice_dims, op.offset_dims
        )
        return Access(
            operands[:1], operands[1:], (), axes, slices, index_dims, "clamp", op.indices_are_sorted
        )
    if isinstance(op, Scatter):
        count = len(operands) // 2
        indices, slices = operands[count], operands[-1].shape.dims
        index_dims = _index_dims(indices, op.index_vector_dim, len(slices), op.update_window_dims)
        batches = zip(op.input_batching_dims, (index_dims[d] for d in op.scatter_indices_batching_dims))
        axes = _axes(
            operands[0], slices, op.scatter_dims_to_operand_dims, dict(batches),
            op.inserted_window_dims, op.update_window_dims,
        )  # fmt: skip
        return Access(
            operands[:count], (indices,), operands[count + 1 :], axes, slices, index_dims,
            "drop", op.indices_are_sorted, op.unique_indices,
        )  # fmt: skip
    updates = operands[1:2] if isinstance(op, DynamicUpdateSlice) else ()
    slices = (updates[0] if updates else instruction).shape.dims
    every = tuple(range(len(slices)))
    axes = _axes(operands[0], slices, every, {}, (), every)
    return Access(operands[:1], operands[1 + len(updates) :], updates, axes, slices, (), "clamp", True, True)


def _index_dims(
    indices: Instruction, vector_dim: int, rank: int, window_dims: Dims
) -> tuple[int | None, ...]:
    positions = iter(dim for dim in range(rank) if dim not in window_dims)
    return tuple(None if dim == vector_dim else next(positions) for dim in range(indices.shape.rank))


def _axes(
    operand: Instruction,
    slices: Dims,
    starts: Dims,
    batches: dict[int, int | None],
    collapsed: Dims,
    windows: Dims,
) -> tuple[Axis, ...]:
    axes, remaining = [], iter(windows)
    for dim, size in enumerate(operand.shape.dims):
        window = None if dim in batches or dim in collapsed else next(remaining)
        start = starts.index(dim) if dim in starts else None
        axes.append(Axis(size, 1 if window is None else slices[window], start, batches.get(dim), window))
    return tuple(axes)
