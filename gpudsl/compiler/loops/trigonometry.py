"""The circular functions, their inverses and `hypot`."""

import math
from decimal import Decimal

from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.loops.floats import float_format, high_and_low, times_sign
from gpudsl.compiler.loops.number_parts import signbit
from gpudsl.compiler.loops.polynomials import Polynomial, pi, series
from gpudsl.compiler.loops.range_reduction import reduce_angle


def _taylor(z: Decimal, power: int) -> Decimal:
    """The series of `sin(r)` or `cos(r)` from `r ** power` on, over that term, for `z = r^2`."""
    return series(lambda k: -z / ((2 * k + power - 1) * (2 * k + power)))


def _asin_over_x(z: Decimal) -> Decimal:
    return series(lambda k: z * (2 * k - 1) ** 2 / (2 * k * (2 * k + 1)))


def _atan_over_x(z: Decimal) -> Decimal:
    """Euler's series, which converges at 1 too."""
    return series(lambda k: 2 * k * z / ((2 * k + 1) * (1 + z))) / (1 + z)


# Each is (f(r) - r) / r^3 in z = r^2, or for the cosine (f(r) - 1) / r^2.
_MOST_Z = 0.619  # A little over (pi / 4)^2
_SIN_TAIL = Polynomial(lambda z: -_taylor(z, 3) / 6, 0, _MOST_Z, (2, 5))
_COS_TAIL = Polynomial(lambda z: -_taylor(z, 2) / 2, 0, _MOST_Z, (3, 6))
_TAN_TAIL = Polynomial(lambda z: (_taylor(z, 1) / _taylor(z, 0) - 1) / z, 0, _MOST_Z, (6, 14))
_ASIN_TAIL = Polynomial(lambda z: (_asin_over_x(z) - 1) / z, 0, 0.25, (4, 12))
_ATAN_TAIL = Polynomial(lambda z: (_atan_over_x(z) - 1) / z, 0, 1, (8, 19))


def _odd(tail: Polynomial, r: Term, z: Term) -> Term:
    return (r * z).mad(tail(z), r)


def _sine(quadrant: Term, r: Term) -> Term:
    z = r * r
    result = ((quadrant & 1) != 0).select(z.mad(_COS_TAIL(z), 1.0), _odd(_SIN_TAIL, r, z))
    return times_sign(result, quadrant << float_format(r).width - 2)


def sin(x: Term) -> Term:
    """The sine or the cosine of the reduced angle, with the sign of its quadrant."""
    return times_sign(_sine(*reduce_angle(abs(x))), x)


def cos(x: Term) -> Term:
    """The sine, one quadrant later."""
    quadrant, r = reduce_angle(abs(x))
    return _sine(quadrant + 1, r)


def tan(x: Term) -> Term:
    """The tangent of the reduced angle, or in odd quadrants minus its reciprocal."""
    quadrant, r = reduce_angle(abs(x))
    result = _odd(_TAN_TAIL, r, r * r)
    return times_sign(((quadrant & 1) != 0).select(x.like(-1.0) / result, result), x)


def _complement(quadrants: int, angle: Term) -> Term:
    """`quadrants * pi / 2 - angle`."""
    high, low = high_and_low(quadrants * pi() / 2, angle)
    return high - (angle - low)


def _folded_asin(magnitude: Term) -> tuple[Term, Term]:
    """Whether `|x|` is over a half, and there `acos(|x|) / 2`, and elsewhere `asin(|x|)`."""
    steep = magnitude > 0.5
    z = steep.select(magnitude.mad(-0.5, 0.5), magnitude * magnitude)
    return steep, _odd(_ASIN_TAIL, steep.select(z.apply("sqrt"), magnitude), z)


def asin(x: Term) -> Term:
    """The inverse sine."""
    steep, angle = _folded_asin(abs(x))
    return times_sign(steep.select(_complement(1, angle + angle), angle), x)


def acos(x: Term) -> Term:
    """The inverse cosine."""
    steep, angle = _folded_asin(abs(x))
    near_end = (x < 0.0).select(_complement(2, angle + angle), angle + angle)
    return steep.select(near_end, _complement(1, times_sign(angle, x)))


def _first_quadrant(steep: Term, slope: Term) -> Term:
    """The angle of a `slope` up to 1, which where `steep` holds is taken from the vertical."""
    angle = _odd(_ATAN_TAIL, slope, slope * slope)
    return steep.select(_complement(1, angle), angle)


def atan(x: Term) -> Term:
    """The inverse tangent."""
    magnitude = abs(x)
    steep = magnitude > 1.0
    return times_sign(_first_quadrant(steep, steep.select(x.like(1.0) / magnitude, magnitude)), x)


def atan2(y: Term, x: Term) -> Term:
    """The angle of the point `(x, y)`. Two zeros lie on the axis, and two infinities halfway."""
    rise, run = abs(y), abs(x)
    steep = rise > run
    slope = steep.select(run, rise) / steep.select(rise, run)
    slope = (rise == run).select((run == 0.0).select(x.like(0.0), 1.0), slope)
    angle = _first_quadrant(steep, slope)
    return times_sign(signbit(x).select(_complement(2, angle), angle), y)


def hypot(x: Term, y: Term) -> Term:
    """Large and small operands are scaled by a power of two, so that their squares are normal."""
    bias, a, b = float_format(x).bias, abs(x), abs(y)
    limit, factor = 2.0 ** (bias // 3), x.like(2.0 ** (bias * 7 // 10))
    inverse = 0.5 ** (bias * 7 // 10)
    large, small = a + b > limit, a + b < 1 / limit
    scale = small.select(factor, large.select(inverse, x.like(1.0)))
    back = large.select(factor, small.select(inverse, x.like(1.0)))
    u, v = a * scale, b * scale
    result = u.mad(u, v * v).apply("sqrt") * back
    return ((a == math.inf) | (b == math.inf)).select(math.inf, result)  # Even beside a NaN.
