"""Emits a program's control flow, and the calls of its kernels."""

from __future__ import annotations

import re
from collections.abc import Sequence

from hloom.backend.artifact import ENTRY
from hloom.backend.code import Code, Value, i64, joined
from hloom.backend.items import Branching, Item
from hloom.cpu.control import timers
from hloom.cpu.control.addresses import CONTEXT, Addresses, Field, Pointers
from hloom.cpu.control.definitions import with_stores_in_order
from hloom.cpu.control.functions import Functions
from hloom.cpu.control.polling import may_run_long, poll, return_on_failure
from hloom.cpu.control.routines import Routine, Routines
from hloom.cpu.control.tiles import SPAN, emit_tile
from hloom.cpu.emit.statements import StatementEmitter, emit
from hloom.cpu.emit.x86 import TargetFrame
from hloom.cpu.tiling.stages import Stage
from hloom.loops.program import External, Loop, Swap

_ENVIRONMENT = "ptr %arguments, ptr %results, ptr %context"
_MORE_THAN_GLUE = re.compile(r"<| = (?!load |getelementptr |alloca |call i32 |icmp ne i32 )")
LEAST_GLUE_LINES = 200
"""Longer glue takes LLVM's fast instruction selector: the usual one is quadratic in a run of stores."""


class Driver:
    def __init__(self, items: Sequence[Item[Stage]], functions: Functions, profile: bool) -> None:
        """`functions` has the items' kernels already."""
        self.program, self.target, self.profile = functions.program, functions.target, profile
        self.timed: list[Stage | External] = []
        """In the order of their timers."""
        self.externals: list[External] = []
        self.functions = functions
        self._routines = Routines(items, self.program)
        self.addresses = Addresses(items, self.program, self._routines.stack_buffers())

    def emit(self) -> None:
        self._routine(self._routines.main)

    def _routine(self, routine: Routine) -> str:
        entry = Code(TargetFrame(self.target))
        code = entry.nested()
        pointer_to = self.addresses.pointers(entry)
        if routine is self._routines.main:
            self.addresses.set_out(code, pointer_to)
        self._block(routine.items, code, pointer_to)
        entry.join(f"br label %{code.first}", code)
        entry.do("ret i32 0")
        kind = ENTRY if routine is self._routines.main else "part"
        body = entry.text()
        is_glue = routine.runs_once and not _MORE_THAN_GLUE.search(body)
        if routine.runs_once and not is_glue:
            body = with_stores_in_order(body)
        is_glue &= body.count("\n") >= LEAST_GLUE_LINES
        return self.functions.define(kind, "i32", _ENVIRONMENT, body, entry.frame, is_glue)

    def _block(self, items: Sequence[Item[Stage]], code: Code, pointer_to: Pointers) -> Code:
        for part in self._routines.parts_of(items):
            return_on_failure(code, code.op(f"call i32 {self._routine(part)}({_ENVIRONMENT})", "i32"))
        for item in () if self._routines.parts_of(items) else items:
            if isinstance(item, Branching):
                self._branching(item, code, pointer_to)
                continue
            if isinstance(item, Swap):
                self.addresses.swap(item, code, pointer_to)
                continue
            started = timers.clock(code, self.target) if self.profile else None
            if isinstance(item, Stage):
                self._stage(item, code, self.addresses.present(item, code, pointer_to))
            else:
                self._external(item, code, self.addresses.present(item, code, pointer_to))
            if started:
                timers.add_time(code, started, len(self.timed), self.target)
            self.timed.append(item)
        return code

    def _branching(self, item: Branching[Stage], code: Code, pointer_to: Pointers) -> None:
        if isinstance(item.step, Loop):
            test = self._block(item.blocks[0], code.nested(), pointer_to)
            goes_on = StatementEmitter(test, pointer_to, self.program.home, self.target)(item.step.selector)
            body = self._block(item.blocks[1], code.nested(), pointer_to)
            if may_run_long(item.step, item):
                poll(body)
            code.repeat(test, goes_on, body)
            return
        choice = StatementEmitter(code, pointer_to, self.program.home, self.target)(item.step.selector)
        code.switch(choice, [self._block(block, code.nested(), pointer_to) for block in item.blocks])

    def _stage(self, stage: Stage, code: Code, pointer_to: Pointers) -> None:
        kernel = stage.kernels[0]
        if stage.is_inline:
            span = i64(0), i64(kernel.nest.units), i64(0)
            emit(kernel.nest.body, code, pointer_to, span, kernel.home, self.target)
        elif not stage.has_tasks:
            self.functions.call(kernel, code, pointer_to)
        else:
            plan = stage.grains, stage.align, stage.tile or stage.grains, stage.tasks, int(stage.steals)
            run = code.load_pointer(CONTEXT, Field.STAGE)
            code.do(f"call void {run.ref}({_ENVIRONMENT}, ptr {self._tile(stage)}, {joined(map(i64, plan))})")

    def _table(self, code: Code, pointers: Sequence[object]) -> Value:
        """Pointers for a call. One table of each size serves the whole function."""
        table = code.frame.scratch(len(pointers))
        for slot, pointer in enumerate(pointers):
            code.do(f"store {pointer}, {code.offset(table, 'ptr', i64(slot))}")
        return table

    def _tile(self, stage: Stage) -> str:
        code = Code(TargetFrame(self.target))
        pointer_to = self.addresses.present(stage, code, self.addresses.pointers(code))
        emit_tile(stage, code, pointer_to, self.functions.call)
        code.do("ret void")
        return self.functions.define(
            "tile", "void", f"{_ENVIRONMENT}, {joined(SPAN)}", code.text(), code.frame, is_glue=True
        )

    def _external(self, step: External, code: Code, pointer_to: Pointers) -> None:
        table, slot = code.load_pointer(CONTEXT, Field.EXTERNALS), 2 * len(self.externals)
        self.externals.append(step)
        function, state = code.load_pointer(table, slot), code.load_pointer(table, slot + 1)
        inputs = self._table(code, [*map(pointer_to, step.inputs + step.outputs)])
        outputs = code.offset(inputs, "ptr", i64(len(step.inputs)))
        return_on_failure(code, code.op(f"call i32 {function.ref}({state}, {inputs}, {outputs})", "i32"))
