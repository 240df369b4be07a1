"""NumPy's `gradient`: the slopes of sampled data, by finite differences.

At each sample it is the slope of the parabola through that sample and its two nearest neighbours.
"""

from __future__ import annotations

from typing import Any, SupportsIndex

import numpy as np

from gpudsl.base.dtypes import F64, I64, DType, accumulator, is_inexact, real_dtype
from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.tensor import signatures as like
from gpudsl.tensor.arguments import Axes, axes_of, integer
from gpudsl.tensor.checks import array_or_tensor
from gpudsl.tensor.elementwise import where
from gpudsl.tensor.joining import concat
from gpudsl.tensor.manipulation import broadcast_to
from gpudsl.tensor.number_parts import isfinite
from gpudsl.tensor.operands import tensor_as, tensor_of
from gpudsl.tensor.signatures import typed
from gpudsl.tensor.tensor import AnyTensor


def _steps(spacing: Any, length: int, dtype: DType) -> AnyTensor:
    """The distances between `length` samples, as a scalar or a vector, from their spacing."""
    given = array_or_tensor(spacing)
    if given.shape not in ((), (length,)):
        raise InvalidShape(
            f"gradient: a spacing is one number or {length} coordinates, not of shape {given.shape}"
        )
    if given.ndim:  # Subtracted before they are rounded, since coordinates may dwarf their steps.
        given = given.astype(accumulator(given.dtype) if is_inexact(given.dtype) else I64)
        with np.errstate(all="ignore"):
            given = given[1:] - given[:-1]
        given = given[0] if isinstance(given, np.ndarray) and (given == given[0]).all() else given
    return tensor_as(given, dtype)


def _interior(f: AnyTensor, steps: AnyTensor) -> AnyTensor:
    before, centre, after = f[..., :-2], f[..., 1:-1], f[..., 2:]
    if not steps.ndim:
        return (after - before) / (2 * steps)
    a, b = steps[:-1], steps[1:]
    # With even steps the centre has no weight, so it must not matter that it is infinite or NaN.
    centre = where((steps == steps[0]).all() & ~isfinite(centre), 0, centre)
    return -b / (a + b) / a * before + (b - a) / a / b * centre + a / (a + b) / b * after


def _at_start(f: AnyTensor, steps: AnyTensor, order: int) -> AnyTensor:
    if order == 1:
        return (f[..., 1:2] - f[..., :1]) / steps[0]
    a, b = steps[0], steps[1]
    weights = -(2 * a + b) / (a + b) / a, (a + b) / b / a, -a / (a + b) / b
    return weights[0] * f[..., :1] + weights[1] * f[..., 1:2] + weights[2] * f[..., 2:3]


def _slopes(x: AnyTensor, axis: int, spacing: Any, order: int) -> AnyTensor:
    if (length := x.shape[axis]) <= order:
        raise InvalidShape(
            f"gradient: edge_order={order} needs {order + 1} samples, "
            f"and axis {axis} of {x.shape} has {length}"
        )
    f, steps = x.swapaxes(axis, -1), _steps(spacing, length, real_dtype(x.dtype))
    each = broadcast_to(steps, length - 1)
    last = _at_start(f[..., ::-1], -each[::-1], order)
    parts = _at_start(f, each, order), _interior(f, steps), last
    return concat([part.swapaxes(axis, -1) for part in parts], axis)


@typed(like.gradient)
def gradient(
    f: Any, *varargs: Any, axis: Axes | None = None, edge_order: SupportsIndex = 1
) -> AnyTensor | tuple[AnyTensor, ...]:
    """The slope of sampled data along each axis: a tensor for one axis, and else a tuple.

    For the derivative of a function, use `grad`.

    Args:
        f: The samples. The results have their shape and dtype, or float64 for integers.
        varargs: The spacing, which is 1 by default: a number for all axes, or for each axis a
            number or a vector of coordinates.
        axis: By default all of them.
        edge_order: 1 or 2, the order of accuracy at the two ends. Between them it is 2.
    """
    x, order = tensor_of(f), integer("gradient: edge_order", edge_order)
    axes = axes_of("gradient", range(x.ndim) if axis is None else axis, x.ndim)
    if order not in (1, 2):
        raise InvalidArgument(f"gradient: edge_order must be 1 or 2, not {order}")
    spacings = varargs or (1.0,)
    if len(spacings) == 1 and not array_or_tensor(spacings[0]).ndim:
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise InvalidArgument(
            f"gradient: give one number, or a spacing for each of {len(axes)} axes, "
            f"and not {len(spacings)}"
        )
    dtype = x.dtype if is_inexact(x.dtype) else F64
    wide = x.astype(accumulator(dtype))
    slopes = [
        _slopes(wide, *each, order).astype(dtype) for each in zip(axes, spacings, strict=True)
    ]
    return slopes[0] if len(slopes) == 1 else tuple(slopes)
