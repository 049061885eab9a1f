"""What a caller can ask of the compiler, and the only place that reads the environment."""

from __future__ import annotations

import os
from dataclasses import field
from typing import Literal

import platformdirs

from hloom.errors import InvalidError
from hloom.limits import core_limit
from hloom.records import record

MAX_THREADS = 1024


def thread_count(sharers: int = 1) -> int:
    """`HLOOM_NUM_THREADS`, or this process's share of the cores that it may use."""
    text = os.environ.get("HLOOM_NUM_THREADS")
    if not text:
        return max(min(core_limit(), MAX_THREADS) // sharers, 1)
    if not text.isdecimal() or not 1 <= int(text) <= MAX_THREADS:
        raise InvalidError(f"HLOOM_NUM_THREADS is {text!r}, but must be a number from 1 to {MAX_THREADS}")
    return int(text)


def rank_timeout() -> int:
    """The seconds for which an MPI rank may be silent; 0 for no limit."""
    text = os.environ.get("HLOOM_RANK_TIMEOUT") or "300"
    if not text.isdecimal():
        raise InvalidError(f"HLOOM_RANK_TIMEOUT is {text!r}, but must be a whole number of seconds")
    return int(text)


def uses_cache() -> bool:
    text = os.environ.get("HLOOM_CACHE") or "1"
    if text not in ("0", "1"):
        raise InvalidError(f"HLOOM_CACHE is {text!r}, but must be 0 or 1")
    return text == "1"


def cache_folder() -> str:
    return os.environ.get("HLOOM_CACHE_DIR") or platformdirs.user_cache_dir("hloom")


@record
class Options:
    """Everything besides the program and the target that decides what code is made."""

    threads: int = field(default_factory=thread_count)
    flush_subnormals: bool = False
    masks_select: bool = False
    """Whether a product with a converted boolean is a select, which gives 0 even for NaN, as under XLA."""
    scatter_drops: Literal["window", "element"] = "window"
    """What a scatter drops of a window that is partly out of range: XLA's rule or the specification's."""
    check_bounds: bool | Literal["reads"] = False
    donated: tuple[tuple[int, int], ...] = ()
    """(argument, result) pairs, by flat position, for which the caller passes one and the same buffer."""
    profile: bool = False
    own_lapack: tuple[str, ...] = ()
    """The LAPACK targets that the user has registered, which must therefore stay calls."""
