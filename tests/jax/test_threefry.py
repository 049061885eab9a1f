"""hloom's rule for JAX's hash gives JAX's bits."""

import jax
import numpy as np
import pytest

import hloom
from hloom.jax.hooks import threefry2x32_p


@pytest.mark.parametrize(
    "shapes",
    [
        [()] * 4,
        [(), (), (37,), (37,)],
        [(3, 1), (3, 1), (1, 50), (3, 50)],
        [(), (), (0,), (0,)],
    ],
)
def test_operands_are_broadcast_and_hashed(shapes):
    rng = np.random.default_rng(0)
    words = [rng.integers(0, 2**32, shape, np.uint32) for shape in shapes]
    np.testing.assert_array_equal(
        hloom.jit(threefry2x32_p.bind)(*words), jax.jit(threefry2x32_p.bind)(*words)
    )
