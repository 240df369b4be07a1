"""The exact functions of floats: rounding to integers, signs, `nextafter`, `frexp` and `ldexp`.

Signs and `nextafter` take the bits of a float of any size, and so keep subnormals on every device.
"""

import math

import numpy as np

from gpudsl.base.dtypes import is_float
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.loops.floats import float_format, times_sign

_SUBNORMAL_SHIFT = 64  # Two to this power makes any subnormal number normal.


def floor(x: Term) -> Term:
    """The integer at or below `x`."""
    return x.apply("floor")


def ceil(x: Term) -> Term:
    """The integer at or above `x`."""
    return -floor(-x)


def trunc(x: Term) -> Term:
    """`x` without its fraction."""
    return times_sign(floor(abs(x)), x)


def rint(x: Term) -> Term:
    """The nearest integer, with ties to even. The addition does the rounding."""
    shifter = 2.0 ** float_format(x).mantissa  # All floats from here on are integers.
    magnitude = abs(x)
    return times_sign((magnitude < shifter).select((magnitude + shifter) - shifter, magnitude), x)


def _fields(x: Term) -> tuple[Term, Term]:
    """The sign bit, in its place, and the other bits."""
    bits, sign_bit = x.bitcast(np.dtype(f"u{x.dtype.itemsize}")), 1 << 8 * x.dtype.itemsize - 1
    return bits & sign_bit, bits & sign_bit - 1


def _bits_of(value: float, x: Term) -> int:
    return int(np.array(value, x.dtype).view(f"u{x.dtype.itemsize}"))


def signbit(x: Term) -> Term:
    """Whether the sign bit is set."""
    return _fields(x)[0] != 0


def copysign(x: Term, y: Term) -> Term:
    """`x` with the sign bit of `y`."""
    return (_fields(x)[1] | _fields(y)[0]).bitcast(x.dtype)


def sign(x: Term) -> Term:
    """-1, 0 or 1, of an integer too."""
    if not is_float(x.dtype):
        return (x < 0).select(-1, (x != 0).convert(x.dtype))
    sign_bit, magnitude = _fields(x)
    is_own_sign = (magnitude == 0) | (magnitude > _bits_of(math.inf, x))
    return is_own_sign.select(magnitude, sign_bit | _bits_of(1.0, x)).bitcast(x.dtype)


def nextafter(x: Term, y: Term) -> Term:
    """The next float after `x` towards `y`. Floats of one sign are ordered as their bits are."""
    (x_sign, x_magnitude), (y_sign, y_magnitude) = _fields(x), _fields(y)
    start, goal = x.bitcast(x_magnitude.dtype), y.bitcast(x_magnitude.dtype)
    shrinks = (x_sign != y_sign) | (y_magnitude < x_magnitude)
    step = (x_magnitude == 0).select(y_sign | 1, shrinks.select(start - 1, start + 1))
    step = ((start == goal) | ((x_magnitude | y_magnitude) == 0)).select(goal, step)
    either_is_nan = x_magnitude.apply("max", y_magnitude) > _bits_of(math.inf, x)
    return either_is_nan.select(_bits_of(math.nan, x), step).bitcast(x.dtype)


def frexp(x: Term) -> tuple[Term, Term]:
    """A mantissa of size `sqrt(1/2)` to `sqrt(2)`, and an exponent. Zero, inf and NaN stay."""
    is_subnormal = abs(x) < float(np.finfo(x.dtype).tiny)
    mantissa, exponent = frexp_of_normal(is_subnormal.select(x * 2.0**_SUBNORMAL_SHIFT, x))
    return mantissa, is_subnormal.select(exponent - _SUBNORMAL_SHIFT, exponent)


def frexp_of_normal(x: Term) -> tuple[Term, Term]:
    """`frexp`, where `x` is not subnormal."""
    form, size = float_format(x), abs(x)
    above = size.bitcast(form.signed) - _bits_of(math.sqrt(0.5), x)
    excess = ((size > 0.0) & (size < math.inf)).select(above & -1 << form.mantissa, 0)
    return (x.bitcast(form.signed) - excess).bitcast(x.dtype), excess >> form.mantissa


def ldexp(x: Term, exponent: Term) -> Term:
    """`x * 2**exponent`, rounded once. `x` is not subnormal, and `exponent` is a signed integer."""
    form, (result, own) = float_format(x), frexp_of_normal(x)
    most = 2 * (form.bias - 1)  # So that each half is the exponent of a normal float.
    total = (exponent + own.convert(exponent.dtype)).apply("min", most).apply("max", -most)
    total = total.convert(form.signed)
    for part in total >> 1, total - (total >> 1):
        result *= (part + form.bias << form.mantissa).bitcast(x.dtype)
    return result
