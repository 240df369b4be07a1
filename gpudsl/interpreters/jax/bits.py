"""Works on the bits of floats, since XLA neither flushes nor simplifies integers."""

from typing import Any

import numpy as np
from jax import Array, lax
from jax import numpy as jnp

from gpudsl.base.dtypes import is_float


def barrier(x: Array) -> Array:
    """`x` behind an optimisation barrier, which XLA's simplifier cannot see through."""
    return lax.optimization_barrier(x)  # type: ignore[no-any-return, no-untyped-call]


def signed_bits(x: Array) -> Array:
    """The bits of a float, as a signed integer."""
    return lax.bitcast_convert_type(x, np.dtype(f"i{x.dtype.itemsize}"))


def magnitude(x: Array) -> Array:
    """The bits of `abs(x)`."""
    bits = signed_bits(x)
    return bits & np.iinfo(bits.dtype).max


def flushed(x: Array) -> Array:
    """Zeroes a subnormal that compares equal to zero, on which the C library is wrong."""
    return jnp.where(x == 0, jnp.copysign(jnp.zeros_like(x), x), x)


def _mirrored(bits: Array) -> Array:
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def to_ordered(x: Array, monoid: str) -> Array:
    """Integers in the order of `x`, with -0 below +0, and NaN where `min` or `max` picks it."""
    if not is_float(x.dtype):
        return x.astype(np.uint8) if x.dtype == bool else x
    bits = signed_bits(x)
    return jnp.where(x != x, getattr(np.iinfo(bits.dtype), monoid), _mirrored(bits))


def from_ordered(ordered: Array, dtype: Any) -> Array:
    """Undoes `to_ordered`. The least and the greatest integer both give a NaN."""
    if not is_float(dtype):
        return ordered.astype(dtype)
    return lax.bitcast_convert_type(_mirrored(ordered), dtype)


def sort_key(x: Array, nan_at: str) -> Array:
    """Like `to_ordered`, but -0 equals +0."""
    if not is_float(x.dtype):
        return to_ordered(x, nan_at)
    size = magnitude(x)
    key = jnp.where(signed_bits(x) < 0, -size, size)
    return jnp.where(x != x, getattr(np.iinfo(size.dtype), nan_at), key)
