"""Sums, means, extrema and their positions, over any axes."""

import itertools
import math
from functools import partial

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing.conformance.definitions import (
    DTYPES,
    FLOATS,
    INTEGERS,
    WIDTHS,
    assert_same,
    numbers,
)
from gpudsl.testing.conformance.subject import refused

NAMES = ["sum", "min", "max", "argmin", "argmax"]
f, inf, nan = np.float32, np.inf, np.nan


def whole_numbers(shape, dtype, seed=0):
    """Data whose sums are exact in any order, and which has many ties."""
    return np.random.default_rng(seed).integers(-5 * (dtype is not gd.bool), 6, shape).astype(dtype)


def numpy_reduction(name, x, axes, keepdims=False):
    if not name.startswith("arg") or not isinstance(axes, tuple):
        return np.asarray(getattr(np, name)(x, axes, keepdims=keepdims))
    moved = np.moveaxis(x, sorted(axes), range(-len(axes), 0))
    found = getattr(np, name)(moved.reshape(*moved.shape[: x.ndim - len(axes)], -1), -1)
    return np.expand_dims(found, axes) if keepdims else np.asarray(found)


def quotient(count, total):
    return (total.astype(np.promote_types(f, total.dtype)) / count).astype(total.dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_real_dtypes(call, dtype):
    x = whole_numbers((19, 37), dtype)
    cases = list(itertools.product(NAMES, [0, -1]))
    # A mean of integers is float64 unless it is given another type.
    mean_type = dtype if dtype in FLOATS else gd.float64 if call.has_float64 else f
    given = None if dtype in FLOATS or call.has_float64 else f
    terms = x % 8 if given and x.dtype.kind == "u" else x  # Float32 would round the sums.
    results, means = call(
        lambda x, terms: (
            [getattr(gd, name)(x, axis) for name, axis in cases],
            [gd.mean(terms, axis, given) for axis in (0, 1)],
        ),
        x,
        terms,
    )
    for (name, axis), got in zip(cases, results, strict=True):
        if dtype in FLOATS:
            want = numpy_reduction(name, x.astype(np.result_type(f, x.dtype)), axis)
            want = want if name.startswith("arg") else want.astype(dtype)
        else:
            want = numpy_reduction(name, x, axis)
        assert_same(got, want, (name, axis))
    for axis, got in enumerate(means):
        total = terms.astype(np.promote_types(f, mean_type)).sum(axis)
        rule = partial(quotient, x.shape[axis])
        call.assert_follows(got, rule, total.astype(mean_type), name="divide")
    if given:
        with refused():
            call(gd.mean, x)


@pytest.mark.parametrize("shape", [(), (1,), (2, 3, 4), (5, 1, 70), (33, 9, 3)])
def test_any_axes(call, shape):
    x = whole_numbers(shape, f)
    subsets = [each for n in range(x.ndim + 1) for each in itertools.combinations(range(x.ndim), n)]
    cases = [(name, axes, len(axes or ()) % 2 == 0) for name in NAMES for axes in [None, *subsets]]
    results = call(
        lambda x: [getattr(x, name)(axes, keepdims=keep) for name, axes, keep in cases], x
    )
    for case, got in zip(cases, results, strict=True):
        assert_same(got, numpy_reduction(case[0], x, *case[1:]), case)


LARGE = [
    ((300_007,), 0),
    ((3, 200_001), 1),
    ((200_001, 3), 0),
    ((1001, 700), 0),
    ((2, 500, 400), (0, 1, 2)),
    ((700, 5, 90), (0, 2)),
]


@pytest.mark.parametrize(("shape", "axes"), LARGE)
def test_large_reductions(call, shape, axes):
    x = whole_numbers(shape, f)
    x.flat[[x.size // 2 + 1, x.size - 1]] = -9
    x.flat[-2] = 9
    for name, got in zip(
        NAMES, call(lambda x: [getattr(x, n)(axes) for n in NAMES], x), strict=True
    ):
        assert_same(got, numpy_reduction(name, x, axes), name)


def check_each(call, cases):
    results = call(lambda cases: [[getattr(x, n)(k) for n in NAMES] for x, k in cases], cases)
    for (x, axis), found in zip(cases, results, strict=True):
        for name, got in zip(NAMES, found, strict=True):
            assert_same(got, numpy_reduction(name, x, axis), (name, x.shape, axis))


def test_every_length_around_the_widths(call):
    # All are negative, so that a spare lane's zero would win.
    check_each(call, [(whole_numbers(n, f, n) - 9, None) for n in [*range(1, 36), *WIDTHS, 4100]])


@pytest.mark.parametrize("axis", [0, 1])
def test_rows_and_columns_around_the_widths(call, axis):
    shapes = [(9, 31), (8, 32), (7, 33), (257, 5), (33, 255), (32, 256), (31, 257), (3, 1025)]
    check_each(call, [(whole_numbers(shape, f) - 9, axis) for shape in shapes])


@pytest.mark.parametrize("length", [3, 21, 300, 150_001])
@pytest.mark.parametrize("dtype", [gd.float32, gd.float64])
def test_nan_wins_zeros_are_ordered_and_the_first_is_found(call, length, dtype):
    x, middle = np.zeros((7, length), dtype), length // 2
    x[0, [0, middle, -1]] = inf, nan, -nan
    x[1, middle] = -0.0
    x[2], x[2, middle] = -0.0, 0.0
    x[3], x[4] = inf, -inf
    x[5, [middle, -1]] = np.finfo(dtype).smallest_subnormal * np.array([1, -1])
    x[6, [middle, -1]] = inf, -inf
    tiny = x[5, middle]
    expected = {
        "sum": [nan, 0.0, 0.0, inf, -inf, 0.0, nan],
        "min": [nan, -0.0, -0.0, inf, -inf, -tiny, -inf],
        "max": [nan, 0.0, 0.0, inf, -inf, tiny, inf],
        "argmin": [middle, 0, 0, 0, 0, length - 1, length - 1],
        "argmax": [middle, 0, 0, 0, 0, middle, middle],
    }
    if_flushed = {"sum": 0.0, "min": -0.0, "max": 0.0, "argmin": 0, "argmax": 0}  # Row 5.
    cases = [(x, 1), (x.T.copy(), 0)]
    for results in call(lambda xs: [{n: getattr(x, n)(k) for n in NAMES} for x, k in xs], cases):
        for name, values in expected.items():
            want = np.array(values, np.int64 if "arg" in name else dtype)
            if call.flushes and dtype is f and results[name][5] != want[5]:
                want[5] = if_flushed[name]
            assert_same(results[name], want, name)


def test_empty_axes(call):
    x = np.zeros((0, 3), f)
    total, mean, none, product = call(lambda x: (x.sum(0), x.mean(0), x.max(1), x.T @ x), x)
    assert_same(total, f([0, 0, 0]))
    assert_same(mean, f([nan] * 3))
    assert_same(none, f([]))
    assert_same(product, np.zeros((3, 3), f))
    for name in NAMES[1:]:
        with pytest.raises(gd.InvalidShape, match="empty axis"):
            call(lambda x, name: getattr(x, name)(0), x, name)


@pytest.mark.parametrize("dtype", [gd.float32, gd.float64])
@pytest.mark.parametrize(
    ("shape", "axis"), [((10**6,), 0), ((10**6, 2), 0), ((40, 50_000), 1), ((4000, 1500), 0)]
)
def test_error_does_not_grow_with_length(call, shape, axis, dtype):
    term = dtype(1 / 255)
    exact = math.fsum([float(term)] * shape[axis])
    got = call(lambda x: x.sum(axis), np.full(shape, term))
    assert np.max(np.abs(got.astype(np.float64) - exact)) <= 8 * np.finfo(dtype).eps * exact


def test_accumulator_types(call):
    half, byte = np.ones((3000, 2), np.float16), np.full(1000, 200, np.uint8)
    dtypes = [None, *INTEGERS[:2], gd.bool, gd.float32]

    def work(half, byte, large):
        brain = half.astype(gd.bfloat16)
        sums = [byte.sum(dtype=each) for each in dtypes]
        return half.sum(0), (half * 100).mean(), brain.T @ brain, large.sum(), sums

    columns, mean, product, wrapped, sums = call(work, half, byte, np.int64([2**62] * 3))
    assert_same(columns, np.float16([3000, 3000]))
    assert_same(mean, np.float16(100))
    assert_same(product, np.full((2, 2), 3000).astype(gd.bfloat16))
    assert numbers(wrapped) == [-(2**62)]
    for dtype, got in zip(dtypes, sums, strict=True):
        assert_same(got, byte.sum(dtype=dtype), dtype)


def test_a_mean_in_an_integer_type_truncates(call):
    x, dtypes = whole_numbers((40, 3), gd.int32) * 19, [gd.int8, gd.uint16, gd.int32]
    got = call(lambda x: [x.mean(1, each) for each in dtypes], x)
    for dtype, each in zip(dtypes, got, strict=True):
        assert_same(each, x.mean(1, dtype))
    call.assert_float64(lambda x: x.mean(1, gd.int64), [x], x.mean(1, np.int64))


@pytest.mark.parametrize("shape", [(9, 9, 2), (100, 33, 50)])
def test_differences_within_part_of_a_reduction(call, shape):
    def differences(x):
        sums = x.sum(-1)
        return sums[0, 1:] - sums[0, :-1]

    x = whole_numbers(shape, f)
    assert_same(call(differences, x), differences(x))


def test_many_large_row_buffers_in_one_expression(call):
    def peaks(xp, x):
        e = xp.exp(x - x.max(1, keepdims=True))
        return (e / e.sum(1, keepdims=True)).max(1).sum(1)

    xs = [whole_numbers((32, 2000, 64 + k), gd.float32, k) for k in range(5)]
    want = sum(peaks(np, x.astype(np.float64)) for x in xs)
    np.testing.assert_allclose(call(lambda xs: sum(peaks(gd, x) for x in xs), xs), want, rtol=1e-6)


def test_a_sum_has_the_same_bits_wherever_it_is_used(call):
    def is_largest(x):
        sums = x.sum(axis=1)
        return (sums == sums.max()).sum(), sums - sums[::-1][::-1]

    count, differences = call(is_largest, np.random.default_rng(0).standard_normal((50, 999), f))
    assert count == 1
    assert not differences.any()


def test_sums_of_narrow_extremes_on_both_sides_of_each_counters_limit(call):
    cases = [(True, bool, 255), (True, bool, 65535), (255, np.uint8, 257), (-128, np.int8, 256)]
    cases += [(-32768, np.int16, 65536), (65535, np.uint16, 65537)]
    xs = [
        np.full((n + more, 260 if n < 300 else 2), x, dtype)
        for x, dtype, n in cases
        for more in (0, 1)
    ]

    def sums(xs):
        return [x.sum(axis=0) for x in xs] + [xs[1].sum(), xs[3].sum(dtype=np.int16)]

    for got, expected in zip(call(sums, xs), sums(xs), strict=True):
        assert_same(got, expected)
