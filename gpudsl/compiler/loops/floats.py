"""What the math functions share: float formats, split constants and error-free transformations.

The functions themselves are in a file for each family. They use no lookup tables, so that they
inline and vectorise, and each works in its operand's type alone. None needs `mad` to be fused, and
none lets a subnormal intermediate decide a normal result.
"""

from fractions import Fraction
from typing import NamedTuple

from gpudsl.base.dtypes import F32, I32, I64, U32, U64, DType
from gpudsl.compiler.loops.builder import Term


class FloatFormat(NamedTuple):
    """The integer types of a float's size, its width, its mantissa bits and its exponent bias."""

    bits: DType
    signed: DType
    width: int
    mantissa: int
    bias: int


def float_format(x: Term) -> FloatFormat:
    """The format of `x`, which is float32 or float64."""
    fields = (U32, I32, 32, 23, 127) if x.dtype == F32 else (U64, I64, 64, 52, 1023)
    return FloatFormat(*fields)


def split_constant(value: Fraction, *places: int) -> list[float]:
    """Floats that add up to `value`: one that ends at each of these binary places, and the rest."""
    parts = []
    for place in places:
        parts.append(Fraction(round(value * 2**place), 2**place))
        value -= parts[-1]
    return [*map(float, parts), float(value)]


def split_for_exponent(value: Fraction, x: Term) -> list[float]:
    """`value` as high and low parts. The high one times any exponent of `x`'s type is exact."""
    form = float_format(x)
    return split_constant(value, form.mantissa - form.bias.bit_length() - 1)


def high_and_low(value: Fraction, x: Term) -> tuple[float, float]:
    """`value` rounded to the type of `x`, and the rounding error."""
    high = float(x.dtype.type(float(value)))
    return high, float(value - Fraction(high))


def times_sign(x: Term, sign: Term) -> Term:
    """`x`, negated if the sign bit of `sign` is set."""
    form = float_format(x)
    sign_bit = sign.bitcast(form.bits) & (1 << form.width - 1)
    return (x.bitcast(form.bits) ^ sign_bit).bitcast(x.dtype)


def at_most(x: Term, limit: float) -> Term:
    """The lesser of `x` and `limit`. NaN stays NaN."""
    return (x > limit).select(limit, x)


def at_least(x: Term, limit: float) -> Term:
    """The greater of `x` and `limit`. NaN stays NaN."""
    return (x < limit).select(limit, x)


def nearest_multiple(x: Term, unit: Fraction, offset: int = 0) -> tuple[Term, Term]:
    """`n = round(x / unit)`, and an integer whose low bits are `n + offset`."""
    form = float_format(x)
    shifter = 1.5 * 2**form.mantissa + offset  # Adding it rounds away the fraction.
    shifted = x.mad(float(1 / unit), shifter)
    return shifted - shifter, shifted.bitcast(form.bits)


def two_sum(a: Term, b: Term) -> tuple[Term, Term]:
    """`a + b` rounded, and its exact rounding error."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def two_product(a: Term, b: Term) -> tuple[Term, Term]:
    """`a * b` rounded, and its exact rounding error."""
    product = a * b
    return product, a.apply("fma", b, -product)
