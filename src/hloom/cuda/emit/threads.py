"""Emits what one thread does."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from hloom.backend.code import Code, Value
from hloom.backend.emitter import Emitter, Scope
from hloom.backend.instructions import ELEMENTS, SPELLINGS
from hloom.cuda.device import Device
from hloom.cuda.emit import atomics, memory
from hloom.cuda.emit.memory import Array, Run
from hloom.cuda.statements import (
    Atomic,
    Ballot,
    Barrier,
    Block,
    For,
    Let,
    Modify,
    Phase,
    Shuffle,
    Statement,
    expressions_of,
    statements_in,
)
from hloom.loops import prim
from hloom.loops.functions import walk
from hloom.loops.index import split_offset
from hloom.loops.nodes import Buffer, Expr, Type
from hloom.loops.statements import If, Read, Store, While
from hloom.records import record

_I32 = Value("", "i32")


@record
class Setting:
    """What the phases of a kernel share."""

    array_of: Callable[[Buffer], Array]
    thread: Value
    block: Value
    device: Device


def emit(phase: Phase, code: Code, setting: Setting) -> None:
    emitter = _Emitter(phase, code, setting)
    for name, value in ((phase.thread, setting.thread), (phase.block, setting.block)):
        if name.op is prim.VAR:
            emitter.bind(name, value, emitter.top)
    emitter.block(phase.body, emitter.top)


class _Emitter(Emitter):
    narrows_indices = True

    def __init__(self, phase: Phase, code: Code, setting: Setting) -> None:
        super().__init__(code, SPELLINGS)
        self._setting, self._block = setting, phase.block
        nodes = walk(each for s in statements_in(phase.body, phases=False) for each in expressions_of(s))
        places = (self._place(each.buffer, each.args[0]) for each in nodes if each.op is prim.LOAD)
        self._runs = _runs((place for place in places if _is_inside(*place)), spare=True)

    def _place(self, buffer: Buffer, position: Expr) -> tuple[Array, Expr]:
        array = self._setting.array_of(buffer)
        return (
            array,
            position if array.buffer.size >= buffer.size else position - self._block * array.buffer.size,
        )

    def _address(self, array: Array, position: Expr, code: Code) -> Value:
        base, offset = split_offset(position)
        return memory.address(code, array, self.widened(base, 1), offset)

    def _exact(self, node: Expr) -> Value:
        """At the width of its type."""
        return self.widened(node, 1, ELEMENTS[node.type])

    def load(self, node: Expr, scope: Scope) -> Value:
        (array, position), code = self._place(node.buffer, node.args[0]), scope.code
        if not _is_inside(array, position):
            index = self._exact(position)
            inside = code.binary("icmp ult", index, array.buffer.size)
            at = memory.address(code, array, code.select(inside, index, index._replace(ref="0")))
            return memory.load(code, array, at)[0]
        start, count = run = self._runs.get((array, position), Run(position, 1))
        if (array, run, 0) not in scope.known:
            values = memory.load(code, array, self._address(array, start, code), count)
            scope.known |= {(array, run, n): value for n, value in enumerate(values)}
        return scope.known[array, run, (position - start).number]

    def block(self, block: Block, scope: Scope) -> Code:
        for kind, alike in itertools.groupby(block, type):
            run = list(alike)
            if kind is Store:
                self._stores([each for each in run if isinstance(each, Store)], scope.code)
            elif kind is Read:
                self._reads([each for each in run if isinstance(each, Read)], scope)
            elif kind is Atomic:
                self._atomics([each for each in run if isinstance(each, Atomic)], scope)
            else:
                for statement in run:
                    self._statement(statement, scope)
        return scope.code

    def _nested(self, block: Block, scope: Scope) -> Code:
        return self.block(block, scope.within(scope.code.nested()))

    def _statement(self, statement: Statement, scope: Scope) -> None:
        code = scope.code
        match statement:
            case Let():
                self.bind(statement.variable, self(statement.value), scope)
            case For():
                self._for(statement, scope)
            case While():
                head = scope.within(code.nested())
                self.block(statement.head, head)
                condition = self(statement.condition)
                code.repeat(head.code, condition, self._nested(statement.body, head))
            case If():
                condition, body = self(statement.condition), self._nested(statement.body, scope)
                code.branch(
                    condition, body, self._nested(statement.otherwise, scope) if statement.otherwise else None
                )
            case Barrier():
                code.do("call void @llvm.nvvm.barrier.cta.sync.aligned.all(i32 0)")
            case Shuffle():
                lane = self.widened(statement.lane, 1, "i32")
                self.bind(
                    statement.variable,
                    _shuffled(code, self._exact(statement.value), statement.mode, lane),
                    scope,
                )
            case Ballot():
                lanes = code.intrinsic("nvvm.vote.ballot.sync", _I32, "i32 -1", self(statement.condition))
                self.bind(statement.variable, lanes, scope)
            case Modify():
                self._modify(statement, scope)
            case Phase():
                emit(statement, code, self._setting)

    def _for(self, loop: For, scope: Scope) -> None:
        ends = loop.start, loop.stop + loop.step
        element = max(self.element_of(each, 1) for each in ends)

        def body(code: Code, counter: Value, carried: list[Value]) -> list[Value]:
            inner = scope.within(code)
            self.bind(loop.variable, counter, inner)
            self.block(loop.body, inner)
            return carried

        start, stop = (self.widened(each, 1, element) for each in (loop.start, loop.stop))
        scope.code.loop(start, stop, loop.step, (), body)

    def _stores(self, stores: Sequence[Store], code: Code) -> None:
        """All values come first, since a store may overwrite what a later value loads."""
        places = [self._place(each.buffer, each.position) for each in stores]
        values = {place: self(each.value) for place, each in zip(places, stores)}
        runs = _runs(places, spare=False)
        accesses = [(array, runs.get((array, position), Run(position, 1))) for array, position in places]
        addresses = {(array, run): self._address(array, run.start, code) for array, run in accesses}
        for (array, (start, count)), at in addresses.items():
            memory.store(code, array, at, [values[array, start + n if n else start] for n in range(count)])

    def _reads(self, reads: Sequence[Read], scope: Scope) -> None:
        places = [self._place(each.buffer, each.position) for each in reads]
        runs, values = _runs(places, spare=False), dict[tuple[Array, Run], list[Value]]()
        for read, (array, position) in zip(reads, places):
            start, count = run = runs.get((array, position), Run(position, 1))
            if (array, run) not in values:
                values[array, run] = memory.load(
                    scope.code, array, self._address(array, start, scope.code), count
                )
            self.bind(read.variable, values[array, run][(position - start).number], scope)

    def _atomics(self, updates: Sequence[Atomic], scope: Scope) -> None:
        code, places = scope.code, [self._place(each.buffer, each.position) for each in updates]
        joins = self._setting.device.architecture >= atomics.VECTOR_SUMS and len(set(places)) == len(places)
        sums = {
            place: each.value
            for place, each in zip(places, updates)
            if joins and each.value.type is Type.F32 and each.variable is None
            if place[0].pointer.element == memory.GLOBAL
        }
        runs = _runs(sums, spare=False)
        for update, (array, position) in zip(updates, places):
            at, run = self._address(array, position, code), runs.get((array, position))
            if run is None:
                old = atomics.combine(code, update.op, array.buffer.type, at, self._exact(update.value))
                if update.variable is not None:
                    self.bind(update.variable, old, scope)
            elif run.start is position:
                atomics.add_vector(code, at, [self(sums[array, position + n]) for n in range(run.length)])

    def _modify(self, statement: Modify, scope: Scope) -> None:
        def change(code: Code, old: Value) -> Value:
            self.bind(statement.old, old, scope.within(code))
            return self._exact(statement.new)

        at = self._address(*self._place(statement.buffer, statement.position), scope.code)
        atomics.modify(scope.code, statement.buffer.type, at, change)


def _is_inside(array: Array, position: Expr) -> bool:
    return position.lo >= 0 and position.hi < array.buffer.size


def _runs(places: Iterable[tuple[Array, Expr]], spare: bool) -> dict[tuple[Array, Expr], Run]:
    positions: dict[Array, list[Expr]] = defaultdict(list)
    for array, position in places:
        positions[array].append(position)
    return {
        (array, position): run
        for array, own in positions.items()
        for position, run in memory.runs_of(array.buffer, own, spare and array.is_fixed).items()
    }


def _shuffled(code: Code, value: Value, mode: str, lane: Value) -> Value:
    """Lanes exchange 32 bits at a time."""
    count, bits = -(-value.bits // 32), code.convert("bitcast", value, f"i{value.bits}")
    words = code.convert("bitcast", code.resize(bits, f"i{32 * count}", signed=False), "i32", count)
    limit = "i32 0" if mode == "up" else "i32 31"
    moved = [
        code.intrinsic(f"nvvm.shfl.sync.{mode}.i32", _I32, "i32 -1", word, lane, limit)
        for word in ([code.shuffle(words, None, [n]) for n in range(count)] if count > 1 else [words])
    ]
    whole = code.convert("bitcast", code.concatenate(moved), f"i{32 * count}", 1)
    return code.convert("bitcast", code.resize(whole, bits.element), value.element)
