"""`exp`, `expm1` and the hyperbolic functions, from `exp(x) = 2^n exp(r)` with a small `r`."""

from gpudsl.compiler.loops import floats
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.loops.polynomials import LN2, Polynomial, horner, series

# (exp(r) - 1 - r) / r^2, for |r| <= ln(2) / 2
_EXP_TAIL = Polynomial(lambda r: series(lambda k: r / (k + 2)) / 2, -0.347, 0.347, (4, 9))
# (sinh(x) - x) / x^3, in x^2
_SINH_TAIL = Polynomial(
    lambda z: series(lambda k: z / ((2 * k + 2) * (2 * k + 3))) / 6, 0, 1, (2, 6)
)
_OVER_LN2 = 0.6932
_SATURATED = 40.0  # exp(-40) is below half the last place of 1, in either type.


def exp(x: Term, low: Term | None = None, halvings: int = 0) -> Term:
    """`e ** x / 2 ** halvings`. `low` is a correction to `x`, far below its last place."""
    form, (ln2_high, ln2_low) = floats.float_format(x), floats.split_for_exponent(LN2, x)
    x = floats.at_least(x, -(form.bias + form.mantissa + 1) * _OVER_LN2)
    x = floats.at_most(x, (form.bias + 1 + halvings) * _OVER_LN2)
    n, biased = floats.nearest_multiple(x, LN2, 2 * form.bias - halvings)
    head = n.mad(-ln2_high, x)
    if low is None:
        result = horner(n.mad(-ln2_low, head), [1.0, 1.0, *_EXP_TAIL.coefficients(x)])
    else:
        tail = n.mad(-ln2_low, low)
        r = head + tail
        first, error = floats.two_sum(x.like(1.0), head)
        result = first + (error + (r * r).mad(_EXP_TAIL(r), tail))
    # 2^n as two factors, so that results near overflow and subnormal ones come out right.
    half = biased >> 1
    for exponent in (half, biased - half):
        result *= (exponent << form.mantissa).bitcast(x.dtype)
    return result


def scaled_exp(x: Term) -> Term:
    """`e ** x` times a fixed power of two that keeps it normal, for `x <= 0`. It is cheaper."""
    form, (ln2_high, ln2_low) = floats.float_format(x), floats.split_for_exponent(LN2, x)
    offset = form.bias + form.mantissa + 1
    x = floats.at_least(x, -offset * _OVER_LN2)  # There the exponent's bits are 0.
    n, biased = floats.nearest_multiple(x, LN2, offset)
    r = n.mad(-ln2_low, n.mad(-ln2_high, x))
    power = (biased << form.mantissa).bitcast(x.dtype)
    return horner(r, [1.0, 1.0, *_EXP_TAIL.coefficients(x)]) * power


def _expm1(x: Term, halvings: int = 0) -> Term:
    """`(e ** x - 1) / 2 ** halvings`, where `2 ** (n - halvings)` is a normal number."""
    form, (ln2_high, ln2_low) = floats.float_format(x), floats.split_for_exponent(LN2, x)
    n, biased = floats.nearest_multiple(x, LN2, form.bias - halvings)
    r = n.mad(-ln2_low, n.mad(-ln2_high, x))
    scale = (biased << form.mantissa).bitcast(x.dtype)
    return scale.mad((r * r).mad(_EXP_TAIL(r), r), scale - 0.5**halvings)


def expm1(x: Term) -> Term:
    """`e ** x - 1`, computed as twice its half, since `2^n` overflows before the result does."""
    form = floats.float_format(x)
    half = _expm1(
        floats.at_most(floats.at_least(x, -_SATURATED), (form.bias + 1) * _OVER_LN2), halvings=1
    )
    return (abs(x) < 0.25**form.mantissa).select(x, half + half)


def tanh(x: Term) -> Term:
    """`e / (e + 2)` for `e = expm1(2 |x|)`, which cancels nowhere."""
    e = _expm1(floats.at_most(abs(x) * 2.0, _SATURATED))
    return floats.times_sign(e / (e + 2.0), x)


def cosh(x: Term) -> Term:
    """`h + 1 / 4h` for `h = exp(|x|) / 2`, which is finite wherever the result is."""
    half = exp(abs(x), halvings=1)
    return half + x.like(0.25) / half


def sinh(x: Term) -> Term:
    """`h - 1 / 4h` for `h = exp(|x|) / 2`, and a polynomial below 1, where those would cancel."""
    magnitude, z = abs(x), x * x
    half = exp(magnitude, halvings=1)
    near = (magnitude * z).mad(_SINH_TAIL(z), magnitude)
    return floats.times_sign((magnitude < 1.0).select(near, half - x.like(0.25) / half), x)
