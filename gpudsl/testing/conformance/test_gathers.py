"""Gathers, scatters and their failures, on every interpreter."""

import inspect
import math

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing.conformance.definitions import assert_same, random_bits
from gpudsl.testing.conformance.subject import value

UFUNCS = {"add": np.add, "multiply": np.multiply, "min": np.minimum, "max": np.maximum}
X = np.arange(10, dtype=np.float32)


def line():
    frame = inspect.currentframe().f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def updated(name, x, key, values):
    result = x.copy()
    if name == "set":
        result[key] = values
    else:
        with np.errstate(all="ignore"):
            UFUNCS[name].at(result, key, values)
    return result


def out_of_range(index, axis, length):
    return gd.InvalidArgument(f"index {index} is out of range for axis {axis} of length {length}")


def test_gathers_and_sets_move_the_bits_of_each_kind_of_dtype(subject):
    kinds = gd.bool, gd.int8, gd.uint64, gd.float16, gd.bfloat16, gd.float32, gd.float64
    xs = {str(d): random_bits(d, 37 * 3).reshape(37, 3) for d in kinds if d in subject.dtypes}
    at = np.random.default_rng(0).integers(-37, 37, 37).astype(np.int32)
    got = subject(lambda xs, at: {k: (x[at], x.at[at].set(x)) for k, x in xs.items()}, xs, at)
    for name, x in xs.items():
        assert_same(got[name][0], x[at], name)
        assert_same(got[name][1], updated("set", x, at, x), name)


def test_indices_of_each_width_and_sign(call):
    x = np.arange(300, dtype=np.int16)
    indices = np.int8([-128, 127, -1]), np.uint8([255, 128]), np.int64([-300]), np.uint64([299, 0])
    got = call(lambda x, indices: [x[at] for at in indices], x, indices)
    for each, at in zip(got, indices, strict=True):
        assert_same(each, x[at])


def test_gathers_among_other_work(call):
    random = np.random.default_rng(1)
    x = random.integers(-99, 99, (7, 33, 17)).astype(np.int32)
    i, j = random.integers(-7, 7, 129), random.integers(-17, 17, (3, 1))

    def f(xp, x, i, j):
        return {
            "rows": (x * 2)[i] + 1,
            "last axis": x[..., j].sum(0),
            "apart": x[i, 30:2:-3, j],
            "nested": x[i[i], 0],
            "lone": x[i[0], :, j[1, 0]],
            "along": xp.take_along_axis(x, x[:, :5] % 33, axis=1),
            "none": x[i[:0]],
        }

    got = call(lambda *xs: f(gd, *xs), x, i, j)
    for name, expected in f(np, x, i, j).items():
        assert_same(got[name], expected, name)


@pytest.mark.parametrize("dtype", [gd.bool, gd.int8, gd.bfloat16, gd.float32])
def test_duplicates_are_all_combined(subject, dtype):
    random = np.random.default_rng(2)
    at = random.integers(-40, 40, 130)
    choices = [-2, -1, 0, 1, 1, 1, 2] if dtype is gd.int8 else [-2, -1, 0.5, 1, 2]
    x, values = (random.choice(choices, (n, 2)) for n in (50, 130))
    if dtype is gd.bool:
        x, values = x > 0, values > 0
    elif dtype is not gd.int8:
        values[:3] = [[np.nan, np.inf], [-np.inf, 1], [1, np.nan]]
    x, values = x.astype(dtype), values.astype(dtype)
    got = subject(lambda x, at, v: {k: getattr(x.at[at], k)(v) for k in UFUNCS}, x, at, values)
    for name in UFUNCS:
        assert_same(got[name], updated(name, x, at, values), name)


def test_scatters_order_the_zeros_and_keep_untouched_bits(subject):
    x, at, values = np.float32([0.0, -0.0, -0.0]), np.int32([0, 1]), np.float32([-0.0, 0.0])
    got = subject(
        lambda x, at, v: [x.at[at].min(v), x.at[at].max(v), x.at[at].add(v)], x, at, values
    )
    assert_same(np.array(got), np.float32([[-0.0] * 3, [0, 0, -0.0], [0, 0, -0.0]]))


def test_updates_of_slices_and_of_inner_axes(subject):
    x = np.arange(5 * 6 * 33, dtype=np.int32).reshape(5, 6, 33)

    def f(update, x, at):
        return [
            update("set", x, np.s_[1:, ::-2, 3:30:4], -1),
            update("add", x, np.s_[2], x[0] * 2),
            update("add", x, np.s_[1:4, :, at], x[:3, :, :4]),
            update("max", x, np.s_[at[0], 2], 500),
            update("set", x, np.s_[:, at[0]], x[:, 0]),
            update("set", x, at[:0], 7),
        ]

    at = np.int64([4, -1, 4, 32])
    got = subject(lambda *xs: f(lambda k, x, key, v: getattr(x.at[key], k)(v), *xs), x, at)
    for each, expected in zip(got, f(updated, x, at), strict=True):
        assert_same(each, expected)


def test_a_long_float32_add_is_accurate_and_the_same_on_every_run(subject):
    random = np.random.default_rng(3)
    bins = random.choice(3, 60_000, p=[0.98, 0.019, 0.001]).astype(np.int32)
    weights = np.where(bins == 0, 0.1, random.random(len(bins))).astype(np.float32)
    jitted = gd.jit(lambda b, w: gd.bincount(b, w, length=4), on=subject.target)
    got = value(jitted(bins, weights))
    exact = [math.fsum(weights[bins == k].tolist()) for k in range(4)]
    assert abs(np.cumsum(weights[bins == 0])[-1] / exact[0] - 1) > 1e-4  # As a serial sum does.
    np.testing.assert_allclose(got, exact, rtol=2e-6)
    assert_same(value(jitted(bins, weights)), got)


def test_the_last_of_many_sets_wins_and_counts_are_exact(subject):
    at = np.random.default_rng(4).integers(0, 7, 5003).astype(np.uint8)

    def f(at):
        return gd.zeros(8, dtype=gd.int64).at[at].set(gd.arange(5003)), gd.bincount(at, length=8)

    last, counts = subject(f, at)
    assert last.tolist() == [*(np.flatnonzero(at == k)[-1] for k in range(7)), 0]
    assert_same(counts, np.bincount(at, minlength=8))


@pytest.mark.parametrize(
    ("dtype", "bad"), [(np.int64, [10, -11, 2**32, -(2**63)]), (np.uint64, [2**63, 2**64 - 1])]
)
def test_the_lowest_position_with_a_bad_index_is_reported(interpreter, dtype, bad):
    jitted = gd.jit(lambda x, at: x[at], on=interpreter)
    at = np.zeros((3, 1500), dtype)
    at[2, 0] = at[1, 1499] = 77
    for index in bad:
        at[1, 1100] = index
        assert jitted(X, at).failure() == out_of_range(index, 0, 10)
    assert_same(value(jitted(X, at % 10)), X[at % 10])


def test_every_index_is_checked_and_the_first_line_is_blamed(interpreter):
    lines = []

    def f(x, at):
        lines.append(line()), (sliced := x[:3][at[0]][:1])
        lines.append(line()), (masked := gd.where(at[1] < 4, x[:8].reshape(2, 4)[1, at[1]], 0))
        lines.append(line()), (scattered := x[:5].at[at[2]].add(1)[0])
        lines.append(line()), (counted := gd.bincount(at[3], length=6))
        return counted, scattered * 2 + 1, masked, sliced

    jitted = gd.jit(f, on=interpreter)
    at = np.int32([[0, 9]] * 4)
    for k, (axis, length) in enumerate([(0, 3), (1, 4), (0, 5), (0, 6)]):
        error = jitted(X, at).failure()
        assert (error, error.where) == (out_of_range(9, axis, length), lines[k])
        at[k, 1] = 1
    assert_same(value(jitted(X, at))[2], np.float32([4, 5]))
    at[3, 0] = -1  # As an index it would wrap, and be counted.
    assert jitted(X, at).failure() == out_of_range(-1, 0, 6)


def test_an_empty_axis_fails_only_if_it_is_indexed(interpreter):
    def f(x, reads, writes):
        total = gd.fori_loop(0, reads, lambda i, total: total + x[i].sum(), 0)
        return total, gd.fori_loop(0, writes, lambda i, y: y.at[i - 1].add(1), x)

    jitted, empty = gd.jit(f, on=interpreter), np.zeros((0, 2), np.float32)
    zero, one = np.int8([0, 1])
    assert value(jitted(empty, zero, zero))[0] == 0
    assert jitted(empty, one, zero).failure() == out_of_range(0, 0, 0)
    assert jitted(empty, zero, one).failure() == out_of_range(-1, 0, 0)


def test_each_array_is_checked_against_its_own_axis(interpreter):
    jitted = gd.jit(lambda x, i, j: x[i, j], on=interpreter)
    error = jitted(X.reshape(2, 5), np.int8([[0], [0]]), np.int8([1, 7])).failure()
    assert error == out_of_range(7, 1, 5)
