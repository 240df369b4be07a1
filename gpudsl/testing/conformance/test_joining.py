"""Joining, splitting and padding tensors."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing.conformance.definitions import assert_same, special_values

f = np.float32
KINDS = [gd.bool, gd.int8, gd.uint64, gd.float16, gd.bfloat16, gd.float32, gd.float64]
LENGTHS = [*(width + by for width in (8, 16, 32, 64, 256, 512) for by in (-1, 0, 1)), 5003]


def windows(xp, *args):
    return (np.lib.stride_tricks if xp is np else gd).sliding_window_view(*args)


def check(subject, work, *xs):
    found = subject(lambda *xs: work(gd, *xs), *xs)
    for at, (got, want) in enumerate(zip(found, work(np, *xs), strict=True)):
        assert_same(got, want, at)


def counting(*shape):
    return np.arange(np.prod(shape), dtype=f).reshape(shape) % 251


@pytest.mark.parametrize("dtype", KINDS)
def test_every_bit_is_moved(subject, dtype):
    def work(xp, x):
        return [
            xp.concat([x, x[:, ::-1], x[:, :0]], axis=1),
            xp.pad(x, ((0, 0), (9, 40)), "reflect"),
            xp.pad(x[0], (0, 9), constant_values=1),
            windows(xp, x, 9, 1),
        ]

    check(subject, work, np.random.default_rng(0).choice(special_values(dtype), (5, 33)))


def test_parts_around_the_widths(subject):
    def work(xp, *xs):
        return [xp.concat(xs), *(windows(xp, xp.pad(x, 3), 7).sum(1) for x in xs)]

    check(subject, work, *(counting(n) + n for n in LENGTHS))


def test_joined_values_feed_other_work(subject):
    def work(xp, x):
        return [
            xp.stack([x + 1, x * 2], axis=-1),
            xp.concat([x.sum(1), x.max(0)]) * 2,
            xp.roll(x, (5, -7), (0, 1)) - x,
            xp.tile(x, (2, 3)).sum(0),
            xp.repeat(x, 3, axis=1),
        ]

    check(subject, work, counting(31, 65))


@pytest.mark.parametrize("mode", ["constant", "edge", "wrap"])
def test_a_stencil(subject, mode):
    def work(xp, x, weights):
        return [(windows(xp, xp.pad(x, ((1, 1), (2, 2)), mode), (3, 5)) * weights).sum((2, 3))]

    check(subject, work, counting(33, 70), counting(3, 5))
