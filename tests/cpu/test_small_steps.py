"""Long loops of small steps: each mechanism is reached, and gives XLA's results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import agrees, floats, ids, module_of, rng, schedules, text_of
from jax import lax

import hloom


@pytest.mark.parametrize("side", [3, 4])
def test_a_tiny_matrix_is_one_vector(side):
    def run(motion, pushes):
        def step(spread, push):
            spread = motion @ spread @ motion.T + jnp.outer(push, push)
            return spread, spread[0]

        return lax.scan(step, jnp.eye(side), pushes)

    assert "in one vector" in schedules(agrees(run, floats(side, side) / 4, floats(50, side)))


@pytest.mark.parametrize("reduce", [jax.ops.segment_sum, jax.ops.segment_max])
@pytest.mark.parametrize("skew", [1, 8])
@pytest.mark.parametrize("edges", [700, 5003])
def test_a_scatter_with_fixed_indices_is_sorted_before_the_loop(edges, skew, reduce):
    def run(x, source, target, weight):
        return lax.fori_loop(0, 40, lambda _, x: jnp.tanh(reduce(weight * x[source], target, 90)), x)

    target = (rng.random(edges) ** skew * 94).astype(np.int32) - 2
    executable = agrees(run, floats(90), ids(90, edges), target, floats(edges) / edges)
    assert "sorted before the loop" in schedules(executable)


def test_many_alike_scalars_and_their_gradient_become_vectors():
    def loss(rates, forcing):
        def step(pools, drive):
            pools = [p + 0.1 * (jnp.sin(i) - r * p) for p, i, r in zip(pools, [drive, *pools], rates)]
            return pools, pools[-1] + pools[3]

        return lax.scan(step, [jnp.float32(0.5)] * 13, forcing)[1].sum()

    executable = agrees(jax.grad(lambda r, x: loss(list(r), x)), floats(13), floats(60))
    assert "in one vector of 16 lanes" in schedules(executable)


@pytest.mark.parametrize("reverse", [False, True])
def test_what_depends_on_the_inputs_alone_is_computed_ahead(reverse):
    def run(table, rows, columns):
        def step(table, at):
            return table.at[at].add(table[at[1], at[0]] / 8 + 1), table[at]

        return lax.scan(step, table, (rows, columns), reverse=reverse)

    arguments = floats(9, 9), ids(9, 300), ids(9, 300)
    agrees(run, *arguments)
    assert "ahead" in text_of(module_of(run, *arguments), "loops")


@pytest.mark.parametrize("best", ["max", "min"])
def test_one_search_finds_a_value_and_its_place(best):
    def both(x):
        return getattr(x, best)(0), getattr(x, f"arg{best}")(0)

    x = rng.choice(np.float32([0.0, -0.0, -1 if best == "max" else 1]), (9, 400), p=[0.1, 0.1, 0.8])
    x[[2, 7], 5], x[:, 6] = np.nan, -np.inf if best == "max" else np.inf
    module = module_of(both, x)
    wanted = hloom.compile(module, backend="reference")(x)
    value, place = hloom.compile(module)(x)
    np.testing.assert_array_equal((value, place), wanted)
    assert np.array_equal(np.signbit(value[value == 0]), np.signbit(wanted[0][value == 0]))
    assert text_of(module, "loops").count(" fold ") == 1


def test_a_tape_keeps_its_first_contents_where_they_are_read_or_left():
    def run(x):
        def record(trips, read):
            return lax.fori_loop(
                0, trips, lambda i, tape: tape.at[i].set(x[i] + read(tape, i)), jnp.full(99, 7.0)
            )

        return record(99, lambda *_: 0), record(98, lambda *_: 0), record(99, lambda tape, i: tape[98 - i])

    agrees(run, floats(99))


def test_a_chain_of_indices_may_leave_its_table():
    def walk(table, offsets):
        return lax.scan(lambda at, offset: (table[at + offset],) * 2, 0, offsets)[1]

    arguments = rng.integers(-70, 70, 50, np.int32), ids(3, 200)
    agrees(walk, *arguments)


def test_small_state_is_not_kept_in_a_result():
    module = module_of(lambda x: lax.scan(lambda y, v: (y * v + 1, None), x[0], x)[0], floats(50, 3))
    assert "= result0" not in (loops := text_of(module, "loops")) and "(result0" not in loops


def test_adding_zeros_still_loses_the_sign_of_zero():
    a, b = (each.ravel() for each in np.meshgrid(*[np.float32([0.0, -0.0, 1, -1])] * 2))

    def sums(a, b):
        return a + 0.0 + b, a + b + 0.0, a + 0.0 + 0.0

    for mine, theirs in zip(hloom.compile(module_of(sums, a, b))(a, b), sums(a, b), strict=True):
        assert mine.tobytes() == theirs.tobytes()


def test_a_stack_of_weights_is_read_where_it_lies():
    weights = floats(5, 96, 96) / 10
    executable = agrees(
        lambda w, x: lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, w)[0], weights, floats(16, 96)
    )
    assert executable.temporary_bytes < weights[0].nbytes


@pytest.mark.parametrize("reach", [0, 50, 200])
def test_a_chain_of_indices_wraps_and_clamps_behind_a_branch(reach):
    def follow(links):
        return lax.scan(lambda at, step: (links[at] + step % 2,) * 2, 0, jnp.arange(300))[1]

    links = np.random.default_rng(reach).integers(-reach, 49 + reach, 50, np.int32)
    assert "rarely" in text_of(module_of(follow, links), "loops")
    agrees(follow, links)
