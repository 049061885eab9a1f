"""Loops as they occur in applications: samplers, solvers, filters, dynamic programs, simulations."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from workloads.registry import indices, normal, workload

FAMILY = "applied_loops"


@workload(FAMILY)
def hidden_markov_likelihood(rng, k):
    def likelihood(transition, emission):
        def step(alpha, seen):
            return jax.nn.logsumexp(alpha[:, None] + transition, 0) + seen, None

        return lax.scan(step, jnp.zeros(12), emission)[0]

    return likelihood, (normal(rng, 12, 12), normal(rng, int(5000 * k), 12))


@workload(FAMILY)
def long_short_term_memory(rng, k):
    def run(w, inputs):
        def step(state, x):
            i, f, g, o = jnp.split(jnp.concatenate([state[0], x], 1) @ w, 4, 1)
            c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
            return (jax.nn.sigmoid(o) * jnp.tanh(c), c), None

        return lax.scan(step, (jnp.zeros((8, 64)),) * 2, inputs)[0]

    return run, (normal(rng, 96, 256, scale=0.1), normal(rng, int(500 * k), 8, 32))


@workload(FAMILY)
def recurrent_net_gradient(rng, k):
    def loss(w, u, inputs):
        return (lax.scan(lambda h, x: (jnp.tanh(h @ w + x @ u),) * 2, jnp.zeros(32), inputs)[1] ** 2).mean()

    weights = normal(rng, 32, 32, scale=0.1), normal(rng, 8, 32, scale=0.3)
    return jax.grad(loss, (0, 1)), (*weights, normal(rng, int(3000 * k), 8))


@workload(FAMILY)
def few_body_orbits(rng, k):
    def orbit(x, v):
        def step(_, state):
            d = state[0][None] - state[0][:, None]
            v = state[1] + 1e-4 * (d * (1 + (d * d).sum(-1, keepdims=True)) ** -1.5).sum(1)
            return state[0] + 1e-4 * v, v

        return lax.fori_loop(0, int(3000 * k), step, (x, v))

    return orbit, (normal(rng, 20, 3), normal(rng, 20, 3))


@workload(FAMILY)
def conjugate_gradients(rng, k):
    def solve(b):
        def laplace(x):
            return 2.01 * x - jnp.roll(x, 1) - jnp.roll(x, -1)

        return jax.scipy.sparse.linalg.cg(laplace, b, tol=0, maxiter=100)[0]

    return solve, (normal(rng, int(10_000 * k)),)


@workload(FAMILY)
def metropolis_chain(rng, k):
    def sample(proposals, thresholds):
        def step(x, draw):
            y = x + draw[0]
            x = jnp.where(draw[1] < jnp.abs(x).sum() - jnp.abs(y).sum(), y, x)
            return x, x

        return lax.scan(step, jnp.zeros(10), (proposals, thresholds))[1]

    n = int(30_000 * k)
    return sample, (rng.integers(-4, 5, (n, 10)).astype(np.float32) / 8, -np.abs(normal(rng, n)))


@workload(FAMILY)
def ising_flips(rng, k):
    def sweep(spins, sites, noise):
        def flip(t, s):
            i, j = sites[t]
            around = s[(i + 1) % 64, j] + s[i - 1, j] + s[i, (j + 1) % 64] + s[i, j - 1]
            return s.at[i, j].multiply(jnp.where(s[i, j] * around < noise[t], -1, 1))

        return lax.fori_loop(0, len(noise), flip, spins)

    n = int(50_000 * k)
    return sweep, (2 * indices(rng, 2, 64, 64) - 1, indices(rng, 64, n, 2), normal(rng, n))


@workload(FAMILY)
def knapsack(rng, k):
    def best(weights, values):
        def take(table, item):
            room = jnp.arange(2000) - item[0]
            return jnp.where(room >= 0, jnp.maximum(table, table[room] + item[1]), table), None

        return lax.scan(take, jnp.zeros(2000, jnp.int32), (weights, values))[0]

    n = int(2000 * k)
    return best, (1 + indices(rng, 200, n), indices(rng, 1000, n))


@workload(FAMILY)
def shortest_paths(rng, k):
    def relax(d):
        return lax.fori_loop(0, len(d), lambda via, d: jnp.minimum(d, d[:, via, None] + d[via]), d)

    n = int(250 * k ** (1 / 3))
    return relax, (np.abs(normal(rng, n, n)),)


@workload(FAMILY)
def dijkstra(rng, k):
    def distances(cost):
        def settle(_, state):
            distance, done = state
            at = jnp.where(done, jnp.inf, distance).argmin()
            return jnp.minimum(distance, distance[at] + cost[at]), done.at[at].set(True)

        return lax.fori_loop(0, len(cost), settle, (cost[0], jnp.zeros(len(cost), bool)))[0]

    n = int(1200 * k**0.5)
    return distances, (np.abs(normal(rng, n, n)),)


@workload(FAMILY)
def mandelbrot(rng, k):
    def escapes(x, y):
        def step(s):
            return s[0] + 1, s[1] ** 2 - s[2] ** 2 + x, 2 * s[1] * s[2] + y

        return lax.while_loop(lambda s: (s[0] < 40) & (s[1] ** 2 + s[2] ** 2 < 4), step, (0, x, y))[0]

    def share_inside(x, y):
        return jax.vmap(escapes)(x, y).mean()

    return share_inside, tuple(rng.uniform(-1.5, 1, (2, int(100_000 * k))).astype(np.float32))


@workload(FAMILY)
def filter_bank(rng, k):
    def filtered(a, signal):
        def step(z, x):
            y = x + z[0]
            return (0.5 * x - a[0] * y + z[1], 0.2 * x - a[1] * y), y

        return lax.scan(step, (0.0, 0.0), signal)[1]

    return jax.vmap(filtered), (normal(rng, 32, 2, scale=0.1), normal(rng, 32, int(20_000 * k)))


@workload(FAMILY)
def pendulum_rollouts(rng, k):
    def reward(policy, start):
        def step(s, _):
            push = jnp.tanh(s @ policy[0]) @ policy[1]
            speed = 0.95 * s[1] + 0.02 * (push - jnp.sin(s[0]))
            return jnp.stack([s[0] + 0.02 * speed, speed]), jnp.cos(s[0])

        return lax.scan(step, start, length=int(300 * k))[1].sum()

    policy = normal(rng, 2, 16, scale=0.2), normal(rng, 16, scale=0.2)
    return jax.vmap(reward, (None, 0)), (policy, normal(rng, 256, 2))


@workload(FAMILY)
def logistic_descent(rng, k):
    def fit(x, y):
        def loss(w):
            return jax.nn.softplus(-y * (x @ w)).mean()

        return lax.fori_loop(0, int(1000 * k), lambda _, w: w - 0.1 * jax.grad(loss)(w), jnp.zeros(20))

    return fit, (normal(rng, 500, 20), np.sign(normal(rng, 500)))


@workload(FAMILY)
def sinkhorn(rng, k):
    def balance(cost):
        def step(_, f):
            g = -jax.nn.logsumexp(f[:, None] - cost, 0)
            return -jax.nn.logsumexp(g - cost, 1)

        return lax.fori_loop(0, int(100 * k), step, jnp.zeros(len(cost)))

    return balance, (normal(rng, 150, 200),)


@workload(FAMILY)
def game_of_life(rng, k):
    def step(_, alive):
        around = sum(jnp.roll(alive, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1)) - alive
        return ((around == 3) | (around == 2) & (alive == 1)).astype(jnp.int8)

    board = rng.integers(0, 2, (200, 200), dtype=np.int8)
    return (lambda board: lax.fori_loop(0, int(200 * k), step, board)), (board,)


@workload(FAMILY)
def wave_with_source(rng, k):
    def simulate(speed, pulse):
        def step(state, push):
            old, u = state
            curve = jnp.pad(u[2:] - 2 * u[1:-1] + u[:-2], 1)
            new = (2 * u - old + speed * curve).at[100].add(push)
            return (u, new), new[700]

        return lax.scan(step, (jnp.zeros(2000),) * 2, pulse)[1]

    return simulate, (rng.uniform(0.2, 0.3, 2000).astype(np.float32), normal(rng, int(3000 * k)))


@workload(FAMILY)
def particle_filter(rng, k):
    def track(particles, readings, noise):
        def step(x, given):
            x = x + given[1]
            total = jnp.cumsum(jnp.maximum(8 - jnp.abs(x - given[0]), 1))
            x = x[jnp.searchsorted(total, jnp.arange(500) * total[-1] // 500)]
            return x, x.mean()

        return lax.scan(step, particles, (readings, noise))[1]

    n = int(200 * k)
    return track, (indices(rng, 9, 500), indices(rng, 9, n), indices(rng, 3, n, 500) - 1)


@workload(FAMILY)
def tree_ensemble(rng, k):
    def predict(feature, threshold, x):
        def one(feature, threshold, row):
            return lax.fori_loop(0, 7, lambda _, n: 2 * n + 1 + (row[feature[n]] > threshold[n]), 0)

        leaves = jax.vmap(jax.vmap(one, (0, 0, None)), (None, None, 0))(feature, threshold, x)
        return leaves.mean(1)

    return predict, (indices(rng, 20, 50, 127), normal(rng, 50, 127), normal(rng, int(4000 * k), 20))


@workload(FAMILY)
def gaussian_elimination(rng, k):
    def invert(a):
        def pivot(i, m):
            row = m[i] / m[i, i]
            return (m - jnp.outer(m[:, i], row)).at[i].set(row)

        return lax.fori_loop(0, 6, pivot, jnp.concatenate([a, jnp.eye(6)], 1))[:, 6:]

    return jax.vmap(invert), (normal(rng, int(5000 * k), 6, 6) + 9 * np.eye(6, dtype=np.float32),)
