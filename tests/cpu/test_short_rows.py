"""Short rows, small windows and interleaved pieces fill the lanes."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import agrees, floats, ids, module_of, schedules, text_of
from jax import lax

from hloom.cpu.schedule.maps.peeling import pieces
from hloom.loops.nodes import INDEX, Buffer, counter


@pytest.mark.parametrize("padding", ["SAME", "VALID", [(0, 4), (7, 0), (0, 0)]])
@pytest.mark.parametrize("width", [1, 3, 4])
def test_a_padded_window_over_short_rows(width, padding):
    def pools(x):
        pairs = (0.0, lax.add), (-np.inf, lax.max)
        return [lax.reduce_window(x, *pair, (3, 5, 1), (1, 1, 1), padding) for pair in pairs]

    x = floats(5, 301, width)
    agrees(pools, x)
    assert "fold" not in text_of(module_of(pools, x), "loops")


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.complex64])
@pytest.mark.parametrize("shape, axis", [((1001,), 0), ((67, 5), 0), ((30, 39), 1)])
def test_a_scan_by_halving_fills_no_padding(dtype, shape, axis):
    def scan(x):
        return lax.associative_scan(jnp.add, x, axis=axis)

    x = np.round(floats(*shape)).astype(dtype)
    names = [each.name for each in agrees(scan, x).report.temporaries if each.bytes > x.nbytes // 2]
    assert not any(name.startswith("pad") for name in names)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32])
@pytest.mark.parametrize("stride", [2, 3, 4])
def test_a_field_that_is_chosen_at_run_time(dtype, stride):
    x = (abs(floats(256, stride)) * 50).astype(dtype)
    agrees(lambda x, at: (x[:, at], x.ravel()[1::stride]), x, np.int32(stride - 1))


@pytest.mark.parametrize("width", [5, 7, 15, 23])
def test_the_end_of_a_row_leaves_the_next_alone(width):
    def rows(x):
        return lax.fori_loop(1, 9, lambda i, x: x.at[9 - i].add(x[10 - i]), x), jnp.stack([x, -x], 2)[:, 1:]

    agrees(rows, floats(12, width))


@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.complex64])
@pytest.mark.parametrize("shape", [(64, 96), (75, 41), (161, 300)])
def test_tiles_that_overlap_count_once(dtype, shape):
    def turned(x, y):
        return x.T, lax.fori_loop(0, 3, lambda i, y: y + (x + i.astype(dtype)).T, y)

    agrees(turned, *(np.round(floats(*each) * 4).astype(dtype) for each in (shape, shape[::-1])), threads=3)


@pytest.mark.parametrize("width", [2, 3, 4])
def test_records_of_booleans(width):
    def moved(x, at):
        return x.T, x[:, at], x[::-1, 0], x.ravel()[::-1], jnp.stack([x[:, 1], ~x[:, 0]], 1)

    agrees(moved, floats(333, width) > 0, np.int32(1))


@pytest.mark.parametrize("combine", ["set", "add"])
@pytest.mark.parametrize("places", [[1, 1], [2, 0, 2], [0, 7, 1, 0]])
def test_a_few_updates_to_each_of_many_rows(places, combine):
    def update(x, values, at):
        return getattr(x.at[:, at], combine)(jnp.tanh(values))

    arguments = floats(1003, 3), floats(1003, len(places)), np.int32(places)
    assert "in 2 lanes" not in schedules(agrees(update, *arguments, threads=2))


def test_the_widest_elements_move_in_vectors():
    def edges(z, keep):
        return jnp.pad(z, ((1, 1), (0, 0)), "reflect"), jnp.where(keep, z[::-1, ::-1], z), z[:, ::3]

    with jax.enable_x64(True):
        z = floats(40, 31).astype(float) + 1j * floats(40, 31)
        assert "lanes" in schedules(agrees(edges, z, floats(40, 31) > 0))


@pytest.mark.parametrize("taps", [3, 7])
def test_the_taps_of_a_depthwise_gradient_share_a_pass_in_memory_order(taps):
    def gradient(x, w, g):
        layout = "NHWC", "HWIO", "NHWC"
        forward = partial(lax.conv_general_dilated, x, window_strides=(1, 1), padding="SAME")
        return jax.vjp(partial(forward, dimension_numbers=layout, feature_group_count=20), w)[1](g)

    arguments = floats(3, 11, 13, 20), floats(taps, taps, 1, 20), floats(3, 11, 13, 20)
    agrees(gradient, *arguments)
    text = text_of(module_of(gradient, *arguments), "loops")
    assert re.search(rf"from {', '.join('0' * taps)} over \w+ < 3, \w+ < 11, \w+ < 13", text)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
@pytest.mark.parametrize("stride", [2, 3, 5])
def test_strided_windows_of_narrow_elements_at_both_ends_of_a_buffer(dtype, stride):
    def pool(x):
        return lax.reduce_window(x, dtype(0), lax.add, (3, stride + 2), (2, stride), "SAME")

    agrees(pool, (abs(floats(9, 1003)) * 50).astype(dtype))


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("channels", [2, 3, 5])
def test_an_image_is_turned_in_registers_with_its_channels(dtype, channels):
    x = (abs(floats(70, 45, channels)) * 50).astype(dtype)
    assert "turned" in schedules(agrees(lambda x, gain: (x * gain).T, x, x[0, 0]))


@pytest.mark.parametrize(("length", "offsets"), [(5, (0, 561)), (200, (-900, 400)), (200, (0, 9000))])
def test_edges_that_a_loop_never_reaches_do_not_lengthen_it(length, offsets):
    lane, starts = counter("i", length), Buffer("starts", INDEX, 1, bounds=offsets)
    at = starts[0] + lane
    covered = [range(name.lo, name.hi + 1) for name, *_ in pieces((at <= 562, at >= 0), lane, 8)]
    assert [n for piece in covered for n in piece] == list(range(length))


@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.complex64])
@pytest.mark.parametrize("shape", [(2, 35, 131), (3, 2, 9, 17, 2), (3, 7, 5, 6, 3)])
def test_short_dimensions_join_on_both_sides_of_a_transpose(dtype, shape):
    def turned(x, y):
        return x.T, lax.fori_loop(0, 2, lambda i, y: y + (x + i.astype(dtype)).T, y)

    arrays = (np.round(floats(*each) * 4).astype(dtype) for each in (shape, shape[::-1]))
    assert "turned in registers" in schedules(agrees(turned, *arrays, threads=3))


@pytest.mark.parametrize("rows", [5, 7, 9])
def test_a_long_function_of_a_narrow_transpose_runs_after_it(rows):
    agrees(lambda x, y: jax.nn.gelu(x.T + y), floats(rows, 1003), floats(1003, rows))


@pytest.mark.parametrize("padding", ["SAME", "VALID", [(1, 0), (2, 1), (0, 0)]])
@pytest.mark.parametrize(("sizes", "strides"), [((2, 3, 1), (2, 3, 1)), ((3, 4, 5), (2, 4, 5))])
def test_the_gradient_of_a_pool_repeats_its_elements(sizes, strides, padding):
    def loss(x):
        return (lax.reduce_window(x, 0.0, lax.add, sizes, strides, padding) ** 2).sum()

    x = floats(11, 38, 21)
    temporaries = agrees(jax.grad(loss), x).report.temporaries
    assert sizes != strides or all(each.bytes < x.nbytes for each in temporaries)


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.float32])
@pytest.mark.parametrize("width", [2, 3, 4])
def test_long_folds_down_short_rows(dtype, width):
    x = (floats(2001, 52, width) > 3).astype(dtype)
    agrees(lambda x: (x.max((0, 1)), x.max((0, 2)), x.reshape(-1, width).sum(0, np.float32)), x)


@pytest.mark.parametrize("dtype", [np.int8, np.float32])
def test_rows_of_a_join_choose_their_source_once(dtype):
    def joined(x, y):
        return jnp.concatenate([x, x * x]) + y, jnp.pad(x, ((2, 1), (0, 0), (1, 0)), constant_values=1) * 2

    x, y = (np.round(floats(*shape) * 4).astype(dtype) for shape in ((601, 2, 31), (1202, 1, 31)))
    agrees(joined, x, y)
    assert "else:" in text_of(module_of(joined, x, y), "loops")


@pytest.mark.parametrize("combine", ["add", "set", "max"])
def test_a_window_of_short_dimensions_is_one_row_which_threads_share(combine):
    def scatter(x, at, updates):
        return getattr(x.at[at], combine)(updates)

    arrays = floats(3, 1539, 4, 2), np.array([2, 0, 5, 2, -1, 0, 2], np.int32), floats(7, 1539, 4, 2)
    assert "pieces of the rows" in schedules(agrees(scatter, *arrays, threads=3))


@pytest.mark.parametrize("dtype", [np.bool_, np.int16, np.float32])
@pytest.mark.parametrize("width", [5, 7, 11])
def test_a_tile_reads_past_short_rows_but_not_past_their_array(dtype, width):
    def turned(x):
        return x.T, jnp.roll(x, 40, 0).T.astype(np.complex64), x[:, ::-1].T

    agrees(turned, np.round(floats(333, width)).astype(dtype))


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32])
@pytest.mark.parametrize(("shape", "slots"), [((9001,), 4), ((7, 3, 131), 2), ((40, 70), 3)])
def test_a_scatter_into_few_slots_is_a_fold_for_each(dtype, shape, slots):
    def scatters(x, at, updates):
        return x.at[..., at].max(updates), x.astype(np.int32).at[..., at].add(updates.astype(np.int32))

    x, updates = (np.round(floats(*each) * 9).astype(dtype) for each in ((*shape[:-1], slots), shape))
    assert "one by one" not in schedules(agrees(scatters, x, ids(slots - 1, shape[-1]) - 1, updates))


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.float32])
@pytest.mark.parametrize("width", [7, 27])
def test_rows_are_read_in_the_pieces_that_were_stored(dtype, width):
    def running(x, at):
        return x.at[at].max(x[::-1]), lax.cummax(x.astype(np.int8), 0)

    agrees(running, np.round(floats(40, width)).astype(dtype), ids(9, 40))


@pytest.mark.parametrize("shape", [(1003, 2), (3, 101, 7), (101, 5, 3)])
def test_a_long_combiner_scans_short_lines_side_by_side(shape):
    executable = agrees(lambda x: lax.cumlogsumexp(x, 1 + (shape[0] == 3), reverse=True), floats(*shape))
    assert not re.search(r"in [12] lanes", schedules(executable))


def test_a_scatter_turns_large_updates_first():
    def scatter(x, at, updates):
        return x.at[:, at].add(updates.T)

    assert "turned" in schedules(agrees(scatter, floats(700, 50), ids(50, 101), floats(101, 700)))


@pytest.mark.parametrize(("height", "width"), [(3, 3), (4, 4), (5, 2)])
def test_a_batch_of_tiny_matrices_takes_a_vector_each(height, width):
    def tiny(x, y):
        return x @ y, x[:, ::-1, ::-1] + y[:, :1], lax.fori_loop(0, 3, lambda _, x: x + x[:, :1], x)

    agrees(tiny, floats(2001, height, width), floats(2001, width, width), threads=3)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16])
@pytest.mark.parametrize("width", [7, 12, 20])
def test_narrow_rows_that_are_summed_in_wide_lanes(dtype, width):
    with jax.enable_x64(True):
        agrees(lambda x: x.sum(1), (floats(1003, width) * 50).astype(np.int64).astype(dtype))


@pytest.mark.parametrize("row", [1, 10**9])
def test_few_slots_between_other_rows_or_in_a_row_that_is_out_of_range(row):
    def scatters(x, row, at, updates):
        between = jax.vmap(lambda x, y: x.at[at[0], at[1]].add(y), (1, 0), 1)(x, updates)
        return between, x[0].at[row, at[0]].add(updates[0])

    agrees(scatters, floats(2, 2, 2), np.int32(row), abs(ids(2, 2, 301)) % 2, floats(2, 301))


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
@pytest.mark.parametrize("length", [2, 3, 4, 5, 13, 31])
def test_short_scans_run_in_lanes(length, dtype):
    def scans(x):
        return lax.cumsum(x, 1), lax.cummax(x, 1, reverse=True), lax.cumprod(x.T, 0)

    assert "in 1 lanes" not in schedules(agrees(scans, (3 * floats(101, length)).astype(dtype)))


@pytest.mark.parametrize("count", [2, 3])
def test_each_array_of_a_long_join_has_a_loop_without_tests(count):
    def joined(*parts):
        return jnp.concatenate(parts, 1) * 3

    parts = [(floats(5, 7001 + n) * 40).astype(np.int8) for n in range(count)]
    agrees(joined, *parts)
    loops = text_of(module_of(joined, *parts), "loops").split("for ")[1:]
    assert sum("result0" in loop and "select" not in loop for loop in loops) >= count


@pytest.mark.parametrize("mode", ["reflect", "symmetric", "wrap", "edge"])
def test_both_sides_of_a_pad_are_joined_at_once(mode):
    x = floats(2, 6, 9000)
    run = agrees(lambda x: jnp.pad(x, ((0, 0), (1, 1), (0, 0)), mode).transpose(1, 2, 0), x)
    assert run.temporary_bytes < x.nbytes / 2


@pytest.mark.parametrize(("head", "tail"), [(0, 7), (5, 0), (299, 301)])
def test_a_slice_of_a_ravel_is_taken_row_by_row(head, tail):
    def joined(x, y):
        flat = jnp.concatenate([x, x * x], 1).ravel()
        return flat[head : flat.size - tail] + 1, flat[head:70000] * y.T.ravel()[3 : 70003 - head]

    x, y = floats(260, 150), floats(331, 250)
    agrees(joined, x, y)
    assert "dimension of 300" in schedules(agrees(lambda x, y: joined(x, y)[0], x, y))
