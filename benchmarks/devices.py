"""Sharded programs on the CPU devices of one process, beside jax.jit.

python benchmarks/devices.py [--devices 4] [NAME ...]
"""

import argparse
import statistics
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from timing import race

import hloom

ROWS, COLUMNS = P("x"), P(None, "x")


def step(weights, x):
    gradients = jax.grad(lambda w: (jnp.tanh(x @ w[0]) @ w[1]).var())(weights)
    return jax.tree.map(lambda w, g: w - 0.1 * g, weights, gradients)


def diffusion(u):
    return lax.fori_loop(
        0, 50, lambda _, u: (jnp.roll(u, 1, 0) + jnp.roll(u, -1, 0) + jnp.roll(u, 1, 1)) / 3, u
    )


def conjugate_gradients(b):
    def operator(u):
        return 4.1 * u - jnp.roll(u, 1, 0) - jnp.roll(u, -1, 0)

    return jax.scipy.sparse.linalg.cg(operator, b, tol=0, maxiter=20)[0]


def programs(mesh):
    rng, count = np.random.default_rng(0), mesh.size

    def floats(rows, spec):
        return jax.device_put(rng.standard_normal((rows, 512), np.float32), jax.NamedSharding(mesh, spec))

    def on_shards(function, out):
        return jax.shard_map(function, mesh=mesh, in_specs=ROWS, out_specs=out, check_vma=False)

    small, large = floats(64, ROWS), floats(2048, ROWS)
    ids = jax.device_put(rng.integers(0, 2048, 2048, np.int32), large.sharding)
    ring = [(n, (n + 1) % count) for n in range(count)]
    return {
        "small_all_reduce": (on_shards(partial(lax.psum, axis_name="x"), P()), small),
        "all_reduce": (on_shards(partial(lax.psum, axis_name="x"), P()), large),
        "all_gather": (on_shards(lambda x: lax.all_gather(x, "x", tiled=True), P()), large),
        "all_to_all": (on_shards(lambda x: lax.all_to_all(x, "x", 1, 0, tiled=True), ROWS), large),
        "permute": (on_shards(lambda x: lax.ppermute(x, "x", ring), ROWS), large),
        "halos": (diffusion, small),
        "conjugate_gradients": (conjugate_gradients, small),
        "scan": (lambda x: lax.scan(lambda c, row: (c / 2 + row,) * 2, x[0], x)[1], large),
        "lookup": (lambda table, ids: table[ids], large, ids),
        "data_parallel": (step, [floats(512, P())] * 2, large),
        "sharded_weights": (step, [floats(512, ROWS)] * 2, large),
        "tensor_parallel": (step, [floats(512, COLUMNS), floats(512, ROWS)], floats(2048, P())),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("only", nargs="*")
    parser.add_argument("--devices", type=int, default=4)
    options, speedups = parser.parse_args(), []
    jax.config.update("jax_num_cpu_devices", options.devices)
    print(f"{'times in ms':24}{'xla':>10}{'hloom':>10}{'speedup':>10}")
    for name, (function, *arguments) in programs(jax.sharding.Mesh(jax.devices(), "x")).items():
        if options.only and name not in options.only:
            continue
        engines = {each.__name__: partial(each.jit(function), *arguments) for each in (jax, hloom)}
        for theirs, mine in zip(*(jax.tree.leaves(call()) for call in engines.values())):
            np.testing.assert_allclose(mine, theirs, atol=1e-3 * abs(np.asarray(theirs)).max())
        times = race(engines)
        speedups.append(times["jax"] / times["hloom"])
        print(f"{name:24}{times['jax'] * 1e3:10.2f}{times['hloom'] * 1e3:10.2f}{speedups[-1]:10.2f}")
    print(f"geometric mean {statistics.geometric_mean(speedups):.2f}x XLA; lowest {min(speedups):.2f}x")


if __name__ == "__main__":
    main()
