"""From an optimized module to steps over buffers, each of which is written once.

Whatever is to be updated in place is first copied to a buffer of its own. Copy coalescing then removes every
copy that it can prove needless, so nothing here has to reason about aliasing.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Literal

from hloom import limits, ops
from hloom.analysis import counters
from hloom.analysis.tapes import unread_tapes
from hloom.errors import UnsupportedError
from hloom.ir import Computation, Instruction, Module, Parameter, Shape
from hloom.loops.build import cast
from hloom.loops.index import strides_of
from hloom.loops.nodes import BOOL, Buffer, Type
from hloom.loops.passes.fourier.expansion import expand_transforms
from hloom.loops.passes.fourier.fusion import fuse_into_transforms
from hloom.loops.passes.precomputation import compute_ahead
from hloom.loops.program import Control, Loop, Map, Program, Step, Switch, steps_in
from hloom.lower.barriers import barriers_as_order, is_barrier
from hloom.lower.combiners import combiner_of
from hloom.lower.fractions import shorten_logarithms
from hloom.lower.fusion.order import ordered
from hloom.lower.fusion.planner import plan_fusion
from hloom.lower.fusion.sizes import size_of
from hloom.lower.kernels import OWN_STEPS, Kernels
from hloom.lower.multiply_adds import fuse_multiply_adds, terms_of_sums
from hloom.lower.policy import Policy
from hloom.lower.rules.elements import has_rule
from hloom.lower.storage import storage_type
from hloom.lower.values import Combiners, Stored, Values, constant_buffer, new_buffer
from hloom.options import Options
from hloom.passes.expand.linalg.expansion import expand_linear_algebra

_FRAMES_AN_OP = 7


def lower(module: Module, options: Options, policy: Policy) -> Program:
    limits.allow_frames(_FRAMES_AN_OP * policy.most_depth)  # fusion is a call
    if policy.has_fma:
        module = shorten_logarithms(fuse_multiply_adds(module, options), options)
    module = expand_linear_algebra(module, options, policy.linear_algebra, policy.has_fma)

    def edge(kind: Literal["argument", "result"], shapes: list[Shape]) -> list[Buffer]:
        return [
            Buffer(f"{kind}{n}", storage_type(s.type), s.size, kind, position=n) for n, s in enumerate(shapes)
        ]

    module = barriers_as_order(module)
    arguments, results = edge("argument", module.argument_shapes), edge("result", module.result_shapes)
    entry = _Lowering(module.entry, options, cache(combiner_of), policy)
    inputs = list(arguments)
    for argument, result in options.donated:
        parameter, donated = module.entry.parameters[argument], results[result]
        if (donated.type, donated.size) != (inputs[argument].type, inputs[argument].size):
            raise parameter.error(
                UnsupportedError, f"cannot be donated to result {result}, of another type or size"
            )
        arguments[argument] = donated
        inputs[argument] = new_buffer(parameter.name, parameter.shape, "donated")
        entry.kernels.copy(
            donated, inputs[argument], "the donated argument is read after its result is written", parameter
        )
    for parameter, buffer in zip(module.entry.parameters, inputs):
        entry.values.bind(parameter, [buffer])
    steps = entry.run_into(results, "a result needs a buffer of its own")
    readers = Counter(buffer for step in steps_in(steps) for buffer in (*step.reads, *step.updates))
    steps = fuse_into_transforms(_pruned(steps, readers), readers)
    return Program(steps if policy.schedules_transforms else expand_transforms(steps), arguments, results)


def _pruned(steps: list[Step], readers: Counter[Buffer]) -> list[Step]:
    """Without the stores that nothing reads, from the last to the first."""
    kept = []
    for step in reversed(steps):
        if isinstance(step, Control):
            step.blocks = [_pruned(block, readers) for block in step.blocks]
        elif isinstance(step, Map):
            stores = tuple(each for each in step.stores if readers[each.buffer])
            if len(stores) < len(step.stores):
                readers.subtract(step.reads)
                step = replace(step, stores=stores)
                readers.update(step.reads)
            if not stores:
                continue
        kept.append(step)
    return kept[::-1]


class _Lowering:
    """Lowers one computation, and those of its loops and branches."""

    def __init__(
        self, computation: Computation, options: Options, combiners: Combiners, policy: Policy
    ) -> None:
        self.computation, self.options, self.combiners, self.policy = computation, options, combiners, policy
        self.values = Values(combiners, policy, options.scatter_drops == "element")
        users = computation.users()
        self.order = ordered(computation, users, policy)
        self.values.terms = terms_of_sums(self.order, users) if policy.has_fma else set()
        self.kernels = Kernels(self.values, plan_fusion(self.order, users, combiners, policy), users, policy)

    def run(self) -> None:
        values, placement, held = self.values, self.kernels.placement, 0
        fences: set[int] = set()
        hosted = set(itertools.chain.from_iterable(placement.also_stores.values()))
        for instruction in self.order:
            op = instruction.op
            if instruction in values.homes or isinstance(op, Parameter | ops.Tuple | ops.AfterAll):
                continue
            if isinstance(op, ops.GetTupleElement) and instruction.operands[0] in values.homes:
                values.homes[instruction] = [values.homes[instruction.operands[0]][op.index]]
            elif isinstance(op, ops.Constant):
                values.bind(instruction, [constant_buffer(instruction)])
            elif instruction in placement.small:
                if held > self.policy.block_elements:
                    values.close_block()
                held = size_of(instruction) + (held if values.block else 0)
                values.hold(instruction)
            elif is_barrier(instruction):
                if not placement.small.issuperset(instruction.operands):  # scalar code may stay in one block
                    fences.add(len(values.steps))
            elif isinstance(op, ops.While):
                self._while(instruction)
            elif isinstance(op, ops.Conditional):
                self._conditional(instruction)
            elif step := OWN_STEPS.get(type(op)):
                if instruction not in placement.chained:
                    step(self.kernels, instruction)
            elif instruction in placement.stored and instruction not in hosted:
                self.kernels.store(instruction)
            elif not has_rule(op):
                raise instruction.error(UnsupportedError, "hloom cannot run this op")
        for first in fences - {len(values.steps)}:
            values.steps[first].after_barrier = True

    def run_into(self, targets: Sequence[Buffer | None], reason: str) -> list[Step]:
        """The computation's steps, ending with its results in the targets, as if all were set at once."""
        self.run()
        root = self.computation.root
        wanted = [(value, target) for value, target in zip(root.operands, targets) if target and target.size]
        sources = [self.kernels.buffer_of(value) for value, _ in wanted]
        overwritten = {target for _, target in wanted}
        for n, (value, _) in enumerate(wanted):
            if sources[n] in overwritten:
                spare = new_buffer(value.name, value.shape, "the loop's state is permuted")
                self.kernels.copy(sources[n], spare, spare.reason, value)
                sources[n] = spare
        for source, (value, target) in zip(sources, wanted):
            self.kernels.copy(source, target, reason, value)
        return self.values.steps

    def _nested(self, computation: Computation, state: Sequence[Stored]) -> _Lowering:
        inner = _Lowering(computation, self.options, self.combiners, self.policy)
        inner.values.homes[computation.parameters[0]] = state
        return inner

    def _handed_on(self, value: Instruction) -> Stored:
        """For a branch to read, with what is known of its range."""
        home = self.values.homes.get(value, [None])[0]
        return Stored(
            self.kernels.buffer_of(value),
            strides_of(value.shape.dims),
            home.bounds if isinstance(home, Stored) else None,
        )

    def _while(self, instruction: Instruction) -> None:
        op, initial = instruction.op, instruction.operands[0].operands
        assert isinstance(op, ops.While)
        kept, blank = counters.unchanged_state(op.body), unread_tapes(instruction)
        kernels, buffers = self.kernels, []
        for n, value in enumerate(initial):
            own = kernels.blank_like if n in blank else kernels.own_copy
            buffers.append(kernels.buffer_of(value) if n in kept else own(value, instruction))
        state = [Stored(buffer, strides_of(value.shape.dims)) for buffer, value in zip(buffers, initial)]
        inside = list(state)
        whole = {n for n, value in enumerate(initial) if value.shape.type.bits >= 8 and not value.shape.dims}
        for n, span in counters.spans(instruction, {}).items():
            if n in whole:
                inside[n] = Stored(buffers[n], (), span)
        test = self._nested(op.condition, state)
        test.run()
        goes_on = test.kernels.buffer_of(op.condition.root)[0]
        changed = [None if n in kept else buffer for n, buffer in enumerate(buffers)]
        body = self._nested(op.body, inside).run_into(
            changed, "the loop's old state is read while its new one is made"
        )
        loop = Loop(
            goes_on,
            [test.values.steps, body],
            counters.most_trips(instruction),
            counters.trip_count(instruction),
        )
        if loop.trips and self.policy.precomputes:
            known = {buffers[n]: each for n, each in counters.counters(instruction).items() if n in whole}
            for step in compute_ahead(loop, loop.trips, known):
                self.values.add(step, instruction)
        self.values.add(loop, instruction)
        self.values.homes[instruction] = state

    def _conditional(self, instruction: Instruction) -> None:
        op, (selector, *operands) = instruction.op, instruction.operands
        assert isinstance(op, ops.Conditional)
        outputs = self.kernels.outputs(instruction, "the result of a branch")
        states = [[self._handed_on(value) for value in each.operands] for each in operands]
        choice = self.kernels.buffer_of(selector)[0]
        reason = "a branch returns a value that is an argument or is still needed"
        blocks = [
            self._nested(branch, state).run_into(outputs, reason)
            for branch, state in zip(op.branches, states)
        ]
        self.values.add(
            Switch(cast(~choice, Type.I32) if choice.type is BOOL else choice, blocks), instruction
        )
        self.values.bind(instruction, outputs)
