"""The CUDA back end. It imports what compiles on first use, since a hit in the cache needs none of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import field
from functools import partial
from typing import TYPE_CHECKING

from hloom.backend.artifact import Artifact
from hloom.backend.objects import once
from hloom.backend.processor import this_processor
from hloom.backend.protocol import LoopPass
from hloom.cuda.artifact import GpuArtifact
from hloom.cuda.device import ARCHITECTURES, Device
from hloom.cuda.driver import Gpu
from hloom.cuda.executable import LoadedArtifact
from hloom.cuda.nvidia import nvidia_driver
from hloom.errors import UnsupportedError
from hloom.options import Options
from hloom.records import record

if TYPE_CHECKING:
    from hloom.loops.program import Program
    from hloom.lower.policy import Policy

_REGISTER_BYTES = 256
"""Copying a buffer this small costs less than keeping track of a swap."""


@record
class Cuda:
    architecture: int
    form: str
    """The stage at which the driver loads kernels."""
    gpu: Callable[[], Gpu] = field(repr=False)

    stages = ("loops", "llvm", "ptx")
    runs_meshes = False

    @property
    def key(self) -> str:
        return f"{self!r} {this_processor().triple}"

    @property
    def policy(self) -> Policy:
        from hloom.cuda.policy import POLICY

        return POLICY

    @property
    def passes(self) -> Sequence[LoopPass]:
        from hloom.loops.passes.coalescing import remove_copies
        from hloom.loops.passes.horizontal_fusion import merge_maps

        coalesce = partial(remove_copies, register_bytes=_REGISTER_BYTES)
        return ("horizontal-fusion", merge_maps), ("coalescing", coalesce)

    def compile(self, program: Program, options: Options) -> Artifact:
        from hloom.cuda.codegen import compile_program

        return compile_program(program, self._device(options), self.form, options.profile)

    def show(self, program: Program, options: Options, stage: str) -> str:
        from hloom.cuda.codegen import stage_text

        return stage_text(program, self._device(options), stage)

    def load(self, artifact: Artifact) -> LoadedArtifact:
        assert isinstance(artifact, GpuArtifact)
        return LoadedArtifact(artifact, self.gpu())

    def _device(self, options: Options) -> Device:
        return Device(self.architecture, options.flush_subnormals)


@once
def first_gpu() -> Gpu:
    return Gpu(nvidia_driver())


@once
def emulated_gpu() -> Gpu:
    from hloom.cuda.emulator import emulated_driver

    return Gpu(emulated_driver())


def for_gpu() -> Cuda:
    """Code can be made and shown without a GPU. Only loading it says what is missing."""
    try:
        return Cuda(first_gpu().architecture, "ptx", first_gpu)
    except UnsupportedError:
        return Cuda(ARCHITECTURES[-1], "ptx", first_gpu)


def for_emulator() -> Cuda:
    return Cuda(ARCHITECTURES[-1], "llvm", emulated_gpu)
