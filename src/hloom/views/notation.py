"""Gather, scatter and the dynamic slices in index notation, from their one indexed form.

With plain names, the statements are Python: run each for every value of the variables, in order.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count

import numpy as np

from hloom import ops
from hloom.analysis.combiners import recognise
from hloom.ir import Computation, Instruction, post_order
from hloom.ops.access import Access, Axis, access_of
from hloom.ops.custom import STAND_IN
from hloom.passes.expand.vendors.table import MEANINGS
from hloom.records import record

_OPERATORS = {"add": "+=", "multiply": "*=", "and": "&=", "or": "|=", "xor": "^="}


@record
class Notation:
    copy: str
    """For a write, the statement that starts the result as a copy of the operand."""
    statement: str
    variables: dict[str, int]
    """Each runs from 0 to below its bound. Those that choose an index vector come first."""

    def lines(self) -> list[str]:
        bounds = ", ".join(f"{name} < {bound}" for name, bound in self.variables.items())
        return [*filter(None, [self.copy]), self.statement + (f"   # {bounds}" if bounds else "")]


def target_of(instruction: Instruction) -> str | None:
    """Of a custom call, or of the fusion that has taken the place of a vendor's."""
    op = instruction.op
    if isinstance(op, ops.Fusion) and op.calls.name in MEANINGS:
        return op.calls.name
    return op.custom_call_target.removeprefix(STAND_IN) if isinstance(op, ops.CustomCall) else None


def name_of(value: Instruction | Computation) -> str:
    return value.name or (value.op.opcode if isinstance(value, Instruction) else "computation")


def notation_of(instruction: Instruction, scatter_drops: str = "window") -> Notation:
    access, result = access_of(instruction), name_of(instruction)
    named = post_order(instruction.operands, lambda value: filter(None, [_viewed(value)]))
    taken = {result, *map(name_of, named)}
    positions, windows = _letters("bcde", taken), _letters("jklmn", taken)
    variables = [
        next(positions if dim in access.position_dims else windows) for dim in range(len(access.slices))
    ]
    order = sorted(range(len(variables)), key=lambda dim: dim not in access.position_dims)
    bounds = {variables[dim]: access.slices[dim] for dim in order}
    subscripts, conditions = [], []
    for axis in access.axes:
        start = _start(access, axis, variables)
        steps = [variables[dim] for dim in (axis.batch, axis.window) if dim is not None]
        subscripts.append(" + ".join([*filter(None, [start]), *steps]) or "0")
        if access.out_of_range == "drop" and start:
            tested, last = (
                (start, axis.last_start) if scatter_drops == "window" else (subscripts[-1], axis.size - 1)
            )
            conditions.append(f"0 <= {tested} <= {last}")
    if not access.updates:
        return Notation(
            "", f"{_at(result, variables)} = {_at(name_of(access.operands[0]), subscripts)}", bounds
        )
    results = (
        [result] if len(access.operands) == 1 else [f"{result}[{n}]" for n in range(len(access.operands))]
    )
    targets = [_at(name, subscripts or ["()"]) for name in results]
    statement = _assignment(instruction, targets, [_element(update, variables) for update in access.updates])
    copy = f"{result} = {', '.join(f'copy({name_of(operand)})' for operand in access.operands)}"
    return Notation(copy, f"if {' and '.join(conditions)}: {statement}" if conditions else statement, bounds)


def _letters(letters: str, taken: set[str]) -> Iterator[str]:
    return (name for name in chain(letters, (f"{letters[0]}{n}" for n in count(2))) if name not in taken)


def _at(name: str, subscripts: Iterable[str]) -> str:
    inside = ", ".join(subscripts)
    return f"{name}[{inside}]" if inside else name


def _element(value: Instruction, subscripts: Iterable[str]) -> str:
    """Looks through broadcasts, and reshapes that only add or drop dimensions of size 1."""
    at = list(subscripts)
    while (origin := _viewed(value)) is not None:
        if isinstance(value.op, ops.Broadcast):
            kept = (at[dim] for dim, size in zip(value.op.dimensions, origin.shape.dims) if size != 1)
        else:
            kept = (subscript for subscript, size in zip(at, value.shape.dims) if size != 1)
        at, value = ["0" if size == 1 else next(kept) for size in origin.shape.dims], origin
    return _at(name_of(value), at)


def _viewed(value: Instruction) -> Instruction | None:
    if isinstance(value.op, ops.Reshape):
        before, after = ([size for size in x.shape.dims if size != 1] for x in (*value.operands, value))
        return value.operands[0] if before == after else None
    return value.operands[0] if isinstance(value.op, ops.Broadcast) else None


def _start(access: Access, axis: Axis, variables: Sequence[str]) -> str:
    """Empty where the start is always 0."""
    clamps = access.out_of_range == "clamp"
    if axis.start is None or (clamps and axis.last_start == 0):
        return ""
    index = access.indices[axis.start if len(access.indices) > 1 else 0]
    if (
        clamps
        and isinstance(index.op, ops.Constant)
        and isinstance(index.op.value, np.ndarray)
        and not index.shape.dims
    ):
        start = min(max(int(index.op.value), 0), axis.last_start)
        return str(start) if start else ""
    loaded = _element(
        index, (str(axis.start) if dim is None else variables[dim] for dim in access.index_dims)
    )
    return f"clamp({loaded}, 0, {axis.last_start})" if clamps else loaded


def _assignment(instruction: Instruction, targets: list[str], updates: list[str]) -> str:
    left, right = ", ".join(targets), ", ".join(updates)
    combiner = instruction.op.to_apply if isinstance(instruction.op, ops.Scatter) else None
    if combiner is None or recognise(combiner).name == "overwrite":
        return f"{left} = {right}"
    function = recognise(combiner).name
    if function in _OPERATORS:
        return f"{left} {_OPERATORS[function]} {right}"
    return f"{left} = {function or name_of(combiner)}({left}, {right})"
