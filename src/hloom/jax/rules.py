"""How a call of a `hloom.jit` function is lowered inside an XLA program.

A bare FFI call has no derivative, so the function must stay a primitive that carries its jaxpr until it is
lowered. JAX's own `jit` primitive is just that, with rules for differentiation, batching, rematerialization,
mutable arrays and `checkify`, and each of them hands the call's name on to the calls that it makes. So a mark
in the name is all that hloom adds: whatever JAX derives from a marked call is marked, and is lowered here.
Unmarked calls go to JAX's rule untouched.
"""

from __future__ import annotations

import pkgutil
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import jax
from jax.interpreters import mlir

from hloom.errors import InvalidError, UnsupportedError
from hloom.formats import jaxprs
from hloom.formats.jaxlib import ir
from hloom.jax import calls, contexts, hooks, intended, tracing
from hloom.jax.hooks import jit_p
from hloom.jax.specialization import CALLBACK_TARGETS, Specialization
from hloom.jax.stubs import Call
from hloom.options import Options
from hloom.runtime.donation import pair_donations

_MARKS: dict[bool | str, str] = {False: "hloom", "reads": "hloom_check_reads", True: "hloom_check_bounds"}
_CHECKS: dict[str, Any] = {mark: checks for checks, mark in _MARKS.items()}
inlines_calls = False
"""Whether the switch is on, so that hloom compiles whatever stands around a call too."""
_programs: weakref.WeakValueDictionary[Hashable, Specialization] = weakref.WeakValueDictionary()


def mark(name: str, check_bounds: object) -> str:
    """The name that makes hloom compile a `jit` call."""
    if not isinstance(check_bounds, bool | str) or check_bounds not in _MARKS:
        raise InvalidError(f"check_bounds is {check_bounds!r}, but must be True, False or 'reads'")
    if check_bounds:
        intended.note_clipped_reads()
    return f"{_MARKS[check_bounds]}:{name}"


def _checks_of(name: str) -> Any:
    """The `check_bounds` that a marked name stands for; None for any other name."""
    prefix, colon, _ = name.partition(":")
    return _CHECKS.get(prefix) if colon else None


def _lower_jit(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    # An exported program must stand without this process, so it keeps its StableHLO.
    checks = _checks_of(params["name"])
    if checks is None or ctx.module_context.lowering_parameters.for_export:
        return _jax_rule(ctx, *operands, **params)
    if inlines_calls and not checks and tuple(ctx.module_context.platforms) == ("cpu",):
        return _jax_rule(ctx, *operands, **params)
    program, results = _lower_call(ctx, operands, params)
    # A call on its own is loaded when JAX compiles it, while XLA compiles the stub.
    if type(program) is not Specialization or not _stands_in_main():
        program.load()
    return results


def _stands_in_main() -> bool:
    """As the marked call of a function that was called directly does. Within a trace it is in a callee."""
    name = ir.InsertionPoint.current.block.owner.attributes.get("sym_name")
    return name is not None and bool(name.value == "main")


def _lower_call(
    ctx: mlir.LoweringRuleContext, operands: Sequence[Any], params: dict[str, Any]
) -> tuple[Specialization, Any]:
    name, jaxpr, options = _parts_of(ctx, params)
    program: Specialization
    call: Call
    on_gpu = tuple(ctx.module_context.platforms) == ("cuda",)
    if jaxprs.device_count(ctx.module_context.axis_context) > 1:
        if on_gpu:
            raise UnsupportedError(f"hloom.jit runs on one GPU, but {name} is sharded over several")
        from hloom.jax import sharded

        lower = partial(_lower, name, jaxpr, options)
        program, call = sharded.program_of_call(ctx, operands, params, options, lower)
    else:
        program, call = _program(name, jaxpr, options, _assigned(ctx), on_gpu), calls.call_handler
    return program, _emit(ctx, program, operands, call)


_jax_rule = jaxprs.portable_rule(jit_p)
hooks.replace_portable_rule(jit_p, _lower_jit)


def lower_without_compiling(traced: jax.stages.Traced) -> tuple[jax.stages.Lowered, Specialization]:
    """The XLA program that calls a function, and hloom's program, which must be loaded before that runs."""
    found: list[Specialization] = []

    def rule(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        program, results = _lower_call(ctx, operands, params)
        found.append(program)
        return results

    lowered = hooks.lower_with_rules(traced, ((jit_p, rule),))
    if not found:  # JAX drops a call that has neither results nor effects
        found.append(_program("nothing", jax.make_jaxpr(lambda: ())(), Options()))
    return lowered, found.pop()


def _parts_of(ctx: mlir.LoweringRuleContext, params: dict[str, Any]) -> tuple[str, Any, Options]:
    name, jaxpr = params["name"].partition(":")[2], params["jaxpr"]
    if tuple(ctx.module_context.platforms) not in (("cpu",), ("cuda",)):
        platforms = ", ".join(ctx.module_context.platforms)
        raise UnsupportedError(f"hloom.jit runs on cpu or cuda, but {name} is being compiled for {platforms}")
    options = Options(
        flush_subnormals=hooks.flushes_subnormals(),
        masks_select=True,
        check_bounds=_checks_of(params["name"]),
        donated=_donations(params["donated_invars"], jaxpr),
    )
    return name, jaxpr, options


def _lower(
    name: str, jaxpr: Any, options: Options, devices: jaxprs.Devices | None = None, assigned: Any = None
) -> tracing.Lowering:
    def own_rule(nested_name: str) -> Callable[..., Any] | None:
        # Inlined, a function that asks for more checks than its caller would lose them.
        strictness = list(_MARKS).index
        stricter = strictness(_checks_of(nested_name) or False) > strictness(options.check_bounds)
        return _lower_as_callback if stricter else None

    checks = bool(options.check_bounds)
    with contexts.lowering_in(ir.Context.current):  # that of the XLA program around the call, if there is one
        return tracing.lower(name, jaxpr, _jax_rule, own_rule, devices, checks, assigned)


def _assigned(ctx: mlir.LoweringRuleContext) -> Any:
    """The devices, which JAX names only for programs that ask, as a callback with a sharding does."""
    return getattr(ctx.module_context.axis_context, "device_assignment", None)


def lower_for_viewing(name: str, jaxpr: Any) -> tracing.Lowering:
    return _lower(name, jaxpr, Options())


def _program(
    name: str, jaxpr: Any, options: Options, assigned: Any = None, on_gpu: bool = False
) -> Specialization:
    key = jaxpr, options, assigned, on_gpu
    program = _programs.get(key)
    if program is None:
        kind = pkgutil.resolve_name("hloom.jax.gpu:GpuSpecialization") if on_gpu else Specialization
        program = _programs[key] = kind(_lower(name, jaxpr, options, assigned=assigned), options)
    return program


def _lower_as_callback(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    program = _program(*_parts_of(ctx, params | {"donated_invars": [False] * len(operands)}), _assigned(ctx))
    index = len(ctx.module_context.host_callbacks)
    return _emit(ctx, program, operands, partial(calls.ffi_call, target=CALLBACK_TARGETS[0], index=index))


def _donations(donated: Sequence[bool], jaxpr: Any) -> tuple[tuple[int, int], ...]:
    def type_of(aval: Any) -> Hashable:
        return getattr(aval, "shape", None), getattr(aval, "dtype", None)

    donors = {n: type_of(aval) for n, aval in enumerate(jaxpr.in_avals) if donated[n]}
    return pair_donations(donors, dict(enumerate(map(type_of, jaxpr.out_avals))))


def _emit(ctx: mlir.LoweringRuleContext, program: Specialization, operands: Sequence[Any], call: Call) -> Any:
    """The call, with a token in front for each ordered effect."""
    effects = program.ordered_effects
    tokens: list[Any] = [*map(ctx.tokens_in.get, effects)]
    types = [*(token.type for token in tokens), *(hooks.ir_type(ctx, aval) for aval in ctx.avals_out)]
    # XLA's executable owns its host callbacks, also while it runs, so the program outlives every call that
    # holds its ticket. JAX's persistent cache is safe too: the ticket is part of its key.
    ctx.module_context.add_host_callback(program)
    results = call(program, [*tokens, *operands], types)
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet(dict(zip(effects, results)))))
    return results[len(effects) :]
