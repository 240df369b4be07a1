"""Reduces an angle of any size to a number of quarter turns and a rest of about `pi / 4` at most.

The rest must be right in its own last place. It can be as small as 2^-30 in float32 and 2^-61 in
float64, so far more of `pi` is needed than a float holds.
"""

import math
import operator
from functools import reduce

from gpudsl.base.dtypes import F32, U32, U64
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.loops.functions import in_parts, in_two, layout, nearest_multiple
from gpudsl.compiler.loops.polynomials import pi

_WINDOW = 3  # Words of 2 / pi that a huge angle is multiplied by.


def quarter_turns(size: Term) -> tuple[Term, Term]:
    """An integer whose low two bits are those of `n`, and `size - n pi / 2`. `size` has no sign.

    This is the one branch in the math functions. A lane's result does not depend on the others.
    """
    count_bits = 12 if size.dtype == F32 else 22
    turns, rest = map(Accumulator, _of_moderate(size, count_bits))
    limit = 1.5 * 2**count_bits
    with size.builder.when(_any_sign_bit(limit - size)):
        own = size.builder.here(size)  # Or the builder would hoist the work out of the branch.
        is_huge = (own > limit) & (own < math.inf)
        for accumulator, value in zip((turns, rest), _of_huge(own), strict=True):
            accumulator.set(is_huge.select(value, accumulator.get()))
    return turns.get(), rest.get()


def _any_sign_bit(x: Term) -> Term:
    """Whether one is set in any lane. LLVM is slow to take apart a vector of bools."""
    bits = x.bitcast(layout(x).signed)
    while bits.lanes % 2 == 0:
        bits = operator.or_(*bits.halves())
    lanes = [bits.part(k, 1) for k in range(bits.lanes)] if bits.lanes > 1 else [bits]
    return reduce(operator.or_, lanes) < 0


def _of_moderate(size: Term, count_bits: int) -> tuple[Term, Term]:
    """Cody and Waite's way: `pi / 2` in parts so short that `n` times each is exact."""
    digits = layout(size).mantissa + 1
    spare = digits - count_bits
    first, second, third, last = in_parts(pi() / 2, spare - 1, digits, digits + spare + 1)
    n, turns = nearest_multiple(size, pi() / 2)
    exact, small = n.mad(-second, n.mad(-first, size)), n * third
    rounded = exact - small
    return turns, rounded + n.mad(-last, (exact - rounded) - small)


def _of_huge(size: Term) -> tuple[Term, Term]:
    """Payne and Hanek's way: the mantissa times those bits of `2 / pi` that matter modulo 4."""
    form = layout(size)
    bits, point = size.bitcast(form.bits), form.width - 2
    mantissa = (bits & ((1 << form.mantissa) - 1)) | (1 << form.mantissa)
    first, second, third = _window(size, ((bits >> form.mantissa) - form.bias) & form.bias)
    # Quarter turns in two words, with the point after the top two bits.
    middle = mantissa * second
    low = middle + _high_product(mantissa, third)
    high = mantissa * first + _high_product(mantissa, second) + (low < middle).convert(form.bits)
    # Each word is rounded to nearest, which leaves what follows it signed.
    high += low >> form.width - 1
    turns = (high + (1 << point - 1)) >> point
    whole = (high - (turns << point)).bitcast(form.signed)
    head = whole.convert(size.dtype)
    tail = (whole - head.convert(form.signed)).convert(size.dtype)
    tail = low.bitcast(form.signed).convert(size.dtype).mad(0.5**form.width, tail)
    unit, unit_low = in_two(pi() / 2 ** (point + 1), size)
    return turns, head.apply("fma", unit, head.mad(unit_low, tail * unit))


def _window(size: Term, exponent: Term) -> list[Term]:
    """The words of `2 / pi` from the bit that gives the last place of `size` two quarter turns."""
    form = layout(size)
    choices = (form.bias + 1) // form.width
    count = choices + _WINDOW
    digits = math.floor(2 / pi() * 2 ** (count * form.width - form.mantissa - 2))
    words = [exponent.like(digits >> form.width * k) for k in reversed(range(count))]
    while choices := choices // 2:  # A barrel shifter, by whole words and then by bits.
        skips = (exponent & choices * form.width) != 0
        words = [skips.select(b, a) for a, b in zip(words, words[choices:], strict=False)]
    up = exponent & form.width - 1
    down = up ^ form.width - 1
    return [(words[k] << up) | (words[k + 1] >> 1 >> down) for k in range(_WINDOW)]


def _high_product(a: Term, b: Term) -> Term:
    """The upper word of `a * b`."""
    if a.dtype == U32:
        return (a.convert(U64) * b.convert(U64) >> 32).convert(U32)
    (a_high, a_low), (b_high, b_low) = ((x >> 32, x & 0xFFFFFFFF) for x in (a, b))
    one = a_high * b_low + (a_low * b_low >> 32)
    other = a_low * b_high + (one & 0xFFFFFFFF)
    return a_high * b_high + (one >> 32) + (other >> 32)
