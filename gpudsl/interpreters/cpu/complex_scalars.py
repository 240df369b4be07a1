"""The scalar operations on complex numbers: NumPy's, in complex128, but where they go wrong.

NumPy's product may be contracted, its quotient and `sign` overflow early, its `log1p` cancels, and
a few of its special values are not those of the Array API.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpudsl.base.casting import Array
from gpudsl.base.dtypes import C128, complex_dtype
from gpudsl.graph.scalar_ops import SCALAR_OPS


def apply(name: str, *xs: Array) -> Any:
    """Applies a scalar operation. The result may be wider than its dtype: the caller rounds it."""
    if name in _EXACT:
        return _EXACT[name](*xs)
    rule = _RULES.get(name) or SCALAR_OPS[name].ufunc
    assert rule is not None
    return rule(*(x.astype(C128) for x in xs))


def from_parts(real: Any, imag: Any) -> Array:
    """`real + imag * 1j`, with no arithmetic to make NaN of an infinity."""
    real, imag = np.broadcast_arrays(real, imag)
    z = np.empty(real.shape, complex_dtype(real.dtype))
    z.real, z.imag = real, imag
    return z


def _multiply(z: Array, w: Array) -> Array:
    return from_parts(z.real * w.real - z.imag * w.imag, z.real * w.imag + z.imag * w.real)


def ldexp(z: Array, exponent: Any) -> Array:
    """`z * 2 ** exponent`."""
    return from_parts(np.ldexp(z.real, exponent), np.ldexp(z.imag, exponent))


def frexp(z: Array) -> tuple[Array, Array]:
    """A mantissa whose larger part is near 1, and an exponent."""
    _, exponent = np.frexp(np.maximum(abs(z.real), abs(z.imag)))
    return ldexp(z, -exponent), exponent


def _divide(z: Array, w: Array) -> Array:
    (top, high), (bottom, low) = frexp(z), frexp(w)
    product, norm = _multiply(top, bottom.conj()), bottom.real**2 + bottom.imag**2
    product = np.where(w == 0, top, product)
    quotient = ldexp(from_parts(product.real / norm, product.imag / norm), high - low)
    return np.where(np.isinf(w) & np.isfinite(z), 0, quotient)


def _sign(z: Array) -> Array:
    mantissa, _ = frexp(z)
    size = np.where(z == 0, 1, abs(mantissa))
    return np.where(
        np.isnan(z), complex(np.nan, np.nan), from_parts(mantissa.real / size, mantissa.imag / size)
    )


def _expm1(z: Array) -> Array:
    return np.where(
        abs(z.real) < 1, from_parts(np.expm1(z).real + 0, np.exp(z).imag), np.exp(z) - 1
    )


def _log1p(z: Array) -> Array:
    x, y = z.real, z.imag
    far = np.log(from_parts(x + 1, y))
    return from_parts(np.where(abs(z) < 0.5, np.log1p(x * (2 + x) + y * y) / 2, far.real), far.imag)


def _log_in_base(base: float) -> Callable[[Array], Array]:
    return lambda z: from_parts(np.log(z).real / np.log(base), np.log(z).imag / np.log(base))


def _pow(z: Array, w: Array) -> Array:
    of_zero = np.where(w.real > 0, 0, complex(np.nan, np.nan))
    return np.where(w == 0, 1, np.where(z == 0, of_zero, np.exp(_multiply(w, np.log(z)))))


def _tanh(z: Array) -> Array:
    at_infinity = from_parts(np.sign(z.real), np.copysign(0, z.imag))
    result = np.where(np.isinf(z.real), at_infinity, np.tanh(z))
    return from_parts(np.where(z.real == 0, z.real, result.real), result.imag)


def _acosh(z: Array) -> Array:
    result = np.arccosh(z)
    return np.where((z.real == 0) & np.isnan(z.imag), complex(np.nan, np.pi / 2), result)


def _swapped(z: Array) -> Array:
    return from_parts(z.imag, z.real)


_EXACT: dict[str, Callable[..., Any]] = {
    "cast": lambda z: z,
    "where": np.where,
    "real": np.real,
    "imag": np.imag,
    "complex": from_parts,
    "multiply": _multiply,
}
_RULES: dict[str, Callable[..., Any]] = {
    "divide": _divide,
    "sign": _sign,
    "expm1": _expm1,
    "log1p": _log1p,
    "log2": _log_in_base(2),
    "log10": _log_in_base(10),
    "pow": _pow,
    "tanh": _tanh,
    "tan": lambda z: _swapped(_tanh(_swapped(z))),
    "acosh": _acosh,
}
