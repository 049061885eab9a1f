"""jaxlib's product of a CSR matrix and a dense one becomes plain ops."""

import jax
import numpy as np
import pytest
from compiled import module_of
from jax.experimental import sparse

import hloom


def product(height):
    return lambda data, columns, starts, x: sparse.BCSR((data, columns, starts), shape=(height, len(x))) @ x


@pytest.mark.parametrize(("dtype", "index"), [("f4", "i4"), ("f8", "i8"), ("c8", "i4"), ("i4", "i4")])
@pytest.mark.parametrize("width", [(), (1,), (3,), (40,)])
def test_it_is_the_dense_product(backend, dtype, index, width):
    rng = np.random.default_rng(0)
    dense = (rng.integers(-9, 9, (301, 70)) * (rng.random((301, 70)) < 0.05)).astype(dtype)
    dense[[0, 1, 150, 300]] = 0
    x = rng.integers(-9, 9, (70, *width)).astype(dtype)
    with jax.enable_x64():
        matrix = sparse.BCSR.fromdense(dense, nse=np.count_nonzero(dense) + 7, index_dtype=index)
        arguments = *map(np.asarray, (matrix.data, matrix.indices, matrix.indptr)), x
        run = hloom.compile(module_of(product(301), *arguments), backend)
    np.testing.assert_array_equal(run(*arguments)[0], dense @ x)


def test_entries_outside_the_matrix_add_nothing(backend):
    data, columns = np.float32([np.nan, 1, np.inf, 2, np.nan, np.nan]), np.int32([0, 1, 3, 2, -1, 0])
    arguments = data, columns, np.int32([1, 3, 5]), np.float32([[1, 2], [3, 4], [5, 6]])
    (found,) = hloom.compile(module_of(product(2), *arguments), backend)(*arguments)
    np.testing.assert_array_equal(found, [[3, 4], [10, 12]])
