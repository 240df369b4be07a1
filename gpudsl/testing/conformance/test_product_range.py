"""A product overflows or underflows only if its true value does, in whatever order it is taken."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing.conformance.definitions import assert_same
from gpudsl.testing.conformance.subject import flushed

f, inf, nan = np.float32, np.inf, np.nan
WIDE = [gd.float32, gd.float64]


def powers(exponents, dtype, signs=1):
    """Signed powers of two, whose products are exact."""
    with np.errstate(all="ignore"):
        return (signs * np.ldexp(1.0, exponents)).astype(dtype)


def swinging(shape, axis, dtype):
    """Exponents and signs. Along `axis` the running product leaves the range both ways."""
    rng, length = np.random.default_rng(shape), shape[axis]
    steps = np.repeat([1, -1, -1, 1, 0], [length // 4] * 4 + [length % 4])
    exponents = (
        np.moveaxis(np.zeros(shape, int), axis, -1) + steps * np.finfo(dtype).maxexp * 3 // 4
    )
    exponents[..., -1] += rng.integers(-9, 9, exponents.shape[:-1])
    return np.moveaxis(exponents, -1, axis), rng.choice([-1, 1], shape)


def assert_same_but_flushed(subject, got, expected):
    if subject.may_flush(expected.dtype):
        got, expected = flushed(got), flushed(expected)
    assert_same(got, expected)


@pytest.mark.parametrize("dtype", WIDE)
def test_partial_products_may_leave_the_range(subject, dtype):
    cases = [((3, 9), 1), ((2001, 3), 0), ((70_001,), 0)]
    parts = [swinging(shape, axis, dtype) for shape, axis in cases]
    xs = [powers(exponents, dtype, signs) for exponents, signs in parts]
    found = subject(lambda xs: [x.prod(k) for x, (_, k) in zip(xs, cases, strict=True)], xs)
    for got, (exponents, signs), (_, axis) in zip(found, parts, cases, strict=True):
        assert_same(got, powers(exponents.sum(axis), dtype, signs.prod(axis)))


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"), [((2, 2001), 1, gd.float64), ((230, 2), 0, f), ((5001,), 0, f)]
)
def test_a_running_product_comes_back_into_range(subject, shape, axis, dtype):
    exponents, signs = swinging(shape, axis, dtype)
    got = subject(lambda x: x.cumprod(axis), powers(exponents, dtype, signs))
    expected = powers(exponents.cumsum(axis), dtype, signs.cumprod(axis))
    assert_same_but_flushed(subject, got, expected)


def test_several_axes_and_inexact_factors(subject):
    logs = np.random.default_rng(0).uniform(-60, 60, (2, 3, 150))
    x = np.exp(np.concatenate([logs, -logs[::-1]], 2)).astype(f)
    drifting = np.repeat(f([1.41, 1 / 1.41]), 3000)  # Their mantissas alone would overflow.
    got = subject(lambda x, y: (x.prod((0, 2)), x.prod(), y.prod()), x, drifting)
    logs = np.log(x.astype(float))
    sums = logs.sum((0, 2)), logs.sum(), np.log(drifting.astype(float)).sum()
    for found, total, count in zip(got, sums, (600, 1800, 6000), strict=True):
        np.testing.assert_allclose(found, np.exp(total), rtol=count * 2.0**-24)


@pytest.mark.parametrize("dtype", WIDE)
def test_special_values_and_the_ends_of_the_range(subject, dtype):
    info = np.finfo(dtype)
    big, small, least = 2.0 ** (info.maxexp - 1), float(info.tiny), float(info.smallest_subnormal)
    rows = [
        ([big, big, -0.0, big], -0.0),
        ([small, small, -inf, small], -inf),
        ([0, big, inf, 1], nan),
        ([big, big, nan, 0], nan),
        ([info.max, big, 0.5, small], info.max),
        ([big, big, -small, 1], -inf),
        ([small, small, -small, big], -0.0),
        ([small, small, big, 0.5], small),
    ]
    if not subject.may_flush(dtype):
        rows += [([3 * least, least, big, big], 3 * (least * big) ** 2)]
        rows += [([small, 3 * least, big, 0.5], 3 * least)]
    x, expected = (np.array(column, dtype) for column in zip(*rows, strict=True))
    places = np.arange(len(x)).repeat(3)

    def products(x, places):
        return x.prod(1), x.cumprod(1)[:, -1], x[:, 0].at[places].multiply(x[:, 1:].reshape(-1))

    for got in subject(products, x, places):
        assert_same(got, expected)


def test_half_types(subject):
    xs = [np.tile([2.0**15, 2.0**-15], 32).astype(dtype) for dtype in (gd.float16, gd.bfloat16)]

    def products(x):
        return x.prod(), x.at[gd.zeros(4, dtype=gd.int32)].multiply(x[gd.asarray([0, 0, 1, 1])])

    found = subject(lambda xs: [products(x) for x in xs], xs)
    for (total, updated), x in zip(found, xs, strict=True):
        assert_same(total, x.dtype.type(1))
        assert_same(updated, x)


def test_updates_that_multiply(subject):
    exponents, signs = swinging((80, 3, 2), 0, f)
    places = np.tile([3, 0, -3], 80)
    x = np.arange(1, 11, dtype=f).reshape(5, 2)
    updates = powers(exponents, f, signs).reshape(-1, 2)
    got = subject(lambda x, at, y: x.at[at].multiply(y), x, places, updates)
    x[places[:3]] *= powers(exponents.sum(0), f, signs.prod(0))
    assert_same(got, x)
