"""More elements than a 32-bit index can count. `make large` runs these: they need 5 GB."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing.conformance.subject import Subject

pytestmark = pytest.mark.sweep

LENGTH = 2**31 + 2**20
MARKS = {3: 7, 2**31 - 1: 11, 2**31: -13, 2**31 + 12345: 100, LENGTH - 1: -128}
llvm = Subject("llvm")


@pytest.fixture(scope="module")
def x():
    x = np.ones(LENGTH, np.int8)
    x[list(MARKS)] = list(MARKS.values())
    return x


def test_reductions(x):
    got = llvm(lambda x: (gd.sum(x), gd.argmax(x), gd.argmin(x), gd.count_nonzero(x == 1)), x)
    ones = LENGTH - len(MARKS)
    assert got == (ones + sum(MARKS.values()), 2**31 + 12345, LENGTH - 1, ones)


def test_reductions_of_rows_and_columns(x):
    rows, columns = llvm(lambda x: (x.sum(1), x.sum(0)), x.reshape(-1, 1024))
    for sums, each, which in [(rows, 1024, 0), (columns, LENGTH // 1024, 1)]:
        expected = np.full(LENGTH // each, each)
        for at, mark in MARKS.items():
            expected[divmod(at, 1024)[which]] += mark - 1
        np.testing.assert_array_equal(sums, expected)


def test_gathers(x):
    at = np.array([*MARKS, 2**31 + 1, -1, -LENGTH, 3 - LENGTH] * 5)
    got = llvm(lambda x, at: (x[at], x[::-1][at], x.reshape(-1, 1024)[at // 1024]), x, at)
    np.testing.assert_equal(got, (x[at], x[::-1][at], x.reshape(-1, 1024)[at // 1024]))
    with pytest.raises(gd.InvalidArgument, match=f"index {LENGTH} .* length {LENGTH}"):
        llvm(gd.take, x, np.array([0, LENGTH]))


def test_a_gather_of_that_many(x):
    table = np.arange(256, dtype=np.uint8).view(np.int8)[::-1].copy()
    got = llvm(gd.take, table, x)
    assert got[list(MARKS)].tolist() == table[list(MARKS.values())].tolist()
    others = sum(np.count_nonzero(part != table[1]) for part in got.reshape(64, -1))
    assert others == len(MARKS)


def test_a_scatter(x):
    at = np.array([2**31 + 5, -1, 2**31 + 5])
    got = llvm(lambda x, at: x.at[at].add(2)[2**31 :], x, at)
    expected = x[2**31 :].copy()
    expected[[5, -1]] += np.int8([4, 2])
    np.testing.assert_array_equal(got, expected)
