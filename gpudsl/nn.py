"""Neural network layers, as compositions of the array functions.

Half floats are computed in float32, and rounded once. Integers become the float type that `exp`
gives them, except in `relu`, the convolutions, `max_pool2d` and the nearest `resize`.
"""

from __future__ import annotations

import math
from typing import Any, TypeVar, TypeVarTuple, overload

import numpy as np

from gpudsl.base.dtypes import BOOL, DType, accumulator, is_float, promote
from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.graph import composites, node
from gpudsl.graph.scalar_ops import signature
from gpudsl.tensor import signatures as like
from gpudsl.tensor.arguments import Axes, axes_or_all, flag
from gpudsl.tensor.convolution import avg_pool2d, conv1d, conv2d, conv3d, max_pool2d
from gpudsl.tensor.elementwise import maximum, where
from gpudsl.tensor.operands import broadcast_node, node_as, node_of, tensor_of
from gpudsl.tensor.resizing import resize
from gpudsl.tensor.signatures import typed
from gpudsl.tensor.tensor import AnyTensor, Tensor
from gpudsl.tensor.transcendental import erfc
from gpudsl.tensor.transposed_convolution import conv_transpose2d
from gpudsl.transforms import layers

__all__ = [
    "attention",
    "avg_pool2d",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose2d",
    "gelu",
    "layer_norm",
    "log_softmax",
    "logsumexp",
    "max_pool2d",
    "relu",
    "resize",
    "sigmoid",
    "softmax",
]

F = TypeVar("F", bound=np.floating[Any])
Dims = TypeVarTuple("Dims")

_GELU_VANISHES = -64.0  # Below this it is -0 in every dtype.


def _floats(*xs: object) -> tuple[list[Any], DType]:
    """The tensors cast to the dtype to compute in, and the dtype of the result."""
    nodes = list(map(node_of, xs))
    dtype = signature("exp", (promote(*(x.dtype for x in nodes)),))[-1]
    return [Tensor(node.cast(x, accumulator(dtype))) for x in nodes], dtype


@typed(like.unary)
def relu(x: Any, /) -> AnyTensor:
    """`maximum(x, 0)`, in the dtype of `x`. Its slope at 0 is 0."""
    return layers.relu(tensor_of(x))


@typed(like.floating)
def sigmoid(x: Any, /) -> AnyTensor:
    """`1 / (1 + exp(-x))`, with no overflow, and accurate where it is near 0."""
    (x,), dtype = _floats(x)
    return layers.logistic(x).astype(dtype)


@overload
def gelu(x: Tensor[F, *Dims], /, *, approximate: bool = False) -> Tensor[F, *Dims]: ...
@overload
def gelu(x: object, /, *, approximate: bool = False) -> AnyTensor: ...
def gelu(x: Any, /, *, approximate: bool = False) -> AnyTensor:
    """`x` times the standard normal distribution function of `x`.

    With `approximate`, that function is `(1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2`.
    """
    (x,), dtype = _floats(x)
    x = maximum(x, _GELU_VANISHES)  # Or minus infinity would be multiplied by zero.
    if flag("gelu: approximate", approximate):
        cdf = layers.logistic(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))
    else:
        cdf = 0.5 * erfc(x * -math.sqrt(0.5))
    result: AnyTensor = (x * cdf).astype(dtype)
    return result


def _softmax(x: AnyTensor, axes: tuple[int, ...]) -> AnyTensor:
    if axes == (x.ndim - 1,):
        return Tensor(*composites.call("softmax", node_of(x)))
    return layers.softmax(x, axes)


@overload
def softmax(x: Tensor[F, *Dims], /, axis: Axes | None = -1) -> Tensor[F, *Dims]: ...
@overload
def softmax(x: object, /, axis: Axes | None = -1) -> AnyTensor: ...
def softmax(x: Any, /, axis: Axes | None = -1) -> AnyTensor:
    """`exp(x)` divided by its sum over `axis`, with no overflow.

    A row that is all `-inf` gives zeros, and a row's `+inf` elements share its weight equally.
    """
    (x,), dtype = _floats(x)
    return _softmax(x, axes_or_all("softmax", axis, x.ndim)).astype(dtype)


@overload
def log_softmax(x: Tensor[F, *Dims], /, axis: Axes | None = -1) -> Tensor[F, *Dims]: ...
@overload
def log_softmax(x: object, /, axis: Axes | None = -1) -> AnyTensor: ...
def log_softmax(x: Any, /, axis: Axes | None = -1) -> AnyTensor:
    """`log(softmax(x, axis))`, and finite even where `softmax` underflows."""
    (x,), dtype = _floats(x)
    axes = axes_or_all("log_softmax", axis, x.ndim)
    return layers.log_softmax(x, axes).astype(dtype)


def logsumexp(x: Any, /, axis: Axes | None = None, *, keepdims: bool = False) -> AnyTensor:
    """`log(sum(exp(x)))` over `axis`, or over everything, with no overflow. If empty, -inf."""
    (x,), dtype = _floats(x)
    axes = axes_or_all("logsumexp", axis, x.ndim)
    result = layers.logsumexp(x, axes).astype(dtype)
    return result if keepdims else result.squeeze(axes)


@overload
def layer_norm(
    x: Tensor[F, *Dims],
    /,
    weight: Any = None,
    bias: Any = None,
    *,
    axis: Axes | None = -1,
    eps: Any = 1e-5,
) -> Tensor[F, *Dims]: ...
@overload
def layer_norm(
    x: object, /, weight: Any = None, bias: Any = None, *, axis: Axes | None = -1, eps: Any = 1e-5
) -> AnyTensor: ...
def layer_norm(
    x: Any, /, weight: Any = None, bias: Any = None, *, axis: Axes | None = -1, eps: Any = 1e-5
) -> AnyTensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, with the moments taken over `axis`.

    `weight` and `bias` broadcast to `x`, and the result has the dtype of `x`. It stays accurate
    for a row whose mean dwarfs its spread, and for values up to the largest float.
    """
    (x,), dtype = _floats(x)
    axes = axes_or_all("layer_norm", axis, x.ndim)
    if isinstance(eps, int | float) and not eps >= 0:
        raise InvalidArgument(f"layer_norm: eps must be 0 or more, not {eps}")
    epsilon = _parameter("layer_norm: eps", eps, x)
    x = layers.standardised(x, epsilon, axes) if x.size else x
    x = x if weight is None else x * _parameter("layer_norm: weight", weight, x)
    x = x if bias is None else x + _parameter("layer_norm: bias", bias, x)
    result: AnyTensor = x.astype(dtype)
    return result


def _parameter(what: str, value: object, x: AnyTensor) -> AnyTensor:
    """`value` in the dtype of `x`, which it must broadcast to."""
    parameter = node_as(value, x.dtype)
    broadcast_node(what, parameter, x.shape)
    return Tensor(parameter)


def attention(
    query: Any,
    key: Any,
    value: Any,
    /,
    mask: Any = None,
    *,
    causal: bool = False,
    scale: Any = None,
) -> AnyTensor:
    """`softmax(scale * query @ key.mT) @ value`. A fully masked query gives zeros.

    Args:
        query: Of shape `(..., L, E)`. The leading axes of all operands broadcast.
        key: Of shape `(..., S, E)`.
        value: Of shape `(..., S, V)`. The result has shape `(..., L, V)`.
        mask: Broadcasts to `(..., L, S)`. Bools say which keys a query may see, and floats are
            added to the scores.
        causal: Query `i` sees only the keys up to `i`.
        scale: By default `1 / sqrt(E)`.
    """
    (q, k, v), dtype = _floats(query, key, value)
    shapes = f"query {q.shape}, key {k.shape} and value {v.shape}"
    if min(q.ndim, k.ndim, v.ndim) < 2 or (q.shape[-1], v.shape[-2]) != k.shape[:-3:-1]:
        raise InvalidShape(f"attention: {shapes} are not (..., L, E), (..., S, E) and (..., S, V)")
    leading = [x.shape[:-2] for x in (q, k, v)]
    batch = node.common_shape(f"attention of {shapes}, batch axes", leading)
    factor = max(q.shape[-1], 1) ** -0.5 if scale is None else scale
    scores = (q * _parameter("attention: scale", factor, q)) @ k.mT
    if mask is not None:
        given = tensor_of(mask)
        full = (*batch, *scores.shape[-2:])
        if node.common_shape("attention: mask", [given.shape, full])[-2:] != full[-2:]:
            raise InvalidShape(f"attention: mask {given.shape} does not broadcast to {full}")
        if given.dtype == BOOL:
            scores = where(given, scores, -math.inf)
        elif is_float(given.dtype):
            added: AnyTensor = Tensor(node_as(mask, q.dtype))
            scores = where(added == -math.inf, added, scores + added)
        else:
            raise InvalidArgument(f"attention: the mask must be bool or float, not {given.dtype}")
    if flag("attention: causal", causal):
        rows: AnyTensor = Tensor(node.iota(q.shape[-2]))
        scores = where(rows[:, None] >= Tensor(node.iota(k.shape[-2])), scores, -math.inf)
    result: AnyTensor = (_softmax(scores, (scores.ndim - 1,)) @ v).astype(dtype)
    return result
