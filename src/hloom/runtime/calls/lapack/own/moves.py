"""Copies and scales matrices."""

from __future__ import annotations

from hloom.runtime.calls.lapack.own.vectors import Pointer, Reals, VectorWriter
from hloom.runtime.routines.numbers import Number
from hloom.runtime.routines.writer import Variable

_EXTREME = 2.0**48
"""Within this factor of 1, no sum of squares of a matrix's elements overflows or loses digits."""


def place(
    w: VectorWriter,
    target: Pointer,
    lead: Number,
    width: Number,
    source: Pointer,
    row_step: Number,
    column_step: Number,
    conjugates: Number,
    m: Number,
    n: Number,
    below: Number,
    above: Number,
    first_one: Number,
) -> None:
    """Copies a band into zeros, and then fills the diagonal with ones from `first_one` on."""
    is_plain = ~row_step.differs(1) & (conjugates < 1)
    w.clear(target, lead * width)
    for j in w.range(0, n):
        top, bottom = (j - above).apply("smax", 0), (j + below + 1).apply("smin", m)
        to, column = target + j * lead, source + j * column_step
        with w.when(is_plain & (top < bottom)):
            w.copy(to + top, column + top, bottom - top)
        with w.when(~is_plain):
            for i in w.range(top, bottom):
                element = column[i * row_step]
                to[i] = element.conj.where(conjugates > 0, element)
    for j in w.range(first_one, width):
        target[j * lead + j] = w.element(1)


def largest(w: VectorWriter, x: Pointer, start: Number | int, stop: Number) -> Number:
    """The largest real or imaginary part in the vectors that cover a range."""
    most = Variable(w.zeros.parts)
    for i in w.vectors(start, stop):
        most.now = most.now.larger(abs(x.vector(i).parts))
    return most.now.folded(Number.larger)


def divide(w: VectorWriter, x: Pointer, start: Number | int, stop: Number, divisor: Number) -> None:
    for i in w.vectors(start, stop):
        x[i] = x.vector(i) / divisor


def normalise(w: VectorWriter, a: Pointer, count: Number, size: Reals) -> None:
    """Divides by `size`, which becomes the largest magnitude if that is extreme, and else 1."""
    most, size[0] = largest(w, a, 0, count), w.real(1)
    with w.when(((most > _EXTREME) | (most < 1 / _EXTREME)) & (most > 0)):
        divide(w, a, 0, count, most)
        size[0] = most
