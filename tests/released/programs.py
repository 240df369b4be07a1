"""The functions that the fixtures hold, their arguments, and the check of their outcomes.

Recorded failures name lines of this file, so the functions must stay on their lines.
"""

import math
import os
from typing import NamedTuple

import numpy as np

import gpudsl as gd


def wave(*shape, dtype=np.float32):
    """Multiples of 1/16 between -2 and 2, which are the same bits on every host."""
    return ((np.arange(math.prod(shape)) * 37 % 61 - 30) / 16).reshape(shape).astype(dtype)


WEIGHTS = wave(8, 5)


def views(x):
    joined = gd.concat([x.T[::2], gd.broadcast_to(x[:, 0], (2, 4))])
    windows = gd.sliding_window_view(x.reshape(-1), 3)
    return joined + gd.arange(4).astype(gd.float32), windows.max(axis=1)


def ordering(x):
    return gd.argsort(x), gd.cumulative_sum(x, axis=1), gd.argmax(x, axis=0), gd.prod(x, axis=1)


def indexing(x, rows):
    return x[rows], x.at[rows].add(1.5), x.at[rows].set(0.0)


def composites(x, q, k, v):
    return gd.nn.softmax(x @ WEIGHTS), gd.nn.attention(q, k, v, causal=True)


def control(x, count):
    def step(i, total):
        return gd.cond(i % 2 == 0, lambda t: t + x[i], lambda t: t * 0.5, total)

    total = gd.fori_loop(0, count, step, x[0])
    halved = gd.while_loop(lambda y: gd.max(y) > 0.25, lambda y: y / 2, x)
    return total, halved, gd.fori_loop(0, 3, lambda i, y: y * y - 1, x)


@gd.kernel
def gcd(a: int, b: int) -> int:
    return a if b == 0 else gcd(b, a % b)


@gd.kernel
def digit_score(n: int, scores: gd.Tensor1[gd.int64]) -> int:
    assert n >= 0, "n is negative"
    gd.debug_print("n is", n)
    counts = [0] * 4
    while n > 0:
        counts[n % 4] += 1
        n //= 4
    return scores[counts[1]] + gcd(counts[0] + 6, len(scores))


def kernels(numbers, scores):
    return gd.map(digit_score, numbers, scores), gd.scan(lambda a, b: max(a, b), numbers)


def constants(x, scale, offset):
    special = gd.where(x > 1, math.inf, gd.where(x < -1, math.nan, x * -0.0))
    half = x.astype(gd.bfloat16) * 3 + x.astype(gd.float16).astype(gd.bfloat16)
    return special, half.astype(gd.float32), x * scale + offset, (x > 0).astype(gd.uint8) + 255


class Pair(NamedTuple):
    low: object
    high: object


def trees(named, pair, mode):
    total = named["a"] + named["b"][0]
    return {"pair": Pair(pair.high, total), 7: [pair.low * 2, None], "mode": (mode, 2.5, True)}


ARGUMENTS = {
    views: (wave(4, 6),),
    ordering: (wave(3, 7),),
    indexing: (wave(5, 3), np.int32([4, -1, 0, 2])),
    composites: (wave(6, 8), wave(2, 16, 8), wave(2, 16, 8) / 2, wave(2, 16, 8) + 1),
    control: (wave(6), np.array(5)),
    kernels: (np.int64([0, 5, 21, 400, 7]), np.int64([10, 20, 30, 40])),
    constants: (wave(9), 0.5, np.float32(3)),
    trees: ({"a": wave(3), "b": [wave(3) * 2]}, Pair(wave(2), wave(4, dtype=np.int16)), "fast"),
}


def everything(arguments):
    return {f.__name__: f(*arguments[f.__name__]) for f in ARGUMENTS}


FUNCTIONS = {f.__name__: f for f in (*ARGUMENTS, everything)}
GOOD = {f.__name__: arguments for f, arguments in ARGUMENTS.items()}
# For each fault, the function that fails, and its arguments.
FAULTS = {
    "gather": ("indexing", (wave(5, 3), np.int32([4, -6, 0, 5]))),
    "index in a loop": ("control", (wave(6), np.array(9))),
    "index in a kernel": ("kernels", (np.int64([0, 5, 85, 400, 7]), np.int64([10, 20, 30, 40]))),
    "assertion": ("kernels", (np.int64([0, 5, -1, 400, 7]), np.int64([10, 20, 30, 40]))),
}


def calls(name):
    """The arguments of each call of a function, by the name of its fault or else `good`."""
    if name == "everything":
        return {"good": (GOOD,)} | {k: (GOOD | {f: args},) for k, (f, args) in FAULTS.items()}
    return {"good": GOOD[name]} | {k: args for k, (f, args) in FAULTS.items() if f == name}


def flatten(outcome):
    """The leaves of a result by their paths, or the parts of a failure, as JSON's values."""

    def leaves(path, tree):
        if isinstance(tree, np.ndarray | np.generic):
            values = tree.ravel().tolist()
            yield path, {"dtype": str(tree.dtype), "shape": list(tree.shape), "values": values}
        elif isinstance(tree, dict | tuple | list):
            keys = tree if isinstance(tree, dict) else getattr(tree, "_fields", range(len(tree)))
            for key, item in zip(keys, tree.values() if keys is tree else tree, strict=True):
                yield from leaves(f"{path}/{type(tree).__name__}[{key!r}]", item)
        else:
            yield path, tree

    if isinstance(outcome, gd.GPUFailed):
        error = outcome.failure()
        where = os.path.basename(error.where)
        return {"failure": type(error).__name__, "message": error.message, "where": where}
    return dict(leaves("", outcome.unwrap()))


def assert_as_recorded(outcome, recorded):
    """Floats may differ by rounding. All else is exact, the sign of a zero too."""
    found = flatten(outcome)
    assert list(found) == list(recorded), found
    for path, want in recorded.items():
        if isinstance(want, dict) and want["dtype"].startswith("float"):
            values = found[path].pop("values")
            np.testing.assert_allclose(values, want["values"], rtol=1e-5, atol=1e-6, err_msg=path)
            zeros = np.equal(want["values"], 0)
            assert np.array_equal(np.signbit(values)[zeros], np.signbit(want["values"])[zeros]), (
                path
            )
            found[path]["values"] = want["values"]
        assert found[path] == want, path
