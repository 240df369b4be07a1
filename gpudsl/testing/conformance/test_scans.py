"""Cumulative sums and products, and the statistics built on reductions."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing.conformance.definitions import FLOATS, assert_same, random_bits

f, inf, nan = np.float32, np.inf, np.nan
KINDS = [gd.bool, gd.int8, gd.uint64, *FLOATS]
LENGTHS = [*(width + by for width in (8, 16, 32, 64, 256, 512) for by in (-1, 0, 1)), 1, 5003]


def terms(shape, dtype, seed=0):
    """Floats whose sums and products are exact in any order, or any other values."""
    if dtype not in FLOATS:
        bits = random_bits(dtype, np.prod(shape), seed).reshape(shape)
        return bits if dtype is gd.bool else bits | 1  # An even factor soon makes it all zeros.
    return np.random.default_rng(seed).choice([-1, 1], shape).astype(dtype)


def folds(xp, x, axis):
    return [xp.cumsum(x, axis, x.dtype), xp.cumprod(x, axis, x.dtype), xp.prod(x, axis, x.dtype)]


def expected(x, axis):
    wide = x.astype(np.float64) if x.dtype.type in FLOATS else x
    with np.errstate(all="ignore"):
        return [np.asarray(each).astype(x.dtype) for each in folds(np, wide, axis)]


def check(subject, cases):
    results = subject(lambda cases: [folds(gd, x, axis) for x, axis in cases], cases)
    for (x, axis), found in zip(cases, results, strict=True):
        for at, (got, want) in enumerate(zip(found, expected(x, axis), strict=True)):
            assert_same(got, want, (x.shape, axis, at))


@pytest.mark.parametrize("dtype", KINDS)
def test_each_kind_of_dtype(subject, dtype):
    check(subject, [(terms((5, 300), dtype), 1)])


def test_lengths_around_the_widths(subject):
    check(subject, [(terms(n, gd.int32, n), 0) for n in LENGTHS])


def test_any_axis(subject):
    x = terms((33, 9, 65), f)
    check(subject, [(x, 0), (x, 1), (terms((2500, 3), f), 0), (x[:0], 1), (x[:, :0], 1)])


def test_special_values_reach_only_what_follows_them(subject):
    x = terms((6, 300), f)
    x[0, 70], x[1, 256], x[2, 31], x[3, [8, 290]], x[4, [64, 65]] = (
        nan,
        inf,
        -0.0,
        (inf, -inf),
        (0, inf),
    )
    x[5, :200] = -0.0
    got = subject(lambda x: folds(gd, x, 1), x)
    for found, want in zip(got, expected(x, 1), strict=True):
        assert_same(found, want)


def test_half_types_run_in_float32(subject):
    xs = np.ones(3000, np.float16), np.float16([60000, 60000, 2**-16])
    sums, product = subject(lambda x, y: (gd.cumsum(x), gd.prod(y)), *xs)
    assert_same(sums, np.arange(1, 3001).astype(np.float16))
    assert_same(product, np.float16(60000**2 / 2**16))


@pytest.mark.parametrize(("shape", "axis"), [((10**6,), 0), ((100_000, 3), 0), ((20, 50_000), 1)])
def test_error_does_not_grow_with_length(subject, shape, axis):
    x = np.full(shape, f(1 / 255))
    exact, bound = np.cumsum(x, axis, np.float64), 16 * np.finfo(f).eps
    assert np.abs(np.cumsum(x, axis) / exact - 1).max() > 4 * bound  # A serial sum would fail.
    assert np.abs(subject(lambda x: gd.cumsum(x, axis), x) / exact - 1).max() <= bound


def test_all_and_any_see_one_element(subject):
    xs = [np.zeros((3, n), f) for n in (33, 513)]
    for x in xs:
        x[0, -1], x[1, 16], x[2, 0] = nan, -2, -0.0
    results = subject(
        lambda xs: [(x.any(1), (x == 0).all(1), gd.count_nonzero(x, 1)) for x in xs], xs
    )
    for found in results:
        assert [each.tolist() for each in found] == [[1, 1, 0], [0, 0, 1], [1, 1, 0]]


def test_a_variance_survives_a_large_mean(subject):
    x = (np.random.default_rng(0).standard_normal((5, 3001)) + 1000).astype(f)
    half = np.float16([[-300, 300] * 200])  # Its variance is too large for float16.
    variance, spread = subject(
        lambda x, half, lost: (x.var(1, ddof=lost), half.std()), x, half, 1.0
    )
    np.testing.assert_allclose(variance, x.astype(np.float64).var(1, ddof=1), rtol=1e-6)
    assert_same(spread, np.float16(300))
