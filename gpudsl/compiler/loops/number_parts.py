"""The exact functions: whole parts, signs and neighbours.

Those that work on bits take a float of any size as it is, and so keep subnormals on every device.
"""

import math

import numpy as np

from gpudsl.base.dtypes import is_float
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.loops.functions import layout, times_sign


def floor(x: Term) -> Term:
    """The whole number at or below `x`."""
    return x.apply("floor")


def ceil(x: Term) -> Term:
    """The whole number at or above `x`."""
    return -floor(-x)


def trunc(x: Term) -> Term:
    """`x` without its fraction."""
    return times_sign(floor(abs(x)), x)


def rint(x: Term) -> Term:
    """The nearest whole number. The addition does the rounding, and sends a tie to the even one."""
    size, all_whole = abs(x), 2.0 ** layout(x).mantissa
    return times_sign((size < all_whole).select((size + all_whole) - all_whole, size), x)


def _fields(x: Term) -> tuple[Term, Term]:
    """The sign bit, in its place, and the other bits."""
    bits, top = x.bitcast(np.dtype(f"u{x.dtype.itemsize}")), 1 << 8 * x.dtype.itemsize - 1
    return bits & top, bits & top - 1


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
    top, size = _fields(x)
    is_own_sign = (size == 0) | (size > _bits_of(math.inf, x))
    return is_own_sign.select(size, top | _bits_of(1.0, x)).bitcast(x.dtype)


def nextafter(x: Term, y: Term) -> Term:
    """Floats of one sign are in the order of their bits."""
    (x_sign, x_size), (y_sign, y_size) = _fields(x), _fields(y)
    start, goal = x.bitcast(x_size.dtype), y.bitcast(x_size.dtype)
    shrinks = (x_sign != y_sign) | (y_size < x_size)
    step = (x_size == 0).select(y_sign | 1, shrinks.select(start - 1, start + 1))
    step = ((start == goal) | ((x_size | y_size) == 0)).select(goal, step)
    either_is_nan = x_size.apply("max", y_size) > _bits_of(math.inf, x)
    return either_is_nan.select(_bits_of(math.nan, x), step).bitcast(x.dtype)
