"""The CPU back end. It imports what compiles on first use, since a hit in the cache needs none of it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING

from hloom.backend.artifact import Artifact
from hloom.backend.protocol import LoopPass
from hloom.cpu.native.executable import LoadedArtifact
from hloom.cpu.target import Target, host
from hloom.options import Options
from hloom.records import record

if TYPE_CHECKING:
    from hloom.loops.program import Program
    from hloom.lower.policy import Policy


@record
class Cpu:
    target: Target
    has_lapack: bool = True

    stages = ("loops", "llvm", "assembly")
    runs_meshes = True

    @cached_property
    def key(self) -> str:
        return repr(self)

    @property
    def policy(self) -> Policy:
        from hloom.cpu.policy import policy_for

        return policy_for(self.target, self.has_lapack)

    @property
    def passes(self) -> Sequence[LoopPass]:
        from hloom.cpu.policy import STACK_BUFFER_BYTES
        from hloom.loops.passes.coalescing import remove_copies
        from hloom.loops.passes.horizontal_fusion import merge_maps
        from hloom.loops.passes.record_layout import turn_records

        coalesce = partial(remove_copies, register_bytes=STACK_BUFFER_BYTES)
        return ("record-layout", turn_records), ("horizontal-fusion", merge_maps), ("coalescing", coalesce)

    def compile(self, program: Program, options: Options) -> Artifact:
        from hloom.cpu.codegen import compile_program

        return compile_program(program, options, self.target)

    def show(self, program: Program, options: Options, stage: str) -> str:
        from hloom.cpu.codegen import stage_text

        return stage_text(program, options, self.target, stage)

    def load(self, artifact: Artifact) -> LoadedArtifact:
        return LoadedArtifact(artifact)


def for_host() -> Cpu:
    return _for_target(host())


_for_target = cache(Cpu)
