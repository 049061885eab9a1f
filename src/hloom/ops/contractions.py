"""Dot and convolution."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hloom.errors import InvalidError
from hloom.ir import Dims, ElementType, Op, Shape
from hloom.ir.factors import Factors, Place, Role
from hloom.ops import checks
from hloom.ops.window import Window, window_positions
from hloom.records import record

__all__ = ["Convolution", "Dot"]


@record
class Dot(Op):
    """Sums products. The result has the batch dimensions, then the rest of the left, then of the right.

    The operands and the result may each have another element type.
    """

    OPCODE = "dot"
    PLAIN = True
    FOLD = True
    lhs_contracting_dims: Dims = ()
    rhs_contracting_dims: Dims = ()
    lhs_batch_dims: Dims = ()
    rhs_batch_dims: Dims = ()
    algorithm: str = ""
    """The least precision of factors and sums, by its name in HLO: `dot_bf16_bf16_f32`."""

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        lhs, rhs = checks.arrays(operands, 2)
        free = _free_sizes("lhs", lhs, self.lhs_batch_dims, self.lhs_contracting_dims)
        free += _free_sizes("rhs", rhs, self.rhs_batch_dims, self.rhs_contracting_dims)
        checks.paired("lhs_batch_dims", self.lhs_batch_dims, lhs, "rhs_batch_dims", self.rhs_batch_dims, rhs)
        checks.paired(
            "lhs_contracting_dims", self.lhs_contracting_dims, lhs,
            "rhs_contracting_dims", self.rhs_contracting_dims, rhs,
        )  # fmt: skip
        return Shape(_product_type(lhs, rhs, given), (*(lhs.dims[d] for d in self.lhs_batch_dims), *free))

    def add_factors(self, factors: Factors) -> None:
        kept: list[list[Place]] = [[(0, a), (1, b)] for a, b in zip(self.lhs_batch_dims, self.rhs_batch_dims)]
        paired = (
            self.lhs_batch_dims + self.lhs_contracting_dims,
            self.rhs_batch_dims + self.rhs_contracting_dims,
        )
        for side, dims in enumerate(paired):
            kept += [[(side, dim)] for dim in range(factors.shapes[side].rank) if dim not in dims]
        for dim, places in enumerate(kept):
            factors.add(Role.PARALLEL, [*places, (2, dim)])
        for a, b in zip(self.lhs_contracting_dims, self.rhs_contracting_dims):
            factors.add(Role.REDUCED, [(0, a), (1, b)])

    def flops(self, operands: Sequence[Shape], size: int) -> int:
        return 2 * size * math.prod(operands[0].dims[dim] for dim in self.lhs_contracting_dims)


@record
class Convolution(Op):
    """Slides a kernel over an input. Its operands are (input, kernel)."""

    OPCODE = "convolution"
    FOLD = True
    window: Window
    input_dims: Dims
    """Where the batch, the feature and then each spatial dimension stand."""
    kernel_dims: Dims
    """Where the output feature, the input feature and then each spatial dimension stand."""
    output_dims: Dims
    """Where the batch, the feature and then each spatial dimension stand."""
    feature_group_count: int = 1
    batch_group_count: int = 1
    algorithm: str = ""

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        lhs, rhs = checks.arrays(operands, 2)
        checks.at_least(f"the rank of the input {lhs}", lhs.rank, 2)
        checks.per_dimension(f"the shape of the kernel {rhs}", rhs.dims, lhs)
        for part, dims in (
            ("input", self.input_dims),
            ("kernel", self.kernel_dims),
            ("output", self.output_dims),
        ):
            checks.per_dimension(f"the {part} part of dim_labels", dims, lhs)
            checks.dimensions(f"the {part} part of dim_labels", dims, lhs.rank, lhs)
        batch, features, *lengths = (lhs.dims[dim] for dim in self.input_dims)
        outputs, inputs, *sizes = (rhs.dims[dim] for dim in self.kernel_dims)
        self._check_groups(batch, features, inputs, outputs)
        positions = window_positions(self.window, lengths, smallest=0)
        for number, (dim, size) in enumerate(zip(self.window, sizes)):
            if dim.size != size:
                raise InvalidError(f"window size[{number}] is {dim.size}, but is {size} in the kernel {rhs}")
        placed = sorted(zip(self.output_dims, (batch // self.batch_group_count, outputs, *positions)))
        return Shape(_product_type(lhs, rhs, given), tuple(size for _, size in placed))

    def _check_groups(self, batch: int, features: int, inputs: int, outputs: int) -> None:
        for name, groups, what, split in (
            ("feature_group_count", self.feature_group_count, "features", features),
            ("batch_group_count", self.batch_group_count, "batch size", batch),
        ):
            checks.at_least(name, groups, 1)
            if split % groups or outputs % groups:
                raise InvalidError(
                    f"{name} is {groups}, but must divide the input's {what} ({split}) "
                    f"and the kernel's output features ({outputs})"
                )
        if self.feature_group_count > 1 and self.batch_group_count > 1:
            raise InvalidError("only one of feature_group_count and batch_group_count may exceed 1")
        if inputs * self.feature_group_count != features:
            raise InvalidError(
                f"the kernel has {inputs} input features, but must have "
                f"{features // self.feature_group_count}: "
                f"the input's {features} over feature_group_count={self.feature_group_count}"
            )

    def add_factors(self, factors: Factors) -> None:
        image, kernel, output = (
            [(array, dim) for dim in dims]
            for array, dims in enumerate((self.input_dims, self.kernel_dims, self.output_dims))
        )
        if self.batch_group_count > 1:
            factors.add(Role.EVEN, [image[0], kernel[0], output[1]], self.batch_group_count)
        else:
            factors.add(Role.PARALLEL, [image[0], output[0]])
        if self.feature_group_count > 1:
            factors.add(Role.EVEN, [image[1], kernel[0], output[1]], self.feature_group_count)
        else:
            factors.add(Role.REDUCED, [image[1], kernel[1]])
        if self.batch_group_count == self.feature_group_count == 1:
            factors.add(Role.PARALLEL, [kernel[0], output[1]])
        for window, source, tap, target in zip(self.window, image[2:], kernel[2:], output[2:]):
            # In a kernel's gradient the window is the long one, and its taps are what is split.
            length, positions = factors.shapes[0].dims[source[1]], factors.shapes[2].dims[target[1]]
            spans_most = 2 * window.size * window.window_dilation > length * window.base_dilation
            if spans_most and window.size > positions and not window.reversed:
                factors.add(Role.REDUCED, [source, tap])
            else:
                window.add_factor(factors, [source, target])

    def flops(self, operands: Sequence[Shape], size: int) -> int:
        return 2 * size * math.prod(operands[1].dims[dim] for dim in self.kernel_dims[1:])


def _free_sizes(side: str, shape: Shape, batch: Dims, contracting: Dims) -> Dims:
    checks.dimensions(f"{side}_batch_dims", batch, shape.rank, shape)
    checks.dimensions(f"{side}_contracting_dims", contracting, shape.rank, shape)
    checks.disjoint(f"{side}_batch_dims", batch, f"{side}_contracting_dims", contracting)
    return tuple(size for dim, size in enumerate(shape.dims) if dim not in batch + contracting)


def _product_type(lhs: Shape, rhs: Shape, given: Shape | None) -> ElementType:
    if given is not None:
        return checks.declared_array(given).type
    return max(lhs.type, rhs.type, key=lambda type: (type.is_complex, type.is_float, type.bits))
