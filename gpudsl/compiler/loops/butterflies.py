"""Discrete Fourier transforms of a few values in registers: the codelets of an FFT."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gpudsl.compiler.loops.builder import Term


class Complex(NamedTuple):
    """The parts of a complex number."""

    re: Term
    im: Term

    def plus(self, other: "Complex") -> "Complex":
        """The sum."""
        return Complex(self.re + other.re, self.im + other.im)

    def minus(self, other: "Complex") -> "Complex":
        """The difference."""
        return Complex(self.re - other.re, self.im - other.im)

    def times(self, re: Term, im: Term) -> "Complex":
        """The product with `re + im * i`."""
        return Complex(self.re.mad(re, -(self.im * im)), self.re.mad(im, self.im * re))

    def mad(self, factor: float, addend: "Complex") -> "Complex":
        """`self * factor + addend`."""
        return Complex(self.re.mad(factor, addend.re), self.im.mad(factor, addend.im))


def _quarter_turns(a: Complex, b: Complex) -> tuple[Complex, Complex]:
    """`a - i * b` and `a + i * b`."""
    return Complex(a.re + b.im, a.im - b.re), Complex(a.re - b.im, a.im + b.re)


def dft(xs: Sequence[Complex]) -> list[Complex]:
    """The forward transform of a power of two or an odd number of values."""
    n = len(xs)
    if n % 2:
        return _odd(xs)
    low, high = [], []
    for k, (even, odd) in enumerate(zip(dft(xs[::2]), dft(xs[1::2]), strict=True)):
        cos, sin = math.cos(2 * math.pi * k / n), math.sin(2 * math.pi * k / n)
        if k == 0:
            first, second = even.plus(odd), even.minus(odd)
        elif 4 * k == n:
            first, second = _quarter_turns(even, odd)
        elif 8 * k % n == 0:
            total, difference = odd.re + odd.im, odd.im - odd.re
            turned = Complex(total, difference) if cos > 0 else Complex(difference, -total)
            first, second = turned.mad(sin, even), turned.mad(-sin, even)
        else:
            turned = odd.times(odd.re.like(cos), odd.re.like(-sin))
            first, second = even.plus(turned), even.minus(turned)
        low.append(first)
        high.append(second)
    return low + high


def _odd(xs: Sequence[Complex]) -> list[Complex]:
    """Terms `j` and `n - j` share a cosine and a sine, and so do results `k` and `n - k`."""
    n, results = len(xs), list(xs)
    pairs = {j: (xs[j].plus(xs[n - j]), xs[j].minus(xs[n - j])) for j in range(1, n // 2 + 1)}
    for k in pairs:
        results[0] = results[0].plus(pairs[k][0])
        even, odd = xs[0], None
        for j, (total, difference) in pairs.items():
            angle = 2 * math.pi * ((j * k + n // 2) % n - n // 2) / n
            even, sin = total.mad(math.cos(angle), even), math.sin(angle)
            odd = difference.mad(sin, odd) if odd else Complex(*(x * sin for x in difference))
        assert odd is not None
        results[k], results[n - k] = _quarter_turns(even, odd)
    return results
