"""The layers whose decompositions would mislead `grad`, each with its own derivative.

A decomposition guards against overflow with `abs`, `max` and `where`, which have kinks and flat
parts that the layer has not. All but `relu` take float32 or float64.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from gpudsl.tensor.elementwise import exp, log, maximum, sqrt, where
from gpudsl.tensor.operands import converted
from gpudsl.tensor.tensor import AnyTensor, Tensor
from gpudsl.tensor.transcendental import log1p
from gpudsl.transforms.autodiff.slopes import times
from gpudsl.transforms.ops.markers import STOP_GRADIENT, Layer

_Axes: TypeAlias = tuple[int, ...]

_SAFE_TO_SQUARE = 2.0**30  # Even float32 can add up 2**63 squares of differences of such numbers.


def _apply(
    value: Callable[..., Any],
    tangent: Callable[..., Any],
    *xs: AnyTensor,
    axes: _Axes | None = None,
) -> AnyTensor:
    from_end = None if axes is None else tuple(axis % xs[0].ndim - xs[0].ndim for axis in axes)
    return Tensor(Layer(value, tangent, from_end).of(*(x._node for x in xs)))


def relu(x: AnyTensor) -> AnyTensor:
    """`maximum(x, 0)`."""
    return _apply(_relu, _relu_tangent, x)


def _relu(x: AnyTensor) -> AnyTensor:
    return maximum(x, x.dtype.type(0))


def _relu_tangent(y: AnyTensor, _: AnyTensor, t: AnyTensor) -> AnyTensor:
    return where(y <= 0, 0, t)


def logistic(x: AnyTensor) -> AnyTensor:
    """`1 / (1 + exp(-x))`."""
    return _apply(_logistic, _logistic_tangent, x)


def _logistic(x: AnyTensor) -> AnyTensor:
    small = exp(-abs(x))
    return where(x < 0, small, 1) / (1 + small)


def _logistic_tangent(y: AnyTensor, x: AnyTensor, t: AnyTensor) -> AnyTensor:
    return times(t, y * logistic(-x))  # `1 - y` would cancel.


def softplus(x: AnyTensor) -> AnyTensor:
    """`log(1 + exp(x))`."""
    return _apply(_softplus, _softplus_tangent, x)


def _softplus(x: AnyTensor) -> AnyTensor:
    return maximum(x, 0) + log1p(exp(-abs(x)))


def _softplus_tangent(_: AnyTensor, x: AnyTensor, t: AnyTensor) -> AnyTensor:
    return times(t, logistic(x))


def _shifted(x: AnyTensor, axes: _Axes) -> tuple[AnyTensor, AnyTensor]:
    """`x - max(x)` over `axes`, and that maximum, which is at least the lowest finite float."""
    lowest = float(np.finfo(x.dtype).min)
    if any(x.shape[axis] == 0 for axis in axes):
        return x, Tensor(converted(lowest, x.dtype))
    top = maximum(x.max(axes, keepdims=True), lowest)
    # `inf - inf` counts as 0 here. A finite tie keeps its difference, and so its gradient.
    return where((x == top) & (top == math.inf), 0, x - top), top


def _weighted(t: AnyTensor, weights: AnyTensor, axes: _Axes) -> AnyTensor:
    return times(t, weights).sum(axes, keepdims=True)


def softmax(x: AnyTensor, axes: _Axes) -> AnyTensor:
    """`exp(x)` over its sum."""
    return _apply(_softmax, _softmax_tangent, x, axes=axes)


def _softmax(x: AnyTensor, axes: _Axes) -> AnyTensor:
    weights = exp(_shifted(x, axes)[0])
    # The largest weight is 1, unless all are 0.
    result: AnyTensor = weights / maximum(weights.sum(axes, keepdims=True), 0.5)
    return result


def _softmax_tangent(y: AnyTensor, _: AnyTensor, t: AnyTensor, axes: _Axes) -> AnyTensor:
    return times(t - _weighted(t, y, axes), y)


def log_softmax(x: AnyTensor, axes: _Axes) -> AnyTensor:
    """The logarithm of `softmax`."""
    return _apply(_log_softmax, _log_softmax_tangent, x, axes=axes)


def _log_softmax(x: AnyTensor, axes: _Axes) -> AnyTensor:
    shifted, _ = _shifted(x, axes)
    return shifted - log(maximum(exp(shifted).sum(axes, keepdims=True), 0.5))


def _log_softmax_tangent(y: AnyTensor, _: AnyTensor, t: AnyTensor, axes: _Axes) -> AnyTensor:
    return t - _weighted(t, exp(y), axes)


def logsumexp(x: AnyTensor, axes: _Axes) -> AnyTensor:
    """`log(sum(exp(x)))`, with `axes` kept."""
    return _apply(_logsumexp, _logsumexp_tangent, x, axes=axes)


def _logsumexp(x: AnyTensor, axes: _Axes) -> AnyTensor:
    shifted, top = _shifted(x, axes)
    return top + log(exp(shifted).sum(axes, keepdims=True))


def _logsumexp_tangent(_: AnyTensor, x: AnyTensor, t: AnyTensor, axes: _Axes) -> AnyTensor:
    return _weighted(t, softmax(x, axes), axes)


def _aligned(eps: AnyTensor, x: AnyTensor) -> AnyTensor:
    return eps.reshape((1,) * (x.ndim - eps.ndim) + eps.shape) if eps.ndim else eps


def _scale_to_square(x: AnyTensor, axes: _Axes) -> AnyTensor:
    """For each row, a factor after which its squares can be summed. It is 1 unless `x` is huge."""
    return _SAFE_TO_SQUARE / maximum(abs(x).max(axes, keepdims=True), _SAFE_TO_SQUARE)


def standardised(x: AnyTensor, eps: AnyTensor, axes: _Axes) -> AnyTensor:
    """`(x - mean) / sqrt(variance + eps)`, where `eps` broadcasts to `x`, which is not empty."""
    eps = _aligned(eps, x)
    if eps.ndim and any(eps.shape[axis] > 1 for axis in axes):
        return _standardised(x, eps, axes)
    return _apply(_standardised, _standardised_tangent, x, eps, axes=axes)


def _moments(x: AnyTensor, eps: AnyTensor, axes: _Axes) -> tuple[AnyTensor, AnyTensor, AnyTensor]:
    """For `x` times a scale: its deviations, the reciprocal of their size, and that scale."""
    # Neither the sum nor the squares may overflow, so each is taken of scaled values.
    down = 2.0 ** -math.prod(x.shape[k] for k in axes).bit_length()
    scale = _scale_to_square(x, axes)
    centred = x * scale - (x * down).mean(axes, keepdims=True) * scale / down
    error = centred.mean(axes, keepdims=True)  # The rounding error of the mean.
    variance = maximum((centred * centred).mean(axes, keepdims=True) - error * error, 0)
    tiny = float(np.finfo(x.dtype).tiny)
    return centred - error, 1 / sqrt(maximum(variance + eps * scale * scale, tiny)), scale


def _standardised(x: AnyTensor, eps: AnyTensor, axes: _Axes) -> AnyTensor:
    deviations, reciprocal, _ = _moments(x, eps, axes)
    return deviations * reciprocal


def _standardised_tangent(
    y: AnyTensor, x: AnyTensor, eps: AnyTensor, t: AnyTensor, dt: AnyTensor, axes: _Axes
) -> AnyTensor:
    precision = _precision(x, eps, axes)
    spread = times(t, y).mean(axes, keepdims=True) + times(dt, 0.5 * precision)
    return times(t - t.mean(axes, keepdims=True) - times(spread, y), precision)


def _precision(x: AnyTensor, eps: AnyTensor, axes: _Axes) -> AnyTensor:
    """`1 / sqrt(variance + eps)`."""
    return _apply(_precision_value, _precision_tangent, x, eps, axes=axes)


def _precision_value(x: AnyTensor, eps: AnyTensor, axes: _Axes) -> AnyTensor:
    _, reciprocal, scale = _moments(x, eps, axes)
    return reciprocal * scale


def _precision_tangent(
    r: AnyTensor, x: AnyTensor, eps: AnyTensor, t: AnyTensor, dt: AnyTensor, axes: _Axes
) -> AnyTensor:
    y = _apply(_standardised, _standardised_tangent, x, eps, axes=axes)
    return times(times(t, y).mean(axes, keepdims=True) + times(dt, 0.5 * r), -(r * r))


def unit_rms(x: AnyTensor, eps: AnyTensor, axes: _Axes) -> AnyTensor:
    """`x / sqrt(mean(x * x) + eps)`, where `eps` broadcasts to `x`, which is not empty."""
    return _apply(_unit_rms, _unit_rms_tangent, x, _aligned(eps, x), axes=axes)


def _scaled_rms(
    x: AnyTensor, eps: AnyTensor, scale: AnyTensor, axes: _Axes
) -> tuple[AnyTensor, AnyTensor]:
    """`x * scale`, and the reciprocal of its root mean square, with `eps` scaled to match."""
    scaled = x * scale
    square = (scaled * scaled).mean(axes, keepdims=True) + eps * scale * scale
    return scaled, 1 / sqrt(maximum(square, float(np.finfo(x.dtype).tiny)))


def _unit_rms(x: AnyTensor, eps: AnyTensor, axes: _Axes) -> AnyTensor:
    scaled, reciprocal = _scaled_rms(x, eps, _scale_to_square(x, axes), axes)
    return scaled * reciprocal


def _unit_rms_tangent(
    y: AnyTensor, x: AnyTensor, eps: AnyTensor, t: AnyTensor, dt: AnyTensor, axes: _Axes
) -> AnyTensor:
    # The scale cancels, so a higher derivative may take it as a constant.
    scale: AnyTensor = Tensor(STOP_GRADIENT.of(_scale_to_square(x, axes)._node))
    scaled, reciprocal = _scaled_rms(x, eps, scale, axes)
    spread = times(_weighted(t, scaled, axes), 1 / math.prod(x.shape[k] for k in axes))
    spread = times(spread + times(dt, 0.5 * scale), reciprocal)
    return times(t - times(spread, y), reciprocal * scale)
