"""Conversion between any two dtypes, from the few conversions that all hardware has."""

import math

import numpy as np

from gpudsl.base.dtypes import BOOL, F16, F32, F64, I32, U16, U32, DType, is_float, is_half
from gpudsl.compiler.loops.builder import Term


def cast(x: Term, dtype: DType, converts_half: bool) -> Term:
    """`x` as `dtype`: rounded once, saturated into integers, and 0 for NaN."""
    if x.dtype == dtype:
        return x
    if is_half(x.dtype):
        return cast(_widen(x, converts_half), dtype, converts_half)
    if dtype == BOOL:
        return x != 0
    if is_half(dtype):
        return _narrow(_float32_for_narrowing(x), dtype, converts_half)
    if is_float(x.dtype) and not is_float(dtype):
        limits = np.iinfo(dtype)
        truncated = x.convert(I32 if dtype.itemsize < 4 else dtype).convert(dtype)
        below = (x == x).select(truncated.like(limits.min), 0)
        return (x >= limits.max + 1).select(limits.max, (x > limits.min).select(truncated, below))
    return x.convert(dtype)


def _float32_for_narrowing(x: Term) -> Term:
    """`x` rounded to odd: an inexact result gets its last bit set, so it cannot pass for a tie."""
    if x.dtype == F32 or x.dtype.itemsize < 4:
        return x.convert(F32)
    if not is_float(x.dtype):
        # Keeps from 13 bits, two more than a float16 has, to the 24 that float32 holds exactly.
        magnitude, low = abs(x.convert(F32)), x.like(0)
        for dropped in range(11, 8 * x.dtype.itemsize - 13, 11):
            low = (magnitude >= 2.0 ** (13 + dropped)).select(x.like((1 << dropped) - 1), low)
        return ((x | ((x & low) + low)) & ~low).convert(F32)
    nearest = x.convert(F32)
    widened = nearest.convert(F64)
    toward_zero = nearest.bitcast(U32) - (abs(widened) > abs(x)).convert(U32)
    return (toward_zero | (widened != x).convert(U32)).bitcast(F32)


def _widen(x: Term, converts_half: bool) -> Term:
    if x.dtype == F16 and converts_half:
        return x.convert(F32)
    bits = x.bitcast(U16).convert(U32)
    if x.dtype != F16:  # bfloat16
        return (bits << 16).bitcast(F32)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + (magnitude >= 0x7C00).select(magnitude.like(224 << 23), 112 << 23)
    subnormal = (magnitude.convert(I32).convert(F32) * 2.0**-24).bitcast(U32)
    return ((magnitude < 0x400).select(subnormal, normal) | ((bits & 0x8000) << 16)).bitcast(F32)


def _drop_bits(bits: Term, count: int) -> Term:
    """Shifts right, rounding to nearest even."""
    return (bits + ((1 << count - 1) - 1) + ((bits >> count) & 1)) >> count


def _narrow(x: Term, dtype: DType, converts_half: bool) -> Term:
    if dtype == F16 and converts_half:
        return x.convert(F16)
    if dtype != F16:  # bfloat16
        bits = (x != x).select(0x7FC0, _drop_bits(x.bitcast(U32), 16))
    else:
        magnitude = abs(x)
        # The last place of 0.5 is float16's smallest step, so this addition does the rounding.
        subnormal = (magnitude + 0.5).bitcast(U32) - magnitude.like(0.5).bitcast(U32)
        normal = _drop_bits(magnitude.bitcast(U32) - (112 << 23), 13)
        special = (magnitude <= math.inf).select(normal.like(0x7C00), 0x7E00)
        is_subnormal, is_finite = magnitude < 2.0**-14, magnitude < 65520.0
        bits = is_subnormal.select(subnormal, is_finite.select(normal, special))
        bits |= (x.bitcast(U32) >> 16) & 0x8000
    return bits.convert(U16).bitcast(dtype)
