"""Stores that go past the caches."""

import jax.numpy as jnp
import numpy as np
import pytest
from compiled import agrees, floats, module_of, text_of
from jax import lax
from programs import cases

import hloom
from hloom.cpu.target import host
from hloom.cpu.tiling import bypass

pytestmark = pytest.mark.skipif(not host().is_x86, reason="only x86 needs the hint")


@pytest.fixture
def small_caches(monkeypatch):
    monkeypatch.setenv("HLOOM_CACHE", "0")
    monkeypatch.setattr(bypass, "SHARED_CACHE_BYTES", 1 << 20)


def attend(q, keys, values, new, at):
    keys, values = (lax.dynamic_update_slice(each, new, (0, at, 0)) for each in (keys, values))
    scores = jnp.exp(jnp.einsum("hgd,htd->hgt", q, keys) / 64)
    return jnp.einsum("hgt,htd->hgd", scores, values), keys, values


def caches(heads, length):
    return floats(heads, 3, 64), *floats(2, heads, length, 64), floats(heads, 1, 64), np.int32(77)


def bypassed(function, *arguments):
    return text_of(module_of(function, *arguments), "loops").count("bypassing")


def test_only_what_overflows_the_caches_bypasses_them():
    assert [bypassed(jnp.add, *np.zeros((2, n << 20), np.float32)) for n in (1, 4)] == [0, 1]


def test_a_result_that_is_read_again_stays_in_the_cache(small_caches):
    x = floats(200_000)
    assert bypassed(lambda x: (y := jnp.sin(x), x @ y[::-1]), x) == 0
    assert bypassed(lambda x: (jnp.sin(x), x @ x[::-1]), x) == 1


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_readers_in_the_same_stage_get_a_copy(small_caches, threads):
    assert bypassed(attend, *caches(12, 512)) == 2
    assert agrees(attend, *caches(12, 512), threads=threads).temporary_bytes < 12 * 512 * 64 * 4


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.float16, np.float32, np.complex64])
def test_any_type_and_length(small_caches, dtype):
    x = floats(1_000_003).round()
    agrees(lambda x: (x[1:] - x[:-1]).astype(dtype), x)


def test_a_buffer_need_not_be_aligned(small_caches):
    x = floats(1 << 19)
    module = module_of(lambda x, spare: -x, x, x)
    assert "movnt" in text_of(module, "assembly")
    executable = hloom.compile(module, donate=[1])
    for offset in range(3):
        spare = np.zeros(x.size + offset, np.float32)[offset:]
        executable(x, spare)
        np.testing.assert_array_equal(spare, -x)


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_agree_when_every_stream_bypasses(monkeypatch, seed):
    monkeypatch.setenv("HLOOM_CACHE", "0")
    for name in "SHARED_CACHE_BYTES", "CACHE_BYTES", "LEAST_RUN_BYTES", "LEAST_SHARE":
        monkeypatch.setattr(bypass, name, 0)
    assert not cases.fault(*cases.generate(seed, 60, 2, cases.KINDS["whole"]), "cpu")
