"""exp, log, tanh and pow against mpmath."""

import math
from fractions import Fraction
from functools import cache
from itertools import compress

import ml_dtypes
import mpmath
import numpy as np
import pytest

import gpudsl as gd
from tests.definitions import FLOATS, assert_same, last_place, numbers, random_bits, same_bits
from tests.subject import flushed, is_subnormal, value

TRUE = {"exp": mpmath.exp, "log": mpmath.log, "tanh": mpmath.tanh, "pow": mpmath.power}


def arguments(name, dtype, count):
    """Finite arguments with finite results, over the whole range and around 0 and 1."""
    random, form = np.random.default_rng(0), ml_dtypes.finfo(dtype)
    lowest, highest = math.log(float(form.smallest_subnormal)), 0.99 * math.log(float(form.max))
    anywhere = np.array(numbers(random_bits(dtype, count)))
    near_one = 1 + random.uniform(-0.4, 0.5, count) * 2.0 ** -random.integers(0, form.nmant, count)
    x = np.concatenate(
        [anywhere, near_one, random.uniform(-2, 2, count), random.uniform(lowest, highest, count)]
    )
    x = x[np.isfinite(x)].astype(dtype).astype(np.float64)
    if name in ("exp", "tanh"):
        return [x[(x < highest) & (x > 2 * lowest) | (name == "tanh")].astype(dtype)]
    x = abs(x[(x != 0) & (abs(x) != 1)])
    y = np.clip(
        random.uniform(lowest, highest, len(x)) / np.log(x), -float(form.max), float(form.max)
    )
    return [x.astype(dtype)] if name == "log" else [x.astype(dtype), y.astype(dtype)]


@cache
def cases(name, dtype, count=500):
    xs = arguments(name, dtype, count)
    with mpmath.workprec(120):
        exact = [TRUE[name](*map(mpmath.mpf, each)) for each in zip(*map(numbers, xs), strict=True)]
    return xs, [Fraction(*mpmath.libmp.to_rational(each._mpf_)) for each in exact]


def worst_ulps(got, exact, dtype):
    pairs = zip(numbers(got), exact, strict=True)
    return float(max(abs(Fraction(a) - b) / last_place(b, dtype) for a, b in pairs))


def explained_by_flushing(name, got, xs):
    """The elements that are what a flushed operand or a flushed result gives."""
    oracle = gd.jit(getattr(gd, name), on="cpu")
    plain, from_zeros = value(oracle(*xs)), value(oracle(*map(flushed, xs)))
    by_operand = np.any(list(map(is_subnormal, xs)), axis=0) & same_bits(got, from_zeros)
    return by_operand | is_subnormal(plain) & same_bits(got, flushed(plain))


@pytest.mark.parametrize("dtype", FLOATS)
def test_within_four_ulp(call, dtype):
    given = {name: cases(name, dtype)[0] for name in TRUE}
    results = call(lambda given: {name: getattr(gd, name)(*given[name]) for name in TRUE}, given)
    for name, got in results.items():
        xs, exact = cases(name, dtype)
        assert got.dtype == dtype
        if call.flushes:
            judged = ~explained_by_flushing(name, got, xs)
            got, exact = got[judged], list(compress(exact, judged))
        assert worst_ulps(got, exact, dtype) <= 4, name


@pytest.mark.parametrize("name", TRUE)
def test_the_oracle_rounds_float32_once(name):
    xs, exact = cases(name, gd.float32)
    assert worst_ulps(gd.jit(getattr(gd, name), on="cpu")(*xs).unwrap(), exact, gd.float32) < 0.501


inf, nan = math.inf, math.nan
C99 = {
    "exp": [(0.0, 1), (-0.0, 1), (inf, inf), (-inf, 0.0), (nan, nan), (800, inf), (-800, 0.0)],
    "log": [(0.0, -inf), (-0.0, -inf), (1, 0.0), (inf, inf), (-inf, nan), (-1, nan), (nan, nan)],
    "tanh": [(0.0, 0.0), (-0.0, -0.0), (inf, 1), (-inf, -1), (nan, nan), (50, 1), (-60000, -1)],
    "pow": [
        *[(x, zero, 1) for x in (nan, inf, 0.0, -2) for zero in (0.0, -0.0)],
        *[(1, y, 1) for y in (nan, inf, -inf, 0.5)],
        *[(-1, inf, 1), (-1, -inf, 1), (-1, nan, nan), (-1, 0.5, nan), (-1, 3, -1), (-1, 2048, 1)],
        *[(0.0, -3, inf), (-0.0, -3, -inf), (-0.0, -2, inf), (-0.0, -0.5, inf), (-0.0, -inf, inf)],
        *[(0.0, 3, 0.0), (-0.0, 3, -0.0), (-0.0, 2, 0.0), (-0.0, 0.5, 0.0), (0.0, inf, 0.0)],
        *[(0.5, -inf, inf), (2, -inf, 0.0), (-0.5, inf, 0.0), (-2, inf, inf), (nan, 1, nan)],
        *[(-inf, -3, -0.0), (-inf, -2, 0.0), (-inf, 3, -inf), (-inf, 0.5, inf), (inf, -1, 0.0)],
        *[(-2, 0.5, nan), (-2, 3, -8), (2, nan, nan), (2, 2000, inf), (2, -2000, 0.0)],
    ],
}


@pytest.mark.parametrize("dtype", FLOATS)
def test_special_values_are_c99s(call, dtype):
    tables = {name: list(np.array(rows, np.float64).T.astype(dtype)) for name, rows in C99.items()}
    got, roots = call(
        lambda tables, x: ({name: getattr(gd, name)(*tables[name][:-1]) for name in C99}, x**0.5),
        tables,
        np.array([-0.0, -inf, 4]).astype(dtype),
    )
    for name in C99:
        assert_same(got[name], tables[name][-1], name)
    assert_same(roots, np.array([0, inf, 2]).astype(dtype))


@pytest.mark.parametrize("dtype", [gd.float32, gd.float64])
def test_powers_that_floats_can_hold_are_exact(call, dtype):
    rows = [(b, e, b**e) for b in range(2, 200) for e in range(1, 24) if b**e < 2**24]
    base, exponent, expected = np.array(rows, dtype).T
    assert_same(call(gd.pow, base, exponent), expected)
