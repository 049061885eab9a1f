"""The processor that runs a back end's host code and the runtime's own, as LLVM describes it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from hloom.records import record


@record
class Processor:
    triple: str
    cpu: str
    features: tuple[str, ...]
    """LLVM's names of the features that the code may use."""
    withheld: tuple[str, ...] = ()
    """Features that `cpu` may imply, but that a virtual machine or a cheaper model has taken away."""

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512vl" in self.features else 32 if "avx2" in self.features else 16

    def machine(self, level: int = 2) -> Any:
        """A new LLVM target machine that makes position-independent code."""
        _start_llvm()
        features = [*(f"-{name}" for name in self.withheld), *(f"+{name}" for name in self.features)]
        if "avx512vl" in self.features:  # true of them all; without it, LLVM 22 aborts on some wide shuffles
            features.append("+fast-variable-crosslane-shuffle")
        if self.is_x86:  # it has no AVX encoding, and so takes hundreds of cycles among wide vectors
            features.append("-sse4a")
        return llvm.Target.from_triple(self.triple).create_target_machine(
            self.cpu, ",".join(features), opt=level, reloc="pic", codemodel="small"
        )

    @contextmanager
    def lent_machine(self, level: int) -> Iterator[Any]:
        """A new one would cost a tiny module a third of its time, but no two threads may share one."""
        idle = _idle_machines.setdefault((self, level), [])
        try:
            machine = idle.pop()
        except IndexError:
            machine = self.machine(level)
        yield machine
        idle.append(machine)


_idle_machines: dict[tuple[Processor, int], list[Any]] = {}


@cache
def _start_llvm() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # Skylake and its kin decode a loop anew on each trip if one of its jumps crosses such a boundary.
    llvm.set_option("hloom", "-x86-branches-within-32B-boundaries")


@cache
def this_processor() -> Processor:
    known = llvm.get_host_cpu_features()
    features = tuple(name for name in sorted(known) if known[name])
    withheld = tuple(name for name in sorted(known) if not known[name])
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features, withheld)
