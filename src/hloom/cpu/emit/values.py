"""Expressions in vector loops, where a value is a vector if it depends on the loop's variable."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from hloom.backend.code import Code, Value, i64, listed
from hloom.backend.emitter import Emitter, Lanes, Scope, Step
from hloom.backend.instructions import element_of
from hloom.cpu.emit import halves, memory, x86
from hloom.cpu.emit.interleaved import Window
from hloom.cpu.emit.spellings import shortcut_for, spellings_for
from hloom.cpu.target import Target
from hloom.loops import prim
from hloom.loops.functions import Function
from hloom.loops.index import linear, terms_of
from hloom.loops.nodes import INDEX, Buffer, Expr, integer, variable
from hloom.loops.program import Homes
from hloom.loops.statements import LANE


class ValueEmitter(Emitter):
    def __init__(
        self, code: Code, pointer_to: Callable[[Buffer], Value], home_of: Homes, target: Target
    ) -> None:
        super().__init__(code, spellings_for(target))
        self.pointer_to, self.home_of, self.target = pointer_to, home_of, target
        self.windows: Callable[[], Mapping[Expr, Window]] = dict
        """Of all the loads that will be emitted."""

    def special(self, node: Expr, scope: Scope) -> Value:
        match node.op:
            case prim.LANE:
                return self._lane(node, scope)
            case prim.PACK:
                return self._pack(node, scope)
            case prim.PREFETCH:
                return self._prefetch(node, scope)
            case prim.SHIFTED:
                return self._shifted(node, scope)
            case prim.SHORTCUT:
                return self._shortcut(node, scope)
        return super().special(node, scope)

    def _emit(self, node: Expr, scope: Scope) -> Value:
        packs = node.op in (prim.CAST, prim.OR, prim.SHL, prim.SELECT)
        return (packs and halves.shuffled(self, node, scope.code)) or super()._emit(node, scope)

    def base(self, node: Expr, value: Value, scope: Scope) -> Value:
        """Opaque, or LLVM's loop strength reduction would try every way to regroup the outer loops' terms."""
        home = self.home(node)
        if home.code is scope.code or home.code is self.top.code:
            return value
        if (node, "base") not in home.known:
            home.known[node, "base"] = home.code.intrinsic("expect", value, value, i64(0))
        return home.known[node, "base"]

    def place(self, buffer: Buffer, position: Expr, scope: Scope) -> memory.Place:
        """How the lanes' positions lie in the buffer."""
        pointer, lanes = self.pointer_to(buffer), scope.lanes
        if position is LANE:
            return memory.Place(buffer, pointer, i64(0), lanes.count if lanes else 1, 1)
        if lanes is None and (packed := self(position)).lanes > 1:
            return memory.Place(buffer, pointer, i64(0), packed.lanes, offsets=packed)
        if lanes is None or self.varying.isdisjoint(position.free):
            return memory.Place(buffer, pointer, self(position))
        terms, offset = terms_of(position)
        varying = {atom: factor for atom, factor in terms.items() if not self.varying.isdisjoint(atom.free)}
        shared = linear([term for term in terms.items() if term[0] not in varying], offset)
        if list(varying) == [lanes.variable]:
            stride = varying[lanes.variable]
            return memory.Place(buffer, pointer, self(shared + lanes.first * stride), lanes.count, stride)
        return memory.Place(buffer, pointer, self(shared), lanes.count, offsets=self(linear(varying.items())))

    def mask_for(self, place: memory.Place, scope: Scope) -> Value | None:
        return scope.lanes.mask if scope.lanes and place.lanes > 1 else None

    def in_pieces(self, place: memory.Place, scope: Scope) -> int | None:
        """So many lanes go without a mask. Before AVX-512, a masked store is slow on AMD; Arm has none."""
        is_cut = self.mask_for(place, scope) and not self.target.masks_narrow_lanes
        return scope.lanes.active if scope.lanes and is_cut else None

    def ends_in_padding(self, place: memory.Place) -> bool:
        """Whether a whole vector may be moved. LLVM keeps no buffer in registers that meets a mask."""
        home = self.home_of(place.buffer)
        if place.stride != 1 or place.start.ref.startswith("%") or home.kind != "temporary":
            return False
        return int(place.start.ref) + place.lanes <= memory.padded_size(home)

    def _shifted(self, node: Expr, scope: Scope) -> Value:
        if scope.lanes is None:
            return self(node.args[1])
        count, mask = scope.lanes.count, scope.lanes.mask
        value, filler = (self.widened(arg, count, element_of(node, count)) for arg in node.args)
        picks = [
            lane - node.distance if 0 <= lane - node.distance < count else count for lane in range(count)
        ]
        return scope.code.shuffle(scope.code.select(mask, value, filler) if mask else value, filler, picks)

    def _lane(self, node: Expr, scope: Scope) -> Value:
        vector = self(node.args[0])
        return vector if vector.lanes == 1 else scope.code.shuffle(vector, None, [node.which % vector.lanes])

    def _pack(self, node: Expr, scope: Scope) -> Value:
        """A vector of the arguments. Spare lanes repeat the first, which is as harmless as it."""
        first, *others = map(self, node.args)
        vector = scope.code.splat(first, node.lanes)
        for lane, value in enumerate(others, 1):
            vector = scope.code.op(
                f"insertelement {vector}, {value}, i32 {lane}", vector.element, vector.lanes
            )
        return vector

    def _prefetch(self, node: Expr, scope: Scope) -> Value:
        self.hint(node.buffer, node.args[1], scope)
        return self(node.args[0])

    def hint(self, buffer: Buffer, position: Expr, scope: Scope, soon: bool = True) -> None:
        place = self.place(buffer, position, scope)
        memory.prefetch(scope.code, place, soon)
        # A row that an index picks may begin anywhere in a cache line, and so end in one more.
        pitches = [n for atom, n in terms_of(position)[0].items() if atom.op is not prim.VAR]
        if place.stride == 1 and scope.lanes and math.gcd(*pitches) * buffer.type.bytes % memory.CACHE_LINE:
            end = scope.code.binary("add", place.start, (scope.lanes.active or place.lanes) - 1)
            memory.prefetch(scope.code, place._replace(start=end, lanes=1), soon)

    def vector_loop(
        self,
        name: Expr,
        span: tuple[Value, Value],
        lanes: int,
        whole: bool,
        scope: Scope,
        carried: Sequence[Value],
        step: Step,
    ) -> list[Value]:
        """Full vectors, and then one masked vector for what is left."""
        (start, stop), code, element = span, scope.code, element_of(name, 2)
        first = variable("first", INDEX, (name.lo, name.hi))

        def body(
            code: Code, at: Value, values: list[Value], count: int = lanes, left: Value | None = None
        ) -> Sequence[Value]:
            steps, mask = listed(range(count), element), None
            if count == 1:
                inner = Scope(code, scope.depth + 1)
                self.bind(name, at, inner)
                return step(inner, values)
            active = int(left.ref) if left and not left.ref.startswith("%") else None
            if active:
                mask = listed((int(n < active) for n in range(count)), "i1") if active < count else None
            elif left:
                mask = code.binary(
                    "icmp slt", listed(range(count), "i32"), code.splat(code.resize(left, "i32"), count)
                )
            fixed = None if at.ref.startswith("%") else integer(int(at.ref))
            inner = Scope(
                code, scope.depth + 1, Lanes(name, first if fixed is None else fixed, count, mask, active)
            )
            self.bind(first, at, inner)
            self.bind(name, code.binary("add", code.splat(code.resize(at, element), count), steps), inner)
            return step(inner, values)

        if whole:
            return code.loop(start, stop, lanes, carried, body)
        if not start.ref.startswith("%") and not stop.ref.startswith("%"):
            left = max(int(stop.ref) - int(start.ref), 0) % lanes
            end = i64(int(stop.ref) - left)
            values = code.loop(start, end, lanes, carried, body)
            count = lanes if carried else 1 << (left - 1).bit_length()
            return list(body(code, end, values, count, i64(left))) if left else values
        rest = code.binary("and", code.binary("sub", stop, start), lanes - 1)
        end = code.binary("sub", stop, rest)
        code.loop(start, end, lanes, (), body)
        tail = code.nested()
        body(tail, end, [], lanes, rest)
        some = code.binary("and", code.binary("icmp ne", rest, 0), code.binary("icmp slt", start, stop))
        code.branch(some, tail)
        return []

    def _terms(
        self,
        name: Expr,
        span: tuple[Value, Value],
        lanes: int,
        whole: bool,
        scope: Scope,
        totals: list[Value],
        step: Step,
    ) -> list[Value]:
        if lanes == 1:
            return self.loop(name, *span, scope, totals, step)
        return self.vector_loop(name, span, lanes, whole, scope, totals, step)

    def _totals(self, node: Expr, scope: Scope) -> list[Value]:
        lanes, initial, combiner = node.folding.lanes, node.initial, node.folding.combiner
        if lanes == 1:
            lanes = scope.lanes.count if scope.lanes and self.varying & node.free else 1
            packed = max(self(each).lanes for each in initial)
            return self._fold_from(initial, node, max(lanes, packed), scope)
        if not combiner.reorderable:
            return self._in_order(node, scope)
        start = combiner.identity or initial
        totals = self._fold_from(start, node, lanes, scope)
        finds = combiner.finds if len(initial) == 1 else None
        if finds and (
            best := x86.extreme_of_lanes(scope.code, node.type, finds is prim.MAX, totals[0], self.target)
        ):
            totals, lanes = [best], 1
        while lanes > 1:
            lanes //= 2
            halves = [
                scope.code.shuffle(total, None, range(at, at + lanes))
                for at in (0, lanes)
                for total in totals
            ]
            totals = self.call(combiner.function, halves, scope)
        return (
            totals
            if start == initial
            else self.call(combiner.function, [*map(self, initial), *totals], scope)
        )

    def _in_order(self, node: Expr, scope: Scope) -> list[Value]:
        """The totals are scalars, which take in each vector of terms once its lanes are combined."""
        folding, combine = node.folding, node.folding.combiner.function
        neutral = [self(each) for each in folding.combiner.identity or ()]

        def step(inner: Scope, totals: list[Value], depth: int = 0) -> Sequence[Value]:
            if depth < len(folding.variables):
                return self._fold_loop(folding, depth, inner, totals, neutral, partial(step, depth=depth + 1))
            assert inner.lanes
            terms = [self.widened(each, folding.lanes) for each in node.elements]
            run = self._neighbours_first(combine, terms, inner.lanes.active or folding.lanes, inner)
            return self.call(combine, [*totals, *run], inner)

        return list(step(scope, [self(each) for each in node.initial]))

    def _neighbours_first(
        self, combine: Function, terms: list[Value], count: int, scope: Scope
    ) -> list[Value]:
        """Combines the first `count` lanes pairwise, as a balanced tree that keeps their order."""
        code, runs, bits = scope.code, list(range(count)), max(terms[0].bits, 8)
        register, block = 8 * self.target.vector_bytes // bits, max(memory.BLOCK_BITS // bits, 1)
        while len(runs) > 1:
            # The runs may lie in any order, so those stay in their blocks that can: such shuffles are cheap.
            lefts = [lane for lane, run in enumerate(runs) if run % 2 == 0]
            lefts.sort(key=lambda lane: (lane // (2 * register), lane % register // block))
            lane_of = {run: lane for lane, run in enumerate(runs)}
            rights = [lane_of.get(runs[lane] + 1, lane) for lane in lefts]
            width = 1 << (len(lefts) - 1).bit_length()
            left, right = (
                [code.shuffle(each, None, lanes + [0] * (width - len(lanes))) for each in terms]
                for lanes in (lefts, rights)
            )
            terms = self.call(combine, [*left, *right], scope)
            if len(runs) % 2:
                alone = lefts.index(lane_of[len(runs) - 1])
                picks = [lane + width * (lane == alone) for lane in range(width)]
                terms = [code.shuffle(both, first, picks) for both, first in zip(terms, left)]
            runs = [runs[lane] // 2 for lane in lefts]
        return [each if each.lanes == 1 else code.shuffle(each, None, [0]) for each in terms]

    def _shortcut(self, node: Expr, scope: Scope) -> Value:
        spell = shortcut_for(node.name, self.target)
        return (
            spell(scope.code, node.type, self.alike(node.args)) if spell else self.by_definition(node, scope)
        )
