"""The parts and classes of each element: its whole part, sign, neighbour and finiteness."""

from __future__ import annotations

import math
from typing import Any, TypeVar, overload

from gpudsl.base.dtypes import BOOL, DType, accumulator, is_float
from gpudsl.graph import node
from gpudsl.tensor import signatures as like
from gpudsl.tensor.arguments import integer
from gpudsl.tensor.elementwise import apply, where
from gpudsl.tensor.operands import converted, fits, node_of
from gpudsl.tensor.signatures import typed
from gpudsl.tensor.tensor import AnyTensor, Tensor

T = TypeVar("T", bound=AnyTensor)


def _tensor(x: Any) -> AnyTensor:
    return Tensor(node_of(x))


def _filled(x: AnyTensor, value: int, dtype: DType) -> AnyTensor:
    return Tensor(node.broadcast(converted(value, dtype), x.shape))


def _to_whole(name: str, x: Any) -> AnyTensor:
    tensor = _tensor(x)
    return apply(name, tensor) if is_float(tensor.dtype) else tensor


@typed(like.unary)
def floor(x: Any, /) -> AnyTensor:
    """The greatest whole number that is not above `x`, in the same dtype."""
    return _to_whole("floor", x)


@typed(like.unary)
def ceil(x: Any, /) -> AnyTensor:
    """The least whole number that is not below `x`, in the same dtype."""
    return _to_whole("ceil", x)


@typed(like.unary)
def trunc(x: Any, /) -> AnyTensor:
    """`x` without its fraction, in the same dtype."""
    return _to_whole("trunc", x)


@typed(like.floating)
def rint(x: Any, /) -> AnyTensor:
    """The nearest whole number, as a float. A tie goes to the even one."""
    return apply("round", x)


@overload
def round(x: T, /, decimals: int = 0) -> T: ...
@overload
def round(x: object, /, decimals: int = 0) -> AnyTensor: ...
def round(x: Any, /, decimals: int = 0) -> AnyTensor:
    """The nearest multiple of `10 ** -decimals`, in the same dtype. A tie goes to the even one.

    As in NumPy, a float is scaled, rounded and scaled back, so `decimals` brings rounding errors of
    its own. One that is too large to scale stays as it is.
    """
    tensor, places = _tensor(x), integer("round: decimals", decimals)
    if places == 0 or (places > 0 and not is_float(tensor.dtype)):
        return _to_whole("round", tensor)
    if not is_float(tensor.dtype):
        return _nearest_multiple(tensor, 10 ** min(-places, 20))
    wide, scale = tensor.astype(accumulator(tensor.dtype)), float(f"1e{min(abs(places), 999)}")
    there, back = ("multiply", "divide") if places > 0 else ("divide", "multiply")
    whole = apply("round", apply(there, wide, scale))
    result = where(whole == 0, whole, apply(back, whole, scale))
    kept: AnyTensor = where(isfinite(whole), result, wide).astype(tensor.dtype)
    return kept


def _nearest_multiple(x: AnyTensor, step: int) -> AnyTensor:
    if x.dtype == BOOL or not fits(step, x.dtype):
        return _filled(x, 0, x.dtype)
    count = apply("floor_divide", x, step)
    rest = x - count * step
    result: AnyTensor = (count + (rest + (count & 1) > step // 2)) * step
    return result


@typed(like.unary)
def sign(x: Any, /) -> AnyTensor:
    """-1, 0 or 1. Both zeros give +0, and NaN gives NaN."""
    return apply("sign", x)


@typed(like.predicate)
def signbit(x: Any, /) -> AnyTensor:
    """Whether `x` is negative, -0, or a NaN whose sign bit is set."""
    tensor = _tensor(x)
    return apply("signbit", tensor) if is_float(tensor.dtype) else _is_negative(tensor)


def _is_negative(x: AnyTensor) -> AnyTensor:
    return apply("less", x, 0) if x.dtype.kind == "i" else _filled(x, False, BOOL)


@typed(like.division)
def copysign(x1: Any, x2: Any, /) -> AnyTensor:
    """The magnitude of `x1` with the sign bit of `x2`."""
    return apply("copysign", x1, x2)


@typed(like.division)
def nextafter(x1: Any, x2: Any, /) -> AnyTensor:
    """The neighbour of `x1` in the direction of `x2`, or `x2` if they are equal.

    Where a device computes packed float64 data in float32, it is the neighbour in float32.
    """
    return apply("nextafter", x1, x2)


@typed(like.predicate)
def isnan(x: Any, /) -> AnyTensor:
    """Whether `x` is NaN."""
    tensor = _tensor(x)
    return apply("not_equal", tensor, tensor)


@typed(like.predicate)
def isinf(x: Any, /) -> AnyTensor:
    """Whether `x` is an infinity of either sign."""
    tensor = _tensor(x)
    if not is_float(tensor.dtype):
        return _filled(tensor, False, BOOL)
    return apply("equal", apply("abs", tensor), math.inf)


@typed(like.predicate)
def isfinite(x: Any, /) -> AnyTensor:
    """Whether `x` is neither an infinity nor NaN."""
    tensor = _tensor(x)
    if not is_float(tensor.dtype):
        return _filled(tensor, True, BOOL)
    return apply("less", apply("abs", tensor), math.inf)


@typed(like.unary)
def real(x: Any, /) -> AnyTensor:
    """The real part, which is `x`: no dtype is complex."""
    return _tensor(x)


@typed(like.unary)
def imag(x: Any, /) -> AnyTensor:
    """The imaginary part, which is 0: no dtype is complex."""
    tensor = _tensor(x)
    return _filled(tensor, 0, tensor.dtype)


@typed(like.unary)
def conj(x: Any, /) -> AnyTensor:
    """The complex conjugate, which is `x`: no dtype is complex."""
    return _tensor(x)
