"""Code that LLVM compiles in batches, on other threads or by its fast selector, gives the same bits."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hloom.compiler import build_artifact
from hloom.cpu import codegen
from hloom.cpu.backend import for_host
from hloom.cpu.tiling import grouping
from hloom.errors import InternalError
from hloom.garbage import collector_paused
from hloom.options import Options
from tests.compiled import agrees, floats, module_of, text_of

ARGUMENTS = floats(200, 96), floats(96, 80), floats(80, 72)


def layers(x, v, w):
    return jax.nn.softmax(jnp.sin(x @ v) @ w), jnp.cumsum(jnp.sin(x), axis=1)


def objects():
    return build_artifact(module_of(layers, *ARGUMENTS), for_host(), Options(threads=2)).objects


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setenv("HLOOM_CACHE", "0")
    monkeypatch.setattr(codegen, "FIRST_BATCH_LINES", 1)
    monkeypatch.setattr(codegen, "BATCH_LINES", 1)
    monkeypatch.setattr(codegen, "MOST_REMEMBERED_BYTES", 0)


def test_batches_give_the_bits_of_one_module(small_batches, monkeypatch):
    assert len(objects()) > 3
    assert "hloom-llvm" not in [thread.name for thread in threading.enumerate()]
    split = agrees(layers, *ARGUMENTS)(*ARGUMENTS)
    monkeypatch.setattr(codegen, "FIRST_BATCH_LINES", 10**9)
    monkeypatch.setattr(codegen, "LEAST_GLUE_APART", 10**9)
    assert len(objects()) == 1
    assert [x.tobytes() for x in agrees(layers, *ARGUMENTS)(*ARGUMENTS)] == [x.tobytes() for x in split]


def test_glue_in_a_module_of_its_own_gives_the_same_bits(monkeypatch):
    def results(least):
        monkeypatch.setattr(codegen, "LEAST_GLUE_APART", least)
        return len(objects()), [x.tobytes() for x in agrees(layers, *ARGUMENTS)(*ARGUMENTS)]

    monkeypatch.setenv("HLOOM_CACHE", "0")
    monkeypatch.setattr(codegen, "FIRST_BATCH_LINES", 10**9)
    (apart, bits), (together, expected) = results(1), results(10**9)
    assert (apart, together) == (2, 1) and bits == expected


def test_threads_compile_side_by_side(small_batches):
    interval = sys.getswitchinterval()
    with ThreadPoolExecutor(3) as pool:
        assert len(list(pool.map(lambda _: agrees(layers, *ARGUMENTS), range(3)))) == 3
    assert gc.isenabled() and sys.getswitchinterval() == interval


def test_llvm_begins_before_all_is_scheduled(small_batches, monkeypatch):
    def deep(x, w):
        for _ in range(12):
            x = jnp.cumsum(jnp.sin(x @ w), axis=0)
        return x

    def noting(function):
        return lambda *args, **kwargs: events.append(function.__name__) or function(*args, **kwargs)

    events = []
    monkeypatch.setattr(grouping, "Kernel", noting(grouping.Kernel))
    monkeypatch.setattr(codegen, "module_text", noting(codegen.module_text))
    agrees(deep, floats(400, 96), floats(96, 96) / 4000)
    assert "Kernel" in events[events.index("module_text") :]


def test_a_process_that_may_start_no_thread_still_compiles(small_batches, monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    agrees(layers, *ARGUMENTS)


@pytest.mark.parametrize("threads", ["1", "4"])
def test_the_code_does_not_depend_on_the_cores(small_batches, monkeypatch, threads):
    expected = objects()
    monkeypatch.setenv("HLOOM_NUM_THREADS", threads)
    assert objects() == expected


def test_a_failure_on_another_thread_reaches_the_caller(small_batches, monkeypatch):
    def compiled(*_):
        if threading.current_thread().name == "hloom-llvm":
            raise RuntimeError("no registers")
        return b""

    monkeypatch.setenv("HLOOM_NUM_THREADS", "2")
    monkeypatch.setattr(codegen, "compiled", compiled)
    with pytest.raises(InternalError, match="no registers"):
        objects()
    assert gc.isenabled() and "hloom-llvm" not in [thread.name for thread in threading.enumerate()]


def test_only_code_without_arithmetic_that_runs_once_is_left_unoptimised():
    def updates(*leaves):
        return [jnp.tanh(x) for x in leaves]

    def looped(*leaves):
        return jax.lax.fori_loop(0, 5, lambda _, state: updates(*state), list(leaves))

    def chain(x):
        for n in range(150):
            x = x * x + np.float32(n / 1000)
        return x

    leaves = [floats(300 + n % 2) for n in range(60)]
    assert "optnone" in text_of(module_of(updates, *leaves), "llvm")
    agrees(updates, *leaves)
    assert "optnone" not in text_of(module_of(looped, *leaves), "llvm")
    assert "optnone" not in text_of(module_of(chain, np.float32(0)), "llvm")


def test_only_many_stores_that_run_once_are_kept_in_order():
    def scaled(*leaves):
        return [x * x + 1 for x in leaves]

    def looped(*leaves):
        return jax.lax.fori_loop(0, 5, lambda _, state: scaled(*state), list(leaves))

    leaves = [floats(1 + n % 5) for n in range(120)]
    assert "store volatile" in text_of(module_of(scaled, *leaves), "llvm")
    agrees(scaled, *leaves)
    assert "store volatile" not in text_of(module_of(scaled, *leaves[:10]), "llvm")
    assert "store volatile" not in text_of(module_of(looped, *leaves[:60]), "llvm")


def test_the_collector_is_left_as_it_was_found():
    with collector_paused():
        with collector_paused():
            pass
        assert not gc.isenabled()
    assert gc.isenabled()
