"""Conversion between any two dtypes: rounded once, saturated into integers, and 0 for NaN."""

import numpy as np
from jax import Array, lax
from jax import numpy as jnp

from gpudsl.base.dtypes import BOOL, F32, F64, I32, DType, is_float, is_half, is_integer
from gpudsl.interpreters.jax.bits import magnitude, settled, signed_bits
from gpudsl.interpreters.jax.derivatives import differentiated_as


def cast(x: Array, dtype: DType) -> Array:
    """`x` as `dtype`. XLA's own conversion saturates as ours does."""
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        return (magnitude(x) if is_float(x.dtype) else x) != 0
    if is_half(x.dtype):
        return cast(x.astype(F32), dtype)
    if is_half(dtype):
        x = _rounded_to_odd(x) if x.dtype.itemsize >= 4 and x.dtype != F32 else x.astype(F32)
    result = x.astype(dtype)
    if is_float(dtype) and is_float(x.dtype) and dtype.itemsize < x.dtype.itemsize:
        return settled(result)  # Or a cast back would undo it.
    return result


@differentiated_as(lambda x: x.astype(F32))
def _rounded_to_odd(x: Array) -> Array:
    """A float32 whose last bit is set if it is inexact, so that it cannot pass for a tie."""
    if is_integer(x.dtype):
        if x.dtype.itemsize == 8:  # Bits that float64 cannot hold matter only in breaking a tie.
            sticky = (x | ((x & 0x7FF) + 0x7FF)) >> 11 << 11
            x = jnp.where(abs(x.astype(F32)) >= 2.0**52, sticky, x)
        x = x.astype(F64)
    nearest = settled(x.astype(F32))
    back = nearest.astype(F64)
    toward_zero = signed_bits(nearest) - (abs(back) > abs(x)).astype(I32)
    return lax.bitcast_convert_type(toward_zero | (back != x).astype(I32), np.float32)
