"""Programs for several devices.

hloom partitions the function, and XLA is given a manual region, which is what `shard_map` lowers to, that
holds the FFI call alone. So XLA starts the call once on each device, with that device's shards, and neither
partitions nor moves anything. The devices meet in hloom's own collectives.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax.interpreters import mlir

from hloom.compiler import checked_module, compile_device, optimized, partition_checked
from hloom.errors import UnsupportedError
from hloom.formats import jaxprs
from hloom.formats.hlo.shardy_attributes import print_shardy, shardings_in
from hloom.formats.jaxlib import ir, sdy, stablehlo
from hloom.formats.stablehlo.reader import read_mlir
from hloom.formats.stablehlo.values import type_text
from hloom.ir import Module, Sharding
from hloom.ir.sharding import Mesh
from hloom.jax import handler, hooks, processes
from hloom.jax.calls import call_handler
from hloom.jax.meetings import Entrance, idle_thread
from hloom.jax.specialization import Specialization, callback_external
from hloom.jax.stubs import Call
from hloom.jax.tracing import Lowering
from hloom.ops.collectives import Collective
from hloom.options import Options
from hloom.runtime.calls import tickets
from hloom.runtime.calls.callbacks import Callback
from hloom.runtime.devices.collectives import current_transport, using
from hloom.runtime.devices.mesh import MeshExecutable
from hloom.runtime.devices.rendezvous import Rendezvous
from hloom.runtime.executable import Executable
from hloom.runtime.ordinal import as_ordinal, current_ordinal
from hloom.spmd import Partitioned, Spread, unsharded
from hloom.spmd.partitioned import all_ops, as_partitioned

_RUN = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p)


class MeshSpecialization(Specialization):
    """Serves one XLA program, in which inlining may have made many calls of it."""

    target = tickets.MESH_TARGET

    def __init__(
        self,
        lowering: Lowering,
        options: Options,
        module: Module,
        partitioned: Partitioned,
        rendezvous: Rendezvous,
    ) -> None:
        def fits(argument: int, result: int) -> bool:
            given = partitioned.arguments[lowering.first_argument + argument]
            return given == partitioned.results[len(lowering.ordered_effects) + result]

        if partitioned.devices > 1 and not hooks.lowers_for_shardy():  # the region would lose its shardings
            raise UnsupportedError("on several devices, hloom needs jax_use_shardy_partitioner left on")
        donated = tuple(pair for pair in options.donated if fits(*pair))
        self._world = processes.world_for(partitioned.devices)
        threads = self._world.least_threads if self._world else max(options.threads // partitioned.devices, 1)
        super().__init__(lowering, replace(options, donated=donated, threads=threads))
        self.partitioned, self._whole = partitioned, module
        self.passed = [spread for n, spread in enumerate(partitioned.arguments) if n not in lowering.bound]
        self.rendezvous = rendezvous

    @property
    def module(self) -> Module:
        return self._whole

    def optimized(self) -> Module:
        return optimized(self.partitioned.module, replace(self._options, check_bounds=False))

    @property
    def is_long(self) -> bool:
        """Its devices may call Python, so the caller waits however long it takes."""
        return False

    def load(self) -> Executable:
        with self._lock:
            if self._executable is None:
                partitioned = self.partitioned
                callbacks = partial(callback_external, self._lowering.callbacks)
                transport = current_transport if self._world else None
                self._local = local = compile_device(partitioned, "cpu", self._options, transport, callbacks)
                meets = any(isinstance(op, Collective) for op in all_ops(partitioned.module))
                self._enter = enter = (
                    Callback(self._start_rank, 3)
                    if self._world
                    else Entrance(local, self.rendezvous, partitioned.devices * meets)
                )
                counts = len(partitioned.arguments) + 1, len(partitioned.results)
                self.record.point_at(enter.call, enter.state, *counts, self._lowering.bound)
                self._executable = MeshExecutable(self._whole, partitioned, local, self._options.donated)
            return self._executable

    def _start_rank(self, arguments: int, results: int, frame: int) -> None:
        """The device's number follows the program's own arguments."""
        count = len(self.partitioned.arguments)
        device = ctypes.c_uint32.from_address(ctypes.c_int64.from_address(arguments + 8 * count).value).value
        # The tables are on the handler's stack.
        tables = (
            ctypes.string_at(arguments, 8 * count),
            ctypes.string_at(results, 8 * len(self.partitioned.results)),
        )
        call, ordinal, post = handler.Call(frame), current_ordinal(), idle_thread()
        call.defer()
        post(lambda: call.finish(self._run_rank(device, ordinal, tables)))

    def _run_rank(self, device: int, ordinal: int, tables: Sequence[bytes]) -> BaseException | None:
        assert self._world is not None
        run, handle = self._local.native
        try:
            with (
                processes.joined(self._world, device, self._digest) as ranks,
                using(ranks),
                as_ordinal(ordinal),
            ):
                self._local.raise_for(_RUN(run)(handle, *tables))
        except BaseException as error:
            return error
        return None


def program_of_call(
    ctx: mlir.LoweringRuleContext,
    operands: Sequence[Any],
    params: dict[str, Any],
    options: Options,
    lower: Callable[[jaxprs.Devices], Lowering],
) -> tuple[Specialization, Call]:
    """The program of a `jit` call on several devices, and how to call it."""
    context: Any = ctx.module_context.axis_context
    count, is_manual = jaxprs.device_count(context), hasattr(context, "manual_axes")
    if is_manual and any(
        size > 1 for name, size in context.mesh.shape.items() if name not in context.manual_axes
    ):
        raise UnsupportedError("hloom.jit can stand around any shard_map, but only inside one over all axes")
    given, wanted = (
        [s if isinstance(s, jax.sharding.Sharding) and not is_manual else None for s in params[key]]
        for key in ("in_shardings", "out_shardings")
    )
    lowering = lower(jaxprs.Devices(context, given, wanted))
    module = read_mlir(lowering.module)
    earlier = (
        each.rendezvous for each in ctx.module_context.host_callbacks if isinstance(each, MeshSpecialization)
    )
    rendezvous = next(earlier, None) or Rendezvous()
    if is_manual:
        module = replace(unsharded(module), num_partitions=count)
        program = MeshSpecialization(
            lowering, options, module, as_partitioned(checked_module(module, options)), rendezvous
        )
        return program, _call_on_device
    for parameter, operand, sharding in zip(
        module.entry.parameters[lowering.first_argument :], operands, given
    ):
        parameter.sharding = parameter.sharding if sharding else _sharding_of(operand) or parameter.sharding
    open_results = [False] * len(lowering.ordered_effects) + [sharding is None for sharding in wanted]
    partitioned = partition_checked(module, options, open_results)
    program = MeshSpecialization(lowering, options, module, partitioned, rendezvous)
    return program, call_in_manual_region


def whole_program(lowering: Lowering, options: Options, open_results: Sequence[bool]) -> MeshSpecialization:
    """For a module that says itself how its arguments are sharded."""
    module = read_mlir(lowering.module)
    partitioned = partition_checked(module, options, open_results)
    return MeshSpecialization(lowering, options, module, partitioned, Rendezvous())


def _sharding_of(value: Any) -> Sharding | None:
    """What the XLA program says of a value: JAX notes there how each of its own arguments is sharded."""
    if isinstance(value.owner, ir.Block):
        arguments = value.owner.owner.attributes.get("arg_attrs")
        attributes, number = arguments[ir.BlockArgument(value).arg_number] if arguments else {}, 0
    else:
        attributes, number = value.owner.attributes, ir.OpResult(value).result_number
    texts = (
        str(attributes[name]) for name in ("sdy.sharding", "sharding", "out_shardings") if name in attributes
    )
    found = shardings_in(next(texts, ""), {})
    return found[number] if found else None


def _call_on_device(program: Specialization, operands: Sequence[Any], types: Sequence[Any]) -> list[Any]:
    return call_handler(program, [*operands, stablehlo.partition_id()], types)


def call_in_manual_region(
    program: MeshSpecialization, operands: Sequence[Any], types: Sequence[Any]
) -> list[Any]:
    """A region has one mesh. An array on another passes as its tile, which XLA is told is replicated."""
    if program.partitioned.devices == 1:
        return _call_on_device(program, operands, types)
    arguments, results = program.passed, program.partitioned.results
    meshes = (spread.sharding.mesh for spread in (*arguments, *results) if spread.sharding.mesh != Mesh())
    mesh = next(meshes, Mesh((("devices", program.partitioned.devices),)))

    def seen(spread: Spread) -> Spread:
        return spread if spread.sharding.mesh in (mesh, Mesh()) else Spread(spread.local, Sharding())

    def recast(value: Any, given: Spread, wanted: Spread, mesh: Mesh) -> Any:
        if given == wanted:
            return value
        return _manual_region(mesh, [value], [given], [wanted], lambda tiles, _: tiles)[0]

    operands = [recast(x, each, seen(each), each.sharding.mesh) for x, each in zip(operands, arguments)]
    values = _manual_region(
        mesh, operands, [*map(seen, arguments)], [*map(seen, results)], partial(_call_on_device, program)
    )
    return [recast(x, seen(each), each, each.sharding.mesh) for x, each in zip(values, results)]


def _manual_region(
    mesh: Mesh,
    operands: Sequence[Any],
    arguments: Sequence[Spread],
    results: Sequence[Spread],
    body: Callable[[list[Any], list[Any]], list[Any]],
) -> list[Any]:
    """`body` is given one device's operands, and the types of its results."""

    def shardings(spreads: Sequence[Spread]) -> Any:
        texts = (print_shardy(replace(spread.sharding, mesh=mesh), spread.shape.rank) for spread in spreads)
        return ir.Attribute.parse(f"#sdy.sharding_per_value<[{', '.join(texts)}]>")

    def tiles(spreads: Sequence[Spread]) -> list[Any]:
        return [ir.Type.parse(type_text(spread.local)) for spread in spreads]

    types = [ir.Type.parse(type_text(spread.shape)) for spread in results]
    manual = sdy.ManualAxesAttr.get([ir.StringAttr.get(name) for name, _ in mesh.axes])
    region = sdy.ManualComputationOp(types, operands, shardings(arguments), shardings(results), manual)
    block = ir.Block.create_at_start(region.body, tiles(arguments))
    with ir.InsertionPoint(block):
        sdy.return_(body(list(block.arguments), tiles(results)))
    return list(region.results)
