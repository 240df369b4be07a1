"""Near-minimax polynomials and exact constants for the math functions, derived when first used."""

import decimal
import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from functools import cache
from typing import NamedTuple

from gpudsl.base.dtypes import F32
from gpudsl.compiler.loops.builder import Term

_DIGITS = 60  # Divided differences of the highest degree in use lose about 20.


def _odd_series(n: int, sign: int, bits: int) -> Fraction:
    """`atan(1 / n)` for a `sign` of -1, and `atanh(1 / n)` for 1, to about that many bits."""
    one, count = 1 << bits, math.ceil(bits / math.log2(n * n))
    terms = (sign**k * one // ((2 * k + 1) * n ** (2 * k + 1)) for k in range(count))
    return Fraction(sum(terms), one)


LN2 = 2 * _odd_series(3, 1, 128)
LN10 = 3 * LN2 + 2 * _odd_series(9, 1, 128)


@cache
def pi() -> Fraction:
    """Pi by Machin's formula, with enough bits to reduce the largest float64 angle."""
    return 16 * _odd_series(5, -1, 1400) - 4 * _odd_series(239, -1, 1400)


def series(ratio: Callable[[int], Decimal]) -> Decimal:
    """The sum of 1 and further terms, of which the `k`th is the one before times `ratio(k)`."""
    total, term, k = Decimal(0), Decimal(1), 0
    while total + term != total:
        k += 1
        total, term = total + term, term * ratio(k)
    return total


@cache
def fit(f: Callable[[Decimal], Decimal], low: float, high: float, degree: int) -> tuple[float, ...]:
    """The coefficients of the polynomial that equals `f` at the Chebyshev nodes of `[low, high]`.

    Its largest error is within a small factor of the least that its degree allows.
    """
    count = degree + 1
    with decimal.localcontext(decimal.Context(prec=_DIGITS, rounding=decimal.ROUND_HALF_EVEN)):
        # The nodes are cut short, so that no platform's cosine can change a coefficient.
        cosines = (math.cos(math.pi * (k + 0.5) / count) for k in range(count))
        nodes = [Decimal(f"{low + (high - low) * (1 + cosine) / 2:.7f}") for cosine in cosines]
        weights = list(map(f, nodes))
        for order in range(1, count):  # Newton's divided differences.
            for k in reversed(range(order, count)):
                weights[k] = (weights[k] - weights[k - 1]) / (nodes[k] - nodes[k - order])
        result: list[Decimal] = []
        for node, weight in zip(reversed(nodes), reversed(weights), strict=True):
            pairs = zip([weight, *result], [*result, Decimal(0)], strict=True)
            result = [lower - node * same for lower, same in pairs]
        return tuple(map(float, result))


def horner(x: Term, coefficients: Sequence[float]) -> Term:
    """The polynomial at `x`. Coefficients start from the constant."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.mad(x, coefficient)
    return total


class Polynomial(NamedTuple):
    """Approximates `exact` on `[low, high]`, with `degrees` for float32 and for float64."""

    exact: Callable[[Decimal], Decimal]
    low: float
    high: float
    degrees: tuple[int, int]

    def coefficients(self, x: Term) -> tuple[float, ...]:
        """The coefficients for the type of `x`, from the constant up."""
        return fit(self.exact, self.low, self.high, self.degrees[x.dtype != F32])

    def __call__(self, x: Term) -> Term:
        """Evaluates it at `x`."""
        return horner(x, self.coefficients(x))
