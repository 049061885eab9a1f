"""What follows a convolution keeps its features last, and gives the same numbers."""

import jax.numpy as jnp
import numpy as np
import pytest
from compiled import module_of
from jax import lax

import hloom
from hloom import ops
from hloom.options import Options
from hloom.passes.pipeline import optimize


def convolved(x, w, groups=1):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=groups)


def random_layer(rng):
    axis, amounts = int(rng.integers(4)), [tuple(map(int, rng.integers(0, 3, 3))) for _ in range(4)]
    window, unit = tuple(map(int, rng.integers(1, 3, 4))), int(rng.integers(5))

    def weights(*shape):
        return jnp.arange(np.prod(shape), dtype=np.float32).reshape(shape) % 3 - 1

    def pooled(combiner):
        return lambda x: lax.reduce_window(x, np.float32(0), combiner, window, (1, 1, 2, 1), "SAME")

    layers = [
        lambda x: jnp.where(x > 0, x, weights(x.shape[1], 1, 1)),
        lambda x: (x.astype(np.int32) & 7).astype(np.float32) + x,
        lambda x: x - weights(*x.shape),
        lambda x: lax.pad(x, np.float32(2), [(low - 1, high + 1, gap // 2) for low, high, gap in amounts]),
        lambda x: lax.slice_in_dim(x, x.shape[axis] // 3, None, 1 + unit % 2, axis),
        lambda x: jnp.flip(x, axis),
        lambda x: jnp.concatenate([x, -x], axis),
        lambda x: jnp.abs(jnp.expand_dims(x, unit)[..., ::-1, :]).squeeze(unit),
        lambda x: x.swapaxes(2, 3),
        pooled(lax.max),
        pooled(lambda a, b: 2 * a - b),
        lambda x: convolved(x, weights(x.shape[1], 1, 3, 2), x.shape[1]),
        lambda x: convolved(x, weights(8, x.shape[1], 1, 2)),
    ]
    return layers[rng.integers(len(layers))]


@pytest.mark.parametrize("seed", range(40))
def test_any_layers_give_the_same_numbers(seed):
    rng = np.random.default_rng(seed)
    layers = [random_layer(rng) for _ in range(4)]

    def network(x, w):
        found = [convolved(x, w)]
        for layer in layers:
            found.append(layer(found[-1]))
        return found[seed % 4], found[-1]

    x, w = (rng.integers(-2, 3, each).astype(np.float32) for each in ((1 + seed % 2, 3, 5, 6), (9, 3, 2, 2)))
    module = module_of(network, x, w)
    wanted, found = (
        hloom.compile(m, backend="reference")(x, w) for m in (module, optimize(module, Options()))
    )
    for pair in zip(found, wanted, strict=True):
        np.testing.assert_array_equal(*pair)


def transposed_images(function, *shapes):
    module = optimize(module_of(function, *(np.ones(each, np.float32) for each in shapes)), Options())
    return sum(isinstance(x.op, ops.Transpose) and 20 in x.shape.dims for x in module.entry.instructions)


def test_a_network_turns_its_image_only_at_the_ends():
    def network(x, w, depthwise, bias):
        for _ in range(3):
            y = convolved(jnp.maximum(convolved(x, w) + bias, 0), depthwise, 8)
            x = x + lax.reduce_window(y, -np.inf, lax.max, (1, 1, 2, 2), (1,) * 4, "SAME")
        return x

    assert transposed_images(network, (2, 8, 20, 20), (8, 8, 3, 3), (8, 1, 3, 3), (8, 1, 1)) == 2


def test_other_operands_are_not_turned_for_it():
    image = 2, 8, 20, 20
    assert (
        transposed_images(lambda x, w, a, b: convolved(x, w) * a + b, image, (8, 8, 3, 3), image, image) == 2
    )
