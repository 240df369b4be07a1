"""The scalar operations in NumPy, and the settings of a run of the oracle."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpudsl.base.casting import Array, cast
from gpudsl.base.dtypes import C128, F32, F64, DType, is_bfloat16, is_complex, is_float
from gpudsl.base.host_functions import FUNCTIONS
from gpudsl.graph.graph import Operation
from gpudsl.graph.primitives import Call
from gpudsl.graph.scalar_ops import SCALAR_OPS
from gpudsl.interpreters.cpu import complex_scalars


class Settings(NamedTuple):
    """`debug` enables printing. `adjust(op, operands, value, dtype)` may replace a step's value.

    `library(call, operands)` may stand in for NumPy's `fft` and `linalg`.
    """

    debug: bool = False
    adjust: Callable[[Operation, Sequence[Array], Array, DType], Array] = lambda op, xs, x, _: x
    library: Callable[[Call, Sequence[Array]], list[Array]] | None = None


def apply(name: str, *xs: Array) -> Any:
    """Applies a scalar operation. The result may be wider than its dtype: the caller rounds it."""
    if name == "complex" or is_complex(xs[-1].dtype):
        return complex_scalars.apply(name, *xs)
    if name == "nextafter":  # The neighbour in the operands' own type.
        return np.where(xs[0] == xs[1], xs[1], np.nextafter(*xs))
    rule = _RULES.get(name) or SCALAR_OPS[name].ufunc
    assert rule is not None
    if name in IN_FLOAT64:
        return rule(*map(wide, xs))
    return rule(*(cast(x, F32) if is_bfloat16(x.dtype) else x for x in xs))


def wide(x: Array) -> Array:
    """`x` as float64, if it is a float, and as complex128 if it is complex."""
    return cast(x, F64) if is_float(x.dtype) else cast(x, C128) if is_complex(x.dtype) else x


def _pow(x: Array, y: Array) -> Any:
    if is_float(x.dtype):
        # Given a single exponent, NumPy takes 0.5 to mean sqrt, which differs at -0 and -inf.
        return np.where((y == 0.5) & ((x == 0) | np.isinf(x)), abs(x), wide(x) ** wide(y))
    return np.where(y >= 0, x ** np.maximum(y, 0), np.where(abs(x) == 1, x ** (y & 1), 0))


def _minimum(x: Array, y: Array) -> Any:
    return np.where(x == y, np.where(np.signbit(x), x, y), np.minimum(x, y))


def _maximum(x: Array, y: Array) -> Any:
    return np.where(x == y, np.where(np.signbit(x), y, x), np.maximum(x, y))


_RULES: dict[str, Callable[..., Any]] = {
    "cast": lambda x: x,
    "where": np.where,
    "pow": _pow,
    "minimum": _minimum,
    "maximum": _maximum,
    **FUNCTIONS,
}
# NumPy's float32 forms of these can be several ulp off.
IN_FLOAT64 = {
    *("exp", "expm1", "log", "log1p", "log2", "log10", "logaddexp", "hypot", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
}
