"""Large windows are folded in steps, which overlapping windows share."""

import jax.numpy as jnp
import numpy as np
import pytest
from compiled import agrees, floats, module_of
from jax import lax

import hloom
from hloom import ops
from hloom.compiler import optimized
from hloom.options import Options


def largest_window(function, x):
    nodes = optimized(module_of(function, x), Options(1)).entry.instructions
    return max(
        np.prod([dim.size for dim in n.op.window]) for n in nodes if isinstance(n.op, ops.ReduceWindow)
    )


@pytest.mark.parametrize(("start", "combine"), [(0, lax.add), (-np.inf, lax.max), (0.5, lax.min)])
@pytest.mark.parametrize(
    ("shape", "sizes", "strides", "padding", "dilation"),
    [
        ((90, 70), (7, 9), (1, 1), "SAME", None),
        ((3, 130, 101), (1, 11, 6), (1, 2, 3), [(0, 0), (0, 7), (5, 1)], None),
        ((30, 20, 25), (5, 5, 5), (1, 1, 1), "VALID", (2, 1, 3)),
        ((5003,), (301,), (1,), "SAME", None),
        ((9, 1000), (1, 77), (2, 1), [(1, 0), (76, 0)], (1, 2)),
        ((1000, 5), (64, 1), (1, 1), "VALID", None),
    ],
)
def test_steps_give_what_one_fold_does(start, combine, shape, sizes, strides, padding, dilation):
    def pool(x):
        return lax.reduce_window(x, np.float32(start), combine, sizes, strides, padding, None, dilation)

    x = floats(*shape)
    x.flat[::2003] = np.nan
    agrees(pool, x)
    assert largest_window(pool, x) < 32


def test_narrow_floats_are_rounded_only_once():
    def pool(x):
        return lax.reduce_window(x, jnp.bfloat16(0), lax.add, (17, 17), (1, 1), "VALID")

    x = np.random.default_rng(0).integers(0, 100, (64, 64)).astype(jnp.bfloat16)
    exact = np.lib.stride_tricks.sliding_window_view(x.astype(float), (17, 17)).sum((2, 3))
    np.testing.assert_array_equal(hloom.compile(module_of(pool, x))(x)[0], exact.astype(jnp.bfloat16))


@pytest.mark.parametrize(
    ("start", "combine", "stride"), [(1, lax.add, 1), (0, lax.add, 7), (0, lambda a, b: a * 0.5 + b, 1)]
)
def test_other_windows_stay_whole(start, combine, stride):
    def pool(x):
        return lax.reduce_window(x, np.float32(start), combine, (7, 7), (stride, stride), "VALID")

    assert largest_window(pool, floats(700, 700)) == 49
