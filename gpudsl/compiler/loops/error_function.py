"""`erf` and `erfc`. Away from 0 both come from the smooth `erfcx(x) = exp(x^2) erfc(x)`."""

from decimal import Decimal

from gpudsl.base.dtypes import F32, F64
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.loops.exponentials import exp
from gpudsl.compiler.loops.floats import at_most, times_sign, two_product
from gpudsl.compiler.loops.polynomials import Polynomial, pi, series


def _root_pi() -> Decimal:
    return (Decimal(pi().numerator) / pi().denominator).sqrt()


def _erf_over_x(z: Decimal) -> Decimal:
    return 2 / _root_pi() * (-z).exp() * series(lambda k: 2 * z / (2 * k + 1))


def _erfcx(x: Decimal) -> Decimal:
    if x < 6:  # The difference loses 17 digits at most.
        return (x * x).exp() * (1 - x * _erf_over_x(x * x))
    fraction = x
    for k in range(100, 0, -1):  # Laplace's continued fraction.
        fraction = x + k / (2 * fraction)
    return 1 / (fraction * _root_pi())


def _excess(centred: Decimal) -> Decimal:
    """`((1 + 2x) erfcx(x) - 1) / q`, where `q = x / (x + _KNEE)` is `centred + 1/2`."""
    q = centred + Decimal("0.5")
    x = _KNEE * q / (1 - q)
    return ((1 + 2 * x) * _erfcx(x) - 1) / q


_KNEE = 3
_ERF_IS_ONE = {F32: 4.0, F64: 6.0}
_ERFC_IS_ZERO = {F32: 10.1, F64: 27.3}
_MIDDLE = 2

_NEAR = Polynomial(lambda z: _erf_over_x(z) - 1, 0, 1, (6, 11))
_LOG_ERFCX = {
    dtype: Polynomial(lambda t: _erfcx(t + _MIDDLE).ln(), 1 - _MIDDLE, end - _MIDDLE, (8, 23))
    for dtype, end in _ERF_IS_ONE.items()
}
_EXCESS = {
    dtype: Polynomial(_excess, -0.5, end / (end + _KNEE) - 0.5, (9, 22))
    for dtype, end in _ERFC_IS_ZERO.items()
}


def erf(x: Term) -> Term:
    """A polynomial up to 1. Beyond that `1 - erfc(x)`, whose second term needs few digits."""
    magnitude = at_most(abs(x), _ERF_IS_ONE[x.dtype])
    z = magnitude * magnitude
    far = 1.0 - exp(_LOG_ERFCX[x.dtype](magnitude - _MIDDLE) - z)
    return times_sign((magnitude < 1.0).select(magnitude.mad(_NEAR(z), magnitude), far), x)


def erfc(x: Term) -> Term:
    """`exp(-x^2) / (1 + 2x)` times a factor near 1, which also corrects their rounding errors."""
    magnitude = at_most(abs(x), _ERFC_IS_ZERO[x.dtype])
    z, z_error = two_product(magnitude, magnitude)
    divisor = magnitude.mad(2.0, 1.0)
    q = magnitude / (magnitude + _KNEE)
    excess = q * _EXCESS[x.dtype](q - 0.5)
    correction = z_error + magnitude.mad(2.0, 1.0 - divisor) / divisor
    gaussian = exp(-z)
    result = gaussian.mad(excess - correction.mad(excess, correction), gaussian) / divisor
    return (x < 0.0).select(2.0 - result, result)
