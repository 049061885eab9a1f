"""The costs and sizes by which programs are lowered for a processor, with their reasons."""

from __future__ import annotations

from hloom.cpu.target import Target
from hloom.lower.policy import Policy
from hloom.passes.expand.linalg.limits import Limits

MOST_SHUFFLED = 32
"""So many elements fit a register or two, where any known pattern of reading them is a shuffle."""


def policy_for(target: Target, has_lapack: bool = True) -> Policy:
    return Policy(
        has_fma=target.has_fma,
        schedules_transforms=True,
        precomputes=True,  # all trips at once run in vectors and on threads
        linear_algebra=Limits(
            has_lapack=has_lapack,
            least_batch=8,
            in_lanes=1400,  # longer code would still beat LAPACK, but takes too long to compile
            alone=700,
            once=150,  # there is no time to gain, but SciPy need not be loaded
            round_in_lanes=560,
            round_alone=150,  # a lone matrix waits for each square root and quotient in turn
            tridiagonal_bytes=(128, 96) if has_lapack else (256, 256),  # LAPACK skips what has settled
            cached_bytes=192 << 10,  # they and their successors fit a core's own cache
            most_columns=4,
        ),
        # Scalar code needs no loops or memory, but a vector does a row, or a tiny product, in one go.
        register_elements=16,
        register_work=128,
        unrolled_in_registers=64,
        least_vector_row=6,
        vectorizes_tiny_products=True,
        least_product=6,
        least_square=4,
        # LLVM's time grows faster than a block or a kernel does.
        most_scalar_code=30_000,
        block_elements=400,
        most_depth=128,
        spare_depth=8,
        most_weight=1500,
        most_uses=12,
        most_chained=8,
        most_choices=8,  # a longer chain loses to a store and a load
        long_function=12,  # independent calls can then share one vector
        # An array that leaves the core's own cache takes longer to come back.
        storing=8,
        storing_uncached=12,
        cached_bytes=1 << 20,
        gathering=6,  # a load for each lane
        row_indices=2,  # they are computed by scalar code
        unhoisted_repeats=3,  # loops hoist the rest
        least_framed_bytes=16 << 10,  # a smaller copy takes no longer than the border's own loops
        sharing_rows=16,  # they are summed side by side in registers
        most_shared=64,  # packing leaves lanes idle, which costs a longer function more than a store
        least_fused_fold=32,  # fewer results cannot fill the lanes, so the fold itself must
        most_stacked=4,  # a dimension so short is unrolled, and the selects dissolve
        most_shuffled=MOST_SHUFFLED,
        most_fields=32,  # a loop for each piece would visit every cache line again
        least_slab_bytes=4096,  # from a page on, a copy is no nearer in the cache than its source
    )


STACK_BUFFER_BYTES = 256
"""A temporary up to this size goes on the stack, from where LLVM takes it into registers."""
