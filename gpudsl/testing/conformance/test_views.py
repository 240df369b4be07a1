"""Slices, transposes, reshapes and broadcasts."""

import itertools

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing.conformance.definitions import assert_same

LAYOUTS = [
    lambda x: x.T,
    lambda x: x.transpose(1, 0, 2)[::-1, :, ::-1],
    lambda x: x[..., 3:-5],
    lambda x: x[1:, ::-2, 1::3].T,
    lambda x: x.reshape(-1)[7::2],
    lambda x: np.broadcast_to(x[:, None, :1, ::-1], (24, 3, 20, 70)),
    lambda x: np.broadcast_to(x[0, 0, 0], (200, 200)),
    lambda x: np.lib.stride_tricks.sliding_window_view(x[0], (3, 4))[::2],
    lambda x: x[:2, :3].T,
]
VIEWS = [
    lambda x: x,
    lambda x: x[1],
    lambda x: x[-1, 2, -3],
    lambda x: x[..., None, 1:],
    lambda x: x[::-1, ::2, ::-3],
    lambda x: x[:, 100:],
    lambda x: x[-100:100, 3:1:-1, 4::5],
    lambda x: x[..., ::2] + x[..., 1::2],
    lambda x: x[..., 1::3] * x[..., 2::3][::-1],
    lambda x: x[..., 3::4],
    lambda x: x.T,
    lambda x: x.mT[1:] * 2,
    lambda x: x.transpose(1, 0, 2).reshape(-1),
    lambda x: x.T.reshape(4, -1)[:, ::-1],
    lambda x: x.reshape(-1)[5:-7].reshape(2, -1, 3).T,
    lambda x: (x + x[0]).reshape(-1, 7),
    lambda x: (x * 2).reshape(6, -1) + x.reshape(6, -1)[0],
    lambda x: x[:, :1] + x[:1, :, :1],
    lambda x: x[0, 0, :, None] - x[1, 1],
    lambda x: x[:, :1].squeeze(),
    lambda x: x[:0].reshape(0, 5).T,
]


@pytest.mark.parametrize("dtype", [gd.int8, gd.float32, gd.float64])
def test_views_are_numpys(call, dtype):
    x = np.arange(3 * 7 * 36).reshape(3, 7, 36).astype(dtype)
    for at, got in enumerate(call(lambda x: [view(x) for view in VIEWS], x)):
        assert_same(got, VIEWS[at](x), f"view {at}")


def test_every_slice_of_a_short_axis(call):
    ends = [None, -7, -5, -1, 0, 2, 5, 7]
    slices = list(itertools.starmap(slice, itertools.product(ends, ends, [None, 2, -1, -3, 9])))
    x = np.arange(5)
    for each, got in zip(slices, call(lambda x: [x[s] for s in slices], x), strict=True):
        assert_same(got, x[each], each)


def test_named_view_functions(call):
    def apply(xp, x):
        wider = xp.expand_dims(x, (0, -1))
        moved = xp.permute_dims(wider, (2, -1, 0, 1))
        return [
            wider,
            moved,
            xp.squeeze(moved, 1),
            xp.matrix_transpose(x),
            xp.transpose(x),
            xp.broadcast_to(x[:1], (2, 4, 3)),
        ]

    x = np.arange(6).reshape(2, 3)
    for got, want in zip(call(lambda x: apply(gd, x), x), apply(np, x), strict=True):
        assert_same(got, want)


@pytest.mark.parametrize("dtype", [gd.uint8, gd.float32, gd.float64])
def test_transposes_around_the_tile_sizes(call, dtype):
    shapes = [(1, 1), (9, 1030), (1030, 9), (31, 33), (32, 64), (65, 127), (128, 128), (257, 263)]
    random = np.random.default_rng(0)
    xs = [random.integers(0, 100, shape).astype(dtype) for shape in [*shapes, (3, 130, 131)]]
    ys = [np.ascontiguousarray(x.mT) for x in xs]
    alone = call(lambda xs: [x.mT for x in xs], xs)
    mixed = call(lambda xs, ys: [x.mT + y[..., ::-1] for x, y in zip(xs, ys, strict=True)], xs, ys)
    for y, first, second in zip(ys, alone, mixed, strict=True):
        assert_same(first, y, y.shape)
        assert_same(second, y + y[..., ::-1], y.shape)


def test_rank_zero_and_high_rank(call):
    assert_same(call(lambda x: (x + 1)[None][0][...], np.array(2, np.float32)), np.float32(3))
    x = np.arange(2**10).reshape((2,) * 10)
    assert_same(call(lambda x: (x.T + x).sum((0, 3, 9)), x), (x.T + x).sum((0, 3, 9)))


def test_arguments_in_any_layout(call):
    base = np.arange(24 * 50 * 70, dtype=np.int32).reshape(24, 50, 70)
    xs = [layout(base) for layout in LAYOUTS]

    def uses(xs):
        return [y for x in xs for y in (x + 1, x.max(axis=0))]

    for got, expected in zip(call(uses, xs), uses(xs), strict=True):
        assert_same(got, expected)
