"""Scalar computations (combiners and comparators) as functions in the loop IR."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from hloom import ops
from hloom.analysis.combiners import Facts, recognise
from hloom.ir import Computation, ElementType, Instruction, Parameter, Shape
from hloom.loops import prim
from hloom.loops.blocking import PRODUCT, SUM
from hloom.loops.build import const
from hloom.loops.functions import Combiner, Function
from hloom.loops.index import Index
from hloom.loops.nodes import Expr, variable
from hloom.loops.searches import first_best, with_nan_flag
from hloom.lower.rules.elements import Elements, Reader, lowers
from hloom.lower.storage import storage_type
from hloom.lower.values import Registers, Values, constant_buffer

_FINDS = {"maximum": prim.MAX, "minimum": prim.MIN}
_WIDENABLE = (Parameter, ops.Constant, ops.Elementwise, ops.Compare, ops.Tuple)


_formulas: WeakKeyDictionary[Computation, Function] = WeakKeyDictionary()


@lowers(ops.EachElement)
def _each_element(op: ops.EachElement, instruction: Instruction, index: Index, read: Reader) -> Elements:
    if op.to_apply not in _formulas:
        _formulas[op.to_apply] = function_of(op.to_apply)
    return _formulas[op.to_apply](*(read(operand, index) for operand in instruction.operands))


def function_of(computation: Computation) -> Function:
    parameters = tuple(variable("x", storage_type(p.shape.type)) for p in computation.parameters)
    values = Values(combiner_of, parameters=frozenset(parameters))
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
    """The combiner and the types that it accumulates in.

    `widen` is for folds and scans: narrow floats accumulate in f32, and sums in blocks.
    """
    if widen and any(parameter.shape.type.is_narrow_float for parameter in computation.parameters):
        computation = _widened(computation)
    types = [leaf.type for leaf in computation.root.shape.leaves()]
    facts = recognise(computation)
    function = function_of(_plain(facts.name, types[0]) if facts.name and facts.identity else computation)
    # A scatter, which does not widen, must leave alone the elements that get no update.
    identity, by_position = _identities(facts, types) if widen or facts.exact_identity else None, None
    if facts.search and _is_native(types[0]) and types[1].bits >= 32:
        by_position = first_best(storage_type(types[0]), storage_type(types[1]), facts.search == "max")
    finds = _FINDS.get(facts.name) if identity else None
    if facts.name in _FINDS and facts.identity and types[0] in (ElementType.F16, ElementType.BF16):
        bits = np.array(facts.identity[0], types[0].dtype).view(np.uint16)  # an extreme is never rounded
        identity = (const(int(bits), storage_type(types[0])),)
    combiner = Combiner(function, bool(identity), identity, by_position=by_position, finds=finds)
    if widen:
        combiner = _for_any_length(combiner, facts, types) if identity else _picking(combiner, facts, types)
    return combiner, types


def _picking(combiner: Combiner, facts: Facts, types: Sequence[ElementType]) -> Combiner:
    """One that may see a term twice needs no identity to be grouped."""
    if facts.associative and facts.idempotent:
        return replace(combiner, picks=True, reorderable=facts.commutative)
    if facts.at_nan and all(map(_is_native, types)):
        return replace(combiner, flagged=with_nan_flag(combiner.function, facts.at_nan == "restarts"))
    return combiner


def _for_any_length(combiner: Combiner, facts: Facts, types: Sequence[ElementType]) -> Combiner:
    """Sums that round are blocked. Products keep their order: every other one of 2, 1/2, 2, ... overflows."""
    rounded = {start for start, type in zip(facts.identity or (), types) if type.is_float or type.is_complex}
    if 1 in rounded:
        combiner = replace(combiner, reorderable=False, blocking=PRODUCT)
    return replace(combiner, blocking=SUM) if rounded - {1} and not facts.idempotent else combiner


def _plain(function: str, type: ElementType) -> Computation:
    """One spelling for the schedules to see."""
    pair = [ops.make(Parameter(n), shape=Shape(type)) for n in range(2)]
    return Computation.of(function, ops.make(ops.Elementwise(function), *pair), pair)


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


def _identities(facts: Facts, types: Sequence[ElementType]) -> tuple[Expr, ...] | None:
    if facts.identity is None or not all(_is_native(type) or type.is_complex for type in types):
        return None
    return tuple(_held(value, type) for value, type in zip(facts.identity, types))


def _is_native(type: ElementType) -> bool:
    return type is ElementType.PRED or (type.is_integer and type.bits >= 8) or storage_type(type).is_float


def _held(value: Any, type: ElementType) -> Expr:
    if type.is_complex:
        value = int.from_bytes(np.array(value, type.dtype).tobytes(), "little")
    return const(value, storage_type(type))
