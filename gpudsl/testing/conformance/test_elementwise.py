"""The exact elementwise functions and casts, bit for bit against their definitions."""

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
    convert,
    numbers,
    random_bits,
    special_values,
    wrap,
)
from gpudsl.testing.conformance.elementwise_rules import (
    ARITHMETIC,
    COMPARISONS,
    PREDICATES,
    apply,
    arity,
    rules,
)
from gpudsl.testing.conformance.subject import is_subnormal, refused


def pairs(left, right=None):
    """Every pair of special values, and some random pairs."""
    right = right or left
    a, b = np.meshgrid(special_values(left), special_values(right))
    return (
        np.concatenate([a.ravel(), random_bits(left, 301, 1)]),
        np.concatenate([b.ravel(), random_bits(right, 301, 2)]),
    )


def check(call, table, dtype, *arrays):
    """Each rule is a function of Python numbers, and takes as many of `arrays` as its name does."""
    results = call(lambda *xs: {name: apply(name, *xs) for name in table}, *arrays)

    def each_element(rule, *xs):
        found = list(map(rule, *map(numbers, xs)))
        return np.array([wrap(x, dtype) for x in found] if dtype in INTEGERS else found, dtype)

    for name, rule in table.items():
        given = arrays[: arity(name)]
        call.assert_follows(results[name], partial(each_element, rule), *given, name=name)


@pytest.mark.parametrize("dtype", DTYPES)
def test_exact_functions_follow_their_definitions(call, dtype):
    check(call, rules(dtype), dtype, *pairs(dtype))


@pytest.mark.parametrize("dtype", [gd.int8, gd.int32, gd.uint64])
def test_integer_constants_mean_what_tensors_do(call, dtype):
    x = np.concatenate([special_values(dtype), random_bits(dtype, 9)])
    constants = [0, 1, 2, 7, 64] + [-1, -3] * (dtype is not gd.uint64)

    def work(x, ns):
        return [(x // n, x % n, x << n, x >> n, x ** abs(n)) for n in ns]

    with np.errstate(all="ignore"):
        expected = work(x, constants)
    for got, want in zip(call(lambda x: work(x, constants), x), expected, strict=True):
        assert_same(np.array(got), np.array(want))


@pytest.mark.parametrize("dtype", FLOATS)
def test_float_arithmetic_is_correctly_rounded(call, dtype):
    a, b = pairs(dtype)

    def rule(name, *xs):
        wide = np.float32 if xs[0].dtype == gd.bfloat16 else xs[0].dtype
        return getattr(np, name)(*(x.astype(wide) for x in xs)).astype(xs[0].dtype)

    def flushing_fmod(a, b):
        zero = np.copysign(0, b.astype(np.float64)).astype(dtype)
        return np.where(is_subnormal(rule("fmod", a, b)), zero, rule("remainder", a, b))

    results = call(lambda *xs: {name: apply(name, *xs) for name in ARITHMETIC}, a, b)
    for name, got in results.items():
        given = (a, b)[: arity(name)]
        within = flushing_fmod if name == "remainder" else None
        known = "divide" if name == "reciprocal" else name
        call.assert_follows(got, partial(rule, name), *given, name=known, flushing_within=within)


WHOLE_PARTS = ["floor", "ceil", "trunc", "round"]


@pytest.mark.parametrize("dtype", [gd.float32, gd.float64])
def test_whole_parts_at_ties_and_where_fractions_end(call, dtype):
    ends = [2.0 ** (np.finfo(dtype).nmant + k) for k in (-2, -1, 0, 1)]
    x = np.array([at + k / 2 for at in (0, *ends, 2**31, 2**63) for k in range(-7, 8)], dtype)
    x = np.concatenate([x, np.nextafter(x, dtype(math.inf)), np.nextafter(x, dtype(0))])
    check(call, {name: rules(dtype)[name] for name in WHOLE_PARTS}, dtype, np.concatenate([x, -x]))


@pytest.mark.parametrize("dtype", [gd.float16, gd.bfloat16])
def test_the_exact_functions_of_every_half(call, dtype):
    """In the order of their bits, a number's neighbours are the elements beside it."""
    x = np.arange(np.array(math.inf, dtype).view(np.uint16) + 1, dtype=np.uint16).view(dtype)
    x, names = np.stack([x, -x]), [*WHOLE_PARTS, "sign"]

    def work(x):
        ends = gd.copysign(math.inf, x), 0
        return [gd.nextafter(x, end) for end in ends], {name: apply(name, x) for name in names}

    def rule(name, x):
        return getattr(np, name)(x.astype(float)).astype(dtype)

    (outward, inward), parts = call(work, x)
    assert_same(outward, np.concatenate([x[:, 1:], x[:, -1:]], axis=1))
    assert_same(inward, np.concatenate([np.zeros((2, 1), dtype), x[:, :-1]], axis=1))
    for name, got in parts.items():
        call.assert_follows(got, partial(rule, name), x, name=name)


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_sign_of_a_nan_can_be_set_and_read(call, dtype):
    def work(nan, x):
        signed = gd.copysign(nan, x)
        return gd.signbit(signed), gd.copysign(2, signed)

    bits, twos = call(work, np.full(2, math.nan, dtype), np.array([-0.0, 1], dtype))
    assert_same(bits, [True, False])
    assert_same(twos, np.array([-2, 2], dtype))


MIXED = [
    (gd.int64, gd.uint64),
    (gd.uint64, gd.int8),
    (gd.uint8, gd.int8),
    (gd.float16, gd.bfloat16),
]


@pytest.mark.parametrize(("left", "right"), [(each, each) for each in DTYPES] + MIXED)
def test_comparisons_go_by_value(call, left, right):
    check(call, PREDICATES, gd.bool, *pairs(left, right))


def test_comparison_with_a_python_integer_out_of_range(call):
    def compare(x):
        return [
            op(*xs) for op in COMPARISONS.values() for n in (-1, 300) for xs in [(x, n), (n, x)]
        ]

    x = np.uint8([0, 44, 255])
    assert_same(np.array(call(compare, x)), np.array(compare(x.astype(int))))


def near_ties(dtype):
    """Values on and next to the midpoints between neighbours of each narrower float type."""
    exponents = [-150, -134, -133, -26, -25, -24, -15, -14, 0, 15, 24, 30, 40, 53, 62, 63, 127]
    midpoints = [
        2.0**e * m
        for e in exponents
        for p in (8, 11, 24)
        for m in (1, 1 + 2**-p, 1 + 3 * 2**-p, 2 - 2**-p)
    ]
    if dtype in INTEGERS:
        values = [
            sign * int(x) + step for x in midpoints for step in (-1, 0, 1) for sign in (1, -1)
        ]
        return np.array([wrap(each, dtype) for each in values], dtype)
    edges = [
        2.0**e + step for e in (7, 8, 15, 16, 31, 32, 63, 64) for step in (-1, -0.5, 0, 0.5, 1)
    ]
    values = [
        sign * x * nudge
        for x in midpoints + edges
        for nudge in (1 - 2**-52, 1, 1 + 2**-52)
        for sign in (1, -1)
    ]
    with np.errstate(over="ignore"):
        return np.array(values).astype(dtype)


@pytest.mark.parametrize("source", DTYPES)
def test_casts_round_once_and_saturate(call, source):
    x = np.concatenate(
        [
            special_values(source),
            random_bits(source, 200),
            np.unique(near_ties(source).view(f"u{np.dtype(source).itemsize}")).view(source),
        ]
    )

    def rule(target, x):
        return np.array([convert(each, target) for each in numbers(x)], target)

    results = call(lambda x: [x.astype(each) for each in call.dtypes], x)
    for target, got in zip(call.dtypes, results, strict=True):
        call.assert_follows(got, partial(rule, target), x, name=target)
    if not call.has_float64:
        with refused():
            call(lambda x: x.astype(gd.float64), x)


@pytest.mark.parametrize("wide", [gd.float32, gd.float64])
@pytest.mark.parametrize("dtype", [gd.float16, gd.bfloat16])
def test_every_half_survives_a_round_trip(call, dtype, wide):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    there, back = call(lambda x: (x.astype(wide), x.astype(wide).astype(dtype)), x)
    call.assert_follows(there, lambda x: x.astype(wide), x)
    call.assert_follows(back, lambda x: x, x)


@pytest.mark.parametrize("dtype", DTYPES)
def test_where_moves_bits(call, dtype):
    a, b = pairs(dtype)
    mask = random_bits(gd.bool, len(a))
    call.assert_follows(call(gd.where, mask, a, b), np.where, mask, a, b)


def test_clip(call):
    x, n = np.float32([-2, -0.0, 0.5, np.nan, 3]), np.uint8([0, 5, 255])
    got = call(
        lambda x, n: [
            x.clip(0.0, 1),
            x.clip(max=x[::-1]),
            n.clip(-1, 300),
            n.clip(np.float32(0.5), 9),
            n.clip(9, 2),
        ],
        x,
        n,
    )
    assert_same(got[0], np.float32([0, 0, 0.5, np.nan, 1]))
    assert_same(got[1], np.float32([-2, np.nan, 0.5, np.nan, -2]))
    assert_same(got[2], n)
    assert_same(got[3], np.float32([0.5, 5, 9]))
    assert_same(got[4], np.uint8([2, 2, 2]))
    call.assert_float64(lambda n: n.clip(0.5, 9), [n], np.float64([0.5, 5, 9]))


f = np.float32
AS_WRITTEN = {
    "adding zero clears the sign": (lambda x: 1 / (x + 0.0), [f([-0.0])], f([np.inf])),
    "no contraction": (lambda a, b, c: a * b + c * b, [f([1e20]), f([1e10]), f([-1e20])], f([0])),
    "no reassociation": (lambda a, b: (a + b) - a, [f([1e8]), f([1])], f([0])),
    "zero times infinity": (lambda x: x * 0, [f([np.inf, -1])], f([np.nan, -0.0])),
    "x minus x": (lambda x: x - x, [f([np.inf, 1])], f([np.nan, 0])),
    "a cast pair rounds": (
        lambda x: x.astype(gd.float16).astype(f),
        [f([1 / 7])],
        f([0.142822265625]),
    ),
    "halves round at each step": (lambda x: x + 1 + 1, [np.float16([2048])], np.float16([2048])),
    "constants keep every bit": (lambda x: x * (1 / 3), [f([1])], f([1 / 3])),
    "two zero constants": (lambda x: 1 / (x * 0.0) - 1 / (x * -0.0), [f([1])], f([np.inf])),
    "NaN as a literal": (lambda x: gd.where(x > 0, x, np.nan), [f([1, -1])], f([1, np.nan])),
    "any byte but zero is true": (
        lambda x: x & (x == x[0]),
        [np.uint8([2, 1, 0]).view(bool)],
        [True, True, False],
    ),
    "forty inputs": (lambda *xs: sum(xs), [f([k]) for k in range(40)], f([780])),
}


def test_arithmetic_is_done_as_written(call):
    given = {name: arguments for name, (_, arguments, _) in AS_WRITTEN.items()}
    got = call(lambda given: {name: AS_WRITTEN[name][0](*given[name]) for name in given}, given)
    for name, (_, _, expected) in AS_WRITTEN.items():
        assert_same(got[name], expected, name)


def test_no_reciprocal_and_subnormals_count(call):
    x, small = f([5]), f([3e-45])
    third, more = call(lambda x, small: (x / 3, small * 0.5 + small), x, small)
    call.assert_follows(third, lambda x: x / 3, x, name="divide")
    call.assert_follows(more, lambda x: x * 0.5 + x, small)


@pytest.mark.parametrize("dtype", [gd.uint8, gd.float16, gd.float32, gd.int64])
def test_every_length_around_the_widths(call, dtype):
    def both_ways(xs):
        return [x * 2 + x[::-1] for x in xs] + [x * 3 for x in xs] + [x[1:] + 1 for x in xs]

    xs = [(np.arange(length) % 50).astype(dtype) for length in [*range(36), *WIDTHS, 200_003]]
    for got, want in zip(call(both_ways, xs), both_ways(xs), strict=True):
        assert_same(got, want, want.shape)
