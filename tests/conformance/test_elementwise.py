import inspect
import math
import operator
from functools import partial

import numpy as np
import pytest

import gpudsl as gd
from tests.definitions import (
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
from tests.subject import is_subnormal, refused

COMPARISONS = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}
LOGICAL = {
    "logical_and": lambda a, b: bool(a and b),
    "logical_or": lambda a, b: bool(a or b),
    "logical_xor": lambda a, b: bool(a) != bool(b),
}


def pairs(left, right=None):
    """Every pair of special values, and some random pairs."""
    right = right or left
    a, b = np.meshgrid(special_values(left), special_values(right))
    return (
        np.concatenate([a.ravel(), random_bits(left, 301, 1)]),
        np.concatenate([b.ravel(), random_bits(right, 301, 2)]),
    )


def check(call, rules, dtype, *arrays):
    """Each rule is a function of Python numbers, and takes as many of `arrays` as its name does."""
    counts = {name: len(inspect.signature(getattr(gd, name)).parameters) for name in rules}
    results = call(lambda *xs: {n: getattr(gd, n)(*xs[: counts[n]]) for n in rules}, *arrays)

    def each_element(rule, *xs):
        found = list(map(rule, *map(numbers, xs)))
        return np.array([wrap(x, dtype) for x in found] if dtype in INTEGERS else found, dtype)

    for name, rule in rules.items():
        given = arrays[: counts[name]]
        call.assert_follows(results[name], partial(each_element, rule), *given, name=name)


def integer_power(base, exponent):
    if exponent >= 0:
        return pow(base, exponent, 1 << 64)
    return base ** (exponent % 2) if abs(base) == 1 else 0


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_floor_and_never_trap(call, dtype):
    bits = np.iinfo(dtype).bits
    binary = {
        "add": operator.add,
        "subtract": operator.sub,
        "multiply": operator.mul,
        "floor_divide": lambda a, b: a // b if b else 0,
        "remainder": lambda a, b: a % b if b else 0,
        "pow": integer_power,
        "minimum": min,
        "maximum": max,
        "bitwise_and": operator.and_,
        "bitwise_or": operator.or_,
        "bitwise_xor": operator.xor,
        "bitwise_left_shift": lambda a, n: a << (n if 0 <= n < bits else bits),
        "bitwise_right_shift": lambda a, n: a >> (n if 0 <= n < bits else bits),
    }
    unary = {
        "negative": operator.neg,
        "positive": operator.pos,
        "abs": abs,
        "square": lambda a: a * a,
        "bitwise_invert": operator.invert,
    }
    check(call, binary | unary, dtype, *pairs(dtype))


@pytest.mark.parametrize("dtype", [gd.int8, gd.int32, gd.uint64])
def test_integer_constants_mean_what_tensors_do(call, dtype):
    x = np.concatenate([special_values(dtype), random_bits(dtype, 9)])
    constants = [0, 1, 2, 7, 64] + [-1, -3] * (dtype is not gd.uint64)

    def apply(x, ns):
        return [(x // n, x % n, x << n, x >> n, x ** abs(n)) for n in ns]

    with np.errstate(all="ignore"):
        expected = apply(x, constants)
    for got, want in zip(call(lambda x: apply(x, constants), x), expected, strict=True):
        assert_same(np.array(got), np.array(want))


@pytest.mark.parametrize("dtype", FLOATS)
def test_float_arithmetic_is_correctly_rounded(call, dtype):
    a, b = pairs(dtype)
    binary = ["add", "subtract", "multiply", "divide", "floor_divide", "remainder"]
    unary = ["negative", "positive", "abs", "square", "sqrt"]

    def apply(a, b):
        return [getattr(gd, each)(a, b) for each in binary] + [
            getattr(gd, each)(a) for each in unary
        ]

    def rule(name, *xs):
        wide = np.float32 if xs[0].dtype == gd.bfloat16 else xs[0].dtype
        return getattr(np, name)(*(x.astype(wide) for x in xs)).astype(xs[0].dtype)

    def flushing_fmod(a, b):
        zero = np.copysign(0, b.astype(np.float64)).astype(dtype)
        return np.where(is_subnormal(rule("fmod", a, b)), zero, rule("remainder", a, b))

    for name, got in zip(binary + unary, call(apply, a, b), strict=True):
        given = (a, b) if name in binary else (a,)
        within = flushing_fmod if name == "remainder" else None
        call.assert_follows(got, partial(rule, name), *given, name=name, flushing_within=within)


@pytest.mark.parametrize("dtype", FLOATS)
def test_minimum_and_maximum_keep_nan_and_order_zeros(call, dtype):
    def rule(pick):
        def ordered(a, b):
            if math.isnan(a) or math.isnan(b):
                return math.nan
            return pick(a, b, key=lambda x: (x, math.copysign(1, x)))

        return ordered

    check(call, {"minimum": rule(min), "maximum": rule(max)}, dtype, *pairs(dtype))


def test_arithmetic_on_bools_is_logic(call):
    either, both = operator.or_, operator.and_
    rules = {"add": either, "maximum": either, "bitwise_or": either, "bitwise_xor": operator.xor}
    rules |= {"multiply": both, "minimum": both, "bitwise_and": both}
    rules |= {"bitwise_invert": operator.not_, "logical_not": operator.not_, "abs": bool}
    check(call, rules, gd.bool, *pairs(gd.bool))


MIXED = [
    (gd.int64, gd.uint64),
    (gd.uint64, gd.int8),
    (gd.uint8, gd.int8),
    (gd.float16, gd.bfloat16),
]


@pytest.mark.parametrize(("left", "right"), [(each, each) for each in DTYPES] + MIXED)
def test_comparisons_go_by_value(call, left, right):
    check(call, COMPARISONS | LOGICAL, gd.bool, *pairs(left, right))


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
