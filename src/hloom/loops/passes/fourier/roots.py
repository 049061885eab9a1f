"""Roots of unity (twiddle factors), each rounded once, and the constant tables that hold them."""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np

from hloom.ir import Array
from hloom.loops.complexes import Complex
from hloom.loops.nodes import Buffer, Expr, Type
from hloom.records import record

_KEPT_TABLES = 32
"""Transforms of one length share their tables."""


def roots_of_unity(powers: Array, order: int, type: Type) -> Array:
    """exp(-2 pi i * powers / order), wider than the type. Whole quarter turns are exact."""
    wide = np.longdouble if type is Type.F64 else np.float64
    quarters, rest = np.divmod(powers % order * 8 + order, 2 * order)
    angle = (rest - order).astype(wide) * (np.arctan(wide(1)) / order)
    roots: Array = (np.cos(angle) - 1j * np.sin(angle)) * np.array([1, -1j, -1, 1j])[quarters % 4]
    return roots


@record
class Table:
    """Complex constants: all the real parts, and then all the imaginary ones."""

    buffer: Buffer

    @staticmethod
    def of(values: Array, name: str, type: Type) -> Table:
        parts = np.array([values.real, values.imag], f"f{type.bytes}").reshape(-1)
        return Table(Buffer(name, type, parts.size, "constant", contents=parts.view(np.uint8)))

    def __getitem__(self, position: Expr) -> Complex:
        return Complex(self.buffer[position], self.buffer[position + self.buffer.size // 2])


@lru_cache(_KEPT_TABLES)
def products(rows: range, columns: range, order: int, type: Type) -> Table:
    """The root to the power of each row's number times each column's, row by row."""
    return Table.of(roots_of_unity(np.outer(rows, columns), order, type), "roots", type)


@lru_cache(_KEPT_TABLES)
def chirps(length: int, padded: int, type: Type) -> tuple[Table, Table]:
    """Bluestein's chirp, and the spectrum of its conjugate, wrapped round `padded` places and scaled."""
    chirp = roots_of_unity(np.arange(length) ** 2, 2 * length, type)
    wrapped = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
    return Table.of(chirp, "chirp", type), Table.of(np.fft.fft(wrapped) / padded, "chirp_spectrum", type)


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})
