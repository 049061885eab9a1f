"""Emits expressions, each once (value numbering) and outside every loop that it does not depend on (LICM).

A back end supplies loads, and whatever it spells in its own way. One with vectors may bind a variable to one,
and then all that depends on that variable is a vector too.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter

from hloom.backend.code import Code, Value, filled, i64
from hloom.backend.instructions import Spelling, element_of, literal
from hloom.loops import prim
from hloom.loops.build import is_term
from hloom.loops.functions import Folding, Function
from hloom.loops.index import linear, shifted, terms_of
from hloom.loops.nodes import INDEX, Expr, variable
from hloom.loops.prim import Prim
from hloom.records import record


@record
class Lanes:
    """The vector loop that code stands in."""

    variable: Expr
    first: Expr
    """The variable's value in lane 0."""
    count: int
    mask: Value | None
    active: int | None
    """How many lanes a constant mask leaves."""


@dataclass(eq=False)
class Scope:
    code: Code
    depth: int = 0
    lanes: Lanes | None = None
    known: dict[object, Value] = field(default_factory=dict)

    def within(self, code: Code) -> Scope:
        return Scope(code, self.depth + 1, self.lanes)


Step = Callable[[Scope, list[Value]], Sequence[Value]]
Span = tuple[Value, Value]
Run = Callable[[Scope, Span, list[Value]], list[Value]]
_depth = attrgetter("depth")


class _Homes(dict[frozenset[Expr], Scope]):
    """For some variables, the innermost scope that binds one of them."""

    def __init__(self, top: Scope) -> None:
        self._top, self._scopes = top, dict[Expr, Scope]()

    def bind(self, name: Expr, scope: Scope) -> None:
        if self._scopes.get(name, scope) is not scope:
            self.clear()
        self._scopes[name] = scope

    def __missing__(self, free: frozenset[Expr]) -> Scope:
        found = self[free] = max(map(self._scopes.__getitem__, free), key=_depth, default=self._top)
        return found


class Emitter(ABC):
    narrows_indices = False
    """Whether scalar indices too are 32 bits wide where their bounds allow."""

    def __init__(self, code: Code, spellings: Mapping[Prim, Spelling]) -> None:
        self.top, self._spellings = Scope(code), spellings
        self.varying: set[Expr] = set()
        """The variables that are vectors."""
        self._homes = _Homes(self.top)

    @abstractmethod
    def load(self, node: Expr, scope: Scope) -> Value: ...

    def element_of(self, node: Expr, lanes: int) -> str:
        return element_of(node, lanes + self.narrows_indices)

    def bind(self, name: Expr, value: Value, scope: Scope) -> None:
        self._homes.bind(name, scope)
        scope.known[name] = value
        (self.varying.add if value.lanes > 1 else self.varying.discard)(name)

    def home(self, node: Expr) -> Scope:
        return self._homes[node.free]

    def __call__(self, root: Expr) -> Value:
        homes = self._homes
        if found := homes[root.free].known.get(root):
            return found
        stack = [root]
        while stack:
            node = stack[-1]
            scope = homes[node.free]
            if node not in scope.known:
                missing = [each for each in self._inputs(node) if each not in homes[each.free].known]
                if missing:
                    stack += reversed(missing)
                    continue
                scope.known[node] = self._emit(node, scope)
            stack.pop()
        return homes[root.free].known[root]

    def widened(self, node: Expr, lanes: int, element: str | None = None) -> Value:
        """The value in every lane, made where the value is."""
        value, element = self(node), element or self.element_of(node, lanes)
        if value.lanes == lanes and value.element == element:
            return value
        if node.op is prim.CONST and (
            node.type is not INDEX or element == self.element_of(node, lanes) or element == "i64"
        ):
            return filled(value.ref, element, lanes)
        scope = self.home(node)
        if (node, lanes, element) not in scope.known:
            scope.known[node, lanes, element] = scope.code.splat(scope.code.resize(value, element), lanes)
        return scope.known[node, lanes, element]

    def _inputs(self, node: Expr) -> Sequence[Expr]:
        if node.op is prim.LOAD:
            position = node.args[0]
            return position.args if position.op is prim.SUM else node.args
        if node.op is prim.FOLD:
            return node.initial
        return node.args[:1] if node.op is prim.PREFETCH else node.args

    def _emit(self, node: Expr, scope: Scope) -> Value:
        spell = self._spellings.get(node.op)
        if spell is None:
            return self.special(node, scope)
        args = [self._homes[arg.free].known[arg] for arg in node.args]
        lanes = max([each.lanes for each in args])
        if node.type is not INDEX and not any(
            arg.type is INDEX or value.lanes != lanes for arg, value in zip(node.args, args)
        ):
            return spell(scope.code, node, args)
        indices = (
            [self.element_of(each, lanes) for each in (node, *node.args) if each.type is INDEX]
            if lanes > 1 or self.narrows_indices
            else []
        )
        width = max(indices, default="i64")
        args = [self.widened(arg, lanes, width if arg.type is INDEX else None) for arg in node.args]
        value = spell(scope.code, node, args)
        return scope.code.resize(value, self.element_of(node, lanes)) if node.type is INDEX else value

    def special(self, node: Expr, scope: Scope) -> Value:
        """A node that is more than one spelling of its arguments."""
        match node.op:
            case prim.LOAD:
                return self.load(node, scope)
            case prim.SUM:
                return self._sum(node, scope)
            case prim.CONST:
                return literal(node)
            case prim.RESULT:
                return scope.known[node.args[0], node.which]
            case prim.FOLD:
                return self._fold(node, scope)
            case prim.RARELY:
                return self._rarely(node, scope)
        assert node.op in (prim.CALL, prim.SHORTCUT), node.op
        return self.by_definition(node, scope)

    def _sum(self, node: Expr, scope: Scope) -> Value:
        """Adds what varies here to what could be added further out."""
        lanes = max([self(atom).lanes for atom in node.args])
        element, code, offset = self.element_of(node, lanes), scope.code, node.offset
        if offset and lanes == 1:
            return code.binary(
                "add", self.widened(shifted(node, -offset), 1, element), _wrapped(offset, element)
            )
        terms = terms_of(node)[0]
        here = {atom: n for atom, n in terms.items() if self.home(atom) is scope}
        here = {atom: n for atom, n in here.items() if self(atom).lanes == lanes} or here
        outer = linear([term for term in terms.items() if term[0] not in here], offset)
        total = None if outer.op is prim.CONST and not outer.number else self.widened(outer, lanes, element)
        if total and lanes == 1:
            total = self.base(outer, total, scope)
        for atom, factor in here.items():
            part = self.widened(atom, lanes, element)
            part = part if factor == 1 else code.binary("mul", part, _wrapped(factor, element))
            total = part if total is None else code.binary("add", total, part)
        assert total is not None
        return total

    def base(self, node: Expr, value: Value, scope: Scope) -> Value:
        """The part of a scalar sum that was added further out, for use in this scope."""
        return value

    def call(self, function: Function, arguments: Sequence[Value], scope: Scope) -> list[Value]:
        return self._given(function.parameters, arguments, function.results, scope)

    def _given(
        self, names: Sequence[Expr], values: Sequence[Value], results: Sequence[Expr], scope: Scope
    ) -> list[Value]:
        inner, lanes = scope.within(scope.code), max(value.lanes for value in values)
        for name, value in zip(names, values, strict=True):
            self.bind(name, value, inner)
        return [self.widened(result, lanes) for result in results]

    def alike(self, nodes: Sequence[Expr]) -> list[Value]:
        """Each as wide as the widest."""
        lanes = max(self(each).lanes for each in nodes)
        return [self.widened(each, lanes) for each in nodes]

    def by_definition(self, node: Expr, scope: Scope) -> Value:
        return self.call(node.function, self.alike(node.args), scope)[0]

    def slow_path(self, function: Function, arguments: Sequence[Value], scope: Scope) -> Value:
        return self.call(function, arguments, scope)[0]

    def _rarely(self, node: Expr, scope: Scope) -> Value:
        condition, otherwise, *arguments = self.alike(node.args)
        code, lanes = scope.code, condition.lanes
        slow = scope.within(code.nested())
        value = slow.code.select(condition, self.slow_path(node.function, arguments, slow), otherwise)
        wanted = code.binary("icmp ne", code.convert("bitcast", condition, f"i{lanes}", 1), 0)
        before = code.label
        code.branch(wanted, slow.code, likely=False)
        merged = f"phi {value.type} [{otherwise.ref}, %{before}], [{value.ref}, %{slow.code.label}]"
        return code.op(merged, value.element, lanes)

    def loop(
        self, name: Expr, start: Value, stop: Value, scope: Scope, carried: Sequence[Value], step: Step
    ) -> list[Value]:
        def body(code: Code, counter: Value, values: list[Value]) -> Sequence[Value]:
            inner = scope.within(code)
            self.bind(name, counter, inner)
            return step(inner, values)

        return scope.code.loop(start, stop, 1, carried, body)

    def _fold(self, node: Expr, scope: Scope) -> Value:
        totals = self._totals(node, scope)
        for n, total in enumerate(totals):
            scope.known[node, n] = total
        return totals[0]

    def _totals(self, node: Expr, scope: Scope) -> list[Value]:
        return self._fold_from(node.initial, node, 1, scope)

    def _fold_from(self, start: Sequence[Expr], node: Expr, lanes: int, scope: Scope) -> list[Value]:
        folding, elements, combiner = node.folding, node.elements, node.folding.combiner
        neutral = [self.widened(each, lanes) for each in combiner.identity or ()]

        def advance(inner: Scope, totals: list[Value]) -> list[Value]:
            """Each element is made just before its use, which spares registers and fuses a product."""
            old = [variable("total", each.type) for each in start]
            return self._given(old, totals, combiner.function(*old, *elements), inner)

        def take_in(inner: Scope, totals: list[Value]) -> Sequence[Value]:
            if not combiner.reorderable:
                return advance(inner, totals)
            if totals != neutral and any(map(is_term, elements)):
                new = advance(inner, totals)
            else:
                new = [self.widened(each, lanes) for each in elements]
                if totals != neutral:
                    new = self.call(combiner.in_order or combiner.function, [*totals, *new], inner)
            mask = inner.lanes.mask if folding.lanes > 1 and inner.lanes else None
            return [inner.code.select(mask, a, b) for a, b in zip(new, totals)] if mask else new

        step: Step = take_in
        for depth in reversed(range(len(folding.variables))):
            step = partial(self._fold_loop, folding, depth, neutral=neutral, step=step)
        return list(step(scope, [self.widened(each, lanes) for each in start]))

    def _fold_loop(
        self,
        folding: Folding,
        depth: int,
        scope: Scope,
        totals: list[Value],
        neutral: list[Value],
        step: Step,
    ) -> list[Value]:
        """The loop over one variable of a fold, block by block."""
        name, sizes = folding.variables[depth], folding.block_sizes()[depth]
        lanes, end = folding.lanes if name is folding.variables[-1] else 1, name.hi + 1
        join, full = folding.combiner.join or folding.combiner.function, end - end % lanes

        def terms(scope: Scope, span: Span, totals: list[Value]) -> list[Value]:
            return self._terms(name, span, lanes, bool(sizes), scope, totals, step)

        def blocks(level: int, run: Run, scope: Scope, span: Span, totals: list[Value]) -> list[Value]:
            def block(code: Code, first: Value, before: list[Value]) -> list[Value]:
                inner, last = scope.within(code), code.binary("add nsw", first, sizes[level])
                if any(whole % sizes[level] for whole in (full, *sizes[:level])):
                    last = code.intrinsic("smin", last, last, span[1])
                return self.call(join, [*before, *run(inner, (first, last), neutral)], inner)

            return scope.code.loop(*span, sizes[level], totals, block)

        if not sizes:
            return terms(scope, (i64(0), i64(end)), totals)
        run: Run = terms
        for level in reversed(range(len(sizes))):
            run = partial(blocks, level, run)
        totals = run(scope, (i64(0), i64(full)), totals)
        if full < end:
            totals = self._terms(name, (i64(full), i64(end)), lanes, False, scope, totals, step)
        return totals

    def _terms(
        self,
        name: Expr,
        span: Span,
        lanes: int,
        whole: bool,
        scope: Scope,
        totals: list[Value],
        step: Step,
    ) -> list[Value]:
        """The loop over one block of a fold, which is `whole` if it fills its last vector."""
        return self.loop(name, *span, scope, totals, step)


def _wrapped(number: int, element: str) -> int:
    half = 1 << int(element[1:]) - 1
    return (number + half) % (2 * half) - half
