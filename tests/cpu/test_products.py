"""Matrix products and convolutions reach the register tile, and give the oracle's results."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import agrees, floats, module_of, rng, schedules, text_of
from jax import lax

import hloom

PRODUCTS = {
    "plain": ("mk,kn->mn", (67, 130), (130, 201)),
    "left transposed": ("km,kn->mn", (130, 67), (130, 201)),
    "right transposed": ("mk,nk->mn", (67, 130), (201, 130)),
    "result transposed": ("mk,kn->nm", (67, 130), (130, 21)),
    "batched": ("bhmk,bhnk->bhmn", (3, 2, 35, 17), (3, 2, 50, 17)),
    "skinny": ("mk,kn->mn", (1001, 40), (40, 5)),
    "short columns": ("aibj,jcid->abcd", (5, 7, 9, 6), (6, 11, 7, 10)),
    "overlapping columns": ("bmk,bkn->bmn", (7, 20, 33), (7, 33, 71)),
    "three channels": ("hk,kwc->hwc", (67, 40), (40, 50, 3)),
    "three channels, apart": ("hk,wkc->whc", (67, 40), (50, 40, 3)),
    "small factor packed": ("mk,nk->mn", (13, 700), (201, 700)),
    "many short axes": ("aibjckdl,lekfjgih->abcdefgh", (3,) * 8, (3,) * 8),
    "short rows, apart": ("akb,kn->abn", (9, 40, 7), (40, 33)),
    "panels packed together": ("mk,kn->mn", (36, 400), (400, 571)),
    "long": ("km,kn->mn", (9001, 13), (9001, 18)),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_with_an_epilogue(name):
    formula, left, right = PRODUCTS[name]
    executable = agrees(
        lambda a, b: jnp.abs(jnp.einsum(formula, a, b)) + 1, floats(*left), floats(*right), threads=3
    )
    assert "in registers" in schedules(executable)


@pytest.mark.parametrize("features", [1, 5])
def test_a_narrow_image_of_many_channels(features):
    agrees(lambda x, w: lax.conv(x, w, (1, 2), "SAME"), floats(3, 70, 2, 5), floats(features, 70, 3, 3))


@pytest.mark.parametrize("layout", [("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW")])
def test_convolutions_and_their_gradients(layout):
    def loss(x, w):
        return (lax.conv_general_dilated(x, w, (2, 1), "SAME", dimension_numbers=layout) ** 2).sum()

    sizes = {"N": 3, "H": 13, "W": 18, "C": 9}, {"H": 3, "W": 2, "I": 9, "O": 20}
    arguments = [floats(*(size[letter] for letter in order)) for size, order in zip(sizes, layout)]
    assert "in registers" in schedules(agrees(jax.grad(loss, (0, 1)), *arguments))


@pytest.mark.parametrize("formula", ["ki,kj->ij", "ik,jk->ij"])
@pytest.mark.parametrize("depth", [70, 9001])
def test_half_of_a_symmetric_product_is_computed(formula, depth):
    x = floats(depth, 83) if formula[0] == "k" else floats(83, depth)
    executable = agrees(lambda x: jnp.einsum(formula, x, x) + jnp.arange(83), x, threads=3)
    assert "upper half" in schedules(executable)


@pytest.mark.parametrize("depth", [64, 77])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])
def test_products_of_narrow_integers(dtype, depth):
    limits = np.iinfo(dtype)
    a, b = (rng.integers(limits.min, limits.max, s, dtype, True) for s in ((30, depth), (depth, 50)))
    a[0], b[:, 0] = limits.min, limits.min
    executable = agrees(lambda a, b: jnp.matmul(a, b, preferred_element_type=jnp.int32), a, b)
    np.testing.assert_array_equal(executable(a, b)[0], a.astype(np.int32) @ b.astype(np.int32))


@pytest.mark.parametrize("rows", [2, 5, 8])
def test_a_few_rows_meet_a_transposed_matrix_where_it_lies(rows):
    executable = agrees(lambda x, w: jnp.tanh(x @ w.T / 20), floats(rows, 301), floats(203, 301))
    assert executable.temporary_bytes < 10_000


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize(("taps", "strides"), [(3, (2, 2)), (4, (2, 3))])
def test_a_transposed_convolution_runs_by_phases_and_keeps_its_nans(taps, strides, padding):
    x, kernel = floats(4, 15, 13, 16), floats(taps, taps, 16, 16)
    x[0, 5, 5, 0] = kernel[0, 1, 2, 3] = np.inf
    module = module_of(lambda x, w: lax.conv_transpose(x, w, strides, padding), x, kernel)
    (wanted,) = hloom.compile(module, backend="reference")(x, kernel)
    np.testing.assert_allclose(hloom.compile(module)(x, kernel)[0], wanted, atol=1e-3)
    assert "in registers" in text_of(module, "loops")


@pytest.mark.parametrize("rows", [7, 50])
@pytest.mark.parametrize(("left", "right"), list(itertools.product([np.int8, np.uint8], repeat=2)))
def test_products_of_bytes_of_either_sign(left, right, rows):
    a, b = (rng.integers(0, 256, shape).astype(t) for shape, t in (((rows, 71), left), ((71, 90), right)))
    a[0], b[:, 0], a[1], b[:, 1] = (
        np.iinfo(left).min,
        np.iinfo(right).min,
        np.iinfo(left).max,
        np.iinfo(right).max,
    )
    executable = agrees(lambda a, b: a.astype(jnp.int32) @ b.astype(jnp.int32) - a[:, :1], a, b)
    assert "in registers" in schedules(executable)


@pytest.mark.parametrize("depth", [64, 77])
@pytest.mark.parametrize("flush", [False, True])
def test_products_of_bf16_keep_infinities_and_unflushed_subnormals(flush, depth):
    a, b = (np.round(floats(*shape) * 3).astype(jnp.bfloat16) for shape in ((30, depth), (depth, 50)))
    a[0], a[1, -1], b[:, 0] = 2.0**-130, np.inf, 2.0**100
    module = module_of(lambda a, b: jnp.matmul(a, b, preferred_element_type=jnp.float32), a, b)
    (product,) = hloom.compile(module, flush_subnormals=flush)(a, b)
    left = a.astype(np.float64)
    left[0] *= not flush
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(product, (left[:, :, None] * b.astype(np.float64)).sum(1))


@pytest.mark.parametrize(("heads", "length"), [(1, 1024), (3, 750)])
def test_attention_never_stores_its_scores(heads, length):
    def attention(q, k, v):
        return jax.nn.softmax(q @ k.swapaxes(1, 2)) @ v

    executable = agrees(attention, *(floats(heads, length, 16) for _ in "qkv"), threads=1)
    assert executable.temporary_bytes < 4 * length * length


@pytest.mark.parametrize(
    ("formula", "left", "right"),
    [
        ("ikb,kjb->ijb", (5, 7, 67), (7, 6, 67)),
        ("kailb,jlakb->jaib", (3, 2, 5, 4, 9), (6, 4, 2, 3, 9)),
        ("qhd,khd->qkh", (50, 4, 20), (70, 4, 20)),
    ],
)
def test_a_batch_that_comes_last(formula, left, right):
    agrees(lambda a, b: jnp.einsum(formula, a, b), floats(*left), floats(*right))


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
@pytest.mark.parametrize("rows", [49, 61, 128])
def test_tiles_of_two_heights_share_the_rows(rows, dtype):
    a, b, c = ((floats(*s) * 30).astype(dtype) for s in ((rows, 700), (700, 592), (rows, 592)))
    wide = np.result_type(dtype, np.int32 if dtype is np.int8 else dtype)
    agrees(lambda a, b, c: jnp.matmul(a, b, preferred_element_type=wide) + c, a, b, c, threads=3)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("depth", [5, 301])
def test_a_product_of_bytes_wraps(dtype, depth):
    a, b = (np.random.default_rng(0).integers(0, 256, (depth, n)).astype(dtype) for n in (50, 33))
    agrees(lambda a, b: a.T @ b, a, b)
