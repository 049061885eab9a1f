"""What schedules and vector code need to know of a processor."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from hloom.backend.processor import Processor, this_processor
from hloom.cpu.system import System, arm_features, system_of
from hloom.records import record


@record
class Target(Processor):
    flushes_subnormals: bool = False
    """Whether the code will run in the mode that takes them for zero."""

    @property
    def architecture(self) -> str:
        return "x86_64" if self.is_x86 else "aarch64"

    @property
    def system(self) -> System:
        return system_of(self.triple)

    @property
    def registers(self) -> int:
        return 32 if self.vector_bytes == 64 or not self.is_x86 else 16

    @property
    def has_fma(self) -> bool:
        return "fma" in self.features or not self.is_x86

    @property
    def has_slow_gathers(self) -> bool:
        """AMD's are long microcode before Zen 4, and so are Intel's that guard against data sampling."""
        intel = "skylake", "cascadelake", "cooperlake", "icelake", "tigerlake", "rocketlake"
        return self.cpu.startswith((*intel, "znver1", "znver2", "znver3"))

    @property
    def masks_narrow_lanes(self) -> bool:
        """Otherwise a masked access of bytes or halves takes a branch for each lane."""
        return "avx512bw" in self.features


@cache
def host() -> Target:
    target = Target(**vars(this_processor()))
    system = target.system  # which refuses one that is unknown
    if target.is_x86:
        return target
    return replace(target, features=tuple(sorted(arm_features(system).union(target.features))))
