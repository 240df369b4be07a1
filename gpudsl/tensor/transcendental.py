"""Elementwise exponentials, logarithms, trigonometric functions and the error function.

Each is within 4 ulp of the true value. Integers and bools become the smallest float type that NumPy
deems to hold them, which from `int32` up is `float64`.
"""

from __future__ import annotations

from typing import Any

from gpudsl.base.dtypes import accumulator
from gpudsl.graph.scalar_ops import signature
from gpudsl.tensor import signatures as like
from gpudsl.tensor.elementwise import apply
from gpudsl.tensor.operands import tensor_of
from gpudsl.tensor.signatures import typed
from gpudsl.tensor.tensor import AnyTensor


@typed(like.floating)
def expm1(x: Any, /) -> AnyTensor:
    """`exp(x) - 1`, without the cancellation near 0."""
    return apply("expm1", x)


@typed(like.floating)
def log1p(x: Any, /) -> AnyTensor:
    """`log(1 + x)`, without the rounding of `1 + x`."""
    return apply("log1p", x)


@typed(like.floating)
def log2(x: Any, /) -> AnyTensor:
    """The logarithm to base 2. It is exact for powers of two."""
    return apply("log2", x)


@typed(like.floating)
def log10(x: Any, /) -> AnyTensor:
    """The logarithm to base 10."""
    return apply("log10", x)


@typed(like.division)
def logaddexp(x1: Any, x2: Any, /) -> AnyTensor:
    """`log(exp(x1) + exp(x2))`, without overflow.

    Where the larger operand is negative and the result is nearer to 0 than it, the two terms of the
    result cancel. The error is then within 4 ulp of that operand, and not of the result.
    """
    return apply("logaddexp", x1, x2)


@typed(like.division)
def hypot(x1: Any, x2: Any, /) -> AnyTensor:
    """`sqrt(x1 ** 2 + x2 ** 2)`, without overflow or underflow on the way."""
    return apply("hypot", x1, x2)


@typed(like.floating)
def rsqrt(x: Any, /) -> AnyTensor:
    """`1 / sqrt(x)`. It is never the device's estimate, and a half float is rounded once."""
    source = tensor_of(x)
    dtype = signature("sqrt", (source.dtype,))[-1]
    return apply("divide", 1, apply("sqrt", source.astype(accumulator(dtype)))).astype(dtype)


@typed(like.floating)
def sin(x: Any, /) -> AnyTensor:
    """The sine of an angle in radians, however large."""
    return apply("sin", x)


@typed(like.floating)
def cos(x: Any, /) -> AnyTensor:
    """The cosine of an angle in radians, however large."""
    return apply("cos", x)


@typed(like.floating)
def tan(x: Any, /) -> AnyTensor:
    """The tangent of an angle in radians, however large."""
    return apply("tan", x)


@typed(like.floating)
def asin(x: Any, /) -> AnyTensor:
    """The angle from `-pi / 2` to `pi / 2` whose sine is `x`."""
    return apply("asin", x)


@typed(like.floating)
def acos(x: Any, /) -> AnyTensor:
    """The angle from 0 to `pi` whose cosine is `x`."""
    return apply("acos", x)


@typed(like.floating)
def atan(x: Any, /) -> AnyTensor:
    """The angle from `-pi / 2` to `pi / 2` whose tangent is `x`."""
    return apply("atan", x)


@typed(like.division)
def atan2(x1: Any, x2: Any, /) -> AnyTensor:
    """The angle, from `-pi` to `pi`, of the point with abscissa `x2` and ordinate `x1`."""
    return apply("atan2", x1, x2)


@typed(like.floating)
def sinh(x: Any, /) -> AnyTensor:
    """The hyperbolic sine."""
    return apply("sinh", x)


@typed(like.floating)
def cosh(x: Any, /) -> AnyTensor:
    """The hyperbolic cosine."""
    return apply("cosh", x)


@typed(like.floating)
def asinh(x: Any, /) -> AnyTensor:
    """The inverse hyperbolic sine."""
    return apply("asinh", x)


@typed(like.floating)
def acosh(x: Any, /) -> AnyTensor:
    """The inverse hyperbolic cosine, which is NaN below 1."""
    return apply("acosh", x)


@typed(like.floating)
def atanh(x: Any, /) -> AnyTensor:
    """The inverse hyperbolic tangent, which is NaN beyond -1 and 1."""
    return apply("atanh", x)


@typed(like.floating)
def erf(x: Any, /) -> AnyTensor:
    """The error function: `2 / sqrt(pi)` times the integral of `exp(-t ** 2)` from 0 to `x`."""
    return apply("erf", x)


@typed(like.floating)
def erfc(x: Any, /) -> AnyTensor:
    """`1 - erf(x)`, without the cancellation for large `x`."""
    return apply("erfc", x)
