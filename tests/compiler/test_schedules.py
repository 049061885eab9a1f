"""Each schedule is reached, and gives XLA's results, the same on every run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import agrees, module_of, schedules, text_of
from jax import lax

import hloom

rng = np.random.default_rng(0)


def floats(*shape):
    return rng.standard_normal(shape, dtype=np.float32)


def ids(bound, *shape):
    """A few are out of range."""
    return rng.integers(-2, bound + 2, shape, dtype=np.int32)


def segments(count, reduce=jax.ops.segment_sum, **flags):
    return lambda rows, at: reduce(rows, at, count, **flags)


SCATTERS = {
    "private": (segments(301), (floats(100_003), ids(301, 100_003)), "a private copy"),
    "private records": (
        segments(99, jax.ops.segment_max),
        (floats(50_001, 3), ids(99, 50_001)),
        "a private copy",
    ),
    "owned rows": (segments(9001), (floats(20_011, 24), ids(9001, 20_011)), "owns a range"),
    "owned elements": (segments(600_001), (floats(100_003), ids(600_001, 100_003)), "owns a range"),
    "sorted rows": (
        segments(503, indices_are_sorted=True),
        (floats(20_011, 100), np.sort(ids(503, 20_011))),
        "sorted indices",
    ),
    "sorted elements": (
        segments(5003, indices_are_sorted=True),
        (floats(100_003), np.sort(ids(5003, 100_003))),
        "sorted indices",
    ),
    "batched": (jax.vmap(segments(77)), (floats(41, 3001), ids(77, 41, 3001)), "cannot meet"),
    "shared indices": (
        lambda rows, at: jax.vmap(lambda row: jax.ops.segment_sum(row, at, 77))(rows),
        (floats(41, 3001), ids(77, 3001)),
        "cannot meet",
    ),
}


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("name", SCATTERS)
def test_scatters(name, threads):
    function, arguments, schedule = SCATTERS[name]
    executable = agrees(function, *arguments, threads=threads)
    assert (schedule if threads > 1 else "one thread") in schedules(executable)


def test_the_last_overwrite_wins_on_several_threads():
    at, rows = ids(9000, 30_000) % 9000, floats(30_000, 16)
    executable = agrees(lambda at, rows: jnp.zeros((9000, 16)).at[at].set(rows), at, rows, threads=3)
    expected = np.zeros((9000, 16), np.float32)
    for row, values in zip(at, rows):
        expected[row] = values
    np.testing.assert_array_equal(executable(at, rows)[0], expected)
    assert "on 3 threads" in schedules(executable)


PRODUCTS = {
    "plain": ("mk,kn->mn", (67, 130), (130, 201)),
    "left transposed": ("km,kn->mn", (130, 67), (130, 201)),
    "right transposed": ("mk,nk->mn", (67, 130), (201, 130)),
    "result transposed": ("mk,kn->nm", (67, 130), (130, 21)),
    "batched": ("bhmk,bhnk->bhmn", (3, 2, 35, 17), (3, 2, 50, 17)),
    "skinny": ("mk,kn->mn", (1001, 40), (40, 5)),
    "short columns": ("aibj,jcid->abcd", (5, 7, 9, 6), (6, 11, 7, 10)),
    "overlapping columns": ("bmk,bkn->bmn", (7, 20, 33), (7, 33, 71)),
    "long": ("km,kn->mn", (9001, 13), (9001, 18)),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_with_an_epilogue(name):
    formula, left, right = PRODUCTS[name]
    executable = agrees(
        lambda a, b: jnp.abs(jnp.einsum(formula, a, b)) + 1, floats(*left), floats(*right), threads=3
    )
    assert "in registers" in schedules(executable)


@pytest.mark.parametrize("layout", [("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW")])
def test_convolutions_and_their_gradients(layout):
    def loss(x, w):
        return (lax.conv_general_dilated(x, w, (2, 1), "SAME", dimension_numbers=layout) ** 2).sum()

    sizes = {"N": 3, "H": 13, "W": 18, "C": 9}, {"H": 3, "W": 2, "I": 9, "O": 20}
    arguments = [floats(*(size[letter] for letter in order)) for size, order in zip(sizes, layout)]
    assert "in registers" in schedules(agrees(jax.grad(loss, (0, 1)), *arguments))


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.bool_])
def test_transposes(dtype):
    x = (floats(3, 45, 70) * 3).astype(np.int32).astype(dtype)
    assert "turned in registers" in schedules(agrees(lambda x: x.transpose(0, 2, 1), x))


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("reduce", [jnp.sum, jnp.max, jnp.argmin])
def test_long_reductions(reduce, axis):
    executable = agrees(lambda x: reduce(x, axis), floats(20_011, 37), threads=3)
    assert "on 3 threads" in schedules(executable)


@pytest.mark.parametrize("length", [1, 3, 40, 1000])
def test_extremes_keep_nan_and_the_sign_of_zero(length):
    specials = np.float32([0.0, -0.0, np.nan, -np.inf, 1.0, -1.0])
    a, b = (np.repeat(each.ravel()[:, None], length, 1) for each in np.meshgrid(specials, specials))

    def extremes(a, b):
        both = jnp.concatenate([a, b], 1)
        return lax.max(a, b), lax.min(a, b), both.max(1), both.min(1), lax.max(a, 0.0), lax.min(a, 0.0)

    larger, smaller, top, bottom, positive, negative = agrees(extremes, a, b)(a, b)
    zeros = (a == 0) & (b == 0)
    for most, least in ((larger, smaller), (top[:, None], bottom[:, None])):
        assert np.all((np.signbit(most) == (np.signbit(a) & np.signbit(b)))[zeros])
        assert np.all((np.signbit(least) == (np.signbit(a) | np.signbit(b)))[zeros])
    assert not np.signbit(positive[a == 0]).any()
    assert np.array_equal(np.signbit(negative[a == 0]), np.signbit(a[a == 0]))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("axis", [0, 1])
def test_prefix_sums(axis, reverse):
    executable = agrees(lambda x: lax.cumsum(x, axis, reverse), ids(100, 301, 203))
    assert ("running total", "scanned by doubling")[axis] in schedules(executable)


def test_a_softmax_runs_tile_by_tile():
    x = floats(2003, 300)
    executable = agrees(lambda x: jax.nn.softmax(jnp.tanh(x)), x)
    assert len(executable.report.kernels) == 1
    assert executable.temporary_bytes < x.nbytes / 10


def test_branches_may_return_arrays_of_different_shapes():
    def choose(flag, x):
        return lax.cond(flag, lambda: (x.sum(), x.T, x[0] * 2), lambda: (x.max(), -x.T, x[1]))

    for flag in (True, False):
        agrees(choose, np.bool_(flag), floats(6, 20))


def test_a_record_may_hold_one_value_twice():
    def deposit(x, at):
        return jax.ops.segment_sum(jnp.stack([x, x, -x], 1), at, 50)

    agrees(deposit, floats(1000), ids(50, 1000))


@pytest.mark.parametrize("length", [40, 295, 300_001])
@pytest.mark.parametrize("pick", ["argmax", "argmin"])
def test_the_first_nan_or_the_first_of_equals_is_picked(pick, length):
    x = np.round(floats(2, length))
    x[0, [26, 33, length - 2]] = np.nan
    function = getattr(jnp, pick)
    for row in x:
        assert agrees(function, row, threads=3)(row)[0] == getattr(np, pick)(row)


@pytest.mark.parametrize("formula", ["ki,kj->ij", "ik,jk->ij"])
@pytest.mark.parametrize("depth", [70, 9001])
def test_half_of_a_symmetric_product_is_computed(formula, depth):
    x = floats(depth, 83) if formula[0] == "k" else floats(83, depth)
    executable = agrees(lambda x: jnp.einsum(formula, x, x) + jnp.arange(83), x, threads=3)
    assert "upper half" in schedules(executable)


@pytest.mark.parametrize("depth", [64, 77])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])
def test_products_of_narrow_integers(dtype, depth):
    limits = np.iinfo(dtype)
    a, b = (rng.integers(limits.min, limits.max, s, dtype, True) for s in ((30, depth), (depth, 50)))
    a[0], b[:, 0] = limits.min, limits.min
    executable = agrees(lambda a, b: jnp.matmul(a, b, preferred_element_type=jnp.int32), a, b)
    np.testing.assert_array_equal(executable(a, b)[0], a.astype(np.int32) @ b.astype(np.int32))


@pytest.mark.parametrize("rows", [2, 5, 8])
def test_a_few_rows_meet_a_transposed_matrix_where_it_lies(rows):
    executable = agrees(lambda x, w: jnp.tanh(x @ w.T / 20), floats(rows, 301), floats(203, 301))
    assert executable.temporary_bytes < 10_000


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize(("taps", "strides"), [(3, (2, 2)), (4, (2, 3))])
def test_a_transposed_convolution_runs_by_phases_and_keeps_its_nans(taps, strides, padding):
    x, kernel = floats(4, 15, 13, 16), floats(taps, taps, 16, 16)
    x[0, 5, 5, 0] = kernel[0, 1, 2, 3] = np.inf
    module = module_of(lambda x, w: lax.conv_transpose(x, w, strides, padding), x, kernel)
    (wanted,) = hloom.compile(module, backend="reference")(x, kernel)
    np.testing.assert_allclose(hloom.compile(module)(x, kernel)[0], wanted, atol=1e-3)
    assert text_of(module, "loops").count("in registers") >= strides[0] * strides[1]


@pytest.mark.parametrize("dtype", [np.float32, np.int16, np.uint8])
@pytest.mark.parametrize("width", [2, 3, 5, 10, 24])
def test_short_rows_are_reduced_side_by_side(width, dtype):
    def reduce(x, at):
        return x.argmax(1), x.max(1), x[at].min(1)

    agrees(reduce, rng.integers(0, 100, (1003, width)).astype(dtype), ids(1003, 517))


@pytest.mark.parametrize("reduce", [jnp.sum, jnp.max, jnp.argmax])
def test_a_large_array_is_reduced_band_by_band(reduce):
    x = np.round(floats(3000, 250) * 3)
    executable = agrees(lambda x: reduce(x - x.max(1, keepdims=True), 0), x, threads=3)
    assert sum(kernel.bytes for kernel in executable.report.kernels) < 1.3 * x.nbytes


@pytest.mark.parametrize("shape", [(1000,), (67, 203)])
def test_the_edges_of_rolls_and_pads(shape):
    def neighbours(x):
        return (
            jnp.roll(x, 3, -1)
            - jnp.roll(x, -20, -1)
            + jnp.pad(x[..., 2:-1], [(0, 0)] * (x.ndim - 1) + [(1, 2)])
        )

    agrees(neighbours, floats(*shape), threads=3)


@pytest.mark.parametrize("columns", [97, 417])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.int8, np.int16])
def test_a_narrowed_tail_of_one_lane_spares_its_neighbours(dtype, columns):
    a, b = (rng.integers(0, 2, shape).astype(np.float32) for shape in ((5, 56), (56, columns)))
    executable = hloom.compile(module_of(lambda a, b: (a @ b).astype(dtype), a, b))
    np.testing.assert_array_equal(executable(a, b)[0], (a @ b).astype(dtype))
