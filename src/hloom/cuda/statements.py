"""What one thread of a kernel does (SIMT). `Store`, `Read`, `While` and `If` are the loop IR's own.

An expression is computed once, outside every statement whose variables it does not depend on. So memory that
changes while a kernel runs is read with `Read`, and an index that is in range only under a condition gets its
bounds from a `Let` within it. A `local` buffer is a thread's own, and a `shared` one its block's.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias

from hloom.loops.nodes import Buffer, Expr
from hloom.loops.prim import Prim
from hloom.loops.statements import If, Read, Store, While
from hloom.records import record


@record(eq=False)
class Let:
    """Binds a variable for the rest of the block. Whatever depends on it is computed from here on."""

    variable: Expr
    value: Expr


@record(eq=False)
class For:
    variable: Expr
    start: Expr
    stop: Expr
    step: int
    body: Block


@record(eq=False)
class Barrier:
    """Waits for all threads of the block, whose earlier stores can then be read."""


@record(eq=False)
class Shuffle:
    """Binds a variable to another lane's value. All lanes of the warp must take part.

    That lane is `lane` itself, or so far up or down, or differs in those bits. Past the warp's ends, a lane
    gets its own value.
    """

    variable: Expr
    value: Expr
    mode: Literal["idx", "up", "down", "bfly"]
    lane: Expr


@record(eq=False)
class Ballot:
    """Binds a `U32` to the lanes where the condition holds. All lanes of the warp must take part."""

    variable: Expr
    condition: Expr


@record(eq=False)
class Atomic:
    """Combines a value into an element: by `ADD`, or integers by `MIN`, `MAX`, `AND`, `OR` or `XOR`.

    It is 32 or 64 bits wide. A sum of `F32` in device memory flushes subnormals.
    """

    op: Prim
    buffer: Buffer
    position: Expr
    value: Expr
    variable: Expr | None = None
    """Is bound to what the element held."""


@record(eq=False)
class Modify:
    """Replaces an element of up to 64 bits, `old`, with `new` in one indivisible step (compare-and-swap)."""

    buffer: Buffer
    position: Expr
    old: Expr
    new: Expr


@record(eq=False)
class Phase:
    """A part of a kernel whose loads see what earlier phases stored. It uses no variable from outside.

    `thread` and `block` are its own names for the kernel's.
    """

    body: Block
    thread: Expr
    block: Expr


Statement: TypeAlias = (
    Store
    | Read
    | Let
    | For
    | While["Statement"]
    | If["Statement"]
    | Barrier
    | Shuffle
    | Ballot
    | Atomic
    | Modify
    | Phase
)
Block = Sequence[Statement]


def statements_in(block: Block, phases: bool = True) -> Iterator[Statement]:
    for statement in block:
        yield statement
        if isinstance(statement, While):
            yield from statements_in(statement.head, phases)
        if isinstance(statement, For | While | If) or (phases and isinstance(statement, Phase)):
            yield from statements_in(statement.body, phases)
        if isinstance(statement, If):
            yield from statements_in(statement.otherwise, phases)


def expressions_of(statement: Statement) -> Sequence[Expr]:
    match statement:
        case Store() | Atomic():
            return statement.position, statement.value
        case Read():
            return (statement.position,)
        case Let():
            return (statement.value,)
        case For():
            return statement.start, statement.stop
        case While() | If() | Ballot():
            return (statement.condition,)
        case Shuffle():
            return statement.value, statement.lane
        case Modify():
            return statement.position, statement.new
        case Barrier() | Phase():
            return ()
