"""A step that touches a few elements of a buffer does no work on the whole of it."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import module_of
from jax import lax
from pass_oracle import loops_of, opcodes, optimized

import hloom
from hloom import ops
from hloom.ir import post_order

N = 67
RNG = np.random.default_rng(0)
BUFFER = RNG.integers(-2, 3, N).astype(np.float32)
STEPS = np.array([3, 4, 3, N - 1, -1, N + 5], np.int32)
GROUPS = np.array([[3, 4, 3], [N - 1, N + 5, 2], [4, 5, -2]], np.int32)


def scan(step, start, indices):
    return lax.scan(lambda carry, i: (step(carry, i), None), start, indices)[0]


def updating(step, indices=STEPS):
    return lambda v: scan(step, v, indices)


def gradient(function):
    return jax.grad(lambda v: (function(v) * jnp.arange(N)).sum())


def reading(step, indices=STEPS):
    return jax.grad(lambda v: scan(lambda total, i: step(v, total, i), 1.0, indices))


def lanes(step, levels=1):
    """`vmap` of a loop whose lanes stop at different times."""

    def lane(v, count):
        return lax.while_loop(lambda s: s[0] < count, lambda s: (s[0] + 1, step(s[1], s[0])), (0, v))[1]

    function = jax.vmap(lane) if levels == 1 else jax.vmap(jax.vmap(lane))
    counts = np.array([2, 0, 5, 3]).reshape((4,) if levels == 1 else (2, 2))
    return lambda v: function(v + counts[..., None], counts)


def maybe_set(v, i):
    return lax.cond(v[i] > 0, lambda v: v.at[i].set(v[i + 1] * v[i]), lambda v: v, v)


def where_set(v, i):
    return jnp.where(v[i] > 0, v.at[i].set(v[i + 1] * v[i]), v)


def read_between_writes(v, i):
    v = v.at[i].max(v[i - 1] + 1)
    return lax.dynamic_update_slice(v.at[0].add(v[i]), v[:2] + 1, (i,))


def branches(v, total, i):
    inner = lambda: lax.cond(total > 0, lambda: v[i] * total, lambda: total)
    return lax.switch(i % 3, [lambda: total + v[i] * v[i + 1], lambda: total + v[2], inner])


PROGRAMS = {
    "where": updating(where_set),
    "where, on both sides": updating(lambda v, i: jnp.where(v[i] > 0, v.at[i].set(1), v.at[i + 1].add(2))),
    "where, by position": updating(lambda v, i: jnp.where(jnp.arange(N) == i, v[i] + 1, v)),
    "cond": updating(maybe_set),
    "vmap of cond": lambda v: jax.vmap(updating(maybe_set))(jnp.stack([v, -v])),
    "vmap of while": lanes(lambda v, i: v.at[i].set(v[i - 1] + 1)),
    "vmap of vmap of while": lanes(lambda v, i: v.at[i].add(v[i - 1] + 1), levels=2),
    "vmap of while, with reads between writes": lanes(read_between_writes),
    "grad of reads": reading(lambda v, total, i: total + v[i] * v[i + 1] + v[0] * v[5:7].sum()),
    "grad of gathers": reading(lambda v, total, i: total + (v[i] * v[i + 1]).sum(), GROUPS),
    "grad of a switch": reading(branches),
    "grad of nested scans": reading(
        lambda v, total, row: scan(lambda t, i: t + v[i] ** 2, total, row), GROUPS
    ),
    "grad of set": gradient(updating(lambda v, i: v.at[i].set(v[i - 1] * v[i]))),
    "grad of scatter-add": gradient(updating(lambda v, i: v.at[i].add(v[i + 1] ** 2), GROUPS)),
    "grad of scatter": gradient(updating(lambda v, i: v.at[i].set(v[i + 1] ** 2), GROUPS)),
    "grad of cond": gradient(updating(maybe_set)),
    "grad of where": gradient(updating(where_set)),
}


def whole_buffer_work(module):
    """What each step stores that is as large as the buffer, apart from updates of what it was given."""
    bodies = [loop.op.body for loop in loops_of(module)]
    callees = lambda body: [callee for node in body.instructions for callee in node.op.called]
    writers = (ops.DynamicUpdateSlice, ops.Scatter)
    return [
        operand
        for body in post_order(bodies, callees)
        for node in body.instructions
        if isinstance(node.op, (*writers, ops.Tuple))
        for operand in node.operands
        if operand.shape.size >= N and not isinstance(operand.op, (*writers, ops.GetTupleElement))
    ]


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_step_pays_only_for_its_window(name):
    module = hloom.parse(jax.jit(PROGRAMS[name]).lower(BUFFER).as_text())
    module = optimized(module, [BUFFER], signed_zeros="grad" not in name)
    assert loops_of(module)
    assert not whole_buffer_work(module)


def random_step(rng, a, b, y, indices, flags):
    i, ids = indices[rng.randrange(3), 0], indices[rng.randrange(3)]
    method = rng.choice(["set", "add", "max"])
    write = lambda v, at, u: getattr(v.at[at], method)(u)
    small = rng.choice([y, b])[:, ids]
    which = rng.choice([flags[0], flags[:, None], y > 0, jnp.zeros(a.shape, bool).at[:, ids].set(True)])
    choices = [
        lambda: lax.dynamic_update_slice(a, small, (0, i)),
        lambda: write(a, (slice(None), ids), small),
        lambda: jax.vmap(write)(a, ids[:2], small[:, 0]),
        lambda: jnp.where(which, *rng.sample([a, b], 2)),
        lambda: jnp.where(which, write(a, (slice(None), ids), small), a),
        lambda: rng.choice([jnp.add, jnp.subtract])(b, a),
        lambda: a + jnp.pad(small, ((0, 0), (2, N - 5))),
        lambda: a.at[:, :3].set(jnp.ones_like(a).at[:, ids].set(small)[:, indices[0]]),
    ]
    return rng.choice(choices)()


def random_updates(rng):
    """Selects and sums of chains of updates, whose windows overlap, repeat and fall outside."""

    def function(x, *others):
        pool = [x, jnp.zeros_like(x)]
        for _ in range(7):
            latest = pool[-1] if rng.random() < 0.6 else rng.choice(pool)
            pool.append(random_step(rng, latest, rng.choice(pool), *others))
        return pool[-1], rng.choice(pool)

    return function


def check_random_updates(seed):
    rng = np.random.default_rng(seed)
    cases = [
        [
            *rng.integers(-4, 5, (2, 2, N)).astype(np.float32),
            rng.choice([0, 1, 2, N - 1, N, -99], (3, 3)),
            flags,
        ]
        for flags in (np.array([True, False]), np.array([False, True]))
    ]
    cases = [[x, y, indices.astype(np.int32), flags] for x, y, indices, flags in cases]
    text = jax.jit(random_updates(random.Random(seed)), keep_unused=True).lower(*cases[0]).as_text()
    optimized(hloom.parse(text), *cases, signed_zeros=False, scatter_drops=("window", "element")[seed % 2])


@pytest.mark.parametrize("seed", range(6))
def test_random_updates(seed):
    check_random_updates(seed)


def test_an_update_that_is_not_chosen_keeps_the_sign_of_zero():
    function = lambda x, i, flag: jnp.where(flag, x.at[i].add(1), x)
    arguments = [np.full(N, -0.0, np.float32), GROUPS[0], np.array(False)]
    optimized(hloom.parse(jax.jit(function).lower(*arguments).as_text()), arguments)


def test_a_scatter_into_a_narrow_float_is_not_reassociated():
    function = lambda x, i: x + jnp.zeros_like(x).at[i].add(1)
    arguments = [np.full(N, 256, jnp.bfloat16), np.zeros(8, np.int32)]
    optimized(hloom.parse(jax.jit(function).lower(*arguments).as_text()), arguments)


@pytest.mark.parametrize("shift", [1, -1, 20])
def test_the_gradient_of_a_roll_is_a_roll(shift):
    gradient = jax.grad(lambda x, y: (jnp.roll(x, shift, 1) * y).sum())
    arguments = list(RNG.standard_normal((2, 5, N), np.float32))
    module = optimized(
        hloom.parse(jax.jit(gradient, keep_unused=True).lower(*arguments).as_text()), arguments
    )
    kinds = {type(each.op) for each in module.entry.instructions}
    assert kinds == {ops.Parameter, ops.Slice, ops.Concatenate, ops.Tuple}


def test_pads_that_overlap_or_leave_a_gap_are_still_added():
    function = lambda x, y: [jnp.pad(x[:n], (0, N - n)) + jnp.pad(y[40:], (40, 0)) for n in (39, 41)]
    arguments = [BUFFER, BUFFER[::-1] + 9]
    optimized(hloom.parse(jax.jit(function).lower(*arguments).as_text()), arguments)


@pytest.mark.parametrize(
    "update",
    [
        lambda x: x.at[1].add(x[0] / 2),
        lambda x: x.at[:, :100].set(1),
        lambda x: x.at[..., 2].multiply(x[..., 0]),
        lambda x: lax.dynamic_update_slice(x, x[:2] + 1, (9, 0, 0)),
    ],
)
def test_a_thick_slab_of_an_argument_is_not_copied_first(update):
    x = RNG.standard_normal((4, 300, 3), np.float32)
    assert not {"scatter", "dynamic-update-slice"} & set(opcodes(optimized(module_of(update, x), [x]).entry))
