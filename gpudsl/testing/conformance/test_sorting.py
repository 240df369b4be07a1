"""Sorting and searching, against Python's stable sort."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing.conformance.definitions import FLOATS, assert_same, numbers, special_values
from gpudsl.testing.conformance.subject import flushed

f = np.float32
KINDS = [gd.bool, gd.int8, gd.int64, gd.uint64, *FLOATS]
LENGTHS = [*(width + by for width in (8, 16, 32, 64, 256, 512) for by in (-1, 0, 1)), 1, 2, 5003]


def drawn(subject, shape, dtype, seed=0):
    """Special values, each many times over, with NaNs of both signs."""
    values = special_values(dtype)
    values = np.concat([values, -values]) if dtype in FLOATS else values
    x = np.random.default_rng(seed).choice(values, shape)
    return flushed(x) if subject.flushes else x


def order(x, sign=1, nan_last=True):
    """The argsort of each row, by Python's sort, which is stable."""

    def positions(row):
        keys = [(nan_last, 0) if v != v else (not nan_last, sign * v) for v in numbers(row)]
        return sorted(range(len(keys)), key=keys.__getitem__)

    return np.array([positions(row) for row in x], np.int64)


@pytest.mark.parametrize("dtype", KINDS)
def test_each_kind_of_dtype(subject, dtype):
    def work(x):
        return [
            (gd.sort(x), gd.argsort(x)),
            (gd.sort(x, descending=True), gd.argsort(x, descending=True)),
            gd.top_k(x, 20),
            gd.top_k(x, 1),
        ]

    x = drawn(subject, (3, 61), dtype)
    largest = order(x, -1, nan_last=False)
    orders = [order(x), order(x, -1), largest[:, :20], largest[:, :1]]
    for at, ((values, indices), want) in enumerate(zip(subject(work, x), orders, strict=True)):
        assert_same(indices, want, at)
        assert_same(values, np.take_along_axis(x, want, 1), at)


def test_lengths_around_the_widths(subject):
    xs = [drawn(subject, (1, n), f, n) for n in LENGTHS]
    results = subject(lambda xs: list(map(gd.argsort, xs)), xs)
    for x, got in zip(xs, results, strict=True):
        assert_same(got, order(x), x.shape)


def test_any_axis(subject):
    def work(x):
        return gd.sort(x, 0), gd.sort(x, 1), gd.top_k(x, 3, axis=1), gd.top_k(x, 0), gd.sort(x[:0])

    x = np.random.default_rng(0).integers(-9, 9, (33, 9, 17), np.int32)
    first, second, best, none, empty = subject(work, x)
    assert_same(first, np.sort(x, 0))
    assert_same(second, np.sort(x, 1))
    assert_same(best.values, np.sort(x, 1)[:, :-4:-1])
    assert_same(best.indices, np.argsort(-x, 1, stable=True)[:, :3])
    assert_same(none.values, x[..., :0])
    assert_same(empty, x[:0])


@pytest.mark.parametrize("dtype", [gd.uint64, gd.bfloat16, gd.float32])
def test_searching(subject, dtype):
    def search(xp, table, keys):
        return [xp.searchsorted(table, keys, side) for side in ("left", "right")]

    table, keys = drawn(subject, (1, 77), dtype), drawn(subject, 300, dtype, 1)
    table = table[0, order(table)[0]]
    comparable = [x.astype(f) if dtype is gd.bfloat16 else x for x in (table, keys)]
    found = subject(lambda *xs: search(gd, *xs), table, keys)
    for got, want in zip(found, search(np, *comparable), strict=True):
        assert_same(got, want)


def test_a_python_float_is_searched_for_exactly_with_no_float64(subject):
    def search(xp, table, key):
        return [xp.searchsorted(table, each, "right") for each in (key, 0.7, np.nan)]

    table = f([0.1, 0.7, 0.7, np.nan])
    assert subject(lambda *xs: search(gd, *xs), table, 0.1) == search(np, table, 0.1) == [0, 3, 4]


def test_integers_and_float32_are_compared_exactly_with_no_float64(subject):
    def search(xp, *xs):
        return [
            xp.searchsorted(*pair, side) for pair in (xs, xs[::-1]) for side in ("left", "right")
        ]

    floats = f([-np.inf, -(2**31), -0.5, 0, 2**24, 2**24 + 2, 2**31, np.nan])
    whole = np.int32([-(2**31), 1 - 2**31, 0, 2**24, 2**24 + 1, 2**24 + 3, 2**31 - 1])
    found = subject(lambda *xs: search(gd, *xs), floats, whole)
    for got, want in zip(found, search(np, floats, whole), strict=True):
        assert_same(got, want)


def test_a_bad_sorter_is_a_failure(subject):
    with pytest.raises(gd.InvalidArgument, match="index 7 is out of range for axis 0 of length 3"):
        subject(lambda x, sorter: gd.searchsorted(x, x, sorter=sorter), f([1, 2, 3]), [0, 7, 2])
