"""The true values of the math functions, from mpmath, and how far a result is from them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import mpmath
import numpy as np

_BITS = 120
_FAR = 2000  # Stands for any larger argument, where the result has long stopped changing.


def _saturating(f: Callable[[Any], Any], limit: int = _FAR) -> Callable[[Any], Any]:
    return lambda x: f(max(-limit, min(x, limit)))


def _logaddexp(x: Any, y: Any) -> Any:
    return max(x, y) + mpmath.log1p(mpmath.exp(-min(abs(x - y), _FAR)))


def _pow(x: Any, y: Any) -> Any:
    if x < 0 and y != mpmath.floor(y):
        return mpmath.nan
    sign = -1 if x < 0 and int(y) % 2 else 1
    return sign * _saturating(mpmath.exp)(y * mpmath.log(abs(x)))


TRUE: dict[str, Callable[..., Any]] = {
    "exp": _saturating(mpmath.exp),
    "expm1": _saturating(mpmath.expm1),
    "log": mpmath.log,
    "log1p": mpmath.log1p,
    "log2": lambda x: mpmath.log(x, 2),
    "log10": mpmath.log10,
    "logaddexp": _logaddexp,
    "pow": _pow,
    "hypot": mpmath.hypot,
    "rsqrt": lambda x: 1 / mpmath.sqrt(x),
    **{name: getattr(mpmath, name) for name in ("sin", "cos", "tan")},
    **{name: getattr(mpmath, name) for name in ("asin", "acos", "atan", "atan2")},
    **{name: _saturating(getattr(mpmath, name)) for name in ("sinh", "cosh", "tanh")},
    **{name: getattr(mpmath, name) for name in ("asinh", "acosh", "atanh")},
    **{name: _saturating(getattr(mpmath, name), 30) for name in ("erf", "erfc")},
}
_NOT_IN_NUMPY = {"erf": math.erf, "erfc": math.erfc, "rsqrt": lambda x: 1 / np.sqrt(x)}


def _true(name: str, xs: Sequence[float]) -> Any:
    """An mpmath number, or for a zero, an infinity or NaN a float."""
    if all(x != 0 and math.isfinite(x) for x in xs):
        found = TRUE[name](*map(mpmath.mpf, xs))
        if isinstance(found, mpmath.mpc):
            return math.nan
    else:  # mpmath has no -0. NumPy's functions follow C99 here.
        exact = float((_NOT_IN_NUMPY.get(name) or getattr(np, name))(*xs))
        if name == "pow" and xs[1] == 0.5 and not math.isnan(xs[0]):  # NumPy takes it for sqrt.
            exact = abs(xs[0])
        if exact == 0 or not math.isfinite(exact):
            return exact
        signed_zeros = name == "atan2" and (xs[0] == 0 or all(map(math.isinf, xs)))
        is_limit = signed_zeros or name == "pow" or any(map(math.isnan, xs))
        found = mpmath.mpf(exact) if is_limit else TRUE[name](*map(mpmath.mpf, xs))
    return found if found and mpmath.isfinite(found) else float(found)


class Truth(NamedTuple):
    """True values, each as `(whole + fraction) * 2 ** place`, where `2 ** place` is its ulp.

    `whole` is also the value where `is_special`: a zero, an infinity or NaN that must be met.
    """

    whole: np.ndarray
    fraction: np.ndarray
    place: np.ndarray
    is_special: np.ndarray

    def errors(self, got: np.ndarray) -> np.ndarray:
        """Errors in ulp. An infinity stands for every value past the largest float."""
        form = ml_dtypes.finfo(got.dtype)
        with np.errstate(all="ignore"):
            x = got.astype(np.float64)
            apart = abs(np.ldexp(x, -self.place) - self.whole - self.fraction)
            short = np.ldexp(1.0, form.maxexp - self.place) - abs(self.whole + self.fraction)
            apart = np.where(np.isinf(x), np.maximum(short, 0), apart)
            same_sign = np.signbit(x) == np.signbit(self.whole)
            is_met = ((x == self.whole) & same_sign) | (np.isnan(x) & np.isnan(self.whole))
            apart = np.where(np.isnan(apart) | (np.isinf(x) & ~same_sign), np.inf, apart)
            return np.where(self.is_special, np.where(is_met, 0, np.inf), apart)

    def is_subnormal(self, dtype: Any, slack: float = 0) -> np.ndarray:
        """Whether the true value is subnormal, or no more than `slack` ulp larger."""
        form = ml_dtypes.finfo(dtype)
        least_normal = np.ldexp(1.0, form.minexp - self.place)
        size = abs(np.where(self.is_special, np.inf, self.whole) + self.fraction)
        return size < least_normal + slack


def truth(name: str, xs: Sequence[np.ndarray]) -> Truth:
    """The function's true values at these arguments, in the ulp of their dtype.

    The two terms of `logaddexp` cancel where its larger operand is negative and the result is
    nearer to 0. There the ulp is that of the operand.
    """
    form, rows = ml_dtypes.finfo(xs[0].dtype), []
    with mpmath.workprec(_BITS), np.errstate(all="ignore"):
        for each in zip(*(x.astype(np.float64).tolist() for x in xs), strict=True):
            exact = _true(name, each)
            if isinstance(exact, float):
                rows.append((exact, 0.0, 0, True))
                continue
            size = max(abs(exact), -max(each)) if name == "logaddexp" else exact
            place = max(mpmath.frexp(size)[1] - 1, form.minexp) - form.nmant
            scaled = mpmath.ldexp(exact, -place)
            whole = math.copysign(int(scaled), mpmath.sign(exact))
            rows.append((whole, float(scaled - whole), place, False))
    return Truth(*map(np.array, zip(*rows, strict=True)))
