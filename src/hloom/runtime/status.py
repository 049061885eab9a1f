"""What a native call returns. An exception cannot cross native code, so it waits here under a number."""

from __future__ import annotations

import itertools
import traceback

from hloom.errors import Error, InternalError, UnsupportedError

OUT_OF_MEMORY = 1
WRONG_PROCESSOR = 2
ABANDONED = 3

NUMBERS = itertools.cycle(range(256, 256 + 1024))
"""They go round, so errors that nobody collects do not pile up."""
WAITING: dict[int, BaseException] = {}
"""Native code, too, puts exceptions here."""


def error_of(status: int) -> BaseException:
    """The exception behind a non-zero status. It can be collected once."""
    if status == OUT_OF_MEMORY:
        return UnsupportedError("there is not enough memory for the program's temporary buffers")
    if status == ABANDONED:
        return Error("another device failed")
    error = WAITING.pop(status, None)
    if error is None:
        return InternalError(f"the program ended with the unknown status {status}")
    traceback.clear_frames(error.__traceback__)  # their locals are views of buffers that are gone
    return error
