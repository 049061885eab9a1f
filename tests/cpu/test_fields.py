"""Rows of a few fields are taken apart and put together in registers, with lanes across the rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import agrees, floats, module_of, schedules, text_of
from jax import lax

TYPES = [np.bool_, np.int8, np.int16, np.float32, np.float64, np.complex128]


@pytest.fixture(autouse=True)
def wide_types():
    with jax.enable_x64(True):
        yield


def numbers(dtype, *shape):
    return floats(*shape) > 0 if dtype is np.bool_ else (floats(*shape) * 30).astype(np.int64).astype(dtype)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("width, rows", [(5, 2003), (7, 37), (13, 1024), (19, 20_011)])
def test_columns_are_joined_in_one_pass(dtype, width, rows):
    columns = list(numbers(dtype, width, rows))
    executable = agrees(lambda *each: jnp.stack(each, 1), *columns, threads=3)
    assert len(executable.report.kernels) == 1


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("width", [5, 7, 11])
def test_columns_are_parted_in_one_pass(dtype, width):
    executable = agrees(lambda x: [x[:, n] for n in range(width)], numbers(dtype, 1501, width))
    assert len(executable.report.kernels) == 1


def test_columns_share_what_they_are_computed_from():
    def features(position, turn):
        length = jnp.sqrt((position * position).sum(1, keepdims=True))
        return jnp.concatenate([position / length, turn, *(jnp.sin(length * n) for n in (1, 2, 3))], 1)

    executable = agrees(features, floats(3001, 3), floats(3001, 4))
    assert "along a dimension of 3001" in schedules(executable)
    assert len(executable.report.kernels) <= 2


def test_a_stack_of_stacks_scatters_nothing():
    def matrices(a, b, c):
        return jnp.stack([jnp.stack(row, 1) for row in ((a, -b, c), (b, a * c, -a), (c, b * b, a + b))], 1)

    arguments = list(floats(3, 5003))
    agrees(matrices, *arguments)
    assert "masked.scatter" not in text_of(module_of(matrices, *arguments), "llvm")


@pytest.mark.parametrize("dtype", [np.int8, np.float32])
@pytest.mark.parametrize("start, stop", [(0, 2), (1, 4), (5, 9)])
def test_some_fields_are_replaced_and_the_others_stay(dtype, start, stop):
    def replace(x, y):
        return lax.dynamic_update_slice(x, y, (0, start)), lax.dynamic_update_slice(x, y[::-1], (0, start))

    agrees(replace, numbers(dtype, 1003, 9), numbers(dtype, 1003, stop - start))


@pytest.mark.parametrize("dtype", TYPES[1:])
@pytest.mark.parametrize("width", [5, 7, 10])
def test_moves_within_rows(dtype, width):
    order = np.random.default_rng(width).permutation(width)

    def moves(x):
        return (
            x[:, order],
            x[:, ::-1],
            jnp.pad(x, ((0, 0), (1, 2))),
            lax.associative_scan(jnp.add, x, True, 1),
        )

    agrees(moves, numbers(dtype, 2003, width))


def test_rows_that_a_loop_permutes_are_not_overwritten_early():
    def turns(x):
        return lax.fori_loop(0, 3, lambda _, x: jnp.stack([x[:, (n + 2) % 7] + n for n in range(7)], 1), x)

    agrees(turns, floats(2003, 7))


@pytest.mark.parametrize("shape, axis", [((20_000,), 0), ((20_001,), 0), ((100, 301), 1), ((301, 100), 0)])
def test_a_backward_scan_by_halving_is_not_reversed_afterwards(shape, axis):
    x = floats(*shape)
    executable = agrees(lambda x: lax.associative_scan(jnp.add, x, True, axis), x)
    assert all(each.bytes < x.nbytes for each in executable.report.temporaries)
