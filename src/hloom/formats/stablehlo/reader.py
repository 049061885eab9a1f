"""StableHLO, already parsed by MLIR, to a `Module`.

Each op is read by its entry in `HANDLERS`. The attributes that any op, argument or result may carry are
seen in `_annotate_op`, `_annotate_argument` and `_annotate_results`.
"""

from __future__ import annotations

import dataclasses
import itertools
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import hloom.formats.stablehlo.control_ops  # noqa: F401  (registers its handlers and those of tensor ops)
from hloom import limits, ops
from hloom.errors import Error, InvalidError, Place, Source, UnsupportedError
from hloom.formats import jaxlib
from hloom.formats.jaxlib import ir
from hloom.formats.stablehlo import shardy_ops
from hloom.formats.stablehlo.attributes import result_accuracy, unknown_attribute
from hloom.formats.stablehlo.scope import HANDLERS, Node, Scope
from hloom.formats.stablehlo.special import decomposed, is_native
from hloom.formats.stablehlo.values import Origins, main_function, shape_of, type_text
from hloom.ir import Computation, Instruction, Module, Op, Shape
from hloom.ir.module import Verbatim
from hloom.ir.sharding import UNKNOWN, Sharding
from hloom.ops.custom import STAND_IN

_RETURNS = frozenset(("func.return", "stablehlo.return", "mhlo.return", "sdy.return"))
_FOR_ANY_TYPE = frozenset(
    f"stablehlo.{name}"
    for name in ("while", "case", "if", "tuple", "get_tuple_element", "optimization_barrier")
) | {"func.call"}
"""Ops that only pass values on, and so are read as usual when these are quantized or dynamic."""


def read_mlir(module: Any, origins: Origins | None = None) -> Module:
    """Reads a `jaxlib.mlir.ir.Module`, and leaves it as it was."""
    origins = origins or Origins()
    reader = Reader(module, origins)
    result = reader.read()
    if any(-1 in shape.dims for shape in result.argument_shapes):
        result.refine = partial(_refine, jaxlib.bytecode(module), origins, result.argument_shapes)
    elif reader.needs_refining:
        with suppress(RuntimeError):  # Shapes that depend on data stay dynamic, and are refused when run.
            return Reader(jaxlib.refine_shapes(module), origins).read()
    return result


def _refine(bytecode: bytes, origins: Origins, declared: list[Shape], arguments: Sequence[Shape]) -> Module:
    if len(arguments) != len(declared):
        raise InvalidError(f"the program takes {len(declared)} arguments, but was given {len(arguments)}")
    for index, (wanted, given) in enumerate(zip(declared, arguments)):
        sizes_fit = all(size in (-1, other) for size, other in zip(wanted.dims, given.dims))
        if wanted.is_array and not (sizes_fit and (wanted.type, wanted.rank) == (given.type, given.rank)):
            raise InvalidError(f"argument {index} must be {wanted}, but is {given}")
    types = ",".join(
        type_text(given if wanted.is_array else wanted) for wanted, given in zip(declared, arguments)
    )
    module = jaxlib.parse_bytecode(bytecode, jaxlib.new_context())
    with jaxlib.reporting(f"the program's shapes cannot be refined for {', '.join(map(str, arguments))}"):
        jaxlib.run_passes(module, f"stablehlo-refine-arguments{{types='{types}'}}")
        module = jaxlib.refine_shapes(module)
    return Reader(module, origins).read()


class Reader:
    """The state of reading one MLIR module."""

    def __init__(self, module: Any, origins: Origins) -> None:
        self.module, self.origins = module, origins
        self.numbers = itertools.count(1)
        self.needs_refining = False
        self.plain_ops: dict[Op, Op] = {}
        self.meshes = shardy_ops.meshes_of(module)
        self._symbols = ir.SymbolTable(module.operation)
        self._functions: dict[str, Computation | None] = {}
        self._decompositions: dict[object, Computation] = {}
        self._shapes: dict[Any, Shape] = {}
        self._locations: dict[Any, tuple[Place | None, Source | None]] = {}
        self._has_unusual_types = False
        self._depth = 0

    def read(self) -> Module:
        main, attributes = main_function(self.module), self.module.operation.attributes
        name = attributes["sym_name"].value if "sym_name" in attributes else "main"
        partitions, replicas = (
            attributes[key].value if key in attributes else 1
            for key in ("mhlo.num_partitions", "mhlo.num_replicas")
        )
        entry = self.function(main.attributes["sym_name"].value)
        return _with_paths(Module(name, entry, partitions, replicas, _donations(main)), main)

    def shape(self, type: Any) -> Shape:
        shape = self._shapes.get(type)
        if shape is None:
            shape = self._shapes[type] = shape_of(type)
            limits.ELEMENTS.check(shape.size)
            self._has_unusual_types |= bool(shape.dynamic) or "!quant." in str(type)
        return shape

    def origin(self, location: Any) -> tuple[Place | None, Source | None]:
        found = self._locations.get(key := location.attr)
        if found is None:
            found = self._locations[key] = self.origins.of(location)
        return found

    def symbol(self, name: str) -> Any:
        if name not in self._symbols:
            raise InvalidError(f"the module does not define @{name[:80]}")
        return self._symbols[name].operation

    def function(self, name: str) -> Computation:
        if name not in self._functions:
            self._functions[name] = None
            function = self.symbol(name)
            if not len(function.regions[0].blocks):
                raise UnsupportedError(f"the function @{name[:80]} is declared, but has no body")
            self._functions[name] = self.computation(name, function.regions[0], None, function)
        computation = self._functions[name]
        if computation is None:
            raise UnsupportedError(f"the function @{name[:80]} calls itself")
        return computation

    def computation(self, name: str, region: Any, parent: Scope | None, function: Any = None) -> Computation:
        """A region with one parameter for each of its arguments."""
        block, scope = region.blocks[0], Scope(parent)
        for number, argument in enumerate(block.arguments):
            parameter = Instruction(
                ops.Parameter(number), (), self.shape(argument.type), _name(argument, number)
            )
            parameter.place, parameter.source = self.origin(argument.location)
            scope.values[argument] = scope.add(parameter)
        if function is None:
            return scope.finish(f"{name}.{next(self.numbers)}", self.block(block, scope))
        for parameter, attributes in zip(scope.instructions, function.attributes.get("arg_attrs", ())):
            self._annotate_argument(parameter, attributes)
        results = self.block(block, scope)
        return scope.finish(
            name, self._annotate_results(scope, results, function.attributes.get("res_attrs", ()))
        )

    def block(self, block: Any, scope: Scope) -> list[Instruction]:
        """Reads the block's ops into the scope, and gives what it returns."""
        self._depth += 1
        limits.CALL_DEPTH.check(self._depth)
        for view in block.operations:
            op = view.operation
            name = op.name
            if name in _RETURNS:
                self._depth -= 1
                return [scope.value(operand) for operand in op.operands]
            node = Node(self, scope, op, name)
            try:
                self._read(node)
            except Error as error:
                if error.place or error.source:
                    raise
                raise type(error)(f"{name}: {error.message}", node.place, node.source) from None
        raise UnsupportedError("a region must be one block that ends in a return")

    def _read(self, node: Node) -> None:
        scope, results = node.scope, list(node.op.results)
        node.operands = [scope.value(operand) for operand in node.op.operands]
        node.shapes = [self.shape(result.type) for result in results]
        handler = HANDLERS.get(node.name) or (
            self.decompose if node.name.startswith("chlo.") else self.stand_in
        )
        if unknown := unknown_attribute(node):
            handler = partial(self.stand_in, why=f" with {unknown}")
        elif self._has_unusual_types and node.name not in _FOR_ANY_TYPE:
            if any("!quant." in str(value.type) for value in [*node.op.operands, *results]):
                handler = partial(self.stand_in, why=" on quantized types")
            elif any(shape.dynamic for shape in [*node.shapes, *(x.shape for x in node.operands)]):
                handler = self.unrefined
        start = len(scope.instructions)
        made = handler(node)
        values = made if isinstance(made, list) else [made] if len(results) == 1 else node.unpack(made)
        if len(scope.instructions) > start:
            self._annotate_op(node, made)
        scope.values.update(zip(results, values))

    def stand_in(self, node: Node, why: str = "") -> Instruction:
        """A custom call in place of an op that HLO has no form for. It prints, and is refused when run."""
        types = [
            ", ".join(str(value.type) for value in values) for values in (node.op.operands, node.op.results)
        ]
        detail = f" @{node.get('call_target_name')}" if node.name == "stablehlo.custom_call" else ""
        op = ops.CustomCall(f"{STAND_IN}{node.name}{detail}{why}", "({}) -> ({})".format(*types))
        return node.emit(dataclasses.replace(op, custom_call_has_side_effect=not node.shapes))

    def unrefined(self, node: Node) -> Instruction:
        """Stands in for an op whose shapes are not yet known."""
        self.needs_refining = True
        return self.stand_in(node, " on dynamic shapes")

    def decompose(self, node: Node, name: str | None = None) -> Instruction | list[Instruction]:
        """Reads a CHLO op as HLO's own, or else as its decomposition, made in a module of its own.

        `name` is the op that a custom call stands for.
        """
        op, function, accuracy = node.op, name or node.name, result_accuracy(node)
        if accuracy or is_native(function, node.shapes):  # a decomposition promises no accuracy
            return node.emit(ops.Elementwise(function.partition(".")[2], accuracy))
        settings = () if name else tuple(node.attributes[index].attr for index in range(len(node.attributes)))
        key = (function, tuple(x.type for x in [*op.operands, *op.results]), settings)
        computation = self._decompositions.get(key)
        if computation is None or len(op.regions):
            computation = self._decompositions[key] = read_mlir(decomposed(op, name)).entry
        copies = dict(zip(computation.parameters, node.operands))
        for step in computation.instructions:
            if step not in copies:
                copies[step] = node.add(
                    step.op, [copies[x] for x in step.operands], step.shape, step.verbatim
                )
        return copies[computation.root]

    def _annotate_op(self, node: Node, made: Instruction | list[Instruction]) -> None:
        """`made` is what the op's handler gave."""
        attributes = node.attributes
        if shardings := shardy_ops.annotation(attributes, self.meshes):
            sharding = shardy_ops.joined(shardings)
            if not isinstance(made, list):
                made.sharding = sharding
            else:
                for value, part in zip(made, sharding.elements or [sharding] * len(made)):
                    value.sharding = part
        if "mhlo.frontend_attributes" in attributes and not isinstance(made, list):
            pairs = [(a.name, a.attr) for a in attributes["mhlo.frontend_attributes"]]
            items = [
                f"{k}={json.dumps(v.value, ensure_ascii=False)}"
                for k, v in pairs
                if isinstance(v, ir.StringAttr)
            ]
            made.verbatim += (("frontend_attributes", f"{{{','.join(items)}}}"),) if items else ()

    def _annotate_argument(self, parameter: Instruction, attributes: Any) -> None:
        if shardings := shardy_ops.annotation(attributes, self.meshes):
            parameter.sharding = shardy_ops.joined(shardings)

    def _annotate_results(
        self, scope: Scope, results: list[Instruction], attributes: Any
    ) -> list[Instruction]:
        """Gives the root alone, if it has to carry the results' shardings."""
        given = [shardy_ops.annotation(a, self.meshes) for a in attributes]
        is_main = not self._depth
        if not any(given) and not (is_main and len(results) == 1 and results[0].sharding):
            return results
        if len(results) == 1:
            root = scope.add(Instruction(ops.Copy(), (results[0],), results[0].shape, "result"))
        else:
            root = scope.pack(results)
        if any(given):
            root.sharding = shardy_ops.joined(
                [own[0] if own else Sharding() if is_main else UNKNOWN for own in given]
            )
        return [root]


def _name(argument: Any, number: int) -> str:
    """JAX names an argument as Python would reach it: `params['table']`."""
    location = argument.location
    words = (
        re.findall(r"[A-Za-z_]\w*|\d+", location.name_str, re.A) if isinstance(location, ir.NameLoc) else []
    )
    return "_".join(words) if words and not words[0].isdigit() else f"arg{number}"


def _with_paths(module: Module, main: Any) -> Module:
    """With the places of its arguments and results in JAX's pytrees. JAX makes no tuples."""
    locations = [argument.location for argument in main.regions[0].blocks[0].arguments]
    arguments = tuple(x.name_str if isinstance(x, ir.NameLoc) else f"arg{n}" for n, x in enumerate(locations))
    attributes = ({x.name: x.attr for x in each} for each in main.attributes.get("res_attrs", ()))
    infos = (each.get("jax.result_info") for each in attributes)
    results = tuple(x.value if isinstance(x, ir.StringAttr) else "" for x in infos)
    return dataclasses.replace(
        module,
        argument_paths=arguments if len(arguments) == len(module.argument_shapes) else (),
        result_paths=results if len(results) == len(module.result_shapes) else (),
    )


def _donations(main: Any) -> Verbatim:
    """Which arguments' buffers the caller gives up, as HLO's module header says it."""
    several = len(main.attributes["function_type"].value.results) != 1
    aliases, donors = [], []
    for number, attributes in enumerate(main.attributes.get("arg_attrs", ())):
        if "tf.aliasing_output" in attributes:
            result = attributes["tf.aliasing_output"].value if several else ""
            aliases.append(f"{{{result}}}: ({number}, {{}}, may-alias)")
        elif "jax.buffer_donor" in attributes and attributes["jax.buffer_donor"].value:
            donors.append(f"({number}, {{}})")
    lists = {"input_output_alias": aliases, "buffer_donor": donors}
    return tuple((key, f"{{ {', '.join(items)} }}") for key, items in lists.items() if items)
