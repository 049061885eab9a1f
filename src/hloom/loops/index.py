"""Index algebra: sums of terms in normal form, with division and remainder by constants.

A `sum` node has atoms as its arguments, in the order of their making, with their `coefficients` and an
`offset`. An atom is a variable, a quotient, a remainder, or anything else that is not linear, such as a
clamped index loaded from memory. Division rounds down, so every rule holds for negative values too.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from operator import attrgetter

from hloom.loops import prim
from hloom.loops.nodes import INDEX, Expr, integer, node

Terms = dict[Expr, int]
Index = tuple[Expr, ...]
_serial = attrgetter("serial")


def terms_of(value: Expr) -> tuple[Terms, int]:
    if value.op is prim.SUM:
        return dict(zip(value.args, value.coefficients)), value.offset
    return ({}, value.number) if value.op is prim.CONST else ({value: 1}, 0)


def split_offset(position: Expr) -> tuple[Expr, int]:
    """What varies of it, and the constant that is added to that."""
    offset = terms_of(position)[1]
    return position - offset, offset


def meet_only_in_step(a: Expr, b: Expr) -> bool:
    """Whether two positions can be equal only for the same values of their variables, as in two rows."""
    if a is b or (gap := a - b).free:
        return a is b
    terms, offset = terms_of(gap)
    varying = linear(term for term in terms_of(a)[0].items() if term[0].free)
    return math.gcd(offset, *terms.values()) > varying.hi - varying.lo


def linear(parts: Iterable[tuple[Expr, int]], offset: int = 0) -> Expr:
    """The sum of each part times its factor, and of `offset`."""
    terms: Terms = {}
    for part, factor in parts:
        if part.op is prim.CONST:
            offset += part.number * factor
        elif part.op is prim.SUM:
            offset += part.offset * factor
            for atom, coefficient in zip(part.args, part.coefficients):
                terms[atom] = terms.get(atom, 0) + coefficient * factor
        else:
            terms[part] = terms.get(part, 0) + factor
    if not terms:
        return integer(offset)
    atoms = sorted(filter(terms.get, terms), key=_serial)
    lo = hi = offset
    for atom in atoms:
        factor = terms[atom]
        if atom.op is prim.FLOORMOD and len(atoms) > 1 and (joined := _rejoin(terms, atom)):
            return linear(joined.items(), offset)
        lo += factor * (atom.lo if factor > 0 else atom.hi)
        hi += factor * (atom.hi if factor > 0 else atom.lo)
    if lo == hi:
        return integer(lo)
    if len(atoms) == 1 and terms[atoms[0]] == 1 and not offset:
        return atoms[0]
    return node(prim.SUM, INDEX, tuple(atoms), (tuple([terms[atom] for atom in atoms]), offset), (lo, hi))


def shifted(value: Expr, distance: int) -> Expr:
    """value + distance. A sum keeps its terms, so they need not be sorted again."""
    if value.op is not prim.SUM or (value.offset == -distance and value.coefficients == (1,)):
        return linear([(value, 1)], distance)
    bounds = value.lo + distance, value.hi + distance
    return node(prim.SUM, INDEX, value.args, (value.coefficients, value.offset + distance), bounds)


def _rejoin(terms: Terms, remainder: Expr) -> Terms | None:
    """Puts digits together again: x // n * n + x % n is x, and x // n % m * n + x % n is x % (n * m)."""
    value, divisor, factor = remainder.args[0], remainder.divisor, terms[remainder]
    for other, coefficient in terms.items():
        if coefficient != factor * divisor or other.op not in (prim.FLOORDIV, prim.FLOORMOD):
            continue
        quotient = floordiv(value, divisor)
        if other is quotient:
            whole = value
        elif other.op is prim.FLOORMOD and terms_of(other.args[0])[0].get(quotient) == 1:
            whole = linear([(other.args[0], divisor), (quotient, -divisor), (value, 1)])
            whole = floormod(whole, divisor * other.divisor)
        else:
            continue
        rest = {atom: each for atom, each in terms.items() if atom is not other and atom is not remainder}
        rest[whole] = rest.get(whole, 0) + factor
        return rest
    return None


def _split(value: Expr, divisor: int) -> tuple[Expr, Expr]:
    """(q, r) such that value = q * divisor + r, where q holds every term that divides evenly."""
    terms, offset = terms_of(value)
    whole = [(atom, factor // divisor) for atom, factor in terms.items() if factor % divisor == 0]
    rest = [(atom, factor) for atom, factor in terms.items() if factor % divisor]
    return linear(whole, offset // divisor), linear(rest, offset % divisor)


def _low_digit(value: Expr, divisor: int) -> tuple[int, Expr, Expr] | None:
    """(base, q, r) such that value = q * base + r with 0 <= r < base, for a proper factor of `divisor`."""
    for base in sorted({math.gcd(factor, divisor) for factor in terms_of(value)[0].values()}, reverse=True):
        if base > 1:
            high, low = _split(value, base)
            if (carry := low.lo // base) == low.hi // base:
                return base, linear([(high, 1)], carry), linear([(low, 1)], -carry * base)
    return None


def floordiv(value: Expr, divisor: int) -> Expr:
    if divisor == 1:
        return value
    whole, rest = _split(value, divisor)
    lo, hi = rest.lo // divisor, rest.hi // divisor
    if lo == hi:
        return linear([(whole, 1)], lo)
    if digits := _low_digit(rest, divisor):
        part = floordiv(digits[1], divisor // digits[0])
    elif rest.op is prim.FLOORDIV:
        part = floordiv(rest.args[0], rest.divisor * divisor)
    elif rest.op is prim.FLOORMOD and rest.divisor % divisor == 0:
        part = floormod(floordiv(rest.args[0], divisor), rest.divisor // divisor)
    else:
        part = node(prim.FLOORDIV, INDEX, (rest,), divisor, (lo, hi))
    return linear([(whole, 1), (part, 1)])


def floormod(value: Expr, divisor: int) -> Expr:
    if divisor == 1:
        return integer(0)
    rest = _split(value, divisor)[1]
    if (carry := rest.lo // divisor) == rest.hi // divisor:
        return linear([(rest, 1)], -carry * divisor)
    if digits := _low_digit(rest, divisor):
        base, high, low = digits
        return linear([(floormod(high, divisor // base), base), (low, 1)])
    if rest.op is prim.FLOORMOD and rest.divisor % divisor == 0:
        return floormod(rest.args[0], divisor)
    return node(prim.FLOORMOD, INDEX, (rest,), divisor, (0, divisor - 1))


def strides_of(dims: Sequence[int]) -> tuple[int, ...]:
    """Row-major strides, in elements."""
    strides = [1] * len(dims)
    for dim in range(len(dims) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * dims[dim]
    return tuple(strides)


def flatten(index: Sequence[Expr], dims: Sequence[int]) -> Expr:
    return linear(zip(index, strides_of(dims)))


def unflatten(position: Expr, dims: Sequence[int]) -> Index:
    """The inverse of `flatten`. A position that is out of range gives a first index that is."""
    index = [floordiv(position, stride) for stride in strides_of(dims)]
    return (*index[:1], *(floormod(part, size) for part, size in zip(index[1:], dims[1:])))


def stride_in(value: Expr, variable: Expr) -> int | None:
    """By how much `value` grows when `variable` does by one; None if that is not constant."""
    if variable not in value.free:
        return 0
    terms = terms_of(value)[0]
    if any(variable in atom.free for atom in terms if atom is not variable):
        return None
    return terms[variable]
