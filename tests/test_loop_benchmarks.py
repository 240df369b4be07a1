"""The kernels of `benchmarks.loops` give the oracle's results. No test asserts a time."""

from functools import cache

import numpy as np
import pytest

import gpudsl as gd
from benchmarks.loops import carries
from benchmarks.loops.cases import agree, as_arrays
from benchmarks.loops.libraries import KERNELS
from gpudsl.testing.conformance.subject import Subject


def small(name):
    """The kernel and its arrays, at a size that is no whole number of vectors and for few steps."""
    args = KERNELS[name].make_args(7 if name in ("viterbi", "gru") else 19)
    most = 40 if name == "knapsack" else 5
    return KERNELS[name].bind(gd, tuple(min(x, most) if type(x) is int else x for x in args))


@cache
def expected(name):
    f, arrays = small(name)
    return Subject("cpu")(f, *arrays)


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_agrees_with_the_oracle(name):
    f, arrays = small(name)
    assert agree(Subject("llvm")(f, *arrays), expected(name))


@pytest.mark.sweep
@pytest.mark.parametrize("interpreter", ["cuda-sim"], indirect=True)
def test_the_kernels_agree_with_the_oracle_on_a_gpu(subject):
    fs, arrays = zip(*map(small, KERNELS), strict=True)
    results = subject(lambda arrays: [f(*xs) for f, xs in zip(fs, arrays, strict=True)], arrays)
    assert [x for x, got in zip(KERNELS, results, strict=True) if not agree(got, expected(x))] == []


def test_a_result_that_is_slightly_wrong_does_not_agree():
    matrix, order = as_arrays(expected("lu_pivoted"))
    assert agree((matrix * (1 + 1e-13), order), (matrix, order))
    for wrong in [
        (matrix * (1 + 1e-9), order),
        (matrix.astype(np.float32), order),
        (np.where(matrix == matrix.min(), np.nan, matrix), order),
        (matrix, np.where(order == 3, 4, order)),
        (matrix[:1], order),
        (matrix,),
    ]:
        assert not agree(wrong, (matrix, order))


@pytest.mark.parametrize("name", carries.PATTERNS)
def test_a_pattern_changes_only_the_first_rows_of_a_larger_carry(name):
    given = carries.tables(2 * carries.ROWS)
    got = Subject("llvm")(carries.PATTERNS[name], *given)
    assert agree(got, carries.expected(name, 2))
    assert not agree(got[0], given[0])
