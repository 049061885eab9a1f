"""A sort of which only one end is read gives what the whole sort would."""

import jax.numpy as jnp
import numpy as np
import pytest
from compiled import agrees, floats
from jax import lax

ENDS = {
    "first": lambda x: jnp.argsort(x)[:, :10],
    "last": lambda x: jnp.argsort(x)[:, -10:],
    "descending": lambda x: jnp.argsort(x, descending=True)[:, 1:11],
    "reversed": lambda x: jnp.argsort(x)[::-1, ::-1][1:, :9:2],
    "values": lambda x: (jnp.sort(x)[:, 0], jnp.sort(x)[:, 3:5]),
    "one": lambda x: jnp.sort(x)[:, -3],
    "columns": lambda x: jnp.argsort(x, 0)[-4:],
    "payloads": lambda x: [each[:, :7] for each in lax.sort((x, x[::-1], x > 0), is_stable=True)],
}


def is_partial(executable):
    return any("one end" in each.reason for each in executable.report.temporaries)


@pytest.mark.parametrize("dtype", [np.int8, np.float32])
@pytest.mark.parametrize("name", ENDS)
def test_ties_keep_their_order(name, dtype):
    x = np.round(floats(37, 301)).astype(dtype)
    if dtype is np.float32:
        x[::3, ::50] = np.nan
    assert is_partial(agrees(ENDS[name], x))


def test_an_approximate_top_k_sorts_no_whole_row():
    assert is_partial(agrees(lambda x: lax.approx_min_k(x, 6), floats(9, 1000)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (jnp.sort(x)[:, :3], jnp.sort(x)[:, -3:]),
        lambda x: (jnp.sort(x)[:, :3], jnp.sort(x).sum(0)),
        lambda x: jnp.sort(x)[:2],
        lambda x: jnp.sort(x)[:, 100:104],
        lambda x: lax.sort((jnp.round(x), x[::-1]), num_keys=2)[1][:, :3],
    ],
)
def test_anything_more_takes_the_whole_sort(function):
    assert not is_partial(agrees(function, floats(9, 301)))
