"""Handlers for the StableHLO ops that call, branch, loop and communicate."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from hloom import ops
from hloom.errors import InvalidError
from hloom.formats.jaxlib import ir, sdy, stablehlo
from hloom.formats.stablehlo.scope import Node, Scope, reads
from hloom.formats.stablehlo.special import BY_JAX, is_native
from hloom.formats.stablehlo.tensor_ops import promoted
from hloom.formats.stablehlo.values import one_or_tuple
from hloom.ir import Computation, Dims, ElementType, Instruction, Layout, Shape
from hloom.ir.module import Verbatim
from hloom.ir.sharding import Mesh, MeshAxis

_TOKEN = Shape(ElementType.TOKEN)
_API_VERSIONS = ("UNSPECIFIED", "ORIGINAL", "STATUS_RETURNING", "STATUS_RETURNING_UNIFIED", "TYPED_FFI")
CHLO_IN_MHLO = {
    f"mhlo.{name}": f"chlo.{name}"
    for name in ("acos", "acosh", "asin", "asinh", "atanh", "cosh", "erf", "mulhi", "sinh", "tan")
}
"""HLO's own special functions, which XLA writes as MHLO ops or as custom calls of these names."""

reads("tuple")(lambda n: n.emit(ops.Tuple()))
reads("get_tuple_element")(lambda n: n.emit(ops.GetTupleElement(n.get("index"))))
reads("after_all", "create_token")(lambda n: n.emit(ops.AfterAll()))
reads(*CHLO_IN_MHLO)(lambda n: n.reader.decompose(n, CHLO_IN_MHLO[n.name]))
reads("mhlo.add_dependency")(lambda n: n.emit(ops.AddDependency()))
reads("func.call")(lambda n: n.emit(ops.Call(n.reader.function(n.get("callee")))))
reads("partition_id")(lambda n: n.emit(ops.PartitionId()))
reads("replica_id")(lambda n: n.emit(ops.ReplicaId()))


@reads("optimization_barrier")
def _barrier(node: Node) -> Instruction:
    operands = node.operands if len(node.operands) == 1 else [node.scope.pack(node.operands)]
    return node.emit(ops.OptimizationBarrier(), operands)


@reads("composite")
def _composite(node: Node) -> Instruction | list[Instruction]:
    name = node.get("name")
    if name == "chlo.top_k":
        return _top_k(node, "composite_attributes")
    is_unary = len(node.shapes) == 1 and node.shapes == [x.shape for x in node.operands]
    if is_unary and (name in BY_JAX or is_native(name, node.shapes)):
        return node.reader.decompose(node, name)
    return node.emit(ops.Call(node.reader.function(node.get("decomposition"))))


def _top_k(node: Node, dictionary: str) -> Instruction:
    settings = node.attributes.get(dictionary, ())
    largest = "largest" not in settings or settings["largest"].value
    return node.emit(ops.TopK(node.shapes[0].dims[-1], largest))


def _open(node: Node, index: int, captured: dict[Instruction, int]) -> tuple[Scope, list[Instruction]]:
    """Reads a region whose arguments and captured values arrive in one tuple, of a shape not yet known."""
    block, scope = node.op.regions[index].blocks[0], Scope(node.scope, captured)
    scope.state = scope.add(Instruction(ops.Parameter(0), (), Shape.tuple_of(()), "state"))
    for position, argument in enumerate(block.arguments):
        name = f"carried.{next(node.reader.numbers)}"
        element = Instruction(
            ops.GetTupleElement(position), (scope.state,), node.reader.shape(argument.type), name
        )
        scope.values[argument] = scope.add(element)
        scope.carried += 1
    return scope, node.reader.block(block, scope)


def _close(
    node: Node, name: str, scope: Scope, results: list[Instruction], state: Instruction
) -> Computation:
    assert scope.state is not None
    scope.state.shape = state.shape
    return scope.finish(f"{name}.{next(node.reader.numbers)}", results)


@reads("while")
def _while(node: Node) -> list[Instruction]:
    captured: dict[Instruction, int] = {}
    (condition, holds), (body, results) = _open(node, 0, captured), _open(node, 1, captured)
    state = node.scope.pack([*node.operands, *captured])
    assert body.state is not None
    for index, outer in enumerate(captured, body.carried):
        results.append(
            body.add(Instruction(ops.GetTupleElement(index), (body.state,), outer.shape, outer.name))
        )
    op = ops.While(
        _close(node, "condition", condition, holds, state),
        _close(node, "body", body, [body.pack(results)], state),
    )
    loop = node.add(op, [state], state.shape)
    return [node.add(ops.GetTupleElement(index), [loop], shape) for index, shape in enumerate(node.shapes)]


@reads("case", "if")
def _conditional(node: Node) -> Instruction:
    branches, operands = [], node.operands[:1]
    for index in range(len(node.op.regions)):
        scope, results = _open(node, index, {})
        operands.append(node.scope.pack(scope.captured))
        branches.append(_close(node, "branch", scope, results, operands[-1]))
    return node.emit(ops.Conditional(tuple(branches)), operands)


@reads("async_start")
def _async_start(node: Node) -> Instruction:
    """Runs the op at once, which is one of the orders that an asynchronous pair allows."""
    block = node.op.regions[0].blocks[0]
    node.scope.values.update(zip(block.arguments, node.operands))
    results = node.reader.block(block, node.scope)
    return results[0] if len(results) == 1 else node.scope.pack(results)


reads("async_done")(lambda n: n.operands[0])


@reads("custom_call")
def _custom_call(node: Node) -> Instruction | list[Instruction]:
    target, attributes = node.get("call_target_name"), node.attributes
    if target == "mhlo.topk":
        return _top_k(node, "mhlo.attributes")
    if target == "ragged_all_to_all":
        return _ragged_all_to_all(node)
    if target in CHLO_IN_MHLO:
        return node.reader.decompose(node, CHLO_IN_MHLO[target])
    if target == "shape_assertion" or target.startswith("stablehlo.dynamic_"):
        return node.reader.unrefined(node)
    callees = node.attributes.get("called_computations", ())
    called = tuple(node.reader.function(symbol.value) for symbol in callees)
    if target == "ApproxTopK":
        return _approximate_top_k(node, called[0])
    config, version = "", node.get("api_version", 1)
    for name in ("backend_config", "mhlo.backend_config"):
        if name in attributes:
            given = attributes[name]
            if isinstance(given, ir.DictAttr):
                config, version = str(given), _API_VERSIONS.index("TYPED_FFI")
            elif isinstance(given, ir.StringAttr):
                config = given.value_bytes.decode(errors="surrogateescape")
    constraints = None
    if "operand_layouts" in attributes:
        constraints = tuple(map(_laid_out, (x.shape for x in node.operands), attributes["operand_layouts"]))
        if len(node.shapes) == 1 and node.shapes[0].is_tuple:
            node.shapes = [
                Shape.tuple_of(map(_laid_out, node.shapes[0].elements, attributes["result_layouts"]))
            ]
        else:
            node.shapes = list(map(_laid_out, node.shapes, attributes["result_layouts"]))
    aliases = node.attributes.get("output_operand_aliases", ())
    aliasing = tuple(
        (tuple(alias.output_tuple_indices), alias.operand_index, tuple(alias.operand_tuple_indices))
        for alias in map(stablehlo.OutputOperandAlias, aliases)
    )
    version_name, effects = f"API_VERSION_{_API_VERSIONS[version]}", node.flag("has_side_effect")
    return node.emit(ops.CustomCall(target, config, version_name, constraints, aliasing, effects, called))


def _laid_out(shape: Shape, minor_to_major: Any) -> Shape:
    if not shape.rank:
        return shape
    return dataclasses.replace(shape, layout=Layout(tuple(np.array(minor_to_major).tolist())))


def _approximate_top_k(node: Node, comparator: Computation) -> list[Instruction]:
    """The exact answer meets every recall target. The second half of the operands are initial values."""
    inputs = node.operands[: len(node.shapes)]
    dim = node.attributes["mhlo.backend_config"]["reduction_dim"].value % inputs[0].shape.rank
    whole = node.add(ops.Sort(dim, comparator, True), inputs, Shape.tuple_of(x.shape for x in inputs))
    return [
        node.add(ops.Slice((0,) * shape.rank, shape.dims, (1,) * shape.rank), [part], shape)
        for part, shape in zip(node.unpack(whole), node.shapes)
    ]


def _groups(node: Node, name: str = "replica_groups") -> tuple[Dims, ...]:
    """Rows of device numbers; -1 pads the short ones."""
    attribute = node.attributes[name]
    if stablehlo.ReplicaGroupMeshAxesAttr.isinstance(attribute):
        rows = _mesh_groups(node, stablehlo.ReplicaGroupMeshAxesAttr(attribute))
    else:
        rows = np.array(attribute).tolist()
    return tuple(tuple(device for device in row if device >= 0) for row in rows if row)


def _mesh_groups(node: Node, groups: Any) -> Any:
    """The devices that differ only along the given axes, or parts of axes, of a mesh."""
    mesh, axes = _mesh(node, groups.mesh), []
    for axis in map(stablehlo.AxisRefAttr, groups.axes):
        part = axis.sub_axis_info and stablehlo.SubAxisInfoAttr(axis.sub_axis_info)
        axes.append(MeshAxis(axis.name, part.pre_size, part.size) if part else mesh.axis(axis.name))
    within, across = mesh.position(axes), mesh.position(a for a in mesh.parts(axes) if a not in axes)
    return np.lexsort((within, across)).reshape(-1, within.max() + 1).tolist()


def _mesh(node: Node, mesh: Any) -> Mesh:
    if isinstance(mesh, ir.FlatSymbolRefAttr):
        mesh = node.reader.symbol(mesh.value).attributes["mesh"]
    dialect = stablehlo if stablehlo.MeshAttr.isinstance(mesh) else sdy
    mesh = dialect.MeshAttr(mesh)
    devices = () if mesh.device_ids is None else tuple(np.array(mesh.device_ids).tolist())
    return Mesh(tuple((axis.name, axis.size) for axis in map(dialect.MeshAxisAttr, mesh.axes)), devices)


def _channel(node: Node) -> int | None:
    if "channel_handle" not in node.attributes:
        return None
    handle: int = stablehlo.ChannelHandle(node.attributes["channel_handle"]).handle
    return handle if handle > 0 else None


def _scope_of(node: Node) -> tuple[tuple[Dims, ...], int | None, bool]:
    """tt-mlir leaves out `use_global_device_ids`, though its groups name a mesh's devices and no replicas."""
    groups, channel = _groups(node), _channel(node)
    is_implied = channel is not None and any(map(any, groups)) and _is_one_mesh(node.reader.module)
    return groups, channel, node.flag("use_global_device_ids") or is_implied


def _is_one_mesh(module: Any) -> bool:
    attributes = module.operation.attributes
    replicas = attributes["mhlo.num_replicas"].value if "mhlo.num_replicas" in attributes else 1
    return replicas == 1 and any(op.operation.name == "sdy.mesh" for op in module.body.operations)


reads("all_gather")(lambda n: n.emit(ops.AllGather(n.get("all_gather_dim"), *_scope_of(n))))
reads("collective_permute")(
    lambda n: n.emit(ops.CollectivePermute(_groups(n, "source_target_pairs"), _channel(n)))
)


def _ragged_all_to_all(node: Node) -> Instruction:
    settings = node.attributes.get("mhlo.backend_config", node.attributes.get("backend_config"))
    if not isinstance(settings, ir.DictAttr) or "replica_groups" not in settings:
        raise InvalidError("ragged_all_to_all needs replica_groups in its backend_config")
    groups = tuple(map(tuple, np.array(settings["replica_groups"]).tolist()))
    channel = settings["channel_id"].value if "channel_id" in settings else None
    return node.emit(ops.RaggedAllToAll(groups, channel))


@reads("collective_broadcast")
def _collective_broadcast(node: Node) -> Instruction | list[Instruction]:
    if node.flag("has_dynamic_root"):
        return node.reader.stand_in(node)
    op = ops.CollectiveBroadcast(_groups(node), _channel(node))
    return [node.add(op, [x], x.shape) for x in node.operands]


@reads("all_reduce", "reduce_scatter")
def _reduce_across(node: Node) -> Instruction:
    combiner = node.region()
    operands = [promoted(node, [x], combiner)[0] for x in node.operands]
    if "scatter_dimension" in node.attributes:
        return node.emit(
            ops.ReduceScatter(node.get("scatter_dimension"), combiner, *_scope_of(node)), operands
        )
    return node.emit(ops.AllReduce(combiner, *_scope_of(node)), operands)


@reads("cross-replica-sum")
def _cross_replica_sum(node: Node) -> Instruction:
    scalar = Shape(node.shapes[0].type)
    parameters = tuple(Instruction(ops.Parameter(number), (), scalar) for number in range(2))
    total = Instruction(ops.Elementwise("add"), parameters, scalar)
    return node.emit(ops.AllReduce(Computation.of("sum", total, parameters), _groups(node)))


@reads("all_to_all")
def _all_to_all(node: Node) -> list[Instruction]:
    """HLO's all-to-all joins along the dimension that it splits, so the parts are then moved."""
    split, join, count = map(node.get, ("split_dimension", "concat_dimension", "split_count"))
    op, results = ops.AllToAll(split, _groups(node), _channel(node)), []
    for x, shape in zip(node.operands, node.shapes):
        x, dims = node.add(op, [x], x.shape), x.shape.dims
        if split != join:
            order = [dim for dim in range(len(dims) + 1) if dim != split]
            order.insert(join, split)
            parts = node.reshape(x, (*dims[:split], count, dims[split] // count, *dims[split + 1 :]))
            x = node.reshape(node.transpose(parts, order), shape.dims)
        results.append(x)
    return results


@reads("infeed")
def _infeed(node: Node) -> list[Instruction]:
    shape = Shape.tuple_of([Shape.tuple_of(node.shapes[:-1]), _TOKEN])
    data, token = node.unpack(node.add(ops.Opaque("infeed"), node.operands, shape))
    return [*node.unpack(data), token]


@reads("outfeed")
def _outfeed(node: Node) -> Instruction:
    data = node.scope.pack(node.operands[:-1])
    return node.emit(ops.Opaque("outfeed"), [data, node.operands[-1]], (("outfeed_shape", str(data.shape)),))


def _transfer(node: Node, opcode: str, operands: list[Instruction], data: Shape, done: Shape) -> Instruction:
    verbatim: Verbatim = (("channel_id", str(_channel(node) or 0)),)
    if node.flag("is_host_transfer"):
        verbatim += (("is_host_transfer", "true"),)
    context = Shape.tuple_of([data, Shape(ElementType.U32), _TOKEN])
    start = node.add(ops.Opaque(opcode), operands, context, verbatim)
    return node.add(ops.Opaque(f"{opcode}-done"), [start], done, verbatim)


@reads("send")
def _send(node: Node) -> Instruction:
    data = node.operands[0] if len(node.operands) == 2 else node.scope.pack(node.operands[:-1])
    return _transfer(node, "send", [data, node.operands[-1]], data.shape, _TOKEN)


@reads("recv")
def _recv(node: Node) -> list[Instruction]:
    shape = one_or_tuple(node.shapes[:-1])
    data, token = node.unpack(_transfer(node, "recv", node.operands, shape, Shape.tuple_of([shape, _TOKEN])))
    return [*([data] if len(node.shapes) == 2 else node.unpack(data)), token]
