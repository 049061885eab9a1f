"""Turns a Python function into a native routine, by running it on operands that write down what it does.

A `for` over `Writer.range`, and a `with` of `Writer.when` or `Writer.loop`, run their bodies once, to make a
loop or a branch. What such a body changes must be in memory or in a `Variable`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hloom.backend import objects
from hloom.backend.code import METADATA, Code, Frame, Value, joined
from hloom.backend.processor import this_processor
from hloom.runtime.loader import load_tuned_ir
from hloom.runtime.routines.numbers import Cursor, Number, literal

Routine = Callable[..., Number | None]
"""Takes a `Writer` and then 64-bit words, each annotated with the class to wrap it in. Gives a word."""
Integer = Number | int


class Variable:
    def __init__(self, first: Number) -> None:
        self._like, self._slot = first, first.cursor.code.frame.allocate(first.value.type, 1, 64)
        self.now = first

    @property
    def now(self) -> Number:
        return self._like.loaded_from(self._slot)

    @now.setter
    def now(self, number: Number) -> None:
        number.store_at(self._slot)


class Writer(Cursor):
    def __init__(self) -> None:
        super().__init__(Code(Frame()))
        self.called: dict[str, int] = {}
        """With the number of their parameters."""
        self._exits: list[Code] = []

    def integer(self, number: Integer) -> Number:
        return number if isinstance(number, Number) else Number(self, literal(number, "i64"))

    def stack(self, words: int) -> Number:
        """The address of memory that lasts until the routine returns."""
        return Number(self, self.code.convert("ptrtoint", self.code.frame.allocate("i64", words, 64), "i64"))

    def call(self, function: str | Routine | Number, *arguments: Integer) -> Number:
        """Of the C library's, of another routine's in this module, or at an address."""
        if isinstance(function, Number):
            callee = function.pointer.ref
        else:
            name = function if isinstance(function, str) else function.__name__
            callee, self.called[name] = f"@{name}", len(arguments)
        words = joined(self.integer(each).value for each in arguments)
        return Number(self, self.code.op(f"call i64 {callee}({words})", "i64"))

    def copy_bytes(self, target: Number, source: Number, count: Integer) -> None:
        size = self.integer(count).value
        self.code.do(f"call void @llvm.memcpy({target.pointer}, {source.pointer}, {size}, i1 false)")

    def clear_bytes(self, target: Number, count: Integer) -> None:
        self.code.do(f"call void @llvm.memset({target.pointer}, i8 0, {self.integer(count).value}, i1 false)")

    def give(self, word: Integer) -> None:
        """Returns from the routine."""
        self.code.join(f"ret {self.integer(word).value}", self.code.nested())

    @contextmanager
    def when(self, condition: Number) -> Iterator[None]:
        outer = self.code
        arm = self.code = outer.nested()
        yield
        self.code = outer
        outer.branch(condition.value, arm)

    @contextmanager
    def loop(self) -> Iterator[None]:
        outer = self.code
        body = self.code = outer.nested()
        self._exits.append(outer.nested())
        yield
        body.do(f"br label %{body.first}")
        self.code = outer
        outer.join(f"br label %{body.first}", body, self._exits.pop())

    def go_on_if(self, condition: Number) -> None:
        """Or else leave the innermost loop."""
        rest = self.code.nested()
        self.code.join(f"br {condition.value}, label %{rest.first}, label %{self._exits[-1].first}", rest)

    def range(self, start: Integer, stop: Number, step: int = 1) -> Iterator[Number]:
        counter = Variable(self.integer(start))
        with self.loop():
            index = counter.now
            self.go_on_if(index < stop)
            yield index
            counter.now = index + step


def native(*routines: Routine, writer: Callable[[], Writer] = Writer) -> objects.Code:
    """Exports each under its name."""
    names, width = [each.__name__ for each in routines], 8 * this_processor().vector_bytes
    attributes, texts = f'nounwind "min-legal-vector-width"="{width}"', []
    called: dict[str, int] = {}
    for name, routine in zip(names, routines):
        w, (_, *parameters) = writer(), inspect.signature(routine, eval_str=True).parameters.values()
        words = [Number(w, Value(f"%{each.name}", "i64")) for each in parameters]
        wrapped = (
            word if p.annotation is Number else p.annotation(word) for p, word in zip(parameters, words)
        )
        result = w.integer(routine(w, *wrapped) or 0)
        head = f"define i64 @{name}({joined(word.value for word in words)}) {attributes}"
        texts.append(f"{head} {{\n{w.code.text()}\nret {result.value}\n}}")
        called |= w.called
    texts += [
        f"declare i64 @{name}({', '.join(['i64'] * n)})" for name, n in called.items() if name not in names
    ]
    return load_tuned_ir("\n".join(texts) + METADATA, *names)
