"""Trigonometric range reduction: an angle as `n pi / 2` and a remainder up to about `pi / 4`.

The remainder must be right in its own last place. It can be as small as 2^-30 in float32 and 2^-61
in float64, so far more of `pi` is needed than a float holds.
"""

import math
import operator
from functools import reduce

from gpudsl.base.dtypes import F32, F64
from gpudsl.compiler.loops import floats
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.loops.division import high_product
from gpudsl.compiler.loops.polynomials import pi
from gpudsl.compiler.loops.slow_paths import corrected

_COUNT_BITS = {F32: 12, F64: 22}  # Of the number of quadrants in a moderate angle.
_WINDOW = 3  # Words of 2 / pi that a huge angle is multiplied by.


def reduce_angle(x: Term) -> tuple[Term, Term]:
    """The quadrant `n` in an integer's low two bits, and the remainder, of a non-negative angle.

    A huge angle takes a slow path. A lane's result does not depend on the others.
    """
    usual = _cody_waite(x, _COUNT_BITS[x.dtype])
    quadrant, remainder = corrected(usual, _any_sign_bit(_limit(x) - x), _reduce_huge, x)
    return quadrant, remainder


def _limit(x: Term) -> float:
    """The largest angle that is not huge."""
    return 1.5 * 2.0 ** _COUNT_BITS[x.dtype]


def _reduce_huge(quadrant: Term, remainder: Term, x: Term) -> list[Term]:
    is_huge = (x > _limit(x)) & (x < math.inf)
    return list(map(is_huge.select, _payne_hanek(x), (quadrant, remainder)))


def _any_sign_bit(x: Term) -> Term:
    """Whether any lane of `x` has its sign bit set. LLVM is slow to test a vector of bools."""
    bits = x.bitcast(floats.float_format(x).signed)
    while bits.lanes % 2 == 0:
        bits = operator.or_(*bits.halves())
    lanes = [bits.extract(k, 1) for k in range(bits.lanes)] if bits.lanes > 1 else [bits]
    return reduce(operator.or_, lanes) < 0


def _cody_waite(x: Term, count_bits: int) -> tuple[Term, Term]:
    """Reduces a moderate angle, with `pi / 2` in parts so short that `n` times each is exact."""
    digits = floats.float_format(x).mantissa + 1
    spare = digits - count_bits
    first, second, third, last = floats.split_constant(
        pi() / 2, spare - 1, digits, digits + spare + 1
    )
    n, quadrant = floats.nearest_multiple(x, pi() / 2)
    exact, small = n.mad(-second, n.mad(-first, x)), n * third
    rounded = exact - small
    return quadrant, rounded + n.mad(-last, (exact - rounded) - small)


def _payne_hanek(x: Term) -> tuple[Term, Term]:
    """Reduces a huge angle: its mantissa times those bits of `2 / pi` that matter modulo 4."""
    form = floats.float_format(x)
    bits, point = x.bitcast(form.bits), form.width - 2
    mantissa = (bits & ((1 << form.mantissa) - 1)) | (1 << form.mantissa)
    first, second, third = _window(x, ((bits >> form.mantissa) - form.bias) & form.bias)
    # The angle in quadrants, as two words, with the binary point after the top two bits.
    middle = mantissa * second
    low = middle + high_product(mantissa, third)
    high = mantissa * first + high_product(mantissa, second) + (low < middle).convert(form.bits)
    # Each word is rounded to nearest, which leaves what follows it signed.
    high += low >> form.width - 1
    quadrant = (high + (1 << point - 1)) >> point
    fraction = (high - (quadrant << point)).bitcast(form.signed)
    head = fraction.convert(x.dtype)
    tail = (fraction - head.convert(form.signed)).convert(x.dtype)
    tail = low.bitcast(form.signed).convert(x.dtype).mad(0.5**form.width, tail)
    unit, unit_low = floats.high_and_low(pi() / 2 ** (point + 1), x)
    return quadrant, head.apply("fma", unit, head.mad(unit_low, tail * unit))


def _window(x: Term, exponent: Term) -> list[Term]:
    """The words of `2 / pi` from the bit whose product with the angle's last place is 2."""
    form = floats.float_format(x)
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
