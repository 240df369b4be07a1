"""Conversion of host arrays between dtypes, with the meaning that every interpreter gives it."""

from typing import Any, TypeAlias

import numpy as np

from gpudsl.base.dtypes import F32, F64, DType, bf16, is_bfloat16, is_float, is_integer
from gpudsl.base.errors import InvalidArgument

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]


def cast(x: Array, dtype: DType) -> Array:
    """`x` as `dtype`: floats round once to nearest even, and saturate into integers."""
    if x.dtype == dtype:
        return x
    check_cast(x.dtype, dtype)
    if not x.size:  # Its other axes may be too long for a wider type.
        return np.empty(x.shape, dtype)
    with np.errstate(all="ignore"):
        if is_bfloat16(x.dtype):
            x = x.astype(F32)
        if is_float(x.dtype) and is_integer(dtype):
            return _saturate(x.astype(F64), dtype)
        if is_bfloat16(dtype) and x.dtype != F32:
            return _round_to_bfloat16(x)
        return x.astype(dtype)


def check_cast(source: DType, target: DType) -> None:
    """Refuses a conversion that would drop an imaginary part."""
    if source.kind == "c" and target.kind not in "cb":
        raise InvalidArgument(
            f"{source} to {target} would drop the imaginary part: take the real part or abs first"
        )


def _saturate(x: Array, dtype: DType) -> Array:
    limits = np.iinfo(dtype)
    too_large = x >= float(limits.max + 1)
    safe = np.where(too_large | np.isnan(x), 0.0, np.maximum(x, float(limits.min)))
    return np.where(too_large, dtype.type(limits.max), safe.astype(dtype))


def _round_to_bfloat16(x: Array) -> Array:
    """Rounds once. ml_dtypes' cast goes through float32, so it is given only exact values."""
    if is_integer(x.dtype) and x.dtype.itemsize == 8:
        # Bits that float64 cannot hold matter only in that they break a tie.
        sticky = np.where(x & 0x7FF != 0, (x >> 11 << 11) | 0x800, x)
        x = np.where(np.abs(x.astype(F64)) >= 2.0**53, sticky, x)
    x = x.astype(F64)
    last_place = np.maximum(np.frexp(x)[1] - 8, -133)
    return np.asarray(np.ldexp(np.rint(np.ldexp(x, -last_place)), last_place)).astype(bf16())
