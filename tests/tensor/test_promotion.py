import itertools
import operator
import warnings

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing.conformance.definitions import DTYPES

NUMPY_DTYPES = [each for each in DTYPES if each is not gd.bfloat16]
ARRAYS = [np.ones(2, each) for each in NUMPY_DTYPES]
SCALARS = [True, 1, 2, 1.0, np.float32(1), np.float64(1), np.int16(1)]
BINARY = [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "and_",
    "or_",
    "xor",
    "lshift",
    "rshift",
    "eq",
    "lt",
    "ge",
    "matmul",
]


def outcome(f, *args):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return f(*args).dtype
        except (TypeError, ValueError, gd.GPUError):
            return "refused"


def lazy(x):
    return gd.asarray(x) if isinstance(x, np.ndarray) else x


def operand_pairs():
    yield from itertools.product(ARRAYS, ARRAYS + SCALARS)
    yield from itertools.product(SCALARS, ARRAYS)


@pytest.mark.parametrize("name", BINARY)
def test_operators_promote_as_in_numpy(name):
    f = getattr(operator, name)
    for a, b in operand_pairs():
        expected = outcome(f, a, b)
        assert str(outcome(f, lazy(a), lazy(b))) == str(expected), (a, b)
        if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
            assert str(outcome(f, a, lazy(b))) == str(expected)


@pytest.mark.parametrize("name", ["pow", "minimum", "maximum", "logical_and", "dot"])
def test_functions_promote_as_in_numpy(name):
    for a, b in operand_pairs():
        assert getattr(gd, name)(a, b).dtype == getattr(np, name)(a, b).dtype, (a, b)


def test_where_promotes_as_in_numpy():
    for a, b in [*operand_pairs(), *itertools.product(SCALARS, SCALARS)]:
        assert gd.where(ARRAYS[0], a, b).dtype == np.where(ARRAYS[0], a, b).dtype, (a, b)


@pytest.mark.parametrize(
    "name",
    [
        "negative",
        "abs",
        "square",
        "sqrt",
        "exp",
        "log",
        "tanh",
        "bitwise_invert",
        "sum",
        "mean",
        "max",
        "argmin",
    ],
)
def test_unary_functions_promote_as_in_numpy(name):
    for x in ARRAYS + SCALARS:
        assert str(outcome(getattr(gd, name), x)) == str(outcome(getattr(np, name), x)), x


def test_bfloat16_promotes_as_float16_does():
    brain, half = gd.asarray([1], gd.bfloat16), gd.asarray([1], gd.float16)
    for other, f in itertools.product(
        ARRAYS + SCALARS, [operator.add, operator.truediv, gd.maximum]
    ):
        expected = f(half, other).dtype
        if expected == gd.float16:
            expected = gd.float32 if np.asarray(other).dtype == gd.float16 else gd.bfloat16
        assert f(brain, other).dtype == f(other, brain).dtype == expected, other
    assert (brain @ half).dtype == gd.where(True, brain, half).dtype == gd.float32
    assert gd.exp(brain).dtype == brain.sum().dtype == gd.bfloat16
