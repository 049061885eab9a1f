"""A sum that a select discards is skipped, and the results are as if it were not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import agrees, floats, module_of, rng, text_of


def skips(function, *arguments):
    return "else:" in text_of(module_of(function, *arguments), "loops")


MASKS = {
    "causal": lambda n: jnp.arange(83) <= jnp.arange(70)[:, None] + n,
    "a band": lambda n: abs(jnp.arange(83) - jnp.arange(70)[:, None]) < n,
    "columns": lambda n: jnp.arange(83) < n,
    "rows": lambda n: jnp.arange(70)[:, None] >= n,
    "given": lambda n: n,
}


@pytest.mark.parametrize("keeps", [True, False])
@pytest.mark.parametrize("name", MASKS)
def test_tiles_of_a_masked_product(name, keeps):
    def scores(q, k, n):
        sides = jnp.einsum("hqd,hkd->hqk", q, k) / 3, -q[:, :, :1]
        return jnp.where(MASKS[name](n), *(sides if keeps else sides[::-1]))

    q, k = floats(3, 70, 40), floats(3, 83, 40)
    q[1, 30, 5], k[2, 60, 7] = np.inf, np.nan
    edges = np.int32([-100, 0, 17, 82, 100])
    for n in [rng.random((70, 83)) < p for p in (0, 0.005, 0.995)] if name == "given" else edges:
        agrees(scores, q, k, n)
    assert skips(scores, q, k, n)


@pytest.mark.parametrize("rows", [1, 3])
def test_a_token_meets_only_the_filled_part_of_its_cache(rows):
    def attend(q, k, position):
        return jax.nn.softmax(
            jnp.where(jnp.arange(1536) <= position, jnp.einsum("hgd,htd->hgt", q, k), -1e30)
        )

    q, k = floats(2, rows, 64) / 8, floats(2, 1536, 64)
    assert skips(attend, q, k, 0)
    for position in (-1, 0, 15, 16, 700, 1535):
        agrees(attend, q, k, np.int32(position))


def test_a_sum_with_another_use_is_not_skipped():
    def both(q, k):
        scores = q @ k.T
        return jnp.where(jnp.tri(70, 83, dtype=bool), scores, 0) + scores

    arguments = floats(70, 40), floats(83, 40)
    assert not skips(both, *arguments)
    agrees(both, *arguments)


def test_a_mask_of_the_sum_itself_skips_nothing():
    agrees(lambda q, k: jnp.where((s := q @ k.T) > 0, s, -1), floats(70, 40), floats(83, 40))


def test_two_masks_of_one_sum():
    def scores(q, k, a, b):
        s = q @ k.T
        return jnp.where(a, s, 1) + jnp.where(b[:, None], 2, s * s)

    arguments = floats(70, 40), floats(83, 40), rng.random(83) < 0.03, rng.random(70) < 0.95
    assert skips(scores, *arguments)
    agrees(scores, *arguments)
