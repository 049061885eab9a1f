import numpy as np
import pytest
from accuracy import shape_of

import hloom
from hloom.cpu.schedule.costs import Machine
from hloom.cpu.schedule.sorting import schedule_largest, schedule_sort
from hloom.cpu.target import host
from hloom.ir import ElementType
from hloom.loops.functions import Function
from hloom.loops.nodes import Buffer, Type
from hloom.loops.program import Largest, Sort
from hloom.lower.sort_keys import key_of, sort_step

ASCENDING = "ROOT r = pred[] compare(a0, b0), direction=LT"
DESCENDING = "ROOT r = pred[] compare(a0, b0), direction=GT"
TOTAL = ASCENDING + ", type=TOTALORDER"
LEXICOGRAPHIC = """
    major = pred[] compare(a0, b0), direction=LT
    tie = pred[] compare(a0, b0), direction=EQ
    minor = pred[] compare(b1, a1), direction=LT
    both = pred[] and(tie, minor)
    ROOT r = pred[] or(major, both)"""
BY_MAGNITUDE = """
    x = s32[] abs(a0)
    y = s32[] abs(b0)
    ROOT r = pred[] compare(x, y), direction=LT"""
BY_DIFFERENCE = """
    gap = s32[] subtract(a0, b0)
    zero = s32[] constant(0)
    ROOT r = pred[] compare(gap, zero), direction=LT"""
LOPSIDED = """
    x = s32[] abs(a0)
    ROOT r = pred[] compare(x, b0), direction=LT"""


def sort_module(comparator, arrays, dimension=-1):
    shapes, types = [shape_of(x) for x in arrays], [ElementType.of(x.dtype) for x in arrays]
    pairs = "".join(
        f"a{n} = {t}[] parameter({2 * n})\nb{n} = {t}[] parameter({2 * n + 1})\n" for n, t in enumerate(types)
    )
    parameters = "".join(f"x{n} = {shape} parameter({n})\n" for n, shape in enumerate(shapes))
    result = f"({', '.join(shapes)})" if len(shapes) > 1 else shapes[0]
    return hloom.parse(f"""HloModule m
        less {{ {pairs} {comparator} }}
        ENTRY main {{
          {parameters}
          ROOT sorted = {result} sort({", ".join(f"x{n}" for n in range(len(shapes)))}),
            dimensions={{{dimension % arrays[0].ndim}}}, is_stable=true, to_apply=less
        }}""")


def random_values(text, shape, seed=0):
    """Any bits at all, with many ties."""
    type, rng = ElementType[text.upper()], np.random.default_rng(seed)
    size = int(np.prod(shape))
    bits = np.frombuffer(rng.bytes(size * type.bytes), f"u{type.bytes}") >> 8 * type.bytes - type.bits
    return rng.choice(bits.view(type.dtype), shape)


def places(shape):
    return np.arange(np.prod(shape), dtype=np.int32).reshape(shape)


def assert_bits_equal(got, want):
    for mine, theirs in zip(got, want, strict=True):
        assert mine.dtype == theirs.dtype
        np.testing.assert_array_equal(*(x.view(f"u{x.itemsize}") for x in (mine, theirs)))


def assert_as_reference(module, arrays, threads=2):
    got = hloom.compile(module, threads=threads)(*arrays)
    assert_bits_equal(got, hloom.compile(module, "reference")(*arrays))


@pytest.mark.parametrize("shape", [(37, 13), (2, 1500)])
@pytest.mark.parametrize("text", ["pred", "s4", "u8", "s32", "u64", "f8e4m3fn", "bf16", "f32", "f64"])
def test_every_kind_of_key(text, shape):
    arrays = [random_values(text, shape), places(shape)]
    assert_as_reference(sort_module(TOTAL if "f" in text else DESCENDING, arrays), arrays)


@pytest.mark.parametrize("shape", [(4,), (1001, 3), (5003, 7)])
@pytest.mark.parametrize("text", ["pred", "s4", "u8", "u64", "f8e4m3fn", "bf16", "f32", "f64"])
def test_very_short_rows_need_no_scratch(text, shape):
    arrays = [random_values(text, shape), places(shape)]
    module = sort_module(TOTAL if "f" in text else DESCENDING, arrays)
    assert_as_reference(module, arrays, threads=3)
    assert not any(each.name == "items" for each in hloom.compile(module).report.temporaries)


def test_very_short_rows_by_two_keys():
    arrays = [random_values("s32", (9001, 5)) >> 30, random_values("u8", (9001, 5)), places((9001, 5))]
    assert_as_reference(sort_module(LEXICOGRAPHIC, arrays), arrays)


@pytest.mark.parametrize("comparator", [ASCENDING, BY_DIFFERENCE], ids=["key", "comparator"])
@pytest.mark.parametrize(
    ("shape", "dimension"),
    [((1,), 0), ((2,), 0), ((5, 1), 1), ((33, 3), 1), ((4, 65, 5), 1), ((257,), 0), ((0, 4), 1)],
)
def test_shapes(comparator, shape, dimension):
    arrays = [random_values("s32", shape) >> 26, places(shape)]
    assert_as_reference(sort_module(comparator, arrays, dimension), arrays)


@pytest.mark.parametrize("comparator", [ASCENDING, BY_DIFFERENCE], ids=["key", "comparator"])
@pytest.mark.parametrize(
    ("shape", "threads"), [((50_001,), 1), ((50_001,), 5), ((2, 20_003), 4), ((7, 3000), 3)]
)
def test_threads(comparator, shape, threads):
    x, order = random_values("s32", shape) >> 2, places(shape)
    run = hloom.compile(sort_module(comparator, [x, order]), threads=threads)
    # Keys that agree in some digits, or in all, skip those digits' moves.
    for keys in (x, x & 0xFF, x & ~0xFFF, x & 0x0F00000F, x * 0):
        want = np.argsort(keys, kind="stable")
        assert_bits_equal(run(keys, order), [np.take_along_axis(each, want, -1) for each in (keys, order)])


@pytest.mark.parametrize(("shape", "threads"), [((40, 20), 2), ((3000,), 1), ((30_000,), 3)])
def test_keys_longer_than_a_word(shape, threads):
    major = np.random.default_rng(1).choice(random_values("s64", (7,)), shape)
    arrays = [major, random_values("u64", shape), places(shape)]
    want = np.lexsort([~arrays[1], major])
    got = hloom.compile(sort_module(LEXICOGRAPHIC, arrays), threads=threads)(*arrays)
    assert_bits_equal(got, [np.take_along_axis(x, want, -1) for x in arrays])


@pytest.mark.parametrize("shape", [(37, 13), (3, 20_003)])
@pytest.mark.parametrize("comparator", [ASCENDING, DESCENDING], ids=["up", "down"])
@pytest.mark.parametrize("text", ["s16", "s32", "u64"])
def test_integers_alone_need_no_places(text, comparator, shape):
    x = random_values(text, shape)
    got = hloom.compile(sort_module(comparator, [x]), threads=6)(x)
    assert_bits_equal(got, [np.sort(x)[:, :: 1 if comparator is ASCENDING else -1]])


@pytest.mark.parametrize("length", [12, 3000])
def test_zeros_tie_outside_the_total_order(length):
    x = np.random.default_rng(2).choice(np.array([0.0, -0.0, 1, -1, np.inf], np.float32), length)
    assert_as_reference(sort_module(ASCENDING, [x]), [x])


@pytest.mark.parametrize(
    "comparator",
    [LOPSIDED, "ROOT r = pred[] constant(true)", "ROOT r = pred[] compare(a0, b0), direction=NE"],
)
def test_a_senseless_comparator_still_permutes(comparator):
    x = random_values("s32", (3, 1000))
    (got,) = hloom.compile(sort_module(comparator, [x]))(x)
    np.testing.assert_array_equal(np.sort(got), np.sort(x))


@pytest.mark.parametrize(
    ("comparator", "keys"),
    [(DESCENDING, 1), (BY_MAGNITUDE, 1), (LEXICOGRAPHIC, 2), (BY_DIFFERENCE, 0), (LOPSIDED, 0)],
)
def test_keys_are_recognised(comparator, keys):
    arrays = [random_values("s32", (50,), seed) >> 28 for seed in (0, 1)]
    module = sort_module(comparator, arrays)
    key = key_of(module.entry.root.op.to_apply)
    assert (len(key.results) if key else 0) == keys
    if keys:
        assert_as_reference(module, arrays)


@pytest.mark.parametrize(
    ("text", "comparator", "is_counted"),
    [("s8", ASCENDING, True), ("u8", DESCENDING, True), ("s8", BY_MAGNITUDE.replace("s32", "s8"), False)],
)
def test_bytes_are_counted_unless_some_tie(text, comparator, is_counted):
    arrays = [random_values(text, (3, 2001))]
    module = sort_module(comparator, arrays)
    assert_as_reference(module, arrays)
    assert ("counting" in hloom.compile(module).report.kernels[0].schedule) == is_counted


def top_k_module(x, k, largest):
    results = [x[..., :k], places(x.shape)[..., :k]]
    return hloom.parse(f"""HloModule m
        ENTRY main {{
          x = {shape_of(x)} parameter(0)
          ROOT top = ({", ".join(map(shape_of, results))}) topk(x), k={k}, largest={str(largest).lower()}
        }}""")


@pytest.mark.parametrize(
    ("text", "shape", "k", "largest"),
    [
        ("f32", (5, 5001), 10, True),
        ("f32", (5001,), 1, False),
        ("f32", (3, 20_000), 70, True),
        ("f32", (100, 8), 2, True),
        ("f32", (2, 3000), 2000, False),
        ("f32", (20_000,), 20_000, True),
        ("bf16", (2, 5000), 7, True),
        ("f64", (2, 5000), 7, False),
        ("u64", (2, 5000), 3, True),
        ("s4", (2, 5000), 3, True),
        ("f32", (33, 139), 5, True),
        ("u32", (9, 37), 37, False),
        ("f64", (9, 70), 2, True),
        ("s8", (9, 301), 8, False),
        ("bf16", (9, 3), 3, True),
    ],
)
def test_top_k(text, shape, k, largest):
    x = random_values(text, shape)
    module = top_k_module(x, k, largest)
    run, reference = hloom.compile(module, threads=2), hloom.compile(module, "reference")
    bits = x.view(f"u{x.itemsize}")
    for each in (
        bits,
        np.sort(bits),
        bits * 0,
        bits * 0 + bits.dtype.type((1 << ElementType.of(x.dtype).bits) - 1),
    ):
        assert_bits_equal(run(each.view(x.dtype)), reference(each.view(x.dtype)))


@pytest.mark.parametrize(
    ("rows", "length", "k", "method", "nests"),
    [
        (1000, 64, None, "network", 1),
        (16, 50_000, None, "radix", 1),
        (1, 200_000, None, "radix", 8),
        (64, 20_000, 10, "threshold", 1),
        (1000, 256, 8, "a pass for each rank", 1),
        (64, 20_000, 10_000, "radix", 1),
    ],
)
def test_the_method_suits_the_shape(rows, length, k, method, nests):
    source, key = Buffer("x", Type.U32, rows * length), Function.of([Type.U32], lambda x: [x])
    outputs = tuple(Buffer("y", type, rows * (k or length)) for type in (Type.U32, Type.I32))
    if k:
        found = schedule_largest(Largest((source,), outputs, length, k, key), Machine(host(), 2))
    else:
        less = Function.of([Type.U32] * 2, lambda a, b: [a < b])
        found = schedule_sort(Sort((source,), outputs[:1], length, (0,), less, key), Machine(host(), 2))
    assert [method in nest.schedule for nest in found] == [True] * nests


@pytest.mark.parametrize("comparator", [DESCENDING, BY_DIFFERENCE], ids=["key", "comparator"])
@pytest.mark.parametrize(("type", "along"), [("s32", 0), ("u8", 0), ("s64", 1), ("f32", 0)])
def test_argsort_moves_only_places(comparator, type, along):
    module = hloom.parse(f"""HloModule m
        less {{
          a0 = s32[] parameter(0)
          b0 = s32[] parameter(1)
          a1 = {type}[] parameter(2)
          b1 = {type}[] parameter(3)
          {comparator}
        }}
        ENTRY main {{
          x = s32[300,5] parameter(0)
          line = {type}[{(300, 5)[along]}] iota(), iota_dimension=0
          count = {type}[300,5] broadcast(line), dimensions={{{along}}}
          both = (s32[300,5], {type}[300,5]) sort(x, count), dimensions={{0}}, is_stable=true, to_apply=less
          ROOT order = {type}[300,5] get-tuple-element(both), index=1
        }}""")
    assert_as_reference(module, [random_values("s32", (300, 5)) >> 2])
    both = module.entry.root.operands[0]
    outputs = [Buffer("y", Type.I32, 1500) for _ in range(2)]
    step = sort_step(both, [module.entry.root], outputs, lambda _: Buffer("x", Type.I32, 1500))
    assert step.sources == ((None,) if along == 0 and type != "f32" else (1,))


@pytest.mark.usefixtures("avx2")
def test_avx2():
    for shape in ((37, 13), (20_000,)):
        x = random_values("f32", shape)
        assert_as_reference(sort_module(TOTAL, [x]), [x])
        assert_as_reference(top_k_module(x, 3, True), [x])
