"""One function at one signature: its StableHLO, and the executable that XLA calls."""

from __future__ import annotations

import hashlib
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, NoReturn

import jax

from hloom.backend.artifact import ExternalCall
from hloom.compiler import backend_named, blaming_hloom, compile_keyed, optimized
from hloom.errors import UnsupportedError
from hloom.ir import Array, Module
from hloom.jax import handler
from hloom.jax.hooks import Compilation
from hloom.jax.tracing import Lowering
from hloom.ops import CustomCall
from hloom.ops.custom import PARTITIONED_CALLBACK
from hloom.options import Options
from hloom.runtime.cache import disk
from hloom.runtime.cache.fingerprint import artifact_key, meaning_digest
from hloom.runtime.calls import tickets
from hloom.runtime.calls.externals import External, python_external
from hloom.runtime.executable import Executable

CALLBACK_TARGETS = ("xla_ffi_python_cpu_callback", PARTITIONED_CALLBACK)
_LONG_FLOPS = 1 << 31
"""They take some milliseconds at least, beside which a change of threads is not felt."""
_FLOPS_PER_TRANSCENDENTAL = 64


class Specialization:
    """Holds all that a call needs, so that whoever keeps it alive may pass `record` to the handler."""

    target, backend = tickets.TARGET, "cpu"

    def __init__(self, lowering: Lowering, options: Options, text: str | None = None) -> None:
        """`options.donated` counts the function's own arguments and results. `text` is the module's."""
        self.ordered_effects, self.has_effects = lowering.ordered_effects, lowering.has_effects
        self.donated, self.checks_bounds = options.donated, bool(options.check_bounds)
        self.record = handler.Record()
        operation = lowering.module.operation
        text = text or operation.get_asm(assume_verified=True)  # as JAX has
        # Source lines matter only to bounds checks and profiles. Otherwise an edit elsewhere in the user's
        # file would be a miss in the cache. Callbacks appear as positions in a list, never as addresses.
        keyed = operation.get_asm(enable_debug_info=True) if options.check_bounds or options.profile else text
        self._digest = hashlib.sha256(f"{jax.__version__}\n{keyed}".encode()).digest()
        tokens = len(lowering.ordered_effects)
        donated = tuple((lowering.first_argument + a, tokens + r) for a, r in options.donated)
        self._lowering, self._options = lowering, replace(options, donated=donated)
        self._read = cache(partial(_read, lowering.module))
        self._lock = threading.Lock()
        self._executable: Executable | None = None
        self.calls_out = False
        """Whether it has external calls, which is known once it is loaded."""
        self.request: Compilation | None = None
        """What JAX asked for, if the program came through the switch."""

    @property
    def module(self) -> Module:
        with self._lock:
            return self._read()

    @property
    def mlir(self) -> Any:
        return self._lowering.module

    def optimized(self) -> Module:
        """One device's program, after the passes."""
        return optimized(self.module, self._options)

    @property
    def is_long(self) -> bool:
        """Whether a call takes so long that its caller should go on meanwhile."""
        return self._summary[1]

    @cached_property
    def _summary(self) -> tuple[bytes, bool]:
        """A digest of what the program means, and whether it is long. The cache has both for a known text."""
        key = artifact_key(self._digest, self._options, "summary")
        entry = disk.load(key)
        if entry is None:
            with blaming_hloom():
                module = self._read()
                digest = self._digest if self.checks_bounds else meaning_digest(module)
                entry = digest + bytes([_is_long(module)])
            disk.store(key, entry)
        return entry[:-1], bool(entry[-1])

    def load(self) -> Executable:
        """Compiles the program, or finds it in the disk cache, and makes `record` good."""
        with self._lock:
            if self._executable is None:
                executable = compile_keyed(
                    self._summary[0], self._read, backend_named(self.backend), self._options, self._external
                )
                self._connect(executable)
                self._executable = executable
                self._read.cache_clear()  # calls have no use for the module
            return self._executable

    def _connect(self, executable: Executable) -> None:
        self.record.fill(executable, self._lowering.bound)

    def _external(self, call: ExternalCall) -> External | None:
        self.calls_out = True
        return callback_external(self._lowering.callbacks, call)

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("an XLA executable that calls hloom.jit cannot be serialized; use jax.export")

    def __call__(self, *operands: Array) -> tuple[Array, ...]:
        """Runs as a callback of another program, on what XLA would pass."""
        arguments = list(operands)
        for position, array in sorted(self._lowering.bound.items()):
            arguments.insert(position, array)
        return self.load()(*arguments)


def _read(module: Any) -> Module:
    from hloom.formats.stablehlo.reader import read_mlir  # which a hit in the cache does not need

    return read_mlir(module)


def _is_long(module: Module) -> bool:
    from hloom.analysis.cost import total_cost

    cost = total_cost(module.entry)
    return cost.flops + _FLOPS_PER_TRANSCENDENTAL * cost.transcendentals >= _LONG_FLOPS


def callback_external(callbacks: Sequence[Callable[..., Any]], call: ExternalCall) -> External | None:
    """JAX lowers every kind of callback to a custom call that holds its position in `callbacks`."""
    if not isinstance(call.op, CustomCall) or call.op.custom_call_target not in CALLBACK_TARGETS:
        return None
    callback = callbacks[int(re.findall(r"index = (\d+)", call.op.backend_config)[0])]
    # A callback may keep its arguments, and the program's buffers are about to be reused.
    return python_external(call, lambda operands: callback(*[array.copy() for array in operands]))
