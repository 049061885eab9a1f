"""The costs and sizes by which programs are lowered for a GPU, with their reasons."""

from __future__ import annotations

from hloom.lower.policy import Policy
from hloom.passes.expand.linalg.limits import Limits

POLICY = Policy(
    has_fma=True,
    precomputes=True,  # a loop runs on one block, and all of its trips at once on the whole GPU
    # An unrolled matrix must fit one thread's registers. A loop costs launches or barriers on every trip.
    linear_algebra=Limits(
        has_lapack=False,
        least_batch=8,
        in_lanes=1400,
        alone=1400,
        once=1400,
        round_in_lanes=560,
        round_alone=560,
        tridiagonal_bytes=(256, 256),  # a step along longer rows would be too much code
        cached_bytes=None,
        most_columns=1,
    ),
    # Threads can only meet through memory and a barrier, which costs as much as dozens of scalar ops.
    register_elements=16,
    register_work=128,
    unrolled_in_registers=64,
    least_vector_row=None,
    vectorizes_tiny_products=False,
    least_product=6,
    least_square=4,
    # A thread has 255 registers, and the driver's compiler is slower than LLVM.
    most_scalar_code=10_000,
    block_elements=400,
    most_depth=64,
    spare_depth=8,
    most_weight=1500,
    most_uses=32,
    most_chained=8,
    most_choices=16,  # an indexed array leaves the registers for memory
    long_function=1 << 30,  # a thread has no lanes for calls to share
    # A GPU does some ten ops in the time that it moves a byte, and a stored value costs a launch too.
    storing=40,
    storing_uncached=64,
    cached_bytes=16 << 20,
    gathering=8,
    row_indices=1,  # each thread computes them again, while it would wait for the row
    unhoisted_repeats=4,
    least_fused_fold=32,
    most_stacked=4,
    most_shuffled=32,
    least_slab_bytes=256,
)
