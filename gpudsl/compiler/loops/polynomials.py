"""Near-best polynomials, derived in exact arithmetic from Taylor series."""

from collections.abc import Sequence
from fractions import Fraction

from gpudsl.compiler.loops.builder import Term


def economise(
    series: Sequence[Fraction], low: Fraction, high: Fraction, degree: int
) -> list[float]:
    """The coefficients of a polynomial of `degree` that is close to `series` on `[low, high]`.

    Each term above that degree is traded for lower ones by subtracting a multiple of the Chebyshev
    polynomial of the interval, which of all with that leading term strays least from zero.
    """
    scale, shift = 2 / (high - low), -(high + low) / (high - low)
    zero, chebyshev = Fraction(0), [[Fraction(1)], [shift, scale]]
    while len(chebyshev) < len(series):
        before, last = chebyshev[-2:]
        parts = zip([*last, zero], [zero, *last], [*before, zero, zero], strict=True)
        chebyshev.append([2 * (shift * same + scale * lower) - old for same, lower, old in parts])
    result = list(series)
    for top in range(len(series) - 1, degree, -1):
        weight = result[top] / chebyshev[top][top]
        result = [result[k] - weight * chebyshev[top][k] for k in range(top)]
    return [float(each) for each in result]


def horner(x: Term, coefficients: Sequence[float]) -> Term:
    """The polynomial at `x`. Coefficients start from the constant."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.mad(x, coefficient)
    return total
