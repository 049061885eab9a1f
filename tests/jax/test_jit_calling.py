"""Every way to call `hloom.jit` gives what `jax.jit` gives."""

import functools
import gc
import inspect
import operator
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import serialize_executable
from jit_oracle import assert_like_jax, assert_same, floats, xla_ops

import hloom
from hloom.jax import specialization
from hloom.jax.hooks import Compilation
from hloom.jax.specialization import Specialization

X, Y = floats(5), floats(5, seed=1)


@hloom.jit
def doubled(x):
    """Twice x."""
    return 2 * x


def with_options(jit):
    @jit(static_argnames="times")
    def repeat(x, times):
        return jnp.tile(x, times)

    return repeat(X, 2), repeat(X, times=3)


def on_methods(jit):
    class Scaler:
        factor = 3.0

        @functools.partial(jit, static_argnums=0)
        def apply(self, x):
            return self.factor * x

    return Scaler().apply(X), Scaler.apply(Scaler(), Y)


def in_64_bits(jit):
    with jax.enable_x64():
        results = jit(lambda x, n: (x / 3, n << 40))(np.arange(3.0), 5)
        assert [result.dtype for result in results] == [np.float64, np.int64]
        return [np.asarray(result).view(np.uint32) for result in (results[0], results[1][None])]


USES = {
    "decorator with options": with_options,
    "methods": on_methods,
    "64 bits": in_64_bits,
    "pytrees": lambda jit: jit(lambda t: {"s": t["a"] + t["b"][0], "n": None})({"a": X, "b": (Y, None)}),
    "keywords": lambda jit: jit(lambda x, *, self, shift=1.0: x * self + shift)(X, self=Y),
    "scalars": lambda jit: jit(lambda a, b, c, d: (a + 1, b * 2, ~c, d * d))(1, 2.5, True, 1j),
    "weak types": lambda jit: jit(lambda x, s: (x * s, s + 1))(X.astype(np.float16), 2.0),
    "typed keys": lambda jit: jit(lambda k: (jax.random.split(k), jax.random.bits(k)))(jax.random.key(3)),
    "empty arrays": lambda jit: jit(lambda e, x: (e + 1, e.sum() + x))(np.zeros((0, 3), np.float32), X),
    "unused arguments": lambda jit: jit(lambda a, b, c: b + 1)(Y, X, 3),
    "kept arguments": lambda jit: jit(lambda a, b: b + 1, keep_unused=True)(Y, X),
    "returned arguments": lambda jit: jit(lambda a, b: (b, a, b, a + b))(X, Y),
    "no arguments": lambda jit: jit(lambda: (jnp.arange(3), 1.5))(),
    "no results": lambda jit: jit(lambda x: None)(X),
    "partial": lambda jit: jit(functools.partial(jnp.roll, shift=2))(X),
    "static iterator": lambda jit: jit(lambda x, n: x[:n], static_argnames=iter(["n"]))(X, 2),
    "narrow types": lambda jit: jit(lambda x, b: (x + x, ~b))(X.astype(jnp.bfloat16), X > 0),
    "packed types": lambda jit: jit(lambda x: (x, x.astype(jnp.int32)))(np.arange(-3, 4).astype(jnp.int4)),
    "shapes only": lambda jit: jnp.zeros_like(jit(jnp.outer).eval_shape(X, Y[:2])),
}


@pytest.mark.parametrize("use", USES)
def test_call_matches_jax(use):
    assert_like_jax(USES[use])


def test_function_keeps_its_identity():
    assert (doubled.__name__, doubled.__doc__) == ("doubled", "Twice x.")
    assert list(inspect.signature(doubled).parameters) == ["x"]
    assert_same(pickle.loads(pickle.dumps(hloom.jit(operator.neg)))(X), -X)


def test_function_is_traced_once_for_each_signature():
    shapes = []
    function = hloom.jit(lambda x: shapes.append(x.shape) or x + 1)
    for x in X, Y, X[:2], X:
        function(x)
    assert shapes == [(5,), (2,)]
    function.clear_cache()
    function(X)
    assert len(shapes) == 3


def test_xla_is_left_one_call_and_nothing_else():
    function = hloom.jit(lambda x, y: (jnp.sin(x) @ y, x[::2]))
    assert xla_ops(function, X, Y) == ["hloom"]
    assert xla_ops(jnp.sin, X) == ["sine"]


def test_subnormals_are_flushed():
    assert_like_jax(lambda jit: jit(lambda x: x * 0.5)(np.full(3, 2e-38, np.float32)), tolerance=0)


@pytest.mark.parametrize("option", [{"donate_argnums": 1}, {"donate_argnames": "table"}])
def test_donated_buffer_is_updated_in_place(option):
    def update(i, table):
        return i + 1, table.at[i].add(1.0)

    table = jnp.zeros((100, 8)) + 0
    address = table.unsafe_buffer_pointer()
    _, result = hloom.jit(update, **option)(3, table)
    assert table.is_deleted()
    assert result.unsafe_buffer_pointer() == address
    assert_same(result, jnp.zeros((100, 8)).at[3].set(1.0))


def test_donated_buffer_is_not_copied():
    lowered = hloom.jit(lambda table, i: table.at[i].add(1.0), donate_argnums=0).lower(floats(9000, 8), 3)
    executable = lowered.compile().executable
    assert executable.temporary_bytes < 9000
    assert not [copy for copy in executable.report.copies if copy.bytes > 9000]


def test_donated_buffers_may_trade_places():
    swap = hloom.jit(lambda a, b: (b[::-1], a + b), donate_argnums=(0, 1))
    a, b = floats(300), floats(300, seed=1)
    assert_same(swap(jnp.array(a), jnp.array(b)), (b[::-1], a + b))


def test_inner_donation_spares_a_value_that_is_still_needed():
    inner = hloom.jit(lambda x: x.at[0].set(9.0), donate_argnums=0)
    assert_same(jax.jit(lambda x: inner(x) + x)(X), jnp.array(X).at[0].set(9.0) + X)


@pytest.mark.parametrize("make", [np.array, jnp.array])
def test_large_closed_over_arrays_are_parameters(make):
    first, second, small = make(floats(3000, 4)), make(floats(2000, 4, seed=1)), make(floats(40))

    def function(ids):
        inner = jax.jit(lambda i: jnp.take(second, i, 0) + jnp.take(first, i, 0))
        looped = lax.scan(lambda total, i: (total + inner(i), None), jnp.zeros(4), ids)[0]
        return jnp.take(first, ids, 0) + looped + jnp.take(small, ids)[:, None]

    ids = np.array([3, 39, 7])
    lowered = hloom.jit(function).lower(ids)
    assert {(3000, 4), (2000, 4)} <= {shape.dims for shape in lowered.module.argument_shapes}
    assert len(lowered.as_text()) < 20_000
    assert len(jax.jit(hloom.jit(function)).lower(ids).as_text()) < 20_000
    assert_like_jax(lambda jit: jit(function)(ids))


def test_closed_over_keys_and_doubles():
    keys, doubles = jax.random.split(jax.random.key(0), 1000), np.linspace(0, 1, 2000)
    assert_like_jax(lambda jit: jit(lambda i: (keys[i], jnp.asarray(doubles)[i]))(777))


def test_closed_over_array_is_read_when_the_function_is_compiled():
    table = np.ones(5000, np.float32)
    function = hloom.jit(lambda x: (x * table).sum())
    assert function(1.0) == 5000
    table[:] = 0
    assert function(1.0) == 5000


def test_stages_give_the_module_and_the_executable():
    lowered = hloom.jit(lambda t, n: {"y": t["x"][:n] * 2}, static_argnums=1).lower(
        {"x": jax.ShapeDtypeStruct((5,), np.float32)}, 3
    )
    assert isinstance(lowered.module, hloom.Module)
    assert "stablehlo.multiply" in lowered.as_text()
    assert "ENTRY" in lowered.as_text("hlo")
    compiled = lowered.compile()
    for x in X, Y:
        assert_same(compiled({"x": x}), {"y": x[:3] * 2})
    assert_same(compiled.executable(X), (X[:3] * 2,))
    with pytest.raises(TypeError):
        compiled({"x": X[:4]})


def test_function_without_results_has_stages():
    assert hloom.jit(lambda x: ()).lower(X).compile()(X) == ()


def test_lowering_does_not_compile_and_a_call_does_not_compile_again(monkeypatch):
    compiled, original = [], specialization.compile_keyed
    monkeypatch.setattr(specialization, "compile_keyed", lambda *a: compiled.append(a) or original(*a))
    function = hloom.jit(lambda x: x - 1)
    lowered = function.lower(X)
    assert not compiled
    assert_same(function(X), lowered.compile()(X))
    assert len(compiled) == 1


def test_hit_in_the_disk_cache_does_not_read_the_program(monkeypatch, tmp_path):
    monkeypatch.setenv("HLOOM_CACHE_DIR", str(tmp_path))
    like = jax.ShapeDtypeStruct(X.shape, X.dtype)
    assert_same(hloom.jit(lambda x: jax.pure_callback(np.abs, like, x) + 1)(X), abs(X) + 1)
    monkeypatch.setattr(specialization, "_read", lambda module: pytest.fail("the program was read"))
    assert_same(hloom.jit(lambda x: jax.pure_callback(np.negative, like, x) + 1)(X), 1 - X)


def test_many_threads_call_one_function():
    function = hloom.jit(lambda x, ids: jax.ops.segment_sum(jnp.sort(x), ids, 7))
    ids = np.arange(4000) % 7

    def call(seed):
        x = np.random.default_rng(seed).integers(0, 100, 4000, np.int32)
        return np.array_equal(function(x, ids), np.bincount(ids, np.sort(x)))

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(call, range(60)))


def test_executable_is_freed_with_its_function_and_not_before():
    function = hloom.jit(lambda x: x * 5)
    function(X)
    executable = weakref.ref(function.lower(X).compile().executable)
    outer = jax.jit(function).lower(X).compile()
    del function
    gc.collect()
    assert_same(outer(X), X * 5)
    del outer
    for _ in range(3):
        doubled(X)  # JAX drops what its executables held at its next call
        gc.collect()
    assert executable() is None


FORKING = """
import os, signal, sys, jax, numpy as np, hloom
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
x = jax.device_put(np.ones(1 << 20, np.float32)).block_until_ready()
for factor in 2, 3, 4:  # XLA's programs differ at most in a ticket
    function = hloom.jit(lambda x: (x * factor).sum())
    assert float(function(x)) == factor << 20
if os.fork() == 0:
    signal.alarm(60)
    os._exit(float(function(x)) != 4 << 20)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_persistent_cache_of_jax_and_a_forked_child(tmp_path):
    subprocess.run([sys.executable, "-c", FORKING, tmp_path], check=True, capture_output=True)


def test_executable_that_holds_a_ticket_is_not_serialized():
    with pytest.raises(hloom.UnsupportedError, match="cannot be serialized"):
        serialize_executable.serialize(jax.jit(doubled).lower(X).compile())


def test_a_direct_call_is_compiled_beside_its_stub(monkeypatch):
    def noting(kind, name):
        original = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *args: events.append(name) or original(*args))

    events, x = [], np.arange(5, dtype=np.float32)
    monkeypatch.setenv("HLOOM_CACHE", "0")
    noting(Specialization, "load")
    noting(Compilation, "with_own")
    np.testing.assert_array_equal(hloom.jit(lambda x: x * 3)(x), x * 3)
    assert events == ["with_own", "load"]


STALE_DUMP = """
import re, sys, jax, numpy as np, pytest, hloom
text, x = sys.stdin.read(), np.ones(3, np.float32)
own = hloom.jit(lambda x: x + 1)
own(x)  # registers the handler, and takes the first ticket
with pytest.raises(hloom.UnsupportedError, match="another process"):
    hloom.compile(hloom.parse(text))
for ticket in int(re.search(r"record = (\\d+)", text)[1]), 0, id(x):
    with pytest.raises(Exception, match="another process"):
        jax.ffi.ffi_call("hloom", x)(x, record=np.uint64(ticket)).block_until_ready()
"""


def test_dump_that_calls_hloom_runs_only_in_its_own_process():
    lowered = jax.jit(lambda x: doubled(x)).lower(X)
    np.testing.assert_array_equal(hloom.compile(hloom.parse(lowered.as_text()))(X)[0], 2 * X)
    subprocess.run([sys.executable, "-c", STALE_DUMP], input=lowered.as_text(), text=True, check=True)


def test_exported_function_stands_without_hloom():
    exported = jax.export.export(doubled)(X)
    assert "custom_call" not in exported.mlir_module()
    assert_same(exported.call(X), 2 * X)


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"compiler_options": {"a": 1}}, hloom.UnsupportedError, "compiler_options"),
        ({"backend": "gpu"}, hloom.UnsupportedError, "backend"),
        ({"static_args": 0}, hloom.InvalidError, "static_args"),
        ({"check_bounds": "writes"}, hloom.InvalidError, "check_bounds is 'writes'"),
    ],
)
def test_bad_option_is_refused_by_name(options, kind, words):
    with pytest.raises(kind, match=words):
        hloom.jit(jnp.sin, **options)


def test_unknown_target_is_refused_by_name_and_spares_donated_arguments():
    x = jnp.array(X)
    function = jax.ffi.ffi_call("no_such_target", jax.ShapeDtypeStruct(X.shape, X.dtype))
    with pytest.raises(hloom.UnsupportedError, match="no_such_target"):
        hloom.jit(function, donate_argnums=0)(x)
    assert_same(x, X)
