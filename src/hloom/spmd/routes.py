"""The cheapest sequence of collectives from one tiling of an array to another."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import product
from typing import Literal

from hloom.ir import Dims
from hloom.records import record
from hloom.spmd.grid import Digits, Tiling, digits_in, primes

Kind = Literal["resize", "slice", "reduce-scatter", "all-reduce", "all-to-all", "permute", "all-gather"]
_TRIPS: dict[Kind, int] = {"resize": 0, "slice": 0, "all-reduce": 2}
"""How often a device's tile crosses the network, where that is not once."""


@record
class Step:
    """One move, and the state after it. "resize" adds or drops the padding of whole dimensions."""

    kind: Kind
    tiling: Tiling
    unreduced: Digits
    dims: Dims
    """Of one device's tile."""


@record
class Route:
    steps: tuple[Step, ...]
    cost: int
    """Elements that one device sends or receives."""


@lru_cache(maxsize=4096)
def route(sizes: Dims, dims: Dims, source: Tiling, unreduced: Digits, target: Tiling) -> Route:
    """`sizes` are those of the grid's digits, and `dims` those of the whole array."""

    def padded(size: int, digits: Digits) -> int:
        return size + -size % math.prod(sizes[digit] for digit in digits)

    have, want = (tuple(map(padded, dims, tiling)) for tiling in (source, target))
    # Tiles with different padding do not nest, so such a dimension is made whole on the way.
    middle = tuple(() if s and h != w else t for s, t, h, w in zip(source, target, have, want))
    if middle != target:
        first, second = route(sizes, dims, source, unreduced, middle), route(sizes, dims, middle, (), target)
        return Route(first.steps + second.steps, first.cost + second.cost)
    working = tuple(h if s else w for s, h, w in zip(source, have, want))
    routes = []
    for strategy in (_by_digits, _by_counts):
        walk = _Walk(sizes, have, source, unreduced, target)
        walk.resize(working)
        if strategy(walk):
            walk.resize(want)
            routes.append(walk.finish())
    return min(routes, key=lambda found: (found.cost, len(found.steps)))


class _Walk:
    """Takes small moves, and joins those that one collective can make together."""

    def __init__(self, sizes: Dims, dims: Dims, source: Tiling, unreduced: Digits, target: Tiling) -> None:
        self.sizes, self.dims, self.target = sizes, dims, target
        self.tiling, self.unreduced = list(source), unreduced
        self._states = [self._state("resize")]

    def count(self, digits: Digits) -> int:
        return math.prod(self.sizes[digit] for digit in digits)

    def _state(self, kind: Kind) -> Step:
        local = tuple(size // self.count(digits) for size, digits in zip(self.dims, self.tiling))
        return Step(kind, tuple(self.tiling), self.unreduced, local)

    def _record(self, kind: Kind) -> None:
        states, new = self._states, self._state(kind)
        if len(states) > 1 and states[-1].kind == kind:
            earlier, later = _growth(states[-2], states[-1]), _growth(states[-1], new)
            if kind == "all-to-all":
                joins = all(a * b >= 0 for a, b in zip(earlier, later))
            else:
                joins = kind == "slice" or all(bool(a) == bool(b) for a, b in zip(earlier, later))
            if joins:
                states.pop()
        states.append(new)

    def resize(self, dims: Dims) -> None:
        if dims != self.dims:
            self.dims = dims
            self._record("resize")

    def split(self, dim: int, digit: int) -> None:
        reduces = digit in self.unreduced
        self.tiling[dim] += (digit,)
        self.unreduced = tuple(other for other in self.unreduced if other != digit)
        self._record("reduce-scatter" if reduces else "slice")

    def reduce(self) -> None:
        if self.unreduced:
            self.unreduced = ()
            self._record("all-reduce")

    def move(self, source: int, target: int, digits: Digits) -> None:
        """`digits` are the last of the source dimension, in the order that the target is to have them."""
        self.tiling[target] += digits
        self.tiling[source] = self.tiling[source][: -len(digits)]
        self._record("all-to-all")

    def permute(self, tiling: list[Digits]) -> None:
        if tiling != self.tiling:
            self.tiling = tiling
            self._record("permute")

    def gather(self, dim: int) -> None:
        self.tiling[dim] = self.tiling[dim][:-1]
        self._record("all-gather")

    def finish(self) -> Route:
        pairs = zip(self._states, self._states[1:])
        cost = sum(_TRIPS.get(b.kind, 1) * max(math.prod(a.dims), math.prod(b.dims)) for a, b in pairs)
        return Route(tuple(self._states[1:]), cost)


def _growth(before: Step, after: Step) -> list[int]:
    return [len(new) - len(old) for old, new in zip(before.tiling, after.tiling)]


def _by_digits(walk: _Walk) -> bool:
    """Puts each digit straight where the target has it: tiles shrink first and grow last."""
    wanted = digits_in(walk.target)
    while tuple(walk.tiling) != walk.target or walk.unreduced:
        pairs = list(enumerate(zip(walk.tiling, walk.target)))
        due = {goal[len(now)]: dim for dim, (now, goal) in pairs if goal[: len(now)] == now != goal}
        astray = {now[-1]: dim for dim, (now, goal) in pairs if goal[: len(now)] != now}
        used = digits_in(tuple(walk.tiling))
        if free := [digit for digit in due if digit not in used]:
            digit = min(free, key=lambda digit: digit in walk.unreduced)
            walk.split(due[digit], digit)
        elif walk.unreduced:
            walk.reduce()
        elif move := next(_moves(walk, due.values(), astray.values()), None):
            walk.move(*move)
        else:
            walk.gather(astray[min(astray, key=lambda digit: digit in wanted)])
    return True


def _moves(walk: _Walk, targets: Iterable[int], sources: Iterable[int]) -> Iterator[tuple[int, int, Digits]]:
    """Wherever one dimension ends in the very digits that another lacks next."""
    for target, source in product(targets, sources):
        lacked = walk.target[target][len(walk.tiling[target]) :]
        for count in range(len(lacked), 0, -1):
            if set(lacked[:count]) == set(walk.tiling[source][-count:]):
                yield source, target, lacked[:count]


def _by_counts(walk: _Walk) -> bool:
    """Cuts tiles of the right size with any digits, and lets one permute take them to the right devices."""
    dims, wanted = range(len(walk.target)), digits_in(walk.target)

    def excess(first: Digits, second: Digits) -> int:
        return walk.count(first) // math.gcd(walk.count(first), walk.count(second))

    def lacking(digit: int) -> list[int]:
        return [dim for dim in dims if excess(walk.target[dim], walk.tiling[dim]) % walk.sizes[digit] == 0]

    def spare(dim: int) -> int:
        return excess(walk.tiling[dim], walk.target[dim])

    for digit in dict.fromkeys([*(digit for digit in wanted if digit in walk.unreduced), *wanted]):
        if digit not in digits_in(tuple(walk.tiling)) and (needy := lacking(digit)):
            walk.split(max(needy, key=lambda dim: digit in walk.target[dim]), digit)
    walk.reduce()
    for dim in dims:
        while (now := walk.tiling[dim]) and spare(dim) % walk.sizes[now[-1]] == 0 and lacking(now[-1]):
            walk.move(dim, lacking(now[-1])[0], now[-1:])
    if any(excess(goal, now) > 1 for goal, now in zip(walk.target, walk.tiling)):
        return False
    unwanted = [digit for digit in digits_in(tuple(walk.tiling)) if digit not in wanted]

    def take(prime: int) -> int:
        return unwanted.pop([walk.sizes[digit] for digit in unwanted].index(prime))

    walk.permute([walk.target[dim] + tuple(map(take, primes(spare(dim)))) for dim in dims])
    for dim in dims:
        while walk.tiling[dim] != walk.target[dim]:
            walk.gather(dim)
    return True
