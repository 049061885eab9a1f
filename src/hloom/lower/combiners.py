"""Scalar computations (combiners and comparators) as functions in the loop IR."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence

import numpy as np

from hloom import ops
from hloom.ir import Computation, ElementType, Instruction, Parameter
from hloom.loops.build import const
from hloom.loops.functions import Combiner, Function
from hloom.loops.nodes import Expr, variable
from hloom.lower.searches import first_best
from hloom.lower.storage import storage_type
from hloom.lower.values import Registers, Values, constant_buffer

_WIDENABLE = (Parameter, ops.Constant, ops.Elementwise, ops.Compare, ops.Tuple)


def function_of(computation: Computation) -> Function:
    parameters = tuple(variable("x", storage_type(p.shape.type)) for p in computation.parameters)
    values = Values(
        combiner_of, unrolled=sys.maxsize, most_choices=math.inf, parameters=frozenset(parameters)
    )
    root = computation.root
    for instruction in computation.instructions:
        if isinstance(instruction.op, Parameter):
            held = [parameters[instruction.op.number]]
        elif isinstance(instruction.op, ops.Constant):
            buffer = constant_buffer(instruction)
            held = [buffer[n] for n in range(buffer.size)]
        else:
            if not isinstance(instruction.op, ops.Tuple) and 0 not in instruction.shape.dims:
                values.hold(instruction)
            continue
        values.homes[instruction] = [Registers(held, values.open_block(), instruction)]
    results = root.operands if isinstance(root.op, ops.Tuple) else (root,)
    return Function(parameters, tuple(each for result in results for each in values.all_at(result, ())))


def combiner_of(computation: Computation, widen: bool) -> tuple[Combiner, Sequence[ElementType]]:
    """The combiner and the types that it accumulates in. `widen` makes narrow floats accumulate in f32."""
    if widen and any(parameter.shape.type.is_narrow_float for parameter in computation.parameters):
        computation = _widened(computation)
    types = [leaf.type for leaf in computation.root.shape.leaves()]
    identity = _identities(computation)
    function, largest = function_of(computation), None if identity else _picks_largest(computation)
    held = [parameter.type for parameter in function.parameters]
    is_native = held[0].is_float or (types[0].is_integer and types[0].bits >= 8)
    by_position = (
        first_best(held[0], held[1], largest)
        if largest is not None and is_native and types[1].bits >= 32
        else None
    )
    name = function.results[0].op
    finds = name if identity and len(identity) == 1 and name in ("max", "min") else None
    return Combiner(function, bool(identity), identity, by_position=by_position, finds=finds), types


def _widened(computation: Computation) -> Computation:
    if not all(isinstance(instruction.op, _WIDENABLE) for instruction in computation.instructions):
        return computation
    new: dict[Instruction, Instruction] = {}
    for old in computation.instructions:
        operands = [new[operand] for operand in old.operands]
        if isinstance(old.op, ops.Constant) and old.shape.type.is_narrow_float:
            new[old] = ops.constant(np.asarray(old.op.value).astype(np.float32))
        else:
            shape = old.shape.with_type(ElementType.F32) if old.shape.type.is_narrow_float else old.shape
            new[old] = ops.make(old.op, *operands, shape=None if operands else shape, like=old)
    return Computation(computation.name, tuple(new.values()), new[computation.root])


def _number(value: Instruction) -> int | None:
    return value.op.number if isinstance(value.op, Parameter) else None


def _identities(computation: Computation) -> tuple[Expr, ...] | None:
    """If each result is one associative and commutative op of its two parameters: the ops' identities."""
    root = computation.root
    results = root.operands if isinstance(root.op, ops.Tuple) else (root,)
    found = []
    for position, result in enumerate(results):
        type, held = result.shape.type, storage_type(result.shape.type)
        native = type is ElementType.PRED or (type.bits >= 8 and type.is_integer) or held.is_float
        if not native or [*map(_number, result.operands)] not in (
            [position, position + len(results)],
            [position + len(results), position],
        ):
            return None
        lowest, highest = (-math.inf, math.inf) if held.is_float else (held.lo, held.hi)
        identities = {
            "add": -0.0,
            "multiply": 1,
            "maximum": lowest,
            "minimum": highest,
            "and": -1,
            "or": 0,
            "xor": 0,
        }
        if result.op.opcode not in identities:
            return None
        found.append(const(identities[result.op.opcode], held))
    return tuple(found)


def _picks_largest(computation: Computation) -> bool | None:
    """True for an argmax and False for an argmin that break ties by index."""
    root, parameters = computation.root, computation.parameters
    if not isinstance(root.op, ops.Tuple) or len(parameters) != 4 or not parameters[1].shape.type.is_integer:
        return None

    def form(value: Instruction, depth: int = 5) -> object:
        """The expression as nested tuples, with the sides of `and` and `or` unordered."""
        if isinstance(value.op, Parameter) or not depth:
            return _number(value)
        parts = [form(operand, depth - 1) for operand in value.operands]
        name = value.op.direction if isinstance(value.op, ops.Compare) else value.op.opcode
        if name == "GT":
            name, parts = "LT", parts[::-1]
        return (name, frozenset(parts)) if name in ("and", "or", "EQ", "NE") else (name, *parts)

    earlier = ("and", frozenset([("EQ", frozenset([0, 2])), ("LT", 1, 3)]))
    for better in (("LT", 2, 0), ("LT", 0, 2)):
        wins = (
            ("or", frozenset([better, ("NE", frozenset([0]))]))
            if computation.parameters[0].shape.type.is_float
            else better
        )
        picks = [("select", wins, 0, 2), ("select", ("or", frozenset([wins, earlier])), 1, 3)]
        if [form(result) for result in root.operands] == picks:
            return better == ("LT", 2, 0)
    return None
