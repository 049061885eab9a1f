"""Each way of loading lanes that are not neighbours, for this processor and for AVX2."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import agrees, floats, ids, module_of, rng, text_of
from jax import lax

from hloom.cpu.target import Target


@pytest.fixture(autouse=True, params=["native", "avx2", "slow gathers"])
def processor(request, monkeypatch, tmp_path):
    monkeypatch.setenv("HLOOM_CACHE_DIR", str(tmp_path))
    if request.param != "native":
        request.getfixturevalue("avx2")
    monkeypatch.setattr(Target, "has_slow_gathers", request.param == "slow gathers")


def numbers(dtype, *shape):
    return rng.integers(0, 2 if dtype is np.bool_ else 120, shape).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.int16, np.uint8, np.bool_])
def test_lookups_in_tables_of_every_size(dtype):
    tables = [numbers(dtype, size) for size in (3, 24, 37, 200, 256, 1001)]
    agrees(lambda at, *tables: [table[at % (len(table) + 2)] for table in tables], ids(5000, 1003), *tables)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_bytes_look_up_bytes(dtype):
    tables = [rng.integers(0, 256, size).astype(dtype) for size in (5, 16, 40, 129, 256)]
    at = rng.integers(0, 256, 1003).astype(np.uint8)
    for table in tables:
        agrees(lambda at, table: table.at[at].get(mode="clip"), at, table)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.bool_])
def test_shifted_narrow_rows_at_both_ends_of_their_array(dtype):
    def shifted(x):
        return jnp.roll(x, 1, 1) ^ jnp.roll(x, -3, 1) ^ jnp.pad(x[:, 2:], ((0, 0), (0, 2)))

    agrees(shifted, numbers(dtype, 9, 203))


@pytest.mark.parametrize("dtype", [np.uint8, jnp.bfloat16])
def test_short_rows_of_narrow_elements(dtype):
    tables = [numbers(dtype, 301, width) for width in (2, 3, 4)]
    agrees(lambda at, *tables: [table[at] for table in tables], ids(301, 1003), *tables)


@pytest.mark.parametrize("shift", [-1100, -37, 0, 500])
def test_indices_that_count_up_between_wraps_and_clamps(shift):
    def shifted(x, by):
        at = jnp.arange(1003) + by
        return x[at], x[at % 700], x[jnp.clip(at, 5, 900)], x[jnp.where(at % 40 < 39, at, at + 2)]

    agrees(shifted, floats(1000), np.int32(shift))


@pytest.mark.parametrize("mode", ["constant", "nearest"])
def test_interpolation_loads_neighbours_together(mode):
    def warp(image, at):
        return jax.scipy.ndimage.map_coordinates(image, list(at), 1, mode)

    arguments = floats(30, 41), rng.uniform(-3, 44, (2, 1003)).astype(np.float32)
    agrees(warp, *arguments)
    assert "rarely" in text_of(module_of(warp, *arguments), "loops")


def test_the_neighbour_of_the_last_element_may_be_the_first():
    agrees(lambda x, at: (x[at + 1] - x[at], x[at - 1] * x[at]), floats(300), ids(300, 5003))


def test_strided_windows_with_padding():
    agrees(lambda x: lax.reduce_window(x, 0.0, lax.add, (3, 3), (2, 3), "SAME"), floats(38, 118))


def test_channels_become_planes():
    agrees(lambda x: x.transpose(2, 0, 1) / 255, numbers(np.uint8, 31, 45, 3))


def test_gathers_within_the_rows_of_a_large_array():
    agrees(lambda x, at: jnp.take_along_axis(x, at, 1), floats(1500, 400), ids(400, 1500, 130))


def test_a_fold_down_one_column_of_flags_compiles():
    agrees(lambda flags: jnp.logical_xor.reduce(flags[:, 1]), rng.random((7777, 3)) < 0.5)


@pytest.mark.parametrize("dtype", [np.uint8, np.bool_])
@pytest.mark.parametrize(("width", "count"), [(4, 6), (13, 21), (16, 70), (3, 5)])
def test_short_rows_of_bytes_are_shuffled(dtype, width, count):
    def picked(x, at, each):
        return x[:, at], jnp.take_along_axis(x, each, 1)

    agrees(picked, numbers(dtype, 31, width), ids(width, count), ids(width, 31, count))


def test_a_choice_in_place_is_stored_whole(avx2):
    def search(x, y):
        return lax.fori_loop(0, 5, lambda i, x: jnp.where(y > i, x, y), x)

    arrays = floats(1024), floats(1024) * 4
    agrees(search, *arrays)
    assert "vmaskmov" not in text_of(module_of(search, *arrays), "assembly")


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("times", [2, 3, 4])
def test_repeated_elements(dtype, times):
    def repeated(x, at, updates):
        rows = jnp.repeat(updates, times, 1)
        return x.at[at].max(rows[:, :150]), x.at[at].min(rows[:, 1:151])

    agrees(repeated, numbers(dtype, 5, 150), ids(5, 9), numbers(dtype, 9, 77))


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32, np.complex64, np.bool_])
@pytest.mark.parametrize("channels", [2, 3, 4, 7])
def test_short_records_are_read_in_either_direction(dtype, channels):
    def moved(image):
        return image[:, ::-1], image[::2, ::2], image[:, ::-2, 1], image[..., -1]

    agrees(moved, (9 * floats(5, 203, channels)).round().astype(dtype), tolerance=0)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32, np.complex64])
@pytest.mark.parametrize(("times", "start"), [(2, 0), (2, 1), (3, 2), (37, 5)])
def test_a_repeat_is_read_from_any_phase(dtype, times, start):
    def repeated(x):
        wide = jnp.repeat(x, times, -1)
        return wide[:, start:], wide[:, 1:-1:2] + wide[:, 2::2], wide.ravel()[start:-1]

    agrees(repeated, (40 * floats(3, 203)).round().astype(dtype), tolerance=0)


def test_a_formula_of_one_array_is_computed_only_where_it_is_gathered():
    def picked(x, at):
        return jnp.take_along_axis(x // (x % 7 + 1), at, 0)

    x, at = (floats(2000, 64) * 999).astype(np.int32), (abs(floats(400, 64)) * 300).astype(np.int32)
    assert agrees(picked, x, at).temporary_bytes < x.nbytes / 4
