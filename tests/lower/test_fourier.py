"""Fourier transforms against NumPy's in higher precision, by each of their schedules."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hloom
from hloom.cpu.schedule.fourier import tiles
from hloom.ir import ElementType

KINDS = ["FFT", "IFFT", "RFFT", "IRFFT"]


def shape_of(dtype, dims):
    return f"{ElementType.of(np.dtype(dtype))}[{','.join(map(str, dims))}]"


def expected(kind, x, lengths):
    wide = x.astype(np.clongdouble if x.dtype.kind == "c" else np.longdouble)
    return getattr(np.fft, f"{kind.lower()}n")(wide, lengths, range(-len(lengths), 0))


def operand(kind, dtype, batch, lengths):
    rng = np.random.default_rng(0)
    dims = (*batch, *lengths[:-1], lengths[-1] // 2 + 1 if kind == "IRFFT" else lengths[-1])
    x = rng.standard_normal(dims).astype(dtype)
    return x if kind == "RFFT" else x + 1j * rng.standard_normal(dims).astype(dtype)


def transform(kind, x, lengths, **options):
    result = getattr(np.fft, f"{kind.lower()}n")(np.zeros_like(x), lengths, range(-len(lengths), 0))
    attributes = f"fft_type={kind}, fft_length={{{','.join(map(str, lengths))}}}"
    module = hloom.parse(f"""HloModule m
        ENTRY main {{
          x = {shape_of(x.dtype, x.shape)} parameter(0)
          ROOT y = {shape_of(result.dtype, result.shape)} fft(x), {attributes}
        }}""")
    return hloom.compile(module, **options)(x)[0]


def assert_accurate(got, want, roundings=3):
    """SciPy's error, in this measure, is about one rounding, and two by Bluestein's algorithm."""
    assert np.linalg.norm(got - want) <= roundings * np.finfo(got.dtype).eps * np.linalg.norm(want)


def check(kind, dtype, batch, lengths, **options):
    x = operand(kind, dtype, batch, lengths)
    assert_accurate(transform(kind, x, lengths, **options), expected(kind, x, lengths))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("dtype", "batch", "lengths"),
    [
        (np.float32, (), (1,)),
        (np.float64, (3,), (2,)),
        (np.float32, (19,), (6,)),
        (np.float32, (), (128,)),
        (np.float64, (), (200,)),
        (np.float32, (35,), (400,)),
        (np.float64, (2, 9), (63,)),
        (np.float32, (17,), (37,)),
        (np.float32, (9,), (127,)),
        (np.float64, (), (262,)),
        (np.float32, (2,), (12, 64)),
        (np.float64, (), (5, 1, 11)),
    ],
)
def test_transforms(kind, dtype, batch, lengths):
    check(kind, dtype, batch, lengths)


@pytest.mark.parametrize(
    ("kind", "dtype", "batch", "lengths"),
    [
        ("FFT", np.float32, (), (109,)),
        ("IFFT", np.float32, (8,), (2 * 17 * 19,)),
        ("RFFT", np.float32, (), (1 << 18,)),
        ("IFFT", np.float64, (), (10007,)),
        ("IRFFT", np.float32, (16,), (6000,)),
        ("FFT", np.float32, (), (1500, 20)),
        ("IFFT", np.float64, (5,), (8 * 227,)),
        ("RFFT", np.float32, (), (113 * 127,)),
        ("FFT", np.float64, (29,), (1031,)),
        ("RFFT", np.float32, (50,), (2 * 1031,)),
        ("IRFFT", np.float32, (3,), (4 * 2003,)),
        ("RFFT", np.float32, (19,), (6 * 131,)),
    ],
)
def test_long_transforms_on_threads(kind, dtype, batch, lengths):
    check(kind, dtype, batch, lengths, threads=3)


@pytest.mark.parametrize(
    ("kind", "dtype", "batch", "lengths"),
    [
        ("FFT", np.float32, (3,), (120,)),
        ("IFFT", np.float64, (), (113,)),
        ("FFT", np.float32, (2,), (17 * 23,)),
        ("RFFT", np.float32, (2,), (6, 20)),
        ("IRFFT", np.float32, (), (4, 9)),
        ("RFFT", np.float32, (40,), (1024,)),
    ],
)
def test_expanded_into_maps(kind, dtype, batch, lengths):
    check(kind, dtype, batch, lengths, backend="cuda-emulated")


@pytest.mark.parametrize("length", [9, 16, 37, 113])
def test_the_ends_of_a_real_spectrum_are_real(length):
    ends = [0] if length % 2 else [0, -1]
    spectrum = transform("RFFT", operand("RFFT", np.float32, (8,), (length,)), (length,))
    assert not spectrum.imag[:, ends].any() and not np.signbit(spectrum.imag[:, ends]).any()
    want = expected("IRFFT", spectrum, (length,))
    spectrum.imag[:, ends] = np.nan
    assert_accurate(transform("IRFFT", spectrum, (length,)), want)


def test_the_transforms_of_a_batch_do_not_touch_each_other():
    x = operand("RFFT", np.float32, (9,), (24,))
    x[3, 5], x[4] = np.nan, x[4] * 1e30
    got, others = transform("RFFT", x, (24,)), [0, 1, 2, 5, 6, 7, 8]
    assert np.isnan(got[3]).all()
    assert_accurate(got[others], expected("RFFT", x[others], (24,)))


def neighbours(x, window):
    spectrum = jnp.fft.rfft(jnp.tanh(x) * window)
    return jnp.fft.irfft(spectrum * jnp.arange(spectrum.shape[-1]), x.shape[-1]) + x


FUSED = {
    "both sides": (neighbours, [(20, 48), (48,)], 2),
    "magnitude": (lambda x: jnp.abs(jnp.fft.rfft(x)), [(3, 11, 50)], 1),
    "first axis": (lambda x: jnp.fft.fft(x * 2, axis=0).imag, [(30, 21)], 1),
    "padded": (lambda x: jnp.fft.rfft(x, 64), [(9, 40)], None),
    "lone and odd": (neighbours, [(45,), (45,)], None),
    "lone": (neighbours, [(240,), (240,)], None),
    "read twice": (lambda x: (lambda z: z * z[::-1])(jnp.fft.fft(x)), [(8, 16)], None),
    "in a loop": (lambda x: lax.fori_loop(0, 3, lambda _, u: jnp.fft.ifft2(u * 9), x + 0j), [(8, 16)], None),
}


@pytest.mark.parametrize("name", FUSED)
def test_fused_with_its_neighbours(name):
    function, shapes, kernels = FUSED[name]
    arrays = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes]
    module = hloom.parse(jax.jit(function).lower(*arrays).as_text("hlo"))
    run = hloom.compile(module)
    assert_accurate(run(*arrays)[0], hloom.compile(module, "reference")(*arrays)[0], 5)
    if kernels:
        assert sum("Fourier" in each.schedule for each in run.report.kernels) == kernels
        assert len(run.report.kernels) <= kernels + (kernels > 1)


@pytest.mark.parametrize("vector_bytes", [16, 64])
@pytest.mark.parametrize(("kind", "batch", "lengths"), [("RFFT", (), (33, 256)), ("IFFT", (), (320,))])
def test_the_schedules_of_other_processors(kind, batch, lengths, vector_bytes, monkeypatch, tmp_path):
    monkeypatch.setenv("HLOOM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tiles, "native_lanes", lambda step, target: vector_bytes // 4)
    monkeypatch.setattr(tiles, "MOST_RADIX", dict.fromkeys(tiles.MOST_RADIX, 16))
    check(kind, np.float32, batch, lengths)
