"""The steps of partitioning, from top to bottom."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hloom import limits
from hloom.errors import InvalidError, UnsupportedError
from hloom.ir import Computation, Instruction, Module, Shape, Sharding
from hloom.ops import Copy
from hloom.ops.asynchronous import synchronous
from hloom.ops.verifier import verify
from hloom.options import Options
from hloom.passes.expand.flatten import leaves_of, nested
from hloom.spmd import borders
from hloom.spmd.annotations import Border
from hloom.spmd.device import Device, Fleet
from hloom.spmd.grid import Grid
from hloom.spmd.hoisting import gather_before_loops
from hloom.spmd.partitioned import (
    Partitioned,
    Spread,
    all_ops,
    as_partitioned,
    is_per_device,
    mark,
    transfers_in,
    with_device_counts,
)
from hloom.spmd.pooling import pooled_sizes
from hloom.spmd.program import FlowGraph, Value
from hloom.spmd.propagate import propagate
from hloom.spmd.rewrite import Rewriter


def partition(module: Module) -> Module:
    """The program that each device runs: ordinary HLO on its own tiles, with collectives between devices."""
    if not isinstance(module, Module):
        raise InvalidError(f"a Module is due, not {type(module).__name__}; see hloom.parse and hloom.load")
    return split(module, Options()).module


def split(module: Module, options: Options, open_results: Sequence[bool] = ()) -> Partitioned:
    """`partition`, with the record of what it did. See `FlowGraph` for `open_results`."""
    module = with_device_counts(module)
    verify(module)
    if any(shape.dynamic for shape in (*module.argument_shapes, *module.result_shapes)):
        raise UnsupportedError("a program with dynamic shapes cannot be partitioned until they are known")
    if is_per_device(module):
        return as_partitioned(module)
    module = synchronous(module)
    program = FlowGraph(module, options, open_results)
    grid = _choose_grid(module, program)
    regions = borders.Regions(grid, program.nodes)
    propagate(program, grid, regions)
    gather_before_loops(program)
    channels = (getattr(op, "channel_id", None) or 0 for op in all_ops(module))
    fleet = Fleet(grid, module.replica_count, options, 1 + max(channels))
    arguments, results = (
        tuple(Spread(value.shape, borders.placed(grid, value)) for value in values)
        for values in (program.main.parameters, program.main.results)
    )
    rewriter = Rewriter(Device(fleet, module.entry.root), regions, pooled_sizes(program.nodes))
    entry = _rewrite_entry(rewriter, module.entry, program, arguments, results)
    local = Module(module.name, entry, grid.size, module.replica_count, mark(arguments + results))
    return Partitioned(
        local,
        arguments,
        results,
        transfers_in(local, fleet.transfers),
        tuple(fleet.replicated),
        tuple(fleet.decisions),
    )


def _choose_grid(module: Module, program: FlowGraph) -> Grid:
    values: list[Value] = [
        *program.main.parameters,
        *(value for node in program.nodes for value in node.results),
    ]
    manual = [node.op.inside for node in program.nodes if isinstance(node.op, Border)]
    shardings = [*manual, *(value.annotation for value in values if value.annotation)]
    sizes = sorted({module.num_partitions, *(sharding.mesh.size for sharding in shardings)} - {1})
    if len(sizes) > 1:
        raise InvalidError(
            "the module's shardings and num_partitions must agree, "
            f"but speak of {sizes[0]} and of {sizes[-1]} devices"
        )
    devices = max(sizes, default=1)
    limits.DEVICES.check(devices * module.replica_count)
    return Grid.choose(devices, shardings)


def _rewrite_entry(
    rewriter: Rewriter,
    entry: Computation,
    program: FlowGraph,
    arguments: Sequence[Spread],
    results: Sequence[Spread],
) -> Computation:
    """Keeps the nesting of the signature, and notes on it how each array is spread."""
    device, remaining, data = rewriter.device, list(arguments), []
    for number, old in enumerate(entry.parameters):
        own, remaining = remaining[: len(old.shape.leaves())], remaining[len(old.shape.leaves()) :]
        parameter = device.parameter(number, _local_shape(old.shape, iter(own)), old)
        _annotate(parameter, own)
        data += leaves_of(device, parameter)
    rewriter.run(
        program.main, [borders.argument(device, *pair) for pair in zip(program.main.parameters, data)]
    )
    data = [borders.result(rewriter, value) for value in program.main.results]
    device.origin = entry.root
    root = nested(device, entry.root.shape, iter(data))
    if not root.shape.is_tuple and (root.sharding or root.shape.layout):
        root = device.emit(Copy(), [root], root.shape.with_dims(root.shape.dims))
    _annotate(root, results)
    return device.finish(entry.name, root)


def _local_shape(shape: Shape, spreads: Iterator[Spread]) -> Shape:
    if shape.is_tuple:
        return Shape.tuple_of(_local_shape(element, spreads) for element in shape.elements)
    return next(spreads).local


def _annotate(instruction: Instruction, spreads: Sequence[Spread]) -> None:
    shardings = tuple(spread.sharding for spread in spreads)
    if shardings:
        instruction.sharding = Sharding(elements=shardings) if instruction.shape.is_tuple else shardings[0]
