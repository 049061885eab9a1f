"""LLVM IR as text: values, runs of instructions, loops and branches."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

MANY_TOTALS = 8


class Value(NamedTuple):
    ref: str
    element: str
    lanes: int = 1

    @property
    def type(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"

    @property
    def bits(self) -> int:
        """Of one element."""
        return {"float": 32, "double": 64}.get(self.element) or int(self.element[1:])

    def __str__(self) -> str:
        ref, element, lanes = self
        return f"{element} {ref}" if lanes == 1 else f"<{lanes} x {element}> {ref}"


def i64(number: int) -> Value:
    return Value(str(number), "i64")


def filled(literal: object, element: str, lanes: int) -> Value:
    return Value(str(literal) if lanes == 1 else f"splat ({element} {literal})", element, lanes)


def listed(numbers: Iterable[int | str], element: str) -> Value:
    parts = [f"{element} {number}" for number in numbers]
    return Value(f"<{', '.join(parts)}>", element, len(parts))


def joined(values: Iterable[Value]) -> str:
    return ", ".join(map(str, values))


class Frame:
    """What the code of one function shares: its names and its stack."""

    def __init__(self) -> None:
        self.numbers = itertools.count()
        self.prologue: list[str] = []
        self._scratch: dict[int, Value] = {}
        self.declarations: set[str] = set()
        self.before_bitcast: dict[str, Value] = {}

    def allocate(self, element: str, count: int, align: int) -> Value:
        name = f"%s{next(self.numbers)}"
        self.prologue.append(f"{name} = alloca [{max(count, 1)} x {element}], align {align}")
        return Value(name, "ptr")

    def scratch(self, words: int) -> Value:
        """Room that is good until the next request."""
        if words not in self._scratch:
            self._scratch[words] = self.allocate("i64", words, 64)
        return self._scratch[words]


Body = Callable[["Code", Value, list[Value]], Sequence[Value]]


class Code:
    """A run of basic blocks. Nested code joins it only when complete, so until then it can still hoist."""

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self.first = self.label = f"b{next(frame.numbers)}"
        self.lines = [f"{self.first}:"]

    def do(self, text: str) -> None:
        self.lines.append(text)

    def op(self, text: str, element: str, lanes: int = 1) -> Value:
        name = f"%v{next(self.frame.numbers)}"
        self.lines.append(f"{name} = {text}")
        return Value(name, element, lanes)

    def binary(self, opcode: str, a: Value, b: Value | int) -> Value:
        right = b if isinstance(b, Value) else filled(b, a.element, a.lanes)
        return self.op(f"{opcode} {a}, {right.ref}", "i1" if "cmp " in opcode else a.element, a.lanes)

    def convert(self, opcode: str, a: Value, element: str, lanes: int | None = None) -> Value:
        """A chain of bitcasts is cut short, or LLVM may give a load the type in its middle."""
        wanted = Value("", element, lanes or a.lanes)
        if opcode == "bitcast" and wanted.type != a.type:
            a = self.frame.before_bitcast.get(a.ref, a)
        if wanted.type == a.type:
            return a
        result = self.op(f"{opcode} {a} to {wanted.type}", element, wanted.lanes)
        if opcode == "bitcast":
            self.frame.before_bitcast[result.ref] = a
        return result

    def resize(self, a: Value, element: str, signed: bool = True) -> Value:
        """An integer at another width."""
        if a.element == element:
            return a
        return self.convert(
            "trunc" if int(element[1:]) < int(a.element[1:]) else "sext" if signed else "zext", a, element
        )

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        return self.op(f"select {condition}, {a}, {b}", a.element, a.lanes)

    def intrinsic(self, name: str, like: Value, *arguments: object) -> Value:
        """Calls one of LLVM's own functions, whose result has the type of `like`."""
        return self.op(
            f"call {like.type} @llvm.{name}({', '.join(map(str, arguments))})", like.element, like.lanes
        )

    def offset(self, pointer: Value, element: str, index: Value) -> Value:
        if index.ref == "0":
            return pointer
        return self.op(f"getelementptr {element}, {pointer}, {index}", "ptr", index.lanes)

    def load_pointer(self, table: Value, slot: int) -> Value:
        return self.op(f"load ptr, {self.offset(table, 'ptr', i64(slot))}", "ptr")

    def shuffle(self, a: Value, b: Value | None, picks: Sequence[int]) -> Value:
        if len(picks) == 1:
            return self.op(f"extractelement {a}, i32 {picks[0]}", a.element)
        other = b or f"{a.type} poison"
        return self.op(f"shufflevector {a}, {other}, {listed(picks, 'i32')}", a.element, len(picks))

    def concatenate(self, parts: Sequence[Value]) -> Value:
        """Of scalars, or of equal vectors. Missing parts, up to a power of two, are poison."""
        if parts[0].lanes == 1 and len(parts) > 1:
            whole = Value("poison", parts[0].element, len(parts))
            for lane, part in enumerate(parts):
                whole = self.op(f"insertelement {whole}, {part}, i32 {lane}", whole.element, whole.lanes)
            return whole
        while len(parts) > 1:
            pairs = zip(parts[::2], [*parts[1::2], None])
            parts = [self.shuffle(a, b, range(2 * a.lanes)) for a, b in pairs]
        return parts[0]

    def splat(self, a: Value, lanes: int) -> Value:
        if a.lanes == lanes:
            return a
        if not a.ref.startswith("%"):
            return filled(a.ref, a.element, lanes)
        one = self.op(f"insertelement <{lanes} x {a.element}> poison, {a}, i32 0", a.element, lanes)
        return self.op(
            f"shufflevector {one}, {one.type} poison, <{lanes} x i32> zeroinitializer", a.element, lanes
        )

    def both(self, a: Value | None, b: Value | None) -> Value | None:
        """The conjunction of two masks, where None stands for all lanes."""
        return self.binary("and", a, b) if a and b else a or b

    def nested(self) -> Code:
        return Code(self.frame)

    def join(self, jump: str, *parts: Code) -> None:
        """Ends the current block with `jump`, adds the parts, and goes on in the last."""
        self.lines.append(jump)
        for part in parts:
            self.lines += part.lines
        self.label = parts[-1].label

    def loop(self, start: Value, stop: Value, step: int, carried: Sequence[Value], body: Body) -> list[Value]:
        """Runs `body` for each counter value, threading `carried` through."""
        known = not (start.ref.startswith("%") or stop.ref.startswith("%"))
        if known and int(stop.ref) <= int(start.ref) + step:
            return list(body(self, start, list(carried)) if int(stop.ref) > int(start.ref) else carried)
        inner, after = self.nested(), self.nested()
        phis = [
            Value(f"%v{next(self.frame.numbers)}", each.element, each.lanes) for each in (start, *carried)
        ]
        results = list(body(inner, phis[0], phis[1:]))
        following = inner.binary("add nsw", phis[0], step)
        goes_on = inner.binary("icmp slt", following, stop)
        # LLVM takes the deepest loop for the hottest, and would spill these totals for that one's constants.
        hot = ", !prof !1" * (sum(each.lanes > 1 for each in carried) >= MANY_TOTALS)
        inner.do(f"br {goes_on}, label %{inner.first}, label %{after.first}{hot}{_alignment(inner)}")
        entry = f"br label %{inner.first}"
        if not known:
            entry = f"br {self.binary('icmp slt', start, stop)}, label %{inner.first}, label %{after.first}"

        def merge(before: Value, later: Value) -> str:
            return f"phi {before.type} [{before.ref}, %{self.label}], [{later.ref}, %{inner.label}]"

        inner.lines[1:1] = [
            f"{p.ref} = {merge(a, b)}" for p, a, b in zip(phis, (start, *carried), (following, *results))
        ]
        if not known:
            results = [after.op(merge(a, b), a.element, a.lanes) for a, b in zip(carried, results)]
        self.join(entry, inner, after)
        return results

    def branch(
        self, condition: Value, if_true: Code, if_false: Code | None = None, likely: bool | None = None
    ) -> None:
        after = self.nested()
        arms = [if_true] if if_false is None else [if_true, if_false]
        for arm in arms:
            arm.do(f"br label %{after.first}")
        weights = "" if likely is None else f", !prof !{int(likely)}"
        self.join(
            f"br {condition}, label %{if_true.first}, label %{(if_false or after).first}{weights}",
            *arms,
            after,
        )

    def either(self, condition: Value, arms: tuple[Code, Code], values: Sequence[Value]) -> Value:
        """The first value, made in the first arm, is the likely one."""
        self.branch(condition, *arms, likely=True)
        sources = ", ".join(f"[{value.ref}, %{arm.label}]" for value, arm in zip(values, arms))
        return self.op(f"phi {values[0].type} {sources}", values[0].element, values[0].lanes)

    def repeat(self, head: Code, condition: Value, body: Code) -> None:
        after = self.nested()
        head.do(f"br {condition}, label %{body.first}, label %{after.first}")
        body.do(f"br label %{head.first}{_alignment(body)}")
        self.join(f"br label %{head.first}", head, body, after)

    def switch(self, choice: Value, arms: Sequence[Code]) -> None:
        """Runs the arm that `choice` numbers; the last if there is no such arm."""
        after = self.nested()
        for arm in arms:
            arm.do(f"br label %{after.first}")
        cases = " ".join(f"{choice.element} {n}, label %{arm.first}" for n, arm in enumerate(arms[:-1]))
        self.join(f"switch {choice}, label %{arms[-1].first} [{cases}]", *arms, after)

    def text(self) -> str:
        """The body of the function, of which this is the outermost code."""
        return "\n".join([self.lines[0], *self.frame.prologue, *self.lines[1:]])


def _alignment(body: Code) -> str:
    """Starts an innermost loop on a cache line, so that its speed does not depend on the code before it."""
    return "" if any(line.endswith(_ALIGNED) for line in body.lines) else _ALIGNED


_ALIGNED = ", !llvm.loop !2"
METADATA = """
!0 = !{!"branch_weights", i32 1, i32 1000}
!1 = !{!"branch_weights", i32 1000, i32 1}
!2 = distinct !{!2, !{!"llvm.loop.align", i32 64}}"""
