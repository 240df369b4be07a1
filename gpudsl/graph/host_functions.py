"""The float64 functions that NumPy lacks or gets less than right, for the oracle and the host."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpudsl.graph.casting import Array


def _logaddexp(x: Array, y: Array) -> Any:
    """NumPy rounds `x - y`, and the exponential multiplies that error by up to 745."""
    high, low = np.maximum(x, y), np.minimum(x, y)
    gap = low - high
    from_high = gap - low
    lost = (low - (gap - from_high)) - (high + from_high)
    small = np.exp(gap)
    refined = high + np.log1p(small + small * lost)
    return np.where(np.isfinite(lost), refined, high)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "erf": np.vectorize(math.erf, otypes=[float]),
    "erfc": np.vectorize(math.erfc, otypes=[float]),
    "logaddexp": _logaddexp,
}
