"""One process of multi-process JAX, for `test_processes`: `process_cases.py CASE PORT [NUMBER]`."""

import sys
import warnings

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import hloom

TABLE = np.arange(4096 * 8, dtype=np.float32).reshape(4096, 8) % 64
IDS = np.random.default_rng(0).integers(0, 1500, 512, np.int32)


def step(table, ids):
    return table - 0.25 * jax.grad(lambda t: (t[ids] ** 2).sum())(table)


def arguments(order=1):
    split = NamedSharding(Mesh(jax.devices()[::order], "rows"), P("rows"))
    # An array that borrows the memory of a NumPy array cannot be donated.
    return [
        jax.make_array_from_callback(x.shape, split, lambda at, x=x: jax.numpy.array(x[at]) + 0)
        for x in (TABLE, IDS)
    ]


def check(result):
    wanted = TABLE.copy()
    np.subtract.at(wanted, IDS, TABLE[IDS] / 2)
    (shard,) = result.addressable_shards
    assert shard.data.shape == (2048, 8)
    np.testing.assert_array_equal(shard.data, wanted[shard.index])


def under_mpiexec():
    fast = hloom.jit(step, donate_argnums=0)
    for order in 1, -1:
        table, ids = arguments(order)
        address = table.addressable_data(0).unsafe_buffer_pointer()
        check(table := fast(table, ids))
        assert table.addressable_data(0).unsafe_buffer_pointer() == address
    double = hloom.jit(lambda x: 2 * x)
    with pytest.raises(hloom.UnsupportedError, match="only one call of hloom"):
        jax.jit(lambda x: double(x) + double(-x))(table)
    with pytest.raises(hloom.InvalidError, match="different programs"):
        hloom.jit(lambda x: x.sum() + jax.process_index())(table).block_until_ready()
    warnings.simplefilter("error", hloom.FallbackWarning)
    hloom.install()
    check(jax.jit(step)(*arguments()))


def failing_first():
    hloom.install()
    table, ids = arguments()
    assert jax.process_index() == 0, "this one alone fails"
    check(jax.jit(step)(table, ids))


def failing_later():
    check(hloom.jit(step)(*arguments()))
    failing_first()


def started_otherwise():
    with pytest.raises(hloom.UnsupportedError, match="mpiexec -n 2"):
        hloom.jit(step)(*arguments())
    hloom.install()
    with pytest.warns(hloom.FallbackWarning, match="mpiexec -n 2"):
        check(jax.jit(step)(*arguments()))


if __name__ == "__main__":
    case, port, *number = sys.argv[1:]
    if not number:
        from mpi4py import MPI

        number = [MPI.COMM_WORLD.rank]
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, int(number[0]), cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    globals()[case]()
