"""Loops whose steps touch a few elements of a large buffer, and other small recurrences."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from workloads.registry import indices, normal, workload

FAMILY = "more_loops"


@workload(FAMILY)
def update_behind_select(rng, k):
    def record(best, slot, score):
        def step(t, best):
            return jnp.where(score[t] > best[slot[t]], best.at[slot[t]].set(score[t]), best)

        return lax.fori_loop(0, len(slot), step, best)

    n = int(200_000 * k)
    return record, (normal(rng, 20_000), indices(rng, 20_000, n), normal(rng, n))


@workload(FAMILY)
def update_behind_cond(rng, k):
    def record(table, slot, rows):
        def step(t, table):
            return lax.cond(rows[t, 0] > 0, lambda x: x.at[slot[t]].add(rows[t]), lambda x: x, table)

        return lax.fori_loop(0, len(slot), step, table)

    n = int(100_000 * k)
    return record, (normal(rng, 1000, 12), indices(rng, 1000, n), normal(rng, n, 12))


@workload(FAMILY)
def gradient_of_lookups(rng, k):
    def loss(table, ids):
        def step(state, i):
            return jnp.tanh(0.5 * state + table[i]), state.sum()

        return lax.scan(step, jnp.zeros(8), ids)[1].sum()

    return jax.grad(loss), (normal(rng, 2000, 8), indices(rng, 2000, int(20_000 * k)))


@workload(FAMILY)
def vmap_of_while(rng, k):
    def visits(successor, start, length):
        def step(state):
            t, at, seen = state
            return t + 1, (successor[at] + t) % 2000, seen.at[at].add(1)

        return lax.while_loop(lambda s: s[0] < length, step, (0, start, jnp.zeros(2000, jnp.int32)))[2]

    walks = indices(rng, 2000, 16), indices(rng, int(1000 * k), 16)
    return jax.vmap(visits, (None, 0, 0)), (indices(rng, 2000, 2000), *walks)


@workload(FAMILY)
def swap_shuffle(rng, k):
    def shuffle(deck, other):
        def step(i, deck):
            return deck.at[i].set(deck[other[i]]).at[other[i]].set(deck[i])

        return lax.fori_loop(0, len(deck), step, deck)

    n = int(8000 * k)
    return shuffle, (np.arange(n, dtype=np.int32), indices(rng, n, n))


@workload(FAMILY, x64=True)
def tridiagonal_solve_f64(rng, k):
    def solve(lower, diagonal, upper, right):
        def eliminate(last, row):
            a, b, c, d = row
            pivot = b - a * last[0]
            return ((c / pivot, (d - a * last[1]) / pivot),) * 2

        factors = lax.scan(eliminate, (0.0, 0.0), (lower, diagonal, upper, right))[1]
        return lax.scan(lambda x, f: (f[1] - f[0] * x,) * 2, 0.0, factors, reverse=True)[1]

    a, b, c, d = rng.uniform(-1, 1, (4, int(200_000 * k)))
    return solve, (a, b + 4, c, d)


@workload(FAMILY)
def small_recurrent_net(rng, k):
    def run(w, u, inputs):
        def step(h, x):
            gate, new = jnp.split(w @ h + u @ x, 2)
            h = h + jax.nn.sigmoid(gate) * (jnp.tanh(new) - h)
            return h, h

        return lax.scan(step, jnp.zeros(24), inputs)[1]

    return run, (normal(rng, 48, 24, scale=0.1), normal(rng, 48, 12), normal(rng, int(10_000 * k), 12))


@workload(FAMILY)
def edit_distance(rng, k):
    def distance(a, b):
        def row(above, letter):
            def cell(left, near):
                diagonal, up, other = near
                return (jnp.minimum(jnp.minimum(left, up) + 1, diagonal + (letter != other)),) * 2

            cells = lax.scan(cell, above[0] + 1, (above[:-1], above[1:], b))[1]
            return jnp.concatenate([above[:1] + 1, cells]), None

        return lax.scan(row, jnp.arange(len(b) + 1), a)[0]

    return distance, (indices(rng, 4, int(1000 * k)), indices(rng, 4, 1000))


@workload(FAMILY)
def random_walk(rng, k):
    def walk(key):
        def step(x, key):
            return (0.99 * x + jax.random.normal(key, (3,)),) * 2

        return lax.scan(step, jnp.zeros(3), jax.random.split(key, int(5000 * k)))[1]

    return walk, (rng.integers(0, 2**32, 2, dtype=np.uint32),)


@workload(FAMILY)
def union_find(rng, k):
    def components(edges):
        def root(parent, node):
            return lax.while_loop(lambda i: parent[i] != i, lambda i: parent[i], node)

        def join(parent, edge):
            a, b = root(parent, edge[0]), root(parent, edge[1])
            return parent.at[jnp.maximum(a, b)].set(jnp.minimum(a, b)), None

        return lax.scan(join, jnp.arange(nodes), edges)[0]

    nodes = int(20_000 * k)
    return components, (indices(rng, nodes, nodes * 3 // 4, 2),)


@workload(FAMILY)
def volatility_gradient(rng, k):
    def loss(p, returns):
        def step(variance, y):
            return p[0] + p[1] * y * y + p[2] * variance, jnp.log(variance) + y * y / variance

        return lax.scan(step, 1.0, returns)[1].sum()

    return jax.grad(loss), (np.float32([0.1, 0.1, 0.8]), normal(rng, int(50_000 * k)))


@workload(FAMILY)
def stacked_layers(rng, k):
    def run(weights, x):
        return lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, weights)[0]

    return run, (normal(rng, 24, 128, 128, scale=0.02), normal(rng, max(int(32 * k), 1), 128))
