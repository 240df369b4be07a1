import functools
import itertools
import operator

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing.conformance.definitions import assert_same
from gpudsl.testing.conformance.subject import value

MODULUS = 1_000_003


@gd.kernel
def compose(f, g):
    """Affine maps, `f` first. It does not commute."""
    return f[0] * g[0] % MODULUS, (f[1] * g[0] + g[1]) % MODULUS


def maps(*shape):
    return tuple(np.random.default_rng(0).integers(1, MODULUS, (2, *shape)))


def check_order(subject, lengths):
    def folds(xs):
        return [(gd.reduce(compose, (3, 5), x), gd.scan(compose, x)) for x in xs]

    xs = [maps(length) for length in lengths]
    for x, (total, running) in zip(xs, subject(folds, xs), strict=True):
        pairs = list(zip(*(each.tolist() for each in x), strict=True))
        assert tuple(total) == functools.reduce(compose, pairs, (3, 5))
        assert list(zip(*running, strict=True)) == list(itertools.accumulate(pairs, compose))


def test_operands_keep_their_order(subject):
    check_order(subject, [0, 1, 9, 75])


def test_order_at_lengths_around_the_powers_of_the_group(subject):
    """The tree is the same graph for every interpreter, so the slow ones get one length."""
    lengths = [*range(2, 19), *(8**k + by for k in (2, 3, 4) for by in (-1, 0, 1, 7, 8))]
    check_order(subject, lengths if subject.target == "cpu" else [64])


def test_axes(subject):
    x = maps(3, 2, 4)

    def folds(x):
        start = (gd.asarray([1, 2]), 0)
        return gd.reduce(compose, start, x, axis=(2, 0)), gd.scan(compose, x, axis=-2)

    total, running = subject(folds, x)
    for j in range(2):
        pairs = zip(*(each[:, j].ravel() for each in x), strict=True)
        assert (total[0][j], total[1][j]) == functools.reduce(compose, pairs, (j + 1, 0))
    first, second = ((x[0][:, j], x[1][:, j]) for j in range(2))
    for found, *expected in zip(running, first, compose(first, second), strict=True):
        assert_same(found, np.stack(expected, 1))


@pytest.mark.filterwarnings("ignore:.*starts from a Python int")
def test_empty_shapes_and_the_types_of_totals(subject):
    def folds(empty, x, flags):
        return (
            gd.reduce(operator.add, 7, empty, axis=1),
            gd.reduce(operator.add, 7, empty, axis=0),
            gd.scan(max, empty),
            gd.map(abs, empty),
            gd.reduce(lambda a, b: a + b, 0.5, x),
            gd.reduce(lambda a, b: a + b, 0, flags),
            gd.scan(gd.maximum, x),
        )

    empty, x = np.zeros((2, 0), np.int8), np.float32([1, -2, 4])
    found = subject(folds, empty, x, x > 0)
    expected = np.int8([7, 7]), empty[0], empty, empty, np.float32(3.5), 2, np.float32([1, 1, 4])
    for pair in zip(found, expected, strict=True):
        assert_same(*pair)


def test_generate(subject):
    def made():
        grid = gd.generate((2, 3), lambda i, j: (10 * i + j, i == j))
        return *grid, gd.generate(3, lambda i: 7), gd.generate((), lambda: gd.float32(1.5))

    expected = [[0, 1, 2], [10, 11, 12]], np.eye(2, 3, dtype=bool), [7, 7, 7], np.float32(1.5)
    for pair in zip(subject(made), expected, strict=True):
        assert_same(*pair)


def test_filter(interpreter):
    x, y = np.arange(12).reshape(3, 4), np.float32([0, 9, 1, 20])
    programs = [gd.filter(lambda n: n % 3, x), gd.filter(lambda p: p[0] < p[1], (x, y))]
    kept, pair = value(gd.run(gd.sequence(programs).flat_map(gd.download), interpreter))
    assert_same(kept, x[x % 3 != 0])
    assert_same(pair[0], x[x < y])
    assert_same(pair[1], np.broadcast_to(y, x.shape)[x < y])


@pytest.mark.parametrize("pred", [3, lambda: 1, lambda x: (x, x), lambda x: {x}])
def test_filter_fails_and_does_not_raise(pred):
    program = gd.filter(pred, [1, 2])
    assert isinstance(gd.run(program, "cpu").failure(), gd.InvalidArgument)
