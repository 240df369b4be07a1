"""Matrix products and other contractions."""

import itertools
from functools import partial

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing.conformance.definitions import DTYPES, FLOATS, assert_same
from gpudsl.testing.conformance.test_reductions import whole_numbers

SHAPES = [
    ((9,), (9,)),
    ((0,), (0,)),
    ((9,), (9, 20)),
    ((20, 9), (9,)),
    ((9,), (2, 9, 20)),
    ((3, 20, 9), (9,)),
    ((3, 1, 9), (9, 20)),
    ((7, 9), (3, 9, 20)),
    ((2, 1, 7, 9), (3, 9, 20)),
    ((500, 3, 3), (500, 3, 3)),
    ((300, 6, 5), (300, 5, 7)),
    ((0, 9), (9, 20)),
    ((7, 0), (0, 20)),
    ((2, 5), (5, 5)),
    ((13, 257), (257, 33)),
    ((5, 255), (255, 271)),
    ((611, 513), (513, 17)),
    ((1300, 40), (40, 530)),
    ((6, 70_001), (70_001, 7)),
    ((2, 6, 5000), (2, 5000, 7)),
    ((65536, 2, 4), (65536, 4, 1)),
]


def each_product(pairs):
    return [a @ b for a, b in pairs]


@pytest.mark.parametrize("dtype", [gd.float32, gd.float64])
def test_matmul_is_numpys(call, dtype):
    pairs = [(whole_numbers(a, dtype, 1), whole_numbers(b, dtype, 2)) for a, b in SHAPES]
    for (a, b), got in zip(pairs, call(each_product, pairs), strict=True):
        assert_same(got, a @ b + 0, (a.shape, b.shape))


# Rows, inner length and columns: whole tiles, one more or less, and no multiple of anything.
TILED = [
    (16, 16, 8),
    (32, 32, 32),
    (64, 64, 64),
    (128, 32, 128),
    (31, 33, 63),
    (65, 15, 33),
    (127, 17, 129),
    (129, 72, 40),
    (50, 300, 70),
]
LAYOUTS = {
    "plain": lambda a, b, bias: a @ b,
    "left transposed": lambda a, b, bias: a.T @ b,
    "right transposed": lambda a, b, bias: a @ b.T,
    "both transposed, with an epilogue": lambda a, b, bias: (a.T @ b.T * 2 + bias).clip(0, None),
}


@pytest.mark.parametrize("dtype", [gd.float16, gd.bfloat16, gd.float32])
def test_products_around_the_tile_sizes(call, dtype):
    given, expected = [], []
    for rows, inner, columns in TILED:
        a, b = whole_numbers((rows, inner), dtype, 1), whole_numbers((inner, columns), dtype, 2)
        bias, a_t, b_t = whole_numbers(columns, dtype, 3), a.T.copy(), b.T.copy()
        given.append([(a, b, bias), (a_t, b, bias), (a, b_t, bias), (a_t, b_t, bias)])
        product = (a.astype(float) @ b.astype(float) + 0).astype(dtype)  # Rounded before the rest.
        finished = (product.astype(float) * 2 + bias.astype(float)).clip(0, None).astype(dtype)
        expected += [product] * 3 + [finished]

    def products(given):
        return [f(*xs) for each in given for f, xs in zip(LAYOUTS.values(), each, strict=True)]

    cases = itertools.product(TILED, LAYOUTS)
    for case, got, want in zip(cases, call(products, given), expected, strict=True):
        assert_same(got, want, case)


@pytest.mark.parametrize("dtype", [gd.float16, gd.bfloat16])
def test_half_products_round_once(call, dtype):
    """Each product needs twice a half's bits, each sum passes float16's range, and all is exact."""
    random = np.random.default_rng(0)
    shapes = [(2, 40, 48), (2, 48, 36)]
    a, b = (random.integers(-255, 256, shape).astype(dtype) for shape in shapes)
    a = (a.astype(float) / 16).astype(dtype)
    a[..., :2], b[..., 0, :], b[..., 1, :] = 512, 256, -256
    assert_same(call(gd.matmul, a, b), (a.astype(float) @ b.astype(float) + 0).astype(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_real_dtypes(call, dtype):
    a, b = whole_numbers((15, 40), dtype, 1), whole_numbers((40, 70), dtype, 2)
    if dtype is gd.bool:
        a, b = a & np.eye(15, 40, dtype=bool), b & ~b[::-1]
    want = (a.astype(float) @ b.astype(float) + 0).astype(dtype) if dtype in FLOATS else a @ b
    assert_same(call(gd.matmul, a, b), want)


def test_dot_is_numpys(call):
    shapes = [((), (3,)), ((5,), (5,)), ((4, 5), (5, 6)), ((2, 4, 5), (3, 5, 6)), ((5,), (3, 5, 6))]
    xs = [
        (np.asarray(whole_numbers(a, gd.int32, 1)), whole_numbers(b, gd.int16, 2))
        for a, b in shapes
    ]
    for (a, b), got in zip(xs, call(lambda xs: [gd.dot(*pair) for pair in xs], xs), strict=True):
        assert_same(got, np.dot(a, b), (a.shape, b.shape))


AROUND = [
    lambda a, b, v: a.T @ b.T,
    lambda a, b, v: (a @ b).T,
    lambda a, b, v: (a[::-1] * 2 + v) @ (b[::-1, ::2] - 1),
    lambda a, b, v: (a @ b + v[:23]).clip(0, None),
    lambda a, b, v: (a @ b > 0) & (a[:, :23] < 0),
    lambda a, b, v: a @ b - (a @ b).max(axis=1, keepdims=True),
    lambda a, b, v: (a - a.sum(axis=1, keepdims=True)) @ b,
    lambda a, b, v: a @ b + b.T @ a.T,
    lambda a, b, v: (a @ b) @ a,
    lambda a, b, v: (a @ b)[3:, ::-2],
    lambda a, b, v: (a @ b)[None] * v[:9, None, None],
    lambda a, b, v: (a @ b).reshape(-1) + 1,
    lambda a, b, v: (a @ b).argmax(axis=0),
    lambda a, b, v: (a * 0 + 1) @ (v[:, None] + b[:1] * 0),
]


def test_work_before_and_after_a_product(call):
    xs = [
        whole_numbers(shape, gd.float32, k) for k, shape in enumerate([(23, 41), (41, 23), (41,)])
    ]
    # Each case has inputs of its own, so that no two share a product.
    results = call(
        lambda every: [f(*xs) for f, xs in zip(AROUND, every, strict=True)], [xs] * len(AROUND)
    )
    for at, got in enumerate(results):
        np.testing.assert_array_equal(got, AROUND[at](*xs), f"case {at}", strict=True)


@pytest.mark.parametrize("inner", [9, 4096])
def test_products_of_broadcast_operands(call, inner):
    def products(xp, pairs):
        full = (8, inner)
        return [xp.broadcast_to(a, full) @ xp.broadcast_to(b, full).T + 0 for a, b in pairs]

    xs = [np.asarray(whole_numbers(x, gd.float32)) for x in [(), (inner,), (8, 1), (8, inner)]]
    pairs = list(itertools.product(xs, repeat=2))
    results = call(partial(products, gd), pairs)
    for (a, b), got, want in zip(pairs, results, products(np, pairs), strict=True):
        assert_same(got, want, (a.shape, b.shape))


@pytest.mark.parametrize("dtype", [gd.float32, gd.float16, gd.bfloat16])
def test_nan_and_infinity_reach_only_their_own_row_and_column(call, dtype):
    pairs, expected = [], []
    for rows, inner, columns in [(7, 9, 19), (70, 41, 67)]:
        a, b = np.ones((rows, inner), dtype), np.ones((inner, columns), dtype)
        a[-1, -1], b[0, -1], b[-1, 0] = np.nan, np.inf, -np.inf
        want = np.full((rows, columns), inner, dtype)
        want[:, -1], want[:, 0], want[-1] = np.inf, -np.inf, np.nan
        pairs.append((a, b))
        expected.append(want)
    for got, want in zip(call(each_product, pairs), expected, strict=True):
        assert_same(got, want)


def test_error_does_not_grow_with_the_inner_length(call):
    term, length = np.float32(1 / 255), 10**6
    got = call(gd.matmul, np.full((6, length), term), np.ones((length, 6), np.float32))
    np.testing.assert_allclose(got, float(term) * length, rtol=64 * np.finfo(np.float32).eps)
