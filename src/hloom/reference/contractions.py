"""Dot and convolution."""

from __future__ import annotations

import math

import numpy as np

from hloom import ops
from hloom.ir import Array, Dims, ElementType, Instruction
from hloom.ops.accuracy import sum_type
from hloom.reference import numbers
from hloom.reference.combiners import LONGEST_FOLD
from hloom.reference.elementwise import finished, operand
from hloom.reference.evaluator import Evaluator, rule
from hloom.reference.windows import spread, taps


def _factor(ev: Evaluator, x: Array, op: ops.Dot | ops.Convolution, at: Instruction) -> Array:
    """`x` in the type that sums its products: the result's, but `f32` for a narrow float."""
    result = sum_type(op.algorithm, at)
    x = operand(x, numbers.type_of(x), ev.options.flush_subnormals)
    summed = ElementType.F32 if result.is_narrow_float else result
    return numbers.native(numbers.convert(x, numbers.type_of(x), summed), summed)


def _product(left: Array, right: Array) -> Array:
    """Batched matrix products. A long sum of floats is done in double precision, in any order."""
    terms = left.shape[-1]
    if terms > LONGEST_FOLD:
        is_float = left.dtype.kind in "fc"
        return np.asarray(numbers.double(left) @ numbers.double(right) if is_float else left @ right)
    total = np.zeros((*left.shape[:-1], right.shape[-1]), left.dtype)
    for term in range(terms):
        total += left[..., term, None] * right[..., None, term, :]
    return total


def _grouped(x: Array, *groups: Dims) -> Array:
    """`x` with one dimension for each group of its dimensions."""
    sizes = [math.prod(x.shape[dim] for dim in group) for group in groups]
    return x.transpose([dim for group in groups for dim in group]).reshape(sizes)


@rule(ops.Dot)
def dot(ev: Evaluator, op: ops.Dot, at: Instruction, lhs: Array, rhs: Array) -> Array:
    rows = tuple(dim for dim in range(lhs.ndim) if dim not in op.lhs_batch_dims + op.lhs_contracting_dims)
    columns = tuple(dim for dim in range(rhs.ndim) if dim not in op.rhs_batch_dims + op.rhs_contracting_dims)
    left = _grouped(_factor(ev, lhs, op, at), op.lhs_batch_dims, rows, op.lhs_contracting_dims)
    right = _grouped(_factor(ev, rhs, op, at), op.rhs_batch_dims, op.rhs_contracting_dims, columns)
    return finished(_product(left, right).reshape(at.shape.dims), at.shape.type, ev.options.flush_subnormals)


@rule(ops.Convolution)
def convolution(ev: Evaluator, op: ops.Convolution, at: Instruction, lhs: Array, rhs: Array) -> Array:
    """A sum, over the positions in the window, of one matrix product for each group."""
    if not at.shape.size:
        return np.zeros(at.shape.dims, at.shape.type.dtype)
    batch, outputs, *counts = (at.shape.dims[dim] for dim in op.output_dims)
    groups = op.feature_group_count * op.batch_group_count
    x = _factor(ev, lhs, op, at).transpose(op.input_dims)
    kernel = _factor(ev, rhs, op, at).transpose(op.kernel_dims)
    inputs, whole = kernel.shape[1], ops.WindowDim(1)

    x = spread(x, np.zeros((), x.dtype), (whole, whole, *op.window))
    x = x.reshape(op.batch_group_count, batch, op.feature_group_count, inputs, *x.shape[2:])
    x = x.swapaxes(1, 2).reshape(groups, batch, inputs, *x.shape[4:])
    kernel = np.flip(kernel, tuple(2 + axis for axis, dim in enumerate(op.window) if dim.reversed))
    kernel = kernel.reshape(groups, outputs // groups, *kernel.shape[1:]).swapaxes(1, 2)

    rows = batch * math.prod(counts)
    total = np.zeros((groups, rows, outputs // groups), x.dtype)
    for position, met in taps(op.window, tuple(counts)):
        patch = np.moveaxis(x[met], 2, -1).reshape(groups, rows, inputs)
        total = total + _product(patch, kernel[position])
    result = np.moveaxis(total.swapaxes(0, 1).reshape(batch, *counts, outputs), -1, 1)
    result = np.moveaxis(result, range(result.ndim), op.output_dims)
    return finished(result, at.shape.type, ev.options.flush_subnormals)
