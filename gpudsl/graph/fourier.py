"""The decompositions of the discrete Fourier transform along the last axis, in O(n log n).

Each reduces a transform to shorter ones, which it calls as composites. So a schedule that has a
kernel for short rows gets the long and the prime lengths from here.

| length | method |
|---|---|
| short | the definition |
| a product of small primes | Cooley-Tukey, as Bailey's four steps |
| any other | Bluestein's convolution with a chirp |
| even, of real data | one complex transform of half the length |
"""

import math

import numpy as np

from gpudsl.base.dtypes import F32, F64, I32, I64, DType, complex_dtype, is_complex, real_dtype
from gpudsl.base.errors import require
from gpudsl.base.integers import ceil_div
from gpudsl.graph.expressions import (
    Composite,
    Expr,
    concatenate,
    from_parts,
    full,
    iota,
    where,
)

SMALL_PRIMES = (2, 3, 5, 7, 11, 13)

_LONGEST_DIRECT, _LONGEST_DIRECT_PRIME = 8, 32
_SERIES_TERMS = {F32: 6, F64: 10}  # Of the sine and the cosine, up to an eighth of a turn.
_MOST_SQUARED = 1 << 31  # An int64 holds the square of any number below it, and twice that.


def factors(n: int) -> list[int] | None:
    """The prime factors of `n`, ascending, or None if one is not among `SMALL_PRIMES`."""
    found = []
    for prime in SMALL_PRIMES:
        while n % prime == 0:
            found.append(prime)
            n //= prime
    return found if n == 1 else None


def positions(length: int, bound: int) -> Expr:
    """0 up to `length`, in a type in which `roots_of_unity` of order `bound` can take them."""
    return iota(length, I32 if 8 * bound <= np.iinfo(I32).max else I64)


def roots_of_unity(k: Expr, n: int, dtype: DType) -> Expr:
    """`exp(-2j * pi * k / n)`, for integers `k` from 0 to `n`. `dtype` is that of its parts."""
    return from_parts(*root_parts(k, n, dtype))


def root_parts(k: Expr, n: int, dtype: DType) -> tuple[Expr, Expr]:
    """The real and imaginary parts of `roots_of_unity`.

    The nearest quarter turn is subtracted in integers, so the error does not grow with `n`.
    """
    quarters = (k.astype(dtype) * (4 / n) + 0.5).astype(k.dtype)
    angle = (k * 4 - quarters * n).astype(dtype) * (math.pi / 2 / n)
    square = angle * angle

    def series(first: int) -> Expr:
        orders = range(first, 2 * _SERIES_TERMS[dtype] - 1, 2)
        *rest, last = [(-1) ** (order // 2) / math.factorial(order) for order in orders]
        total = square.like(last)
        for coefficient in reversed(rest):
            total = total * square + coefficient
        return total

    cos, sin, is_odd = series(0), angle * series(1), (quarters & 1) != 0
    re, im = where(is_odd, sin, cos), where(is_odd, cos, sin)
    return where(((quarters + 1) & 2) != 0, -re, re), where((quarters & 2) != 0, im, -im)


def fft(composite: Composite, z: Expr) -> list[Expr]:
    """The sum of `z[j] * exp(-2j * pi * j * k / n)` for each `k`, along the last axis."""
    require(is_complex(z.dtype) and bool(z.shape) and z.shape[-1] > 0, "fft takes complex rows")
    n, dtype = z.shape[-1], real_dtype(z.dtype)
    primes = factors(n)
    if n == 1:
        return [z]
    if n == 2:  # With no product, to make NaN of an infinity.
        return [concatenate([z[..., :1] + z[..., 1:], z[..., :1] - z[..., 1:]], -1)]
    if n <= _LONGEST_DIRECT or (n <= _LONGEST_DIRECT_PRIME and len(primes or ()) < 2):
        k = positions(n, n * n)
        return [(z[..., None] * roots_of_unity(k[:, None] * k % n, n, dtype)).sum(-2)[..., 0, :]]
    if primes is None:
        return [_bluestein(composite, z)]
    rows = 1
    for prime in reversed(primes):
        rows *= prime if (rows * prime) ** 2 <= 2 * n and rows * prime < n else 1
    matrix = z.reshape(*z.shape[:-1], rows, n // rows)
    (columns,) = composite("fft", matrix.transposed)
    twiddles = roots_of_unity(positions(rows, n)[:, None] * positions(n // rows, n), n, dtype)
    (result,) = composite("fft", columns.transposed * twiddles)
    return [result.transposed.reshape(*z.shape)]


def _bluestein(composite: Composite, z: Expr) -> Expr:
    *batch, n = z.shape
    require(
        n < _MOST_SQUARED, f"fft takes a length with a large prime factor only below 2^31, not {n}"
    )
    size = _padded_length(2 * n - 1)
    chirp = roots_of_unity(iota(n) * iota(n) % (2 * n), 2 * n, real_dtype(z.dtype))
    gap = full(0, (size - 2 * n + 1,), z.dtype)
    (response,) = composite("fft", concatenate([chirp, gap, chirp[:0:-1]], 0).conj())
    padded = concatenate([z * chirp, full(0, (*batch, size - n), z.dtype)], -1)
    (spectrum,) = composite("fft", padded)
    (convolved,) = composite("fft", (spectrum * (response / size)).conj())
    return convolved[..., :n].conj() * chirp


def _padded_length(least: int) -> int:
    """The least length from `least` on that is a power of two times a small odd number."""
    return min(x << (ceil_div(least, x) - 1).bit_length() for x in (1, 3, 5, 9, 15, 45))


def rfft(composite: Composite, x: Expr) -> list[Expr]:
    """The first `n // 2 + 1` terms of the `fft` of real rows."""
    require(x.dtype in (F32, F64) and bool(x.shape) and x.shape[-1] > 0, "rfft takes real rows")
    n, half = x.shape[-1], x.shape[-1] // 2
    k = positions(half + 1, n)
    if n % 2:
        result = composite("fft", x.astype(complex_dtype(x.dtype)))[0][..., : half + 1]
    else:
        (packed,) = composite("fft", from_parts(x[..., ::2], x[..., 1::2]))
        periodic = concatenate([packed, packed[..., :1]], -1) * 0.5
        result = _untangled(periodic, periodic[..., ::-1].conj(), roots_of_unity(k, n, x.dtype))
    return [_real_at_the_ends(result, k, n)]


def irfft(composite: Composite, z: Expr, *, length: int) -> list[Expr]:
    """The real rows whose `rfft` is `z / length`. A term that must be real is taken to be."""
    is_valid = type(length) is int and length > 0 and z.shape[-1:] == (length // 2 + 1,)
    require(is_valid and is_complex(z.dtype), "irfft takes half of each complex row")
    half, dtype = length // 2, real_dtype(z.dtype)
    k = positions(half + 1, length)
    z = _real_at_the_ends(z, k, length)
    if length % 2:
        return [composite("fft", concatenate([z.conj(), z[..., :0:-1]], -1))[0].real]
    # The forward transform of a sequence in reverse order is its inverse transform.
    roots = roots_of_unity(k[:half], length, dtype)
    (packed,) = composite("fft", _untangled(z[..., :0:-1], z[..., :half].conj(), roots))
    pairs = concatenate([packed.real[..., None], packed.imag[..., None]], -1)
    return [pairs.reshape(*z.shape[:-1], length)]


def _untangled(a: Expr, b: Expr, roots: Expr) -> Expr:
    """`a + b - i * roots * (a - b)`: the butterfly between even and odd terms."""
    odd = roots * (a - b)
    return a + b + from_parts(odd.imag, -odd.real)


def _real_at_the_ends(z: Expr, k: Expr, n: int) -> Expr:
    """`z` with no imaginary part at the zero frequency, nor at Nyquist's."""
    return from_parts(z.real, where((k == 0) | (k * 2 == n), 0, z.imag))
