"""`//` and `%` by Python's rule, exactly, from the operations that a vector unit has.

With `directly`, they use the device's own integer division and `fmod`, as suits a GPU.
"""

import numpy as np

from gpudsl.base.dtypes import F32, F64, I32, U32, U64
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.loops.floats import at_most, float_format, times_sign
from gpudsl.compiler.loops.number_parts import rint
from gpudsl.compiler.loops.slow_paths import corrected

# In narrower vectors, dividing 64-bit lanes one by one is as quick as a product with a reciprocal.
_LEAST_RECIPROCAL_BYTES = 32


def high_product(a: Term, b: Term) -> Term:
    """The upper word of the unsigned product `a * b`."""
    if a.dtype == U32:
        return (a.convert(U64) * b.convert(U64) >> 32).convert(U32)
    (a_high, a_low), (b_high, b_low) = ((x >> 32, x & 0xFFFFFFFF) for x in (a, b))
    if b.depth < a.depth:  # LLVM sees that a hoisted factor has 32 bits only by a mask.
        b_high &= 0xFFFFFFFF
    one = a_high * b_low + (a_low * b_low >> 32)
    other = a_low * b_high + (one & 0xFFFFFFFF)
    return a_high * b_high + (one >> 32) + (other >> 32)


def integer_divmod(a: Term, b: Term, *, directly: bool) -> tuple[Term, Term]:
    """`a // b` and `a % b`. Both are 0 where `b` is."""
    signed = a.dtype.kind == "i"
    traps = (b == 0) | (b == -1) if signed else b == 0
    quotient, rem = _truncated_divmod(a, traps.select(1, b), directly=directly)
    if signed:
        rounded_up = (rem != 0) & ((rem ^ b) < 0)
        quotient = (b == -1).select(-a, quotient - rounded_up.convert(a.dtype))
        rem = rounded_up.select(rem + b, rem)
    return (b == 0).select(0, quotient), rem


def _truncated_divmod(a: Term, b: Term, *, directly: bool) -> tuple[Term, Term]:
    """C's quotient and remainder, for a divisor that cannot trap."""
    if directly:
        quotient = a / b
    elif a.dtype.itemsize < 8:
        # Vector units divide only floats. With this many spare bits, the quotient is exact.
        real, integer = (F64, a.dtype) if a.dtype.itemsize == 4 else (F32, I32)
        # A little over the reciprocal, so that an exact multiple does not come out just short.
        inverse = a.builder.literal(1 + 2 * float(np.finfo(real).eps), real) / b.convert(real)
        quotient = (a.convert(real) * inverse).convert(integer).convert(a.dtype)
    elif b.lanes > 1 or min(8 * a.lanes, a.builder.vector_bytes or 0) < _LEAST_RECIPROCAL_BYTES:
        quotient = a / b
    elif a.dtype == U64:
        return _by_reciprocal(a, b)
    else:
        magnitudes = _by_reciprocal(abs(a).bitcast(U64), abs(b).bitcast(U64))
        quotient, rem = (x.bitcast(a.dtype) for x in magnitudes)
        return ((a ^ b) < 0).select(-quotient, quotient), (a < 0).select(-rem, rem)
    return quotient, a - quotient * b


def _by_reciprocal(a: Term, b: Term) -> tuple[Term, Term]:
    """Barrett reduction of a uint64 vector by a scalar. The estimate is short by at most 1."""
    estimate = high_product(a, (b.like(-1) / b).splat(a.lanes))
    rem = a - estimate * b
    is_short = rem >= b
    return is_short.select(estimate + 1, estimate), is_short.select(rem - b, rem)


def float_divmod(a: Term, b: Term, *, directly: bool, has_fma: bool) -> tuple[Term, Term]:
    """`a // b` and `a % b`. As in Python, the quotient is recovered from the exact remainder."""
    if directly:
        size = abs(a) % abs(b)
        size = (size == 0.0).select(0.0, size)  # A device may take a subnormal for zero.
    else:
        size = _fmod(abs(a), abs(b), has_fma=has_fma)
    form = float_format(a)
    signs = a.bitcast(form.signed) ^ b.bitcast(form.signed)
    crosses = (size != 0.0) & (signs < 0)
    quotient = (a - times_sign(size, a)) / b
    quotient = crosses.select(quotient - 1.0, quotient)
    nearest = rint(quotient)
    nearest = (nearest - quotient == 0.5).select(nearest - 1.0, nearest)
    ratio = times_sign(abs(a) / abs(b), signs)
    nearest = (b == 0.0).select(ratio, times_sign(abs(nearest), signs))
    return nearest, times_sign(crosses.select(abs(b) - size, size), b)


def _fmod(a: Term, b: Term, *, has_fma: bool) -> Term:
    """The exact remainder of non-negative floats.

    The integer `n` that is nearest the rounded quotient is the true one's floor, or one more. So
    `a - n b` is smaller than `b` and a multiple of its last place, and is itself a float. A vector
    with a quotient too large for that goes to the C library.
    """
    shifter, most = 2.0 ** float_format(a).mantissa, float(np.finfo(a.dtype).max)
    ratio = a / b
    n, is_hard = (ratio + shifter) - shifter, ratio >= shifter
    if has_fma:
        rem = (-n).apply("fma", at_most(b, most), a)  # Or 0 times infinity would be NaN.
    else:  # Dekker's product, whose halves must not overflow.
        is_hard |= a + b > most / shifter
        product, (n_high, n_low), (b_high, b_low) = n * b, _halves(n), _halves(b)
        error = n_high * b_high - product + n_high * b_low + n_low * b_high + n_low * b_low
        rem = (a - product) - error
    rem = (rem < 0.0).select(rem + b, rem)
    return corrected([rem], is_hard.any(), _library_fmod, a, b, is_vectorised=False)[0]


def _library_fmod(_: Term, a: Term, b: Term) -> list[Term]:
    return [a % b]


def _halves(x: Term) -> tuple[Term, Term]:
    """Veltkamp's splitting: two floats that add up to `x`, each with half of its digits."""
    scaled = x * (2.0 ** (float_format(x).mantissa // 2 + 1) + 1)
    high = scaled - (scaled - x)
    return high, x - high
