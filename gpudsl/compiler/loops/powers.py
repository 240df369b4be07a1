"""Powers whose exponent is a small, constant multiple of a half, from products and a square root.

x ** 2.5   ->  x * x * sqrt(x)
x ** -1.5  ->  1 / (x * sqrt(x))
x ** 12    ->  repeated squares, whose rounding errors are kept and added at the end

Each result is within 3.5 ulp, and has C99's special cases. It overflows or underflows only where
the true value does.
"""

import math

from gpudsl.compiler.loops import floats
from gpudsl.compiler.loops.builder import Term

_MOST_ROUNDINGS = 4  # The last costs half an ulp, and each of the others at most one.
_HEADROOM = 60  # In binary places. It is more than subnormals add to the range of a float64.


def constant_power(x: Term, exponent: float) -> Term:
    """`x ** exponent`, for one of the exponents in `CONSTANT_POWERS`."""
    size = abs(exponent)
    whole, has_root, is_reciprocal = int(size), size % 1 != 0, exponent < 0
    if size == 0:
        return x.like(1.0).splat(x.lanes)
    if has_root:  # Unlike `sqrt`, `pow` takes no notice of the sign of a zero or an infinity.
        x = (x == -math.inf).select(math.inf, x + 0.0)
    is_compensated = whole - 1 + 2 * has_root + is_reciprocal > _MOST_ROUNDINGS
    unit = x.like(1.0)
    if is_compensated or exponent < -1:
        # Scaled towards 1, the product and its error are normal wherever the result is in range.
        shift, is_large = 2 * math.ceil(_HEADROOM / (2 * size)), abs(x) > 1.0
        x *= is_large.select(x.like(2.0**-shift), 2.0**shift)
        restored = math.copysign(shift, exponent) * size
        unit = is_large.select(x.like(2.0**restored), 2.0**-restored)
    if not whole:
        result = x.apply("sqrt")
    else:
        result = _compensated_power(x, whole) if is_compensated else whole_power(x, whole)
        result = result * x.apply("sqrt") if has_root else result
    return unit / result if is_reciprocal else result * unit if is_compensated else result


def whole_power(x: Term, n: int) -> Term:
    """`x ** n` by repeated squaring, for an `n` of at least 1."""
    result = x
    for bit in f"{n:b}"[1:]:
        result = result * result * x if bit == "1" else result * result
    return result


def _compensated_power(x: Term, n: int) -> Term:
    """As `whole_power`, but in double words, so that it is in effect rounded once."""
    high, low = x, None
    for bit in f"{n:b}"[1:]:
        square, error = floats.two_product(high, high)
        high, low = square, error if low is None else low.mad(high + high, error)
        if bit == "1":
            high, error = floats.two_product(high, x)
            low = low.mad(x, error)
    assert low is not None
    return ((high != 0.0) & (abs(high) < math.inf)).select(high + low, high)
