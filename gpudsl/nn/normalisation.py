"""Layers that rescale each row by its own statistics."""

from __future__ import annotations

from typing import Any, overload

from gpudsl.base.errors import InvalidArgument
from gpudsl.nn.operands import Dims, F, floats, parameter_of
from gpudsl.tensor.arguments import Axes, axes_or_all
from gpudsl.tensor.tensor import AnyTensor, Tensor
from gpudsl.transforms import layers


def _epsilon(name: str, eps: object, x: AnyTensor) -> AnyTensor:
    if isinstance(eps, int | float) and not eps >= 0:
        raise InvalidArgument(f"{name}: eps must be 0 or more, not {eps}")
    return parameter_of(f"{name}: eps", eps, x)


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
    (x,), dtype = floats(x)
    axes = axes_or_all("layer_norm", axis, x.ndim)
    epsilon = _epsilon("layer_norm", eps, x)
    x = layers.standardised(x, epsilon, axes) if x.size else x
    x = x if weight is None else x * parameter_of("layer_norm: weight", weight, x)
    x = x if bias is None else x + parameter_of("layer_norm: bias", bias, x)
    result: AnyTensor = x.astype(dtype)
    return result


@overload
def rms_norm(
    x: Tensor[F, *Dims], /, weight: Any = None, *, axis: Axes | None = -1, eps: Any = 1e-5
) -> Tensor[F, *Dims]: ...
@overload
def rms_norm(
    x: object, /, weight: Any = None, *, axis: Axes | None = -1, eps: Any = 1e-5
) -> AnyTensor: ...
def rms_norm(
    x: Any, /, weight: Any = None, *, axis: Axes | None = -1, eps: Any = 1e-5
) -> AnyTensor:
    """`x / sqrt(mean(x * x) + eps) * weight`, with the mean taken over `axis`.

    `weight` broadcasts to `x`, and the result has the dtype of `x`. It stays accurate for values up
    to the largest float.
    """
    (x,), dtype = floats(x)
    axes = axes_or_all("rms_norm", axis, x.ndim)
    epsilon = _epsilon("rms_norm", eps, x)
    x = layers.unit_rms(x, epsilon, axes) if x.size else x
    x = x if weight is None else x * parameter_of("rms_norm: weight", weight, x)
    result: AnyTensor = x.astype(dtype)
    return result
