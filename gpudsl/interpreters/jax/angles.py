"""`sin`, `cos` and `tan`, with an exact argument reduction where XLA's are inaccurate.

XLA calls the C library. For a large float64 that is close to a multiple of `pi / 2`, glibc's has up
to 18 wrong bits. There the small distance to that multiple is recomputed in integer arithmetic.
"""

import math
from functools import cache
from typing import Any

import numpy as np
from jax import Array, lax
from jax import numpy as jnp

from gpudsl.base.dtypes import F64, I64, U64
from gpudsl.interpreters.jax.bits import magnitude
from gpudsl.interpreters.jax.derivatives import Rule
from gpudsl.interpreters.jax.reductions import take

_CLOSE = 2.0**-30  # Below this, a distance is its own sine.
_UNIT = 92  # Distances are counted in 2**-92 quarter turns, so a close one fits an int64.
_BITS = 1300  # Of pi.


def _arctangent(inverse: int) -> int:
    """`atan(1 / inverse)` in fixed point, by its Taylor series."""
    return sum(
        (-1) ** (k // 2) * ((1 << _BITS) // inverse**k // k) for k in range(1, _BITS // 2, 2)
    )


@cache
def _ulp_table() -> tuple[Any, ...]:
    """An ulp in `_UNIT`s, by exponent from 0: its low 64 bits, 32 fraction bits, and the rest."""
    pi = 16 * _arctangent(5) - 4 * _arctangent(239)
    counts = [(2 << _BITS + _UNIT + exponent - 52 + 96) // pi for exponent in range(1024)]
    whole, fraction, rest = (
        np.array([(count >> low) % (1 << bits) for count in counts], U64)
        for low, bits in [(96, 64), (64, 32), (0, 64)]
    )
    return whole, fraction, rest * 2.0**-96


def _distance(x: Array) -> Array:
    """`x` less the multiple of `pi / 2` that it is close to. All higher bits wrap away."""
    bits = magnitude(x)
    exponent, mantissa = (bits >> 52) - 1023, (bits & (1 << 52) - 1 | 1 << 52).astype(U64)
    whole, fraction, rest = (take(jnp.asarray(x), exponent, 0) for x in _ulp_table())
    half = np.uint64(0xFFFFFFFF)
    low = (mantissa & half) * fraction
    count = mantissa * whole + (mantissa >> 32) * fraction + (low >> 32)
    below = (low & half).astype(F64) * 2.0**-32 + mantissa.astype(F64) * rest
    return (count.astype(I64).astype(F64) + below) * jnp.copysign(math.pi / 2 ** (_UNIT + 1), x)


def _corrected(plain: Rule) -> Rule:
    def rule(x: Array) -> Array:
        if x.dtype != F64:
            return plain(x)
        sine, cosine, distance = lax.sin(x), lax.cos(x), _distance(x)
        is_close = (lax.min(abs(sine), abs(cosine)) < _CLOSE) & (abs(x) > 1)
        sine, cosine = (
            jnp.where(abs(sine) < _CLOSE, distance * cosine, sine),
            jnp.where(abs(cosine) < _CLOSE, -distance * sine, cosine),
        )
        exact = sine if plain is lax.sin else cosine if plain is lax.cos else sine / cosine
        return jnp.where(is_close, exact, plain(x))

    return rule


CIRCULAR = {"sin": _corrected(lax.sin), "cos": _corrected(lax.cos), "tan": _corrected(lax.tan)}
