"""The loop IR as text. A value that is used more than once gets a name."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator

from hloom.loops import prim
from hloom.loops.build import number_of
from hloom.loops.functions import walk
from hloom.loops.nodes import Buffer, Expr
from hloom.loops.statements import (
    Append,
    Block,
    Compute,
    EachLane,
    For,
    If,
    Prefetch,
    Read,
    Statement,
    Store,
    Transpose,
    While,
    expressions_of,
    statements_in,
)  # fmt: skip

_SIGNS = {
    prim.ADD: "+", prim.SUB: "-", prim.MUL: "*", prim.DIV: "/", prim.AND: "&", prim.OR: "|", prim.XOR: "^",
    prim.SHL: "<<", prim.SHR: ">>", prim.LT: "<", prim.LE: "<=", prim.EQ: "==", prim.NE: "!=",
}  # fmt: skip
_LONGEST = 70


class Printer:
    def __init__(self, roots: list[Expr], home: Callable[[Buffer], Buffer]) -> None:
        self.home = home
        self.uses = Counter([*roots, *(arg for each in walk(roots) for arg in each.args)])
        self.texts: dict[Expr, str] = {}
        self.names: Counter[str] = Counter()
        self.definitions: list[str] = []

    def _name(self, stem: str) -> str:
        self.names[stem] += 1
        return stem if self.names[stem] == 1 else f"{stem}_{self.names[stem]}"

    def __call__(self, root: Expr) -> str:
        for each in walk([root]):
            if each not in self.texts:
                text = self._spell(each, [self.texts[arg] for arg in each.args])
                if (
                    each.args
                    and each.op not in (prim.RESULT, prim.ASSUME)
                    and (self.uses[each] > 1 or len(text) > _LONGEST)
                ):
                    name = self._name("t")
                    self.definitions.append(f"{name} = {text}")
                    text = name
                self.texts[each] = text
        return self.texts[root]

    def _spell(self, node: Expr, args: list[str]) -> str:
        op = node.op
        if op is prim.CONST:
            return f"{number_of(node):.8g}" if node.type.is_float else str(node.number)
        if op is prim.VAR:
            return self._name(node.name)
        if op is prim.LOAD:
            return f"{self.home(node.buffer)}[{args[0]}]"
        if op is prim.SUM:
            terms = [
                arg if factor == 1 else f"{factor}*{arg}" for arg, factor in zip(args, node.coefficients)
            ]
            return f"({' + '.join(terms + [str(node.offset)] * bool(node.offset))})".replace("+ -", "- ")
        if op in (prim.FLOORDIV, prim.FLOORMOD):
            return f"({args[0]} {'//' if op is prim.FLOORDIV else '%'} {node.divisor})"
        if op in _SIGNS:
            return f"({args[0]} {_SIGNS[op]} {args[1]})"
        if op in (prim.RESULT, prim.ASSUME):
            return (
                f"{args[0]}.{node.which}" if op is prim.RESULT and len(node.args[0].initial) > 1 else args[0]
            )
        if op is prim.FOLD:
            over = ", ".join(f"{self(each)} < {each.hi + 1}" for each in node.folding.variables)
            lanes = f" in {node.folding.lanes} lanes" * (node.folding.lanes > 1)
            count = len(node.initial)
            how = node.folding.combiner.function.results[0].op.text
            return (
                f"fold {how} from {', '.join(args[:count])} over {over}{lanes} of {', '.join(args[count:])}"
            )
        if op is prim.PREFETCH:
            return f"prefetching({args[0]}, {self.home(node.buffer)}[{args[1]}])"
        name = node.type.text if op is prim.CAST else node.name if op is prim.SHORTCUT else op.text
        return f"{name}({', '.join(args)})"

    def block(self, block: Block, indent: str) -> Iterator[str]:
        for statement in block:
            if isinstance(statement, While):
                yield f"{indent}loop:"
                yield from self.block(statement.head, indent + "  ")
            yield from self.defined(self.line(statement), indent)
            if isinstance(statement, For | While | If | EachLane):
                yield from self.block(statement.body, indent + "  ")
            if isinstance(statement, If) and statement.otherwise:
                yield f"{indent}else:"
                yield from self.block(statement.otherwise, indent + "  ")

    def defined(self, line: str, indent: str) -> list[str]:
        """A line, after those that define the names that it is the first to use."""
        lines, self.definitions = [*self.definitions, line], []
        return [indent + each for each in lines]

    def line(self, s: Statement) -> str:
        match s:
            case Store():
                target = f"{'bypassing ' * s.bypasses}{self.home(s.buffer)}[{self(s.position)}]"
                return f"{target} = {self(s.value)}"
            case Read():
                return f"{self(s.variable)} = read {self.home(s.buffer)}[{self(s.position)}]"
            case Compute():
                return f"compute {self(s.value)}"
            case Prefetch():
                return f"prefetch {self.home(s.buffer)}[{self(s.position)}]"
            case For():
                lanes = f", {s.lanes} lanes at a time" * (s.lanes > 1)
                return f"for {self(s.variable)} from {self(s.start)} below {self(s.stop)}{lanes}:"
            case While() | If():
                return f"{type(s).__name__.lower()} {self(s.condition)}:"
            case EachLane():
                bound = ", ".join(
                    f"{self(name)} = {self(value)}" for name, value in zip(s.variables, s.values)
                )
                return f"for each lane where {self(s.condition)}, with {bound}:"
            case Transpose():
                return f"transpose {s.buffer}"
            case Append():
                return f"append {self(s.value)} to {s.buffer} where {self(s.condition)}"


def show(value: Expr) -> str:
    printer = Printer([value], lambda buffer: buffer)
    text = printer(value)
    return "; ".join([*printer.definitions, text])


def show_block(block: Block, indent: str, home: Callable[[Buffer], Buffer]) -> Iterator[str]:
    roots = [each for statement in statements_in(block) for each in expressions_of(statement)]
    return Printer(roots, home).block(block, indent)
