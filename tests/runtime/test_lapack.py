"""LAPACK targets, against XLA and NumPy."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import module_of
from jax.lax import linalg

import hloom
from hloom.runtime.calls import targets
from hloom.runtime.calls.lapack import library, recipe

DTYPES = [np.float32, np.float64, np.complex64, np.complex128]


def random(shape, dtype, seed=0):
    parts = np.random.default_rng(seed).standard_normal((2, *shape))
    return (parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0]).astype(dtype)


def compare(function, arrays, backend, tolerance):
    with jax.enable_x64():
        lowered = jax.jit(function, keep_unused=True).lower(*arrays)
        expected = jax.tree.leaves(lowered.compile()(*arrays))
    before = [array.copy() for array in arrays]
    results = hloom.compile(hloom.parse(lowered.as_text()), backend)(*arrays)
    for number, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        np.testing.assert_allclose(result, wanted, rtol=tolerance, atol=tolerance, err_msg=f"result {number}")
    for array, original in zip(arrays, before):
        np.testing.assert_array_equal(array, original)


def spectrum(values):
    return jnp.sort(values.real), jnp.sort(values.imag)


def eigenpairs(a):
    """What is unique about them: their order and phases differ between builds of LAPACK."""
    values, left, right = linalg.eig(a)
    (alone,) = linalg.eig(a, compute_left_eigenvectors=False, compute_right_eigenvectors=False)
    residuals = (
        a @ right - right * values[..., None, :],
        a.conj().mT @ left - left * values.conj()[..., None, :],
    )
    return spectrum(values), spectrum(alone), residuals, [jnp.linalg.norm(v, axis=-2) for v in (left, right)]


def schur_forms(a):
    (t, z), (alone,) = linalg.schur(a), linalg.schur(a, compute_schur_vectors=False)
    forms = [
        (spectrum(jnp.diagonal(x, 0, -2, -1)), jnp.tril(x, -2), (abs(x) ** 2).sum((-2, -1)))
        for x in (t, alone)
    ]
    return z @ t @ z.conj().mT, z @ z.conj().mT, forms


def everything(square, tall, positive):
    wide, taus = tall.mT, square[..., 0, :3] / 4
    bands = [square[..., row, :] for row in range(3)]
    qr_algorithm = linalg.SvdAlgorithm.QR
    return {
        "cholesky": linalg.cholesky(positive),
        "eig": eigenpairs(square),
        "eigh": [linalg.eigh(positive, lower=lower) for lower in (False, True)],
        "hessenberg": linalg.hessenberg(square),
        "lu": [linalg.lu(a)[:2] for a in (tall, wide)],
        "ormqr": [linalg.ormqr(tall, taus, tall, transpose=True), linalg.ormqr(tall, taus, wide, left=False)],
        "qr": [linalg.qr(tall), linalg.qr(wide, pivoting=True, full_matrices=False)],
        "schur": schur_forms(square),
        "solve": [
            linalg.triangular_solve(positive, tall, left_side=True, lower=True),
            linalg.triangular_solve(positive, wide, transpose_a=True, conjugate_a=True, unit_diagonal=True),
        ],
        "svd": [
            linalg.svd(tall),
            linalg.svd(wide, full_matrices=False),
            linalg.svd(tall, compute_uv=False),
            linalg.svd(tall, full_matrices=False, algorithm=qr_algorithm),
        ],
        "tridiagonal": linalg.tridiagonal(positive),
        "tridiagonal_solve": linalg.tridiagonal_solve(*bands, tall),
    }


@pytest.mark.parametrize(
    ("backend", "dtype", "batch", "n"),
    [
        *[("reference", dtype, (2, 3), 5) for dtype in DTYPES],
        ("reference", np.float64, (), 90),
        ("reference", np.complex128, (), 70),
        ("cpu", np.float32, (2,), 5),
    ],
)
def test_every_routine_gives_what_xla_gives(backend, dtype, batch, n):
    square, tall = random((*batch, n, n), dtype), random((*batch, n, 3), dtype, 1)
    positive = square @ square.conj().mT / n + np.eye(n, dtype=dtype)
    compare(everything, [square, tall, positive], backend, np.finfo(dtype).eps ** 0.5)


def test_threads_share_a_batch(capfd):
    a = random((37, 24, 24), np.float32)
    a[5, 3, 3] = np.nan
    module = hloom.parse(
        jax.jit(lambda a: (linalg.lu(a)[:2], linalg.svd(a), linalg.eig(a)[0])).lower(a).as_text()
    )
    alone, shared = (hloom.compile(module, threads=threads)(a) for threads in (1, 3))
    for first, second in zip(alone, shared, strict=True):
        np.testing.assert_array_equal(first, second)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("shape", [(0, 3, 3), (0, 0), (1, 1)])
def test_empty_and_tiny_matrices(shape):
    def factors(a):
        return (
            linalg.cholesky(a),
            linalg.lu(a)[0],
            linalg.eigh(a),
            linalg.eig(a),
            linalg.schur(a),
            linalg.qr(a),
        )

    compare(factors, [np.full(shape, 2.0)], "reference", 1e-12)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_failure_spoils_only_its_own_matrix(backend, bad, capfd):
    matrices = np.stack([np.eye(3) * 2, -np.eye(3), np.eye(3) * 3], dtype=np.float32)
    matrices[1, 2, 0] = bad
    function = jax.jit(lambda a: (linalg.cholesky(a)[:, 0, 0] ** 2, linalg.eig(a)[0], linalg.svd(a)[1]))
    for result in hloom.compile(hloom.parse(function.lower(matrices).as_text()), backend)(matrices):
        np.testing.assert_allclose(result.reshape(3, -1)[:, 0], [2, np.nan, 3], rtol=1e-6)
    assert capfd.readouterr() == ("", "")


def compiled(function, *arguments, backend="reference"):
    return hloom.compile(hloom.parse(jax.jit(function).lower(*arguments).as_text()), backend)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
@pytest.mark.parametrize("n", [3, 100])
def test_a_nan_pivot_fails_a_cholesky_factorisation(backend, dtype, n):
    matrices = np.stack([np.eye(n, dtype=dtype)] * 5)
    matrices[[0, 1, 2], [0, -1, -1], [0, -1, 0]] = np.nan
    matrices[3, 0, -1] = np.nan  # in the triangle that is not read
    (factors,) = compiled(partial(linalg.cholesky, symmetrize_input=False), matrices, backend=backend)(
        matrices
    )
    assert np.isnan(factors[:3, *np.tril_indices(n)]).all()
    np.testing.assert_array_equal(factors[3:], [np.eye(n)] * 2)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
@pytest.mark.parametrize(("m", "n"), [(3, 3), (40, 40), (5, 3), (3, 5)])
def test_a_nan_pivot_spoils_the_rest_of_an_lu_factorisation(dtype, m, n):
    matrices = np.stack([np.eye(m, n, dtype=dtype)] * 2)
    matrices[0, 1:, 1] = np.nan
    spoiled, whole = compiled(lambda a: linalg.lu(a)[0], matrices)(matrices)[0]
    assert np.isnan(spoiled[2:, 1:]).all()
    np.testing.assert_array_equal(spoiled[0], np.eye(m, n)[0])
    np.testing.assert_array_equal(whole, np.eye(m, n))


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
@pytest.mark.parametrize(
    ("function", "fits", "too_large"),
    [(linalg.eigh, 32_766, [32_767, 40_000, 50_000]), (linalg.svd, 20_000, [27_000, 30_000, 40_000])],
)
def test_a_workspace_past_32_bits_is_refused(function, fits, too_large, dtype, capfd):
    compiled(function, jax.ShapeDtypeStruct((fits, fits), dtype))
    for n in too_large:
        with pytest.raises(hloom.UnsupportedError, match=r"a workspace of .* is past 2,147,483,647"):
            compiled(function, jax.ShapeDtypeStruct((n, n), dtype))
    compiled(partial(linalg.svd, compute_uv=False), jax.ShapeDtypeStruct((n, n), dtype))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_a_lapack_with_64_bit_integers(monkeypatch, dtype):
    """NumPy's wheels hold one."""
    library = ctypes.CDLL(np.linalg._umath_linalg.__file__)
    if not hasattr(library, "scipy_dgetrf_64_"):
        pytest.skip("this NumPy has no OpenBLAS with 64-bit integers")
    monkeypatch.setattr(recipe, "integer_type", lambda: hloom.ir.ElementType.S64)
    monkeypatch.setattr(
        recipe,
        "routine_address",
        lambda name: ctypes.cast(library[f"scipy_{name}_64_"], ctypes.c_void_p).value,
    )
    test_every_routine_gives_what_xla_gives("reference", dtype, (2, 3), 5)
    compiled(linalg.eigh, jax.ShapeDtypeStruct((40_000, 40_000), np.float32))


def test_a_perturbed_solve_is_finite_where_the_matrix_is_singular():
    def solve(*arrays):
        return linalg.tridiagonal_solve(*arrays, perturb_singular=True)

    arrays = [random((2, 6), np.float64, seed) for seed in range(3)] + [random((2, 6, 2), np.float64)]
    compare(solve, arrays, "reference", 1e-9)
    singular = [np.ones(2, np.float32)] * 3 + [np.ones((2, 1), np.float32)]
    (x,) = hloom.compile(hloom.parse(jax.jit(solve).lower(*singular).as_text()), "reference")(*singular)
    np.testing.assert_allclose(x.sum(), 1)


POTRF = """
ENTRY main {{
  a = f32[3,3] parameter(0)
  ROOT c = ({result}) custom-call(a), custom_call_target="{target}", api_version=API_VERSION_TYPED_FFI,
    operand_layout_constraints={{f32[3,3]{layout}}}, backend_config={config}
}}"""
GOOD = {
    "result": "f32[3,3]{0,1}, s32[]",
    "target": "lapack_spotrf_ffi",
    "layout": "{0,1}",
    "config": "{uplo = 76 : ui8}",
}


def test_a_registered_target_comes_before_generated_code(monkeypatch):
    module, a = hloom.parse(POTRF.format(**GOOD)), 4 * np.eye(3, dtype=np.float32)
    assert hloom.compile(module)(a)[0][0, 0] == 2
    monkeypatch.setattr(targets, "_registered", {})
    hloom.register_custom_call(GOOD["target"], lambda operands, results, config: (-operands[0], np.int32(0)))
    assert hloom.compile(module)(a)[0][0, 0] == -4


def test_many_threads_may_share_a_call_that_is_not_aliased(backend):
    run = hloom.compile(hloom.parse(POTRF.format(**GOOD)), backend)
    matrices = [np.eye(3, dtype=np.float32) * k + 1 for k in range(1, 50)]
    with ThreadPoolExecutor(4) as callers:
        factors = [np.tril(factor) for factor, _ in callers.map(run, matrices)]
    np.testing.assert_allclose(factors, np.linalg.cholesky(matrices), rtol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"result": "f32[2,2]{0,1}, s32[]"}, r"result 0 must be f32\[3,3\], but is f32\[2,2\]"),
        ({"result": "f32[3,3]{0,1}"}, "result 1, of shape s32.., is missing"),
        ({"result": "f32[3,3]{0,1}, s32[], s32[]"}, "has 3 results, but must have 2"),
        ({"layout": "{1,0}"}, "operand 0 must have the layout {0,1}"),
        ({"config": "{uplo = 1 : ui8}"}, "uplo is 1"),
        ({"config": "{}"}, "must give the integer uplo"),
        ({"config": '"{uplo = "'}, "backend_config is not a dictionary"),
        ({"target": "lapack_dpotrf_ffi"}, r"operand 0 must be f64\[3,3\]"),
        ({"target": "lapack_spotri_ffi"}, "'lapack_spotri_ffi' is unknown"),
    ],
)
def test_a_malformed_call_is_refused_before_it_runs(change, message, backend):
    with pytest.raises(hloom.Error, match=message):
        hloom.compile(hloom.parse(POTRF.format(**GOOD | change)), backend)


def test_blas_has_its_threads_back_after_calls_that_overlap():
    if not (controls := library.thread_controls()):
        pytest.skip("SciPy's BLAS is not OpenBLAS")
    get, set_ = ctypes.CFUNCTYPE(ctypes.c_int)(controls[0]), ctypes.CFUNCTYPE(None, ctypes.c_int)(controls[1])
    a = np.random.default_rng(0).standard_normal((6, 70, 70), np.float32)
    run, before = hloom.compile(module_of(jnp.linalg.svdvals, a), threads=2), get()
    set_(3)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda _: run(a)[0], range(24)))
        assert get() == 3
    finally:
        set_(before)
    np.testing.assert_allclose(results, [np.linalg.svd(a, compute_uv=False)] * 24, atol=1e-4)


@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_middling_eigenproblems_at_any_scale(dtype, lower):
    limits, given = np.finfo(dtype), random((6, 40, 40), dtype)
    given *= np.array([1, 0, limits.max / 16, limits.tiny * 1e4, 1, 1], dtype)[:, None, None] / 2
    given[4, 5, 5] = np.nan
    given[5, *((0, 9) if lower else (9, 0))] = np.inf  # in the triangle that is not read
    solve = partial(linalg.eigh, lower=lower, symmetrize_input=False)
    with jax.enable_x64():
        (v, w), expected = hloom.compile(module_of(solve, given))(given), np.asarray(jax.jit(solve)(given)[1])
    assert np.isnan(w[4]).any()
    for a, vectors, values, theirs in (each for n, each in enumerate(zip(given, v, w, expected)) if n != 4):
        half, scale = np.tril(a) if lower else np.triu(a).T, abs(theirs).max() or 1
        np.testing.assert_allclose(values / scale, theirs / scale, atol=200 * limits.eps)
        np.testing.assert_allclose(
            np.tril(vectors * (values / scale) @ vectors.T), half / scale, atol=200 * limits.eps
        )
