"""A loop pays only for what it runs and touches."""

import jax.numpy as jnp
import numpy as np
import pytest
from compiled import agrees, floats, module_of, schedules, text_of
from jax import lax

import hloom

UPDATES = {
    "ravel": lambda i, x: x.ravel().at[i * 7].add(1).reshape(x.shape),
    "rows": lambda i, x: x.reshape(-1, 8).at[i].multiply(x[0, :8]).reshape(x.shape),
    "scatter": lambda i, x: x.ravel().at[jnp.array([3, 50, 3]) * i].add(x[i, 1]).reshape(x.shape),
    "transposed": lambda i, x: x.T.at[i].add(x[:, 3]).T,
    "transposed corner": lambda i, x: lax.dynamic_update_slice(x.T, x[:2, :3], (i, 2 * i)).T,
    "moved axes": lambda i, x: (
        (x.reshape(10, 50, 40).transpose(2, 0, 1).at[:3, jnp.array([1, 1]) * i, :2].add(x[:2, :2]))
        .transpose(1, 2, 0)
        .reshape(x.shape)
    ),
    "two shapes": lambda i, x: x.ravel().at[i].set(x[5, i]).reshape(x.shape).at[i, 3].add(x.ravel()[9]),
}


def each_trip(function, *arguments):
    """The kernels within the outermost loop, but for those that run at their first use."""
    lines = text_of(module_of(function, *arguments), "loops").splitlines()
    kernels, skipped = [], None
    for line in lines:
        indent = len(line) - len(line.lstrip())
        if skipped is None or indent <= skipped:
            skipped = indent if "case 0 of prepared" in line else None
            kernels += [line] * (indent > 2 and line.lstrip().startswith("kernel"))
    return kernels


@pytest.mark.parametrize("name", UPDATES)
def test_an_update_through_a_reshape_stays_in_place(name):
    def run(x):
        return lax.fori_loop(0, 20, UPDATES[name], x)

    x = floats(100, 200)
    agrees(run, x)
    assert not [line for line in each_trip(run, x) if "20000" in line]


@pytest.mark.parametrize("changes", [False, True])
@pytest.mark.parametrize("control", ["while", "cond"])
def test_operands_are_packed_at_their_first_use(control, changes):
    def run(weights, x, counts):
        def outer(state, count):
            weights, x = state

            def layer(x):
                return jnp.tanh(x @ weights.T)

            if control == "cond":
                x = lax.cond(count > 0, layer, lambda x: x, x)
            else:
                x = lax.fori_loop(0, count, lambda _, x: layer(x), x)
            return (
                weights.at[count].add(0.1) if changes else weights,
                jnp.sin(x[::-1]) + x.T[:32].sum(),
            ), None

        return lax.scan(outer, (weights, x), counts)[0][1]

    arguments = floats(64, 64) / 8, floats(32, 64) / 100, np.array([0, 2, 0, 1, 3], np.int32)
    agrees(run, *arguments, tolerance=1e-2)
    if not changes or control == "while":
        assert "case 0 of prepared" in text_of(module_of(run, *arguments), "loops")
        assert not [line for line in each_trip(run, *arguments) if "turned" in line]


def test_invariant_scans_and_scatters_leave_the_loop():
    def run(x):
        return lax.fori_loop(0, 5, lambda _, x: x + jnp.tanh(x[jnp.tril_indices(60)]).sum() / 1000, x)

    x = floats(60, 60)
    agrees(run, x)
    assert not [line for line in each_trip(run, x) if "scanned" in line or "one by one" in line]


@pytest.mark.parametrize("trips", [0, 3])
def test_the_invariants_of_an_inner_loop_wait_for_its_first_test(trips):
    def run(x, w, trips):
        def step(i, x):
            return 0.5 * lax.fori_loop(0, trips * (i == 2), lambda _, y: y + jnp.tanh(w + x[0]) @ y / 99, x)

        return lax.fori_loop(0, 9, step, x)

    arguments = floats(200), floats(200, 200), np.int32(trips)
    agrees(run, *arguments)
    kernels = hloom.profile(run, *arguments, runs=1).as_dict()["kernels"]
    (runs,) = [each["runs"] for each in kernels if any(op["opcode"] == "tanh" for op in each["fused"])]
    assert runs == (trips > 0)


@pytest.mark.parametrize("width", [256, 203])
def test_a_recurrent_matrix_is_packed_once(width):
    def recur(w, rows):
        return lax.scan(lambda h, x: (jnp.tanh(h[:100] @ w + x),) * 2, rows[0], rows)[1]

    arguments = floats(100, width) / 20, floats(40, width)
    assert any("packed" in each.reason for each in agrees(recur, *arguments).report.temporaries)
    assert "= argument0" not in text_of(module_of(recur, *arguments), "loops").partition("loop")[2]


def test_a_small_matrix_that_is_read_by_columns_and_written_by_rows_stays_on_one_core():
    def learn(w, rows):
        return lax.scan(lambda w, x: (w + 0.01 * jnp.outer(x, jnp.tanh(x @ w)), None), w, rows)[0]

    assert "threads" not in schedules(agrees(learn, floats(200, 200) / 20, floats(40, 200) / 4))


@pytest.mark.parametrize("backend", ["cpu", "cuda-emulated"])
@pytest.mark.parametrize("row", [(1003,), (37, 41)])
@pytest.mark.parametrize("make", [lambda a, b: a + b / 2, lambda a, b: b * 1.5 + 1, lambda a, b: b[::-1] + 1])
def test_one_row_is_made_from_another_or_from_itself(make, row, backend):
    def run(x, pairs):
        return lax.scan(lambda x, at: (x.at[at[0]].set(make(x[at[0]], x[at[1]])), None), x, pairs)[0]

    x, pairs = floats(6, *row), np.int32([[0, 1], [2, 2], [5, 0], [5, 5], [1, 2]])
    (result,) = hloom.compile(module_of(run, x, pairs), backend)(x, pairs)
    np.testing.assert_allclose(result, run(jnp.asarray(x), pairs), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(("rows", "copies"), [(1, 0), (2, 1)])
def test_only_windows_that_cannot_overlap_in_part_are_updated_without_a_copy(rows, copies):
    def step(i, x):
        return lax.dynamic_update_slice_in_dim(x, lax.dynamic_slice_in_dim(x, i // 2, rows) + 1, i, 0)

    x = floats(9, 5000)
    assert agrees(lambda x: lax.fori_loop(0, 7, step, x), x).temporary_bytes // (rows * x[0].nbytes) == copies
