"""Evaluates float64 operations on scalars on the host, for a device that has no float64."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpudsl.base.casting import Array, cast
from gpudsl.base.dtypes import F32, I32, DType
from gpudsl.base.host_functions import FUNCTIONS
from gpudsl.graph.scalar_ops import SCALAR_OPS

_INFINITY = 0x7F800000  # The bits of that float32.


def _pow(x: Array, y: Array) -> Any:
    # NumPy takes an exponent of 0.5 to mean sqrt, which differs from C99 at -0 and -inf.
    return np.power(abs(x) if y == 0.5 and (x == 0 or np.isinf(x)) else x, y)


_RULES: dict[str, Callable[..., Any]] = {
    "cast": lambda x: x,
    "bitcast": lambda x: x.view(np.uint64 if x.dtype == np.float64 else np.float64),
    "where": np.where,
    "pow": _pow,
    "minimum": lambda x, y: (x if np.signbit(x) else y) if x == y else np.minimum(x, y),
    "maximum": lambda x, y: (y if np.signbit(x) else x) if x == y else np.maximum(x, y),
    **FUNCTIONS,
}


def apply(name: str, operands: Sequence[Array], dtype: DType) -> Array:
    """A cast, or a scalar operation that works in float64."""
    rule = _RULES.get(name) or SCALAR_OPS[name].ufunc
    assert rule is not None
    with np.errstate(all="ignore"):
        return cast(np.asarray(rule(*operands)), dtype)


def _float32_of(rank: int) -> float:
    return math.copysign(float(np.int32(abs(rank)).view(F32)), rank)


def integer_bound(name: str, scalar_first: bool, dtype: DType, end: int, x: Array) -> Array:
    """One bound of the integers `n` for which the float64 comparison of `n` with `x` holds.

    `end` is 0 for the least and 1 for the greatest. If there is none, the least is the larger.
    A float32 is represented by its rank: the bits of its magnitude as an int32, with its sign.
    """
    value = float(x)
    number: Callable[[int], float] = _float32_of if dtype == F32 else float
    least, most = (
        (-_INFINITY, _INFINITY) if dtype == F32 else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )

    def first(holds: Callable[[float], bool]) -> int:  # `bisect` cannot index 2^64 integers.
        low, high = least, most + 1
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if holds(number(middle)) else (middle + 1, high)
        return low

    first_at_least, first_above = first(value.__le__), first(value.__lt__)
    if name == "equal":
        start, stop = first_at_least, first_above
    elif scalar_first:
        start, stop = first_above if name == "less" else first_at_least, most + 1
    else:
        start, stop = least, first_at_least if name == "less" else first_above
    ends = (1, 0) if start >= stop or math.isnan(value) else (start, stop - 1)
    return np.array(ends[end], I32 if dtype == F32 else dtype)
