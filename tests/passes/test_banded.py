"""Tridiagonal solves as loops, against LAPACK's through XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import module_of
from jax.lax import linalg

import hloom
from hloom.compiler import optimized
from hloom.options import Options


def both(function, *arrays):
    with jax.enable_x64():
        module, expected = module_of(function, *arrays), jax.jit(function)(*arrays)
    assert "gtsv" not in str(optimized(module, Options(1)))
    return hloom.compile(module)(*arrays), jax.tree.leaves(expected)


def system(*shape):
    """Not diagonally dominant, so that rows are swapped."""
    rng = np.random.default_rng(0)
    return *rng.standard_normal((3, *shape[:-1])), rng.standard_normal(shape)


@pytest.mark.parametrize("shape", [(1, 1), (2, 3), (40, 1), (33, 20), (19, 7, 2), (2, 3, 9, 50), (300, 3, 1)])
def test_the_solution_is_lapacks(shape):
    (found,), (expected,) = both(linalg.tridiagonal_solve, *system(*shape))
    np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-10)


def test_the_factors_are_lapacks():
    def call(*operands):
        results = *operands, jax.ShapeDtypeStruct((5,), np.int32)
        layouts = [None, None, None, (0, 2, 1)]
        return jax.ffi.ffi_call(
            "lapack_dgtsv_ffi", results, input_layouts=layouts, output_layouts=[*layouts, None]
        )(*operands)

    jnp.linalg.det(np.eye(4))  # JAX binds LAPACK on first use
    for found, expected in zip(*both(call, *system(5, 8, 2)), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12)


def test_a_failure_spoils_only_its_own_system():
    lower, diagonal, upper, b = system(6, 5, 2)
    lower[:, 0] = upper[:, -1] = np.nan  # they lie outside the matrix
    diagonal[1, 0] = lower[1, 1] = diagonal[2, -1] = upper[2, -2] = lower[2, -1] = 0
    diagonal[3, 2], diagonal[4] = np.nan, 0
    (found,), (expected,) = both(linalg.tridiagonal_solve, lower, diagonal, upper, b)
    assert np.isnan(found[1:4]).all() and np.isfinite(found[[0, 5]]).all()
    np.testing.assert_allclose(found, expected, rtol=1e-9)
