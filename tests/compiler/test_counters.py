"""Sums of bools and narrow integers: the counters that `llvm` takes, and their limits."""

import re

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing.conformance.definitions import assert_same
from gpudsl.testing.conformance.subject import Subject, value
from tests.machines import VARIANTS


@pytest.mark.parametrize(
    ("f", "shape", "dtype", "expected"),
    [
        (gd.sum, 1 << 24, "bool", "uint16"),
        (gd.mean, (4000, 4000), "bool", "uint16"),
        (gd.count_nonzero, 1 << 24, "int8", "uint16"),
        (lambda x: x.sum(0), (4000, 4000), "bool", "uint8"),
        (lambda x: x.sum(1), (4000, 30), "bool", "uint32"),
        (lambda x: (x > 0).sum(), 1 << 24, "float32", "uint32"),
        (gd.sum, 1 << 24, "int8", "int32"),
        (lambda x: x.sum(1, np.float32), (64, 1 << 17), "uint8", "float32"),
    ],
)
def test_the_counter_of_the_first_stage(f, shape, dtype, expected):
    first = value(gd.explain(f, gd.Spec(shape, dtype), on="llvm")).kernels[0]
    assert re.findall(r"(\w+) <- sum", first.loops) == [expected]


@pytest.mark.parametrize("on", ["llvm", *VARIANTS.values()], ids=["llvm", *VARIANTS])
@pytest.mark.parametrize("fill", [np.True_, np.int8(-128), np.uint8(255), np.int16(-32768)])
def test_no_stage_of_a_long_sum_overflows(on, fill):
    def sums(x):
        return [x.sum(), x.sum(0), x.sum(1), x.mean(), x[:, 1:].sum(dtype=np.uint64)]

    x = np.full((4100, 1030), fill)
    x[::5, 7] = 0
    for got, expected in zip(Subject(on)(sums, x), sums(x), strict=True):
        assert_same(got, expected)
