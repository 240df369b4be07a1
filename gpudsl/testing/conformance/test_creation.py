"""Ranges, filled tensors and triangles: the functions that make a tensor from numbers."""

from fractions import Fraction

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing.conformance.definitions import assert_same, convert

f = np.float32
# Each is a start, a stop and a number of terms.
SPANS = [
    (0, 1, 1001),
    (-1, 1, 21),
    (0.1, -700.3, 513),
    (1e-30, 1e30, 33),
    (-3e38, 3e38, 255),
    (1e-30, 3e-30, 17),
    (2**24 - 5, 2**24 + 27, 33),
    (5, 5, 3),
]


def rounded(start, step, count, dtype):
    terms = (Fraction(start) + k * Fraction(step) for k in range(count))
    return np.array([convert(each, dtype) for each in terms]).astype(dtype)


def test_float32_ranges_are_correctly_rounded(subject):
    steps = [(0, 100, 0.1), (1e6, 1e6 + 9, 0.03), (7.5, -2, -1 / 3), (3, 9000, 7), (0, 4e30, 1e29)]
    spaced, stepped = subject(
        lambda: (
            [gd.linspace(*each, dtype=f) for each in SPANS],
            [gd.arange(*each, dtype=f) for each in steps],
        )
    )
    for (start, stop, count), got in zip(SPANS, spaced, strict=True):
        step = (Fraction(stop) - Fraction(start)) / (count - 1)
        assert_same(got, rounded(start, step, count, f), (start, stop))
    for (start, stop, step), got in zip(steps, stepped, strict=True):
        assert_same(got, rounded(start, step, len(np.arange(start, stop, step)), f), (start, stop))


def test_a_range_is_exact_beyond_float32s_integers(subject):
    count, far = 2**25 + 1, slice(-300, None)
    got = subject(lambda: gd.linspace(-1, 2, count, dtype=f)[far])
    assert_same(got, (np.arange(count - 300, count) * 3 / 2**25 - 1).astype(f))


@pytest.mark.parametrize("dtype", [gd.float16, gd.bfloat16, gd.int16])
def test_other_narrow_ranges(subject, dtype):
    got = subject(lambda: gd.linspace(-29, 3000, 234, dtype=dtype))
    assert_same(got, rounded(-29, 13, 234, dtype))


def test_integer_terms_are_exact_floors(subject):
    got = subject(lambda: gd.linspace(0, 10**7 + 1, 10**7 + 1, dtype=gd.int32)[-9:])
    assert_same(got, np.int32([*range(10**7 - 8, 10**7), 10**7 + 1]))


def test_a_jit_float_fills_and_spans_with_no_float64(subject):
    def make(x, value):
        return gd.full_like(x, value), gd.linspace(-1, value, 301, dtype=f), gd.linspace(x[0], 1, 3)

    filled, spaced, short = subject(make, f([0, 0]), 2.7)
    assert_same(filled, f([2.7, 2.7]))
    assert_same(spaced[[0, -1]], f([-1, 2.7]))
    assert np.abs(spaced - np.linspace(-1, 2.7, 301)).max() <= 2 * np.spacing(f(2.7))
    assert_same(short, f([0, 0.5, 1]))


def test_triangles(subject):
    def make(xp, x):
        return xp.tril(x, -1), xp.triu(x, 30).sum(1), xp.eye(33, 65, 31, f) + x[0]

    x = np.arange(2 * 33 * 65, dtype=f).reshape(2, 33, 65)
    for got, want in zip(subject(lambda x: make(gd, x), x), make(np, x), strict=True):
        assert_same(got, want)
