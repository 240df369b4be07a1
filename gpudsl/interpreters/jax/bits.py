"""Floats as integers, which XLA neither flushes nor simplifies."""

from typing import Any

import numpy as np
from jax import Array, lax
from jax import numpy as jnp

from gpudsl.base.dtypes import is_float


def settled(x: Array) -> Array:
    """`x`, with its origin hidden from XLA's simplifier."""
    return lax.optimization_barrier(x)  # type: ignore[no-any-return, no-untyped-call]


def signed_bits(x: Array) -> Array:
    """The bits of a float, as a signed integer."""
    return lax.bitcast_convert_type(x, np.dtype(f"i{x.dtype.itemsize}"))


def magnitude(x: Array) -> Array:
    """The bits of `abs(x)`."""
    bits = signed_bits(x)
    return bits & np.iinfo(bits.dtype).max


def flushed(x: Array) -> Array:
    """A subnormal as zero, if it compares as one. The C library goes astray on such a value."""
    return jnp.where(x == 0, jnp.copysign(jnp.zeros_like(x), x), x)


def _mirrored(bits: Array) -> Array:
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def ranked(x: Array, monoid: str) -> Array:
    """Integers in the order of `x`, with -0 below +0, and NaN where `min` or `max` picks it."""
    if not is_float(x.dtype):
        return x.astype(np.uint8) if x.dtype == bool else x
    bits = signed_bits(x)
    return jnp.where(x != x, getattr(np.iinfo(bits.dtype), monoid), _mirrored(bits))


def unranked(ranks: Array, dtype: Any) -> Array:
    """Undoes `ranked`. Both ends of the integers spell a NaN."""
    if not is_float(dtype):
        return ranks.astype(dtype)
    return lax.bitcast_convert_type(_mirrored(ranks), dtype)


def sort_key(x: Array, nan_at: str) -> Array:
    """Like `ranked`, but the zeros tie."""
    if not is_float(x.dtype):
        return ranked(x, nan_at)
    size = magnitude(x)
    key = jnp.where(signed_bits(x) < 0, -size, size)
    return jnp.where(x != x, getattr(np.iinfo(size.dtype), nan_at), key)
