"""The roofs of a roofline model: how fast hloom's own best kernels compute and read on this machine."""

from __future__ import annotations

from functools import cache

import numpy as np

from hloom.builder import Builder
from hloom.compiler import compile
from hloom.ir import Instruction
from hloom.records import record

_SIDES = {"cpu": 384, "cuda": 4096}
"""Of the matrices whose product keeps a back end busy. An emulator's speed says nothing."""
_ELEMENTS = 1 << 25
"""More floats than a cache holds."""


@record
class Speeds:
    gflop_per_second: float
    """Of a product in `f32`."""
    gb_per_second: float
    """Of a sum."""


@cache
def speeds(backend: str, threads: int | None) -> Speeds | None:
    if backend not in _SIDES:
        return None

    def least_time(builder: Builder, result: Instruction, runs: int) -> int:
        run = compile(builder.build(result), backend, threads=threads, profile=True)
        arguments, totals = [np.ones(shape.dims, np.float32) for shape in run.signature.arguments], [0]
        for _ in range(runs):
            run(*arguments)
            totals.append(sum(nanoseconds for nanoseconds, _ in run.timings()))
        return max(int(np.diff(totals).min()), 1)

    side, a, b = _SIDES[backend], Builder("arithmetic"), Builder("memory")
    product = a.dot(*(a.parameter(f"f32[{side},{side}]") for _ in range(2)))
    total = b.reduce(b.parameter(f"f32[{_ELEMENTS}]"), 0, [0], "add")
    return Speeds(2 * side**3 / least_time(a, product, 40), 4 * _ELEMENTS / least_time(b, total, 4))
