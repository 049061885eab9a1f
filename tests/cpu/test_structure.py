"""What speed depends on: kernels, copies, temporary bytes and vector instructions."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import agrees, module_of, text_of, workload
from jax import lax

import hloom


@pytest.mark.parametrize(
    ("name", "most"), [("embedding_bag", 0.1e6), ("message_passing", 2e6), ("graph_attention", 5.2e6)]
)
def test_gathered_rows_are_never_stored(name, most):
    assert hloom.compile(workload(name)[0], threads=2).temporary_bytes <= most


def test_a_table_that_a_loop_updates_is_copied_once():
    module, (table, *_) = workload("tabular_learning", 0.1)
    executable = hloom.compile(module)
    assert sum(copy.bytes >= table.nbytes for copy in executable.report.copies) == 1
    assert executable.temporary_bytes < table.nbytes


def test_sibling_scatters_share_a_loop():
    kernels = hloom.compile(workload("particle_deposit", 0.01)[0], threads=1).report.kernels
    assert max(sum(work.opcode == "scatter" for work in kernel.fused) for kernel in kernels) == 4


@pytest.mark.parametrize("name", ["embedding_bag", "message_passing", "bilinear_warp", "viterbi"])
def test_hot_loops_hold_vector_instructions(name):
    assembly = text_of(workload(name)[0], "assembly")
    assert re.search(r"v?(fmadd\d+|add|mul)ps|(fmla|fadd)\s+v\d+\.4s", assembly)


def test_identical_kernels_are_compiled_once():
    def functions(depth):
        def layers(x, w):
            for _ in range(depth):
                x = jnp.tanh(x @ w)
            return x

        square = np.ones((24, 24), np.float32)
        return text_of(module_of(layers, square, square), "llvm").count("define internal")

    assert functions(6) == functions(1) > 0


SIZE, STEPS = 50_000, 40


def after_a_read(x, at):
    return lax.fori_loop(0, STEPS, lambda t, s: (s[0].at[at[t]].set(s[1]), s[0][at[t]] + s[1]), (x, 1.0))


def behind_a_select(x, at):
    return lax.fori_loop(0, STEPS, lambda t, x: jnp.where(x[t] > 0, x.at[at[t]].add(1), x), x)


def behind_a_cond(x, at):
    return lax.fori_loop(0, STEPS, lambda t, x: lax.cond(x[t] > 0, lambda: x.at[at[t]].add(1), lambda: x), x)


def from_grad(x, at):
    return jax.grad(lambda x: lax.scan(lambda total, i: (total * 0.5 + x[i] ** 2, None), 0.0, at)[0])(x)


def from_vmap_of_while(x, at):
    def one(row, stop):
        return lax.while_loop(
            lambda s: s[0] < stop, lambda s: (s[0] + 1, s[1].at[at[s[0]] // 2].add(1)), (0, row)
        )

    return jax.vmap(one)(x.reshape(2, -1), at[:2] % STEPS)


@pytest.mark.parametrize(
    "function", [after_a_read, behind_a_select, behind_a_cond, from_grad, from_vmap_of_while]
)
def test_a_step_that_touches_little_never_pays_for_the_whole_buffer(function):
    rng = np.random.default_rng(0)
    arguments = rng.standard_normal(SIZE, dtype=np.float32), rng.integers(0, SIZE, STEPS, dtype=np.int32)
    agrees(function, *arguments)
    executable = hloom.compile(module_of(function, *arguments), profile=True)
    executable(*arguments)
    moved = sum(
        kernel.bytes * runs for kernel, (_, runs) in zip(executable.report.kernels, executable.timings())
    )
    assert moved < 3 * arguments[0].nbytes


def test_a_loop_may_permute_its_state():
    def rotate(a, b, c):
        return lax.fori_loop(0, 5, lambda _, s: (s[1], s[2], s[0] + s[1][::-1]), (a, b, c))

    agrees(rotate, *np.arange(120, dtype=np.float32).reshape(3, 40))


def copies_in_loops(function, *arguments):
    """The bytes of each large copy that runs more than once."""
    agrees(function, *arguments)
    executable = hloom.compile(module_of(function, *arguments), profile=True)
    executable(*arguments)
    runs = zip(executable.report.kernels, executable.timings())
    return [k.bytes for k, (_, count) in runs if "copy for" in k.name and count > 1 and k.bytes > 100]


@pytest.mark.parametrize("trips", [20, 21])
def test_a_stencil_swaps_its_buffers(trips):
    def wave(old, u):
        def step(_, state):
            old, u = state
            return u, u.at[1:-1].set(u[2:] + u[:-2] - old[1:-1])

        return lax.fori_loop(0, trips, step, (old, u))

    assert not copies_in_loops(wave, *np.random.default_rng(0).integers(-9, 9, (2, 3000), dtype=np.int32))


def test_swaps_in_nested_loops_and_branches():
    def smooth(x):
        def outer(t, x):
            y = lax.fori_loop(0, t, lambda _, y: y[::-1] + jnp.roll(y, 1), x)
            return lax.cond(t % 3 == 0, lambda: y[::-1] - x, lambda: y)

        return lax.fori_loop(0, 12, outer, x)

    agrees(smooth, np.arange(1000, dtype=np.int32))


def test_the_arrays_of_a_state_advance_in_one_loop_and_in_place():
    def turn(x, y):
        return lax.fori_loop(0, 30, lambda _, s: (0.6 * s[0] - 0.8 * s[1], 0.8 * s[0] + 0.6 * s[1]), (x, y))

    arguments = np.random.default_rng(0).standard_normal((2, 5000), dtype=np.float32)
    assert not copies_in_loops(turn, *arguments)
    assert agrees(turn, *arguments).temporary_bytes < 1000


@pytest.mark.parametrize("size", [24, 48])
def test_a_matrix_that_a_loop_never_changes_is_packed_before_it(size):
    def recur(w, h):
        return lax.fori_loop(0, 30, lambda _, h: jnp.tanh(w @ h), h)

    w = np.random.default_rng(0).standard_normal((size, size), dtype=np.float32) / 9
    agrees(recur, w, w[0])
    body = text_of(module_of(recur, w, w[0]), "loops").partition("loop:")[2]
    assert 0 < body.count("argument0") == body.count("packed_argument0")


def test_a_matrix_that_a_loop_changes_is_not():
    def learn(w, x):
        return lax.fori_loop(0, 9, lambda _, w: w + 0.01 * jnp.tanh(x @ w.T).T @ x, w)

    rng = np.random.default_rng(0)
    agrees(
        learn,
        rng.standard_normal((40, 24), dtype=np.float32),
        rng.standard_normal((50, 24), dtype=np.float32),
    )


def test_the_gradient_of_picking_a_label_is_never_stored():
    module, (logits, _) = workload("cross_entropy_gradient", 0.2)
    assert hloom.compile(module, threads=2).temporary_bytes < 1.1 * logits.nbytes


def test_a_step_stays_with_the_thread_that_made_its_operands():
    def step(_, x):
        return jnp.tanh(sum(lax.optimization_barrier([jnp.roll(x, n, 0) for n in (5, 10, 15, 20)])))

    module = module_of(lambda x: lax.fori_loop(0, 99, step, x), np.ones((128, 128), np.float32))
    assert "2 tasks" not in text_of(module, "loops")
    assert "2 tasks" in text_of(workload("diffusion_stencil")[0], "loops")


@pytest.mark.parametrize("edges", [((1, 1), (1, 1)), ((2, 0), (0, 0)), ((0, 1), (3, 2))])
def test_a_computed_image_is_written_within_its_padding(edges):
    def twice(x, w):
        y = jnp.abs(lax.conv(x, w, (1, 1), "VALID"))
        padded = jnp.pad(y, ((0, 0), (0, 0), *edges), constant_values=x[0, 0, 0, 0])
        return lax.conv(padded, w[:6], (1, 1), "VALID"), y.sum(1)

    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, np.float32) for shape in ((2, 8, 40, 40), (8, 8, 3, 3)))
    image_bytes = 2 * 8 * 38 * 38 * 4
    sizes = [each.bytes for each in agrees(twice, x, w, threads=1).report.temporaries]
    assert sum(size > image_bytes for size in sizes) and image_bytes not in sizes


@pytest.mark.parametrize("at", [np.int32(-3), np.int32(17), np.int32(1 << 30), np.uint8(250), np.int8(100)])
@pytest.mark.parametrize("read", [lambda x: x.max((0, 2)), lambda x: x @ np.arange(64, dtype=np.float32)])
def test_an_argument_that_is_updated_only_to_be_read_is_not_copied(at, read):
    def updated(x, row, at):
        zero = jnp.zeros_like(at)
        return read(lax.dynamic_update_slice(x, row, (zero, at, zero), allow_negative_indices=False))

    rng = np.random.default_rng(0)
    x, row = (rng.standard_normal(shape, np.float32) for shape in ((3, 200, 64), (3, 1, 64)))
    cannot_count_rows = at.dtype == np.int8
    executable, wanted = hloom.compile(module_of(updated, x, row, at)), x.copy()
    wanted[:, min(max(int(at), 0), 199)] = row[:, 0] + 9  # jaxlib 0.10.2 clamps an int8 index wrongly
    np.testing.assert_allclose(executable(x, row + 9, at)[0], read(wanted), rtol=1e-4, atol=1e-2)
    assert bool(executable.report.copies) == cannot_count_rows


def test_rolls_of_a_computed_array_are_not_stored():
    def step(u):
        flux = 0.5 * u * u
        return u - sum(jnp.roll(flux, -1, axis) - jnp.roll(flux, 1, axis) for axis in (0, 1))

    u = np.random.default_rng(0).standard_normal((200, 200), np.float32)
    assert agrees(step, u).temporary_bytes < 1.1 * u.nbytes
    assert agrees(lambda u: step(u).at[3, 4].add(1), u).temporary_bytes < 1.1 * u.nbytes
