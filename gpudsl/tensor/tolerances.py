"""NumPy's `isclose` and `nan_to_num`, for floats that have been rounded or have overflowed."""

from __future__ import annotations

import math
from typing import Any

from gpudsl.base.dtypes import is_complex, is_float, is_inexact
from gpudsl.base.errors import InvalidArgument
from gpudsl.tensor import signatures as like
from gpudsl.tensor.arguments import flag
from gpudsl.tensor.elementwise import where
from gpudsl.tensor.inspection import finfo
from gpudsl.tensor.number_parts import by_parts
from gpudsl.tensor.operands import broadcast_node, node_as, operand, tensor_of
from gpudsl.tensor.signatures import typed
from gpudsl.tensor.tensor import AnyTensor, Tensor


@typed(like.isclose)
def isclose(
    a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: bool = False
) -> AnyTensor:
    """Whether `abs(a - b) <= atol + rtol * abs(b)`. An infinity is close only to itself."""
    x, y, relative, absolute = map(operand, (a, b, rtol, atol))
    if not (is_inexact(y.dtype) if isinstance(y, Tensor) else isinstance(y, float | complex)):
        y = y * 1.0  # Or the difference of two integers could wrap.
    close = (abs(x - y) <= absolute + relative * abs(y)) & (abs(y) < math.inf) | (x == y)
    return tensor_of(close | (x != x) & (y != y) if equal_nan else close)


@typed(like.nan_to_num)
def nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> AnyTensor:
    """`x` with NaN and the infinities replaced, by default by 0 and the extreme finite floats."""
    if not flag("nan_to_num: copy", copy):
        raise InvalidArgument("nan_to_num: tensors are immutable: write `x = gd.nan_to_num(x)`")
    result = source = tensor_of(x)
    if is_complex(source.dtype):
        return by_parts(lambda part: nan_to_num(part, True, nan, posinf, neginf), source)
    if not is_float(source.dtype):
        return source
    largest = finfo(source.dtype).max
    for name, is_replaced, value in [
        ("nan", source != source, nan),
        ("posinf", source == math.inf, largest if posinf is None else posinf),
        ("neginf", source == -math.inf, -largest if neginf is None else neginf),
    ]:
        new = broadcast_node(f"nan_to_num: {name}", node_as(value, source.dtype), source.shape)
        result = where(is_replaced, Tensor(new), result)
    return result
