"""The functions that round, against mpmath, and every function of every dtype and size."""

import itertools
import math
from functools import cache, partial

import ml_dtypes
import numpy as np
import pytest

import gpudsl as gd
from gpudsl.interpreters import LLVM
from gpudsl.testing.conformance.definitions import (
    DTYPES,
    FLOATS,
    WIDTHS,
    assert_same,
    special_values,
)
from gpudsl.testing.conformance.elementwise_rules import (
    NAMES,
    apply,
    arity,
    numpys_dtype,
    promotions,
)
from gpudsl.testing.conformance.subject import Subject, flushed, is_subnormal, refused, value
from gpudsl.testing.conformance.ulp_samples import arguments
from gpudsl.testing.conformance.ulp_truth import TRUE, truth

BOUND = {gd.float16: 1, gd.bfloat16: 1, gd.float32: 4, gd.float64: 4}


@cache
def cases(dtype):
    """Each function's arguments and true values."""
    given = {name: arguments(name, dtype, 120) for name in TRUE}
    return {name: (xs, truth(name, xs)) for name, xs in given.items()}


def of_one_length(arrays):
    """The arrays, each repeated to the length of the longest, so that they share kernels."""
    length = max(len(x) for xs in arrays.values() for x in xs)
    return {name: [np.resize(x, length) for x in xs] for name, xs in arrays.items()}


def errors(call, name, got, xs, exact):
    """Errors in ulp, from the nearest true value that any declared flushing to zero allows."""
    if not call.may_flush(got.dtype):
        return exact.errors(got)

    def allowing_zero(exact, got):
        is_zero = (got == 0) & (np.signbit(got.astype(float)) == np.signbit(exact.whole))
        return np.where(is_zero & may_vanish(exact, got.dtype), 0, exact.errors(got))

    found = allowing_zero(exact, got)
    at = np.flatnonzero(np.any(list(map(is_subnormal, xs)), axis=0))
    for others in itertools.product(*([x[at], flushed(x[at])] for x in xs)) if at.size else ():
        found[at] = np.minimum(found[at], allowing_zero(truth(name, others), got[at]))
    return found


def may_vanish(exact, dtype):
    """Whether a subnormal is within the bound of the true value."""
    return exact.is_subnormal(dtype, slack=BOUND[dtype.type]) & (dtype != gd.float16)


def misses(bound, found, name, got, xs):
    """A description of the worst element, if its error is past the bound."""
    at = found.argmax()
    worst = f"{name}{[float(x[at]) for x in xs]} = {got[at]!r} is {found[at]} ulp off"
    return [] if found[at] <= bound else [worst]


def check_every_function(call, dtype):
    given = of_one_length({name: xs for name, (xs, _) in cases(dtype).items()})
    results = call(lambda given: {name: apply(name, *xs) for name, xs in given.items()}, given)
    wrong = []
    for name, (xs, exact) in cases(dtype).items():
        got = results[name][: len(xs[0])]
        assert got.dtype == dtype
        wrong += misses(BOUND[dtype], errors(call, name, got, xs, exact), name, got, xs)
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("dtype", FLOATS)
def test_within_four_ulp_and_special_values_as_in_c99(call, dtype):
    check_every_function(call, dtype)


def test_fast_math_leaves_the_functions_alone():
    check_every_function(Subject(LLVM(fast_math=True)), gd.float32)


@pytest.mark.parametrize("dtype", [gd.float16, gd.bfloat16, gd.float32])
def test_the_oracle_rounds_once(dtype):
    for name, (xs, exact) in cases(dtype).items():
        got = value(gd.jit(getattr(gd, name), on="cpu")(*xs))
        if (name, dtype) == ("rsqrt", gd.float32):  # It is defined as these two operations.
            with np.errstate(all="ignore"):
                assert_same(got, 1 / np.sqrt(*xs))
        else:
            assert not misses(0.501, exact.errors(got), name, got, xs)


@pytest.mark.parametrize("dtype", [each for each in DTYPES if each not in FLOATS])
def test_integers_and_bools_are_converted_first(call, dtype):
    x = special_values(dtype)
    xs = np.tile(x, 3), np.concatenate([x, x[::-1], np.roll(x, 1)])
    wide = promotions(dtype)
    names = [name for name in wide if wide[name] in call.dtypes]
    for name in sorted(wide.keys() - names):
        with refused():
            call(partial(apply, name), *xs)
    results = call(lambda *xs: {name: apply(name, *xs) for name in names}, *xs)
    for name, got in results.items():
        given = [x.astype(wide[name]) for x in xs[: arity(name)]]
        assert got.dtype == wide[name], name
        if name in TRUE and wide[name] in FLOATS:
            found = errors(call, name, got, given, truth(name, given))
            assert not misses(BOUND[wide[name]], found, name, got, given)
        else:
            oracle = gd.jit(getattr(gd, name), on="cpu")
            call.assert_follows(got, lambda *xs, f=oracle: value(f(*xs)), *given, name=name)


def test_every_function_of_empty_tensors(call):
    def work(xs):
        return {(name, at): apply(name, xs[at], xs[at][:1]) for name, at in wanted}

    dtypes = list(enumerate(call.dtypes))
    wanted = {(name, at): numpys_dtype(name, each) for name in NAMES for at, each in dtypes}
    wanted = {key: found for key, found in wanted.items() if found in call.dtypes}
    got = call(work, [np.empty((3, 0), each) for each in call.dtypes])
    assert {key: x.shape for key, x in got.items()} == dict.fromkeys(wanted, (3, 0))


LENGTHS = [1, 2, 3, 5, 7, 8, 9, 15, 17, 31, 32, 33, *WIDTHS]


@pytest.mark.parametrize("dtype", [gd.float32, gd.float64])
def test_a_sine_depends_neither_on_the_length_nor_on_the_other_lanes(call, dtype):
    """A whole vector takes the slow range reduction when one lane needs it."""
    x = np.random.default_rng(0).normal(0, 9, max(LENGTHS)).astype(dtype)
    calm, is_huge = x.copy(), np.arange(len(x)) % 37 == 2
    x[is_huge] = np.finfo(dtype).max / np.arange(1, is_huge.sum() + 1)
    given = [calm, *(x[:length] for length in LENGTHS)]
    of_calm, *results = call(lambda xs: list(map(gd.sin, xs)), given)
    whole = results[-1]
    assert not misses(4, truth("sin", [x]).errors(whole), "sin", whole, [x])
    assert_same(whole[~is_huge], of_calm[~is_huge])
    for length, got in zip(LENGTHS, results, strict=True):
        assert_same(got, whole[:length], length)


def test_the_bits_of_halves_at_every_length_around_the_widths(call):
    def work(xp, xs):
        return [xp.copysign(xp.nextafter(x, 0), -x) for x in xs]

    xs = [np.linspace(-9, 10, length).astype(np.float16) for length in LENGTHS]
    for got, want in zip(call(partial(work, gd), xs), work(np, xs), strict=True):
        assert_same(got, want, want.shape)


def test_huge_angles_inside_reductions_and_products(call):
    def work(xp, x, s):
        waves = xp.sin(x * s)
        return waves.sum(axis=0), xp.cos(x + xp.sin(s)).max(axis=1), xp.cos(x) @ xp.sin(x).T

    x = np.random.default_rng(0).normal(0, 9, (37, 70)).astype(np.float32)
    x[::5, ::7] *= 2.0**70
    s = np.float32(2.0**20)
    for got, want in zip(call(lambda *xs: work(gd, *xs), x, s), work(np, x, s), strict=True):
        np.testing.assert_allclose(got, want, atol=2e-5)


inf, nan = math.inf, math.nan
C99 = {
    "exp": [(0.0, 1), (-0.0, 1), (inf, inf), (-inf, 0.0), (nan, nan), (800, inf), (-800, 0.0)],
    "log": [(0.0, -inf), (-0.0, -inf), (1, 0.0), (inf, inf), (-inf, nan), (-1, nan), (nan, nan)],
    "tanh": [(0.0, 0.0), (-0.0, -0.0), (inf, 1), (-inf, -1), (nan, nan), (50, 1), (-60000, -1)],
    "expm1": [(-inf, -1), (-800, -1), (800, inf)],
    "cos": [(0.0, 1), (-0.0, 1)],
    "cosh": [(0.0, 1), (-0.0, 1), (-800, inf)],
    "erf": [(inf, 1), (-inf, -1), (7, 1)],
    "erfc": [(0.0, 1), (-0.0, 1), (-inf, 2), (-7, 2), (30, 0.0)],
    "hypot": [(3, -4, 5), (-7.5, 0.0, 7.5), (nan, -inf, inf), (inf, nan, inf)],
    "logaddexp": [(-inf, 3, 3), (-2, -inf, -2), (-inf, -inf, -inf), (inf, inf, inf)],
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
def test_values_that_must_be_met_exactly(call, dtype):
    tables = {name: list(np.array(rows, np.float64).T.astype(dtype)) for name, rows in C99.items()}
    tables = of_one_length(tables)
    got, roots = call(
        lambda tables, x: ({name: getattr(gd, name)(*tables[name][:-1]) for name in C99}, x**0.5),
        tables,
        np.array([-0.0, -inf, 4]).astype(dtype),
    )
    for name in C99:
        assert_same(got[name], tables[name][-1], name)
    assert_same(roots, np.array([0, inf, 2]).astype(dtype))


EXPONENTS = [0, 1, -1, 0.5, -0.5, 1.5, -1.5, 2, -2, 2.5, -2.5, 3, -3, 3.5, -3.5, 4, -4]
EXPONENTS += [4.5, 5, -5, 6, -7, 12, 14.5, -15.5, 16, -16]


@cache
def bases(y, dtype):
    """Special values, and bases whose powers lie all over the range and around each of its ends."""
    form, rng = ml_dtypes.finfo(dtype), np.random.default_rng(0)
    least = form.minexp - form.nmant
    ends = [rng.uniform(x - 2, x + 2, 12) for x in (least, form.minexp, form.maxexp)]
    places = np.concatenate([rng.uniform(least, form.maxexp, 40), rng.uniform(-2, 2, 40), *ends])
    with np.errstate(all="ignore"):
        x = np.exp2(places / (y or 1))
        x = np.concatenate([special_values(dtype), x.astype(dtype), -x[::5].astype(dtype)])
    return x, truth("pow", [x, np.full_like(x, y)])


@pytest.mark.parametrize("dtype", FLOATS)
def test_constant_powers_are_as_good_as_any(call, dtype):
    xs = [bases(y, dtype)[0] for y in EXPONENTS]
    results = call(lambda xs: [x ** float(y) for x, y in zip(xs, EXPONENTS, strict=True)], xs)
    wrong = []
    for x, y, got in zip(xs, EXPONENTS, results, strict=True):
        given = [x, np.full_like(x, y)]
        assert got.dtype == dtype
        found = errors(call, "pow", got, given, bases(y, dtype)[1])
        wrong += misses(BOUND[dtype], found, "pow", got, given)
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("dtype", [gd.float32, gd.float64])
def test_powers_that_floats_can_hold_are_exact(call, dtype):
    rows = [(b, e, b**e) for b in range(2, 200) for e in range(1, 24) if b**e < 2**24]
    base, exponent, expected = np.array(rows, dtype).T
    assert_same(call(gd.pow, base, exponent), expected)


@pytest.mark.parametrize("dtype", [gd.float32, gd.float64])
def test_the_logarithm_of_a_power_of_the_base_is_exact(call, dtype):
    form = np.finfo(dtype)
    twos, tens = np.arange(form.minexp, form.maxexp), np.arange(11 if form.bits == 32 else 23)
    powers = np.ldexp(1.0, twos).astype(dtype), np.array([10 ** int(k) for k in tens], dtype)
    got = call(lambda a, b: (gd.log2(a), gd.log10(b)), *powers)
    assert_same(got[0], twos.astype(dtype))
    assert_same(got[1], tens.astype(dtype))
