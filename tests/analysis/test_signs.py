"""What is never positive gets a shorter exponential, with the same bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import samples
from compiled import module_of, text_of
from jax import lax

import hloom

NEVER_POSITIVE = {
    "negated size": lambda x: -abs(x),
    "gaussian": lambda x: -0.5 * (x * x),
    "quotient": lambda x: -(x * x) / abs(x.T),
    "distance": lambda x: -jnp.sqrt((x * x).sum(1) + 1),
    "less the maximum of a row": lambda x: x - x.max(1, keepdims=True),
    "less the maximum of a column": lambda x: x - x.max(0),
}
SOMETIMES_POSITIVE = {
    "less another row's maximum": lambda x: x - x.max(1),
    "less the minimum": lambda x: x - x.min(1, keepdims=True),
    "less another array's maximum": lambda x: x - (x + 1).max(1, keepdims=True),
    "over a zero of either sign": lambda x: -1 / jnp.sqrt(x),
    "a product of two": lambda x: -(x * x.T),
    "a sum of both signs": lambda x: 100 - abs(x),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64, jnp.bfloat16])
@pytest.mark.parametrize("name", NEVER_POSITIVE | SOMETIMES_POSITIVE)
def test_the_exponential_of(name, dtype):
    inner = (NEVER_POSITIVE | SOMETIMES_POSITIVE)[name]
    (x,) = samples("exponential", np.float64 if dtype is np.float64 else np.float32, 2000)
    with jax.enable_x64(), np.errstate(all="ignore"):
        x = x[: 126 * 126].reshape(126, 126).astype(dtype)
        module = module_of(lambda x: (y := inner(x), jnp.exp(y)), x)
        exponent, got = hloom.compile(module)(x)
        (expected,) = hloom.compile(module_of(lax.exp, exponent))(exponent)
    np.testing.assert_array_equal(got.astype(float), expected.astype(float))
    assert ("scale(" not in text_of(module, "loops")) == (name in NEVER_POSITIVE)
