"""Elementwise activation functions."""

from __future__ import annotations

import math
from typing import Any, overload

from gpudsl.nn.operands import Dims, F, floats
from gpudsl.tensor import signatures as like
from gpudsl.tensor.arguments import flag
from gpudsl.tensor.elementwise import maximum
from gpudsl.tensor.operands import tensor_of
from gpudsl.tensor.signatures import typed
from gpudsl.tensor.tensor import AnyTensor, Tensor
from gpudsl.tensor.transcendental import erfc
from gpudsl.transforms import layers

_GELU_VANISHES, _SILU_VANISHES = -64.0, -1024.0  # Below these, each is -0 in every dtype.


@typed(like.unary)
def relu(x: Any, /) -> AnyTensor:
    """`maximum(x, 0)`, in the dtype of `x`. Its slope at 0 is 0."""
    return layers.relu(tensor_of(x))


@typed(like.floating)
def sigmoid(x: Any, /) -> AnyTensor:
    """`1 / (1 + exp(-x))`, with no overflow, and accurate where it is near 0."""
    (x,), dtype = floats(x)
    return layers.logistic(x).astype(dtype)


@typed(like.floating)
def silu(x: Any, /) -> AnyTensor:
    """`x * sigmoid(x)`, which is also called swish."""
    (x,), dtype = floats(x)
    x = maximum(x, _SILU_VANISHES)  # Or minus infinity would be multiplied by zero.
    result: AnyTensor = (x * layers.logistic(x)).astype(dtype)
    return result


@typed(like.floating)
def softplus(x: Any, /) -> AnyTensor:
    """`log(1 + exp(x))`, with no overflow, and accurate where it is near 0."""
    (x,), dtype = floats(x)
    return layers.softplus(x).astype(dtype)


@overload
def gelu(x: Tensor[F, *Dims], /, *, approximate: bool = False) -> Tensor[F, *Dims]: ...
@overload
def gelu(x: object, /, *, approximate: bool = False) -> AnyTensor: ...
def gelu(x: Any, /, *, approximate: bool = False) -> AnyTensor:
    """`x` times the standard normal distribution function of `x`.

    With `approximate`, that function is `(1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2`.
    """
    (x,), dtype = floats(x)
    x = maximum(x, _GELU_VANISHES)  # Or minus infinity would be multiplied by zero.
    if flag("gelu: approximate", approximate):
        cdf = layers.logistic(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))
    else:
        cdf = 0.5 * erfc(x * -math.sqrt(0.5))
    result: AnyTensor = (x * cdf).astype(dtype)
    return result
