"""Expressions that bind variables, and substitution."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from operator import attrgetter

from hloom.ir import post_order
from hloom.loops import build, index, prim
from hloom.loops.blocking import UNBLOCKED, Blocking
from hloom.loops.nodes import Buffer, Expr, Type, integer, node, variable
from hloom.loops.prim import Prim
from hloom.records import record

UNROLLED_FOLD = 4
LONGEST_IN_TURN = 128
"""A fold that may not be reordered takes up to so many terms one by one, even if it may group them."""


@record(eq=False)
class Function:
    """Results that depend on nothing but the parameters."""

    parameters: tuple[Expr, ...]
    results: tuple[Expr, ...]
    buffers: tuple[Buffer, ...] = ()
    """Parameters too: the memory that it may load from, beside constants.

    The caller's arguments must load from each, since that is where schedules look for what a kernel reads.
    """

    @staticmethod
    def of(types: Iterable[Type], body: Callable[..., Sequence[Expr]]) -> Function:
        parameters = tuple(variable("x", type) for type in types)
        return Function(parameters, tuple(body(*parameters)))

    @cached_property
    def tables(self) -> list[Buffer]:
        """The constants that it loads from."""
        nodes = walk(self.results)
        own = [each.buffer for each in nodes if each.op is prim.LOAD and each.buffer.kind == "constant"]
        return [*own, *tables_in(nodes)]

    def __call__(self, *arguments: Expr) -> tuple[Expr, ...]:
        return substitute(self.results, dict(zip(self.parameters, arguments, strict=True)))


@record(eq=False)
class Combiner:
    """A function from n accumulators and n elements to n accumulators."""

    function: Function
    reorderable: bool = False
    """Whether it may be treated as associative and commutative."""
    identity: tuple[Expr, ...] | None = None
    """A reorderable combiner without one picks one of its sides, so it may see a value twice."""
    in_order: Function | None = None
    """A cheaper function, for where each element comes after all that its accumulator has seen."""
    by_position: Combiner | None = None
    """A reorderable search, for where the second element is the position and the initial one is 0."""
    finds: Prim | None = None
    """Either `MAX` or `MIN`, if it finds that of the first elements: alone, or as a search."""
    chained: bool = False
    """Whether parts that are written out are combined one by one, although it is reorderable."""
    blocking: Blocking = UNBLOCKED
    """How a long fold or scan must be cut into blocks, each of which starts from the identity."""
    join: Function | None = None
    """What combines the totals of two blocks, if `function` does not."""
    picks: bool = False
    """Whether it is associative and idempotent, so that a run of terms may start from its own first."""
    flagged: Combiner | None = None
    """One that `picks`, where only NaN keeps this one from that. See `searches.with_nan_flag`."""

    @property
    def is_associative(self) -> bool:
        return self.reorderable or self.identity is not None or self.picks

    def flipped(self) -> Combiner:
        """With the accumulators on the right, for meeting the elements last to first."""
        both, count = self.function.parameters, len(self.function.results)
        return Combiner(Function(both[count:] + both[:count], self.function.results), picks=self.picks)

    def of(self, initial: Sequence[Expr] | None, parts: Sequence[tuple[Expr, ...]]) -> tuple[Expr, ...]:
        """The parts in order. Where it may, it combines neighbours first, so that few steps wait."""
        combine = self.in_order or self.function
        if initial is not None and not parts:
            return tuple(initial)
        if initial is not None and tuple(initial) != self.identity:
            parts = [combine(*initial, *parts[0]), *parts[1:]]
        while self.reorderable and not self.chained and len(parts) > 2:
            pairs = [combine(*a, *b) for a, b in zip(parts[::2], parts[1::2])]
            parts = [*pairs, *parts[2 * len(pairs) :]]
        return reduce(lambda total, part: combine(*total, *part), parts)


@record
class Folding:
    """How a `fold` node combines its `initial` values with its `elements`."""

    variables: tuple[Expr, ...]
    """Each runs over its bounds, the last one fastest."""
    combiner: Combiner
    lanes: int = 1
    """How many values of the last variable are taken at a time."""

    @property
    def may_group(self) -> bool:
        """Whether runs of terms may be combined apart, in lanes or on threads."""
        is_long = extent_of(self.variables) > LONGEST_IN_TURN
        return self.combiner.reorderable or (self.combiner.is_associative and is_long)

    def in_lanes(self, name: Expr, lanes: int) -> Folding:
        """With one variable innermost and in lanes. If that moves it, elements arrive out of order."""
        combiner = self.combiner if name is self.variables[-1] else replace(self.combiner, in_order=None)
        return Folding((*(each for each in self.variables if each is not name), name), combiner, lanes)

    def block_sizes(self) -> list[tuple[int, ...]]:
        """For each variable: how many of its values make a block, outermost blocks first."""
        *outer, last = (each.hi + 1 for each in self.variables)
        *sizes, innermost = self.combiner.blocking.sizes([*outer, -(-last // self.lanes)])
        return [*sizes, tuple(size * self.lanes for size in innermost)]


def fold(folding: Folding, initial: Sequence[Expr], elements: Sequence[Expr]) -> tuple[Expr, ...]:
    """The elements combined over every value of the variables. Very short folds are written out."""
    live = tuple(v for v in folding.variables if v.op is prim.VAR)
    if live != folding.variables:
        folding = Folding(live, folding.combiner)
    if extent_of(live) > UNROLLED_FOLD:
        whole = node(prim.FOLD, initial[0].type, (*initial, *elements), folding)
        return tuple(node(prim.RESULT, value.type, (whole,), n) for n, value in enumerate(initial))
    return written_out(folding, initial, elements)


def written_out(folding: Folding, initial: Sequence[Expr], elements: Sequence[Expr]) -> tuple[Expr, ...]:
    names = folding.variables
    places = (index.unflatten(integer(n), [v.hi + 1 for v in names]) for n in range(extent_of(names)))
    return folding.combiner.of(initial, [substitute(elements, dict(zip(names, at))) for at in places])


def extent_of(variables: Iterable[Expr]) -> int:
    count = 1
    for each in variables:
        count *= each.hi + 1
    return count


def rarely(condition: Expr, slow: Function, arguments: Sequence[Expr], otherwise: Expr) -> Expr:
    """select(condition, slow(*arguments), otherwise), computing `slow` only if some lane needs it."""
    if condition.op is prim.CONST:
        return slow(*arguments)[0] if condition.number else otherwise
    return node(prim.RARELY, otherwise.type, (condition, otherwise, *arguments), slow)


def tables_in(nodes: Iterable[Expr]) -> list[Buffer]:
    """The constants that the nodes' functions load from, which a walk of the nodes does not meet."""
    found = []
    for each in nodes:
        if each.op in (prim.CALL, prim.FOLD, prim.RARELY):
            function = each.folding.combiner.function if each.op is prim.FOLD else each.function
            found += function.tables
    return list(dict.fromkeys(found))


def shortcut(name: str, definition: Function, *arguments: Expr) -> Expr:
    """definition(*arguments), which a processor may have an instruction for. Back ends know it by name."""
    return node(prim.SHORTCUT, definition.results[0].type, arguments, (name, definition))


def call(function: Function, *arguments: Expr) -> Expr:
    """function(*arguments), kept whole so that scalar code can do several such calls in one vector."""
    return node(prim.CALL, function.results[0].type, arguments, function)


_arguments = attrgetter("args")


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """Every node, each after its arguments."""
    return post_order(roots, _arguments)


_Rebuild = Callable[[Expr, tuple[Expr, ...]], Expr]
_REBUILDERS: dict[Prim, _Rebuild] = {
    prim.LOAD: lambda e, args: build.load(e.buffer, *args),
    prim.SUM: lambda e, args: index.linear(zip(args, e.coefficients), e.offset),
    prim.FLOORDIV: lambda e, args: index.floordiv(args[0], e.divisor),
    prim.FLOORMOD: lambda e, args: index.floormod(args[0], e.divisor),
    prim.SELECT: lambda e, args: build.select(*args),
    prim.CAST: lambda e, args: build.cast(args[0], e.type),
    prim.BITCAST: lambda e, args: build.bitcast(args[0], e.type),
    prim.ASSUME: lambda e, args: build.assume(args[0], e.lo, e.hi),
    **dict.fromkeys((prim.LT, prim.LE, prim.EQ, prim.NE), lambda e, args: build.compare(e.op, *args)),
    **dict.fromkeys(
        (
            prim.ADD,
            prim.SUB,
            prim.MUL,
            prim.DIV,
            prim.REM,
            prim.MIN,
            prim.MAX,
            prim.AND,
            prim.OR,
            prim.XOR,
            prim.SHL,
            prim.SHR,
        ),
        lambda e, args: node(e.op, e.type, args, e.payload) if e.payload else build.binary(e.op, *args),
    ),
}


def with_args(value: Expr, args: tuple[Expr, ...]) -> Expr:
    """The same operation on other arguments, simplified anew."""
    if args == value.args:
        return value
    rebuild = _REBUILDERS.get(value.op)
    return rebuild(value, args) if rebuild else node(value.op, value.type, args, value.payload)


def substitute(roots: Iterable[Expr], values: Mapping[Expr, Expr]) -> tuple[Expr, ...]:
    """The roots with variables replaced."""
    roots, new, names = tuple(roots), dict(values), frozenset(values)

    def affected(nodes: tuple[Expr, ...]) -> list[Expr]:
        return [each for each in nodes if each.args and not names.isdisjoint(each.free)]

    for each in post_order(affected(roots), lambda parent: affected(parent.args)):
        new[each] = with_args(each, tuple(map(new.get, each.args, each.args)))
    return tuple(map(new.get, roots, roots))


def rewrite(roots: Iterable[Expr], change: Callable[[Expr, Expr], Expr]) -> tuple[Expr, ...]:
    """Rebuilds bottom-up. `change` sees each node as it was, and as it is with its new arguments."""
    roots, new = tuple(roots), dict[Expr, Expr]()
    for each in walk(roots):
        new[each] = change(each, with_args(each, tuple([new[arg] for arg in each.args])))
    return tuple(new[root] for root in roots)
