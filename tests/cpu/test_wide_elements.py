"""Complex numbers and 64-bit integers stay in vectors, where a processor has no instruction for them."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import agrees, floats, ids, module_of, rng, schedules

import hloom


@pytest.fixture(autouse=True)
def wide_types():
    with jax.enable_x64(True):
        yield


def whole_numbers(dtype, *shape):
    """Their sums and products are exact."""
    return (np.round(floats(*shape) * 3) + 1j * np.round(floats(*shape) * 3)).astype(dtype)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_sums_of_complex_numbers(dtype):
    def sums(x, y, at):
        return x - (y + x) + (1 - 2j), -x + y[:, :1], x.at[at].add(y), x.at[:, at].add(y[:, :9]), x[:, at]

    x, y = whole_numbers(dtype, 2, 9, 67)
    agrees(sums, x, y, ids(9, 9))


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize(
    ("formula", "left", "right"),
    [
        ("ik,kj->ij", (9, 40), (40, 13)),
        ("kbi,jbk->bij", (8, 3, 11), (17, 3, 8)),
        ("akc,kd->acd", (3, 9, 5), (9, 8)),
    ],
)
def test_a_complex_product_is_one_real_product(dtype, formula, left, right):
    def product(x, y):
        return jnp.einsum(formula, x, y)

    x, y = whole_numbers(dtype, *left), whole_numbers(dtype, *right)
    agrees(product, x, y)
    assert len(re.findall(r" dot\(", hloom.explain(module_of(product, x, y)).stage("simplify"))) == 1


def test_a_complex_vector_sweeps_a_narrow_matrix():
    x, w = whole_numbers(np.complex128, 15001), whole_numbers(np.complex128, 15001, 9)
    assert "sweeping" in schedules(agrees(jnp.dot, x, w))


def integers_of_every_size(dtype):
    """Each run of 64 has one size, so that whole vectors are small, or large, or at the edge between."""
    runs = [rng.integers(-(1 << bits), 1 << bits, 64) for bits in (2, 20, 49, 50, 51, 53, 63)]
    edges = [sign * (1 << bits) + rng.integers(-2, 1, 64) for bits in (32, 50, 62) for sign in (1, -1)]
    return np.concatenate([*runs, *map(abs, runs), *edges, [np.iinfo(np.int64).min]]).astype(dtype)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_quotients_of_every_size(dtype):
    def quotients(x, y):
        return [divide(x, by) for divide in (jax.lax.div, jax.lax.rem) for by in (y, dtype(7), dtype(3**33))]

    values = integers_of_every_size(dtype)
    agrees(quotients, *np.broadcast_arrays(values, values[::16, None]))


def test_integers_of_every_size_are_rounded_once():
    values = integers_of_every_size(np.int64)
    (result,) = hloom.compile(module_of(lambda x: x.astype(np.float64), values))(values)
    assert result.tobytes() == values.astype(np.float64).tobytes()


def test_leading_zeros_of_every_count():
    powers = np.uint64(1) << np.arange(64, dtype=np.uint64)
    agrees(jax.lax.clz, np.concatenate([powers, powers - np.uint64(1), ~powers, powers | np.uint64(1)]))


@pytest.mark.parametrize("width", [2, 3, 4])
def test_a_few_wide_elements_are_a_row_of_a_scatter(width):
    x, updates = whole_numbers(np.complex128, 70, width), whole_numbers(np.complex128, 301, width)
    assert "rows in" in schedules(agrees(lambda x, at, y: x.at[at].add(y), x, ids(70, 301), updates))


def test_a_tall_complex_product():
    agrees(lambda x, y: x.T @ y, *(whole_numbers(np.complex128, 3301, width) for width in (9, 21)))


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_products_of_interleaved_parts_have_the_bits_of_separate_ones(dtype):
    def products(a, b):
        whole = a * b - (0.6 + 0.8j) * a * b[0]
        return whole, jax.lax.complex(a.imag * b.imag, a.real * b.real), a * b

    a, b = ((floats(1003) + 1j * floats(1003)).astype(dtype) for _ in range(2))
    a[:3] = np.inf, complex(0, np.nan), -0.0
    module = module_of(products, a, b)
    for mine, theirs in zip(
        hloom.compile(module)(a, b), hloom.compile(module, "reference")(a, b), strict=True
    ):
        np.testing.assert_allclose(mine, theirs, rtol=1e-5)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(mine.real, a.real * b.real - a.imag * b.imag)
        np.testing.assert_array_equal(mine.imag, a.real * b.imag + a.imag * b.real)


@pytest.mark.parametrize("backend", ["cpu", "cuda-emulated"])
@pytest.mark.parametrize("donate", [[], [0]])
def test_a_product_reads_the_parts_of_a_complex_argument_where_they_lie(backend, donate):
    a, b = (floats(*shape, 2).view(np.complex64)[..., 0] for shape in ((300, 200), (200, 3)))
    run = hloom.compile(module_of(lambda a, b: (a * 2j, a @ b), a, b), backend, donate=donate)
    doubled, product = run(a.copy(), b)
    np.testing.assert_array_equal(doubled, a * 2j)
    np.testing.assert_allclose(product, a @ b, rtol=1e-4, atol=1e-3)
    assert donate or not any("real" in each.name for each in run.report.kernels)
