"""Reading and writing programs, through the private names of jaxlib.

They read and write syntax, decompose CHLO and refine symbolic shapes. They never compute.
Importing this module needs the extra `[jax]`.
"""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hloom.errors import InvalidError, UnsupportedError
from hloom.ir import ElementType, Shape
from hloom.records import record

try:
    from jaxlib import _hlo, _jax
    from jaxlib.mlir import ir, passmanager
    from jaxlib.mlir._mlir_libs import _jax_mlir_ext
    from jaxlib.mlir.dialects import chlo, func, sdy, stablehlo
except ImportError as error:
    raise UnsupportedError(
        "StableHLO, HLO protos and JAX functions need jax 0.10.2 or later: pip install 'hloom[jax]'"
    ) from error

__all__ = ["chlo", "func", "ir", "sdy", "stablehlo"]

stablehlo.register_stablehlo_passes()


def new_context() -> Any:
    """An MLIR context with every dialect that a StableHLO program may hold."""
    from jaxlib.mlir.dialects import mhlo  # slow to import, and JAX's own programs come with a context

    registry, context = ir.DialectRegistry(), ir.Context()
    _jax_mlir_ext.register_dialects(registry)
    context.append_dialect_registry(registry)
    context.load_all_available_dialects()
    context.enable_multithreading(False)
    context.allow_unregistered_dialects = True  # vendors annotate arguments and ops in their own
    mhlo.register_mhlo_dialect(context)
    for dialect in (stablehlo, chlo, sdy):
        dialect.register_dialect(context)
    # The dialects `quant` and `shape` have no bindings, but are loaded by passes that depend on them.
    loaders = "vhlo-legalize-to-stablehlo,func.func(chlo-legalize-to-stablehlo)"
    run_passes(ir.Module.create(ir.Location.unknown(context)), loaders)
    return context


def run_passes(module: Any, pipeline: str) -> None:
    passmanager.PassManager.parse(f"builtin.module({pipeline})", module.context).run(module.operation)


@contextmanager
def reporting(what: str, kind: type[InvalidError | UnsupportedError] = InvalidError) -> Iterator[None]:
    """Turns jaxlib's complaints into an error of hloom's."""
    try:
        yield
    except ir.MLIRError as error:
        reason = error.error_diagnostics[0].message if error.error_diagnostics else error.message
        raise kind(f"{what}: {reason[:600]}") from None
    except (RuntimeError, ValueError) as error:
        raise kind(f"{what}: {str(error).strip()[:600]}") from None


def parse_bytecode(data: bytes, context: Any) -> Any:
    """Plain bytecode or a portable artifact, whose producer's name starts with `StableHLO`."""
    if b"StableHLO_v" in data[:32]:
        return _jax.mlir.deserialize_portable_artifact(data, context)
    return ir.Module.parse(data, context)


def portable_artifact(module: Any) -> bytes:
    with reporting("this program has no portable form", UnsupportedError):
        return bytes(_jax.mlir.serialize_portable_artifact(module, stablehlo.get_current_version(), True))


def mhlo_to_stablehlo(text: str) -> bytes:
    return bytes(_jax.mlir.mhlo_to_stablehlo(text))


def refine_shapes(module: Any) -> Any:
    """Resolves every dynamic shape from those of the arguments, and checks JAX's shape assertions."""
    refined = _jax.mlir.refine_polymorphic_shapes(
        bytecode(module), enable_shape_assertions=True, validate_static_shapes=True, enable_shardy=True
    )
    return ir.Module.parse(refined, module.context)


def bytecode(module: Any) -> bytes:
    buffer = io.BytesIO()
    module.operation.write_bytecode(buffer)
    return buffer.getvalue()


def xla_computation(module: Any) -> Any:
    return _jax.mlir.mlir_module_to_xla_computation(bytecode(module), use_tuple_args=False)


def proto_to_text(proto: bytes) -> str:
    options = _hlo.HloPrintOptions()
    options.print_large_constants = options.print_metadata = options.print_backend_config = True
    options.print_operand_shape = False
    return str(_hlo.HloModule.from_serialized_hlo_module_proto(proto).to_string(options))


def text_to_proto(text: str) -> bytes:
    return bytes(_hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto())


def proto_to_stablehlo(proto: bytes) -> Any:
    return parse_bytecode(_jax.mlir.hlo_to_stablehlo(proto), new_context())


@record
class Exported:
    """What a `jax.export` file says of its program."""

    bytecode: bytes
    platforms: tuple[str, ...]
    ordered_effects: int
    arguments: tuple[Shape, ...]
    kept: tuple[int, ...]
    """The arguments that the program uses, which are all that its `main` takes."""
    dims: tuple[tuple[str, ...], ...]
    """Those of each argument, with symbolic ones by name."""
    paths: tuple[str, ...]
    """Each argument's place in the pytrees, where the function's own parameters have only numbers."""


def read_exported(data: bytes) -> Exported:
    """Reads the file's tables directly: `jax.export.deserialize` needs the user's own pytree classes."""
    from jax._src import core
    from jax._src.export import serialization, serialization_generated, shape_poly

    def aval_of(table: Any) -> Any:
        scope = shape_poly.SymbolicScope(())
        return core.physical_aval(serialization._deserialize_aval(table, scope=scope, sharding=None))

    def leaves(tree: Any) -> list[tuple[int | str, ...]]:
        if tree.Kind() == tables.PyTreeDefKind.leaf:
            return [()]
        names = [tree.ChildrenNames(n).decode() for n in range(tree.ChildrenNamesLength())]
        keys = enumerate(names or range(tree.ChildrenLength()))
        return [(key, *path) for n, key in keys for path in leaves(tree.Children(n))]

    def path_text(_: object, parameter: int | str, *keys: int | str) -> str:
        name = f"arg{parameter}" if isinstance(parameter, int) else parameter
        return name + "".join(f"[{key!r}]" for key in keys)

    def shape_of(aval: Any) -> Shape:
        dims = tuple(size if isinstance(size, int) else -1 for size in aval.shape)
        dynamic = tuple(dim for dim, size in enumerate(dims) if size < 0)
        return Shape(ElementType.of(aval.dtype if aval.dtype.itemsize else bool), dims, dynamic=dynamic)

    def column(name: str) -> list[Any]:
        return [getattr(root, name)(row) for row in range(getattr(root, f"{name}Length")())]

    tables: Any = serialization_generated
    root = tables.Exported.GetRootAs(data, 0)
    avals = list(map(aval_of, [root.UniqueAvals(row) for row in column("InAvalsIdxs")] or column("InAvals")))
    return Exported(
        root.MlirModuleSerializedAsNumpy().tobytes(),
        tuple(name.decode() for name in column("Platforms")),
        root.OrderedEffectsLength(),
        tuple(map(shape_of, avals)),
        tuple(column("ModuleKeptVarIdx")),
        tuple(tuple(map(str, aval.shape)) for aval in avals),
        tuple(path_text(*path) for path in leaves(root.InTree())),
    )
