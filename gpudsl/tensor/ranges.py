"""`arange` and `linspace`.

Float64 results follow NumPy's arithmetic bit for bit. In a narrower type that arithmetic drifts,
and a device may have no float64, so terms are computed in 64-bit fixed point and then rounded.
"""

from __future__ import annotations

import math
import sys
from fractions import Fraction
from typing import Any, SupportsIndex

import numpy as np

from gpudsl.base.casting import check_cast
from gpudsl.base.dtypes import (
    BOOL,
    F32,
    F64,
    I64,
    DType,
    accumulator,
    as_dtype,
    is_complex,
    is_float,
    promote,
    real_dtype,
)
from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.graph import node
from gpudsl.tensor import elementwise
from gpudsl.tensor import signatures as like
from gpudsl.tensor.arguments import check_device, python_scalar, shape_of
from gpudsl.tensor.operands import fits, node_as, node_of, operand, promotable
from gpudsl.tensor.signatures import typed
from gpudsl.tensor.tensor import AnyTensor, Tensor

_BITS = 62  # The usable bits of an int64, leaving the sign and a carry.


def _is_finite(value: Any) -> bool:
    number = python_scalar(value)
    return isinstance(number, int | float) and abs(number) <= sys.float_info.max


def _number(what: str, value: Any) -> Any:
    """`value` as a finite Python number. A tensor is refused."""
    if isinstance(value, Tensor):
        raise InvalidArgument(
            f"{what} decides the length, so it cannot be a tensor or a jit function's float: "
            "name it in static=, or write `start + step * gd.arange(n)`"
        )
    if not _is_finite(value):
        shown = "an integer beyond float64" if isinstance(value, int) else repr(value)
        raise InvalidArgument(f"{what} must be a finite real number, not {shown}")
    return python_scalar(value)


def _check_fit(name: str, terms: list[int], dtype: DType) -> None:
    for term in terms:
        if dtype != BOOL and not fits(term, dtype):
            raise InvalidArgument(f"{name}: the term {term} does not fit {dtype}")


def _iota(length: int) -> AnyTensor:
    return Tensor(node.iota(length))


def _int_range(start: int, step: int, length: int) -> AnyTensor:
    """`start + i * step`, wrapped to int64."""
    start, step = ((n + 2**63) % 2**64 - 2**63 for n in (start, step))
    scaled = _iota(length) if step == 1 else _iota(length) * step
    return scaled + start if start else scaled


def _floor_range(start: Fraction, step: Fraction, length: int) -> AnyTensor:
    """`floor(start + i * step)` in fixed point. Fractions round up, to reach exact integers."""
    integral = _int_range(math.floor(start), math.floor(step), length)
    if step.denominator == 1:
        return integral
    fraction_bits = _BITS - length.bit_length()
    first, stride = (math.ceil(x % 1 * 2**fraction_bits) for x in (start, step))
    return integral + (_int_range(first, stride, length) >> fraction_bits)


def _float_range(start: Fraction, step: Fraction, length: int, dtype: DType) -> AnyTensor:
    """`start + i * step` as float32 or a half type, through 62-bit fixed point."""
    largest = max(abs(start), abs(start + (length - 1) * step))
    fraction_bits = _BITS - math.frexp(largest)[1]
    if fraction_bits >= 0 and start.denominator == step.denominator == 1:
        return _floor_range(start, step, length).astype(dtype)
    unit = Fraction(2) ** -fraction_bits
    counts = _floor_range(start / unit + Fraction(1, 2), step / unit, length).astype(F32)
    # The unit may be out of float32's range where the terms are not.
    half = min(max(-fraction_bits // 2, -126), 127)
    rest = min(max(-fraction_bits - half, -126), 127)
    return (counts * 2.0**half * 2.0**rest).astype(dtype)


def _set_exact(x: AnyTensor, position: int, value: Any) -> AnyTensor:
    """`x` with `value` at `position`, for an end point that must be exact however small."""
    return elementwise.where(_iota(len(x)) == position, Tensor(node_as(value, x.dtype)), x)


@typed(like.arange)
def arange(
    start: Any, stop: Any = None, step: Any = 1, dtype: Any = None, *, device: Any = None
) -> AnyTensor:
    """The numbers from `start` up to but not including `stop`, or from 0 if only one is given.

    The default dtype is int64 if all three are integers, and else float64.
    """
    check_device("arange", device)
    start, stop = (0, start) if stop is None else (start, stop)
    given = {"start": start, "stop": stop, "step": 1 if step is None else step}
    start, stop, step = (_number(f"arange: {name}", value) for name, value in given.items())
    if step == 0:
        raise InvalidArgument("arange: step must not be zero")
    is_integral = all(isinstance(value, int) for value in (start, stop, step))
    steps = -((start - stop) // step) if is_integral else (float(stop) - start) / step
    if steps >= node.MAX_BYTES:
        raise InvalidShape(f"arange: from {start} to {stop} by {step} overflows 64 bits")
    # A quotient that underflows still has its first term.
    length = max(math.ceil(steps), 1) if (stop > start if step > 0 else stop < start) else 0
    wanted = as_dtype(dtype) if dtype is not None else I64 if is_integral else F64
    if is_complex(wanted):
        return arange(start, stop, step, real_dtype(wanted)).astype(wanted)
    if length < 2:
        return Tensor(node.broadcast(node_of(start if length else 0, wanted), (length,)))
    if wanted == F64:
        return _set_exact(_iota(length).astype(F64) * float(start + step - start) + start, 0, start)
    if is_float(wanted):
        return _set_exact(_float_range(Fraction(start), Fraction(step), length, wanted), 0, start)
    if wanted == BOOL and length > 2:
        raise InvalidArgument(f"arange: there are two bools, not {length}")
    first, second = int(start), int(start + step)  # As in NumPy, these set the stride and must fit.
    _check_fit("arange", [first, second], wanted)
    return _int_range(first, second - first, length).astype(wanted)


def _float_linspace(start: Any, stop: Any, length: int, steps: int, dtype: DType) -> AnyTensor:
    """`linspace` computed in floating point on the device, along a new first axis."""
    wide = accumulator(dtype)
    first: AnyTensor = Tensor(node_as(start, wide))
    last: AnyTensor = Tensor(node_as(stop, wide))
    span = last - first
    index = _iota(length).reshape(length, *(1,) * span.ndim)
    count, step = index.astype(wide), span / steps
    if wide == F64:
        terms = elementwise.where((step == 0).any(), count / steps * span, count * step) + first
    else:  # The nearer end gives the smaller error.
        from_last = last - (steps - index).astype(wide) * step
        terms = elementwise.where(index <= steps // 2, first + count * step, from_last)
    return elementwise.where(index == steps, last, terms).astype(dtype)


@typed(like.linspace)
def linspace(
    start: Any,
    stop: Any,
    num: SupportsIndex = 50,
    endpoint: bool = True,
    *,
    dtype: Any = None,
    device: Any = None,
) -> AnyTensor:
    """`num` evenly spaced numbers from `start` to `stop`. An integer dtype rounds them down.

    The ends may be tensors, and the numbers then run along a new first axis.
    """
    check_device("linspace", device)
    (length,) = shape_of("linspace", [num])
    steps = max(length - bool(endpoint), 1)
    natural = promote(*(promotable(operand(end)) for end in (start, stop)), float)
    wanted = natural if dtype is None else as_dtype(dtype)
    if wanted == BOOL:
        raise InvalidArgument("linspace: dtype must be a number type, not bool")
    if is_complex(wanted) or is_complex(natural):
        check_cast(natural, wanted)
        ends = [x if isinstance(x, Tensor) else np.asarray(x) for x in map(operand, (start, stop))]
        parts = ((ends[0].real, ends[1].real), (ends[0].imag, ends[1].imag))
        lines = (linspace(*x, length, endpoint, dtype=real_dtype(wanted)) for x in parts)
        return Tensor(node.from_parts(*map(node_of, lines)))
    if wanted == F64 or not (_is_finite(start) and _is_finite(stop)):
        terms = _float_linspace(start, stop, length, steps, wanted if is_float(wanted) else natural)
        return (terms if is_float(wanted) else terms // 1).astype(wanted)
    first, last = (Fraction(python_scalar(end)) for end in (start, stop))
    step = (last - first) / steps
    if is_float(wanted):
        terms = _float_range(first, step, length, wanted)
        return _set_exact(_set_exact(terms, 0, start), steps, stop)
    _check_fit("linspace", [math.floor(first + k * step) for k in (0, max(length - 1, 0))], wanted)
    if first.denominator > 1 or length * step.denominator > 2**_BITS:
        return _floor_range(first, step, length).astype(wanted)
    quotient, rest = divmod(step.numerator, step.denominator)
    carried = _int_range(0, rest, length) // step.denominator
    return (_int_range(int(first), quotient, length) + carried).astype(wanted)
