"""JAX's side of the views: a function and its arguments as a module, and the programs of a whole script."""

from __future__ import annotations

import ctypes
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

import jax
import numpy as np

from hloom.formats.stablehlo.reader import read_mlir
from hloom.ir import Module
from hloom.jax import handler, hooks, rules, switch, tracing
from hloom.jax.specialization import Specialization, callback_external
from hloom.options import Options
from hloom.records import record
from hloom.runtime.calls.externals import Supplier, function_address
from hloom.runtime.executable import Executable
from hloom.views.session import Usage

_RUN = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)


@record
class Traced:
    module: Module
    arrays: list[Any]
    """For each parameter. None stands where only a shape was given."""
    options: dict[str, Any]
    """Those that `hloom.jit` compiles with."""
    callbacks: Supplier


def trace(function: Callable[..., Any], arguments: Sequence[Any]) -> Traced:
    """Arrays become parameters. Other leaves stay as they are, so they may be static ones."""
    name = getattr(function, "__name__", type(function).__name__)
    if hasattr(function, "lower"):
        function = getattr(function, "__wrapped__", function)
    named, tree = jax.tree.flatten_with_path(tuple(arguments))
    places = [n for n, (_, leaf) in enumerate(named) if hasattr(leaf, "shape") and hasattr(leaf, "dtype")]

    def on_arrays(*arrays: Any) -> Any:
        given = dict(zip(places, arrays))
        return function(*jax.tree.unflatten(tree, (given.get(n, leaf) for n, (_, leaf) in enumerate(named))))

    leaves = [named[n][1] for n in places]
    lowering = rules.lower_for_viewing(f"jit({name})", jax.jit(on_arrays).trace(*leaves).lojax.jaxpr)
    module = read_mlir(lowering.module)
    arrays: list[Any] = [
        lowering.bound.get(n, np.empty(0, bool)) for n in range(len(module.entry.parameters))
    ]
    for position, (n, leaf) in enumerate(zip(places, leaves), lowering.first_argument):
        arrays[position] = None if isinstance(leaf, jax.ShapeDtypeStruct) else tracing.snapshot(leaf)
        words = re.findall(r"\w+", jax.tree_util.keystr(named[n][0]), re.ASCII)
        module.entry.parameters[position].name = "arg" + "_".join(words)
    options = {"flush_subnormals": hooks.flushes_subnormals(), "masks_select": True}
    return Traced(module, arrays, options, partial(callback_external, lowering.callbacks))


def watch() -> list[Usage]:
    """Turns the switch on, with timers. Gives a list that grows by each program for one device."""
    programs: list[Usage] = []
    switch.specialize = partial(_Watched, programs)
    switch.install()
    return programs


def wait() -> None:
    """For the calls that JAX has begun but not ended."""
    for array in cast(Any, jax).live_arrays():
        with suppress(*handler.XLA_ERRORS):  # a failure that the script did not ask about
            array.block_until_ready()


class _Watched(Specialization):
    """XLA reaches the program by way of a Python function, which counts and times the calls."""

    def __init__(
        self, programs: list[Usage], lowering: tracing.Lowering, options: Options, text: str
    ) -> None:
        self._began, self._programs = time.perf_counter_ns(), programs
        super().__init__(lowering, replace(options, profile=True), text)

    def _connect(self, executable: Executable) -> None:
        signature, (address, handle) = executable.signature, executable.native
        name = self._lowering.module.operation.attributes["sym_name"].value
        usage, run = Usage(name, executable, time.perf_counter_ns() - self._began), _RUN(address)

        def timed(*tables: int) -> int:
            start = time.perf_counter_ns()
            status: int = run(*tables)
            usage.calls, usage.running = usage.calls + 1, usage.running + time.perf_counter_ns() - start
            return status

        self._timed = _RUN(timed)
        counts = len(signature.arguments), len(signature.results)
        self.record.point_at(function_address(self._timed), handle, *counts, self._lowering.bound)
        self._programs.append(usage)
