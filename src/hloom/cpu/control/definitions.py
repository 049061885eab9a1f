"""A program's LLVM functions, and the text of a module that holds some of them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from hloom.backend.artifact import ENTRY
from hloom.backend.code import METADATA
from hloom.records import record

_ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512" "no-builtins"'
_NAME = re.compile(r"@(\w+)")
_OFFSET = re.compile(r"(%\w+) = getelementptr .*?, ptr (%\w+),")
_STORE = re.compile(r"store (?!atomic |volatile )(.*, ptr (%\w+)(?:, align \d+)?)")
MOST_MERGED_STORES = 128


@record
class Definition:
    name: str
    result: str
    parameters: str
    body: str
    needs: frozenset[str]
    """Declarations and helpers, which each module has for itself."""
    is_glue: bool = False
    """Whether it only moves scalars and calls, beside far more work, so that LLVM need not optimize it."""

    @property
    def lines(self) -> int:
        return self.body.count("\n")

    @property
    def head(self) -> str:
        return f"{self.result} @{self.name}({self.parameters}) #0{' noinline optnone' * self.is_glue}"


def with_stores_in_order(body: str) -> str:
    """If there are many, makes stores volatile, since LLVM's search for some to merge or move is quadratic.

    Those to the stack stay as they are, so that it can still be kept in registers.
    """
    if body.count("\nstore ") <= MOST_MERGED_STORES:
        return body
    lines, stack = body.split("\n"), set[str]()
    for n, line in enumerate(lines):
        if " = alloca " in line or ((offset := _OFFSET.match(line)) and offset[2] in stack):
            stack.add(line.partition(" ")[0])
        elif (store := _STORE.fullmatch(line)) and store[2] not in stack:
            lines[n] = f"store volatile {store[1]}"
    return "\n".join(lines)


def module_text(own: Sequence[Definition], known: Mapping[str, Definition]) -> str:
    """Defines `own`, and declares those of `known` that they mention.

    The declarations are not hidden, since the JIT may put two objects out of each other's direct reach.
    """
    mentioned = {name for each in own for name in _NAME.findall(each.body)} - {each.name for each in own}
    linkage = "internal " if ENTRY in known and len(own) == len(known) else "hidden "
    lines = [f"define {linkage * (each.name != ENTRY)}{each.head} {{\n{each.body}\n}}" for each in own]
    lines += [f"declare {known[name].head}" for name in sorted(mentioned) if name in known]
    lines += sorted({line for each in own for line in each.needs})
    return "\n".join([*lines, f"attributes #0 = {{ {_ATTRIBUTES} }}", METADATA, ""])
