"""Slices whose start is a tensor, against NumPy's, and their failures."""

import numpy as np

import gpudsl as gd
from gpudsl.testing.conformance.definitions import assert_same
from gpudsl.testing.conformance.subject import value
from gpudsl.testing.conformance.test_control import X, line

BLOCK = np.arange(4 * 9 * 5, dtype=np.int16).reshape(4, 9, 5)


def place(start, size, axis):
    return (*[slice(None)] * (axis % BLOCK.ndim), slice(start, start + size))


def out_of_range(start, size, axis, length):
    message = f"a slice of {size} from {start} is out of range for axis {axis} of length {length}"
    return gd.InvalidArgument(message)


def test_slices_and_updates_at_each_start(subject):
    kinds = [(2, 0), (1, 1), (7, 1), (9, 1), (0, 1), (3, -1)]

    def f(x, starts):
        parts = [gd.dynamic_slice(x, at, *kind) for at, kind in zip(starts, kinds, strict=True)]
        return [
            (part, gd.dynamic_update_slice(x, -part[::-1], at, axis))
            for part, at, (_, axis) in zip(parts, starts, kinds, strict=True)
        ]

    jitted = gd.jit(f, on=subject.target)
    for fraction, number in ((0, np.int32), (0.5, np.int32), (1, np.int32), (0.5, int)):
        starts = [int(fraction * (BLOCK.shape[axis] - size)) for size, axis in kinds]
        results = value(jitted(BLOCK, list(map(number, starts))))
        for (part, updated), start, kind in zip(results, starts, kinds, strict=True):
            key, expected = place(start, *kind), BLOCK.copy()
            expected[key] = -BLOCK[key][::-1]
            assert_same(part, BLOCK[key], str(key))
            assert_same(updated, expected, str(key))


def test_an_update_is_broadcast_and_cast_and_a_narrow_start_does_not_wrap(subject):
    def f(x, block, starts):
        return (
            [gd.dynamic_slice(x, start, 40) for start in starts],
            [gd.dynamic_update_slice(x, -x[:40], start) for start in starts],
            gd.dynamic_update_slice(block, np.float32([[[1.5], [-2.5]]]), starts[2], 1),
            gd.dynamic_update_slice(x[:0], x[:0], starts[2] - 3),
        )

    x, starts = np.arange(300, dtype=np.float16), (np.int8(127), np.uint8(255), np.uint64(3))
    parts, updates, broadcast, empty = subject(f, x, BLOCK, starts)
    for part, updated, start in zip(parts, updates, map(int, starts), strict=True):
        assert_same(part, x[start : start + 40])
        assert_same(updated, np.concatenate([x[:start], -x[:40], x[start + 40 :]]))
    expected = BLOCK.copy()
    expected[:, 3:5] = [[1], [-2]]
    assert_same(broadcast, expected)
    assert_same(empty, x[:0])


def test_a_slice_that_does_not_fit_fails_with_its_start_and_line(subject):
    lines = {}

    def f(x, read, write, unsigned, empty, whole):
        lines["read"], a = line(), gd.dynamic_slice(x, read, 3, axis=1)
        lines["write"], b = line(), gd.dynamic_update_slice(x, a, write, axis=1)
        lines["unsigned"], c = line(), gd.dynamic_update_slice(x, a, unsigned, axis=1)
        lines["empty"], d = line(), gd.dynamic_slice(x, empty, 0, axis=1)
        lines["whole"], e = line(), gd.dynamic_update_slice(x, -x, whole, axis=1)
        return b + c + e, d

    good = {"read": np.int64(6), "write": np.int64(6), "unsigned": np.uint64(0)}
    good |= {"empty": np.int8(9), "whole": np.int32(0)}
    bad = [(name, 3, start) for name in ("read", "write") for start in (7, -1, 2**63 - 1, -(2**63))]
    bad += [("unsigned", 3, 2**64 - 1), ("empty", 0, 10), ("empty", 0, -1), ("whole", 9, 1)]
    jitted = gd.jit(f, on=subject.target)
    for name, size, start in bad:
        error = jitted(BLOCK, **good | {name: type(good[name])(start)}).failure()
        assert (error, error.where) == (out_of_range(start, size, 1, 9), lines[name])
    assert value(jitted(BLOCK, **good))[1].shape == (4, 0, 5)


def test_overlapping_slices_in_a_loop(subject):
    lines = {}

    def f(x, passes):
        def body(i, x):
            part = gd.dynamic_slice(x, i, 3) * 2
            lines["update"], x = line(), gd.dynamic_update_slice(x, part, i + 1)
            return x

        return gd.fori_loop(0, passes, body, x), gd.fori_loop(0, 5, body, x)

    expected, jitted = X.copy(), gd.jit(f, on=subject.target)
    for i in range(5):
        expected[i + 1 : i + 4] = expected[i : i + 3] * 2
    for got in value(jitted(X, np.int32(5))):
        assert_same(got, expected)
    error = jitted(X, np.int32(1000)).failure()
    assert (error, error.where) == (out_of_range(6, 3, 0, 8), lines["update"])
