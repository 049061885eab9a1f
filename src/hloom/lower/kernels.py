"""The steps that compute stored values: maps, scans, updates in place, sorts and external calls."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from hloom import ops
from hloom.ir import Dims, Instruction, Op, Shape
from hloom.loops import prim
from hloom.loops.build import const
from hloom.loops.functions import Function
from hloom.loops.index import Index, flatten, linear, strides_of
from hloom.loops.nodes import Buffer, Expr, integer
from hloom.loops.program import Callee, Copy, External, Largest, Map
from hloom.loops.statements import Store
from hloom.lower import scalar
from hloom.lower.combiners import function_of
from hloom.lower.fourier import fourier_steps
from hloom.lower.fusion.costs import in_pieces, joins_fields
from hloom.lower.fusion.order import under_reshapes
from hloom.lower.fusion.planner import Placement
from hloom.lower.fusion.sizes import fits_registers, size_of
from hloom.lower.partial_sorts import sort_one_end
from hloom.lower.policy import Policy
from hloom.lower.rules.elements import counters, dims_of, every_index, replaced, reshaped
from hloom.lower.rules.indexing import accumulate, locate
from hloom.lower.rules.scans import cumulative_dim, scan
from hloom.lower.sort_keys import sort_step
from hloom.lower.storage import storage_type
from hloom.lower.values import Registers, Stored, Values, new_buffer
from hloom.ops.access import access_of
from hloom.passes.updates.totals import is_slot_table


def _variables(index: Index) -> tuple[Expr, ...]:
    return tuple(part for part in index if part.op is prim.VAR)


def _strides(dims: Dims, minor_to_major: Sequence[int]) -> Dims:
    order = list(reversed(minor_to_major))
    strides = strides_of([dims[dim] for dim in order])
    return tuple(strides[order.index(dim)] for dim in range(len(dims)))


@dataclass
class Kernels:
    """Adds the steps of one computation to its values."""

    values: Values
    placement: Placement
    users: dict[Instruction, list[Instruction]]
    policy: Policy

    def copy(self, source: Buffer, target: Buffer, reason: str, owner: Instruction) -> None:
        if target.size:
            self.values.add(Copy((source,), (target,), reason), owner)

    def _already_in(self, value: Instruction, strides: Dims) -> Buffer | None:
        """The buffer that holds exactly this value with these strides, if there is one."""
        values, dims = self.values, value.shape.dims
        home = values.homes.get(value, [None])[0]
        if isinstance(home, Registers) and strides == strides_of(dims):
            return home.spilled()
        if isinstance(home, Stored) and home.strides == strides and home.buffer.size == value.shape.size:
            return home.buffer
        values.begin_step()
        index = counters(dims)
        element = values(value, index)
        whole = element.op is prim.LOAD and element.buffer.size == value.shape.size
        return element.buffer if whole and element.args[0] is linear(zip(index, strides)) else None

    def buffer_of(self, value: Instruction, strides: Dims | None = None) -> Buffer:
        strides = strides_of(value.shape.dims) if strides is None else strides
        fresh = new_buffer(value.name, value.shape, "needed whole, in this layout")
        return (self._already_in(value, strides) if fresh.size else fresh) or self._fill(
            fresh, value, strides
        )

    def _fill(self, buffer: Buffer, value: Instruction, strides: Dims) -> Buffer:
        index = counters(value.shape.dims)
        store = Store(buffer, linear(zip(index, strides)), self.values(value, index))
        by_stride = tuple(part for _, part in sorted(zip(strides, index), key=lambda pair: -pair[0]))
        self.values.add(Map(_variables(by_stride), (store,)), value)
        return buffer

    def own_copy(self, value: Instruction, user: Instruction, strides: Dims | None = None) -> Buffer:
        """The value in a new buffer that `user` may change."""
        strides = strides_of(value.shape.dims) if strides is None else strides
        buffer = new_buffer(user.name, value.shape, f"updated in place by {user}")
        if not buffer.size:
            return buffer
        source = self._already_in(value, strides)
        if source is None:
            return self._fill(buffer, value, strides)
        self.copy(source, buffer, f"{user} changes {value}, which is an argument or is still needed", user)
        return buffer

    def blank_like(self, value: Instruction, user: Instruction) -> Buffer:
        """For `user` to fill. One element is written, since a buffer's life must begin with a step."""
        buffer = new_buffer(user.name, value.shape, f"filled by {user}")
        if buffer.size:
            self.values.add(Map((), (Store(buffer, integer(0), const(0, buffer.type)),)), user)
        return buffer

    def _ends_of(self, vector: Instruction, user: Instruction) -> Buffer:
        """A buffer for `user` to fill, with only the first and last elements of a constant vector."""
        buffer = new_buffer(user.name, vector.shape, f"filled by {user}")
        self.values.begin_step()
        ends = (integer(at) for at in sorted({0, buffer.size - 1}))
        self.values.add(Map((), tuple(Store(buffer, at, self.values(vector, (at,))) for at in ends)), user)
        return buffer

    def outputs(self, instruction: Instruction, reason: str) -> tuple[Buffer, ...]:
        return tuple(new_buffer(instruction.name, leaf, reason) for leaf in instruction.shape.leaves())

    def store(self, instruction: Instruction) -> None:
        values, frames = self.values, self.placement.frames
        if pad := frames.get(instruction):
            self._store_map(instruction, [self._middle_of(pad)])
            return
        if instruction.operands and frames.get(instruction.operands[0]) is instruction:
            self._store_border(instruction)
            return
        buffers = self.outputs(instruction, self.placement.stored[instruction])
        if not size_of(instruction):
            pass
        elif (source := self._undone_layout(instruction)) is not None:
            self.copy(source, buffers[0], self.placement.stored[instruction], instruction)
        elif (parts := self._parts_in_place(instruction)) is not None:
            buffers = (parts,)
        elif joins_fields(instruction, self.policy):
            self._store_fields(instruction, buffers[0])
        elif in_pieces(instruction, self.policy):
            self._store_pieces(instruction, buffers[0])
        elif cumulative_dim(instruction):
            values.begin_step()
            values.add(scan(instruction, buffers, values), instruction)
        else:
            self._store_map(instruction, [Stored(each, strides_of(dims_of(instruction))) for each in buffers])
        values.bind(instruction, buffers)

    def _undone_layout(self, value: Instruction) -> Buffer | None:
        """The buffer of a value in another layout, if this transpose of it is that buffer as it lies."""
        if not isinstance(value.op, ops.Transpose) or self.placement.also_stores[value]:
            return None
        return self._already_in(value, strides_of(value.shape.dims))

    def _parts_in_place(self, value: Instruction) -> Buffer | None:
        """A complex argument as floats, if the value pairs its parts. Nothing writes it, so it may alias."""
        if not isinstance(value.op, ops.Concatenate) or self.placement.also_stores[value]:
            return None
        parts = [under_reshapes(each) for each in value.operands]
        is_pair = math.prod(value.shape.dims[value.op.dimension :]) == 2
        if not is_pair or [each.op.opcode for each in parts] != ["real", "imag"]:
            return None
        (whole,), (other,) = (each.operands for each in parts)
        if whole is not other or not whole.shape.type.is_complex:
            return None
        source = self._already_in(whole, strides_of(whole.shape.dims))
        if source is None or source.kind != "argument":
            return None
        return replace(source.twin(source.name), type=storage_type(value.shape.type), size=value.shape.size)

    def _store_map(self, instruction: Instruction, homes: list[Stored]) -> None:
        values, dims = self.values, dims_of(instruction)
        values.begin_step()
        index = counters(dims)
        elements = values.all_at(instruction, index)
        stores = [Store(home.buffer, home.position(index), each) for home, each in zip(homes, elements)]
        others = {
            other: self.outputs(other, self.placement.stored[other])
            for other in self.placement.also_stores[instruction]
        }
        for other, (buffer,) in others.items():
            at = reshaped(index, dims, other.shape.dims)
            stores.append(Store(buffer, flatten(index, dims), values(other, at)))
        values.add(Map(_variables(index), tuple(stores)), instruction)
        for other, held in others.items():
            values.bind(other, held)
        values.homes[instruction] = homes

    def _middle_of(self, pad: Instruction) -> Stored:
        assert isinstance(pad.op, ops.Pad)
        (buffer,), strides = self.outputs(pad, self.placement.stored[pad]), strides_of(pad.shape.dims)
        return Stored(buffer, strides, offset=sum(map(operator.mul, pad.op.low, strides)))

    def _store_border(self, pad: Instruction) -> None:
        op, dims, values = pad.op, pad.shape.dims, self.values
        (home,), filler = values.homes[pad.operands[0]], pad.operands[1]
        assert isinstance(op, ops.Pad) and isinstance(home, Stored)
        for dim, (low, high) in enumerate(zip(op.low, op.high)):
            sides = [(low, 0), (high, dims[dim] - high)]
            for width in sorted({low, high} - {0}):
                values.begin_step()
                index = counters((*dims[:dim], width, *dims[dim + 1 :]))
                places = (replaced(index, dim, index[dim] + start) for size, start in sides if size == width)
                stores = (Store(home.buffer, flatten(at, dims), values(filler, ())) for at in places)
                values.add(Map(_variables(index), tuple(stores), partial=True), pad)
        values.bind(pad, [home.buffer])

    def _store_fields(self, instruction: Instruction, buffer: Buffer) -> None:
        op, dims, values = instruction.op, instruction.shape.dims, self.values
        assert isinstance(op, ops.Concatenate)
        values.begin_step()
        row = counters(dims[: op.dimension])
        places = [(*row, *field) for field in every_index(dims[op.dimension :])]
        stores = (Store(buffer, flatten(at, dims), values(instruction, at)) for at in places)
        values.add(Map(_variables(row), tuple(stores)), instruction)

    def _store_pieces(self, instruction: Instruction, buffer: Buffer) -> None:
        op, dims, values = instruction.op, instruction.shape.dims, self.values
        values.begin_step()
        if isinstance(op, ops.Pad):
            operand, filler = instruction.operands
            index = counters(dims)
            values.add(
                Map(_variables(index), (Store(buffer, flatten(index, dims), values(filler, ())),)),
                instruction,
            )
            index = counters(operand.shape.dims)
            spread = [part * (gap + 1) + low for part, gap, low in zip(index, op.interior, op.low)]
            if operand.shape.size:
                store = Store(buffer, flatten(spread, dims), values(operand, index))
                values.add(Map(_variables(index), (store,), partial=True), instruction)
            return
        assert isinstance(op, ops.Concatenate)
        pieces: list[tuple[Index, list[Store]]] = []
        start = 0
        for operand in instruction.operands:
            small = fits_registers(operand, self.policy)
            indices = every_index(operand.shape.dims) if small else [counters(operand.shape.dims)]
            if not small or not pieces or pieces[-1][0] or len(pieces[-1][1]) > self.policy.block_elements:
                pieces.append((() if small else _variables(indices[0]), []))
            for index in indices:
                position = flatten(replaced(index, op.dimension, index[op.dimension] + start), dims)
                pieces[-1][1].append(Store(buffer, position, values(operand, index)))
            start += operand.shape.dims[op.dimension]
        for n, (variables, stores) in enumerate(piece for piece in pieces if piece[1]):
            values.add(Map(variables, tuple(stores), partial=n > 0), instruction)

    def _update_slice(self, instruction: Instruction) -> None:
        values, access = self.values, access_of(instruction)
        buffer = self.own_copy(access.operands[0], instruction)
        if access.updates[0].shape.size:
            values.begin_step()
            index = counters(access.slices)
            position = flatten(locate(access, index, values)[0], instruction.shape.dims)
            store = Store(buffer, position, values(access.updates[0], index))
            values.add(Map(_variables(index), (store,), partial=True), instruction)
        values.bind(instruction, [buffer])

    def _scatter(self, instruction: Instruction) -> None:
        chain = [instruction]
        while chain[0].operands[0] in self.placement.chained:
            chain.insert(0, chain[0].operands[0])
        access = access_of(chain[0])
        own = self._ends_of if is_slot_table(instruction, self.users[instruction]) else self.own_copy
        buffers = tuple(own(operand, instruction) for operand in access.operands)
        if buffers[0].size and access.updates[0].shape.size:
            self.values.begin_step()
            self.values.fused.update(dict.fromkeys(chain))
            self.values.add(accumulate(chain, buffers, self.values), instruction)
        self.values.bind(instruction, buffers)

    def _each_matrix(self, instruction: Instruction) -> None:
        assert isinstance(instruction.op, ops.EachMatrix)
        values, outputs = self.values, self.outputs(instruction, "made a matrix at a time")
        values.begin_step()
        batch = counters(dims_of(instruction)[2:])
        elements = [
            values(x, (*at, *batch)) for x in instruction.operands for at in every_index(x.shape.dims[:2])
        ]
        results = iter(function_of(instruction.op.function)(*elements))
        stores = [
            Store(buffer, flatten((*at, *batch), shape.dims), next(results))
            for buffer, shape in zip(outputs, instruction.shape.elements)
            for at in every_index(shape.dims[:2])
        ]
        values.add(Map(_variables(batch), tuple(stores)), instruction)
        values.bind(instruction, outputs)

    def _sort(self, instruction: Instruction) -> None:
        op, dims = instruction.op, dims_of(instruction)
        assert isinstance(op, ops.Sort)
        if sort_one_end(instruction, self.users, self.values):
            return
        along = op.dimension % len(dims)
        strides = _strides(dims, [along, *(dim for dim in reversed(range(len(dims))) if dim != along)])
        outputs = self.outputs(instruction, "sorted")
        if outputs[0].size:
            step = sort_step(
                instruction, self.users[instruction], outputs, lambda x: self.buffer_of(x, strides)
            )
            self.values.add(step, instruction)
        self.values.homes[instruction] = [Stored(buffer, strides) for buffer in outputs]

    def _top_k(self, instruction: Instruction) -> None:
        op, (operand,) = instruction.op, instruction.operands
        assert isinstance(op, ops.TopK)
        source, outputs = self.buffer_of(operand), self.outputs(instruction, "the largest elements")

        def key(value: Expr) -> list[Expr]:
            ascending = scalar.order_key(value, operand.shape.type, True)
            return [ascending if op.largest else ~ascending]

        if outputs[0].size:
            step = Largest((source,), outputs, operand.shape.dims[-1], op.k, Function.of([source.type], key))
            self.values.add(step, instruction)
        self.values.bind(instruction, outputs)

    def _fourier(self, instruction: Instruction) -> None:
        op, (operand,) = instruction.op, instruction.operands
        assert isinstance(op, ops.Fft)
        (result,) = self.outputs(instruction, "a Fourier transform")
        if result.size:
            source = self.buffer_of(operand)
            for step in fourier_steps(op, operand.shape.dims, source, result, self.policy.has_fma):
                self.values.add(step, instruction)
        self.values.bind(instruction, [result])

    def _external(self, instruction: Instruction) -> None:
        op, operands = instruction.op, instruction.operands
        given = [Shape(operand.shape.type, operand.shape.dims) for operand in operands]
        results, aliased = [Shape(leaf.type, leaf.dims) for leaf in instruction.shape.leaves()], {}
        if isinstance(op, ops.CustomCall):
            given, results = list(op.operand_layout_constraints or given), instruction.shape.leaves()
            aliased = {operand: path[0] if path else 0 for path, operand, _ in op.output_to_operand_aliasing}
        outputs, inputs = list(self.outputs(instruction, f"made by {instruction}")), []
        for n, (operand, shape) in enumerate(zip(operands, given)):
            strides = _strides(shape.dims, shape.minor_to_major)
            inputs.append(
                self.own_copy(operand, instruction, strides)
                if n in aliased
                else self.buffer_of(operand, strides)
            )
            if n in aliased:
                outputs[aliased[n]] = inputs[n]
        call = Callee(instruction, tuple(given), tuple(results))
        self.values.add(External(tuple(inputs), tuple(outputs), call), instruction)
        self.values.homes[instruction] = [
            Stored(buffer, _strides(shape.dims, shape.minor_to_major))
            for buffer, shape in zip(outputs, results)
        ]


OWN_STEPS: dict[type[Op], Callable[[Kernels, Instruction], None]] = {
    ops.DynamicUpdateSlice: Kernels._update_slice,
    ops.Fft: Kernels._fourier,
    ops.EachMatrix: Kernels._each_matrix,
    ops.Scatter: Kernels._scatter,
    ops.Sort: Kernels._sort,
    ops.TopK: Kernels._top_k,
    **{kind: Kernels._external for kind in ops.OP_CLASSES.values() if kind.EXTERNAL},
}
"""The ops that are no map."""
