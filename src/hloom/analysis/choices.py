"""The whole behaviour of a combiner that only compares and chooses, as a Cayley table.

Such a combiner sees nothing of its arguments but their order, among themselves and with its constants. Three
values from each gap between constants stand in every such order, so a law of up to three arguments that holds
for those values holds for all. It does not matter how the combiner is spelled.
"""

from __future__ import annotations

import itertools
import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hloom import ops
from hloom.analysis import intervals
from hloom.analysis.terms import Term, Terms
from hloom.ir import Array, ElementType, Parameter, post_order
from hloom.records import record

_MOST_STATES = 128
_PRED = ElementType.PRED
_CHOICES = ("constant", "select", "maximum", "minimum")
_COMPARISONS = {"EQ": operator.eq, "NE": operator.ne, "LT": operator.lt, "LE": operator.le}
_LOGIC: dict[str, Callable[..., Array]] = {
    "and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": lambda x: 1 - x,
}  # fmt: skip


@record(eq=False)
class Choices:
    """A state is one sample for each accumulator, numbered in row-major order."""

    samples: tuple[tuple[Any, ...], ...]
    """For each accumulator, ascending, with NaN last."""
    table: Array
    """The state that each old state and new state give."""

    @property
    def is_commutative(self) -> bool:
        return np.array_equal(self.table, self.table.T)

    @property
    def is_associative(self) -> bool:
        return np.array_equal(self.table[self.table], self.table[:, self.table])

    @property
    def is_idempotent(self) -> bool:
        return np.array_equal(self.table.diagonal(), np.arange(len(self.table)))

    @property
    def at_nan(self) -> str | None:
        """If it is associative and idempotent but for elements with a NaN: what such an element does."""
        states = np.arange(len(self.table))
        has_nan = np.asarray(np.isnan(np.stack(self.keys(states))).any(0))
        numbers = states[~has_nan]
        among, by_nan = self.table[np.ix_(numbers, numbers)], self.table[:, has_nan]
        groups = np.array_equal(self.table[self.table[:, numbers]][..., numbers], self.table[:, among])
        if not groups or has_nan[among].any() or not np.array_equal(among.diagonal(), numbers):
            return None
        if (by_nan == states[has_nan]).all():
            return "restarts"
        return "skips" if (by_nan == states[:, None]).all() else None

    def state_of(self, values: Sequence[Any]) -> int:
        places = [_place(samples, value) for samples, value in zip(self.samples, values)]
        return int(np.ravel_multi_index(places, [len(samples) for samples in self.samples]))

    def absorbs(self, zeros_differ: bool) -> bool:
        """Whether a·a = a and (a·b)·a = a·b."""
        again = self.table[self.table, np.arange(len(self.table))[:, None]]
        pairs = [(again, self.table)] if zeros_differ else zip(self.keys(again), self.keys(self.table))
        return self.is_idempotent and all(np.array_equal(a, b, equal_nan=True) for a, b in pairs)

    def keys(self, states: Array) -> list[Array]:
        """For each accumulator, floats that compare as its values in these states do."""
        places = np.unravel_index(states, [len(samples) for samples in self.samples])
        return [_keys(samples)[at] for samples, at in zip(self.samples, places)]


def choices_of(results: Terms, marked: Sequence[Any] = ()) -> Choices | None:
    """None for any other kind of combiner. `marked` is a state that must be among the samples."""
    order, count = post_order(results, lambda each: each.args), len(results)
    owners = _owners(order, results)
    if owners is None:
        return None
    samples = []
    for n, result in enumerate(results):
        constants = [_value(x) for x in order if isinstance(x.op, ops.Constant) and x.type is result.type]
        samples.append(_samples(result.type, [*constants, *marked[n : n + 1]]))
    sizes = [len(each) for each in samples]
    if math.prod(sizes) > _MOST_STATES:
        return None
    sides = [np.unravel_index(side, sizes) for side in np.indices([math.prod(sizes)] * 2)]
    # A value is held as its place among its accumulator's samples, and a `pred` as 0 or 1.
    known: dict[Term, Array] = {}

    def at(value: Term, owner: int | None) -> Array:
        if isinstance(value.op, ops.Constant):
            among = (False, True) if owner is None else samples[owner]
            return np.full([math.prod(sizes)] * 2, _place(among, _value(value)))
        return known[value]

    for each in order:
        if isinstance(each.op, Parameter):
            known[each] = sides[each.op.number // count][each.op.number % count]
        elif each.args:
            owner = next((owners[x] for x in each.args if x in owners), None)
            args = [at(x, None if x.type is _PRED else owner) for x in each.args]
            known[each] = _evaluate(each, args, _keys((False, True) if owner is None else samples[owner]))
    table = np.ravel_multi_index([at(result, n) for n, result in enumerate(results)], sizes)
    return Choices(tuple(samples), np.asarray(table, np.uint8))


def _owners(order: Sequence[Term], results: Terms) -> dict[Term, int] | None:
    """The accumulator that each number comes from. None if two are mixed, or if a number is computed."""
    owners: dict[Term, int] = {}
    for each in order:
        op, found = each.op, {owners[arg] for arg in each.args if arg in owners}
        if isinstance(op, Parameter):
            found = {op.number % len(results)}
        elif isinstance(op, ops.Compare):
            if op.total_order and each.args[0].type.is_float:
                return None
        elif op.opcode not in _CHOICES and not (op.opcode in _LOGIC and each.type is _PRED):
            return None
        has_numbers = any(arg.type is not _PRED for arg in each.args)
        if len(found) > 1 or (has_numbers and not found) or each.type.is_complex:
            return None
        if found and each.type is not _PRED:
            owners[each] = found.pop()
    return owners if all(owners.get(result, n) == n for n, result in enumerate(results)) else None


def _evaluate(value: Term, args: Sequence[Array], keys: Array) -> Array:
    name = value.op.opcode
    if isinstance(value.op, ops.Compare):
        return np.asarray(_COMPARISONS[value.op.direction](keys[args[0]], keys[args[1]]), np.intp)
    if name == "select":
        return np.where(args[0], args[1], args[2])
    if name in _LOGIC:
        return _LOGIC[name](*args)
    later = np.maximum(args[0], args[1])
    return np.where(np.isnan(keys[later]) | (name == "maximum"), later, np.minimum(args[0], args[1]))


def _value(constant: Term) -> Any:
    assert isinstance(constant.op, ops.Constant)
    return np.asarray(constant.op.value).item()


def _samples(type: ElementType, constants: Sequence[Any]) -> tuple[Any, ...]:
    if type is _PRED:
        return False, True
    steps = range(-3, 4)
    if type.is_integer:
        low, high = intervals.of_width(type.bits, type.is_signed)
        near = {int(c) + step for c in constants for step in steps}
        return tuple(sorted(x for x in near if low <= x <= high)) or (0, 1, 2)
    numbers = {float(c) for c in (0, *constants) if not math.isnan(c)}
    finite = filter(math.isfinite, numbers)
    found = numbers | {
        c + k * max(math.ulp(c), sys.float_info.min) for c, k in itertools.product(finite, steps)
    }
    return (*sorted(x for x in found if x < 0), -0.0, 0.0, *sorted(x for x in found if x > 0), math.nan)


def _keys(samples: Sequence[Any]) -> Array:
    """Floats that compare as the samples do, which may be integers too large for a float."""
    return np.array([samples.index(x) if x == x else math.nan for x in samples], np.float64)


def _place(samples: Sequence[Any], value: Any) -> int:
    if isinstance(samples[0], float):  # Unlike `==`, the text tells the zeros apart and finds NaN.
        return [repr(x) for x in samples].index(repr(float(value)))
    return samples.index(int(value))
