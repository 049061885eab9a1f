"""Writes statements in the order that they run, for algorithms that are not one plain loop nest."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar, cast

from hloom.loops import prim
from hloom.loops.nodes import INDEX, Buffer, Expr, Type, integer, variable
from hloom.loops.statements import For, If, Read, Statement, Store, While
from hloom.records import record

Integer = Expr | int
S = TypeVar("S")


def as_expr(value: Integer, type: Type = INDEX) -> Expr:
    return value if isinstance(value, Expr) else integer(value, type)


class BlockWriter(Generic[S]):
    """Common to all targets. Each `with` opens a statement whose body is all that is written within."""

    def __init__(self) -> None:
        self.body: list[S] = []

    def add(self, *statements: S | Store | Read | While[S]) -> None:
        self.body += cast("tuple[S, ...]", statements)

    def read(self, buffer: Buffer, position: Integer) -> Expr:
        value = variable(buffer.name, buffer.type, buffer.bounds)
        self.add(Read(value, buffer, as_expr(position)))
        return value

    def store(self, buffer: Buffer, position: Integer, value: Integer) -> None:
        self.add(Store(buffer, as_expr(position), as_expr(value, buffer.type)))

    @contextmanager
    def inner(self) -> Iterator[list[S]]:
        outer, self.body = self.body, []
        yield self.body
        self.body = outer

    @contextmanager
    def repeat(self, head: Callable[[], Expr]) -> Iterator[None]:
        """Repeats while the condition that `head` gives holds. What `head` writes runs before each test."""
        with self.inner() as before:
            condition = head()
        with self.inner() as body:
            yield
        self.add(While(before, condition, body))


class Writer(BlockWriter[Statement]):
    def register(self, name: str, initial: Integer, below: int) -> Register:
        """A changing index, which the caller keeps from 0 to under `below`."""
        register = Register(self, Buffer(name, INDEX, 1, "local", bounds=(0, below - 1)))
        register.set(initial)
        return register

    @contextmanager
    def loop(
        self, name: str, start: Integer, stop: Integer, lanes: int = 1, below: int = INDEX.hi
    ) -> Iterator[Expr]:
        """Counts from `start` to below `stop`. `below` is what else the caller knows of the counter."""
        start, stop = as_expr(start), as_expr(stop)
        span = stop - start
        if span.lo == span.hi == 1:
            yield start
            return
        counter = variable(name, INDEX, (start.lo, max(start.lo, min(stop.hi, below) - 1)))
        with self.inner() as body:
            yield counter
        self.add(For(counter, start, stop, body, lanes, span.op is prim.CONST and span.number % lanes == 0))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self.inner() as body:
            yield
        self.add(If(condition, body))


@record
class Register:
    writer: Writer
    buffer: Buffer

    def get(self) -> Expr:
        return self.writer.read(self.buffer, 0)

    def set(self, value: Integer) -> None:
        self.writer.store(self.buffer, 0, value)
