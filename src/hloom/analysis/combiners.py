"""What is known of the combiner of a reduction, window, scatter or collective.

A combiner takes n accumulators and then n elements. What is not proved of it is taken to be false. Sums and
products of floats count as associative, since one op may reorder its own terms.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import field, replace
from functools import lru_cache
from typing import Any

import ml_dtypes
import numpy as np

from hloom import ops
from hloom.analysis import intervals
from hloom.analysis.choices import Choices, choices_of
from hloom.analysis.terms import Term, Terms, applied, is_commutative, parameters_of, results_of, term
from hloom.ir import Computation, ElementType, Parameter
from hloom.records import record

_IDEMPOTENT = ("and", "or", "maximum", "minimum")


@record
class Facts:
    name: str = ""
    """The element-wise function that it is of (accumulator, element), "overwrite" if it gives the element, or
    "". On `pred`, a sum or maximum is "or", and a product or minimum "and"."""
    identity: tuple[Any, ...] | None = None
    """For each accumulator, the value that changes nothing. Only a reorderable combiner has one here."""
    commutative: bool = False
    """Whether its two sides may be swapped."""
    associative: bool = False
    """Whether neighbours may be combined first."""
    idempotent: bool = False
    """Whether a value combined with itself stays as it is."""
    search: str | None = None
    """Either "max" or "min", for a fold of (value, place) that keeps the first extreme, or the first NaN, so
    long as places do not decrease. The two zeros are equal extremes."""
    absorbs: bool = False
    """Whether it is associative, and meeting any value a second time changes nothing."""
    exact_identity: bool = False
    """Whether its identity leaves infinities and signed zeros alone too, so it can stand for no update."""
    rounds: bool = True
    """Whether grouping may change its result, by rounding or otherwise."""
    at_nan: str | None = None
    """Of one that only NaN keeps from being associative and idempotent, as `a if a > b else b`: whether an
    element with a NaN "restarts" the fold from itself, or the fold "skips" it."""
    results: Terms = field(default=(), repr=False)

    @property
    def reorderable(self) -> bool:
        return self.commutative and self.associative

    def may_repeat(self, initial: Sequence[Any]) -> bool:
        """Whether, in a fold that starts from `initial`, meeting that value again anywhere changes nothing.

        None stands for a value that is not known.
        """
        if self.absorbs:
            return True
        if self.identity is not None:
            return tuple(initial) == self.identity
        choices = self._choices_with(initial) if self.associative else None
        if choices is None:
            return False
        start = choices.state_of(initial)
        totals = np.append(choices.table[start], start)
        return np.array_equal(choices.table[totals, start], totals)

    def is_fixed_point(self, value: Sequence[Any]) -> bool:
        """Whether `value` combined with itself is `value`."""
        if self.idempotent or tuple(value) == self.identity:
            return True
        choices = self._choices_with(value)
        return choices is not None and choices.table[(state := choices.state_of(value)), state] == state

    def is_identity(self, value: Sequence[Any]) -> bool:
        """Whether `value` leaves every other as it is, from either side. For a sum, that is -0 and not +0."""
        if self.identity is not None:
            pairs = zip(value, self.identity)
            return all(a == b and (a != 0 or _signs(a) == _signs(b)) for a, b in pairs)
        choices = self._choices_with(value)
        if choices is None:
            return False
        state, states = choices.state_of(value), np.arange(len(choices.table))
        return np.array_equal(choices.table[state], states) and np.array_equal(
            choices.table[:, state], states
        )

    def _choices_with(self, value: Sequence[Any]) -> Choices | None:
        is_known = self.results and all(each is not None for each in value)
        return choices_of(self.results, value) if is_known else None


def recognise(combiner: Computation) -> Facts:
    """Any computation may be given. Nothing is known of one that has no combiner's signature."""
    given, leaves = [each.shape for each in combiner.parameters], combiner.root.shape.leaves()
    if any(shape.dims or not shape.is_array for shape in (*given, *leaves)):
        return Facts()
    if [shape.type for shape in given] != [leaf.type for leaf in leaves] * 2:
        return Facts()
    both, count = [(each,) for each in parameters_of(combiner)], len(leaves)
    results = results_of(combiner, both)
    if not results:
        return Facts()
    facts = _facts(results)
    if not facts.commutative and results == results_of(combiner, both[count:] + both[:count]):
        return replace(facts, commutative=True)
    return facts


def function_in_any_order(combiner: Computation, type: ElementType) -> str | None:
    """The element-wise function that `combiner` is, if it works in `type`, commutes and has an identity."""
    facts = recognise(combiner)
    return facts.name if facts.name and facts.identity and combiner.root.shape.type is type else None


def identity(function: str, type: ElementType) -> Any:
    """What an element-wise function leaves every value of the type as it is with; None if nothing does.

    That holds for signed zeros and infinities too, except in a complex product.
    """
    if type is ElementType.PRED or type.is_integer:
        low, high = intervals.of_width(type.bits, type.is_signed)
        ones = -1 if type.is_signed else high
        one = 1 if high else ones
        known = {"add": 0, "or": 0, "xor": 0, "and": ones, "multiply": one, "maximum": low, "minimum": high}
        return (
            bool(known[function]) if type is ElementType.PRED and function in known else known.get(function)
        )
    if type.is_complex:
        return {"add": complex(-0.0, -0.0), "multiply": complex(1.0, 0.0)}.get(function)
    if not type.is_float:
        return None
    limits = ml_dtypes.finfo(type.dtype)  # type: ignore[no-untyped-call]
    least, greatest = (-math.inf, math.inf) if _has_infinity(type) else (float(limits.min), float(limits.max))
    zero = -0.0 if least < 0 else None
    return {"add": zero, "multiply": 1.0, "maximum": least, "minimum": greatest}.get(function)


def rounds(function: str, type: ElementType) -> bool:
    """Whether the result of a reorderable element-wise function depends on the order after all."""
    return function in ("add", "multiply") and (type.is_float or type.is_complex)


def _has_infinity(type: ElementType) -> bool:
    return bool(np.isinf(np.float32(np.inf).astype(type.dtype).astype(np.float32)))


def _signs(value: Any) -> tuple[float, float]:
    return math.copysign(1, complex(value).real), math.copysign(1, complex(value).imag)


@lru_cache(maxsize=256)
def _facts(results: Terms) -> Facts:
    count = len(results)
    parts = [
        _alone(result, Term(Parameter(n), result.type), Term(Parameter(n + count), result.type))
        for n, result in enumerate(results)
    ]
    choices = None if all(part.associative for part in parts) else choices_of(results)
    if choices is None:
        return replace(parts[0] if count == 1 else _side_by_side(parts), results=results)
    if count == 1 and (name := _name_of(results[0], choices)):
        return replace(_of_function(name, results[0].type), results=results)
    search = _search(choices) if count == 2 and results[1].type.is_integer else None
    absorbs = choices.is_associative and choices.absorbs(zeros_differ=not search)
    laws = choices.is_commutative, choices.is_associative, choices.is_idempotent
    facts = Facts("", None, *laws, search, absorbs, rounds=not choices.is_associative, results=results)
    return facts if facts.associative else replace(facts, at_nan=choices.at_nan)


def _alone(result: Term, old: Term, new: Term) -> Facts:
    """Of one accumulator, by its form."""
    if result == new:
        return _of_function("overwrite", result.type)
    if isinstance(result.op, ops.Elementwise) and result == applied(result.op.function, old, new):
        return _of_function(result.op.function, result.type)
    if result.type.is_float and _has_infinity(result.type) and result in _log_sums(old, new):
        return Facts(identity=(-math.inf,), commutative=True, associative=True)
    return Facts()


def _of_function(name: str, type: ElementType) -> Facts:
    if name == "overwrite":
        return Facts(name, associative=True, idempotent=True, rounds=False)
    if not is_commutative(name, type):
        return Facts(name)
    neutral = identity(name, type)
    return Facts(
        name,
        None if neutral is None else (neutral,),
        commutative=True,
        associative=True,
        idempotent=name in _IDEMPOTENT,
        absorbs=name in _IDEMPOTENT,
        exact_identity=neutral is not None and not (type.is_complex and name == "multiply"),
        rounds=rounds(name, type),
    )


def _side_by_side(parts: Sequence[Facts]) -> Facts:
    identities = tuple(part.identity[0] for part in parts if part.identity)
    return Facts(
        identity=identities if len(identities) == len(parts) else None,
        commutative=all(part.commutative for part in parts),
        associative=all(part.associative for part in parts),
        idempotent=all(part.idempotent for part in parts),
        absorbs=all(part.absorbs for part in parts),
        exact_identity=all(part.exact_identity for part in parts),
        rounds=any(part.rounds for part in parts),
    )


def _log_sums(a: Term, b: Term) -> list[Term]:
    """The stable forms of log(exp(a) + exp(b)) that are right for two equal infinities too."""
    larger, difference = applied("maximum", a, b), applied("subtract", a, b)
    gaps = (
        applied("negate", applied("abs", difference)),
        applied("subtract", applied("minimum", a, b), larger),
    )
    is_nan = term(ops.Compare("NE"), ElementType.PRED, difference, difference)
    sums = [applied("add", larger, applied("log-plus-one", applied("exponential", gap))) for gap in gaps]
    return [
        applied("select", is_nan, special, each)
        for special in (applied("add", a, b), larger)
        for each in sums
    ]


def _name_of(result: Term, choices: Choices) -> str:
    """The function that has this table. Places among the samples stand for values, and NaN is the last."""
    old, new = np.indices(choices.table.shape)
    larger, smaller = np.maximum(old, new), np.minimum(old, new)
    tables: dict[str, Any]
    if result.type is ElementType.PRED:
        tables = {"or": larger, "and": smaller, "xor": old ^ new}
    else:
        is_nan = (larger == len(choices.table) - 1) & result.type.is_float
        tables = {"maximum": larger, "minimum": np.where(is_nan, larger, smaller)}
    tables["overwrite"] = new
    return next((name for name, table in tables.items() if np.array_equal(table, choices.table)), "")


def _search(choices: Choices) -> str | None:
    states = *np.indices(choices.table.shape), choices.table
    (old, old_place), (new, new_place), (best, place) = map(choices.keys, states)
    ascending = old_place <= new_place
    for name, beats in (("max", new > old), ("min", new < old)):
        wins = beats | (np.isnan(new) & ~np.isnan(old))
        pairs = (best, np.where(wins, new, old)), (place, np.where(wins, new_place, old_place))
        if all(np.array_equal(got[ascending], wanted[ascending], equal_nan=True) for got, wanted in pairs):
            return name
    return None
