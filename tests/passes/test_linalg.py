"""Factorisations and solves in each of their forms, against jaxlib, the reference and their definitions."""

import itertools
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import module_of
from jax.lax import linalg
from pass_oracle import opcodes

import hloom
from hloom import ops
from hloom.compiler import build_artifact, optimized
from hloom.cpu.backend import Cpu
from hloom.cpu.target import host
from hloom.options import Options
from hloom.records import record
from hloom.runtime.executable import Signature

FORMS = {"unrolled": (10**6, False), "loops": (0, False), "lapack": (0, True)}
F32, F64, C64, C128 = np.float32, np.float64, np.complex64, np.complex128


@record
class InOneForm(Cpu):
    most: int = 0

    @property
    def policy(self):
        policy = super().policy
        names = "in_lanes", "alone", "once", "round_in_lanes", "round_alone"
        limits = replace(policy.linear_algebra, least_batch=1, **dict.fromkeys(names, self.most))
        return replace(policy, linear_algebra=limits)


def run(form, function, *arrays):
    """What hloom gives, and what XLA gives."""
    with jax.enable_x64():
        module, expected = module_of(function, *arrays), jax.jit(function)(*arrays)
    options, (most, has_lapack) = Options(threads=2), FORMS[form]
    backend = InOneForm(host(), has_lapack, most)
    artifact = build_artifact(module, backend, options)
    assert bool(artifact.externals) == has_lapack
    found = backend.load(artifact).executable(Signature.of(module), lambda: module, options, None)(*arrays)
    return jax.tree.unflatten(jax.tree.structure(expected), found), jax.tree.map(np.asarray, expected)


def random(dtype, *shape, seed=0):
    real, imag = np.random.default_rng(seed).standard_normal((2, *shape))
    return (real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def adjoint(a):
    return a.conj().swapaxes(-1, -2)


def assert_close(found, expected, tolerance):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def direct(a, positive):
    square, b = positive[..., : a.shape[-2], : a.shape[-2]], a[..., :2]
    return (
        linalg.lu(a),
        linalg.qr(a),
        linalg.cholesky(positive),
        linalg.triangular_solve(square, a, left_side=True, lower=True),
        linalg.triangular_solve(square, b.mT, transpose_a=True, conjugate_a=True, unit_diagonal=True),
    )


@pytest.mark.parametrize(
    ("form", "dtype", "shape"),
    [
        ("unrolled", F32, (8, 4, 5)),
        ("unrolled", C128, (3, 2)),
        ("loops", F64, (2, 3, 7, 5)),
        ("loops", C64, (3, 4)),
        ("lapack", C64, (2, 4, 3)),
    ],
)
def test_direct_methods_give_what_lapack_gives(form, dtype, shape):
    root = random(dtype, *shape[:-1], shape[-2], seed=1)
    positive = root @ adjoint(root) / 4 + np.eye(shape[-2], dtype=dtype)
    assert_close(*run(form, direct, random(dtype, *shape), positive), 300 * np.finfo(dtype).eps)


def awkward(dtype, m, n):
    """Singular, graded, huge and tiny matrices, and ones whose spectra have ties."""
    a, limits = random(dtype, 8, m, n), np.finfo(dtype)
    grades = limits.eps ** np.linspace(0, 2, n)
    special = [0 * a[0], np.eye(m, n), np.ones((m, n)), a[1] * grades, a[2, :, :1] * a[2, :1]]
    return np.array([*special, a[3] * (limits.max / 64), a[4] * (limits.tiny * 1e6), *a[5:]], dtype)


def assert_backward_stable(a, product, *orthonormal):
    tolerance = 4 * max(a.shape[-2:]) * np.finfo(a.dtype).eps
    assert (abs(product - a).max((-2, -1)) <= tolerance * abs(a).max((-2, -1))).all()
    for q in orthonormal:
        assert abs(adjoint(q) @ q - np.eye(q.shape[-1])).max() <= tolerance


@pytest.mark.parametrize(
    ("form", "dtype", "n", "lower"),
    [
        ("unrolled", F32, 4, True),
        ("unrolled", C64, 3, False),
        ("loops", F64, 9, False),
        ("loops", C64, 4, True),
        ("loops", F32, 24, True),
        ("loops", F64, 33, True),
    ],
)
def test_eigenvectors_are_backward_stable(form, dtype, n, lower):
    given = awkward(dtype, n, n)
    (v, w), (_, expected) = run(form, partial(linalg.eigh, lower=lower, symmetrize_input=False), given)
    half = np.tril(given, -1) if lower else np.triu(given, 1)
    a = half + adjoint(half) + given.real * np.eye(n, dtype=dtype)
    assert_backward_stable(a, v * w[:, None] @ adjoint(v), v)
    assert (abs(w - expected) <= 8 * n * np.finfo(dtype).eps * abs(expected).max(-1, keepdims=True)).all()
    assert (w[:, 1:] >= w[:, :-1]).all() and not v[:, 0 if lower else -1].imag.any()
    np.testing.assert_array_equal(v[:2], [np.eye(n)] * 2)


@pytest.mark.parametrize(("dtype", "n", "lower"), [(F64, 2, True), (F64, 12, False), (C128, 7, True)])
def test_the_qr_algorithm_gives_lapacks_signs(dtype, n, lower):
    function = partial(linalg.eigh, lower=lower, symmetrize_input=False)
    assert_close(*run("loops", function, random(dtype, 40, n, n)), 1e-10)


@pytest.mark.parametrize("way", [1, -1])
def test_small_eigenvalues_of_a_graded_matrix_keep_their_digits(way):
    scales, noise = 0.25 ** np.arange(12)[::way], random(F64, 9, 12, 12)
    a = (np.eye(12) + (np.tril(np.triu(noise + adjoint(noise), -1), 1)) / 20) * scales * scales[:, None]
    found, _ = run("loops", eigenvalues, a.astype(F32))
    np.testing.assert_allclose(found, np.linalg.eigvalsh(a[:, ::way, ::way]), rtol=1e-4)


def eigenvalues(a, lower=True):
    return linalg.eigh(a, lower=lower, symmetrize_input=False)[1]


@pytest.mark.parametrize(
    ("dtype", "n", "lower", "copies"),
    [(F32, 2, True, 1), (F32, 24, False, 3), (F64, 13, True, 3), (C64, 9, False, 1), (C128, 6, True, 3)],
)
def test_eigenvalues_by_the_qr_algorithm_are_lapacks(dtype, n, lower, copies):
    given = np.concatenate([awkward(dtype, n, n)] * copies)
    found, expected = run("loops", partial(eigenvalues, lower=lower), given)
    assert (abs(found - expected) <= 4 * n * np.finfo(dtype).eps * abs(expected).max(-1, keepdims=True)).all()
    assert (found[:, 1:] >= found[:, :-1]).all()


def test_the_qr_algorithm_is_exact_for_a_diagonal_and_keeps_failures_apart():
    values = np.array([3, -1e-20, 0, 1e-25, 3, -7, 1, 1, 2**-30, 0, 5e4, -0.1], F32)
    a = np.stack([np.diag(np.roll(values, n)) for n in range(20)])
    a[-1, 3, 2], a[-2, 0, 0] = np.inf, np.nan
    found, _ = run("loops", eigenvalues, a)
    np.testing.assert_array_equal(found[:-2], [np.sort(values)] * 18)
    assert np.isnan(found[-2:]).all()


def test_a_large_batch_is_made_tridiagonal_in_chunks():
    a = random(F32, 3, 1501, 13, 13)
    found, expected = run("loops", eigenvalues, a)
    np.testing.assert_allclose(found, expected, atol=2e-5)


@pytest.mark.parametrize(
    ("form", "dtype", "m", "n", "full"),
    [
        ("unrolled", F32, 3, 3, True),
        ("unrolled", C64, 2, 3, True),
        ("loops", F32, 9, 6, False),
        ("loops", C128, 5, 3, True),
        ("lapack", F32, 3, 4, False),
    ],
)
def test_singular_vectors_are_backward_stable(form, dtype, m, n, full):
    a, k = awkward(dtype, m, n), min(m, n)
    (u, s, vh), _ = run(form, partial(linalg.svd, full_matrices=full), a)
    assert_backward_stable(a, u[..., :k] * s[:, None] @ vh[:, :k], u, adjoint(vh))
    assert (s[:, 1:] <= s[:, :-1]).all() and (s >= 0).all()


@pytest.mark.parametrize("form", ["unrolled", "loops"])
def test_lu_and_qr_are_backward_stable(form):
    a = awkward(F32, 4, 4)
    ((lu, _, order), (q, r)), _ = run(form, lambda a: (linalg.lu(a), linalg.qr(a)), a)
    product = (np.tril(lu, -1) + np.eye(4)) @ np.triu(lu)
    assert_backward_stable(np.take_along_axis(a, order[..., None], 1), product)
    assert_backward_stable(a, q @ r, q)


@pytest.mark.parametrize("form", ["unrolled", "loops"])
def test_a_failure_spoils_only_its_own_matrix(form):
    def spoiled(a):
        results = linalg.cholesky(a), *linalg.eigh(a), linalg.svd(a, compute_uv=False), jnp.linalg.inv(a)
        return [~jnp.isfinite(each).reshape(len(a), -1).all(1) for each in results], linalg.eigh(a)[1][:2]

    a = np.stack([np.eye(3, dtype=F32) + 1] * 6)
    a[1] *= -1
    a[2, 1, 1], a[3, 2, 0], a[4] = np.nan, np.inf, 1
    assert_close(*run(form, spoiled, a), 1e-5)


def with_info(target, **letters):
    def call(a):
        rank = a.ndim - 2
        counts = [jax.ShapeDtypeStruct(a.shape[:n], np.int32) for n in (-1, -2)][target == "potrf" :]
        layouts = [(*range(rank), rank + 1, rank), *[None] * len(counts)]
        attributes = {name: np.uint8(ord(letter)) for name, letter in letters.items()}
        ffi = jax.ffi.ffi_call(
            f"lapack_s{target}_ffi", [a, *counts], input_layouts=layouts[:1], output_layouts=layouts
        )
        return ffi(a, **attributes)[1:]

    return call


@pytest.mark.parametrize("form", ["unrolled", "loops"])
def test_pivots_and_info_are_lapacks(form):
    a = np.array([*itertools.product([-1, 0, 1], repeat=9)], F32).reshape(-1, 3, 3)[::7]
    jnp.linalg.det(np.eye(4))  # JAX binds LAPACK on first use
    function = lambda a: (with_info("getrf")(a), with_info("potrf", uplo="U")(a))
    assert_close(*run(form, function, a), 0)


@pytest.mark.parametrize(("n", "copies"), [(3, 1), (10, 8)])
def test_a_matrix_gives_the_same_bits_in_any_company(n, copies):
    a = np.concatenate([awkward(F32, n, n)] * copies)
    others = np.concatenate([a[:1] + 1, 0 * a[1:-1], a[-1:]])
    executable = hloom.compile(module_of(lambda a: (linalg.eigh(a), linalg.svd(a)), a))
    for first, second in zip(executable(a), executable(others)):
        np.testing.assert_array_equal(first[-1], second[-1])


def test_large_matrices_that_many_columns_share_are_turned_once():
    a = np.random.default_rng(0).standard_normal((21, 12, 12), np.float32) + 8 * np.eye(12, dtype=np.float32)
    executable = hloom.compile(module_of(jnp.linalg.inv, a))
    np.testing.assert_allclose(executable(a)[0], np.linalg.inv(a), atol=1e-5)
    assert sum("for many columns" in each.reason for each in executable.report.temporaries) == 1


def test_a_large_batch_is_taken_in_chunks():
    a = random(F64, 3, 26_001, 2, 2)
    ((u, s, vh), w), expected = run("unrolled", lambda a: (linalg.svd(a), jnp.linalg.eigvalsh(a)), a)
    assert_close((s, w), (expected[0][1], expected[1]), 1e-13)
    assert_backward_stable(a, u * s[..., None, :] @ vh, u)


def test_the_reference_gives_what_lapack_gives():
    a, positive = random(C64, 2, 4, 3), np.stack([np.eye(4, dtype=C64) + 1] * 2)

    def function(a, positive):
        return direct(a, positive), linalg.eigh(positive)[1], linalg.svd(a)[1]

    module = optimized(module_of(function, a, positive), Options(1))
    assert not opcodes(*module.computations())["custom-call"]
    found = hloom.compile(hloom.parse(str(module)), "reference")(a, positive)
    assert_close(found, jax.jit(function)(a, positive), 1e-5)


@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 0), (2, 1, 1), (1, 1)])
def test_empty_and_tiny_matrices(shape):
    def factors(a):
        return (
            linalg.cholesky(a),
            linalg.lu(a),
            linalg.eigh(a),
            linalg.qr(a),
            linalg.svd(a),
            jnp.linalg.inv(a),
        )

    a = np.full(shape, 2, F32)
    assert_close(hloom.compile(module_of(factors, a))(a), jax.jit(factors)(a), 1e-6)


def test_narrow_floats_are_factored_in_f32():
    a = ops.make(ops.Parameter(0), shape=hloom.ir.Shape(hloom.ir.ElementType.BF16, (3, 3)))
    module = hloom.ir.Module("m", hloom.ir.Computation.of("main", ops.make(ops.Qr(), a), [a]))
    x = random(F32, 3, 3).astype(a.shape.type.dtype)
    found, expected = (
        [y.astype(F32) for y in hloom.compile(module, name)(x)] for name in ("cpu", "reference")
    )
    assert_close(found, expected, 0.01)


def swaps(a, first, second):
    """JAX's loop over the pivots, if `first` and `second` are what it writes."""
    pivots = linalg.lu(a)[1]

    def step(i, order):
        j = pivots[i]
        return order.at[i].set(first(order, i, j)).at[j].set(second(order, i, j))

    return jax.lax.fori_loop(0, len(pivots), step, jnp.arange(len(a)))


@pytest.mark.parametrize(
    ("function", "shape", "loops"),
    [
        (lambda a: linalg.lu(a)[2], (4, 3), 0),
        (lambda a: linalg.lu(a)[2], (3, 1, 3, 3, 3), 0),
        (lambda a: jax.lax.map(jnp.linalg.inv, a), (2, 3, 3), 1),
        (partial(swaps, first=lambda p, i, j: p[j], second=lambda p, i, j: p[i]), (4, 4), 0),
        (partial(swaps, first=lambda p, i, j: p[j], second=lambda p, i, j: p[j]), (4, 4), 1),
        (partial(swaps, first=lambda p, i, j: p[j - 1], second=lambda p, i, j: p[i]), (4, 4), 1),
    ],
)
def test_only_a_loop_of_swaps_becomes_a_permutation(function, shape, loops):
    a = random(F32, *shape)
    module = optimized(module_of(function, a), Options(1))
    assert opcodes(*module.computations())["while"] == loops
    assert_close(hloom.compile(module, "reference")(a), jax.jit(function)(a), 1e-4)


@pytest.mark.parametrize("left", [True, False])
@pytest.mark.parametrize(("dtype", "batch"), [(F64, ()), (C64, (1,))])
def test_threads_share_the_right_hand_sides_of_one_matrix(dtype, batch, left):
    a, b = random(dtype, *batch, 50, 50) + 20 * np.eye(50, dtype=dtype), random(dtype, *batch, 50, 1201)
    solve = partial(linalg.triangular_solve, left_side=left, transpose_a=True, conjugate_a=True)
    assert_close(*run("lapack", solve, a, b if left else adjoint(b).copy()), 1e-5)


@pytest.mark.parametrize(("left", "lower", "turned"), [*itertools.product([True, False], repeat=3)])
def test_many_right_hand_sides_in_every_mode(left, lower, turned):
    a, b = random(F64, 2, 25, 25) / 5 + np.eye(25), random(F64, 2, *((25, 603) if left else (603, 25)))
    modes = {"left_side": left, "lower": lower, "transpose_a": turned, "unit_diagonal": left == lower}
    assert_close(*run("lapack", partial(linalg.triangular_solve, **modes), a, b), 1e-9)


def test_a_solve_takes_its_rows_as_they_lie():
    a, b = random(F32, 40, 40) / 9 + np.eye(40, dtype=F32), random(F32, 40, 600)
    solve = partial(linalg.triangular_solve, left_side=True, lower=True)
    executable = hloom.compile(module_of(lambda a, b: solve(a, b + 1), a, b))
    assert len(executable.report.kernels) == 2
    np.testing.assert_allclose(executable(a, b)[0], solve(a, b + 1), rtol=1e-4, atol=1e-4)
