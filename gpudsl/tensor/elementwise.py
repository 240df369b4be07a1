"""Elementwise arithmetic, comparisons and logic, with NumPy's promotion and broadcasting."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpudsl.base.dtypes import BOOL, I64, U64, is_complex, is_integer, promote, real_dtype
from gpudsl.base.errors import InvalidArgument
from gpudsl.graph import node
from gpudsl.graph.scalar_ops import signature
from gpudsl.tensor import signatures as like
from gpudsl.tensor.operands import converted, fits, is_python_number, node_of, operand, promotables
from gpudsl.tensor.signatures import typed
from gpudsl.tensor.tensor import AnyTensor, Tensor

_MULTIPLIED_POWERS = range(-100, 101)  # Of a complex number, as in NumPy.


def apply(name: str, *xs: Any) -> AnyTensor:
    """Applies the scalar op `name` to tensors, arrays or Python numbers, after promotion."""
    operands = [operand(x) for x in xs]
    *dtypes, result = signature(name, kinds := promotables(*operands))
    if result.kind == "c" and name in ("multiply", "divide"):
        own = (result if is_complex(promote(kind)) else real_dtype(result) for kind in kinds)
        if (by_parts := node.scaled(name, *map(converted, operands, own))) is not None:
            return Tensor(by_parts)
    return Tensor(node.elementwise(name, list(map(converted, operands, dtypes)), result))


def _compare(name: str, x1: Any, x2: Any) -> AnyTensor:
    """Integers compare by value, even where no one dtype holds both sides."""
    a, b = operand(x1), operand(x2)
    *dtypes, _ = signature(name, promotables(a, b))
    if is_integer(dtypes[0]):
        if any(is_python_number(x) and not fits(x, dtypes[0]) for x in (a, b)):
            # A number outside the dtype's range compares with every element as it does with zero.
            left, right = (x if is_python_number(x) else 0 for x in (a, b))
            answer = np.bool_(getattr(np, name)(left, right, dtype=object))
            shape = node.common_shape(name, [getattr(x, "shape", ()) for x in (a, b)])
            return Tensor(node.broadcast(node.constant(answer), shape))
        if set(dtypes) == {I64, U64}:
            signed_first = dtypes[0] == I64
            negative = apply("less", a if signed_first else b, 0)
            if_negative = bool(getattr(np, name)(*((-1, 0) if signed_first else (0, -1))))
            unsigned = apply(name, a.astype(U64), b.astype(U64))
            return where(negative, if_negative, unsigned)
    return apply(name, a, b)


def _truth(x: Any) -> AnyTensor:
    return Tensor(node.cast(node_of(x), BOOL))


@typed(like.arithmetic)
def add(x1: Any, x2: Any, /) -> AnyTensor:
    """`x1 + x2`."""
    return apply("add", x1, x2)


@typed(like.arithmetic)
def subtract(x1: Any, x2: Any, /) -> AnyTensor:
    """`x1 - x2`."""
    return apply("subtract", x1, x2)


@typed(like.arithmetic)
def multiply(x1: Any, x2: Any, /) -> AnyTensor:
    """`x1 * x2`."""
    return apply("multiply", x1, x2)


@typed(like.division)
def divide(x1: Any, x2: Any, /) -> AnyTensor:
    """`x1 / x2`. Integers give float64."""
    return apply("divide", x1, x2)


@typed(like.arithmetic)
def floor_divide(x1: Any, x2: Any, /) -> AnyTensor:
    """`x1 // x2`. An integer divided by zero is 0."""
    return apply("floor_divide", x1, x2)


@typed(like.arithmetic)
def remainder(x1: Any, x2: Any, /) -> AnyTensor:
    """`x1 % x2`, with the sign of `x2`. An integer modulo zero is 0."""
    return apply("remainder", x1, x2)


@typed(like.arithmetic)
def pow(x1: Any, x2: Any, /) -> AnyTensor:
    """`x1 ** x2`. Between integers, a negative element of `x2` truncates `1 / x1 ** -x2`."""
    base, exponent = operand(x1), operand(x2)
    dtype = signature("pow", promotables(base, exponent))[-1]
    if is_complex(dtype) and type(exponent) in (int, float) and exponent in _MULTIPLIED_POWERS:
        return _by_squaring(Tensor(converted(base, dtype)), int(exponent))
    if type(exponent) is int:
        if exponent < 0 and is_integer(dtype):
            raise InvalidArgument(f"pow: {dtype} to the negative power {exponent}: use a float")
        if exponent in (2, 3):
            x: AnyTensor = Tensor(converted(base, dtype))
            return apply("multiply", x, x if exponent == 2 else apply("multiply", x, x))
    return apply("pow", base, exponent)


def _by_squaring(x: AnyTensor, n: int) -> AnyTensor:
    if n < 0:
        return _by_squaring(apply("divide", 1, x), -n)
    if n < 2:
        return x if n else Tensor(node.full(1, x.shape, x.dtype))
    even = _by_squaring(x * x, n // 2)
    return even * x if n % 2 else even


@typed(like.unary)
def square(x: Any, /) -> AnyTensor:
    """`x * x`."""
    x = Tensor(node_of(x))
    x = x.astype(np.int8) if x.dtype == BOOL else x
    return apply("multiply", x, x)


@typed(like.unary)
def reciprocal(x: Any, /) -> AnyTensor:
    """`1 / x`, in the same dtype. As in NumPy an integer's is truncated, and that of 0 is 0."""
    x = Tensor(node_of(x))
    x = x.astype(np.int8) if x.dtype == BOOL else x
    return where(apply("abs", x) == 1, x, 0) if is_integer(x.dtype) else apply("divide", 1, x)


@typed(like.unary)
def negative(x: Any, /) -> AnyTensor:
    """`-x`."""
    return apply("negative", x)


@typed(like.unary)
def positive(x: Any, /) -> AnyTensor:
    """`+x`."""
    return Tensor(node_of(x))


@typed(like.real_valued)
def abs(x: Any, /) -> AnyTensor:
    """The magnitude. The most negative integer stays as it is."""
    return apply("abs", x)


@typed(like.arithmetic)
def minimum(x1: Any, x2: Any, /) -> AnyTensor:
    """The smaller operand. NaN propagates, and -0 is below +0."""
    return apply("minimum", x1, x2)


@typed(like.arithmetic)
def maximum(x1: Any, x2: Any, /) -> AnyTensor:
    """The larger operand. NaN propagates, and -0 is below +0."""
    return apply("maximum", x1, x2)


@typed(like.clip)
def clip(x: Any, /, min: Any = None, max: Any = None) -> AnyTensor:
    """`minimum(maximum(x, min), max)`. A bound may be None."""
    result: AnyTensor = Tensor(node_of(x))
    dtype = result.dtype
    if is_integer(dtype):  # A bound beyond the dtype's range limits nothing.
        min = None if type(min) is int and min < np.iinfo(dtype).min else min
        max = None if type(max) is int and max > np.iinfo(dtype).max else max
    bounds = {
        name: operand(bound)
        for name, bound in (("maximum", min), ("minimum", max))
        if bound is not None
    }
    result = result.astype(promote(dtype, *promotables(result, *bounds.values())[1:]))
    for name, bound in bounds.items():
        result = apply(name, result, bound)
    return result


@typed(like.where)
def where(condition: Any, x1: Any, x2: Any, /) -> AnyTensor:
    """`x1` where `condition` holds, and `x2` elsewhere."""
    a, b = operand(x1), operand(x2)
    dtype = promote(*promotables(a, b))
    operands = [_truth(condition)._node, converted(a, dtype), converted(b, dtype)]
    return Tensor(node.elementwise("where", operands, dtype))


@typed(like.comparison)
def equal(x1: Any, x2: Any, /) -> AnyTensor:
    """`x1 == x2`."""
    return _compare("equal", x1, x2)


@typed(like.comparison)
def not_equal(x1: Any, x2: Any, /) -> AnyTensor:
    """`x1 != x2`."""
    return _compare("not_equal", x1, x2)


@typed(like.comparison)
def less(x1: Any, x2: Any, /) -> AnyTensor:
    """`x1 < x2`."""
    return _compare("less", x1, x2)


@typed(like.comparison)
def less_equal(x1: Any, x2: Any, /) -> AnyTensor:
    """`x1 <= x2`."""
    return _compare("less_equal", x1, x2)


@typed(like.comparison)
def greater(x1: Any, x2: Any, /) -> AnyTensor:
    """`x1 > x2`."""
    return _compare("less", x2, x1)


@typed(like.comparison)
def greater_equal(x1: Any, x2: Any, /) -> AnyTensor:
    """`x1 >= x2`."""
    return _compare("less_equal", x2, x1)


@typed(like.comparison)
def logical_and(x1: Any, x2: Any, /) -> AnyTensor:
    """Whether both are non-zero."""
    return apply("bitwise_and", _truth(x1), _truth(x2))


@typed(like.comparison)
def logical_or(x1: Any, x2: Any, /) -> AnyTensor:
    """Whether either is non-zero."""
    return apply("bitwise_or", _truth(x1), _truth(x2))


@typed(like.comparison)
def logical_xor(x1: Any, x2: Any, /) -> AnyTensor:
    """Whether exactly one is non-zero."""
    return apply("bitwise_xor", _truth(x1), _truth(x2))


@typed(like.predicate)
def logical_not(x: Any, /) -> AnyTensor:
    """Whether `x` is zero."""
    return apply("bitwise_invert", _truth(x))


@typed(like.arithmetic)
def bitwise_and(x1: Any, x2: Any, /) -> AnyTensor:
    """`x1 & x2`."""
    return apply("bitwise_and", x1, x2)


@typed(like.arithmetic)
def bitwise_or(x1: Any, x2: Any, /) -> AnyTensor:
    """`x1 | x2`."""
    return apply("bitwise_or", x1, x2)


@typed(like.arithmetic)
def bitwise_xor(x1: Any, x2: Any, /) -> AnyTensor:
    """`x1 ^ x2`."""
    return apply("bitwise_xor", x1, x2)


@typed(like.unary)
def bitwise_invert(x: Any, /) -> AnyTensor:
    """`~x`."""
    return apply("bitwise_invert", x)


@typed(like.arithmetic)
def bitwise_left_shift(x1: Any, x2: Any, /) -> AnyTensor:
    """`x1 << x2`. A count out of range shifts everything out."""
    return apply("bitwise_left_shift", x1, x2)


@typed(like.arithmetic)
def bitwise_right_shift(x1: Any, x2: Any, /) -> AnyTensor:
    """`x1 >> x2`. A count out of range shifts everything out."""
    return apply("bitwise_right_shift", x1, x2)


@typed(like.floating)
def sqrt(x: Any, /) -> AnyTensor:
    """The square root, correctly rounded."""
    return apply("sqrt", x)


@typed(like.floating)
def exp(x: Any, /) -> AnyTensor:
    """`e` to the power `x`."""
    return apply("exp", x)


@typed(like.floating)
def log(x: Any, /) -> AnyTensor:
    """The natural logarithm."""
    return apply("log", x)


@typed(like.floating)
def tanh(x: Any, /) -> AnyTensor:
    """The hyperbolic tangent."""
    return apply("tanh", x)
