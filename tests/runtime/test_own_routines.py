"""hloom's routines for matrices of middling size, against jaxlib's LAPACK, signs included."""

import itertools
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import module_of
from jax.lax import linalg

import hloom
from hloom.runtime.calls.lapack import own_recipes, recipe
from hloom.runtime.calls.lapack.own import vectors

SHAPES = [(1, 1), (2, 2), (1, 9), (9, 1), (17, 17), (32, 32), (40, 27), (27, 40), (70, 19), (19, 70)]
DTYPES = [np.float32, np.float64, np.complex64, np.complex128]
WIDE = DTYPES[1::2]


@pytest.fixture(autouse=True, params=[16, 64])
def vector_bytes(request, monkeypatch):
    """Every size takes the routines, in the narrowest and the widest vectors."""
    for module in (vectors, own_recipes):
        monkeypatch.setattr(module, "lanes_of", lambda type: request.param // type.bytes)
    monkeypatch.setattr(recipe, "for_type", partial(built, request.param))
    monkeypatch.setattr(own_recipes, "_LEAST_ELEMENTS", 1)


@cache
def built(vector_bytes, routine, type):
    return vectors._for_type.__wrapped__(routine, type)


def random(shape, dtype=np.float64):
    parts = np.random.default_rng(0).standard_normal((2, *shape))
    return (parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0]).astype(dtype)


def both(function, *arrays, backend="reference"):
    with jax.enable_x64():
        expected = jax.tree.leaves(jax.jit(function)(*arrays))
        results = hloom.compile(module_of(function, *arrays), backend, threads=3)(*arrays)
    return list(zip(results, map(np.asarray, expected), strict=True))


def agree(pairs, tolerance):
    for result, expected in pairs:
        np.testing.assert_allclose(result, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_qr(shape, dtype):
    forms = [partial(linalg.qr, full_matrices=full) for full in (False, True)]
    agree(both(lambda a: [form(a) for form in forms], random((3, *shape), dtype)), 900 * np.finfo(dtype).eps)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", WIDE)
def test_singular_vectors(shape, dtype):
    forms = [partial(linalg.svd, full_matrices=full) for full in (False, True)]
    agree(
        both(lambda a: [jnp.linalg.svdvals(a), *(form(a) for form in forms)], random((3, *shape), dtype)),
        1e-10,
    )


@pytest.mark.parametrize("side", [2, 3, 17, 32, 61])
@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("dtype", WIDE)
def test_eigenvectors(side, lower, dtype):
    agree(
        both(partial(linalg.eigh, lower=lower, symmetrize_input=False), random((3, side, side), dtype)), 1e-10
    )


def awkward(m, n, dtype):
    limits, a = np.finfo(dtype), random((m, n), dtype)
    graded = a * np.geomspace(limits.max**0.7, limits.tiny**0.7, n, dtype=limits.dtype)
    nearly_reduced = np.triu(a) + np.tril(a, -1) * limits.tiny**0.8
    scaled = a * (limits.max / 64), a * (limits.tiny * 1e6)
    return np.stack([a * 0, np.triu(a), np.ones_like(a), a[:, :1] * a[:1], graded, nearly_reduced, *scaled])


@pytest.mark.parametrize("shape", [(30, 30), (50, 12), (12, 50), (20, 26)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_awkward_matrices_are_reproduced_by_orthogonal_factors(shape, dtype):
    given, bound = awkward(*shape, dtype), 100 * np.finfo(dtype).eps
    pairs = both(lambda a: (jnp.linalg.qr(a), jnp.linalg.svd(a, full_matrices=False)), given)
    q, r, u, s, vt = (result for result, _ in pairs)
    size = np.maximum(abs(given).max((1, 2), keepdims=True), np.finfo(dtype).tiny)
    for product in (q @ (r / size), u * (s[:, None] / size) @ vt):
        assert abs(product - given / size).max() < bound
    for basis in (q, u, vt.mT):
        assert abs(basis.conj().mT @ basis - np.eye(min(shape))).max() < bound


def test_a_column_with_a_tiny_tail_is_still_reflected():
    a = awkward(20, 20, np.float64)[[1, 5]]
    agree(both(lambda a: jnp.sign(jnp.diagonal(jnp.linalg.qr(a)[1], 0, 1, 2)[:, 0]), a), 0)


def test_a_nan_spoils_what_it_spoils_in_lapack():
    a = random((3, 21, 21))
    a[0, 20, 13] = a[1, 0, 20] = np.nan
    agree(both(lambda a: (jnp.linalg.qr(a)[1], jnp.linalg.svdvals(a)), a), 1e-10)


@pytest.mark.parametrize(("lower", "unit"), [*itertools.product([True, False], repeat=2)])
@pytest.mark.parametrize(("batch", "side", "rows"), [((2,), 23, 16), ((3,), 22, 45), ((), 63, 333)])
def test_a_solve_reads_one_triangle(lower, unit, batch, side, rows):
    a = random((*batch, side, side), np.float32) / side + np.eye(side, dtype=np.float32)
    read = np.tri(side, k=-unit, dtype=bool)
    a = np.where(read if lower else read.T, a, np.nan)
    solve = partial(linalg.triangular_solve, lower=lower, unit_diagonal=unit)
    pairs = both(solve, a, random((*batch, rows, side), np.float32), backend="cpu")
    assert np.isfinite(pairs[0][0]).all()
    agree(pairs, 1e-5)
