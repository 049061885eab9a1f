"""`hloom.jit` on four devices. JAX fixes those at start-up, so `test_jit` runs this file in a new process."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import hloom

MESH = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("x", "y"))
ALL = ("x", "y")
RNG = np.random.default_rng(0)
TABLE = RNG.integers(-9, 9, (64, 8)).astype(np.float32)
IDS = RNG.integers(0, 64, (8, 5)).astype(np.int32)
SQUARE = RNG.integers(-9, 9, (8, 8)).astype(np.float32)


def on(*spec, mesh=MESH):
    return NamedSharding(mesh, P(*spec))


def put(array, *spec):
    return jax.device_put(array, on(*spec))


def agree(function, *arguments, **options):
    mine, theirs = hloom.jit(function, **options)(*arguments), jax.jit(function, **options)(*arguments)
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-6), mine, theirs)
    return mine


def pooled(table, ids):
    return table[ids].sum(1)


def test_sharded_arguments_give_a_sharded_result():
    result = agree(pooled, put(TABLE, ALL), put(IDS, ALL))
    assert result.sharding.is_equivalent_to(on(ALL), 2)


def test_in_and_out_shardings():
    result = agree(pooled, TABLE, IDS, in_shardings=(on("x"), on()), out_shardings=on(None, "y"))
    assert result.sharding == on(None, "y")


def test_xla_neither_computes_nor_communicates():
    compiled = hloom.jit(pooled).lower(put(TABLE, ALL), put(IDS, ALL)).compile()
    assert "all-gather" in compiled.as_text()
    text = compiled.runtime_executable().hlo_modules()[0].to_string()
    opcodes = set(re.findall(r"= \S+ ([a-z-]+)\(", text))
    assert opcodes <= {"parameter", "partition-id", "custom-call", "get-tuple-element", "tuple"}
    assert "f32[16,8]" in text and "f32[64,8]" not in text


def test_a_bounds_check_raises_its_own_error():
    with pytest.raises(hloom.InvalidError, match="index 64 is out of range"):
        hloom.jit(pooled, check_bounds=True)(put(TABLE, ALL), put(np.full_like(IDS, 64), ALL))


def test_a_pure_callback_runs_once():
    calls = []

    def negated(x):
        return jax.pure_callback(
            lambda x: calls.append(x.shape) or -x, jax.ShapeDtypeStruct(x.shape, x.dtype), x
        )

    np.testing.assert_array_equal(hloom.jit(negated)(put(TABLE, ALL)), -TABLE)
    assert calls == [TABLE.shape]


def test_a_function_with_custom_partitioning_is_split_as_any_other():
    running = custom_partitioning(lambda x: jnp.cumsum(x, 1))
    running.def_partition(partition=None, sharding_rule="i j -> i j")
    result = hloom.jit(lambda x: running(x))(put(TABLE, ALL))
    np.testing.assert_array_equal(result, TABLE.cumsum(1))
    assert result.sharding.is_equivalent_to(on(ALL), 2)


def test_gradient_from_outside():
    loss = lambda table, ids: (pooled(table, ids) ** 2).sum()
    gradient = jax.grad(hloom.jit(loss))(put(TABLE, ALL), put(IDS, ALL))
    np.testing.assert_array_equal(gradient, jax.grad(loss)(TABLE, IDS))


def test_a_donated_table_is_updated_where_it_lies():
    step = hloom.jit(lambda table, ids: table.at[ids].add(1.0), donate_argnums=0)
    table = put(TABLE, ALL) + 0
    before = [shard.data.unsafe_buffer_pointer() for shard in table.addressable_shards]
    for _ in range(20):
        table = step(table, IDS)
    assert [shard.data.unsafe_buffer_pointer() for shard in table.addressable_shards] == before
    np.testing.assert_array_equal(table, TABLE + 20 * np.bincount(IDS.ravel(), minlength=64)[:, None])


def collectives(block):
    turned = lax.ppermute(block, "x", [(0, 1), (1, 0)]) * (1 + lax.axis_index("y"))
    parts = lax.psum_scatter(lax.all_gather(turned, "x", tiled=True), "y", tiled=True)
    return lax.all_to_all(parts, "x", 1, 0, tiled=True) + lax.pmax(block.max(), ALL)


def test_shard_map_inside_and_outside():
    mapped = partial(jax.shard_map, mesh=MESH, in_specs=P("x", "y"), out_specs=P("y", "x"))
    wanted = agree(mapped(collectives), put(SQUARE, "y"))
    np.testing.assert_array_equal(jax.jit(mapped(hloom.jit(collectives)))(SQUARE), wanted)


def test_shard_map_over_some_axes():
    def local(block):
        block = lax.with_sharding_constraint(block * 2, P(None, "y"))
        return lax.psum(block @ block.T, "x") + lax.axis_index("x")

    with jax.set_mesh(MESH):
        agree(
            jax.shard_map(local, in_specs=P("x"), out_specs=P("x"), axis_names={"x"}), put(SQUARE, "x", "y")
        )


def test_explicit_axes():
    mesh = jax.make_mesh((2, 2), ALL, (jax.sharding.AxisType.Explicit,) * 2)
    with jax.set_mesh(mesh):
        table, ids = jax.device_put(TABLE, P("x")), jax.device_put(IDS, P("y"))
        result = agree(lambda t, i: t.at[i].get(out_sharding=P("y")).sum(1), table, ids)
    assert result.sharding.is_equivalent_to(on("y", mesh=mesh), 2)


def test_another_order_of_devices_keys_and_closed_over_arrays():
    mesh = Mesh(MESH.devices.ravel()[[2, 0, 3, 1]], ("x",))
    weights = jnp.arange(2048.0).reshape(8, 256)
    function = lambda table, key: (table @ weights + jax.random.randint(key, (64, 256), 0, 9), key)[0]
    agree(function, jax.device_put(TABLE, on("x", mesh=mesh)), jax.random.key(1))


@pytest.mark.parametrize(
    "note",
    [
        lambda x: with_layout_constraint(x, Layout((1, 0))),
        lambda x: jax.device_put(jax.device_put(x, jax.memory.Space.Host), jax.memory.Space.Device),
    ],
)
def test_a_note_on_layout_or_memory_leaves_an_array_split(note):
    result = hloom.jit(lambda x: note(x * 2) + 1)(put(TABLE, ALL))
    np.testing.assert_array_equal(result.addressable_data(1), TABLE[16:32] * 2 + 1)


def test_a_callback_runs_once():
    seen = []

    def function(x):
        jax.debug.callback(seen.append, x.sum())
        return jax.pure_callback(np.flipud, jax.ShapeDtypeStruct(x.shape, x.dtype), x) + x

    np.testing.assert_array_equal(hloom.jit(function)(put(TABLE, ALL)), TABLE + TABLE[::-1])
    assert seen == [TABLE.sum()]


def test_a_partitioned_callback_sees_each_devices_shards():
    seen = []

    def note(*shards):
        seen.append([shard.tolist() for shard in shards])

    hloom.jit(lambda x: jax.debug.callback(note, x * 2, x.sum(), partitioned=True))(put(TABLE, ALL))
    jax.effects_barrier()
    assert sorted(seen) == sorted([part.tolist(), TABLE.sum()] for part in np.split(TABLE * 2, 4))


def test_ordered_callbacks_keep_their_order_beside_a_donated_argument():
    seen = []

    def function(x):
        for row in 40, 3, 20:
            io_callback(lambda value: seen.append(value.tolist()), None, x[row], ordered=True)
        return x + 1

    step, x = hloom.jit(function, donate_argnums=0), put(TABLE, ALL) + 0
    np.testing.assert_array_equal(step(step(x)), TABLE + 2)
    assert seen == [(TABLE[row] + n).tolist() for n in (0, 1) for row in (40, 3, 20)]


def test_a_failure_ends_all_devices_and_the_next_call_works():
    lookup = hloom.jit(pooled, check_bounds=True)
    with pytest.raises(hloom.InvalidError, match="700"):
        lookup(put(TABLE, ALL), put(np.where(IDS[7, 0] == IDS, 700, IDS), ALL))
    jax.effects_barrier()  # the failure is not raised a second time
    np.testing.assert_array_equal(lookup(put(TABLE, ALL), put(IDS, ALL)), pooled(TABLE, IDS))


def test_calls_from_several_threads_do_not_mix():
    lookup, ids = hloom.jit(pooled), put(IDS, ALL)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda n: lookup(put(TABLE + n, ALL), ids), range(30)))
    for n, result in enumerate(results):
        np.testing.assert_array_equal(result, pooled(TABLE + n, IDS))


def test_two_calls_in_one_xla_program():
    lookup = hloom.jit(pooled)
    both = jax.jit(lambda a, b, ids: (lookup(a, ids), lookup(b, ids)))
    for _ in range(20):
        first, second = both(put(TABLE, ALL), put(-TABLE, ALL), put(IDS, ALL))
        np.testing.assert_array_equal(first, pooled(TABLE, IDS))
        np.testing.assert_array_equal(second, -first)


def centred_calls(function):
    """The inner `jax.jit` is lowered once, so all its calls have the same attributes."""
    centre = function(lambda x: x - x.mean(0), in_shardings=on(ALL), out_shardings=on(ALL))
    inner = jax.jit(lambda x: centre(x))

    def chain(n, x):
        x = inner(x @ jnp.eye(256))
        return lax.fori_loop(0, 3, lambda i, x: inner(x + i), x) if n % 3 == 0 else x + x.sum(0)

    return jax.jit(lambda xs: [chain(n, x) for n, x in enumerate(xs)])


def test_independent_calls_that_devices_start_in_different_orders():
    xs = [put(RNG.integers(0, 9, (512, 256)).astype(np.float32) + 2**n, ALL) for n in range(8)]
    wanted, whole = centred_calls(jax.jit)(xs), centred_calls(hloom.jit)
    for _ in range(15):
        np.testing.assert_array_equal(whole(xs), wanted)


def test_a_failure_ends_the_independent_calls_of_its_run_alone():
    lookup = hloom.jit(pooled, check_bounds=True, in_shardings=(on(ALL), on(ALL)))
    inner = jax.jit(lambda table, ids: lookup(table, ids))
    whole = jax.jit(lambda table, lists: [inner(table, ids) for ids in lists])
    good, bad, table = put(IDS, ALL), put(IDS + 700, ALL), put(TABLE, ALL)
    for run in whole, whole.lower(table, [good] * 4).compile():
        for n in range(4):
            with pytest.raises(Exception, match="out of"):
                jax.block_until_ready(run(table, [bad if k == n else good for k in range(4)]))
            np.testing.assert_array_equal(run(table, [good] * 4), [pooled(TABLE, IDS)] * 4)


def test_ragged_all_to_all():
    def exchange(x):
        me, ones = lax.axis_index("all"), jnp.ones(4, jnp.int32)
        return lax.ragged_all_to_all(x, -x, jnp.arange(4), ones, me * ones, ones, axis_name="all")

    x, mesh = np.arange(20, dtype=np.float32).reshape(4, 5), jax.sharding.Mesh(jax.devices(), "all")
    result = hloom.jit(jax.shard_map(exchange, mesh=mesh, in_specs=P("all"), out_specs=P("all")))(
        jax.device_put(x.ravel(), NamedSharding(mesh, P("all")))
    )
    np.testing.assert_array_equal(result, np.hstack([x[:, :4].T, -x[:, 4:]]).ravel())
