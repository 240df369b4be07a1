"""`exp`, `log`, `tanh` and `pow`, without branches or tables, so that they inline and vectorise."""

import math
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import numpy as np

from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.loops.polynomials import economise, horner
from gpudsl.graph.dtypes import F32, I32, U32, U64, DType

_LN2 = sum((Fraction(2, k * 3**k) for k in range(1, 80, 2)), Fraction())  # 2 atanh(1/3)
_MOST_R = Fraction(347, 1000)  # |r| <= ln(2) / 2, in exp(x) = 2^n exp(r)
_MOST_Z = Fraction(295, 10000)  # z = s^2 <= (3 - 2 sqrt(2))^2, in log(m) = 2 atanh(s)


class _Format(NamedTuple):
    bits: DType
    mantissa: int
    bias: int
    ln2_high: float  # Short enough that its product with any exponent is exact.
    ln2_low: float
    exp_tail: list[float]  # (exp(r) - 1 - r) / r^2
    log_tail: list[float]  # (2 atanh(s) - 2s) / s^3, in z


def _atanh_series(first: int, degree: int) -> list[float]:
    series = [Fraction(2, 2 * k + first) for k in range(degree + 6)]
    return economise(series, Fraction(0), _MOST_Z, degree)


@cache
def _format(dtype: DType) -> _Format:
    bits, mantissa, bias, exp_degree, log_degree = (
        (U32, 23, 127, 4, 2) if dtype == F32 else (U64, 52, 1023, 10, 6)
    )
    unit = 1 << (mantissa - bias.bit_length() - 1)
    high = Fraction(round(_LN2 * unit), unit)
    series = [Fraction(1, math.factorial(k + 2)) for k in range(exp_degree + 5)]
    exp_tail = economise(series, -_MOST_R, _MOST_R, exp_degree)
    log_tail = _atanh_series(3, log_degree)
    return _Format(bits, mantissa, bias, float(high), float(_LN2 - high), exp_tail, log_tail)


def copysign(magnitude: Term, sign: Term) -> Term:
    """The non-negative `magnitude` with the sign bit of `sign`."""
    bits = _format(sign.dtype).bits
    top = sign.bitcast(bits) & (1 << (8 * bits.itemsize - 1))
    return (magnitude.bitcast(bits) | top).bitcast(sign.dtype)


def two_sum(a: Term, b: Term) -> tuple[Term, Term]:
    """`a + b` rounded, and exactly what the rounding lost."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def _two_product(a: Term, b: Term) -> tuple[Term, Term]:
    product = a * b
    return product, a.apply("fma", b, -product)


def _clamp(x: Term, low: float, high: float) -> Term:
    """NaN stays NaN."""
    x = (x < low).select(low, x)
    return (x > high).select(high, x)


def _count_ln2(x: Term, offset: int) -> tuple[Term, Term]:
    """`n = round(x / ln 2)`, and an integer whose low bits are `n + offset`."""
    form = _format(x.dtype)
    shifter = 1.5 * 2**form.mantissa + offset  # Adding it rounds away the fraction.
    shifted = x.mad(float(1 / _LN2), shifter)
    return shifted - shifter, shifted.bitcast(form.bits)


def exp(x: Term, low: Term | None = None) -> Term:
    """`e ** x`. `low` is a correction to `x`, far below its last place."""
    form = _format(x.dtype)
    x = _clamp(x, -(form.bias + form.mantissa + 1) * 0.6932, (form.bias + 1) * 0.6932)
    n, biased = _count_ln2(x, 2 * form.bias)
    head = n.mad(-form.ln2_high, x)
    if low is None:
        result = horner(n.mad(-form.ln2_low, head), [1.0, 1.0, *form.exp_tail])
    else:
        tail = n.mad(-form.ln2_low, low)
        r = head + tail
        first, lost = two_sum(x.like(1.0), head)
        result = first + (lost + (r * r).mad(horner(r, form.exp_tail), tail))
    # 2^n as two factors, so that results near overflow and subnormal ones come out right.
    half = biased >> 1
    for exponent in (half, biased - half):
        result *= (exponent << form.mantissa).bitcast(x.dtype)
    return result


def tanh(x: Term) -> Term:
    """`e / (e + 2)` for `e = expm1(2 |x|)`, which cancels nowhere."""
    form = _format(x.dtype)
    twice = abs(x) * 2.0
    twice = (twice > 40.0).select(40.0, twice)  # The result is 1 from there on.
    n, biased = _count_ln2(twice, form.bias)
    r = n.mad(-form.ln2_low, n.mad(-form.ln2_high, twice))
    scale = (biased << form.mantissa).bitcast(x.dtype)
    grown = scale.mad((r * r).mad(horner(r, form.exp_tail), r), scale - 1.0)
    return copysign(grown / (grown + 2.0), x)


def _split(x: Term) -> tuple[Term, Term]:
    """`n` and `f` with `x = 2^n (1 + f)` and `1 + f` between `sqrt(1/2)` and `sqrt(2)`."""
    form = _format(x.dtype)
    subnormal = x < 2.0 ** (1 - form.bias)
    x = subnormal.select(x * 2.0**form.mantissa, x)
    root = int(np.array(math.sqrt(0.5), x.dtype).view(form.bits))
    bits = x.bitcast(form.bits) + ((form.bias << form.mantissa) - root)
    m = ((bits & ((1 << form.mantissa) - 1)) + root).bitcast(x.dtype)
    n = (bits >> form.mantissa).convert(I32).convert(x.dtype)
    return n - subnormal.select(n.like(form.bias + form.mantissa), form.bias), m - 1.0


def _log_of_special(x: Term, usual: Term) -> Term:
    special = (x == 0.0).select(-math.inf, (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(usual, special)


def log(x: Term) -> Term:
    """`n ln 2 + 2 atanh(s)` for `s = f / (f + 2)`, arranged so that the exact `f` leads."""
    form = _format(x.dtype)
    n, f = _split(x)
    s = f / (f + 2.0)
    z = s * s
    correction = s.mad(z.mad(horner(z, form.log_tail), -f), n * form.ln2_low)
    return _log_of_special(x, n.mad(form.ln2_high, f + correction))


@cache
def _long_log_tail(dtype: DType) -> list[float]:
    return _atanh_series(5, 3 if dtype == F32 else 7)


def _long_log(x: Term) -> tuple[Term, Term]:
    """`log(x)` as the sum of two floats, good to about 11 bits more than one has."""
    form, two_thirds = _format(x.dtype), float(x.dtype.type(2 / 3))
    n, f = _split(x)
    d, d_low = two_sum(f, f.like(2.0))
    s = f / d
    s_low = ((-s).apply("fma", d, f) - s * d_low) / d
    z, z_low = _two_product(s, s)
    cube, cube_low = _two_product(s, z)
    cube_low += s.mad(z_low, z * s_low * 3.0)
    third, third_low = _two_product(cube, cube.like(two_thirds))
    third_low += cube.mad(float(Fraction(2, 3) - Fraction(two_thirds)), cube_low * two_thirds)
    rest = (cube * z).mad(horner(z, _long_log_tail(x.dtype)), s_low.mad(2.0, third_low))
    high, first_lost = two_sum(n * form.ln2_high, s * 2.0)
    high, second_lost = two_sum(high, third)
    high, low = two_sum(high, n.mad(form.ln2_low, rest + (first_lost + second_lost)))
    return _log_of_special(x, high), low


def power(x: Term, y: Term) -> Term:
    """`exp(y log |x|)` in more precision than the result has, with C99's special cases."""
    size = abs(x)
    high, low = _long_log(size)
    product, lost = _two_product(y, high)
    result = exp(product, (abs(product) < 1000.0).select(y.mad(low, lost), 0.0))
    result = ((size == 1.0) & (y == y)).select(1.0, result)
    whole = y.apply("floor") == y
    odd = whole & ((y * 0.5).apply("floor") != y * 0.5)
    result = odd.select(copysign(result, x), result)
    result = ((x < 0.0) & (size < math.inf) & ~whole).select(math.nan, result)
    return ((y == 0.0) | (x == 1.0)).select(1.0, result)
