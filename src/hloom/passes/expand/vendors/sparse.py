"""The product of a CSR matrix and a dense one, which `jax.experimental.sparse` emits as a custom call."""

from __future__ import annotations

from hloom import ops
from hloom.ir import Instruction, Shape
from hloom.passes.expand.vendors.call import Call
from hloom.passes.rewriter import Values


def _rows(call: Call, starts: Instruction, count: int) -> Instruction:
    """The row of each of so many entries, rising. Outside the rows, it is out of range."""
    type = starts.shape.type
    mark = ops.Scatter((), (0,), (0,), 1, call.combiner_of("add", type))
    marks = call.make(mark, call.full(0, Shape(type, (count,))), starts, call.full(1, starts.shape))
    running = ops.ReduceWindow((ops.WindowDim(count, 1, count - 1, 0),), call.combiner_of("add", type))
    return call.apply("subtract", call.make(running, marks, call.scalar(0, type)), 1)


def csr_product(call: Call) -> Values:
    """A gather and a sorted segment sum. An entry whose column is out of range is padding, as in a BCOO."""
    values, starts, columns, dense = call.operands
    (count,), (height, *width) = values.shape.dims, dense.shape.dims
    total = call.full(0, Shape(dense.shape.type, (starts.shape.size - 1, *width)))
    if not count or not dense.shape.size or not total.shape.size:
        return [total]
    window = tuple(range(1, dense.shape.rank))
    taken = call.make(ops.Gather(window, (0,), (0,), 1, (1, *width)), dense, columns)
    exists = call.apply("and", call.compare("GE", columns, 0), call.compare("LT", columns, height))
    weights, exists = (call.broadcast(each, taken.shape.dims, (0,)) for each in (values, exists))
    terms = call.apply("select", exists, call.apply("multiply", weights, taken), call.full(0, taken.shape))
    add = ops.Scatter(
        window, (0,), (0,), 1, call.combiner_of("add", dense.shape.type), indices_are_sorted=True
    )
    return [call.make(add, total, _rows(call, starts, count), terms)]
