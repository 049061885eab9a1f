"""Emits statements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence, Set
from functools import cache

from hloom.backend.code import Code, Value, i64
from hloom.backend.emitter import Scope
from hloom.backend.instructions import ELEMENTS, IN_MEMORY
from hloom.cpu.emit import loads, memory, outlining, x86
from hloom.cpu.emit.interleaved import windows_of
from hloom.cpu.emit.stores import store_all
from hloom.cpu.emit.values import ValueEmitter
from hloom.cpu.target import Target
from hloom.loops import prim
from hloom.loops.functions import Function, walk
from hloom.loops.nodes import INDEX, Buffer, Expr
from hloom.loops.program import Homes
from hloom.loops.statements import (
    FIRST,
    LANE,
    LAST,
    TASK,
    Append,
    Block,
    Compute,
    EachLane,
    For,
    If,
    Prefetch,
    Read,
    Store,
    Transpose,
    While,
    expressions_of,
    statements_in,
)

LANES_AT_A_TIME = 8


def emit(
    block: Block,
    code: Code,
    pointer_to: Callable[[Buffer], Value],
    span: Sequence[Value],
    home_of: Homes,
    target: Target,
) -> None:
    """Adds the block to the code. `span` has the values of FIRST, LAST and TASK."""
    locals_: dict[Buffer, Value] = {}

    def pointer(buffer: Buffer) -> Value:
        if buffer.kind != "local":
            return pointer_to(home_of(buffer))
        if buffer not in locals_:
            locals_[buffer] = code.frame.allocate(
                IN_MEMORY[buffer.type], buffer.size, 64 if buffer.bytes >= 64 else 16
            )
        return locals_[buffer]

    emitter = StatementEmitter(code, pointer, home_of, target)
    emitter.windows = cache(
        lambda: windows_of(walk(e for s in statements_in(block) for e in expressions_of(s)))
    )
    emitter.reread = {each.buffer for each in statements_in(block) if isinstance(each, Read)}
    for name, value in zip((FIRST, LAST, TASK), span):
        emitter.bind(name, value, emitter.top)
    emitter.block(block, emitter.top)
    if any(isinstance(each, Store) and each.bypasses for each in statements_in(block)):
        x86.order_stores(code)


class StatementEmitter(ValueEmitter):
    reread: Set[Buffer] = frozenset()
    """The buffers that `Read` statements name."""

    def load(self, node: Expr, scope: Scope) -> Value:
        return loads.load(self, node, scope)

    def slow_path(self, function: Function, arguments: Sequence[Value], scope: Scope) -> Value:
        if not outlining.is_worth_it(function):
            return super().slow_path(function, arguments, scope)
        return outlining.call(self, function, arguments, scope.code)

    def block(self, block: Block, scope: Scope) -> Code:
        for kind, run in itertools.groupby(block, type):
            if kind is Store:
                self._stores([each for each in run if isinstance(each, Store)], scope)
                continue
            for statement in run:
                match statement:
                    case Read():
                        value = self._as_bound(statement.variable, self._read(statement, scope), scope.code)
                        self.bind(statement.variable, value, scope)
                    case Compute():
                        self(statement.value)
                    case Prefetch():
                        self.hint(statement.buffer, statement.position, scope, statement.soon)
                    case For():
                        self._for(statement, scope)
                    case While():
                        head = scope.within(scope.code.nested())
                        self.block(statement.head, head)
                        condition = self(statement.condition)
                        scope.code.repeat(head.code, condition, self._nested(statement.body, head))
                    case If():
                        condition, emit = (
                            self(statement.condition),
                            self._apart if statement.apart else self._nested,
                        )
                        body = emit(statement.body, scope)
                        otherwise = self._nested(statement.otherwise, scope) if statement.otherwise else None
                        scope.code.branch(condition, body, otherwise)
                    case EachLane():
                        self._each_lane(statement, scope)
                    case Transpose():
                        memory.transpose(
                            scope.code, statement.buffer, self.pointer_to(statement.buffer), statement.side
                        )
                    case Append():
                        self._append(statement, scope)
        return scope.code

    def _read(self, read: Read, scope: Scope) -> Value:
        place = self.place(read.buffer, read.position, scope)
        if read.position is LANE:
            return memory.load(scope.code, place, None)
        if (first := self.in_pieces(place, scope)) and place.stride == 1:
            return memory.load_first(scope.code, place, first)
        return memory.load(scope.code, place, self.mask_for(place, scope))

    def _nested(self, block: Block, scope: Scope) -> Code:
        return self.block(block, scope.within(scope.code.nested()))

    def _apart(self, block: Block, scope: Scope) -> Code:
        names = [each for each in scope.known if isinstance(each, Expr) and each.op is prim.VAR]
        inner = scope.within(scope.code.nested())
        for name in names:
            self.bind(name, scope.known[name], inner)
        code = self.block(block, inner)
        for name in names:
            self.bind(name, scope.known[name], scope)
        return code

    def _as_bound(self, name: Expr, value: Value, code: Code) -> Value:
        return code.resize(value, "i64") if name.type is INDEX and value.lanes == 1 else value

    def _for(self, loop: For, scope: Scope) -> None:
        span = self(loop.start), self(loop.stop)

        def step(inner: Scope, carried: list[Value]) -> list[Value]:
            self.block(loop.body, inner)
            return carried

        if loop.lanes == 1:
            self.loop(loop.variable, *span, scope, (), step)
        else:
            self.vector_loop(loop.variable, span, loop.lanes, loop.whole, scope, (), step)

    def _stores(self, stores: list[Store], scope: Scope) -> None:
        """All values come first, since a store may overwrite what a later value loads."""
        for store in stores:
            if store.buffer.kind == "local" or store.buffer in self.reread:
                continue  # nothing loads from these, and an early store frees a register
            self(store.value)
            if store.position.op is not prim.CONST:
                self.place(store.buffer, store.position, scope)
        store_all(self, stores, scope)

    def _active(self, condition: Expr, scope: Scope) -> Value | None:
        assert scope.lanes
        given = None if condition.lo else self.widened(condition, scope.lanes.count)
        return scope.code.both(given, scope.lanes.mask)

    def _each_lane(self, statement: EachLane, scope: Scope) -> None:
        code, values = scope.code, [self(value) for value in statement.values]

        def run(code: Code, arguments: Sequence[Value]) -> Code:
            inner = Scope(code, scope.depth + 1)
            for name, value in zip(statement.variables, arguments):
                self.bind(name, self._as_bound(name, value, code), inner)
            return self.block(statement.body, inner)

        if scope.lanes is None:
            code.branch(self(statement.condition), run(code.nested(), values), likely=True)
            return
        lanes, active = scope.lanes.count, self._active(statement.condition, scope)
        slots = [memory.Spilled(code, value) if value.lanes > 1 else None for value in values]
        most = scope.lanes.active or lanes
        group = math.gcd(most, LANES_AT_A_TIME)

        def arguments(code: Code, lane: Value, part: slice = slice(None)) -> list[Value]:
            return [
                slot.lane(code, lane) if slot else value for value, slot in zip(values[part], slots[part])
            ]

        def several(code: Code, first: Value, carried: list[Value]) -> list[Value]:
            """Positions are loaded first, since a load may wait for the address of every store before it."""
            numbers = [code.binary("add", first, n) for n in range(group)]
            for lane, position in [(lane, arguments(code, lane, slice(1))) for lane in numbers]:
                run(code, position + arguments(code, lane, slice(1, None)))
            return carried

        every = code if active is None else code.nested()
        every.loop(i64(0), i64(most), group, (), several)
        if active is not None:
            bits = code.convert("bitcast", active, f"i{lanes}", 1)
            some, head, body = code.nested(), code.nested(), code.nested()
            left = code.frame.allocate(bits.element, 1, 8)
            some.do(f"store {bits}, {left}")
            now = head.op(f"load {bits.element}, {left}", bits.element)
            lowest = body.resize(body.intrinsic("cttz", now, now, "i1 true"), "i64", signed=False)
            run(body, arguments(body, lowest))
            body.do(f"store {body.binary('and', now, body.binary('sub', now, 1))}, {left}")
            some.repeat(head, head.binary("icmp ne", now, 0), body)
            code.branch(code.binary("icmp eq", bits, (1 << most) - 1), every, some)

    def _append(self, statement: Append, scope: Scope) -> None:
        code, lanes = scope.code, scope.lanes.count if scope.lanes else 1
        value = self.widened(statement.value, lanes, ELEMENTS[statement.buffer.type])
        active = (self._active(statement.condition, scope) if scope.lanes else None) or self.widened(
            statement.condition, lanes
        )
        counter = memory.Place(statement.count, self.pointer_to(statement.count), i64(0))
        count = memory.load(code, counter, None)
        bits = code.resize(code.convert("bitcast", active, f"i{lanes}", 1), "i64", signed=False)
        if self.target.vector_bytes == 32 and value.type == "<8 x i32>":
            value = x86.compressed(code, value, bits)
        elif lanes > 1:
            value = code.intrinsic(
                "experimental.vector.compress", value, value, active, f"{value.type} poison"
            )
        end = memory.Place(
            statement.buffer, self.pointer_to(statement.buffer), code.resize(count, "i64"), lanes, 1
        )
        memory.store(code, end, value, None)
        added = code.resize(code.intrinsic("ctpop", bits, bits), count.element)
        memory.store(code, counter, code.binary("add", count, added), None)
