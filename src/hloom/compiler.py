"""The driver: from a module to an executable, by way of a back end and the disk cache."""

from __future__ import annotations

import os
import pickle
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from hloom.backend.artifact import Artifact
from hloom.backend.protocol import Backend
from hloom.errors import Error, InternalError, InvalidError, UnsupportedError
from hloom.garbage import collector_paused
from hloom.ir import Module
from hloom.ops.collectives import depends_on_device, mentions_devices
from hloom.options import MAX_THREADS, Options, thread_count
from hloom.runtime.cache import disk
from hloom.runtime.cache.fingerprint import artifact_key, module_digest
from hloom.runtime.calls.externals import Supplier
from hloom.runtime.calls.targets import registered_lapack, registered_targets
from hloom.runtime.donation import checked_donors, pairs_in
from hloom.runtime.executable import Executable, Loaded, Signature
from hloom.runtime.symbolic import SymbolicExecutable

# The verifier, the partitioner and the passes are imported on first use: a hit in the cache needs none.
if TYPE_CHECKING:
    from hloom.loops.program import Program
    from hloom.runtime.devices.collectives import Transport
    from hloom.runtime.devices.mesh import MeshExecutable
    from hloom.spmd import Partitioned

BACKENDS = {
    "cpu": "hloom.cpu.backend:for_host",
    "cuda": "hloom.cuda.backend:for_gpu",
    "cuda-emulated": "hloom.cuda.backend:for_emulator",
}
"""For each back end's name, the function that makes it, which is imported on first use."""
LOWERED = "lower"
"""The stage between lowering and the first of a back end's passes."""
MAX_THREADED = 4096
_resolved = cache(pkgutil.resolve_name)
_MAX_OPTIONAL = 64
"""A program that only annotates, and means the same on one device, runs there if its mesh is any larger."""


def compile(
    module: Module,
    backend: str = "cpu",
    *,
    threads: int | None = None,
    flush_subnormals: bool = False,
    scatter_drops: Literal["window", "element"] = "window",
    check_bounds: bool | Literal["reads"] = False,
    profile: bool = False,
    mpi: bool = False,
    donate: Sequence[int] = (),
) -> Executable:
    """Verifies and compiles `module`.

    Args:
        backend: `cpu`, `cuda`, `cuda-emulated`, or the slow, plain `reference` evaluator.
        threads: how many threads a call may use. By default `HLOOM_NUM_THREADS`, or one for each core.
        flush_subnormals: treat subnormal numbers as zero, as XLA does on a CPU.
        scatter_drops: what a scatter drops of a window that is partly out of range: the whole `window`, as
            XLA does, or each `element` outside, as the StableHLO specification says.
        check_bounds: raise on an index that is out of range; `reads` leaves scatters and updates unchecked.
        profile: time each kernel, for `Executable.timings`.
        mpi: run one device of a sharded module on each MPI rank, on that rank's shards. Otherwise all its
            devices run in this process, on whole arrays.
        donate: the arguments, by number, that a call may overwrite to make its results.
    """
    options = checked_options(
        threads,
        flush_subnormals=flush_subnormals,
        scatter_drops=scatter_drops,
        check_bounds=check_bounds,
        profile=profile,
    )
    _check_call(module, backend)
    donate = checked_donors(donate, module)
    if mpi:
        from hloom.runtime.devices.mpi import world

        return compile_rank(module, backend, replace(options, threads=threads or world().threads), donate)
    return compile_with(module, backend, options, donate=donate)


def checked_options(threads: int | None = None, **others: Any) -> Options:
    """`Options` from a user's keyword arguments."""
    if threads is not None and (type(threads) is not int or not 1 <= threads <= MAX_THREADS):
        raise InvalidError(f"threads is {threads!r}, but must be a number from 1 to {MAX_THREADS}")
    options = Options(threads or thread_count(), **others)
    _check_choice("scatter_drops", options.scatter_drops, ("window", "element"))
    _check_choice("check_bounds", options.check_bounds, (False, True, "reads"))
    _check_choice("flush_subnormals", options.flush_subnormals, (False, True))
    return options


def _check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise InvalidError(f"{name} is {value!r}, but must be {' or '.join(map(repr, choices))}")


def _check_call(module: Module, backend: str) -> None:
    _check_choice("backend", backend, (*BACKENDS, "reference"))
    if not isinstance(module, Module):
        raise InvalidError(f"a Module is due, not {type(module).__name__}; see hloom.parse and hloom.load")


def backend_named(name: str) -> Backend[Loaded]:
    _check_choice("backend", name, tuple(BACKENDS))
    make: Callable[[], Backend[Loaded]] = _resolved(BACKENDS[name])
    return make()


def compile_with(
    module: Module,
    backend: str,
    options: Options,
    externals: Supplier | None = None,
    donate: Sequence[int] = (),
) -> Executable:
    """`externals` is asked first for each external call."""
    _check_call(module, backend)
    if refine := module.refine:
        return SymbolicExecutable(
            module, lambda given: compile_with(refine(given), backend, options, externals, donate)
        )
    if mentions_devices(module):
        return compile_mesh(module, backend, options, externals, donate)
    return compile_one_device(module, backend, _donating(options, donate, module), externals)


def _donating(
    options: Options, donate: Sequence[int], module: Module, partitioned: Partitioned | None = None
) -> Options:
    """On a mesh, a result takes over only an argument that is split as it is."""
    if not donate:
        return options
    if partitioned:
        return replace(options, donated=pairs_in(module, donate, partitioned.arguments, partitioned.results))
    return replace(options, donated=pairs_in(module, donate, module.argument_shapes, module.result_shapes))


def compile_one_device(
    module: Module, backend: str, options: Options, externals: Supplier | None = None
) -> Executable:
    """Takes a static module as one device's program, whose collectives are external calls."""
    with blaming_hloom():
        if backend == "reference":
            from hloom.runtime.interpreted import ReferenceExecutable

            return ReferenceExecutable(module, checked_module(module, options), options, externals)
        digest = module_digest(module)
    return compile_keyed(digest, lambda: module, backend_named(backend), options, externals)


def compile_keyed(
    program: bytes,
    read: Callable[[], Module],
    backend: Backend[Loaded],
    options: Options,
    externals: Supplier | None = None,
) -> Executable:
    """`compile_one_device` in native code, which calls `read` only on a miss or for `.module`.

    `program` must be a digest of all that decides what `read` returns.
    """
    options = replace(options, own_lapack=registered_lapack())
    program += repr(registered_targets()).encode()  # they take the place of vendors' targets
    key = artifact_key(program, options, backend.key)
    with blaming_hloom():
        if entry := disk.load(key):
            signature, artifact = pickle.loads(entry)  # sealed, and in a folder that only this user can write
        else:
            module = read()
            signature, artifact = Signature.of(module), build_artifact(module, backend, options)
            with suppress(RecursionError):  # an external call may hold a computation too deep to store
                disk.store(key, pickle.dumps((signature, artifact), pickle.HIGHEST_PROTOCOL))
        return backend.load(artifact).executable(signature, read, options, externals)


def build_artifact(module: Module, backend: Backend[Loaded], options: Options) -> Artifact:
    with blaming_hloom():
        return backend.compile(lowered(optimized(module, options), backend, options), options)


def optimized(module: Module, options: Options) -> Module:
    """What lowering is given."""
    from hloom.passes import pipeline

    with blaming_hloom():
        return pipeline.optimize(checked_module(module, options), options)


def lowering_steps(
    module: Module, backend: Backend[Loaded], options: Options
) -> Iterator[tuple[str, Program]]:
    """An optimized module in loop IR, after lowering and after each pass, which changes it in place."""
    from hloom.lower.lowering import lower

    program = lower(module, options, backend.policy)
    yield LOWERED, program
    for name, run in backend.passes:
        run(program)
        yield name, program


def lowered(module: Module, backend: Backend[Loaded], options: Options) -> Program:
    """What a back end compiles, from an optimized module."""
    *_, (_, program) = lowering_steps(module, backend, options)
    return program


def checked_module(module: Module, options: Options) -> Module:
    from hloom.ops.verifier import verify
    from hloom.passes.expand.vendors.table import expand_vendor_calls

    verify(module)
    module = expand_vendor_calls(module, registered_targets())
    if not options.check_bounds:
        return module
    from hloom.passes.bounds_checks import insert_checks

    return insert_checks(module, options)


def compile_mesh(
    module: Module, backend: str, options: Options, externals: Supplier | None, donate: Sequence[int]
) -> Executable:
    from hloom.spmd import unsharded

    if runs_whole(module):
        whole = unsharded(checked_module(module, Options()))
        return compile_one_device(whole, backend, _donating(options, donate, whole), externals)
    partitioned = partition_checked(module, options)
    return load_mesh(module, partitioned, backend, _donating(options, donate, module, partitioned), externals)


def runs_whole(module: Module) -> bool:
    """Whether a program that mentions devices is run on one all the same."""
    from hloom.spmd.annotations import is_border
    from hloom.spmd.partitioned import all_ops, is_per_device

    if is_per_device(module) or any(depends_on_device(op) or is_border(op) for op in all_ops(module)):
        return False
    shardings = (i.sharding for c in module.computations() for i in c.instructions if i.sharding)
    sizes = (leaf.mesh.size for sharding in shardings for leaf in sharding.elements or [sharding])
    return not 1 < max(sizes, default=1) <= _MAX_OPTIONAL or module.replica_count > 1


def threads_each(partitioned: Partitioned, options: Options) -> int:
    return max(options.threads // partitioned.devices, 1)


def load_mesh(
    module: Module,
    partitioned: Partitioned,
    backend: str,
    options: Options,
    externals: Supplier | None = None,
) -> MeshExecutable:
    from hloom.runtime.devices.mesh import MeshExecutable

    if partitioned.devices > MAX_THREADED:
        raise UnsupportedError(f"one process runs at most {MAX_THREADED} devices, not {partitioned.devices}")
    options = replace(options, threads=threads_each(partitioned, options))
    local = compile_device(partitioned, backend, options, None, externals)
    return MeshExecutable(module, partitioned, local, options.donated)


def partition_checked(module: Module, options: Options, open_results: Sequence[bool] = ()) -> Partitioned:
    """Bounds are checked against whole arrays, since a device's own indices are out of range by design."""
    from hloom.spmd import split

    with blaming_hloom():
        return split(checked_module(module, options), options, open_results)


def compile_device(
    partitioned: Partitioned,
    backend: str,
    options: Options,
    transport: Callable[[], Transport] | None,
    externals: Supplier | None = None,
) -> Executable:
    """The one program that all devices run. They are threads, unless there is a `transport` between them."""
    from hloom.runtime.devices.collectives import Collectives
    from hloom.runtime.devices.shared_memory import SharedMemory

    if backend != "reference" and not backend_named(backend).runs_meshes:
        raise UnsupportedError(f"a sharded program runs only on the cpu back end, not on {backend}")
    options, module = replace(options, check_bounds=False), partitioned.module
    combiner = partial(
        compile_one_device, backend=backend, options=replace(options, donated=(), profile=False, threads=1)
    )
    collectives = Collectives(module, transport, combiner) if transport else SharedMemory(module, combiner)
    return compile_one_device(
        module, backend, options, lambda call: collectives(call) or (externals and externals(call))
    )


def compile_rank(module: Module, backend: str, options: Options, donate: Sequence[int]) -> Executable:
    """Every rank must call this, with the same module."""
    from hloom.runtime.devices.mpi import RankExecutable, world

    with world().together():
        partitioned, ranks = partition_checked(module, options), world().size
        if partitioned.devices != ranks:
            raise InvalidError(
                f"the program runs on {partitioned.devices} device{'s' * (partitioned.devices != 1)}, "
                f"but MPI has started {ranks} rank{'s' * (ranks != 1)}: use mpiexec -n {partitioned.devices}"
            )
    # Threads decide how sums are cut, and a value that all ranks compute must have the same bits on each.
    options = replace(_donating(options, donate, module, partitioned), threads=world().least(options.threads))
    with world().together():
        local = compile_device(partitioned, backend, options, world)
    return RankExecutable(module, partitioned, local)


def write_library(
    module: Module,
    path: str | os.PathLike[str],
    cpu: str | None = None,
    *,
    system: str | None = None,
    constants: Mapping[int, Any] | None = None,
    sizes: Mapping[str, Sequence[int]] | None = None,
    **options: Any,
) -> Path:
    """Writes `libNAME.so`, `libNAME.a` or `NAME.o`, and its header, whose path it returns.

    Args:
        cpu: LLVM's name of a processor, by default this one.
        system: `linux` or `macos`, by default this one.
        constants: the arrays for the library to hold, by their position among the arguments.
        sizes: those wanted of each symbolic dimension. Each combination gets a function.
        options: those of `hloom.compile`.
    """
    from hloom.cpu.backend import Cpu
    from hloom.cpu.library.contents import Function, library_of
    from hloom.cpu.library.features import named
    from hloom.cpu.library.files import name_of, write_files

    def lower(function: Function) -> Program:
        return lowered(optimized(function.module, function.options), backend, function.options)

    backend, chosen = Cpu(named(cpu or "native", system), has_lapack=False), checked_options(**options)
    if chosen.check_bounds or chosen.profile:
        raise UnsupportedError("a library cannot hold bounds checks or timers, which report to Python")
    with blaming_hloom():
        library = library_of(
            name_of(Path(path)), module, constants or {}, sizes or {}, chosen, backend.target
        )
        return write_files(Path(path), library, lower)


@contextmanager
def blaming_hloom() -> Iterator[None]:
    """Surrounds each of the compiler's steps."""
    try:
        with collector_paused():
            yield
    except Error:
        raise
    except MemoryError:
        raise UnsupportedError("there is not enough memory to compile the program") from None
    except Exception as error:
        raise InternalError(
            f"a bug in hloom stopped the compiler: {type(error).__name__}: {error}"
        ) from error
