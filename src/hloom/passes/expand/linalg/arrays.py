"""Instructions with Python's operators, so that an algorithm reads as it does on paper.

An `Array` is a scalar, or a batch of matrices. Rows and columns are matrices too, and a dimension of size 1
is broadcast. Formulas that are element-wise therefore serve the unrolled forms and the loops alike.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hloom import ops
from hloom.ir import Dims, ElementType, Instruction, Shape
from hloom.passes.rewriter import Graph, Values
from hloom.records import record

ROWS, COLUMNS = 0, 1
INT = ElementType.S32


@record
class Space:
    """Where arrays are made, and how their dimensions are ordered."""

    graph: Graph
    has_fma: bool
    batch: Dims = ()
    batch_last: bool = False

    def dims(self, rows: int, columns: int) -> Dims:
        return (rows, columns, *self.batch) if self.batch_last else (*self.batch, rows, columns)

    def axis(self, which: int) -> int:
        return which if self.batch_last else len(self.batch) + which

    def take_in(self, node: Instruction) -> Array:
        """From an op's operand, which has the batch first. A vector becomes a row."""
        count = len(self.batch)
        node = self.graph.reshape(node, (*self.batch, *(1, 1, *node.shape.dims[count:])[-2:]))
        order = (count, count + 1, *range(count)) if self.batch_last else range(count + 2)
        return Array(self, self.graph.transpose(node, order))

    def scalar(self, value: Any, type: ElementType) -> Array:
        return Array(self, self.graph.scalar(value, type))

    def full(self, value: Any, type: ElementType, rows: int = 1, columns: int = 1) -> Array:
        return Array(self, self.graph.full(value, Shape(type, self.dims(rows, columns))))

    def counting(self, which: int, size: int) -> Array:
        """The number of each row as a column, or of each column as a row."""
        dims = self.dims(size, 1) if which == ROWS else self.dims(1, size)
        return Array(self, self.graph.iota(INT, dims, self.axis(which)))

    def identity(self, type: ElementType, rows: int, columns: int) -> Array:
        diagonal = self.counting(ROWS, rows).eq(self.counting(COLUMNS, columns))
        return where(diagonal, self.scalar(1, type), 0)

    def within(self, graph: Graph, values: Values) -> list[Array]:
        space = replace(self, graph=graph)
        return [Array(space, value) for value in values]

    def repeat(self, count: int, state: Sequence[Array], step: Callable[..., Sequence[Array]]) -> list[Array]:
        """`step` takes the counter and the state."""

        def body(graph: Graph, values: Values) -> Values:
            return [each.node for each in step(*self.within(graph, values))]

        return self.within(self.graph, self.graph.repeat(count, [each.node for each in state], body))

    def repeat_while(
        self, most: int, state: Sequence[Array], step: Callable[..., Sequence[Array]]
    ) -> list[Array]:
        """At most so often, while the first of the state holds for any matrix. `step` takes the state."""

        def goes_on(graph: Graph, values: Values) -> Values:
            count, busy = values[:2]
            some = graph.reduce("or", busy, range(busy.shape.rank), False)
            return [graph.apply("and", some, graph.compare("LT", count, most))]

        def body(graph: Graph, values: Values) -> Values:
            count, *rest = self.within(graph, values)
            return [each.node for each in (count + 1, *step(*rest))]

        graph, values = self.graph, [each.node for each in (self.scalar(0, INT), *state)]
        condition = graph.region("unsettled", values, goes_on, packed=False)
        return self.within(graph, graph.loop(condition, graph.region("step", values, body), values))[1:]


@record(eq=False)
class Array:
    space: Space
    node: Instruction

    @property
    def type(self) -> ElementType:
        return self.node.shape.type

    def _new(self, node: Instruction) -> Array:
        return Array(self.space, node)

    def to(self, type: ElementType) -> Array:
        return self._new(self.space.graph.convert(self.node, type))

    def bits_as(self, type: ElementType) -> Array:
        return self._new(
            self.space.graph.add(ops.BitcastConvert(), (self.node,), self.node.shape.with_type(type))
        )

    def spread(self, dims: Dims) -> Array:
        own, graph = self.node.shape.dims, self.space.graph
        if own == dims:
            return self
        kept = [dim for dim, size in enumerate(own) if size == dims[dim]]
        return self._new(graph.broadcast(graph.reshape(self.node, [own[dim] for dim in kept]), dims, kept))

    def like(self, other: Operand) -> Array:
        return other if isinstance(other, Array) else self.space.scalar(other, self.type)

    def apply(self, function: str, *others: Operand) -> Array:
        return _pointwise(ops.Elementwise(function), self, *map(self.like, others))

    # Arithmetic. A real operand may meet a complex one.

    def _by_parts(self, function: str, real: Array) -> Array:
        return self.real.apply(function, real).apply("complex", self.imag.apply(function, real))

    def _sum(self, function: str, other: Operand) -> Array:
        other = self.like(other)
        type = other.type if other.type.is_complex else self.type
        return self.to(type).apply(function, other.to(type))

    def __add__(self, other: Operand) -> Array:
        return self._sum("add", other)

    def __sub__(self, other: Operand) -> Array:
        return self._sum("subtract", other)

    def __mul__(self, other: Operand) -> Array:
        other = other if isinstance(other, Array) else self.space.scalar(other, self.type.real)
        if self.type is other.type:
            return self.apply("multiply", other)
        return self._by_parts("multiply", other) if self.type.is_complex else other * self

    def __truediv__(self, other: Array) -> Array:
        return self.apply("divide", other) if self.type is other.type else self._by_parts("divide", other)

    def __rtruediv__(self, other: float) -> Array:
        return self.like(other) / self

    def __neg__(self) -> Array:
        return self.apply("negate")

    def __abs__(self) -> Array:
        return self.apply("abs")

    def plus_product(self, a: Array, b: Array) -> Array:
        if self.space.has_fma and not (self.type.is_complex or a.type.is_complex or b.type.is_complex):
            return a.apply("fma", b, self)
        return self + a * b

    def minus_product(self, a: Array, b: Array) -> Array:
        return self.plus_product(-a, b)

    def _part(self, which: int, name: str) -> Array:
        is_pair = self.node.op == ops.Elementwise("complex")
        return self._new(self.node.operands[which]) if is_pair else self.apply(name)

    @property
    def real(self) -> Array:
        return self._part(0, "real") if self.type.is_complex else self

    @property
    def imag(self) -> Array:
        return self._part(1, "imag")

    @property
    def conj(self) -> Array:
        return self.real.apply("complex", -self.imag) if self.type.is_complex else self

    @property
    def squared(self) -> Array:
        """The square of the absolute value."""
        square = self.real * self.real
        return square.plus_product(self.imag, self.imag) if self.type.is_complex else square

    @property
    def magnitude(self) -> Array:
        """|re| + |im|, by which LAPACK compares complex numbers."""
        return abs(self.real) + abs(self.imag) if self.type.is_complex else abs(self)

    @property
    def limits(self) -> np.finfo[Any]:
        return np.finfo(self.type.dtype)

    def _compare(self, direction: str, other: Operand) -> Array:
        return _pointwise(ops.Compare(direction), self, self.like(other))

    def eq(self, other: Operand) -> Array:
        return self._compare("EQ", other)

    def __lt__(self, other: Operand) -> Array:
        return self._compare("LT", other)

    def __gt__(self, other: Operand) -> Array:
        return self._compare("GT", other)

    def __ge__(self, other: Operand) -> Array:
        return self._compare("GE", other)

    def __and__(self, other: Operand) -> Array:
        return self.apply("and", other)

    def __or__(self, other: Operand) -> Array:
        return self.apply("or", other)

    def __invert__(self) -> Array:
        return self.apply("not")

    # For batches of matrices alone.

    @property
    def size(self) -> tuple[int, int]:
        dims, first = self.node.shape.dims, self.space.axis(ROWS)
        return dims[first], dims[first + 1]

    @property
    def rows(self) -> Array:
        return self.space.counting(ROWS, self.size[ROWS])

    @property
    def columns(self) -> Array:
        return self.space.counting(COLUMNS, self.size[COLUMNS])

    @property
    def transposed(self) -> Array:
        first, order = self.space.axis(ROWS), list(range(self.node.shape.rank))
        order[first : first + 2] = first + 1, first
        return self._new(self.space.graph.transpose(self.node, order))

    @property
    def adjoint(self) -> Array:
        return self.transposed.conj

    def reversed(self, which: int) -> Array:
        return self._new(self.space.graph.make(ops.Reverse((self.space.axis(which),)), self.node))

    def _with(self, which: int, count: int) -> Dims:
        rows, columns = self.size
        return self.space.dims(count, columns) if which == ROWS else self.space.dims(rows, count)

    def fold(self, function: str, which: int, initial: Any) -> Array:
        """Combines the rows into one, or the columns."""
        graph = self.space.graph
        total = graph.reduce(function, self.node, [self.space.axis(which)], initial)
        return self._new(graph.reshape(total, self._with(which, 1)))

    def sum(self, which: int) -> Array:
        return self.fold("add", which, 0)

    def any(self) -> Array:
        return self.fold("or", ROWS, False).fold("or", COLUMNS, False)

    def _starts(self, which: int, at: Array) -> Values:
        starts = [self.space.graph.scalar(0, at.type)] * self.node.shape.rank
        starts[self.space.axis(which)] = at.node
        return starts

    def line(self, which: int, at: Array) -> Array:
        """The row or column that a scalar numbers."""
        return self._new(
            self.space.graph.dynamic_slice(self.node, self._starts(which, at), self._with(which, 1))
        )

    def with_line(self, which: int, at: Array, line: Array) -> Array:
        return self._new(self.space.graph.update(self.node, line.node, self._starts(which, at)))

    def part(self, which: int, start: int, count: int) -> Array:
        starts = [start * (dim == self.space.axis(which)) for dim in range(self.node.shape.rank)]
        return self._new(self.space.graph.slice(self.node, starts, self._with(which, count)))

    def widened(self, columns: int) -> Array:
        """With zeros on the right."""
        dims = self._with(COLUMNS, columns)
        none, high = (0,) * len(dims), tuple(new - old for new, old in zip(dims, self.node.shape.dims))
        return self._new(self.space.graph.make(ops.Pad(none, high, none), self.node, self.like(0).node))

    def take_rows(self, numbers: Array) -> Array:
        """The rows that a column of numbers names, for each matrix."""
        batch_dims = tuple(
            dim for dim in range(self.node.shape.rank) if not 0 <= dim - self.space.axis(ROWS) < 2
        )
        row, column = self.space.axis(ROWS), self.space.axis(COLUMNS)
        sizes = tuple(self.size[COLUMNS] if dim == column else 1 for dim in range(self.node.shape.rank))
        gather = ops.Gather((column,), (row,), (row,), column, sizes, batch_dims, batch_dims)
        return self._new(self.space.graph.make(gather, self.node, numbers.node))

    def give_out(self, shape: Shape) -> Instruction:
        """As an op's result, which has the batch first."""
        graph, rank = self.space.graph, self.node.shape.rank
        node = graph.transpose(self.node, (*range(2, rank), 0, 1) if self.space.batch_last else range(rank))
        return graph.convert(graph.reshape(node, shape.dims), shape.type)


Operand = Array | complex


def _pointwise(op: ops.Op, *arrays: Array) -> Array:
    shapes = [each.node.shape.dims for each in arrays if each.node.shape.dims]
    dims = tuple(map(max, zip(*shapes)))
    space = arrays[0].space
    return Array(space, space.graph.make(op, *(each.spread(dims).node for each in arrays)))


def where(condition: Array, if_true: Operand, if_false: Operand) -> Array:
    """A number takes the other side's type, or `s32`. A real side takes a complex one's."""
    types = [each.type for each in (if_true, if_false) if isinstance(each, Array)]
    type = max(types, key=lambda each: each.is_complex, default=INT)
    sides = (
        each.to(type) if isinstance(each, Array) else condition.space.scalar(each, type)
        for each in (if_true, if_false)
    )
    return _pointwise(ops.Elementwise("select"), condition, *sides)
