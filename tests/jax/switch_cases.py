"""Plain JAX on four devices, which `test_switch` runs with `JAX_PLATFORMS=hloom`."""

import gc
import os
import pickle
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, io_callback, serialize_executable
from numpy.testing import assert_allclose, assert_array_equal

import hloom
from hloom.jax import handler, hooks, specialization

pytestmark = pytest.mark.filterwarnings("error::hloom.FallbackWarning")

X = np.arange(8, dtype=np.float32)
DATA = np.random.default_rng(0).random(3000, np.float32)
MESH = jax.sharding.Mesh(jax.devices(), "d")
ROWS = jax.NamedSharding(MESH, jax.P("d"))


def left_to_xla(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().runtime_executable().hlo_modules()[0].to_string()


def failing(error):
    def fail(*_):
        raise error

    return fail


def test_xla_gets_one_call_and_the_lowering_is_the_users():
    nested = lambda x: hloom.jit(jnp.sin)(x) + 1
    text = left_to_xla(nested, X)
    assert text.count("custom-call(") == 1 and "add(" not in text
    assert "stablehlo.sine" in jax.jit(nested).lower(X).as_text()
    assert 'hloom"' not in jax.export.export(jax.jit(nested))(X).mlir_module()
    assert_allclose(jax.jit(nested)(X), np.sin(X) + 1, 1e-6)


def test_eager_ops_and_packed_types():
    assert_array_equal(jnp.asarray(X) * 2, X * 2)
    assert (jnp.arange(4).astype(jnp.int4) - 2).tolist() == [-2, -1, 0, 1]


def test_a_donated_argument_is_updated_in_place():
    x = jnp.asarray(X) + 1
    address = x.unsafe_buffer_pointer()
    y = jax.jit(lambda x: x.at[0].set(7), donate_argnums=0)(x)
    assert x.is_deleted() and y.unsafe_buffer_pointer() == address and y.tolist() == [7, *X[1:] + 1]


def test_callbacks_mutable_arrays_and_checkify():
    seen, state = [], jax.new_ref(jnp.asarray(X))

    def step(x):
        jax.debug.callback(lambda x: seen.append(float(x)), x[1], ordered=True)
        state[...] += jax.pure_callback(np.negative, x, x)
        checkify.check(x[0] > 0, "not positive")

    error, _ = jax.jit(checkify.checkify(step))(X)
    assert "not positive" in error.get() and seen == [1] and not np.any(state[...])


def test_a_checked_function_stays_checked():
    read = hloom.jit(lambda x, i: x[i], check_bounds=True)
    with pytest.raises(hloom.InvalidError, match="index 9"):
        read(X, 9)
    with pytest.raises(Exception, match="index 9"):
        jax.jit(lambda x, i: read(x, i) + 1)(X, 9).block_until_ready()


@pytest.mark.parametrize("count", [1, 4])
def test_pmap(count):
    assert (
        jax.pmap(lambda x: lax.psum(x, "i"), "i")(X[1 : count + 1]).tolist() == [X[: count + 1].sum()] * count
    )


def test_a_sharded_program_with_donation():
    x = jax.device_put(X, ROWS) + 0
    y = jax.jit(lambda x: x - x.mean(), donate_argnums=0)(x)
    assert x.is_deleted() and y.sharding.is_equivalent_to(ROWS, 1)
    assert_array_equal(y, X - X.mean())


@pytest.mark.parametrize(("order", "shape"), [([3, 2, 1, 0], (2, 2)), ([2, 0, 3, 1], (1, 4))])
def test_an_array_moves_to_a_mesh_with_another_order_of_devices(order, shape):
    def tiled(devices):
        return jax.NamedSharding(jax.sharding.Mesh(devices, ("x", "y")), jax.P("x", "y"))

    devices, whole = np.array(jax.devices()), DATA[:32].reshape(4, 8)
    target = tiled(devices[order].reshape(shape))
    moved = jax.device_put(jax.device_put(whole, tiled(devices.reshape(2, 2))), target)
    for shard in moved.addressable_shards:
        assert_array_equal(shard.data, whole[target.devices_indices_map(whole.shape)[shard.device]])


@pytest.mark.parametrize(
    "wrap", [jax.jit, partial(jax.shard_map, mesh=MESH, in_specs=jax.P("d"), out_specs=jax.P("d"))]
)
def test_large_constants_stay_out_of_the_cache(wrap):
    scaled = jax.jit(lambda x: (x[:, None] * DATA).max(1))
    assert_array_equal(jax.jit(wrap(scaled))(X), X * DATA.max())
    for entry in Path(os.environ["HLOOM_CACHE_DIR"], "entries").iterdir():
        assert DATA[:4].tobytes() not in entry.read_bytes()


@pytest.mark.parametrize("dtype", [bool, jnp.int4, jnp.bfloat16, np.complex64])
def test_large_constants_of_every_kind_stand_beside_small_ones_and_splats(dtype):
    table, ones = (np.arange(9000) % 3).astype(dtype), np.ones(9000, dtype)
    row = jax.jit(lambda i: sum(jnp.asarray(x)[i].astype(np.complex64) for x in (table, ones)) * 1j)
    assert row(4) == 2j


def test_an_ordered_callback_on_several_devices():
    step = jax.jit(lambda x: io_callback(np.flipud, x, x, ordered=True) + 1)
    assert_array_equal(step(jax.device_put(X, ROWS)), X[::-1] + 1)


def test_the_order_of_independent_instructions_costs_no_compilation(monkeypatch):
    def program(order):
        def function(x):
            parts = {name: getattr(lax, name)(x) for name in order}
            return parts["sin"] - parts["cos"]

        return jax.jit(function)

    expected = program(["sin", "cos"])(X)
    monkeypatch.setattr("hloom.compiler.build_artifact", failing(AssertionError))
    monkeypatch.setattr(hooks.Compilation, "compiled", failing(AssertionError))
    assert_array_equal(program(["cos", "sin"])(X), expected)


def test_programs_that_share_a_stub_stay_apart():
    programs = [jax.jit(lambda x, k=k: x + k) for k in range(3)]
    assert [float(program(X)[0]) for program in programs * 2] == [0, 1, 2] * 2


@pytest.mark.parametrize("where", [jax.devices()[0], ROWS])
def test_a_program_is_freed_with_its_function(where):
    def live():
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    x = jax.device_put(X, where)
    before, function = live(), jax.jit(lambda x: x + x.sum())
    assert_array_equal(function(x), X + X.sum())
    assert live() == before + 1
    del function
    assert live() == before


def test_many_threads_compile_and_run_many_shapes():
    table = jax.jit(lambda x: jnp.cumsum(x[:, None] * x, axis=1).max(1))

    def check(size):
        x = np.floor(DATA[:size] * 4)
        assert_array_equal(table(x), x * x.sum())

    with ThreadPoolExecutor(16) as threads:
        list(threads.map(check, [*range(100, 116)] * 4))


def test_a_refusal_goes_to_xla_with_one_warning_that_names_the_op():
    @jax.jit
    def unknown(x):
        return jax.ffi.ffi_call("unheard_of", x)(x)

    with pytest.raises(jax.errors.JaxRuntimeError, match="unheard_of"):
        unknown(X[1])
    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.warns(hloom.FallbackWarning, match="no cbrt") as warned,
    ):
        patch.setattr(specialization, "compile_keyed", failing(hloom.UnsupportedError("no cbrt")))
        root = jax.jit(lambda x: lax.cbrt(x))
        assert_allclose([root(X), root(X)], [np.cbrt(X)] * 2, 1e-6)
    assert len(warned) == 1


def test_a_result_is_sharded_as_asked_with_the_older_partitioner():
    warnings.simplefilter("ignore")  # where the setting still counts, the program goes to XLA
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        turned = jax.jit(lambda x: x[::-1], out_shardings=ROWS)(jax.device_put(X, ROWS))
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)
    assert_array_equal(turned.addressable_data(0), X[:-3:-1])


def test_a_bug_is_not_hidden(monkeypatch):
    monkeypatch.setattr("hloom.compiler.lowered", failing(KeyError("slip")))
    with pytest.raises(hloom.InternalError, match="slip"):
        jax.jit(lambda x: x * 17)(X)


def test_questions_are_answered_for_the_program():
    compiled = jax.jit(lambda x: jnp.sort(x @ x.T).sum()).lower(np.ones((64, 4), np.float32)).compile()
    assert " dot(" in compiled.as_text() and compiled.cost_analysis()["flops"] >= 2 * 64 * 64 * 4
    assert compiled.memory_analysis().temp_size_in_bytes >= 4 * 64 * 64


def test_a_serialized_executable_stands_alone():
    saved = pickle.dumps(serialize_executable.serialize(jax.jit(lambda x: x * DATA[:8]).lower(X).compile()))
    jax.clear_caches()
    assert b"record = " not in saved
    loaded = serialize_executable.deserialize_and_load(
        *pickle.loads(saved), execution_devices=jax.devices()[:1]
    )
    assert_array_equal(loaded(X), X * DATA[:8])


def test_python_goes_on_while_a_long_call_runs_and_may_drop_the_program(monkeypatch):
    monkeypatch.setattr(specialization, "_LONG_FLOPS", 1)
    settle = jax.jit(lambda x, n: lax.fori_loop(0, n, lambda _, x: jnp.cos(x), x))
    assert "hloom_background" in left_to_xla(settle, X, 1)
    results = [settle(X, 1_000_000) for _ in range(3)]
    del settle
    jax.clear_caches()
    gc.collect()
    handler.release_dropped()
    assert_allclose(results, 0.7390851, 1e-6)


def test_an_interrupt_ends_a_loop_and_arrives_as_itself(interruptible):
    settle = jax.jit(lambda x, least: lax.while_loop(lambda x: x > least, jnp.cos, x))
    assert settle(1.0, 0.6) < 0.6
    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGUSR1)).start()
    with pytest.raises(KeyboardInterrupt):
        settle(1.0, 0.1)
    assert settle(1.0, 0.6) < 0.6
