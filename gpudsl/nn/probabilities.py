"""`softmax` and the functions that share its sum of exponentials."""

from __future__ import annotations

from typing import Any, overload

from gpudsl.graph import composites
from gpudsl.nn.operands import Dims, F, floats
from gpudsl.tensor.arguments import Axes, axes_or_all
from gpudsl.tensor.operands import node_of
from gpudsl.tensor.tensor import AnyTensor, Tensor
from gpudsl.transforms import layers


def softmax_over(x: AnyTensor, axes: tuple[int, ...]) -> AnyTensor:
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
    (x,), dtype = floats(x)
    return softmax_over(x, axes_or_all("softmax", axis, x.ndim)).astype(dtype)


@overload
def log_softmax(x: Tensor[F, *Dims], /, axis: Axes | None = -1) -> Tensor[F, *Dims]: ...
@overload
def log_softmax(x: object, /, axis: Axes | None = -1) -> AnyTensor: ...
def log_softmax(x: Any, /, axis: Axes | None = -1) -> AnyTensor:
    """`log(softmax(x, axis))`, and finite even where `softmax` underflows."""
    (x,), dtype = floats(x)
    axes = axes_or_all("log_softmax", axis, x.ndim)
    return layers.log_softmax(x, axes).astype(dtype)


def logsumexp(x: Any, /, axis: Axes | None = None, *, keepdims: bool = False) -> AnyTensor:
    """`log(sum(exp(x)))` over `axis`, or over everything, with no overflow. If empty, -inf."""
    (x,), dtype = floats(x)
    axes = axes_or_all("logsumexp", axis, x.ndim)
    result = layers.logsumexp(x, axes).astype(dtype)
    return result if keepdims else result.squeeze(axes)
