"""Gathers and scatters at other widths, types, combiners, index distributions and output sizes."""

import jax
import jax.numpy as jnp
import numpy as np

from workloads.registry import indices, normal, skewed, workload

FAMILY = "more_indexed"


@workload(FAMILY)
def lookup_width_1(rng, k):
    n = int(2_000_000 * k)
    return (lambda table, ids: 2 * table[ids] + 1), (normal(rng, 100_000), indices(rng, 100_000, n))


@workload(FAMILY)
def edge_lengths_width_3(rng, k):
    def lengths(position, edges):
        return jnp.linalg.norm(position[edges[:, 0]] - position[edges[:, 1]], axis=1)

    n = int(50_000 * k)
    return lengths, (normal(rng, n, 3), indices(rng, n, 12 * n, 2))


@workload(FAMILY)
def bag_max_width_12(rng, k):
    n, bags = int(100_000 * k), int(16_000 * k)
    return (lambda table, ids: table[ids].max(1)), (normal(rng, n, 12), indices(rng, n, bags, 20))


@workload(FAMILY)
def masked_bag_width_100(rng, k):
    def mean(table, ids, lengths):
        used = jnp.arange(ids.shape[1]) < lengths[:, None]
        return jnp.where(used[..., None], table[ids], 0).sum(1) / lengths[:, None]

    n, bags = int(50_000 * k), int(2048 * k)
    return mean, (normal(rng, n, 100), skewed(rng, n, bags, 30), 1 + indices(rng, 30, bags))


@workload(FAMILY)
def bag_bf16(rng, k):
    def pooled(table, ids):
        return table[ids].astype(jnp.float32).sum(1)

    n, bags = int(100_000 * k), int(4096 * k)
    return pooled, (normal(rng, n, 128).astype(jnp.bfloat16), indices(rng, n, bags, 16))


@workload(FAMILY)
def neighbour_max_width_24(rng, k):
    nodes, edges = int(20_000 * k), int(300_000 * k)

    def aggregate(x, source, target):
        return jnp.maximum(jax.ops.segment_max(x[source], target, nodes), 0)

    return aggregate, (normal(rng, nodes, 24), indices(rng, nodes, edges), skewed(rng, nodes, edges))


@workload(FAMILY, x64=True)
def spring_forces_f64(rng, k):
    def forces(position, a, b):
        d = position[a] - position[b]
        pull = d * (1 - 1 / jnp.sqrt(1 + (d * d).sum(1, keepdims=True)))
        return jnp.zeros_like(position).at[a].add(-pull).at[b].add(pull)

    n = int(30_000 * k)
    return forces, (rng.standard_normal((n, 3)), indices(rng, n, 10 * n), indices(rng, n, 10 * n))


@workload(FAMILY, x64=True)
def group_moments_f64(rng, k):
    def moments(x, group):
        count, total, squares = (jax.ops.segment_sum(v, group, 1000) for v in (jnp.ones_like(x), x, x * x))
        return total / (count + 1), squares / (count + 1)

    n = int(1_500_000 * k)
    return moments, (rng.standard_normal(n), skewed(rng, 1000, n))


@workload(FAMILY)
def centroids_tiny_output(rng, k):
    n = int(400_000 * k)
    return (lambda x, label: jax.ops.segment_sum(x, label, 8)), (normal(rng, n, 12), indices(rng, 8, n))


@workload(FAMILY)
def scatter_huge_output(rng, k):
    rows, n = int(500_000 * k), int(100_000 * k)
    return (lambda x, ids: jax.ops.segment_sum(x, ids, rows)), (normal(rng, n, 24), indices(rng, rows, n))


@workload(FAMILY)
def table_update_bf16(rng, k):
    def update(table, ids, step):
        return table.at[ids].add(step)

    n = int(20_000 * k)
    table, step = normal(rng, n, 64).astype(jnp.bfloat16), normal(rng, n, 64).astype(jnp.bfloat16)
    return update, (table, indices(rng, n, n), step)


@workload(FAMILY)
def depth_buffer_min(rng, k):
    def nearest(x, y, depth):
        return jnp.full((480, 640), 100.0).at[y, x].min(depth)

    n = int(1_000_000 * k)
    return nearest, (indices(rng, 640, n), indices(rng, 480, n), normal(rng, n))


@workload(FAMILY)
def permute_rows(rng, k):
    def place(x, order):
        return jnp.zeros_like(x).at[order].set(x, unique_indices=True)

    n = int(200_000 * k)
    return place, (normal(rng, n, 12), rng.permutation(n).astype(np.int32))


@workload(FAMILY)
def take_along_rows(rng, k):
    n = int(2000 * k)
    return (lambda x, ids: jnp.take_along_axis(x, ids, 1)), (normal(rng, n, 1000), indices(rng, 1000, n, 500))


@workload(FAMILY)
def factorization_gradient(rng, k):
    def loss(users, items, user, item, rating):
        return (((users[user] * items[item]).sum(1) - rating) ** 2).sum()

    n, ratings = int(10_000 * k), int(100_000 * k)
    pairs = indices(rng, n, ratings), skewed(rng, n, ratings)
    return jax.grad(loss, (0, 1)), (normal(rng, n, 24), normal(rng, n, 24), *pairs, normal(rng, ratings))


@workload(FAMILY)
def byte_lookup(rng, k):
    image = rng.integers(0, 256, (int(2048 * k), 1024), dtype=np.uint8)
    return (lambda curve, x: curve[x]), (rng.integers(0, 256, 256, dtype=np.uint8), image)


@workload(FAMILY)
def frames_at_offsets(rng, k):
    def frames(signal, starts):
        return signal[starts[:, None] + jnp.arange(400)] * jnp.hanning(400)

    return frames, (normal(rng, 200_000), indices(rng, 199_000, int(3000 * k)))


@workload(FAMILY)
def sorted_without_saying_so(rng, k):
    n = int(2_000_000 * k)
    return (lambda x, ids: jax.ops.segment_sum(x, ids, 3000)), (
        normal(rng, n),
        np.sort(indices(rng, 3000, n)),
    )
