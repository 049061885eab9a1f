"""From a lowered program to machine code: schedules, then LLVM IR, then LLVM's code generator."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from hloom.backend.artifact import ENTRY, Artifact, ExternalCall
from hloom.backend.batches import Batch, Batches
from hloom.backend.constants import Constants
from hloom.backend.items import Item
from hloom.backend.listing import show_items
from hloom.backend.objects import compiled, optimized
from hloom.cpu.control.definitions import Definition, module_text
from hloom.cpu.control.driver import Driver
from hloom.cpu.control.functions import Functions
from hloom.cpu.control.report import report_of
from hloom.cpu.schedule.costs import Machine
from hloom.cpu.target import Target
from hloom.cpu.tiling.stages import Stage
from hloom.cpu.tiling.threading import build_stages
from hloom.loops.printer import show_block
from hloom.loops.program import Program
from hloom.options import Options, thread_count

FIRST_BATCH_LINES, BATCH_LINES = 200, 400
"""So much LLVM IR makes a module of its own, which is compiled while the next is written.

The first is short, so that a small program uses several cores. Longer ones would leave cores idle at the end.
"""
LEAST_GLUE_APART = 100
"""So many lines of glue repay a module of their own, for a code generator that has a third of the passes."""
MOST_RESCHEDULED_LINES = 1500
"""A longer function gets LLVM's level 1, which leaves out a second, quadratic, instruction scheduler."""
MOST_REMEMBERED_BYTES = 8 << 10
_remembered = lru_cache(64)(compiled)
"""Eager ops that differ often come to the same code: a reshape, a squeeze and a copy, say."""


def _in_mode(target: Target, options: Options) -> Target:
    return replace(target, flushes_subnormals=options.flush_subnormals)


def _schedule(program: Program, options: Options, target: Target) -> Iterator[Item[Stage]]:
    footprint = sum(each.bytes for each in {*program.arguments, *program.results})
    return build_stages(program, Machine(target, options.threads, footprint))


def _driver(functions: Functions, options: Options) -> Driver:
    """Writes each kernel as soon as it is scheduled, so that LLVM can begin."""
    items = []
    for item in _schedule(functions.program, options, functions.target):
        functions.define_kernels(item)
        items.append(item)
    return Driver(items, functions, options.profile)


def _whole(driver: Driver) -> tuple[Any, Any]:
    """One optimized module of all the functions, and the target machine for it."""
    driver.emit()
    definitions, machine = driver.functions.definitions, driver.target.machine()
    return optimized(module_text(list(definitions.values()), definitions), machine), machine


class _Modules:
    """Deals functions out to modules by their lengths alone, so the code does not depend on the cores."""

    def __init__(self, target: Target, batches: Batches) -> None:
        self._target, self._batches = target, batches
        self._known: dict[str, Definition] = {}
        self._open, self._glue = list[Definition](), list[Definition]()
        self._lines, self._enough = 0, FIRST_BATCH_LINES

    def take(self, definition: Definition) -> None:
        self._known[definition.name] = definition
        if definition.is_glue:
            self._glue.append(definition)
            return
        is_long_entry = definition.name == ENTRY and min(self._lines, definition.lines) >= FIRST_BATCH_LINES
        if is_long_entry or (self._open and definition.lines > MOST_RESCHEDULED_LINES):
            self._send()
        self._open.append(definition)
        self._lines += definition.lines
        if self._lines >= self._enough and definition.name != ENTRY:
            self._send()

    def close(self) -> None:
        if sum(each.lines for each in self._glue) < LEAST_GLUE_APART:
            self._batches.add_last(self._batch(self._open + self._glue))
            return
        if self._open:
            self._send()
        self._batches.add_last(self._batch(self._glue))

    def _send(self) -> None:
        self._batches.add(self._batch(self._open))
        self._open, self._lines, self._enough = [], 0, BATCH_LINES

    def _batch(self, own: Sequence[Definition]) -> Batch:
        longest = max((each.lines for each in own if not each.is_glue), default=0)
        level = 0 if not longest else 1 if longest > MOST_RESCHEDULED_LINES else 2
        text = module_text(own, self._known)
        return partial(
            _remembered if len(text) <= MOST_REMEMBERED_BYTES else compiled, text, self._target, level
        )


def external_calls(driver: Driver) -> tuple[ExternalCall, ...]:
    calls = (step.call for step in driver.externals)
    return tuple(
        ExternalCall(call.op, operands, results, call.name, call.source) for call, operands, results in calls
    )


def compile_program(program: Program, options: Options, target: Target) -> Artifact:
    with Batches(thread_count()) as batches:
        modules = _Modules(target, batches)
        driver = _driver(Functions(program, _in_mode(target, options), modules.take), options)
        driver.emit()
        modules.close()
        report = report_of(driver)  # while the other threads finish
        objects = batches.objects()
    addresses = driver.addresses
    return Artifact(
        objects, addresses.arena.bytes, bytes(addresses.constants.contents), external_calls(driver), report
    )


def program_ir(
    program: Program, options: Options, target: Target, constants: Constants
) -> tuple[Any, Driver]:
    """The optimized LLVM module of a program that shares its block of constants with others."""
    driver = _driver(Functions(program, _in_mode(target, options)), options)
    driver.addresses.constants = constants
    return _whole(driver)[0], driver


def stage_text(program: Program, options: Options, target: Target, stage: str) -> str:
    if stage == "loops":
        items = list(_schedule(program, options, _in_mode(target, options)))
        return "\n".join(show_items(items, program, _lines))
    code, machine = _whole(_driver(Functions(program, _in_mode(target, options)), options))
    return str(code if stage == "llvm" else machine.emit_assembly(code))


def _lines(stage: Stage, indent: str) -> Iterator[str]:
    tiles = f", tiles of {stage.tile}" if stage.tile else ""
    yield f"{indent}stage of {stage.grains} grains, {stage.tasks} tasks{tiles}:"
    for kernel in stage.kernels:
        name, nest = kernel.step.origin[-1].name, kernel.nest
        yield f"{indent}  kernel {name}, {nest.units} units ({nest.schedule}):"
        yield from show_block(kernel.nest.body, indent + "    ", kernel.home)
