"""What the per-device program sends, and that it still gives JAX's result."""

from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P
from sharded_programs import ALL, AUTO, MESH, lowered

import hloom
from hloom.options import Options
from hloom.spmd import split

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.integers(-4, 5, shape).astype(np.float32)


def ints(high, *shape):
    return RNG.integers(0, high, shape, np.int32)


def sent(function, *arguments, out):
    """The collectives with their bytes, once the result is found right."""
    module, arrays = hloom.parse(lowered(function, *arguments, out=out).as_text()), [x for x, _ in arguments]
    (result,) = hloom.compile(module, "reference")(*arrays)
    np.testing.assert_allclose(result, jax.jit(function)(*arrays), rtol=1e-5, atol=1e-5)
    return [(transfer.opcode, transfer.bytes) for transfer in split(module, Options()).transfers]


TABLE, BAGS = (floats(4096, 16), P(ALL)), (ints(4096, 8, 10), P(ALL))
POOLED = [("all-gather", 8 * 10 * 4), ("reduce-scatter", 8 * 16 * 4)]


@pytest.mark.parametrize(
    "pool",
    [
        lambda table, ids: table[ids].sum(1),
        lambda table, ids: table[ids].max(1),
        lambda table, ids: jnp.tanh(table[ids]).mean(1),
    ],
)
def test_only_pooled_rows_are_sent(pool):
    assert sent(pool, TABLE, BAGS, out=P(ALL)) == POOLED


def test_the_gradient_sends_pooled_rows_and_broadcasts_them_afterwards():
    gradient = jax.grad(lambda table, ids: (table[ids].sum(1) ** 2).sum())
    assert sent(gradient, TABLE, BAGS, out=P(ALL)) == [*POOLED, ("all-gather", 8 * 16 * 4)]


def test_what_other_shards_hold_does_not_leak_into_a_weighted_pool():
    table = np.full((4096, 16), np.nan, np.float32)
    table[BAGS[0]] = 1
    weights = np.ones((8, 10, 1), np.float32)
    weights[0, 0] = np.inf
    pool = lambda table, ids, weights: (table[ids] * weights).sum(1)
    assert sent(pool, (table, P(ALL)), BAGS, (weights, P()), out=P(ALL)) == POOLED


def test_a_lookup_keeps_the_sign_of_zero():
    table, ids = np.full((64, 2), -0.0, np.float32), ints(64, 3)
    module = hloom.parse(lowered(lambda t, i: t[i], (table, P(ALL)), (ids, P()), out=P()).as_text())
    assert np.signbit(hloom.compile(module, "reference")(table, ids)[0]).all()


def test_a_small_table_is_gathered_instead_of_many_rows():
    assert sent(lambda t, i: t[i], (floats(8, 4), P(ALL)), (ints(8, 512), P(ALL)), out=P(ALL)) == [
        ("all-gather", 128)
    ]


@pytest.mark.parametrize(
    ("function", "arguments", "out"),
    [
        (lambda t, i: t[i], [(floats(64, 4), P(None, "y")), (ints(64, 8), P("x"))], P("x", "y")),
        (
            lambda x, i: jnp.take_along_axis(x, i, 1),
            [(floats(8, 16), P(ALL)), (ints(16, 8, 3), P(ALL))],
            P(ALL),
        ),
        (lambda x: x.at[14:20].set(0), [(floats(64), P(ALL))], P(ALL)),
        (
            lambda x, at: lax.dynamic_update_slice(x, jnp.ones(5), (at,)),
            [(floats(64), P(ALL)), (np.int32(99), P())],
            P(ALL),
        ),
        (lambda x: x[::2], [(floats(64), P(ALL))], P(ALL)),
        (lambda x: x.reshape(4, 2, 12) + jnp.arange(4.0)[:, None, None], [(floats(8, 12), P(ALL))], P(ALL)),
        (lambda x: jnp.sort(x, 1), [(floats(8, 12), P(ALL))], P(ALL)),
    ],
)
def test_no_traffic(function, arguments, out):
    assert sent(function, *arguments, out=out) == []


@pytest.mark.parametrize(
    ("function", "halos"),
    [
        (lambda u: jnp.roll(u, 1, 0) + jnp.roll(u, -1, 0), 2),
        (lambda u: lax.fori_loop(0, 3, lambda _, u: u + jnp.roll(u, 1, 0), u), 1),
        (lambda u: u.at[1:-1].set(u[2:] + u[:-2]), 2),
        (lambda u: lax.reduce_window(u, -np.inf, lax.max, (3, 3), (1, 1), "SAME"), 2),
        (lambda u: lax.conv(u[None, None], jnp.ones((1, 1, 3, 3)), (1, 1), "SAME")[0, 0], 2),
    ],
)
def test_shifts_and_windows_send_halos(function, halos):
    transfers = sent(function, (floats(64, 8), P(ALL)), out=P(ALL))
    assert {opcode for opcode, _ in transfers} == {"collective-permute"}
    assert sum(size for _, size in transfers) <= (halos + 1) * 8 * 4


@pytest.mark.parametrize(
    ("source", "target", "opcodes"),
    [
        (P(), P("x", "y"), []),
        (P("x", "y"), P("x"), ["all-gather"]),
        (P(ALL), P(None, ALL), ["all-to-all"]),
        (P("x", "y"), P("y", "x"), ["collective-permute"]),
    ],
)
def test_the_cheapest_reshard(source, target, opcodes):
    assert [opcode for opcode, _ in sent(lambda x: x + 1, (floats(8, 8), source), out=target)] == opcodes


def test_a_reversal_and_a_reshard_are_one_permute():
    assert sent(lambda x: x[::-1], (floats(8, 8), P("x", "y")), out=P("y", "x")) == [
        ("collective-permute", 64)
    ]


@pytest.mark.parametrize(("out", "opcode"), [(P(), "all-reduce"), (P("x"), "reduce-scatter")])
def test_products_of_integers_that_are_summed_share_one_collective(out, opcode):
    lhs, rhs = (ints(9, 8, 64), P(None, "x")), (ints(9, 64, 8), P("x"))
    assert sent(lambda a, b: a @ b + (a * a) @ b, lhs, rhs, out=out) == [(opcode, 256)]


@pytest.mark.parametrize(
    "function",
    [
        partial(jnp.argmax, axis=0),
        lambda x: lax.top_k(x.T, 3)[1],
        lambda x: jnp.cumsum(x, 0)[-1],
        lambda x: x[77],
    ],
)
def test_a_split_dimension_is_summed_up_before_it_is_sent(function):
    assert sum(size for _, size in sent(function, (floats(1024, 2), P(ALL)), out=P())) <= 256


def test_a_row_parallel_layer_is_not_repeated_on_every_device():
    x, w = (floats(512, 256), P(None, ALL)), (floats(256, 512), P(ALL))
    assert sent(jnp.dot, x, w, out=P()) == [("all-reduce", 512 * 512 * 4)]


def test_many_single_elements_are_not_routed():
    transfers = sent(
        lambda x, i: x[i], (floats(1 << 15), P(ALL)), (ints(1 << 15, 1 << 15), P(ALL)), out=P(ALL)
    )
    assert transfers == [("all-gather", 4 << 15)]


@pytest.mark.parametrize(("shape", "transfer"), [((256, 8), "all-gather"), ((8, 1 << 15), "all-reduce")])
def test_a_scan_gathers_small_steps_once_and_large_ones_as_it_goes(shape, transfer):
    def total(rows):
        return lax.scan(lambda c, row: (c / 2 + row, None), jnp.zeros(shape[1]), rows)[0]

    assert [opcode for opcode, _ in sent(total, (floats(*shape), P(ALL)), out=P())] == [transfer]


def test_a_scatter_counts_its_operand_once():
    arguments = (floats(8), P()), (ints(9, 256), P(ALL)), (floats(256), P(ALL))
    assert sent(lambda x, i, y: x.at[i].add(y), *arguments, out=P()) == [("all-reduce", 32)]


def test_an_op_without_a_rule_is_replicated_and_reported():
    module = hloom.parse("""HloModule m
        ENTRY main {
          x = f32[8] parameter(0), sharding={devices=[4]<=[4]}
          ROOT y = f32[8] custom-call(x), custom_call_target="flip", sharding={devices=[4]<=[4]}
        }""")
    hloom.register_custom_call("flip", lambda operands, results, config: operands[0][::-1])
    assert [instruction.name for instruction in split(module, Options()).replicated] == ["y"]
    np.testing.assert_array_equal(
        hloom.compile(module, "reference")(np.arange(8, dtype="f"))[0], np.arange(8)[::-1]
    )


def test_matrices_in_a_split_batch_stay_on_their_devices():
    matrices = floats(8, 3, 3) + 20 * np.eye(3, dtype=np.float32)
    assert sent(jnp.linalg.inv, (matrices, P(ALL)), out=P(ALL)) == []


@pytest.mark.parametrize("dialect", ["stablehlo", "hlo"])
@pytest.mark.parametrize("reprinted", [False, True])
def test_manual_regions_in_each_format(dialect, reprinted):
    def local(block):
        return lax.psum(lax.ppermute(block, "x", [(0, 1), (1, 0)]) * (1 + lax.axis_index("y")), "y")

    x = floats(4, 4)
    function = jax.shard_map(local, mesh=MESH, in_specs=P("x", "y"), out_specs=P("x"))
    module = hloom.parse(lowered(function, (x, P("y")), out=P(None, "x")).as_text(dialect))
    (result,) = hloom.compile(hloom.parse(str(module)) if reprinted else module, "reference")(x)
    np.testing.assert_array_equal(result, np.roll(x[:, :2] + 2 * x[:, 2:], 2, 0))


def test_a_thousand_devices():
    mesh = AbstractMesh((32, 32), ALL, AUTO)
    table = np.broadcast_to(np.float32(0), (1 << 24, 64))
    text = lowered(
        lambda t, i: t[i].sum(1), (table, P(ALL)), (ints(9, 1024, 10), P(ALL)), out=P(ALL), mesh=mesh
    ).as_text()
    local = hloom.partition(hloom.parse(text))
    hloom.verify(local)
    assert [shape.dims for shape in local.argument_shapes] == [(1 << 14, 64), (1, 10)]


def test_separate_sums_stay_apart():
    large, small = np.zeros((2, 8, 2), np.float32)
    large[0], large[-1], small[0] = 1e8, -1e8, 1
    both = (large, P(ALL)), (small, P(ALL))
    for function in (lambda a, b: a.sum(0) + b.sum(0), lambda a, b: jnp.stack([a, b], -1).sum(0).sum(-1)):
        module = hloom.parse(lowered(function, *both, out=P()).as_text())
        assert hloom.compile(module)(large, small)[0].tolist() == [1, 1]
    whole = [(ints(9, 8, 2), P(ALL))] * 2
    assert sent(lambda a, b: a.sum(0) + b.sum(0), *whole, out=P()) == [("all-reduce", 8)]


@pytest.mark.parametrize("spec", [P(ALL), P(None, ALL), P("x", "y")])
@pytest.mark.parametrize("start", [0, 5])
@pytest.mark.parametrize(
    "combiner",
    [
        lambda a, b: jnp.where(b == 0, a, b),
        lambda a, b: jnp.where(a == 0, b, a),
        lambda a, b: jnp.where(a + 1 == b, a, b),
        lambda a, b: jnp.where(a > b, a, b),
    ],
)
def test_a_combiner_that_chooses_keeps_its_order(combiner, start, spec):
    x = np.zeros((8, 8), np.int32)
    x[0, 7], x[1, 0], x[3, 6], x[4, 1], x[4, 2] = 1, 2, 7, 3, 4
    module = hloom.parse(
        lowered(lambda x: lax.reduce(x, start, combiner, (0, 1)), (x, spec), out=P()).as_text()
    )
    assert hloom.compile(module, "reference")(x)[0] == reduce(combiner, x.ravel(), start)


def test_a_complex_product_leaves_untouched_elements_alone():
    table, at = np.array([np.inf, 1, 1, 1], np.complex64), 1 + ints(3, 400)
    arguments = (table, P()), (at, P(ALL)), (np.full(400, 1j, np.complex64), P(ALL))
    sent(lambda table, at, x: table.at[at].multiply(x), *arguments, out=P())


@pytest.mark.parametrize(("stride", "padding"), [(1, "SAME"), (2, "SAME"), (1, "VALID")])
def test_a_kernels_gradient_sends_halos_and_its_own_parts(stride, padding):
    def gradient(kernel, image):
        numbers = "NHWC", "HWIO", "NHWC"
        convolve = partial(lax.conv_general_dilated, image, padding=padding, dimension_numbers=numbers)
        return jax.grad(lambda k: (convolve(k, (stride, 1)) ** 2).sum())(kernel)

    image = floats(1, 64, 4, 2)
    transfers = sent(gradient, (floats(3, 3, 2, 2), P()), (image, P(None, ALL)), out=P())
    assert {opcode for opcode, _ in transfers} == {"collective-permute", "all-reduce"}
    assert sum(size for _, size in transfers) < image.nbytes / 4


def test_the_padding_of_split_taps_meets_no_element():
    image = floats(1, 1, 16)
    image[0, 0, 15] = np.inf
    convolve = partial(lax.conv, window_strides=(1,), padding="VALID")
    taps = np.ones((1, 1, 14), np.float32)
    assert sent(convolve, (image, P(None, None, ALL)), (taps, P()), out=P())[-1] == ("all-reduce", 12)
