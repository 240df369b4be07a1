"""Small inputs of the kinds on which tensor compilers have given wrong answers."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing.conformance.definitions import assert_same

f, i, inf, nan = np.float32, np.int32, np.inf, np.nan
MIN, MAX = -(2**31), 2**31 - 1

CASES = {
    "max keeps NaN": (gd.max, [f([1, nan, 3])], f(nan)),
    "argmax finds NaN": (gd.argmax, [f([1, nan, 3])], np.int64(1)),
    "sort puts NaN last": (gd.sort, [f([1, nan, 2, 0])], f([0, 1, 2, nan])),
    "adding zero clears the sign of a ceiling": (
        lambda x: 1 / (gd.ceil(x) + 0.0),
        [f([-0.5])],
        f([inf]),
    ),
    "minimum of zeros": (gd.minimum, [f([-0.0, 0]), f([0, -0.0])], f([-0.0, -0.0])),
    "floor division": (
        gd.floor_divide,
        [i([-7, 7, 3, MIN]), i([2, -2, 0, -1])],
        i([-4, -4, 0, MIN]),
    ),
    "remainder": (gd.remainder, [i([-5, 5, 3, MIN]), i([3, -3, 0, -1])], i([1, -1, 0, 0])),
    "long shifts": (gd.bitwise_right_shift, [i([1, -8, 8]), i([32, 40, 1])], i([0, -1, 4])),
    "a cast saturates": (lambda x: x.astype(i), [f([nan, inf, -3e9, -1.9])], i([0, MAX, MIN, -1])),
    "a float16 sum down a column": (
        lambda x: x.sum(axis=0),
        [np.ones((3000, 2), np.float16)],
        np.float16([3000, 3000]),
    ),
    "a negative stride": (lambda x: 2 * x, [np.arange(4, dtype=f)[::-1]], f([6, 4, 2, 0])),
    "a big-endian input": (gd.max, [np.array([0, 1], ">f4")], f(1)),
    "the last scatter wins": (
        lambda x, k, v: x.at[k].set(v),
        [i([0, 0, 0]), i([1, 2, 1]), i([3, 4, 2])],
        i([0, 2, 4]),
    ),
    "empty dot": (gd.matmul, [f([]), f([])], f(0)),
    "tanh saturates": (gd.tanh, [f([50, -1e30, 3e38, 1e-20])], f([1, -1, 1, 1e-20])),
    "a sum of negative zeros": (gd.sum, [f([-0.0] * 40)], f(0)),
    "the most negative integer as a literal": (
        lambda n: gd.where(n > 0, n, -(2**63)),
        [np.int64([1, 0])],
        np.int64([1, -(2**63)]),
    ),
    "narrow integers wrap at each step": (
        lambda n: (n * n) // 3 + (n << 4 >> 4),
        [np.int8([100, -128])],
        np.int8([9, 0]),
    ),
    "uint16 products do not overflow an int": (
        lambda n: (n * n).astype(gd.int64),
        [np.uint16([65535])],
        np.int64([1]),
    ),
    "argmax of the least values": (gd.argmax, [np.int32([-(2**31)] * 70)], np.int64(0)),
    "argmin of the greatest values": (gd.argmin, [np.uint64([2**64 - 1] * 70)], np.int64(0)),
    "a batch past the grid limit": (
        lambda a, b: gd.sum(a @ b),
        [np.ones((65536, 2, 4), f), np.ones((65536, 4, 1), f)],
        f(524288),
    ),
}


def test_known_traps(call):
    given = {name: arguments for name, (_, arguments, _) in CASES.items()}
    got = call(lambda given: {name: CASES[name][0](*given[name]) for name in given}, given)
    for name, (_, _, expected) in CASES.items():
        assert_same(got[name], expected, name)


def test_a_long_sum_and_a_large_angle_stay_accurate(call):
    total, sine = call(
        lambda x, angle: (x.sum(), gd.sin(angle)), np.full(10**6, 1 / 255, f), f([1e10])
    )
    assert (total.dtype, sine.dtype) == (f, f)
    assert total == pytest.approx(3921.5688, rel=1e-6)
    assert sine[0] == pytest.approx(-0.48750603, rel=1e-6)


def test_subnormals_count(call):
    x = f([0, 1e-45, -1e-45])
    call.assert_follows(call(gd.argmax, x), np.argmax, x)


def test_known_failures(call):
    with pytest.raises(gd.InvalidShape, match="empty"):
        call(gd.max, f([]))
    with pytest.raises(gd.InvalidArgument, match="index 3 is out of range for axis 0 of length 3"):
        call(gd.take, f([1, 2, 3]), i([0, 3]))


def test_more_outputs_than_a_kernel_has_buffers(call):
    x = np.arange(5, dtype=f)
    assert_same(np.array(call(lambda x: [x + k for k in range(70)], x)), x + f(range(70))[:, None])


def test_more_scalars_than_a_kernel_has_room_for(call):
    x, scalars = f([0, 1]), tuple(map(float, range(1100)))
    assert_same(call(lambda x, scalars: sum(scalars, x), x, scalars), x + f(sum(scalars)))
