"""`vmap` against a loop over its lanes on the oracle: values, random numbers and failures."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl import nn, random
from gpudsl.base import trees
from gpudsl.testing.conformance.definitions import assert_same
from gpudsl.testing.conformance.models import MODELS, assert_near, gradient, normal
from gpudsl.testing.conformance.subject import value

ROWS = np.int32([[3, 1, 4, 1, 5], [-9, 2, 6, -5, 3], [0, 0, 7, 7, -1], [8, -2, 0, 4, 4]])


def looped(f, axes, *args):
    """The leaves of what `vmap(f, axes)` must give. Each of `axes` is 0 or None."""
    once = gd.jit(f, on="cpu")
    pairs = list(zip(args, axes, strict=True))
    lanes = next(len(x) for x, axis in pairs if axis == 0)
    results = (once(*(x if axis is None else x[k] for x, axis in pairs)) for k in range(lanes))
    return list(map(np.stack, zip(*(trees.flatten(value(x))[0] for x in results), strict=True)))


def assert_as_the_loop(subject, f, axes, *args):
    found = trees.flatten(subject(gd.vmap(f, axes), *args))[0]
    for number, pair in enumerate(zip(found, looped(f, axes, *args), strict=True)):
        assert_same(*pair, f"result {number}")


def count_down(n):
    return gd.while_loop(lambda c: c[0] != 0, lambda c: (c[0] - 1, c[1] + 1), (n, 0))[1]


def test_a_lane_neither_loops_nor_fails_in_a_branch_that_it_does_not_take(subject):
    def f(n, row):
        count = gd.cond(n >= 0, count_down, lambda n: 0, n)
        read = gd.cond(n < 0, lambda: row[n], lambda: row[0])
        return count, read, gd.fori_loop(0, -n, lambda i, total: total + row[n + i], row[0] * 0)

    found = subject(gd.vmap(f), np.int64([3, -5, 99]), ROWS[:3])
    assert [x.tolist() for x in found] == [[3, 0, 99], [3, -9, 0], [0, -3, 0]]


def test_control_flow(subject):
    def f(row, table):
        def step(total, x):
            total = gd.cond(x > 2, lambda: total * 2 - x, lambda: total + table[x % 4, 1])
            return total, total

        return (
            gd.scan_loop(step, row[0], row, reverse=True),
            gd.fori_loop(row[1] % 3, row[2] % 6, lambda i, a: a.at[i].add(a[i - 1]), row),
            gd.cond(table[0, 0] > 0, lambda: row, lambda: table[1]),
            gd.vmap(lambda x: count_down(abs(x + row[0])))(row),
        )

    assert_as_the_loop(subject, f, (0, None), ROWS, ROWS)


def test_indexing(subject):
    def f(row, at, table):
        updated = [getattr(row.at[at], how)(table[0]) for how in ("set", "add", "max")]
        start = at[0] % 4
        return (
            (row[at], table[:, at], table[1].at[at].add(row), updated),
            gd.dynamic_update_slice(row, gd.dynamic_slice(table[2], start, 2), 3 - start),
            (gd.sort(row), gd.cumsum(row), row.argmax(), table @ row, table.sum()),
        )

    assert_as_the_loop(subject, f, (0, 0, None), ROWS, ROWS % 7 - 3, ROWS)


@gd.kernel
def chase(start, table):
    at, steps = start, 0
    while table[at] > 0 and steps < 7:
        at, steps = table[at] % len(table), steps + 1
    return at * 10 + steps


def test_kernels(subject):
    def f(row, shared):
        return (
            gd.map(chase, gd.arange(5, dtype=gd.int32), row),
            gd.map(chase, row % 5, shared),
            gd.generate(4, lambda i: row[i + 1] - shared[i]),
            gd.scan(lambda a, b: max(a, b), row),
            gd.reduce(lambda a, b: a ^ b, 0, row),
        )

    assert_as_the_loop(subject, f, (0, None), ROWS, ROWS[0])


def test_axes_nesting_and_no_lanes(subject):
    def f(x):
        outer = gd.vmap(gd.vmap(gd.subtract, (None, 0)), (0, None))(x[0], x[:, 0])
        moved = gd.vmap(lambda p: {"a": p["a"][::-1] * p["b"]}, ({"a": 1, "b": None},), -1)
        return outer, moved({"a": x, "b": x[0, 0]})["a"], gd.vmap(lambda r: r[r[0] + 99])(x[:0])

    expected = ROWS[0, :, None] - ROWS[:, 0], ROWS[::-1] * ROWS[0, 0], ROWS[:0, 0]
    for pair in zip(subject(f, ROWS), expected, strict=True):
        assert_same(*pair)


def test_each_lane_has_the_random_numbers_of_its_key(subject):
    def f(seed, shared):
        key = random.split(random.key(seed))[1]
        folded = random.fold_in(random.key(shared), seed)
        return random.bits(key, 5), random.uniform(folded, (2, 3)), random.integers(key, 3, -4, 99)

    assert_as_the_loop(subject, f, (0, None), np.uint32([0, 7, 7, 2**32 - 1]), np.uint32(5))


def assert_lanes_near(subject, f, axes, args):
    given = [
        np.stack([x, np.flip(x), x / 2]) if k == 0 else x for x, k in zip(args, axes, strict=True)
    ]
    exact = looped(f, axes, *(x.astype(float) for x in given))
    assert_near(subject(gd.vmap(f, axes), *given), exact)


def test_layers_with_mapped_inputs_or_weights(subject):
    def f(x, w, shared_x, shared_w):
        pairs = (x, shared_w), (shared_x, w), (x, w)
        return (
            *(nn.conv2d(a, b, stride=2, padding=1, groups=2) for a, b in pairs),
            *(a[0] @ b.reshape(6, -1) for a, b in pairs),
            nn.attention(x, shared_x, nn.layer_norm(x), causal=True),
        )

    args = normal((4, 5, 6), (6, 2, 3, 3), (4, 5, 6), (6, 2, 3, 3))
    assert_lanes_near(subject, f, (0, 0, None, None), args)


@pytest.mark.parametrize(
    "name",
    [
        "perceptron",
        *(pytest.param(x, marks=pytest.mark.sweep) for x in ("loops", "kernels", "customised")),
    ],
)
def test_a_gradient_for_each_lane(subject, name):
    f, args = MODELS[name]
    assert_lanes_near(subject, gradient(f, args), (0, *[None] * (len(args) - 1)), args)


@gd.kernel
def checked(x, table):
    assert x != 13, "unlucky"
    return table[x]


def fallible(row, at):
    """Each of the five elements of `at` can make it fail at a place of its own."""
    total = row[at[0]]
    total += gd.cond(at[1] > 0, lambda: row[at[1]], lambda: row[0])
    total += gd.fori_loop(0, at[2], lambda i, a: a + row[i], total)
    total += gd.map(checked, at[3:4], row)[0]
    return row.at[at[4]].add(total)


def test_the_failure_is_that_of_the_lowest_lane(subject):
    mapped, once = gd.jit(gd.vmap(fallible), on=subject.target), gd.jit(fallible, on="cpu")
    plantings = [
        {(2, 0): 5},
        {(3, 1): 6},
        {(1, 2): 9},
        {(0, 3): 13},
        {(2, 3): -6},
        {(3, 4): -7},
        {(3, 0): 8, (1, 4): 9},  # The lower lane fails at a later line.
        {(2, 2): 6, (1, 3): 13, (3, 1): 7},
        {(1, 1): 7, (1, 4): 9, (2, 0): 5},
    ]
    for planted in plantings:
        at = np.ones((4, 5), np.int32)
        for place, index in planted.items():
            at[place] = index
        lane = min(planted)[0]
        got, expected = mapped(ROWS, at).failure(), once(ROWS[lane], at[lane]).failure()
        assert (type(got), got.message, got.where) == (
            type(expected),
            expected.message,
            expected.where,
        )
        assert (got.lane, expected.lane) == (lane, None), planted
    at = np.ones((4, 5), np.int32)
    assert_same(value(mapped(ROWS, at)), *looped(fallible, (0, 0), ROWS, at))


def test_a_nested_failure_names_the_outer_lane(subject):
    at = np.zeros((4, 3), np.int32)
    at[2, 1], at[2, 2], at[3, 0] = 6, 7, 8
    f = gd.vmap(gd.vmap(lambda row, i: row[i], (None, 0)))
    error = gd.jit(f, on=subject.target)(ROWS, at).failure()
    assert (error.message, error.lane) == ("index 6 is out of range for axis 0 of length 5", 2)
