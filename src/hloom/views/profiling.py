"""Measured time, kernel by kernel and scope by scope."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from statistics import median
from typing import Any

from hloom.backend.artifact import KernelRecord
from hloom.records import record
from hloom.runtime.executable import Executable
from hloom.views.machine import Speeds
from hloom.views.scopes import Path
from hloom.views.stages import kernel_facts
from hloom.views.text import brief_scope, brief_source, counted, duration, inert, short, table

Facts = dict[str, Any]

_BUDGET = 500_000_000
"""Nanoseconds to measure for, unless the number of runs is given."""
_MOST_RUNS = 100
_SCOPE_DEPTH, _LEAST_SHARE = 3, 0.02
"""Which scopes the text lists."""


@record
class Call:
    start: int
    nanoseconds: float
    kernels: list[tuple[float, float]]
    """Nanoseconds and runs of each."""


def measure(executable: Executable, arrays: Sequence[Any], runs: int | None) -> list[Call]:
    """Calls an executable that has timers, once to warm up, and then `runs` times or for half a second."""
    arguments = executable.check_arguments(arrays)
    executable(*arguments)
    calls: list[Call] = []
    before, began = executable.timings(), time.perf_counter_ns()
    while len(calls) < (runs or _MOST_RUNS):
        start = time.perf_counter_ns()
        executable(*arguments)
        end, after = time.perf_counter_ns(), executable.timings()
        calls.append(
            Call(start - began, end - start, [(a[0] - b[0], a[1] - b[1]) for a, b in zip(after, before)])
        )
        before = after
        if runs is None and end - began > _BUDGET:
            break
    return calls


class Profile:
    """Times are for one call of the program: the median over those that were measured."""

    def __init__(
        self,
        name: str,
        kernels: Sequence[KernelRecord],
        calls: Sequence[Call],
        speeds: Speeds | None,
        devices: int = 1,
    ) -> None:
        self._devices = devices
        self._name, self._kernels, self._calls, self._speeds = name, kernels, calls, speeds

    def as_dict(self) -> Facts:
        """Everything, ready for `json.dumps`, with the slowest kernel first."""
        kernels, scopes = [], Counter[Path]()
        for index, kernel in enumerate(self._kernels):
            nanoseconds = median(call.kernels[index][0] for call in self._calls)
            runs = self._calls[-1].kernels[index][1]
            rate = runs / nanoseconds if nanoseconds else 0
            rates = {"gb_per_second": kernel.bytes * rate, "gflop_per_second": kernel.flops * rate}
            facts: Facts = kernel_facts(kernel) | {"nanoseconds": nanoseconds, "runs": runs} | rates
            kernels.append(facts | self._shares_of_speed(rates))
            for depth in range(len(facts["scope"])):
                scopes[tuple(facts["scope"][: depth + 1])] += round(nanoseconds)
        return {
            "module": self._name,
            "calls": len(self._calls),
            "nanoseconds": median(call.nanoseconds for call in self._calls),
            "machine": self._speeds and asdict(self._speeds),
            "kernels": sorted(kernels, key=lambda kernel: -kernel["nanoseconds"]),
            "scopes": [{"scope": list(path), "nanoseconds": total} for path, total in scopes.most_common()],
        }

    def _shares_of_speed(self, rates: dict[str, float]) -> Facts:
        names = {"of_arithmetic": "gflop_per_second", "of_memory": "gb_per_second"}
        return {
            name: self._speeds and rates[rate] / getattr(self._speeds, rate) for name, rate in names.items()
        }

    def text(self, top: int | None = 20) -> str:
        """The `top` slowest kernels, and the time in each large scope."""
        facts = self.as_dict()
        kernels, inside = facts["kernels"], sum(kernel["nanoseconds"] for kernel in facts["kernels"])
        link, across = ("and", f" of {self._devices} devices") if self._devices > 1 else ("of which", "")
        title = (
            f"{inert(self._name)}: {duration(facts['nanoseconds'])} a call, {link} {duration(inside)} in "
            f"{counted(len(kernels), 'kernel')}{across} (median of {counted(facts['calls'], 'call')})"
        )
        lines = [title, *self.kernel_table(top)]
        times = {tuple(each["scope"]): each["nanoseconds"] for each in facts["scopes"]}
        if len(rows := list(_scope_rows(times, (), inside or 1))) > 1:
            lines += ["", *table((">share", ">time", "scope"), rows)]
        return "\n".join([*lines, *machine_note(self._speeds)])

    def kernel_table(self, top: int | None) -> list[str]:
        kernels = self.as_dict()["kernels"]
        inside = sum(kernel["nanoseconds"] for kernel in kernels) or 1
        rows = [
            (
                f"{kernel['nanoseconds'] / inside:.0%}", duration(kernel["nanoseconds"]),
                f"{kernel['runs']:,.0f}", f"{kernel['gb_per_second']:.2f}",
                f"{kernel['gflop_per_second']:.2f}", _limit(kernel),
                short(kernel["name"], 28), short(kernel["op"], 70), brief_scope(kernel["scope"]),
                brief_source(kernel["line"]).partition(",")[0],
            )
            for kernel in kernels[:top]
        ]  # fmt: skip
        headings = (
            ">share",
            ">time",
            ">runs",
            ">GB/s",
            ">GFLOP/s",
            ">reaches",
            "kernel",
            "main op",
            "scope",
            "line",
        )
        rest = [f"  and {len(kernels) - len(rows):,} more"] if len(kernels) > len(rows) else []
        return [*table(headings, rows), *rest] if rows else []

    def __str__(self) -> str:
        return self.text()

    __repr__ = __str__

    def trace(self) -> Facts:
        """Trace Event JSON, which Perfetto opens.

        Within each call the kernels stand end to end, in program order. All runs of one are one slice.
        """
        events = [{"ph": "M", "pid": 1, "tid": 1, "name": "process_name", "args": {"name": self._name}}]

        def add(name: str, start: float, nanoseconds: float, **facts: Any) -> None:
            span = {"ts": start / 1000, "dur": nanoseconds / 1000}
            events.append({"ph": "X", "pid": 1, "tid": 1, "name": name, **span, "args": facts})

        described = [kernel_facts(kernel) for kernel in self._kernels]
        for number, call in enumerate(self._calls):
            add(self._name, call.start, call.nanoseconds, call=number)
            now = float(call.start)
            for kernel, (nanoseconds, runs) in zip(described, call.kernels):
                if runs:
                    facts = {
                        key: kernel[key] for key in ("op", "scope", "schedule", "sources", "flops", "bytes")
                    }
                    add(kernel["name"], now, nanoseconds, runs=runs, **facts)
                    now += nanoseconds
        return {"traceEvents": events, "displayTimeUnit": "ns"}


def machine_note(speeds: Speeds | None) -> list[str]:
    if speeds is None:
        return []
    arithmetic, memory = f"{speeds.gflop_per_second:,.0f} GFLOP/s", f"{speeds.gb_per_second:,.1f} GB/s"
    return ["", f"Measured on this machine: arithmetic {arithmetic}, memory {memory}."]


def _limit(kernel: Facts) -> str:
    """The roof that a kernel comes nearer to. Data in a cache move faster than memory's roof."""
    arithmetic, memory = kernel["of_arithmetic"], kernel["of_memory"]
    if not arithmetic and not memory:
        return ""
    if arithmetic >= min(memory, 0.5):
        return f"{arithmetic:.0%} arithmetic"
    return f"{memory:.0%} memory" if memory <= 1 else "cache speed"


def _scope_rows(times: dict[Path, float], outer: Path, whole: float) -> Iterator[tuple[str, str, str]]:
    for path, nanoseconds in times.items():
        if path[:-1] == outer and len(path) <= _SCOPE_DEPTH and nanoseconds >= _LEAST_SHARE * whole:
            yield f"{nanoseconds / whole:.0%}", duration(nanoseconds), "  " * len(outer) + short(path[-1], 60)
            yield from _scope_rows(times, path, whole)
