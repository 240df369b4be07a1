"""Small inputs of the kinds on which tensor compilers have given wrong answers."""

import numpy as np

import gpudsl as gd
from tests.definitions import assert_same

f, inf, nan = np.float32, np.inf, np.nan

CASES = {
    "max keeps NaN": (gd.max, [f([1, nan, 3])], f(nan)),
    "argmax finds NaN": (gd.argmax, [f([1, nan, 3])], np.int64(1)),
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


def test_more_outputs_than_a_kernel_has_buffers(call):
    x = np.arange(5, dtype=f)
    assert_same(np.array(call(lambda x: [x + k for k in range(70)], x)), x + f(range(70))[:, None])


def test_more_scalars_than_a_kernel_has_room_for(call):
    x, scalars = f([0, 1]), tuple(map(float, range(1100)))
    assert_same(call(lambda x, scalars: sum(scalars, x), x, scalars), x + f(sum(scalars)))
