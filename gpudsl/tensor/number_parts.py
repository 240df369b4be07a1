"""Elementwise rounding, sign and floating-point classification."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar, overload

from gpudsl.base.dtypes import BOOL, F64, DType, accumulator, is_complex, is_float, is_inexact
from gpudsl.graph import node
from gpudsl.tensor import signatures as like
from gpudsl.tensor.arguments import integer
from gpudsl.tensor.elementwise import apply, where
from gpudsl.tensor.operands import converted, fits, node_of, tensor_of
from gpudsl.tensor.signatures import typed
from gpudsl.tensor.tensor import AnyTensor, Tensor

T = TypeVar("T", bound=AnyTensor)


def _full_like(x: AnyTensor, value: int, dtype: DType) -> AnyTensor:
    return Tensor(node.broadcast(converted(value, dtype), x.shape))


def _to_integral(name: str, x: Any) -> AnyTensor:
    tensor = tensor_of(x)
    return apply(name, tensor) if is_inexact(tensor.dtype) else tensor


def by_parts(f: Callable[[AnyTensor], AnyTensor], z: AnyTensor) -> AnyTensor:
    """`f` of the real part and of the imaginary part of complex numbers."""
    return Tensor(node.from_parts(f(real(z))._node, f(imag(z))._node))


@typed(like.unary)
def floor(x: Any, /) -> AnyTensor:
    """The largest integer not above `x`, in the same dtype."""
    return _to_integral("floor", x)


@typed(like.unary)
def ceil(x: Any, /) -> AnyTensor:
    """The smallest integer not below `x`, in the same dtype."""
    return _to_integral("ceil", x)


@typed(like.unary)
def trunc(x: Any, /) -> AnyTensor:
    """`x` rounded towards zero, in the same dtype."""
    return _to_integral("trunc", x)


@typed(like.floating)
def rint(x: Any, /) -> AnyTensor:
    """The nearest integer, as a float. Ties go to even."""
    return by_parts(rint, z) if is_complex((z := tensor_of(x)).dtype) else apply("round", x)


@overload
def round(x: T, /, decimals: int = 0) -> T: ...
@overload
def round(x: object, /, decimals: int = 0) -> AnyTensor: ...
def round(x: Any, /, decimals: int = 0) -> AnyTensor:
    """The nearest multiple of `10 ** -decimals`, in the same dtype. Ties go to even.

    As in NumPy, a float is scaled, rounded and scaled back, so `decimals` brings rounding errors of
    its own. A float too large to scale is returned unchanged.
    """
    tensor, places = tensor_of(x), integer("round: decimals", decimals)
    if is_complex(tensor.dtype):
        return by_parts(lambda part: round(part, places), tensor)
    if places == 0 or (places > 0 and not is_float(tensor.dtype)):
        return _to_integral("round", tensor)
    if not is_float(tensor.dtype):
        return _nearest_multiple(tensor, 10 ** min(-places, 20))
    wide, scale = tensor.astype(accumulator(tensor.dtype)), float(f"1e{min(abs(places), 999)}")
    forward, inverse = ("multiply", "divide") if places > 0 else ("divide", "multiply")
    rounded = apply("round", apply(forward, wide, scale))
    result = where(rounded == 0, rounded, apply(inverse, rounded, scale))
    kept: AnyTensor = where(isfinite(rounded), result, wide).astype(tensor.dtype)
    return kept


def _nearest_multiple(x: AnyTensor, step: int) -> AnyTensor:
    if x.dtype == BOOL or not fits(step, x.dtype):
        return _full_like(x, 0, x.dtype)
    count = apply("floor_divide", x, step)
    rest = x - count * step
    result: AnyTensor = (count + (rest + (count & 1) > step // 2)) * step
    return result


@typed(like.unary)
def sign(x: Any, /) -> AnyTensor:
    """-1, 0 or 1, or if complex `x / abs(x)`. Both zeros give +0, and NaN gives NaN."""
    return apply("sign", x)


@typed(like.predicate)
def signbit(x: Any, /) -> AnyTensor:
    """Whether `x` is negative, -0, or a NaN whose sign bit is set."""
    tensor = tensor_of(x)
    if is_inexact(tensor.dtype):
        return apply("signbit", tensor)
    return apply("less", tensor, 0) if tensor.dtype.kind == "i" else _full_like(tensor, False, BOOL)


@typed(like.division)
def copysign(x1: Any, x2: Any, /) -> AnyTensor:
    """The magnitude of `x1` with the sign bit of `x2`."""
    return apply("copysign", x1, x2)


@typed(like.division)
def nextafter(x1: Any, x2: Any, /) -> AnyTensor:
    """The next representable value after `x1` towards `x2`, or `x2` if they are equal.

    Where a device computes packed float64 data in float32, the step is that of float32.
    """
    return apply("nextafter", x1, x2)


@typed(like.predicate)
def isnan(x: Any, /) -> AnyTensor:
    """Whether `x` is NaN."""
    tensor = tensor_of(x)
    return apply("not_equal", tensor, tensor)


@typed(like.predicate)
def isinf(x: Any, /) -> AnyTensor:
    """Whether `x` is an infinity of either sign, or has one as a part."""
    if is_complex((tensor := tensor_of(x)).dtype):
        return isinf(real(tensor)) | isinf(imag(tensor))
    if not is_float(tensor.dtype):
        return _full_like(tensor, False, BOOL)
    return apply("equal", apply("abs", tensor), math.inf)


@typed(like.predicate)
def isfinite(x: Any, /) -> AnyTensor:
    """Whether `x` is neither an infinity nor NaN, and has neither as a part."""
    if is_complex((tensor := tensor_of(x)).dtype):
        return isfinite(real(tensor)) & isfinite(imag(tensor))
    if not is_float(tensor.dtype):
        return _full_like(tensor, True, BOOL)
    return apply("less", apply("abs", tensor), math.inf)


@typed(like.real_valued)
def real(x: Any, /) -> AnyTensor:
    """The real part."""
    return Tensor(node.real(node_of(x)))


@typed(like.real_valued)
def imag(x: Any, /) -> AnyTensor:
    """The imaginary part, which for a real number is 0."""
    return Tensor(node.imag(node_of(x)))


@typed(like.unary)
def conj(x: Any, /) -> AnyTensor:
    """The complex conjugate, which for a real number is itself."""
    return Tensor(node.conj(node_of(x)))


def angle(z: Any, deg: bool = False) -> AnyTensor:
    """The argument, from `-pi` to `pi`, or with `deg` from -180 to 180."""
    x = real(z)
    radians = apply("atan2", imag(z), x.astype(F64) if x.dtype == BOOL else x)  # As in NumPy.
    return radians * (180 / math.pi) if deg else radians
