"""What the CPU back end hands to the runtime.

The object code exports one function, and imports nothing but libc and libm:

    int32_t hloom_main(void *const *arguments, void *const *results, const struct Context *context);

    struct Context {
        char *arena;              /* `arena_bytes` of scratch, aligned to 64, with any contents */
        const char *constants;    /* the bytes of `constants`, aligned to 64 */
        /* Cuts `grains` at multiples of `align` into a range for each of `tasks`, none of them empty, and
           calls tile(arguments, results, context, first, last, task) on up to `size` grains at a time, on any
           threads. If it `steals`, a task goes on with what the others have left. It waits for them all. */
        void (*stage)(void *const *arguments, void *const *results, const struct Context *context,
                      void (*tile)(), int64_t grains, int64_t align, int64_t size, int64_t tasks,
                      int64_t steals);
        void *pool;
        const struct External *externals;    /* one for each of `externals` */
        int64_t *timers;          /* when profiling: nanoseconds and runs for each kernel record, added to */
        /* Called by loops, on two words that begin as zero. The first becomes the trips to the next call. */
        int32_t (*poll)(int64_t *pace);
    };
    struct External {
        int32_t (*call)(void *state, void *const *operands, void *const *results);
        void *state;
    };

Buffers are dense and row-major, need only their element's alignment, and do not overlap unless donated.
A non-zero status from an external call or `poll` ends the program and is returned. The floating-point mode is
the caller's business. Results depend on `Options.threads`, never on how tasks are spread over threads.
"""

from __future__ import annotations

from hloom.errors import Source
from hloom.ir import Op, Shape
from hloom.records import record

ENTRY = "hloom_main"


@record
class ExternalCall:
    """A custom call, a collective, `partition-id` or `replica-id`, for the runtime to supply.

    Shapes are flat and carry the layouts that the buffers have. An aliased result has its operand's address.
    """

    op: Op
    operands: tuple[Shape, ...]
    results: tuple[Shape, ...]
    name: str
    source: Source | None


@record
class Work:
    """One instruction's part in a kernel."""

    name: str
    opcode: str
    source: Source | None
    shapes: tuple[Shape, ...] = ()
    """Of the operands and then the result, for a kernel's main op."""


@record
class KernelRecord:
    """One step of the program: a loop nest, several that run tile by tile, a copy or an external call."""

    name: str
    main: Work
    """The op that says most of the kernel, or that it is a copy or a helper for."""
    fused: tuple[Work, ...]
    schedule: str
    """How it uses vectors and threads, in words."""
    flops: int
    bytes: int
    """Read and written in one run."""


@record
class BufferRecord:
    name: str
    bytes: int
    reason: str


@record
class Report:
    """The compiler's own record of what it decided."""

    kernels: tuple[KernelRecord, ...]
    temporaries: tuple[BufferRecord, ...]
    copies: tuple[BufferRecord, ...]


@record
class Artifact:
    objects: tuple[bytes, ...]
    """The object code, as files to be linked together."""
    arena_bytes: int
    constants: bytes
    externals: tuple[ExternalCall, ...]
    report: Report
