"""What people do around a call of `jax.jit` holds for `hloom.jit` too."""

import gc
import os
import signal
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse
from jaxlib.mlir import ir
from jit_oracle import assert_like_jax, assert_same, floats

import hloom

X = floats(8, 4)
INTS = np.array([0, 3, 0, 5, 3], np.int32)


def test_wrapping_again_traces_once_and_keeps_nothing_alive():
    traces = []

    def function(x, k):
        traces.append(k)
        return x + k

    for _ in range(3):
        np.testing.assert_array_equal(hloom.jit(function, static_argnums=[1])(X, 1), X + 1)
    np.testing.assert_array_equal(hloom.jit(function, static_argnums=1, keep_unused=True)(X, 1), X + 1)
    assert traces == [1]
    alive = weakref.ref(function)
    del function
    gc.collect()
    assert alive() is None


def test_questions_are_answered_for_the_program():
    lowered = hloom.jit(lambda x: x @ x.T).lower(X)
    compiled = lowered.compile()
    assert lowered.cost_analysis()["flops"] == compiled.cost_analysis()["flops"] == 512
    assert compiled.memory_analysis().output_size_in_bytes == 256
    assert " dot(" in compiled.as_text() and "dot_general" in str(lowered.compiler_ir())
    assert " dot(" in lowered.compiler_ir("hlo").as_hlo_text() and lowered.compile(compiler_options=None)
    assert __file__ in lowered.as_text(debug_info=True) and __file__ not in lowered.as_text()
    assert compiled.output_shardings.device_set == {jax.devices()[0]}


def test_what_needs_a_device_assignment():
    where = jax.device_put(X).sharding
    assert_like_jax(lambda jit: jit(lambda x: jax.pure_callback(np.negative, x, x, sharding=where))(X))


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="older versions of JAX have no rule for a CPU")
def test_a_scaled_product():
    a, scales = floats(1, 4, 32), np.abs(floats(1, 4, 2))
    expected = np.einsum("bik,bjk->bij", *[a * scales.repeat(16, 2)] * 2)
    np.testing.assert_allclose(hloom.jit(jax.nn.scaled_matmul)(a, a, scales, scales), expected, 0.05, 0.3)


@pytest.mark.parametrize("around", [lambda f: f, jax.jit])
@pytest.mark.parametrize("size", [1, 3000])
def test_a_signal_ends_a_loop_with_its_own_exception(around, size):
    def time_out(*_):
        raise TimeoutError

    settle = around(hloom.jit(lambda x, least: lax.while_loop(lambda x: x.min() > least, jnp.cos, x)))
    ones = np.ones(size, np.float32)
    settle(ones, 2.0)
    previous = signal.signal(signal.SIGUSR1, time_out)
    try:
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGUSR1)).start()
        with pytest.raises(TimeoutError):
            settle(ones, 0.1)
    finally:
        signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.nonzero(x, size=2),
        lambda x: jnp.repeat(x, x, total_repeat_length=4),
        lambda x: jnp.setdiff1d(x, x[:2], size=4),
        lambda x: jnp.isin(x + 9, x, method="binary_search"),
        lambda x: jnp.unique(x, size=2, return_counts=True),
        lambda x: jax.vmap(lambda x: jnp.bincount(x, length=2))(x[None]),
        lambda x: jnp.place(x, x > 3, x[1:], inplace=False),
        lambda x: sparse.BCOO.fromdense(x, nse=5) @ x,
        lambda x: x.at[x[3] + 9].get(mode="clip"),
        lambda x: jax.grad(lambda y: y.at[x[3] + 9].get(mode="clip"))(x * 1.0),
    ],
)
def test_accesses_that_are_meant_to_go_out_of_range_raise_nothing(function):
    assert_same(hloom.jit(function, check_bounds=True)(INTS), jax.jit(function)(INTS))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.at[x[3]].get(),
        lambda x: x[jnp.nonzero(x, size=2)[0] + 4],
        lambda x: jnp.take(x, jnp.repeat(x, x, total_repeat_length=5) + 2),
        lambda x: jnp.vectorize(lambda i: x[i])(x),
        lambda x: jax.ops.segment_sum(x, x, 5),
    ],
)
def test_the_users_own_accesses_beside_them_still_raise(function):
    with pytest.raises(hloom.InvalidError, match="index 5 is out of range"):
        hloom.jit(function, check_bounds=True)(INTS)


def test_a_cached_shape_holds_no_module_and_no_more_contexts_than_under_jax(monkeypatch):
    def held():
        gc.collect()
        modules = sum(type(each) is hloom.Module for each in gc.get_objects())
        return np.array([modules, ir.Context._get_live_count()])

    def growth(jit):
        function = jit(lambda x: jnp.cumsum(x * 3)[-1])
        function(X)
        before = held()
        assert all(function(np.ones(n, np.float32)) == 3 * n for n in range(1, 31))
        return held() - before

    monkeypatch.setenv("HLOOM_CACHE", "0")
    (modules, contexts), (_, under_jax) = growth(hloom.jit), growth(jax.jit)
    assert modules <= 0 and contexts <= under_jax + 1
