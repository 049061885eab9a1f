"""Statements: what a kernel is once its loops have been ordered.

An expression is computed once, outside every loop whose variable it does not depend on. So memory that
changes while a kernel runs is read with `Read`, never with a load.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Generic, TypeAlias, TypeVar, get_args, get_origin

from hloom.loops.functions import substitute
from hloom.loops.nodes import Buffer, Expr, variable
from hloom.records import record

S = TypeVar("S", covariant=True)
"""The statements that a target has."""


@record(eq=False)
class Store:
    """The position must be in range. All of a vector loop's lanes must have different ones."""

    buffer: Buffer
    position: Expr
    value: Expr
    bypasses: bool = False
    """A hint that nothing will read it soon, so that it may go straight to memory."""


@record(eq=False)
class Read:
    """Binds a variable, for the rest of the block, to what the buffer holds now. Unchecked."""

    variable: Expr
    buffer: Buffer
    position: Expr


@record(eq=False)
class Compute:
    """Computes the value now, and not at its first use, where that order needs fewer registers."""

    value: Expr


@record(eq=False)
class Prefetch:
    buffer: Buffer
    position: Expr
    soon: bool = True
    """Whether it is wanted soon enough to be worth room in the nearest cache."""


@record(eq=False)
class For:
    """With several lanes, that many iterations run as one, statement by statement; the rest are masked."""

    variable: Expr
    start: Expr
    stop: Expr
    body: Block
    lanes: int = 1
    whole: bool = False
    """Whether the number of iterations is known to be a multiple of `lanes`."""


@record(eq=False)
class While(Generic[S]):
    """Runs `head`, and then `body` and all again if `condition` holds. Not within a vector loop."""

    head: Sequence[S]
    condition: Expr
    body: Sequence[S]


@record(eq=False)
class If(Generic[S]):
    """In a vector loop, the condition must be the same in all lanes."""

    condition: Expr
    body: Sequence[S]
    otherwise: Sequence[S] = ()
    apart: bool = False
    """Whether the body computes what varies in the innermost loop itself, so that skipping it saves that."""


@record(eq=False)
class EachLane:
    """Computes the values for all lanes, then runs the body for each in order where `condition` holds.

    The body sees the lane through `variables` alone. The first of them should be where it stores.
    """

    variables: Sequence[Expr]
    values: Sequence[Expr]
    condition: Expr
    body: Block


@record(eq=False)
class Append:
    """For each lane in order where `condition` holds: buffer[count[0]++] = value.

    May write up to a vector's worth of elements past the end.
    """

    buffer: Buffer
    count: Buffer
    value: Expr
    condition: Expr


@record(eq=False)
class Transpose:
    """Of a square local buffer, in place. The side is a power of two."""

    buffer: Buffer
    side: int


Statement: TypeAlias = (
    Store
    | Read
    | Compute
    | Prefetch
    | For
    | While["Statement"]
    | If["Statement"]
    | EachLane
    | Append
    | Transpose
)
Block = Sequence[Statement]
STATEMENT_CLASSES = tuple(get_origin(kind) or kind for kind in get_args(Statement))
_WITH_BODY = For, While, If, EachLane

FIRST = variable("first", bounds=(0, 1 << 60))
LAST = variable("last", bounds=(0, 1 << 60))
TASK = variable("task", bounds=(0, 1 << 20))
LANE = variable("lane", bounds=(0, 1 << 10))
"""As the whole position in a local buffer, within a vector loop: each lane's own element."""


@dataclass(eq=False)
class Nest:
    """A kernel's code. The body does the independent units of work from `FIRST` to below `LAST`.

    Where threads share the units, `TASK` numbers them. A nest that must run in order has one unit.
    """

    body: Block
    units: int = 1
    cycles: int = 0
    """An estimate for all units."""
    align: int = 1
    """`FIRST` is a multiple of this."""
    schedule: str = ""
    unit: Expr | None = None
    """The variable that runs over the units. With it, the nest can run tile by tile beside its neighbours."""
    owned: Sequence[Buffer] = ()
    """Buffers of which each unit is known to touch only its own equal share."""
    rescans: bool = False
    """Whether each call reads all of the input, so that a thread should make only one."""
    unit_parts: Sequence[Expr] = ()
    """Variables that stand for `unit`, each in a part of its range."""
    prepares: bool = False
    """Whether it alone writes its buffers, for a later nest, and so can run as early as its inputs allow."""


def statements_in(block: Block) -> Iterator[Statement]:
    for statement in block:
        yield statement
        if isinstance(statement, _WITH_BODY):
            if isinstance(statement, While):
                yield from statements_in(statement.head)
            yield from statements_in(statement.body)
            if isinstance(statement, If):
                yield from statements_in(statement.otherwise)


def expressions_of(statement: Statement) -> Sequence[Expr]:
    match statement:
        case Store():
            return statement.position, statement.value
        case Read() | Prefetch():
            return (statement.position,)
        case Compute():
            return (statement.value,)
        case For():
            return statement.start, statement.stop
        case While() | If():
            return (statement.condition,)
        case EachLane():
            return (*statement.values, statement.condition)
        case Append():
            return statement.value, statement.condition
        case Transpose():
            return ()


def substituted(block: Block, values: Mapping[Expr, Expr]) -> Block:
    """The block with free variables replaced."""

    def change(part: Any) -> Any:
        if isinstance(part, Expr):
            return substitute([part], values)[0]
        if isinstance(part, list | tuple):
            return [change(each) for each in part]
        if isinstance(part, STATEMENT_CLASSES):
            return type(part)(*(change(getattr(part, field.name)) for field in fields(part)))
        return part

    return [change(statement) for statement in block] if values else block
