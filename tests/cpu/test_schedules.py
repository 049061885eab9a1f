"""Each schedule is reached, and gives XLA's results, the same on every run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import agrees, floats, ids, module_of, rng, schedules, text_of
from jax import lax

import hloom
from hloom.cpu.schedule.maps import peeling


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
    "sorted elements, some out of range": (
        lambda values, at, table: segments(701, indices_are_sorted=True)(values * table[abs(at)], at),
        (floats(300_007), np.sort(ids(800, 300_007)) - 50, floats(800)),
        "sorted indices",
    ),
    "shared indices, in pairs of rows": (
        lambda x, rows, at: x.at[:, at].set(rows, mode="drop"),
        (floats(80, 77), floats(80, 1001), ids(90, 1001)),
        "cannot meet",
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


@pytest.mark.parametrize("reduce", [jax.ops.segment_sum, jax.ops.segment_min])
def test_runs_of_equal_indices_need_no_flag(reduce):
    at = np.repeat(ids(19, 30_000), rng.integers(1, 12, 30_000))
    arguments = ids(100, len(at)), at
    agrees(segments(19, reduce), *arguments, threads=3)
    assert "shifted" in text_of(module_of(segments(19, reduce), *arguments), "loops")


@pytest.mark.parametrize("how", ["add", "set"])
def test_indices_that_count_up_update_whole_vectors(how):
    def overlap(frames):
        return getattr(jnp.zeros(21_000).at[7 * jnp.arange(2900)[:, None] + jnp.arange(100)], how)(frames)

    assert "rows in" in schedules(agrees(overlap, floats(2900, 100), threads=3))


def test_the_last_overwrite_wins_on_several_threads():
    at, rows = ids(9000, 30_000) % 9000, floats(30_000, 16)
    executable = agrees(lambda at, rows: jnp.zeros((9000, 16)).at[at].set(rows), at, rows, threads=3)
    expected = np.zeros((9000, 16), np.float32)
    for row, values in zip(at, rows):
        expected[row] = values
    np.testing.assert_array_equal(executable(at, rows)[0], expected)
    assert "on 3 threads" in schedules(executable)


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

    # NumPy is the oracle: some versions of XLA drop a NaN from a long reduction.
    results = hloom.compile(module_of(extremes, a, b), threads=2)(a, b)
    most, least = np.maximum(a, b), np.minimum(a, b)
    expected = most, least, most.max(1), least.min(1), np.maximum(a, 0), np.minimum(a, 0)
    for mine, theirs in zip(results, expected, strict=True):
        np.testing.assert_array_equal(mine, theirs, strict=True)
    larger, smaller, top, bottom, positive, negative = results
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


@pytest.mark.parametrize("running", [lax.cumsum, lax.cumprod])
@pytest.mark.parametrize("axis", [0, 1])
def test_prefix_sums_of_complex_numbers_take_linear_time(axis, running):
    x = (1j ** ids(4, 301, 203)).round().astype(np.complex64)
    expected = "scanned by doubling" if (axis, running) == (1, lax.cumsum) else "running total"
    assert expected in schedules(agrees(lambda x: running(x, axis), x))


def test_a_running_parity_takes_linear_time():
    def parity(x):
        return lax.reduce_window(x, np.int32(0), lax.bitwise_xor, x.shape, (1,), [(len(x) - 1, 0)])

    assert "scanned by doubling" in schedules(agrees(parity, ids(1000, 2003)))


@pytest.mark.parametrize(("size", "stride"), [(2, 1), (3, 2)])
def test_a_small_window_is_summed_in_index_order(size, stride):
    def pool(x):
        return lax.reduce_window(x, 0.0, lax.add, (size, size), (stride, stride), "VALID")

    x = floats(13, 13)
    windows = np.lib.stride_tricks.sliding_window_view(x, (size, size))[::stride, ::stride]
    expected = sum(windows[..., row, column] for row, column in np.ndindex(size, size))
    np.testing.assert_array_equal(hloom.compile(module_of(pool, x))(x)[0], expected)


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


@pytest.mark.parametrize("rows", [22, 32])
@pytest.mark.parametrize("pick", [jnp.argmax, jnp.argmin])
def test_each_column_picks_its_first_nan_or_the_first_of_equals(pick, rows):
    x = np.round(floats(rows, 43))
    agrees(lambda x: pick(x, 0), x.astype(np.int32))
    x[rng.integers(0, rows, 40), rng.integers(0, 20, 40)] = np.nan
    agrees(lambda x: pick(x, 0), x)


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


@pytest.mark.parametrize("in_place", [False, True])
def test_a_long_body_overlaps_its_last_vector_unless_it_works_in_place(monkeypatch, in_place):
    def step(x):
        return jnp.sin(x if in_place else x[::-1]) + 1

    def looped(x):
        return jax.lax.fori_loop(0, 3, lambda _, x: step(x), x)

    monkeypatch.setenv("HLOOM_CACHE", "0")
    monkeypatch.setattr(peeling, "LEAST_NODES_UNCOPIED", 1)
    x = floats(20003)
    agrees(looped, x)
    assert ("for vector" in text_of(module_of(looped, x), "loops")) != in_place


@pytest.mark.parametrize("turn", [jnp.rot90, lambda x: jnp.rot90(x, 3), lambda x: x[::-1, ::-1].T + x.T])
def test_rotations_are_turned_in_registers(turn):
    assert "turned in registers" in schedules(agrees(turn, floats(67, 45)))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("combine", ["add", "max"])
def test_long_runs_of_sorted_rows(combine, threads):
    def segments(x, at):
        return getattr(jnp.zeros((50, 16)).at[at], combine)(
            x, indices_are_sorted=True, wrap_negative_indices=False
        )

    agrees(segments, floats(20_003, 16), np.sort(ids(50, 20_003)), threads=threads)
