"""Like steps are scheduled and emitted once, which changes no result."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hloom
from hloom.backend.code import Code
from hloom.compiler import backend_named, build_artifact
from hloom.cpu.schedule import repeats
from hloom.garbage import collector_paused
from hloom.ir import Instruction
from hloom.loops.forms import Form
from hloom.loops.nodes import Buffer, Type, counter
from hloom.loops.statements import FIRST, LAST, Store
from hloom.options import Options
from tests.compiled import agrees, floats, module_of, text_of


def layers(x, weights):
    for w in weights:
        x = jax.nn.softmax(x @ w.T) + jnp.sin(x)
    return x


def looped(x, weights):
    """One product's operand can be packed before the loop, and its like's cannot."""

    def step(_, state):
        x, w = state
        return jnp.tanh(jnp.tanh(x @ weights[0].T) @ w.T), w * 0.5

    return jax.lax.fori_loop(0, 3, step, (x, weights[1]))


def nearly_alike(x, weights):
    a, b, c = weights
    tables = np.arange(96, dtype=np.float32), np.arange(96, dtype=np.float32) ** 2
    rows = np.arange(70) * 7 % 96
    return a @ a, a @ b, b @ a, c.max(0), b.min(0), a[rows] @ b, b[rows] @ c, *((x + t) @ c for t in tables)


def no_maps(x, weights):
    """Each kind of step thrice, and once more with a difference."""
    rows = (abs(x[:96, 0]) * 40).astype(int)
    scatters = [w.at[rows].add(x[:96]) for w in weights] + [weights[0].at[rows].max(x[:96])]
    sorts = [jax.lax.sort(w) for w in weights] + [jax.lax.top_k(w, 5)[0] for w in weights]
    scans = [jax.lax.cumsum(w, 1) for w in weights] + [jax.lax.cumsum(weights[0], 1, reverse=True)]
    transforms = [abs(jnp.fft.fft(w)) for w in weights] + [abs(jnp.fft.ifft(weights[0]))]
    return *scatters, *sorts, *scans, *transforms


@pytest.mark.parametrize("function", [layers, looped, nearly_alike, no_maps])
def test_like_steps_give_the_bits_that_they_give_one_by_one(function, monkeypatch):
    monkeypatch.setenv("HLOOM_CACHE", "0")
    x, weights = floats(128, 96), [floats(96, 96) / 10 for _ in range(3)]

    def flat(x, *weights):
        return function(x, weights)

    shared = agrees(flat, x, *weights)
    monkeypatch.setattr(Form, "key", property(lambda self: object()))
    apart = hloom.compile(module_of(flat, x, *weights), threads=2)
    assert [y.tobytes() for y in shared(x, *weights)] == [y.tobytes() for y in apart(x, *weights)]
    assert shared.report.kernels == apart.report.kernels


def test_more_like_layers_take_no_more_scheduling(monkeypatch):
    calls, schedule = [], repeats.schedule
    monkeypatch.setattr(repeats, "schedule", lambda *given: calls.append(None) or schedule(*given))

    def scheduled(depth):
        calls.clear()
        text_of(module_of(layers, floats(64, 48), [floats(48, 48)] * depth), "loops")
        return len(calls)

    assert scheduled(8) == scheduled(4) > 0


def test_compiling_leaves_little_for_the_collector():
    module = module_of(layers, floats(64, 48), [floats(48, 48)] * 3)
    gc.collect()
    with collector_paused():
        build_artifact(module, backend_named("cpu"), Options(2))
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        gc.set_debug(0)
    kinds, gc.garbage[:] = {type(each) for each in gc.garbage}, []
    assert not kinds & {Buffer, Code, Instruction}


def test_a_form_ignores_names_and_nothing_else():
    def key(size=8, extent=8, kind="temporary", factor=2.0, in_place=False, start=FIRST):
        source, i = Buffer("x", Type.F32, size, kind), counter("i", extent)
        target = source if in_place else Buffer("y", Type.F32, 8)
        return Form(start, Store(target, i, source[i] * factor)).key

    others = key(size=9), key(extent=7), key(kind="argument"), key(factor=3.0), key(in_place=True)
    assert key() == key()
    assert len({key(), *others, key(start=LAST), key(factor=0.0), key(factor=-0.0)}) == 9
