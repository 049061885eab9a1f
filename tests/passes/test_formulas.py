"""Long element-wise functions of integers stay whole through the passes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hloom
from hloom import ops
from hloom.compiler import optimized
from hloom.options import Options
from tests.compiled import module_of


def mixer(rounds=20, spoil=lambda x: x):
    @jax.jit
    def mix(x, y):
        for n in range(rounds):
            x, y = jax.lax.select(x < y, x * 3, y) + n, (x >> 3) ^ y
        return spoil(x), (y & 127).astype(np.int8), x > y

    return mix


def words(*dims):
    return np.random.default_rng(0).integers(0, 2**32, (2, *dims), np.uint32)


def formulas_of(function, *arrays):
    """Having checked the results, and the text of the optimized module."""
    module = module_of(function, *arrays)
    short = hloom.parse(str(optimized(module, Options())))
    expected = jax.tree.leaves(jax.jit(function)(*arrays))
    for run in hloom.compile(module), hloom.compile(short, "reference"):
        for got, wanted in zip(run(*arrays), expected, strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)
    found = [i.op for c in short.computations() for i in c.instructions if isinstance(i.op, ops.EachElement)]
    return [op.to_apply for op in found]


@pytest.mark.parametrize("dims", [(), (3,), (37, 50)])
def test_calls_of_any_shape_share_one_function(dims):
    mix, single = mixer(), jax.jit(lambda x, y: mixer().__wrapped__(x, y)[0])

    def program(x, y, z):
        first, narrow, flags = mix(x, y)
        looped = jax.lax.fori_loop(0, 3, lambda _, each: each + single(each, x) + single(y, x), first)
        return looped, narrow.sum(), flags, [each[::2] for each in mix(z, z)]

    formulas = formulas_of(program, *words(*dims), words(20)[0])
    assert len(formulas) == 4
    assert len(set(formulas)) < 4 or not dims  # JAX spells a function of scalars otherwise


@pytest.mark.parametrize(
    "mix",
    [
        mixer(rounds=5),
        mixer(spoil=jnp.float32),
        mixer(spoil=lambda x: x[::-1]),
        mixer(spoil=lambda x: x + np.arange(9, dtype=x.dtype)),
    ],
    ids=["short", "float", "view", "table"],
)
def test_other_functions_are_inlined(mix):
    assert not formulas_of(lambda x, y: mix(x, y), *words(9))


def test_a_combiner_inlines_what_it_calls():
    mix = mixer()
    assert not formulas_of(
        lambda x, y: jax.lax.reduce(x ^ y, np.uint32(0), lambda a, b: a | (b + mix(a, b)[0] * 0), [0]),
        *words(9),
    )


def test_constant_and_empty_calls_go():
    mix = mixer()
    assert not formulas_of(lambda x: (mix(np.uint32(1), np.uint32(2)), mix(x, x)), words(0)[0])
