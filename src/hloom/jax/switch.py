"""The switch: hloom compiles every program that JAX would run on the CPU.

JAX traces and lowers as ever. Where it would hand a module to XLA, hloom compiles the module, and XLA gets a
stub with the same signature, which holds one FFI call. The platform stays `cpu`, so LAPACK's lowerings,
donation, callbacks and libraries that ask for the platform's name go on as before.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from hloom.errors import FallbackWarning, InvalidError, UnsupportedError
from hloom.formats.stablehlo.values import main_function
from hloom.jax import answers, calls, hooks, processes, rules, stubs, tracing
from hloom.jax.constants import copy_of, without_large_constants
from hloom.jax.specialization import Specialization
from hloom.jax.versions import expecting_tested_jax
from hloom.options import Options
from hloom.runtime.donation import pair_donations

_ADDRESSES_DEVICES = re.compile(
    r"sdy\.manual_computation|stablehlo\.(all_|collective_|reduce_scatter|partition_id|replica_id)"
)
specialize: Callable[[tracing.Lowering, Options, str], Specialization] = Specialization
"""Makes each program for one device. A script's profiler puts its own here."""


def install() -> None:
    """Has hloom compile every program that JAX runs on the CPU from now on, as `JAX_PLATFORMS=hloom` does.

    It clears JAX's caches, which hold what XLA has compiled so far.
    """
    if not rules.inlines_calls:
        turn_on()
        jax.clear_caches()  # type: ignore[no-untyped-call]


def turn_on() -> None:
    """Starts no back end of JAX's, so a plugin may call it."""
    if not rules.inlines_calls:
        with expecting_tested_jax():
            hooks.intercept_serialization(_recipe)
            for primitive, rule in tracing.PORTABLE:
                hooks.prefer_on_cpu(primitive, rule)
        rules.inlines_calls = True
        _keep_freed_pages()


def _keep_freed_pages() -> None:
    """glibc returns freed memory to the system until it has seen a larger block freed, of up to 32 MB.

    Until then a result may lie on fresh pages at every call, whose faults take longer than most kernels.
    """
    np.empty(31 << 20, np.uint8)


def _compile(request: hooks.Compilation, by_xla: Callable[[], Any]) -> Any:
    if not request.runs_on_cpu:
        return by_xla()
    if not request.devices.is_fully_addressable and any(
        isinstance(x, Specialization) for x in request.callbacks
    ):
        processes.check_compilation(request)
    match request.callbacks:
        case [Specialization() as program] if stubs.only_call(request.module):
            return stubs.load(request, copy_of(request.module), program)
    for called in request.callbacks:
        if isinstance(called, Specialization):
            called.load()
    if not rules.inlines_calls:
        return by_xla()
    try:
        return _by_hloom(request)
    except (InvalidError, UnsupportedError) as error:
        refusal = str(error)
    executable = by_xla()  # if XLA refuses it too, its error is the one that the caller expects
    name = request.module.operation.attributes["sym_name"].value
    warnings.warn(FallbackWarning(f"XLA runs {name}, which hloom refused: {refusal}"), stacklevel=2)
    return executable


hooks.intercept_compilation(_compile)
answers.take_questions()


def _by_hloom(request: hooks.Compilation) -> Any:
    # JAX keeps an executable for as long as its module lives, so the executable must not hold that module.
    request = replace(request, module=copy_of(request.module))
    program, call = _program_for(request)
    program.request = request
    return stubs.load(request, stubs.stub_of(request.module, program, call), program)


def _recipe(executable: Any) -> tuple[Any, ...] | None:
    """A stub means nothing in another process, so the program is serialized, and compiled when loaded."""
    program = stubs.program_behind(executable)
    return (_by_hloom, (program.request,)) if program and program.request else None


def _program_for(request: hooks.Compilation) -> tuple[Specialization, stubs.Call]:
    if not request.devices.is_fully_addressable:
        processes.check_compilation(request)
    module, bound, text = without_large_constants(request.module)
    lowering = tracing.Lowering(module, (), "has_side_effect = true" in text, 0, bound, request.callbacks, [])
    options = Options(flush_subnormals=hooks.flushes_subnormals(), masks_select=True)
    options = replace(options, donated=_donations(main_function(request.module)))
    if len(request.devices) == 1 and not _ADDRESSES_DEVICES.search(text):
        return specialize(lowering, options, text), calls.call_handler
    from hloom.jax import sharded

    return sharded.whole_program(lowering, options, request.open_results), sharded.call_in_manual_region


def _donations(main: Any) -> tuple[tuple[int, int], ...]:
    """JAX pairs a donated argument with a result, or leaves that to the compiler."""
    signature = main.attributes["function_type"].value
    attributes: Sequence[Any] = list(main.attributes.get("arg_attrs", ()))
    paired = {a["tf.aliasing_output"].value: n for n, a in enumerate(attributes) if "tf.aliasing_output" in a}
    donors = {n: signature.inputs[n] for n, a in enumerate(attributes) if "jax.buffer_donor" in a}
    free = {n: type for n, type in enumerate(signature.results) if n not in paired}
    return (*((argument, result) for result, argument in paired.items()), *pair_donations(donors, free))
