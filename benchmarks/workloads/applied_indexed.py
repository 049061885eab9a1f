"""Gathers and scatters as they occur in applications: meshes, images, sparse matrices, models."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from workloads.registry import indices, normal, skewed, workload

FAMILY = "applied_indexed"


@workload(FAMILY)
def finite_element_product(rng, k):
    def product(stiffness, corners, u):
        return jnp.zeros_like(u).at[corners].add(jnp.einsum("eij,ej->ei", stiffness, u[corners]))

    n = int(150_000 * k)
    return product, (normal(rng, n, 4, 4), indices(rng, n // 4, n, 4), normal(rng, n // 4))


@workload(FAMILY)
def vertex_normals(rng, k):
    def normals(points, faces):
        a, b, c = (points[faces[:, i]] for i in range(3))
        total = jnp.zeros_like(points).at[faces].add(jnp.cross(b - a, c - a)[:, None])
        return total / (1 + jnp.linalg.norm(total, axis=1, keepdims=True))

    n = int(60_000 * k)
    return normals, (normal(rng, n, 3), indices(rng, n, 2 * n, 3))


@workload(FAMILY)
def padded_sparse_matvec(rng, k):
    n = int(100_000 * k)
    return (lambda v, c, x: (v * x[c]).sum(1)), (normal(rng, n, 9), indices(rng, n, n, 9), normal(rng, n))


@workload(FAMILY)
def cross_entropy_gradient(rng, k):
    def loss(logits, label):
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), label[:, None], 1).mean()

    n = int(512 * k)
    return jax.value_and_grad(loss), (normal(rng, n, 5000), indices(rng, 5000, n))


@workload(FAMILY)
def image_patches(rng, k):
    def patches(image, corners):
        return jax.vmap(lambda at: lax.dynamic_slice(image, at, (7, 7)))(corners).std((1, 2))

    return patches, (normal(rng, 600, 800), indices(rng, 590, int(30_000 * k), 2))


@workload(FAMILY)
def palette_lookup_u8(rng, k):
    image = rng.integers(0, 256, (int(1024 * k), 1024), dtype=np.uint8)
    return (lambda palette, x: palette[x]), (rng.integers(0, 256, (256, 3), dtype=np.uint8), image)


@workload(FAMILY)
def table_interpolation(rng, k):
    knots = np.sort(normal(rng, 1000))
    return jnp.interp, (normal(rng, int(300_000 * k)), knots, normal(rng, 1000))


@workload(FAMILY)
def k_means_step(rng, k):
    def step(x, centres):
        label = ((x[:, None] - centres) ** 2).sum(-1).argmin(1)
        counts = jnp.bincount(label, length=len(centres))
        return jax.ops.segment_sum(x, label, len(centres)) / (counts[:, None] + 1)

    points = rng.integers(-20, 20, (int(50_000 * k), 8)).astype(np.float32)
    return step, (points, points[:32])


@workload(FAMILY)
def page_rank(rng, k):
    nodes = int(50_000 * k)

    def rank(source, target):
        degree = jnp.zeros(nodes).at[source].add(1.0)

        def step(_, r):
            return 0.15 + 0.85 * jax.ops.segment_sum((r / jnp.maximum(degree, 1))[source], target, nodes)

        return lax.fori_loop(0, 10, step, jnp.ones(nodes))

    return rank, (indices(rng, nodes, 5 * nodes), skewed(rng, nodes, 5 * nodes))


@workload(FAMILY)
def stream_compaction(rng, k):
    def positives(x):
        return x[jnp.nonzero(x > 0.5, size=len(x) // 2)]

    return positives, (normal(rng, int(1_000_000 * k)),)


@workload(FAMILY)
def confusion_matrix(rng, k):
    def count(truth, scores):
        return jnp.zeros((10, 10), jnp.int32).at[truth, scores.argmax(1)].add(1)

    n = int(300_000 * k)
    return count, (indices(rng, 10, n), normal(rng, n, 10))


@workload(FAMILY)
def trilinear_features(rng, k):
    def sample(grid, at):
        cell, total = jnp.floor(at).astype(jnp.int32), 0
        for corner in np.ndindex(2, 2, 2):
            weight = jnp.abs(1 - np.array(corner) - (at - cell)).prod(1, keepdims=True)
            total += weight * grid[tuple((cell + np.array(corner)).T)]
        return total

    return sample, (normal(rng, 48, 48, 48, 4), rng.uniform(0, 47, (int(100_000 * k), 3)).astype(np.float32))


@workload(FAMILY)
def quantized_lookup(rng, k):
    def rows(table, scale, ids):
        return (table[ids] * scale[ids][..., None]).mean(1)

    n = int(100_000 * k)
    table = rng.integers(-127, 128, (n, 48), dtype=np.int8)
    return rows, (table, normal(rng, n), skewed(rng, n, int(8000 * k), 12))


@workload(FAMILY)
def column_selection(rng, k):
    return (lambda x, keep: x[:, keep]), (normal(rng, int(4000 * k), 600), indices(rng, 600, 250))


@workload(FAMILY)
def expert_routing(rng, k):
    def route(x, gate, scale):
        weight, expert = lax.top_k(gate, 2)
        return (jax.nn.softmax(weight)[..., None] * scale[expert] * x[:, None]).sum(1)

    n = int(16_000 * k)
    return route, (normal(rng, n, 96), normal(rng, n, 16), normal(rng, 16, 96))


@workload(FAMILY)
def overlap_add(rng, k):
    def add(frames):
        at = 128 * jnp.arange(len(frames))[:, None] + jnp.arange(512)
        return jnp.zeros(128 * len(frames) + 512).at[at].add(frames * jnp.hanning(512))

    return add, (normal(rng, int(3000 * k), 512),)


@workload(FAMILY)
def sparse_adagrad(rng, k):
    def update(table, squares, ids, gradient):
        squares = squares.at[ids].add(gradient**2)
        return table.at[ids].add(-0.1 * gradient * lax.rsqrt(squares[ids])), squares

    n, batch = int(30_000 * k), int(20_000 * k)
    return update, (
        normal(rng, n, 32),
        1 + normal(rng, n, 32) ** 2,
        skewed(rng, n, batch),
        normal(rng, batch, 32),
    )


@workload(FAMILY)
def edge_network_gradient(rng, k):
    def loss(x, w, source, target):
        message = jax.nn.relu(jnp.concatenate([x[source], x[target]], 1) @ w)
        return (jax.ops.segment_sum(message, target, len(x)) ** 2).mean()

    n = int(5000 * k)
    graph = indices(rng, n, 12 * n), indices(rng, n, 12 * n)
    x, w = (rng.integers(-3, 4, s).astype(np.float32) for s in ((n, 16), (32, 16)))
    return jax.grad(loss, (0, 1)), (x, w + 0.125, *graph)


@workload(FAMILY)
def unique_counts(rng, k):
    def count(ids):
        return jnp.unique(ids, return_counts=True, size=5000)

    return count, (indices(rng, 5000, int(200_000 * k)),)


@workload(FAMILY)
def nearest_neighbour_vote(rng, k):
    def vote(queries, points, label):
        nearest = lax.top_k(-jnp.abs(queries[:, None] - points).sum(-1), 5)[1]
        return jax.nn.one_hot(label[nearest], 10).sum(1)

    queries, points = (rng.integers(0, 99, (n, 6)).astype(np.float32) for n in (int(500 * k), 4000))
    return vote, (queries, points, indices(rng, 10, 4000))
