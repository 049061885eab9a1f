"""Types, buffers and the interned nodes that expressions are made of."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import lru_cache
from typing import TYPE_CHECKING, Literal, cast

from hloom.ir import Array
from hloom.loops import prim
from hloom.loops.prim import Prim

if TYPE_CHECKING:
    from hloom.loops.functions import Folding, Function


class Type(Enum):
    """A machine type. `INDEX` is a 64-bit integer whose arithmetic is known not to wrap."""

    BOOL = "bool", "bool", 1
    I8 = "i8", "signed", 8
    I16 = "i16", "signed", 16
    I32 = "i32", "signed", 32
    I64 = "i64", "signed", 64
    U8 = "u8", "unsigned", 8
    U16 = "u16", "unsigned", 16
    U32 = "u32", "unsigned", 32
    U64 = "u64", "unsigned", 64
    U128 = "u128", "unsigned", 128
    F32 = "f32", "float", 32
    F64 = "f64", "float", 64
    INDEX = "index", "signed", 64

    def __init__(self, text: str, kind: str, bits: int) -> None:
        self.text, self.bits, self.bytes = text, bits, (bits + 7) // 8
        self.is_float, self.is_signed = kind == "float", kind == "signed"
        self.lo: int = -(1 << bits - 1) if self.is_signed else 0
        self.hi: int = self.lo + (1 << bits) - 1

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return self.text


BOOL, INDEX = Type.BOOL, Type.INDEX
_serials = itertools.count()


@dataclass(eq=False, slots=True, repr=False)
class Buffer:
    """A flat array. Within one kernel, a `local` one is a thread's own and a `shared` one a group's."""

    name: str
    type: Type
    size: int
    kind: Literal["temporary", "local", "shared", "argument", "result", "constant"] = "temporary"
    reason: str = ""
    """Why the value is stored."""
    position: int = 0
    """Of an argument or a result."""
    contents: Array | None = None
    bounds: tuple[int, int] | None = None
    """What is known of the integers within."""
    dims: tuple[int, ...] = ()
    """Of the array that it was made for, if any."""
    serial: int = field(default_factory=_serials.__next__)

    @property
    def bytes(self) -> int:
        return self.size * self.type.bytes

    def twin(self, name: str) -> Buffer:
        """Another buffer of the same kind."""
        return replace(self, name=name, serial=next(_serials))

    if TYPE_CHECKING:

        def __getitem__(self, index: Expr | int) -> Expr:
            """A load. `operators.py` defines it."""

    def __repr__(self) -> str:
        return f"{self.name}.{self.serial}"


class Expr:
    """A pure value. Equal expressions are the same object, so `is` compares and sharing is free.

    Every integer knows its bounds `lo` and `hi`, and every node the variables that it depends on.
    Python's operators build nodes, and a Python number takes the other operand's type. `==` stays identity.
    Of the attributes that name a payload, a node has only those of its `op`.
    """

    __slots__ = (
        "__weakref__", "args", "buffer", "coefficients", "distance", "divisor", "folding", "free", "function",
        "hi", "lanes", "lo", "name", "number", "offset", "op", "payload", "serial", "type", "which",
    )  # fmt: skip
    op: Prim
    type: Type
    args: tuple[Expr, ...]
    payload: Payload
    """All that tells the node from another of its op, type and arguments."""
    lo: int
    hi: int
    free: frozenset[Expr]
    serial: int

    number: int
    """Of a `CONST`: the integer, or the bits of the float."""
    name: str
    """Of a `VAR` or a `SHORTCUT`."""
    buffer: Buffer
    """Of a `LOAD` or a `PREFETCH`."""
    coefficients: tuple[int, ...]
    """Of a `SUM`: one for each argument."""
    offset: int
    """Of a `SUM`."""
    divisor: int
    """Of a `FLOORDIV` or a `FLOORMOD`."""
    folding: Folding
    """Of a `FOLD`."""
    function: Function
    """Of a `CALL`, a `RARELY` or a `SHORTCUT`."""
    which: int
    """The total that a `RESULT` picks, or the lane that a `LANE` does."""
    distance: int
    """Of a `SHIFTED`."""
    lanes: int
    """Of a `PACK`."""

    @property
    def initial(self) -> tuple[Expr, ...]:
        """Of a `FOLD`: what each total starts from."""
        return self.args[: len(self.args) // 2]

    @property
    def elements(self) -> tuple[Expr, ...]:
        """Of a `FOLD`: what each total takes in at a step."""
        return self.args[len(self.args) // 2 :]

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value until the program runs")

    if TYPE_CHECKING:  # `operators.py` defines these, since they need the makers, which need this file

        def __add__(self, other: Operand) -> Expr: ...
        def __radd__(self, other: Operand) -> Expr: ...
        def __sub__(self, other: Operand) -> Expr: ...
        def __rsub__(self, other: Operand) -> Expr: ...
        def __mul__(self, other: Operand) -> Expr: ...
        def __rmul__(self, other: Operand) -> Expr: ...
        def __truediv__(self, other: Operand) -> Expr: ...
        def __rtruediv__(self, other: Operand) -> Expr: ...
        def __floordiv__(self, divisor: int) -> Expr: ...
        def __mod__(self, divisor: int) -> Expr: ...
        def __and__(self, other: Operand) -> Expr: ...
        def __or__(self, other: Operand) -> Expr: ...
        def __xor__(self, other: Operand) -> Expr: ...
        def __lshift__(self, other: Operand) -> Expr: ...
        def __rshift__(self, other: Operand) -> Expr: ...
        def __neg__(self) -> Expr: ...
        def __invert__(self) -> Expr: ...
        def __abs__(self) -> Expr: ...
        def __lt__(self, other: Operand) -> Expr: ...
        def __le__(self, other: Operand) -> Expr: ...
        def __gt__(self, other: Operand) -> Expr: ...
        def __ge__(self, other: Operand) -> Expr: ...
        def eq(self, other: Operand) -> Expr: ...
        def ne(self, other: Operand) -> Expr: ...


Operand = Expr | int | float
if TYPE_CHECKING:
    _Linear = tuple[tuple[int, ...], int]
    _Named = tuple[str, Function]
    Payload = int | str | Buffer | Folding | Function | _Linear | _Named | tuple[int, int] | None
CLOSED: frozenset[Expr] = frozenset()


class _Entry(weakref.ref[Expr]):
    """In the table of nodes. A `WeakValueDictionary` would take as long as all else in making one."""

    __slots__ = ("key",)
    key: Hashable


_interned: dict[Hashable, _Entry] = {}


def _forget(entry: _Entry, table: dict[Hashable, _Entry] = _interned) -> None:
    """Holds the table itself, since nodes outlive this module's names when Python exits."""
    if table.get(entry.key) is entry:
        table.pop(entry.key, None)


def node(
    op: Prim,
    type: Type,
    args: tuple[Expr, ...],
    payload: Payload = None,
    bounds: tuple[int, int] | None = None,
) -> Expr:
    """The one node of this structure. `bounds` must follow from the structure."""
    key = op, type, args, payload
    entry = _interned.get(key)
    found = entry() if entry else None
    if found is None:
        found = _new(op, type, args, payload, bounds)
        entry = _Entry(found, _forget)
        entry.key = key
        _interned[key] = entry
    return found


def _new(
    op: Prim, type: Type, args: tuple[Expr, ...], payload: Payload, bounds: tuple[int, int] | None
) -> Expr:
    made = Expr()
    made.op, made.type, made.args, made.payload, made.serial = op, type, args, payload, next(_serials)
    if op.field:
        setattr(made, op.field, payload)
    elif op is prim.SUM:
        made.coefficients, made.offset = cast("_Linear", payload)
    elif op is prim.SHORTCUT:
        made.name, made.function = cast("_Named", payload)
    made.lo, made.hi = bounds or (type.lo, type.hi)
    free = CLOSED
    for arg in args:
        if not arg.free <= free:
            free = free | arg.free if free else arg.free
    made.free = free.difference(made.folding.variables) if op is prim.FOLD else free
    return made


def variable(name: str, type: Type = INDEX, bounds: tuple[int, int] | None = None) -> Expr:
    """A new variable, unlike any other."""
    made = _new(prim.VAR, type, (), name, bounds)
    made.free = frozenset((made,))
    return made


@lru_cache(4096)
def integer(value: int, type: Type = INDEX) -> Expr:
    value = (value - type.lo) % (1 << type.bits) + type.lo  # also turns a bool into an int
    return node(prim.CONST, type, (), value, (value, value))


def counter(name: str, extent: int) -> Expr:
    """An index that runs from 0 to below `extent`; simply 0 if that is its only value."""
    return variable(name, INDEX, (0, extent - 1)) if extent > 1 else integer(0)
