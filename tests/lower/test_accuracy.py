import numpy as np
import pytest
import scipy.special
from accuracy import BINARY, UNARY, compiled, errors, exact, program, samples, special_values

import hloom
from hloom.ir import ElementType

FLOATS = [np.float32, np.float64]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def assert_within(limit, got, want, arrays):
    error = errors(got, want)
    at = error.argmax()
    assert error[at] <= limit, f"at {[x[at] for x in arrays]}: {got[at]} for {want[at]}"


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", UNARY | BINARY)
def test_within_three_ulp(name, dtype):
    if dtype is np.float64 and np.finfo(np.longdouble).nmant == 52:
        pytest.skip("this machine has no type wider than f64")
    arrays = samples(name, dtype, 1500)
    assert_within(3, compiled(name, arrays)(*arrays)[0], exact(name, arrays), arrays)


@pytest.mark.parametrize("name", UNARY | BINARY)
def test_flushing_changes_only_subnormals(name):
    arrays = samples(name, np.float32, 1500)
    got, want = compiled(name, arrays, flush_subnormals=True)(*arrays)[0], exact(name, arrays)
    normal = ~np.any([(x != 0) & (np.abs(x) < 1.18e-38) for x in (*arrays, want)], axis=0)
    assert_within(3, got[normal], want[normal], [x[normal] for x in arrays])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ["lgamma", "digamma"])
def test_gamma_functions(name, dtype):
    rng, oracle = np.random.default_rng(0), scipy.special.gammaln if name == "lgamma" else scipy.special.psi
    edges = np.arange(1, 12) / 2
    near = [centre + rng.normal(size=50) * 1e-4 for centre in (*edges, 1.4616321)]
    x = np.concatenate([rng.uniform(0, 9, 3000), np.exp(rng.uniform(-80, 80, 500)), edges, *near])
    x = np.concatenate([x, -x, special_values(dtype)], dtype=dtype)
    got = compiled(name, [x])(x)[0]
    want = np.where(np.isinf(x) & (name == "lgamma"), np.inf, oracle(x.astype(float)))
    if name == "digamma":  # SciPy multiplies by pi before it reduces the angle
        turn, wide = x - np.rint(x), x.astype(float)
        reflected = oracle(1 - wide) - np.pi / np.tan(np.pi * turn.astype(float))
        want = np.where((x < 0) & (turn != 0), reflected, want)
    if dtype is np.float32:
        assert_within(3, got, want, [x])
    else:  # SciPy has no digits to spare, and none for a subnormal
        normal = ~((x != 0) & (np.abs(x) < 1e-307))
        np.testing.assert_allclose(got[normal], want[normal], 2e-15, 1e-14)


@pytest.mark.parametrize("dtype", FLOATS)
def test_exact_functions_are_exact(dtype):
    a, b = samples("remainder", dtype, 1500)
    a[-2000:] = np.arange(-1000, 1000) / 2
    a[-2002:-2000] = np.nextafter(dtype(0.5), dtype(0)) * np.array([1, -1])
    unary = ["ceil", "floor", "round-nearest-afz", "round-nearest-even", "sign", "sqrt", "abs", "negate"]
    calls = [f"{name}(a)" for name in unary] + [
        f"{name}(a, b)" for name in ("remainder", "minimum", "maximum")
    ]
    module = program([a, b], [(ElementType.of(dtype), call) for call in calls])
    for got, want in zip(hloom.compile(module)(a, b), hloom.compile(module, "reference")(a, b)):
        assert_within(0, got, want, [a, b])


@pytest.mark.parametrize("exponent", [-1, 0, 0.5, 1, 2, 3, 2.5])
def test_constant_exponents(exponent):
    x = special_values(np.float32)
    module = hloom.parse(f"""HloModule m
        ENTRY main {{
          x = f32[{x.size}] parameter(0)
          c = f32[] constant({exponent})
          y = f32[{x.size}] broadcast(c), dimensions={{}}
          ROOT r = f32[{x.size}] power(x, y)
        }}""")
    want = np.power(x.astype(np.float64), np.full(x.size, exponent, np.float64))
    assert_within(3, hloom.compile(module)(x)[0], want, [x])


@pytest.mark.parametrize("dtype", FLOATS)
def test_values_that_programs_count_on(dtype):
    cases = {
        "exponential": ([0], [1]),
        "cosine": ([0, np.pi], [1, -1]),
        "tanh": ([30, -1e30], [1, -1]),
        "cbrt": ([27, -1000], [3, -10]),
        "log2": ([1, 8, 0.25], [0, 3, -2]),
    }
    for name, (x, want) in cases.items():
        x = np.array(x, dtype)
        assert compiled(name, [x])(x)[0].tolist() == want
    x, y = np.array([2, 10, -3, 9], dtype), np.array([10, 3, 3, 0.5], dtype)
    assert compiled("power", [x, y])(x, y)[0].tolist() == [1024, 1000, -27, 3]


@pytest.mark.parametrize(("name", "centre"), [("sine", np.pi / 2), ("cosine", 0), ("tanh", 9), ("erf", 4)])
def test_never_above_one(name, centre):
    x = (centre * (1 + np.linspace(-0.1, 0.1, 100_001)) + np.linspace(-1e-3, 1e-3, 100_001)).astype(
        np.float32
    )
    assert compiled(name, [x])(x)[0].max() == 1


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ["exponential", "log", "power", "cbrt"])
def test_avx2_gives_the_same_bits(name, dtype, request):
    arrays = samples(name, dtype, 1500)
    (want,) = compiled(name, arrays)(*arrays)
    request.getfixturevalue("avx2")
    assert_within(0, compiled(name, arrays)(*arrays)[0], want, arrays)


@pytest.mark.parametrize("length", [1, 2, 3, 7, 37])
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_width_of_vector(dtype, length):
    arrays = [np.linspace(0.1, 9, length, dtype=dtype)] * 2
    assert_within(3, compiled("power", arrays)(*arrays)[0], exact("power", arrays), arrays)


@pytest.mark.parametrize(("dtype", "step"), [(np.float32, 1), (np.float64, 5_000_011)])
@pytest.mark.parametrize("name", ["sine", "cosine", "tan"])
def test_near_multiples_of_a_quarter_turn(name, dtype, step):
    """Here nearly every digit of the argument cancels."""
    x = (np.arange(1, 170_000) * step * np.arccos(np.longdouble(0))).astype(dtype)
    assert_within(3, compiled(name, [x])(x)[0], exact(name, [x]), [x])


HARDEST_ANGLES = {np.float32: 16367173 * 2.0**72, np.float64: 6381956970095103 * 2.0**797}
"""Of all floats, the nearest to a multiple of a quarter turn."""


def of_every_exponent(dtype, rng):
    exponents = np.arange(np.finfo(dtype).minexp - np.finfo(dtype).nmant, np.finfo(dtype).maxexp).repeat(20)
    size = exponents.size
    return np.ldexp(rng.uniform(1, 1.999, size) * rng.choice([-1, 1], size), exponents).astype(dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ["sine", "cosine", "tan"])
def test_angles_of_any_size(name, dtype):
    near = np.geomspace(1e5, 1e15, 5000).round() * np.arccos(np.longdouble(0))
    hard = HARDEST_ANGLES[dtype] * np.array([1, -1, 2, 4])
    x = np.concatenate([of_every_exponent(dtype, np.random.default_rng(0)), near, hard], dtype=dtype)
    assert_within(3, compiled(name, [x])(x)[0], exact(name, [x]), [x])


@pytest.mark.parametrize("dtype", FLOATS)
def test_remainders_of_any_quotient(dtype):
    rng = np.random.default_rng(0)
    a, b = rng.permutation(of_every_exponent(dtype, rng)), of_every_exponent(dtype, rng)
    a[:20] = np.finfo(dtype).max
    assert_within(0, compiled("remainder", [a, b])(a, b)[0], np.fmod(a, b), [a, b])


@pytest.mark.parametrize("length", [1, 3, 4, 37])
@pytest.mark.parametrize("dtype", FLOATS)
def test_large_arguments_in_every_width_of_vector(dtype, length):
    a, b = np.geomspace(1e35, 1, length, dtype=dtype), np.linspace(0.1, 9, length, dtype=dtype)
    calls = [(ElementType.of(dtype), call) for call in ("sine(a)", "remainder(a, b)")]
    sine, rest = hloom.compile(program([a, b], calls))(a, b)
    assert_within(3, sine, exact("sine", [a]), [a])
    assert_within(0, rest, np.fmod(a, b), [a, b])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("inner", ["exponential", "logistic"])
def test_log1p_of_a_fraction_is_one_polynomial(inner, dtype):
    type = ElementType.of(dtype).name.lower()
    x = np.concatenate([np.geomspace(1e-3, 110, 3000), special_values(dtype)], dtype=dtype)
    shape = f"{type}[{len(x)}]"
    module = hloom.parse(f"""
        HloModule m
        ENTRY main {{
          x = {shape} parameter(0)
          size = {shape} abs(x)
          below = {shape} negate(size)
          fraction = {shape} {inner}(below)
          logarithm = {shape} log-plus-one(fraction)
          ROOT both = ({shape}, {shape}) tuple(fraction, logarithm)
        }}""")
    fraction, logarithm = hloom.compile(module)(x)
    assert_within(3, logarithm, exact("log-plus-one", [fraction]), [fraction])
    assert "copysign" not in hloom.explain(module).stage("loops")


@pytest.mark.parametrize("name", ["log", "log-plus-one"])
def test_the_best_logarithms_need_no_wider_type(name):
    (x,) = samples(name, np.float32, 20_000)
    module = program([x], [("f32", f"{name}(a), result_accuracy={{mode=highest}}")])
    assert_within(1, hloom.compile(module)(x)[0], exact(name, [x]), [x])
    assert "f64" not in hloom.explain(module).stage("loops")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ["acos", "acosh", "asin", "asinh", "atanh", "sinh"])
def test_chlo_functions_are_as_accurate_as_those_of_hlo(name, dtype):
    (x,) = samples(name, dtype, 2000)
    type = f"tensor<{len(x)}xf{8 * x.itemsize}>"
    module = hloom.parse(f"""
        func.func @main(%x: {type}) -> {type} {{
          %y = chlo.{name} %x : {type} -> {type}
          return %y : {type}
        }}""")
    assert_within(3, hloom.compile(module)(x)[0], exact(name, [x]), [x])
