"""Products of other shapes, convolution gradients, reductions along any axis, and transposes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from workloads.registry import normal, workload

FAMILY = "more_dense"


@workload(FAMILY)
def square_product(rng, k):
    return jnp.matmul, (normal(rng, int(768 * k), 768), normal(rng, 768, 768))


@workload(FAMILY)
def transposed_product(rng, k):
    return (lambda a, b: a.T @ b.T), (normal(rng, 700, int(500 * k)), normal(rng, 600, 700))


@workload(FAMILY)
def batched_product(rng, k):
    n = int(256 * k)
    return jnp.matmul, (normal(rng, n, 48, 64), normal(rng, n, 64, 100))


@workload(FAMILY)
def skinny_product(rng, k):
    return (lambda x, w: jnp.tanh(x @ w)), (normal(rng, int(100_000 * k), 24), normal(rng, 24, 12, scale=0.2))


@workload(FAMILY)
def matrix_vector_products(rng, k):
    return (lambda a, x: (a @ x) @ a), (normal(rng, int(3000 * k), 2000), normal(rng, 2000))


@workload(FAMILY, x64=True)
def gram_matrix_f64(rng, k):
    return (lambda x: x.T @ x), (rng.standard_normal((int(10_000 * k), 100)),)


@workload(FAMILY)
def product_bf16(rng, k):
    def product(a, b):
        return jnp.matmul(a, b, preferred_element_type=jnp.float32)

    a, b = normal(rng, int(512 * k), 768), normal(rng, 768, 768)
    return product, (a.astype(jnp.bfloat16), b.astype(jnp.bfloat16))


@workload(FAMILY)
def convolution_gradient(rng, k):
    def loss(x, kernel):
        y = lax.conv_general_dilated(x, kernel, (2, 2), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
        return (y**2).sum()

    return jax.grad(loss, (0, 1)), (normal(rng, max(1, int(8 * k)), 32, 32, 32), normal(rng, 3, 3, 32, 64))


@workload(FAMILY)
def row_softmax(rng, k):
    return jax.nn.softmax, (normal(rng, int(4000 * k), 1000),)


@workload(FAMILY)
def normalization_gradient(rng, k):
    def loss(x, gain):
        return jnp.tanh(jax.nn.standardize(x) * gain).sum()

    return jax.grad(loss, (0, 1)), (normal(rng, int(4096 * k), 384), normal(rng, 384))


@workload(FAMILY)
def reductions_along_each_axis(rng, k):
    return (lambda x: (x.sum(0), x.max(1), (x * x).mean(2))), (normal(rng, int(200 * k), 300, 100),)


@workload(FAMILY)
def column_argmax(rng, k):
    return (lambda x: x.argmax(0)), (normal(rng, int(2000 * k), 1000),)


@workload(FAMILY)
def transposes(rng, k):
    def both(matrix, images):
        return matrix.T, images.transpose(0, 3, 1, 2)

    return both, (normal(rng, int(1500 * k), 1300), normal(rng, max(1, int(16 * k)), 56, 56, 24))


@workload(FAMILY)
def cubic_resize(rng, k):
    return (lambda x: jax.image.resize(x, (int(384 * k), 384, 3), "cubic")), (normal(rng, 256, 256, 3),)


@workload(FAMILY)
def bytes_to_planes(rng, k):
    images = rng.integers(0, 256, (max(int(8 * k), 1), 224, 224, 3), dtype=np.uint8)
    return (lambda x: x.transpose(0, 3, 1, 2) / 255), (images,)


@workload(FAMILY)
def fourier_convolution(rng, k):
    def convolve(x, taps):
        return jnp.fft.irfft(jnp.fft.rfft(x) * jnp.fft.rfft(taps))

    return convolve, (normal(rng, int(128 * k), 4096), normal(rng, 4096))
