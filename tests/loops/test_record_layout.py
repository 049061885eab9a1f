"""Temporaries whose records are taken field by field are turned, and nothing else changes."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import agrees, floats, ids, module_of
from jax import lax
from programs import cases

import hloom
from hloom.loops.passes import record_layout


def is_turned(function, *arguments):
    explanation = hloom.explain(module_of(function, *arguments))
    before, after = (re.sub(r"\.\d+", "", explanation.stage(name)) for name in ("lower", "record-layout"))
    return before != after


def by_fields(state):
    parts = list(state.ravel())
    mixed = [0.5 * parts[n - 1] - 0.1 * parts[n - 2] * part for n, part in enumerate(parts)]
    return jnp.stack(mixed).reshape(state.shape)


def rollout(step):
    return lambda state: lax.scan(lambda state, _: (step(state), state), state, None, 6)


@pytest.mark.parametrize("shape", [(77, 5), (1024, 3), (1000, 2, 3), (1201, 13), (3, 320, 6)])
@pytest.mark.parametrize("threads", [1, 3])
def test_a_batch_of_small_states_runs_in_lanes(shape, threads):
    function = jax.vmap(lambda state: lax.fori_loop(0, 40, lambda _, x: by_fields(x), state))
    function = jax.vmap(function, 0) if shape[0] == 3 else function
    assert is_turned(function, floats(*shape))
    agrees(function, floats(*shape), threads=threads)


@pytest.mark.parametrize("count", [100, 512])
def test_histories_and_gradients(count):
    loss = lambda x: (jax.vmap(rollout(lambda s: by_fields(by_fields(s))))(x)[1] ** 2).sum()
    assert is_turned(jax.grad(loss), floats(count, 7))
    agrees(jax.grad(loss), floats(count, 7))


NEIGHBOURS = {
    "a roll of the fields": lambda x: jnp.roll(x, 2, 1),
    "a roll of the records": lambda x: jnp.roll(x, 3, 0),
    "padded fields": lambda x: jnp.pad(x[:, 1:], ((0, 0), (0, 1))) + x,
    "padded records": lambda x: jnp.pad(x[::2], ((1, 255), (0, 0))) + x,
    "reversed": lambda x: x[::-1, ::-1],
    "reshaped": lambda x: x.reshape(6, -1).T,
    "one record": lambda x: x.at[5].set(x[9]) + x[7],
    "one field": lambda x: x.at[:, 2].add(x.sum(1) / 8),
    "a product": lambda x: x @ (x[:6] / 8),
    "a sort": lambda x: jnp.sort(x, 1),
    "a scan": lambda x: x.cumsum(1) / 4,
    "a branch": lambda x: lax.cond(x[0, 0] > 0, jnp.tanh, lambda x: x, x),
    "other bits": lambda x: lax.bitcast_convert_type(
        lax.bitcast_convert_type(x, np.int32) ^ -(2**31), x.dtype
    ),
}


@pytest.mark.parametrize("name", NEIGHBOURS)
def test_other_readers_find_the_same_elements(name):
    def step(_, x):
        for _ in range(4):
            x = jax.vmap(by_fields)(x)
        return jnp.tanh(NEIGHBOURS[name](x) + 1)

    agrees(lambda x: lax.fori_loop(0, 5, step, x), floats(512, 6))


def test_the_fields_are_no_longer_moved_one_by_one():
    function = jax.vmap(lambda state: lax.fori_loop(0, 40, lambda _, x: by_fields(x), state))
    kernels = agrees(function, floats(512, 9)).report.kernels
    assert sum(each.schedule == "scalar" for each in kernels) <= 3


def test_states_that_change_places_with_one_that_keeps_its_order():
    def step(_, state):
        first, second, third = state
        return jnp.tanh(jax.vmap(by_fields)(jax.vmap(by_fields)(first)) + third), jnp.sort(first, 0), second

    function = lambda *state: lax.fori_loop(0, 9, step, state)
    assert is_turned(function, *floats(3, 64, 6))
    agrees(function, *floats(3, 64, 6))


def test_rows_that_are_gathered_stay_rows():
    def step(x, picks):
        return jax.vmap(by_fields)(x[picks].mean(1)), None

    arguments = floats(300, 8), ids(300, 9, 300, 4)
    assert not is_turned(lambda x, picks: lax.scan(step, x, picks)[0], *arguments)


@pytest.mark.parametrize("seed", range(16))
def test_random_programs_agree_when_all_records_are_turned(monkeypatch, seed):
    monkeypatch.setenv("HLOOM_CACHE", "0")
    for name, value in {"LEAST_GAIN": -math.inf, "MOST_FIELDS": 3 + seed % 4, "BLOCKS": (5, 4, 3, 2)}.items():
        monkeypatch.setattr(record_layout, name, value)
    assert not cases.fault(*cases.generate(seed, 600, 2, cases.KINDS["whole"]), "cpu")
