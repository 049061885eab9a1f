"""Dense work as it occurs in applications: layers, optimizers, images, statistics, physics."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from workloads.registry import normal, workload

FAMILY = "applied_dense"
CHANNELS_LAST = "NHWC", "HWIO", "NHWC"


@workload(FAMILY)
def adam_update(rng, k):
    def update(w, m, v, g):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        return w - 1e-3 * m / (jnp.sqrt(v) + 1e-8), m, v

    w, m, v, g = normal(rng, 4, int(1_000_000 * k))
    return update, (w, m, 1 + v * v, g)


@workload(FAMILY)
def attention_gradient(rng, k):
    def loss(q, key, value):
        return (jax.nn.dot_product_attention(q, key, value) ** 2).sum()

    return jax.grad(loss, (0, 1, 2)), tuple(normal(rng, 3, max(1, int(2 * k)), 256, 4, 64))


@workload(FAMILY)
def attention_for_one_token(rng, k):
    def attend(q, key, value):
        return jnp.einsum("bht,bhtd->bhd", jax.nn.softmax(jnp.einsum("bhd,bhtd->bht", q, key) / 8), value)

    n = max(1, int(4 * k))
    return attend, (normal(rng, n, 12, 64), *normal(rng, 2, n, 12, 512, 64))


@workload(FAMILY)
def gated_layer_few_tokens(rng, k):
    def layer(x, gate, up, down):
        x = x * lax.rsqrt((x * x).mean(-1, keepdims=True))
        return (jax.nn.silu(x @ gate.T) * (x @ up.T)) @ down.T

    n = int(1408 * k)
    return layer, (normal(rng, 4, 512), *normal(rng, 2, n, 512, scale=0.05), normal(rng, 512, n, scale=0.05))


@workload(FAMILY)
def separable_convolution(rng, k):
    def block(x, each, mix):
        x = lax.conv_general_dilated(x, each, (1, 1), "SAME", None, None, CHANNELS_LAST, 96)
        return jnp.clip(x, 0, 6) @ mix

    return block, (normal(rng, max(1, int(8 * k)), 28, 28, 96), normal(rng, 3, 3, 1, 96), normal(rng, 96, 24))


@workload(FAMILY)
def first_convolution(rng, k):
    def stem(x, kernel):
        x = jax.nn.relu(lax.conv(x, kernel, (2, 2), "SAME"))
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), "SAME")

    return stem, (normal(rng, max(1, int(4 * k)), 3, 128, 128), normal(rng, 32, 3, 7, 7))


@workload(FAMILY)
def small_image_net_gradient(rng, k):
    def loss(kernels, x):
        for kernel in kernels:
            x = jnp.tanh(lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, CHANNELS_LAST))
            x = lax.reduce_window(x, 0.0, lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "VALID") / 4
        return (x**2).mean()

    kernels = [normal(rng, 3, 3, 1, 16, scale=0.3), normal(rng, 3, 3, 16, 32, scale=0.1)]
    return jax.grad(loss), (kernels, normal(rng, int(32 * k), 28, 28, 1))


@workload(FAMILY)
def max_pool_gradient(rng, k):
    def loss(x):
        return (lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID") ** 2).sum()

    return jax.grad(loss), (normal(rng, max(1, int(16 * k)), 32, 32, 64),)


@workload(FAMILY)
def batch_normalization(rng, k):
    def normalized(x, gain):
        return jax.nn.relu((x - x.mean((0, 1, 2))) * lax.rsqrt(x.var((0, 1, 2)) + 1e-5) * gain)

    return normalized, (normal(rng, max(1, int(32 * k)), 32, 32, 48), normal(rng, 48))


@workload(FAMILY)
def gaussian_blur(rng, k):
    def blur(image, taps):
        return jax.scipy.signal.convolve2d(image, jnp.outer(taps, taps), "same")

    return blur, (normal(rng, int(720 * k), 1280), normal(rng, 5))


@workload(FAMILY)
def long_filter(rng, k):
    return (lambda x, taps: jnp.convolve(x, taps, "same")), (normal(rng, int(400_000 * k)), normal(rng, 101))


@workload(FAMILY)
def kernel_density(rng, k):
    def density(x, y):
        return jnp.exp(-((x[:, None] - y) ** 2).sum(-1)).mean(1)

    return density, (normal(rng, int(2000 * k), 3), normal(rng, 2000, 3))


@workload(FAMILY)
def pairwise_distances(rng, k):
    def distances(x, y):
        return jnp.sqrt((x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * x @ y.T)

    return distances, (normal(rng, int(1500 * k), 50), normal(rng, 1000, 50))


@workload(FAMILY)
def correlation_matrix(rng, k):
    return jnp.corrcoef, (normal(rng, 200, int(5000 * k)),)


@workload(FAMILY)
def tiny_batched_products(rng, k):
    def transform(a, b, x):
        return jnp.einsum("nij,nj->ni", a @ b, x)

    n = int(100_000 * k)
    return transform, (*normal(rng, 2, n, 3, 3), normal(rng, n, 3))


@workload(FAMILY)
def tensor_contraction(rng, k):
    def contract(a, b):
        return jnp.einsum("aibj,jcid->abcd", a, b)

    return contract, (normal(rng, int(24 * k), 20, 24, 20), normal(rng, 20, 24, 20, 24))


@workload(FAMILY)
def integer_product(rng, k):
    def product(a, b):
        return jnp.matmul(a, b, preferred_element_type=jnp.int32)

    return product, tuple(rng.integers(-127, 128, (n, 512), dtype=np.int8) for n in (int(256 * k), 512))


@workload(FAMILY, x64=True)
def option_prices_f64(rng, k):
    def price(spot, strike, time):
        d = (jnp.log(spot / strike) + 0.07 * time) / (0.2 * jnp.sqrt(time))
        share = jax.scipy.stats.norm.cdf
        return spot * share(d) - strike * jnp.exp(-0.05 * time) * share(d - 0.2 * jnp.sqrt(time))

    return price, tuple(rng.uniform(0.5, 2, (3, int(300_000 * k))))


@workload(FAMILY)
def dropout_and_noise(rng, k):
    def disturb(key, x):
        a, b = jax.random.split(key)
        return jnp.where(jax.random.bernoulli(a, 0.9, x.shape), x, 0) + jax.random.normal(b, x.shape)

    return disturb, (rng.integers(0, 2**32, 2, dtype=np.uint32), normal(rng, int(1000 * k), 1000))


@workload(FAMILY)
def row_medians(rng, k):
    return (lambda x: jnp.median(x, 1)), (normal(rng, int(2000 * k), 101),)


@workload(FAMILY)
def heat_in_three_dimensions(rng, k):
    def step(u):
        return u + 0.1 * sum(jnp.roll(u, s, axis) - u for axis in range(3) for s in (-1, 1))

    return (lambda u: step(step(u))), (normal(rng, int(100 * k), 100, 100),)


@workload(FAMILY)
def rotary_embedding(rng, k):
    def rotate(x, angle):
        even, odd, cos, sin = x[..., ::2], x[..., 1::2], jnp.cos(angle)[:, None], jnp.sin(angle)[:, None]
        return jnp.stack([even * cos - odd * sin, even * sin + odd * cos], -1).reshape(x.shape)

    return rotate, (normal(rng, max(1, int(4 * k)), 512, 12, 64), normal(rng, 512, 32))


@workload(FAMILY)
def parallel_scan(rng, k):
    def recur(decay, x):
        return lax.associative_scan(lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), (decay, x))[1]

    n = int(2048 * k)
    return recur, (rng.uniform(0.5, 1, (n, 256)).astype(np.float32), normal(rng, n, 256))


@workload(FAMILY)
def large_product(rng, k):
    return jnp.matmul, (normal(rng, int(1536 * k), 2048), normal(rng, 2048, 1536))
