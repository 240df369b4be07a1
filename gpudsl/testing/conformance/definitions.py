"""Reference results and comparisons, computed with Python's exact integers and fractions."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np

import gpudsl as gd

INTEGERS = [gd.int8, gd.int16, gd.int32, gd.int64, gd.uint8, gd.uint16, gd.uint32, gd.uint64]
FLOATS = [gd.float16, gd.bfloat16, gd.float32, gd.float64]
DTYPES = [gd.bool, *INTEGERS, *FLOATS]
# Lengths at and next to the widths of vectors, warps, tiles, blocks and a block's chunk of work.
WIDTHS = [width + by for width in (64, 128, 256, 512, 1024, 2048) for by in (-1, 0, 1)]


def wrap(value, dtype):
    limits = np.iinfo(dtype)
    return (value - limits.min) % (1 << limits.bits) + limits.min


def last_place(value, dtype):
    """The distance between neighbouring floats of `dtype` at the fraction `value`."""
    form, size = ml_dtypes.finfo(dtype), abs(value)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= Fraction(2) ** exponent > size
    return Fraction(2) ** (max(exponent if size else form.minexp, form.minexp) - form.nmant)


def convert(value, dtype):
    """A Python number as `dtype`, given back as a Python number."""
    if dtype is gd.bool:
        return value != 0
    if dtype in INTEGERS:
        if not isinstance(value, float):
            return wrap(int(value), dtype)
        limits = np.iinfo(dtype)
        return 0 if math.isnan(value) else int(min(max(value, limits.min), limits.max))
    if value == 0 or not math.isfinite(value):
        return float(value)
    step = last_place(Fraction(value), dtype)
    nearest = round(abs(Fraction(value)) / step) * step  # Python rounds a tie to even.
    too_large = nearest > Fraction(float(ml_dtypes.finfo(dtype).max))
    return math.copysign(math.inf if too_large else float(nearest), value)


def numbers(array):
    """The elements as Python numbers."""
    with np.errstate(invalid="ignore"):
        return (array.astype(np.float64) if array.dtype.type in FLOATS else array).ravel().tolist()


def special_values(dtype):
    """The edges of `dtype`, and a few ordinary values."""
    if dtype is gd.bool:
        return np.array([False, True])
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        small = [0, 1, 2, 3, 7, 8, 31, 32, 63, 64, 100, limits.bits - 1, limits.bits]
        values = [*small, *(-each for each in small), limits.min, limits.min + 1, limits.max]
        return np.unique(np.array([wrap(each, dtype) for each in values], dtype))
    form = ml_dtypes.finfo(dtype)
    sizes = [0, 0.1, 0.5, 1, 1.5, 2, 3, 7.3, 1000, form.tiny, form.smallest_subnormal, form.max]
    sizes = [*map(float, sizes), math.inf]
    return np.array([*sizes, *(-each for each in sizes), math.nan]).astype(dtype)


def random_bits(dtype, count, seed=0):
    """Values from the whole range of `dtype`."""
    random = np.random.default_rng(seed)
    if dtype is gd.bool:
        return random.random(count) < 0.5
    return np.frombuffer(random.bytes(count * np.dtype(dtype).itemsize), dtype)


def same_bits(a, b):
    """For each element, whether its bits are equal or both are NaN."""
    with np.errstate(invalid="ignore"):
        return (a.view(f"u{a.itemsize}") == b.view(f"u{a.itemsize}")) | ((a != a) & (b != b))


def assert_same(actual, expected, what=""):
    """Equal in dtype, shape and bits, except that any NaN matches any NaN."""
    expected = np.asarray(expected)
    assert isinstance(actual, np.ndarray), what
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), what
    a, b = actual.ravel(), expected.ravel()
    at = np.flatnonzero(~same_bits(a, b))[:5]
    assert not at.size, f"{what}: at {at}, {a[at]} is not {b[at]}"
