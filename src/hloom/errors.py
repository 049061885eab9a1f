"""What can go wrong, and where."""

from __future__ import annotations

import re
from dataclasses import field

from hloom.records import record

_CONTROL = re.compile("[\\x00-\\x08\\x0b-\\x1f\\x7f-\\x9f\\ud800-\\udfff]")


@record(slots=True)
class Place:
    """A position in the text of a program. `line` and `column` count from 1."""

    file: str
    line: int
    column: int = 1
    text: str = ""


@record(slots=True)
class Source:
    """The line of the user's own code that an instruction came from."""

    file: str
    line: int
    function: str = ""
    op_name: str = field(default="", compare=False, repr=False)
    """The framework's path to the op, such as `jit(step)/jvp(Model)/Dense_0/dot_general`."""
    caller: Source | None = field(default=None, compare=False, repr=False)
    """For a line in a library, the nearest one on the stack that is not."""

    @property
    def is_in_library(self) -> bool:
        return "site-packages" in self.file or "dist-packages" in self.file

    def within(self, call: Source | None) -> Source:
        """For a function's op, once `call` is inlined. JAX names such an op from the function's start."""
        if not call or not call.op_name or self.op_name.startswith(call.op_name.partition("/")[0] + "/"):
            return self
        caller = (call.caller or call) if self.is_in_library else None
        return Source(self.file, self.line, self.function, f"{call.op_name}/{self.op_name}", caller)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" + (f", in {self.function}" if self.function else "")


class Error(Exception):
    """The base of every failure that hloom reports."""

    def __init__(self, message: str, place: Place | None = None, source: Source | None = None) -> None:
        super().__init__(message)
        self.message, self.place, self.source = message, place, source

    def __str__(self) -> str:
        place, lines = self.place, [self.message]
        if place:
            lines = [f"{place.file}:{place.line}:{place.column}: {self.message}"]
            if place.text:
                lines.append(f"{place.line:5} | {place.text[:120]}{'...' * (len(place.text) > 120)}")
        if self.source:
            lines.append(f"      from {self.source}")
        # A program's names and metadata must not reach a terminal as commands to it.
        return _CONTROL.sub(lambda found: repr(found[0])[1:-1], "\n".join(lines))


class InvalidError(Error):
    """The program or its input is wrong."""


class UnsupportedError(Error):
    """The program is valid, but hloom cannot do what is asked of it."""


class InternalError(Error):
    """A bug in hloom."""


class FallbackWarning(UserWarning):
    """Under the switch, hloom refused a program and left it to XLA."""
