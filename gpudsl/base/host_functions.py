"""The float64 functions that NumPy lacks or computes inaccurately, for use on the host."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache, partial
from typing import Any

import numpy as np

from gpudsl.base.casting import Array

_LARGE_ANGLE = 2.0**20


def _logaddexp(x: Array, y: Array) -> Any:
    """Compensates the rounding of `x - y`, an error that `exp` magnifies up to 745 times."""
    high, low = np.maximum(x, y), np.minimum(x, y)
    gap = low - high
    from_high = gap - low
    rounding_error = (low - (gap - from_high)) - (high + from_high)
    small = np.exp(gap)
    refined = high + np.log1p(small + small * rounding_error)
    return np.where(np.isfinite(rounding_error), refined, high + 0.0)


@cache
def _half_pi() -> Fraction:
    """`pi / 2` by the series of Bailey, Borwein and Plouffe, to more bits than any angle needs."""
    bits, weights = 1280, {1: 4, 4: -2, 5: -1, 6: -1}
    terms = (
        (w << bits - 4 * k) // (8 * k + j) for k in range(bits // 4) for j, w in weights.items()
    )
    return Fraction(sum(terms), 2 << bits)


def _trigonometric(f: np.ufunc, x: Array) -> Any:
    """`sin`, `cos` or `tan`, with exact argument reduction near large multiples of `pi / 2`.

    There glibc loses up to 18 bits.
    """
    result = np.array(f(x))
    is_large = np.asarray(abs(x) > _LARGE_ANGLE)
    large = x[is_large]
    for k in np.flatnonzero(is_large)[abs(np.sin(large) * np.cos(large)) < 1 / _LARGE_ANGLE]:
        angle = Fraction(x.flat[k])
        quadrant = round(angle / _half_pi())
        rest = float(angle - quadrant * _half_pi())
        cycle = [math.sin(rest), math.cos(rest), -math.sin(rest), -math.cos(rest)]
        sine, cosine = cycle[quadrant % 4], cycle[(quadrant + 1) % 4]
        result.flat[k] = sine if f is np.sin else cosine if f is np.cos else sine / cosine
    return result


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f.__name__: partial(_trigonometric, f) for f in (np.sin, np.cos, np.tan)},
    "erf": np.vectorize(math.erf, otypes=[float]),
    "erfc": np.vectorize(math.erfc, otypes=[float]),
    "logaddexp": _logaddexp,
}
