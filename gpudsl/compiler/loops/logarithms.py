"""The logarithms, and what is built on them: inverse hyperbolic functions, `logaddexp` and `pow`.

With `x = 2^n (1 + f)` and `s = f / (f + 2)`, `log(x) = n ln 2 + 2 atanh(s)`.
"""

import math
from decimal import Decimal
from fractions import Fraction

import numpy as np

from gpudsl.base.dtypes import I32
from gpudsl.compiler.loops import floats
from gpudsl.compiler.loops.builder import Number, Term
from gpudsl.compiler.loops.exponentials import exp
from gpudsl.compiler.loops.polynomials import LN2, LN10, Polynomial, series


def _atanh_tail(z: Decimal, power: int) -> Decimal:
    """The terms of `2 atanh(s)` from `s ** power` on, over that power, for `z = s^2`."""
    return series(lambda k: z * (2 * k + power - 2) / (2 * k + power)) * 2 / power


_MOST_Z = 0.0295  # (3 - 2 sqrt(2))^2
_LOG_TAIL = Polynomial(lambda z: _atanh_tail(z, 3), 0, _MOST_Z, (2, 6))
_PRECISE_LOG_TAIL = Polynomial(lambda z: _atanh_tail(z, 5), 0, _MOST_Z, (3, 7))
_PAST_EXP = 1000.0  # The exponential of a number this large is 0 or infinite, in either type.


def _decompose(x: Term, *, may_be_subnormal: bool = True) -> tuple[Term, Term]:
    """`n` and `f` such that `x = 2^n (1 + f)`, with `1 + f` between `sqrt(1/2)` and `sqrt(2)`."""
    form = floats.float_format(x)
    bias: Number = form.bias
    if may_be_subnormal:
        subnormal = x < 2.0 ** (1 - form.bias)
        x = subnormal.select(x * 2.0**form.mantissa, x)
        bias = subnormal.select(x.like(form.bias + form.mantissa), form.bias)
    root = int(np.array(math.sqrt(0.5), x.dtype).view(form.bits))
    bits = x.bitcast(form.bits) + ((form.bias << form.mantissa) - root)
    m = ((bits & ((1 << form.mantissa) - 1)) + root).bitcast(x.dtype)
    return (bits >> form.mantissa).convert(I32).convert(x.dtype) - bias, m - 1.0


def _beyond_first_term(f: Term) -> tuple[Term, Term]:
    """Two factors of `log(1 + f) - f`, so that the exact `f` can be added last."""
    s = f / (f + 2.0)
    z = s * s
    return s, z.mad(_LOG_TAIL(z), -f)


def _or_special(x: Term, usual: Term) -> Term:
    special = (x == 0.0).select(-math.inf, (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(usual, special)


def log(x: Term) -> Term:
    """The natural logarithm."""
    (n, f), (ln2_high, ln2_low) = _decompose(x), floats.split_for_exponent(LN2, x)
    s, rest = _beyond_first_term(f)
    return _or_special(x, n.mad(ln2_high, f + s.mad(rest, n * ln2_low)))


def _log_to_base(x: Term, ln_base: Fraction) -> Term:
    """Only the last rounding matters, so a power of the base gives its exponent exactly."""
    (n, f), (scale, scale_low) = _decompose(x), floats.high_and_low(1 / ln_base, x)
    s, rest = _beyond_first_term(f)
    small = (s * rest).mad(scale, f * scale_low)
    if ln_base == LN2:
        return _or_special(x, n + f.mad(scale, small))
    high, low = floats.split_for_exponent(LN2 / ln_base, x)
    return _or_special(x, n.mad(high, f.mad(scale, n.mad(low, small))))


def log2(x: Term) -> Term:
    """The logarithm to base 2."""
    return _log_to_base(x, LN2)


def log10(x: Term) -> Term:
    """The logarithm to base 10."""
    return _log_to_base(x, LN10)


def _log1p(x: Term, doubled: Term | None = None) -> Term:
    """`log(1 + x)` for a finite `x` above -1, or of twice `1 + x` where `doubled` holds."""
    u, (ln2_high, ln2_low) = x + 1.0, floats.split_for_exponent(LN2, x)
    n, f = _decompose(u, may_be_subnormal=False)
    n = n if doubled is None else doubled.select(n + 1.0, n)
    s, rest = _beyond_first_term(f)
    error = x - (u - 1.0)  # Exact, until `x` is so large that it does not matter.
    return n.mad(ln2_high, f + s.mad(rest, n.mad(ln2_low, error / u)))


def log1p(x: Term) -> Term:
    """The logarithm of the rounded `1 + x`, plus a first-order term for the rounding error."""
    return (x == 0.0).select(x, _or_special(x + 1.0, _log1p(x)))


def _inverse_hyperbolic(magnitude: Term, excess: Term) -> Term:
    """`log1p(excess)`, or `log(2 |x|)` where that is equal, before squares in `excess` overflow."""
    large = magnitude > 4.0 * 2 ** floats.float_format(magnitude).mantissa
    return (magnitude < math.inf).select(_log1p(large.select(magnitude, excess), large), magnitude)


def asinh(x: Term) -> Term:
    """`log(|x| + sqrt(x^2 + 1))`, with the 1 taken out of the root."""
    magnitude, z = abs(x), x * x
    excess = magnitude + z / ((z + 1.0).apply("sqrt") + 1.0)
    return floats.times_sign(_inverse_hyperbolic(magnitude, excess), x)


def acosh(x: Term) -> Term:
    """`log(x + sqrt(x^2 - 1))`, in terms of `x - 1`."""
    t = x - 1.0
    return (x < 1.0).select(math.nan, _inverse_hyperbolic(x, t + t.mad(t, t + t).apply("sqrt")))


def atanh(x: Term) -> Term:
    """Half of `log((1 + |x|) / (1 - |x|))`, with the 1 taken out of the quotient."""
    magnitude = abs(x)
    inside = _log1p((magnitude + magnitude) / (1.0 - magnitude)) * 0.5
    edge = (magnitude == 1.0).select(x.like(math.inf), math.nan)
    return floats.times_sign((magnitude < 1.0).select(inside, edge), x)


def logaddexp(x: Term, y: Term) -> Term:
    """`high + log1p(exp(low - high))`. The exponential would magnify the difference's rounding."""
    rises = x < y
    high, low = rises.select(y, x), rises.select(x, y)
    gap, error = floats.two_sum(low, -high)
    shift = floats.float_format(x).width  # Keeps the exponential normal wherever it can matter.
    scaled = exp(gap, (gap > -_PAST_EXP).select(error, 0.0), halvings=-shift)
    small = (x == y).select(1.0, scaled * 0.5**shift)  # Equal infinities have no difference.
    both_tiny = abs(high) + small < 0.5**shift
    return both_tiny.select(high.mad(2.0**shift, scaled) * 0.5**shift, high + _log1p(small))


def _double_word_log(x: Term) -> tuple[Term, Term]:
    """`log(x)` as the sum of two floats, good to about 11 bits more than one has."""
    (n, f), (ln2_high, ln2_low) = _decompose(x), floats.split_for_exponent(LN2, x)
    two_thirds, two_thirds_low = floats.high_and_low(Fraction(2, 3), x)
    d, d_low = floats.two_sum(f, f.like(2.0))
    s = f / d
    s_low = ((-s).apply("fma", d, f) - s * d_low) / d
    z, z_low = floats.two_product(s, s)
    cube, cube_low = floats.two_product(s, z)
    cube_low += s.mad(z_low, z * s_low * 3.0)
    third, third_low = floats.two_product(cube, cube.like(two_thirds))
    third_low += cube.mad(two_thirds_low, cube_low * two_thirds)
    rest = (cube * z).mad(_PRECISE_LOG_TAIL(z), s_low.mad(2.0, third_low))
    high, first_error = floats.two_sum(n * ln2_high, s * 2.0)
    high, second_error = floats.two_sum(high, third)
    high, low = floats.two_sum(high, n.mad(ln2_low, rest + (first_error + second_error)))
    return _or_special(x, high), low


def power(x: Term, y: Term) -> Term:
    """`exp(y log |x|)` in more precision than the result has, with C99's special cases."""
    magnitude = abs(x)
    high, low = _double_word_log(magnitude)
    product, error = floats.two_product(y, high)
    result = exp(product, (abs(product) < _PAST_EXP).select(y.mad(low, error), 0.0))
    result = ((magnitude == 1.0) & (y == y)).select(1.0, result)
    is_integer = y.apply("floor") == y
    odd = is_integer & ((y * 0.5).apply("floor") != y * 0.5)
    result = odd.select(floats.times_sign(result, x), result)
    result = ((x < 0.0) & (magnitude < math.inf) & ~is_integer).select(math.nan, result)
    return ((y == 0.0) | (x == 1.0)).select(1.0, result)
