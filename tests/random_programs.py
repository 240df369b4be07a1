"""Seeded random functions of tensors, whose right answer is exact.

Data are wrapping integers, or floats that hold small whole numbers, so any order of a sum gives the
same bits and a result can be compared with the oracle's for equality.
"""

import math
import random

import numpy as np

import gpudsl as gd

LENGTHS = [1, 2, 3, 3, 4, 5, 7, 8, 9, 16, 17, 31, 33, 64, 70, 130, 300, 1100]
DTYPES = ["int32", "int32", "int64", "int8", "uint16", "float32", "float32", "float64"]
MOST_ELEMENTS = 60_000


def random_shape(rng, lengths):
    while True:
        shape = tuple(rng.choice(lengths) for _ in range(rng.choice([0, 1, 1, 2, 2, 2, 3, 3, 4])))
        if math.prod(shape) <= MOST_ELEMENTS:
            return shape


def small(x):
    """Keeps floats whole and small, so that products and sums of them stay exact."""
    if x.dtype == gd.bool:
        return x.astype(gd.int32)
    return gd.clip(x, -7.0, 7.0) if x.dtype.kind == "f" else x


def some_axes(rng, x):
    return tuple(rng.sample(range(x.ndim), rng.randint(min(1, x.ndim), x.ndim)))


def sliced(rng, x, _):
    def entry(length):
        if length and rng.random() < 0.15:
            return rng.randrange(-length, length)
        ends = [None, None, None, 1, 2, -1, -2, length // 2]
        return slice(rng.choice(ends), rng.choice(ends), rng.choice([1, 1, 1, -1, 2, 3, -2, 5]))

    return x[tuple(entry(n) if rng.random() < 0.6 else slice(None) for n in x.shape)]


def reshaped(rng, x, _):
    shape, rest = [], x.size
    while rest > 1 and len(shape) < 3 and rng.random() < 0.7:
        shape.append(rng.choice([d for d in range(1, min(rest, 400) + 1) if rest % d == 0]))
        rest //= shape[-1]
    shape.insert(rng.randint(0, len(shape)), rest)
    return x.reshape(shape)


def reduced(rng, x, _):
    name = rng.choice(["sum", "sum", "sum", "min", "max", "argmin", "argmax"])
    keep = {"dtype": x.dtype} if name == "sum" and rng.random() < 0.7 else {}
    return getattr(gd, name)(x, some_axes(rng, x), keepdims=rng.random() < 0.5, **keep)


def normalised(rng, x, _):
    """The shape of softmax: a costly value that is both reduced and used."""
    axes = some_axes(rng, x)
    e = small((x - x.max(axes, keepdims=True)) % 5)
    return e - e.sum(axes, keepdims=True, dtype=e.dtype)


def combined(rng, x, y):
    return rng.choice([gd.add, gd.subtract, gd.multiply, gd.maximum, gd.minimum, gd.less])(x, y)


def outer(rng, x, y):
    x, y = (gd.expand_dims(each, rng.randint(0, each.ndim)) for each in (x, y))
    return combined(rng, x, y)


def stencil(rng, x, _):
    before = (slice(None),) * rng.randrange(max(x.ndim, 1))
    return x[(*before, slice(1, None))] + x[(*before, slice(None, -1))]


def neighbours(rng, x, y):
    """A stencil over part of a costly value, most of which is then never used."""
    costly = small(reduced(rng, x, y))
    part = costly[
        tuple(rng.choice([0, slice(None), slice(None)]) if n else slice(None) for n in costly.shape)
    ]
    return stencil(rng, part, y)


MOVES = [
    neighbours,
    sliced,
    reshaped,
    reduced,
    reduced,
    normalised,
    combined,
    combined,
    outer,
    outer,
    stencil,
    lambda rng, x, _: x.transpose(rng.sample(range(x.ndim), x.ndim)),
    lambda rng, x, _: x * rng.choice([2, 3]) + 1,
    lambda rng, x, _: x // rng.choice([2, 3]),
    lambda rng, x, _: small(x.astype(rng.choice(DTYPES)) % 8),
    lambda rng, x, y: gd.where(x > y, x, y + 1),
    lambda rng, x, y: x @ y,
    lambda rng, x, y: x @ y.mT,
    lambda rng, x, y: x.mT @ y,
    lambda rng, x, _: gd.broadcast_to(x, (rng.choice([2, 5]), *x.shape)),
]


def random_program(seed):
    """A function and its arguments."""
    rng, data = random.Random(seed), np.random.default_rng(seed)
    lengths = rng.sample(LENGTHS, 3) + [0] * (rng.random() < 0.03)
    dtype = rng.choice(DTYPES)
    shapes = [random_shape(rng, lengths) for _ in range(rng.randint(1, 4))]
    arrays = [np.asarray(data.integers(-7, 8, shape)).astype(dtype) for shape in shapes]

    def function(*inputs):
        rng, pool = random.Random(seed), list(inputs)
        wanted = len(pool) + rng.randint(1, 14)
        for _ in range(300):
            x = pool[-1] if rng.random() < 0.6 else rng.choice(pool)
            try:
                made = rng.choice(MOVES)(rng, x, rng.choice(pool))
            except gd.InvalidShape:
                continue
            if made.size <= MOST_ELEMENTS and made.ndim <= 5:
                if made.dtype.kind == "f" and x.dtype.kind != "f" and made.dtype != dtype:
                    made = gd.clip(made, -7.0, 7.0)
                pool.append(small(made))
            if len(pool) == wanted:
                break
        return [pool[-1], *rng.sample(pool, rng.choice([0, 0, 1, min(2, len(pool))]))]

    return function, arrays
