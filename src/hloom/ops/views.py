"""Ops that move elements without computing."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hloom.errors import InvalidError
from hloom.ir import Dims, Op, Shape
from hloom.ir.factors import Factors, Role
from hloom.ops import checks
from hloom.records import record

__all__ = ["Bitcast", "Broadcast", "Concatenate", "Copy", "Pad", "Reshape", "Reverse", "Slice", "Transpose"]


@record
class Broadcast(Op):
    """Repeats the operand, whose dimensions stand at `dimensions` of the result.

    They need not ascend, and one of size 1 may stretch.
    """

    OPCODE = "broadcast"
    VIEW = True
    dimensions: Dims

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        (operand,) = checks.arrays(operands, 1)
        result = operand.with_dims(checks.declared_array(given).dims)
        checks.per_dimension("dimensions", self.dimensions, operand)
        checks.dimensions("dimensions", self.dimensions, result.rank, result)
        for position, (dim, size) in enumerate(zip(self.dimensions, operand.dims)):
            if size not in (1, result.dims[dim]):
                raise InvalidError(
                    f"dimensions[{position}] is {dim}, but dimension {position} of {operand} has size {size} "
                    f"and dimension {dim} of {result} has size {result.dims[dim]}"
                )
        return result

    def add_factors(self, factors: Factors) -> None:
        operand, result = factors.shapes
        kept = {dim: at for at, dim in enumerate(self.dimensions) if operand.dims[at] == result.dims[dim]}
        for dim in range(result.rank):
            factors.add(Role.PARALLEL, [(1, dim), (0, kept[dim])] if dim in kept else [(1, dim)])


@record
class Reshape(Op):
    """The same elements in row-major order, in the result's dimensions."""

    OPCODE = "reshape"
    VIEW = True

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        (operand,) = checks.arrays(operands, 1)
        result = operand.with_dims(checks.declared_array(given).dims)
        if result.size != operand.size:
            raise InvalidError(
                f"the operand {operand} has {checks.counted(operand.size, 'element')}, "
                f"but the result {result} has {result.size}"
            )
        return result

    def add_factors(self, factors: Factors) -> None:
        """Runs of dimensions with the same elements share factors, from the major end while sizes divide."""
        before, after = ([(d, size) for d, size in enumerate(s.dims) if size > 1] for s in factors.shapes)
        while before:
            left, right = [before.pop(0)], [after.pop(0)]
            while difference := math.prod(size for _, size in left) - math.prod(size for _, size in right):
                run, rest = (left, before) if difference < 0 else (right, after)
                run.append(rest.pop(0))
            if len(left) == len(right) == 1:
                factors.add(Role.PARALLEL, [(0, left[0][0]), (1, right[0][0])])
                continue
            while left:
                (source, have), (target, want) = left[0], right[0]
                common = math.gcd(have, want)
                factors.add(Role.EVEN, [(0, source), (1, target)], common)
                if common not in (have, want):
                    break
                left[:1] = [(source, have // common)] if have > common else []
                right[:1] = [(target, want // common)] if want > common else []


@record
class Transpose(Op):
    """Dimension `i` of the result is dimension `dimensions[i]` of the operand."""

    OPCODE = "transpose"
    VIEW = True
    dimensions: Dims

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        (operand,) = checks.arrays(operands, 1)
        checks.per_dimension("dimensions", self.dimensions, operand)
        checks.dimensions("dimensions", self.dimensions, operand.rank, operand)
        return operand.with_dims(operand.dims[dim] for dim in self.dimensions)

    def add_factors(self, factors: Factors) -> None:
        for dim, source in enumerate(self.dimensions):
            factors.add(Role.PARALLEL, [(0, source), (1, dim)])


@record
class Reverse(Op):
    """Reverses the order of elements along some dimensions."""

    OPCODE = "reverse"
    VIEW = True
    dimensions: Dims

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        (operand,) = checks.arrays(operands, 1)
        checks.dimensions("dimensions", self.dimensions, operand.rank, operand)
        return operand.with_dims(operand.dims)

    def add_factors(self, factors: Factors) -> None:
        factors.shifted_along(self.dimensions)


@record
class Slice(Op):
    """Takes `start:limit:stride` of each dimension."""

    OPCODE = "slice"
    VIEW = True
    starts: Dims
    limits: Dims
    strides: Dims

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        (operand,) = checks.arrays(operands, 1)
        for values in (self.starts, self.limits, self.strides):
            checks.per_dimension("slice", values, operand)
        dims = []
        for dim, (start, limit, stride) in enumerate(zip(self.starts, self.limits, self.strides)):
            if not 0 <= start <= limit <= operand.dims[dim] or stride < 1:
                raise InvalidError(
                    f"slice[{dim}] is [{start}:{limit}:{stride}], but needs a positive stride and "
                    f"0 <= start <= limit <= {operand.dims[dim]} for the operand {operand}"
                )
            dims.append(-((start - limit) // stride))
        return operand.with_dims(dims)

    def add_factors(self, factors: Factors) -> None:
        for dim, (size, kept) in enumerate(zip(*(shape.dims for shape in factors.shapes))):
            if kept == 1 < size:
                factors.add(Role.OWNED, [(0, dim)])
            else:
                factors.alike([dim], Role.PARALLEL if kept == size else Role.SHIFTED)


@record
class Concatenate(Op):
    """Joins its operands along one dimension."""

    OPCODE = "concatenate"
    PLAIN = True
    dimension: int

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        first, dim = checks.arrays(operands)[0], self.dimension
        checks.same_type("the operands", operands)
        checks.dimension("dimensions[0]", dim, first.rank, first)
        before, after = first.dims[:dim], first.dims[dim + 1 :]
        for other in operands:
            if other.rank != first.rank or other.dims[:dim] != before or other.dims[dim + 1 :] != after:
                raise InvalidError(f"the operands {first} and {other} may differ only in dimension {dim}")
        return first.with_dims((*before, sum(operand.dims[dim] for operand in operands), *after))

    def add_factors(self, factors: Factors) -> None:
        factors.shifted_along([self.dimension])


@record
class Pad(Op):
    """Puts a scalar before, after and between the elements. Negative `low` or `high` removes elements."""

    OPCODE = "pad"
    PLAIN = True
    low: Dims
    high: Dims
    interior: Dims

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        operand, value = checks.arrays(operands, 2)
        checks.expect("the padding value", value, Shape(operand.type))
        for values in (self.low, self.high, self.interior):
            checks.per_dimension("padding", values, operand)
        dims = []
        for dim, (size, low, high, gap) in enumerate(zip(operand.dims, self.low, self.high, self.interior)):
            checks.at_least(f"the interior padding of dimension {dim}", gap, 0)
            dims.append(low + size + max(size - 1, 0) * gap + high)
            checks.at_least(f"after padding {low}_{high}_{gap}, the size of dimension {dim}", dims[-1], 0)
        return operand.with_dims(dims)

    def add_factors(self, factors: Factors) -> None:
        factors.shifted_along(
            (d for d, padding in enumerate(zip(self.low, self.high, self.interior)) if any(padding))
        )


@record
class Copy(Op):
    """The same value, in the result's layout."""

    OPCODE = "copy"

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        (operand,) = checks.count(operands, 1)
        return given if given and checks.same(given, operand) else operand

    def add_factors(self, factors: Factors) -> None:
        factors.pointwise()


@record
class Bitcast(Op):
    """The operand's bytes, as its layout orders them, read in the result's shape and layout."""

    OPCODE = "bitcast"
    FREE = True

    def infer(self, operands: Sequence[Shape], given: Shape | None) -> Shape:
        (operand,) = checks.arrays(operands, 1)
        result = checks.declared_array(given)
        # Tiles and packing change the size, and some layouts are known only to their back end.
        plain = not any(shape.layout and shape.layout.details for shape in (operand, result))
        if plain and operand.bytes != result.bytes:
            raise InvalidError(
                f"the operand {operand} has {checks.counted(operand.bytes, 'byte')}, "
                f"but the result {result} has {result.bytes}"
            )
        return result
