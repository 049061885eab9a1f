"""Arrays and structures of 64-bit words, which threads may share: loads acquire, and stores release."""

from __future__ import annotations

import ctypes
from typing import ClassVar, Self

from hloom.runtime.buffers import words
from hloom.runtime.routines.numbers import Number, literal

WORD = 8


class Words:
    def __init__(self, at: Number) -> None:
        self.at = at

    def __getitem__(self, index: Number | int) -> Number:
        cursor, pointer = self.at.cursor, (self.at + index * WORD).pointer
        return Number(cursor, cursor.code.op(f"load atomic i64, {pointer} acquire, align 8", "i64"))

    def __setitem__(self, index: Number | int, word: Number | int) -> None:
        value = word.value if isinstance(word, Number) else literal(word, "i64")
        self.at.cursor.code.do(f"store atomic {value}, {(self.at + index * WORD).pointer} release, align 8")


class Struct:
    """A subclass lists its fields in order, each a `Word` or a `Room`."""

    size: ClassVar[int] = 0
    """In words."""

    def __init__(self, at: Number) -> None:
        self.at = at

    @classmethod
    def nth(cls, first: Number, n: Number) -> Self:
        return cls(first + n * (cls.size * WORD))

    @classmethod
    def packed(cls, **fields: int) -> ctypes.Array[ctypes.c_int64]:
        """One in memory, for Python to hand over. Fields that are not named are zero."""
        memory = words([0] * cls.size)
        for name, value in fields.items():
            memory[vars(cls)[name].index] = value
        return memory


class _Field:
    def __init__(self, size: int = 1) -> None:
        self._size = size

    def __set_name__(self, owner: type[Struct], name: str) -> None:
        self.index = owner.size
        owner.size += self._size


class Word(_Field):
    def __get__(self, struct: Struct, owner: object) -> Number:
        return Words(struct.at)[self.index]

    def __set__(self, struct: Struct, word: Number | int) -> None:
        Words(struct.at)[self.index] = word


class Room(_Field):
    """So many words, of which it gives the address."""

    def __get__(self, struct: Struct, owner: object) -> Number:
        return struct.at + self.index * WORD
