"""A program's functions as they are written. Like kernels are emitted once, and equal code is kept once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from hloom.backend.artifact import ENTRY
from hloom.backend.code import Code, Frame, Value, i64, joined
from hloom.backend.items import Item, items_in
from hloom.cpu.control.addresses import Pointers
from hloom.cpu.control.definitions import Definition
from hloom.cpu.control.tiles import SPAN
from hloom.cpu.emit.statements import emit
from hloom.cpu.emit.x86 import TargetFrame
from hloom.cpu.target import Target
from hloom.cpu.tiling.kernels import Kernel
from hloom.cpu.tiling.stages import Stage
from hloom.loops.forms import Form
from hloom.loops.nodes import Buffer
from hloom.loops.program import Program
from hloom.loops.statements import Nest

_Callee = tuple[str, list[Buffer]]
"""A function's name, and the buffers that it is given."""


class Functions:
    def __init__(
        self, program: Program, target: Target, notify: Callable[[Definition], None] | None = None
    ) -> None:
        """`notify` is given each definition as soon as it is complete."""
        self.program, self.target, self._notify = program, target, notify
        self.definitions: dict[str, Definition] = {}
        """Callees first."""
        self._names: dict[tuple[str, str, bool], str] = {}
        self._callees: dict[Kernel, _Callee] = {}
        self._bodies: dict[Nest, tuple[int, list[Buffer]]] = {}
        """For each nest: the number of its form, and the buffers that it names."""
        self._numbers: dict[Hashable, int] = {}
        self._functions: dict[Hashable, tuple[_Callee, list[Buffer]]] = {}
        """For each form of kernel: its function, and the memory that it was emitted for."""

    def define(
        self, kind: str, result: str, parameters: str, body: str, frame: Frame, is_glue: bool = False
    ) -> str:
        """The name of the function with this code."""
        key = parameters, body, is_glue
        if kind == ENTRY or key not in self._names:
            name = self._names[key] = kind if kind == ENTRY else f"{kind}{len(self.definitions)}"
            needs = frozenset(frame.declarations)
            self.definitions[name] = Definition(name, result, parameters, body, needs, is_glue)
            if self._notify:
                self._notify(self.definitions[name])
        return f"@{self._names[key]}"

    def define_kernels(self, item: Item[Stage]) -> None:
        """Of the item and those within it. They need no addresses, and so need not wait for later items."""
        for stage in items_in([item]):
            if isinstance(stage, Stage) and not stage.is_inline:
                self._callees |= {kernel: self._callee(kernel, stage.has_tasks) for kernel in stage.kernels}

    def call(self, kernel: Kernel, code: Code, pointer_to: Pointers, span: Sequence[Value] = ()) -> None:
        """On a span of units, or on all."""
        name, parameters = self._callees[kernel]
        code.do(f"call void {name}({joined([*map(pointer_to, parameters), *span])})")

    def _callee(self, kernel: Kernel, takes_span: bool) -> _Callee:
        if kernel.nest not in self._bodies:
            body = Form(kernel.nest.body, kernel.nest.units)
            self._bodies[kernel.nest] = self._numbers.setdefault(body.key, len(self._numbers)), body.buffers
        number, named = self._bodies[kernel.nest]
        form = Form(number, takes_span, *map(kernel.home, named))
        known = self._functions.get(key := form.key)
        if known is None:
            known = self._functions[key] = self._kernel(kernel, takes_span), form.buffers
        (name, parameters), own = known[0], dict(zip(known[1], form.buffers, strict=True))
        return name, [each if each.kind == "constant" else own[each] for each in parameters]

    def _kernel(self, kernel: Kernel, takes_span: bool) -> _Callee:
        parameters: dict[Buffer, Value] = {}

        def parameter(buffer: Buffer) -> Value:
            return parameters.setdefault(buffer, Value(f"%p{len(parameters)}", "ptr"))

        body = Code(TargetFrame(self.target))
        span = SPAN if takes_span else (i64(0), i64(kernel.nest.units), i64(0))
        emit(kernel.nest.body, body, parameter, span, kernel.home, self.target)
        body.do("ret void")
        declared = joined([*parameters.values(), *(SPAN if takes_span else ())])
        return self.define("kernel", "void", declared, body.text(), body.frame), list(parameters)
