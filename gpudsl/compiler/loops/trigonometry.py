"""The circular functions, their inverses and `hypot`."""

import math
from decimal import Decimal

from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.loops.functions import Curve, in_two, layout, times_sign
from gpudsl.compiler.loops.number_parts import signbit
from gpudsl.compiler.loops.polynomials import pi, series
from gpudsl.compiler.loops.quadrants import quarter_turns


def _wave(z: Decimal, power: int) -> Decimal:
    """The series of `sin(r)` or `cos(r)` from `r ** power` on, over that term, for `z = r^2`."""
    return series(lambda k: -z / ((2 * k + power - 1) * (2 * k + power)))


def _asin_over_x(z: Decimal) -> Decimal:
    return series(lambda k: z * (2 * k - 1) ** 2 / (2 * k * (2 * k + 1)))


def _atan_over_x(z: Decimal) -> Decimal:
    """Euler's series, which converges at 1 too."""
    return series(lambda k: 2 * k * z / ((2 * k + 1) * (1 + z))) / (1 + z)


# Each is (f(r) - r) / r^3 in z = r^2, or for the cosine (f(r) - 1) / r^2.
_MOST_Z = 0.619  # A little over (pi / 4)^2
_SIN_TAIL = Curve(lambda z: -_wave(z, 3) / 6, 0, _MOST_Z, (2, 5))
_COS_TAIL = Curve(lambda z: -_wave(z, 2) / 2, 0, _MOST_Z, (3, 6))
_TAN_TAIL = Curve(lambda z: (_wave(z, 1) / _wave(z, 0) - 1) / z, 0, _MOST_Z, (6, 14))
_ASIN_TAIL = Curve(lambda z: (_asin_over_x(z) - 1) / z, 0, 0.25, (4, 12))
_ATAN_TAIL = Curve(lambda z: (_atan_over_x(z) - 1) / z, 0, 1, (8, 19))


def _odd(tail: Curve, r: Term, z: Term) -> Term:
    return (r * z).mad(tail(z), r)


def _sine(turns: Term, r: Term) -> Term:
    z = r * r
    result = ((turns & 1) != 0).select(z.mad(_COS_TAIL(z), 1.0), _odd(_SIN_TAIL, r, z))
    return times_sign(result, turns << layout(r).width - 2)


def sin(x: Term) -> Term:
    """The sine or the cosine of the rest, with the sign of its quadrant."""
    return times_sign(_sine(*quarter_turns(abs(x))), x)


def cos(x: Term) -> Term:
    """The sine, a quarter turn later."""
    turns, r = quarter_turns(abs(x))
    return _sine(turns + 1, r)


def tan(x: Term) -> Term:
    """The tangent of the rest, or in every other quadrant minus its reciprocal."""
    turns, r = quarter_turns(abs(x))
    result = _odd(_TAN_TAIL, r, r * r)
    return times_sign(((turns & 1) != 0).select(x.like(-1.0) / result, result), x)


def _short_of(quarters: int, angle: Term) -> Term:
    """`quarters * pi / 2 - angle`."""
    high, low = in_two(quarters * pi() / 2, angle)
    return high - (angle - low)


def _folded_asin(size: Term) -> tuple[Term, Term]:
    """Whether `size` is over a half, and there `acos(size) / 2`, and elsewhere `asin(size)`."""
    steep = size > 0.5
    z = steep.select(size.mad(-0.5, 0.5), size * size)
    return steep, _odd(_ASIN_TAIL, steep.select(z.apply("sqrt"), size), z)


def asin(x: Term) -> Term:
    """The inverse sine."""
    steep, angle = _folded_asin(abs(x))
    return times_sign(steep.select(_short_of(1, angle + angle), angle), x)


def acos(x: Term) -> Term:
    """The inverse cosine."""
    steep, angle = _folded_asin(abs(x))
    near_end = (x < 0.0).select(_short_of(2, angle + angle), angle + angle)
    return steep.select(near_end, _short_of(1, times_sign(angle, x)))


def _first_quadrant(steep: Term, slope: Term) -> Term:
    """The angle of a `slope` up to 1, which where `steep` holds is taken from the vertical."""
    angle = _odd(_ATAN_TAIL, slope, slope * slope)
    return steep.select(_short_of(1, angle), angle)


def atan(x: Term) -> Term:
    """The inverse tangent."""
    size = abs(x)
    steep = size > 1.0
    return times_sign(_first_quadrant(steep, steep.select(x.like(1.0) / size, size)), x)


def atan2(y: Term, x: Term) -> Term:
    """The angle of the point `(x, y)`. Two zeros lie on the axis, and two infinities halfway."""
    rise, run = abs(y), abs(x)
    steep = rise > run
    slope = steep.select(run, rise) / steep.select(rise, run)
    slope = (rise == run).select((run == 0.0).select(x.like(0.0), 1.0), slope)
    angle = _first_quadrant(steep, slope)
    return times_sign(signbit(x).select(_short_of(2, angle), angle), y)


def hypot(x: Term, y: Term) -> Term:
    """Large and small operands are scaled by a power of two, so that their squares are normal."""
    bias, a, b = layout(x).bias, abs(x), abs(y)
    limit, factor = 2.0 ** (bias // 3), x.like(2.0 ** (bias * 7 // 10))
    inverse = 0.5 ** (bias * 7 // 10)
    large, small = a + b > limit, a + b < 1 / limit
    scale = small.select(factor, large.select(inverse, x.like(1.0)))
    back = large.select(factor, small.select(inverse, x.like(1.0)))
    u, v = a * scale, b * scale
    result = u.mad(u, v * v).apply("sqrt") * back
    return ((a == math.inf) | (b == math.inf)).select(math.inf, result)  # Even beside a NaN.
