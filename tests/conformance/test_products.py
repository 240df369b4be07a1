import itertools
from functools import partial

import numpy as np
import pytest

import gpudsl as gd
from tests.conformance.test_reductions import whole_numbers
from tests.definitions import DTYPES, FLOATS, assert_same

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


@pytest.mark.parametrize("dtype", [gd.float32, gd.float64])
def test_matmul_is_numpys(call, dtype):
    for left, right in SHAPES:
        a, b = whole_numbers(left, dtype, 1), whole_numbers(right, dtype, 2)
        assert_same(call(gd.matmul, a, b), a @ b + 0, (left, right))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(call, dtype):
    a, b = whole_numbers((15, 40), dtype, 1), whole_numbers((40, 70), dtype, 2)
    if dtype is gd.bool:
        a, b = a & np.eye(15, 40, dtype=bool), b & ~b[::-1]
    want = (a.astype(float) @ b.astype(float) + 0).astype(dtype) if dtype in FLOATS else a @ b
    assert_same(call(gd.matmul, a, b), want)


@pytest.mark.parametrize(
    ("left", "right"),
    [((), (3,)), ((5,), (5,)), ((4, 5), (5, 6)), ((2, 4, 5), (3, 5, 6)), ((5,), (3, 5, 6))],
)
def test_dot_is_numpys(call, left, right):
    a, b = whole_numbers(left, gd.int32, 1), whole_numbers(right, gd.int16, 2)
    assert_same(call(gd.dot, np.asarray(a), b), np.dot(a, b))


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


@pytest.mark.parametrize("at", range(len(AROUND)))
def test_work_before_and_after_a_product(call, at):
    xs = [
        whole_numbers(shape, gd.float32, k) for k, shape in enumerate([(23, 41), (41, 23), (41,)])
    ]
    got, want = call(AROUND[at], *xs), AROUND[at](*xs)
    assert got.dtype == want.dtype
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("inner", [9, 4096])
def test_products_of_broadcast_operands(call, inner):
    shapes = [(), (inner,), (8, 1), (8, inner)]
    for left, right in itertools.product(shapes, repeat=2):
        a, b = (np.asarray(whole_numbers(each, gd.float32)) for each in (left, right))

        def product(xp, a, b):
            return xp.broadcast_to(a, (8, inner)) @ xp.broadcast_to(b, (8, inner)).T + 0

        assert_same(call(partial(product, gd), a, b), product(np, a, b), (left, right))


def test_nan_and_infinity_reach_only_their_own_row_and_column(call):
    a, b = np.ones((7, 9), np.float32), np.ones((9, 19), np.float32)
    a[6, 8], b[0, 18] = np.nan, np.inf
    want = np.full((7, 19), 9, np.float32)
    want[:, 18], want[6] = np.inf, np.nan
    assert_same(call(gd.matmul, a, b), want)


def test_error_does_not_grow_with_the_inner_length(call):
    term, length = np.float32(1 / 255), 10**6
    got = call(gd.matmul, np.full((6, length), term), np.ones((length, 6), np.float32))
    np.testing.assert_allclose(got, float(term) * length, rtol=64 * np.finfo(np.float32).eps)
