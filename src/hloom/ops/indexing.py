"""Gather, scatter and the dynamic slices.

A comment such as "C4" gives the number of a constraint in the StableHLO specification.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from hloom.errors import InvalidError
from hloom.ir import Computation, Dims, Op, Shape
from hloom.ir.module import Runs
from hloom.ops import checks
from hloom.ops.checks import listed
from hloom.records import record

__all__ = ["DynamicSlice", "DynamicUpdateSlice", "Gather", "Scatter"]


@record
class Gather(Op):
    """Reads a slice of the operand at each index vector. Its operands are (operand, indices)."""

    OPCODE = "gather"
    INDEXED = True
    PLAIN = True
    offset_dims: Dims
    collapsed_slice_dims: Dims
    start_index_map: Dims
    index_vector_dim: int
    slice_sizes: Dims
    operand_batching_dims: Dims = ()
    start_indices_batching_dims: Dims = ()
    indices_are_sorted: bool = False

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        operand, indices = checks.arrays(operands, 2)
        positions, windows = _check_numbers(self, _GATHER, operand, indices)
        _check_slice_sizes("slice_sizes", self.slice_sizes, operand)  # C20, C21
        for dim, size in enumerate(self.slice_sizes):
            if size > 1 and dim not in windows:  # C9, C12
                name = _GATHER.collapsed if dim in self.collapsed_slice_dims else _GATHER.operand_batches
                raise InvalidError(f"slice_sizes[{dim}] is {size}, but must be 0 or 1, as {name} holds {dim}")
        outer, inner = (indices.dims[d] for d in positions), (self.slice_sizes[d] for d in windows)
        rank = len(positions) + len(windows)
        return operand.with_dims([next(inner if d in self.offset_dims else outer) for d in range(rank)])


@record
class Scatter(Op):
    """Combines updates into a window at each index vector. Its operands are (*inputs, indices, *updates)."""

    OPCODE = "scatter"
    INDEXED = True
    PURE = True
    update_window_dims: Dims
    inserted_window_dims: Dims
    scatter_dims_to_operand_dims: Dims
    index_vector_dim: int
    to_apply: Computation
    input_batching_dims: Dims = ()
    scatter_indices_batching_dims: Dims = ()
    indices_are_sorted: bool = False
    unique_indices: bool = False

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        count = len(checks.arrays(operands)) // 2
        if not count or len(operands) % 2 == 0:  # C5
            raise InvalidError(
                f"takes N inputs, the indices and N updates, "
                f"but has {checks.counted(len(operands), 'operand')}"
            )
        inputs, indices, updates = operands[:count], operands[count], operands[count + 1 :]
        checks.same_dims("the inputs", inputs)  # C1
        checks.same_dims("the updates", updates)  # C3
        for pair in zip(inputs, updates):
            checks.same_type("an input and its updates", pair)  # C6
        self._check_updates(inputs[0], indices, updates[0])
        checks.combiner("to_apply", self.to_apply, inputs)  # C23
        return checks.one_or_tuple([shape.with_type(shape.type) for shape in inputs])

    def _check_updates(self, operand: Shape, indices: Shape, updates: Shape) -> None:  # C4
        positions, windows = _check_numbers(self, _SCATTER, operand, indices)
        if updates.rank != len(positions) + len(windows):
            raise InvalidError(
                f"the updates {updates} must have rank {len(positions) + len(windows)}: {len(windows)} for "
                f"update_window_dims {listed(self.update_window_dims)} and {len(positions)} for the "
                f"indices {indices}"
            )
        for dim, window in zip(self.update_window_dims, windows):
            if updates.dims[dim] > operand.dims[window]:
                raise InvalidError(
                    f"update_window_dims holds dimension {dim} of the updates {updates}, of size "
                    f"{updates.dims[dim]}, but dimension {window} of the operand {operand} has "
                    f"{checks.counted(operand.dims[window], 'element')}"
                )
        others = (dim for dim in range(updates.rank) if dim not in self.update_window_dims)
        for dim, position in zip(others, positions):
            if updates.dims[dim] != indices.dims[position]:
                raise InvalidError(
                    f"dimension {dim} of the updates {updates} is {updates.dims[dim]}, but must be "
                    f"{indices.dims[position]}, like dimension {position} of the indices {indices}, "
                    f"as update_window_dims {listed(self.update_window_dims)} does not hold it"
                )

    def runs(self, operands: Sequence[Shape], size: int) -> Runs:
        return [(self.to_apply, operands[-1].size)]


@record
class DynamicSlice(Op):
    """Reads one slice. Its operands are the array, then a scalar start for each dimension."""

    OPCODE = "dynamic-slice"
    INDEXED = True
    PLAIN = True
    dynamic_slice_sizes: Dims

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        operand = checks.arrays(operands)[0]
        _check_starts(operands[1:], operand)
        _check_slice_sizes("dynamic_slice_sizes", self.dynamic_slice_sizes, operand)
        return operand.with_dims(self.dynamic_slice_sizes)


@record
class DynamicUpdateSlice(Op):
    """Overwrites one slice. Its operands are the array, the update, then a start for each dimension."""

    OPCODE = "dynamic-update-slice"
    INDEXED = True
    PLAIN = True

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        operand, update = checks.arrays(operands[:2], 2)
        checks.same_type("the operand and the update", (operand, update))
        _check_starts(operands[2:], operand)
        _check_slice_sizes(f"the update {update}'s dimensions", update.dims, operand)
        return operand.with_type(operand.type)


class _Names(NamedTuple):
    """What gather or scatter calls each of the dimension numbers that they share."""

    windows: str
    collapsed: str
    starts: str
    operand_batches: str
    index_batches: str
    slices: str


_GATHER = _Names(
    "offset_dims", "collapsed_slice_dims", "start_index_map",
    "operand_batching_dims", "start_indices_batching_dims", "the result",
)  # fmt: skip
_SCATTER = _Names(
    "update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims",
    "input_batching_dims", "scatter_indices_batching_dims", "each update",
)  # fmt: skip


def _check_numbers(op: Gather | Scatter, names: _Names, operand: Shape, indices: Shape) -> tuple[Dims, Dims]:
    """Returns the indices' dimensions that choose an index vector, and the operand's that windows span.

    Constraints are numbered as for gather, then as for scatter.
    """
    windows, collapsed, starts, operand_batches, index_batches = (getattr(op, name) for name in names[:5])
    vector_dim, the_operand = op.index_vector_dim, f"the operand {operand}"
    checks.of_kind("the array of indices", indices, "signed", "unsigned")
    if not 0 <= vector_dim <= indices.rank:  # C2, C22
        raise InvalidError(
            f"index_vector_dim is {vector_dim}, but must be in [0, {indices.rank}] for the indices {indices}"
        )
    length = indices.dims[vector_dim] if vector_dim < indices.rank else 1
    if len(starts) != length:  # C3, C19
        raise InvalidError(
            f"{names.starts} is {listed(starts)}, but must have {checks.counted(length, 'value')}: "
            f"the length of an index vector in {indices} with index_vector_dim={vector_dim}"
        )
    checks.dimensions(names.starts, starts, operand.rank, the_operand)  # C18, C19; C20, C21
    checks.dimensions(names.collapsed, collapsed, operand.rank, the_operand, True)  # C7, C8; C10, C11
    checks.dimensions(names.operand_batches, operand_batches, operand.rank, the_operand, True)  # C10-13
    checks.disjoint(names.collapsed, collapsed, names.operand_batches, operand_batches)  # C6, C9
    checks.disjoint(names.starts, starts, names.operand_batches, operand_batches)  # C18, C20

    checks.dimensions(names.index_batches, index_batches, indices.rank, f"the index array {indices}")
    if vector_dim in index_batches:  # C15, C16
        raise InvalidError(
            f"{names.index_batches} is {listed(index_batches)}, "
            f"but must not hold index_vector_dim={vector_dim}"
        )
    checks.paired(
        names.operand_batches, operand_batches, operand, names.index_batches, index_batches, indices
    )

    positions = tuple(dim for dim in range(indices.rank) if dim != vector_dim)
    checks.dimensions(names.windows, windows, len(positions) + len(windows), names.slices, True)  # C4, C7
    if len(windows) + len(collapsed) + len(operand_batches) != operand.rank:  # C1, C2
        raise InvalidError(
            f"{names.windows} {listed(windows)}, {names.collapsed} {listed(collapsed)} and "
            f"{names.operand_batches} {listed(operand_batches)} must have "
            f"{checks.counted(operand.rank, 'value')} between them: one for each dimension of {the_operand}"
        )
    return positions, tuple(dim for dim in range(operand.rank) if dim not in collapsed + operand_batches)


def _check_slice_sizes(name: str, sizes: Dims, operand: Shape) -> None:
    checks.per_dimension(name, sizes, operand)
    for dim, (size, most) in enumerate(zip(sizes, operand.dims)):
        if not 0 <= size <= most:
            raise InvalidError(
                f"{name}[{dim}] is {size}, but must be in [0, {most}], as dimension {dim} of the operand "
                f"{operand} has {checks.counted(most, 'element')}"
            )


def _check_starts(starts: Sequence[Shape], operand: Shape) -> None:
    checks.per_dimension("the list of start indices", starts, operand)
    checks.same_type("the start indices", starts)
    for dim, start in enumerate(starts):
        if start.dims or not start.type.is_integer:
            raise InvalidError(f"start index {dim} is {start}, but must be an integer scalar")
