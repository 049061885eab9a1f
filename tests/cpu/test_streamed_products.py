"""A few rows meet a large matrix where it lies, whatever its layout and however it is quantised."""

import jax.numpy as jnp
import numpy as np
import pytest
from compiled import agrees, floats, rng, schedules


def integers(dtype, *shape):
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max, shape, dtype, True)


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "threads"),
    [(1, 301, 451, 3), (3, 67, 2111, 2), (4, 33, 5000, 1), (7, 1030, 131, 3), (8, 9001, 128, 1)],
)
def test_a_matrix_is_swept_in_order(rows, depth, columns, threads):
    arguments = floats(rows, depth), floats(depth, columns), floats(columns)
    executable = agrees(lambda x, w, b: jnp.abs(x @ w + b), *arguments, threads=threads)
    assert "sweeping" in schedules(executable)


def test_matrices_of_a_batch_and_of_siblings_are_swept():
    def gated(x, gate, up):
        return jnp.einsum("brk,bkn->brn", x, gate).clip(0) * jnp.einsum("brk,bkn->brn", x, up)

    executable = agrees(gated, floats(3, 2, 200), floats(3, 200, 700), floats(3, 200, 700))
    assert schedules(executable).count("sweeping") == 2


def test_products_from_both_sides_share_a_pass():
    executable = agrees(lambda a, x: (a @ x) @ a, floats(1536, 1000), floats(1000), threads=2)
    assert any("then" in each.schedule and "sweeping" in each.schedule for each in executable.report.kernels)


def test_a_filter_is_no_matrix():
    assert "sweeping" not in schedules(agrees(jnp.convolve, floats(20_000), floats(33)))


def test_gathered_rows_are_no_matrix():
    arguments = floats(5000, 128), rng.integers(0, 5000, (100, 40), np.int32), floats(100, 40, 1)
    assert "sweeping" not in schedules(agrees(lambda table, ids, w: (table[ids] * w).sum(1), *arguments))


def test_a_sweep_sums_in_blocks():
    x, w = np.full((2, 40_000), 0.1, np.float32), np.ones((40_000, 128), np.float32)
    (sums,) = agrees(jnp.matmul, x, w, threads=1, tolerance=1e-3)(x, w)
    np.testing.assert_allclose(sums, 4000, rtol=1e-5)


def halves(q, axis):
    return jnp.concatenate([q & 15, q >> 4], axis).astype(jnp.float32)


def decoded(q, axis):
    return jnp.asarray(np.tan(np.linspace(-1, 1.2, 16, dtype=np.float32)))[
        jnp.concatenate([q & 15, q >> 4], axis)
    ]


K, N = 512, 260
QUANTISED = {
    "bytes": (lambda q, s: q * s, np.int8, (K, N), (N,)),
    "bytes by rows": (lambda q, s: (q * s).T, np.int8, (N, K), (N, 1)),
    "bytes in groups": (lambda q, s: (q * s).reshape(K, N), np.uint8, (8, 64, N), (8, 1, N)),
    "halves": (lambda q, s: ((halves(q, 1) - 3) * s).reshape(K, N), np.uint8, (16, 16, N), (16, 1, N)),
    "halves by rows": (
        lambda q, s: ((halves(q, 2) - 8) * s).reshape(N, K).T,
        np.uint8,
        (N, 16, 16),
        (N, 16, 1),
    ),
    "halves less a fraction": (lambda q, s: ((halves(q, 1) - 7.5) * s).T, np.uint8, (N, K // 2), (N, 1)),
    "signed halves": (lambda q, s: ((halves(q, 1) - 8) * s).T, np.int8, (N, K // 2), (N, 1)),
    "alternating halves": (
        lambda q, s: ((halves(q, 2) - 8).reshape(N, K) * s).T,
        np.uint8,
        (N, K // 2, 1),
        (N, 1),
    ),
    "halves with signs": (
        lambda q, s: (jnp.concatenate([q << 4 >> 4, q >> 4], 1) * s).T,
        np.int8,
        (N, K // 2),
        (N, 1),
    ),
    "fields across the halves": (
        lambda q, s: (jnp.concatenate([q >> 2 & 15, q & 31], 1) * s).T,
        np.uint8,
        (N, K // 2),
        (N, 1),
    ),
    "powers and quotients": (lambda q, s: (((jnp.int8(1) << q) + 100 // q) * s).T, np.int8, (N, K), (N, 1)),
    "codes": (lambda q, s: (decoded(q, 1) * s).reshape(K, N), np.uint8, (16, 16, N), (16, 1, N)),
    "codes by rows": (lambda q, s: (decoded(q, 1) * s).T, np.uint8, (N, K // 2), (N, 1)),
    "eighths of words": (
        lambda q, s: (q >> jnp.arange(0, 32, 4)[:, None] & 15).reshape(K, N) * s,
        np.int32,
        (K // 8, 1, N),
        (N,),
    ),
}


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("name", QUANTISED)
def test_weights_are_dequantised_in_registers(name, rows):
    weights, dtype, packed, scales = QUANTISED[name]
    arguments = floats(rows, K), integers(dtype, *packed), floats(*scales)
    assert agrees(lambda x, q, s: x @ weights(q, s), *arguments).temporary_bytes < 32_000


@pytest.mark.parametrize("name", QUANTISED)
def test_each_weight_has_the_value_that_the_program_gives_it(name):
    weights, dtype, packed, scales = QUANTISED[name]
    picks = np.eye(K, dtype=np.float32)[[0, 17, K - 1]]
    agrees(lambda x, q, s: x @ weights(q, s), picks, integers(dtype, *packed), floats(*scales), tolerance=0)


@pytest.mark.parametrize("rows", [1, 3])
def test_a_large_transposed_matrix_is_read_in_strands(rows):
    agrees(lambda x, w: jnp.tanh(x @ w.T / 20), floats(rows, 301), floats(402, 301), threads=3)


@pytest.mark.parametrize("rows", [(), (3,)])
def test_a_complex_matrix(rows):
    def parts(x, w):
        return (x @ w).real, (x @ w).imag

    x, w = (floats(*shape) + 1j * floats(*shape) for shape in ((*rows, 300), (300, 450)))
    agrees(parts, x, w)


@pytest.mark.parametrize(("rows", "dtype"), [(9, np.float32), (17, np.int8), (24, jnp.bfloat16)])
def test_more_rows_sweep_weights_that_come_from_memory(rows, dtype):
    def layer(x, w, others):
        return x @ w.astype(np.float32), others[0]

    x, w = floats(rows, 531), (20 * floats(531, 300)).astype(dtype)
    assert "sweeping" in schedules(agrees(layer, x, w, np.zeros(5 << 20, np.float32)))
    assert "sweeping" not in schedules(agrees(layer, x, w, np.zeros(5, np.float32)))
