"""The ways in which `llvm` moves much data, each against NumPy, on every variant."""

from functools import partial

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing.conformance.definitions import assert_same
from gpudsl.testing.conformance.subject import Subject, value
from tests.machines import VARIANTS

RANDOM = np.random.default_rng(0)
pytestmark = pytest.mark.parametrize("on", ["llvm", *VARIANTS.values()], ids=["llvm", *VARIANTS])


def whole(shape, dtype=np.float32):
    return RANDOM.integers(-9, 10, shape).astype(dtype)


def check(on, f, *xs):
    for got, expected in zip(Subject(on)(partial(f, gd), *xs), f(np, *xs), strict=True):
        assert_same(got, expected)


def sources(on, f, *xs):
    return "".join(each.source for each in value(gd.explain(f, *xs, on=on)).kernels)


def test_results_past_the_caches_are_streamed_from_any_alignment(on):
    def parts(xp, x, y):
        return [x[:, 1:] * 2, xp.concat([x[0, :3], (x + 1).reshape(-1)]), y[1:] - 1]

    check(on, parts, whole((150, 1003)), whole(70_001, np.int64))
    large, small = (sources(on, gd.exp, gd.Spec(n, gd.float32)) for n in (10**8, 1000))
    assert ("prefetch" in large, "nontemporal" in small) == (True, False)


@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.float64])
def test_transposes_of_any_size(on, dtype):
    def turned(xp, a, b, c):
        return [a.T + 1, b.mT * b.reshape(5, 33, 17), c[::-1, ::-1].T + c.T]

    check(on, turned, whole((301, 523), dtype), whole((5, 17, 33), dtype), whole((70, 16), dtype))


def test_products_of_transposed_operands(on):
    check(on, lambda _, a, b: [a.T @ b.T, (b + 1) @ b.T], whole((301, 37)), whole((45, 301)))


def test_scans_in_pieces(on):
    def scans(xp, x, i, zeros):
        return [xp.cumsum(x, axis=1), xp.cumsum(x[0, :65536]), xp.cumsum(i[::-1]), xp.cumsum(zeros)]

    check(on, scans, whole((3, 70_001)), whole(200_003, np.int64), np.full(70_000, -0.0))


def test_a_long_scan_does_not_drift(on):
    x = np.full((40, 100_000), 0.1, np.float32)
    got = Subject(on)(lambda x: gd.cumsum(x, axis=1), x)
    np.testing.assert_allclose(got, np.cumsum(x, axis=1, dtype=np.float64), rtol=3e-7)


def test_scatters_in_pieces(on):
    at, x, new = (
        RANDOM.integers(0, 99, 300_001),
        np.full((100, 2), -0.0),
        whole((300_001, 2), float),
    )
    got = Subject(on)(lambda x, at, new: (x.at[at].add(new), x.at[at].max(new)), x, at, new)
    for each, ufunc in zip(got, (np.add, np.maximum), strict=True):
        ufunc.at(expected := x.copy(), at, new)
        assert_same(each, expected)


def test_a_tiny_product_inside_a_scatter_or_a_scan(on):
    def f(x, at, a, b):
        return x.at[at].add(a @ b), gd.cumsum(a @ b * 2, axis=1)

    xs = whole((9, 20)), np.array([3, 3, 0, 8, 1, 1]), whole((6, 5)), whole((5, 20))
    for got, expected in zip(Subject(on)(f, *xs), Subject("cpu")(f, *xs), strict=True):
        assert_same(got, expected)


def test_sums_down_narrow_columns(on):
    check(on, lambda _, x: [x.sum(axis=(0, 1)), x.argmax(axis=1)], whole((7, 901, 90)))


@pytest.mark.parametrize("dtype", [np.int16, np.uint16, np.int32, np.uint32])
def test_quotients_at_and_beside_exact_multiples(on, dtype):
    top = np.iinfo(dtype).max
    b = np.maximum(
        1, RANDOM.integers(0, top, 30_000) >> RANDOM.integers(0, top.bit_length(), 30_000)
    )
    a = (top // b * b - np.arange(2)[:, None]).astype(dtype)
    check(on, lambda _, a, b: [a // b, a % b, (0 - a) // b], a, b.astype(dtype))


@pytest.mark.parametrize("columns", [(), (3,)])
def test_scatters_in_sorted_runs_have_the_bits_of_updates_in_order(on, columns):
    def scattered(x, rows, updates):
        return x.at[rows].add(updates), x.at[rows].max(updates)

    x, updates = (RANDOM.standard_normal((n, *columns)) for n in (1500, 20_000))
    runs = np.sort(RANDOM.integers(0, 1500, 20_000))
    for rows in runs, np.concat([runs[::2], runs[::-2] - 1500]), RANDOM.permutation(runs):
        sums, maxima = x.copy(), x.copy()
        np.add.at(sums, rows, updates)
        np.maximum.at(maxima, rows, updates)
        for got, expected in zip(
            Subject(on)(scattered, x, rows, updates), (sums, maxima), strict=True
        ):
            assert_same(got, expected)
    with pytest.raises(gd.InvalidArgument, match="out of range"):
        Subject(on)(scattered, x, runs + 2**40 * (runs > 700), updates)
