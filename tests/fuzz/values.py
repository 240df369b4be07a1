"""What keeps the answer of a random program exact.

A tensor in the pool holds wrapping integers, or floats that are whole numbers from -7 to 7. Any
order of a sum then gives the same bits, and a result can be compared for equality.
"""

import itertools
import math
from functools import cache

import numpy as np

import gpudsl as gd

LARGEST = 7
DTYPES = [
    *[gd.int32] * 4,
    *[gd.float32] * 6,
    *[gd.int64, gd.float64] * 2,
    *[gd.int8, gd.int16, gd.uint8, gd.uint16, gd.uint32, gd.uint64, gd.float16, gd.bfloat16],
]


def is_float(x):
    return gd.isdtype(x.dtype, "real floating")


def small(x):
    """For whole numbers that may have grown."""
    if x.dtype == gd.bool:
        return x.astype(gd.int32)
    return gd.clip(x, -LARGEST, LARGEST) if is_float(x) else x


def wrapped(x):
    """Like `small`, but an error in a large sum still shows."""
    if not is_float(x):
        return small(x)
    x = gd.clip(x, -60_000, 60_000) if x.dtype == gd.float16 else x
    return x - gd.trunc(x * 0.125) * 8


def tame(x):
    """For any floats."""
    return small(gd.where(gd.isnan(x), 3, gd.floor(x)) if is_float(x) else x)


def as_float(x):
    """Whole numbers from -7 to 7, as floats."""
    return x if is_float(x) else (x % 15).astype(gd.float32) - LARGEST


def fitted(x, shape):
    """Elements of `x` in any shape: broadcast if they can be, and else repeated or cut short."""
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    if x.ndim <= len(shape) and all(size in (1, wanted) for size, wanted in pairs):
        return gd.broadcast_to(x, shape)
    if not x.size:
        return gd.zeros(shape, dtype=x.dtype)
    size = math.prod(shape)
    return gd.tile(x.reshape(-1)[:size], (-(-size // x.size),))[:size].reshape(shape)


@cache
def safe_scale(name, steps, dtype):
    """A factor by which `floor(f(x * step, ...) * factor + 0.37)` is the same for any good `f`.

    The arguments can take so few values that all are tried, and each result has 32 ulp of room.
    Between 8 and 12 bits of the largest results count. None if no such factor turns up.
    """
    whole = np.array([-0.0, *range(-LARGEST, LARGEST + 1)], dtype)
    grid = np.array(list(itertools.product(whole, repeat=len(steps)))).T
    xs = [each * np.array(step, dtype) for each, step in zip(grid, steps, strict=True)]
    results = gd.jit(getattr(gd, name), on="cpu")(*xs).unwrap().astype(np.float64)
    results = results[np.isfinite(results)]
    for top in range(4096, 256, -16):
        factor = float(np.float32(top / abs(results).max()))
        scaled = results * factor + 0.37
        if np.all(abs(scaled - np.rint(scaled)) > (abs(scaled) + 1) * 2.0**-18):
            return factor
    return None
