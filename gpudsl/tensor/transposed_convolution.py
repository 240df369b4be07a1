"""`conv_transpose2d`, whose meaning graph/subpixel.py gives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, SupportsIndex

from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.graph import composites
from gpudsl.graph.subpixel import TransposedAxis
from gpudsl.tensor.arguments import per_axis
from gpudsl.tensor.convolution import PerAxis, layer_of, padding_widths
from gpudsl.tensor.tensor import AnyTensor


def conv_transpose2d(
    x: Any,
    weight: Any,
    /,
    bias: Any = None,
    *,
    stride: PerAxis = 1,
    padding: SupportsIndex | Sequence[PerAxis] = 0,
    output_padding: PerAxis = 0,
    groups: SupportsIndex = 1,
    dilation: PerAxis = 1,
) -> AnyTensor:
    """The transpose of `conv2d`: each element of `x` adds its multiple of a filter to the result.

    Args:
        x: Of shape `(..., C, H, W)`.
        weight: Of shape `(C, O // groups, KH, KW)`. The result has shape `(..., O, rows, columns)`,
            with `(H - 1) * stride + (KH - 1) * dilation + 1` rows before the two paddings.
        bias: Of shape `(O,)`.
        stride: The step in the result between the filters of neighbouring elements.
        padding: What is cut from each end of the result: one integer, one for each axis, or a pair
            for each.
        output_padding: What is then added to the far end. It is below the stride or the dilation.
        groups: The number of groups of channels, each with its own group of filters.
        dilation: The step in the result between a filter's elements.
    """
    name, rank = "conv_transpose2d", 2
    layer = layer_of(name, rank, x, weight, bias, groups, transposed=True)
    images, inputs, window = layer.images, layer.images.shape[3:], layer.filters.shape[3:]
    steps = zip(
        per_axis(f"{name}: the window", window, rank, 1),
        per_axis(f"{name}: stride", stride, rank, 1),
        per_axis(f"{name}: dilation", dilation, rank, 1),
        padding_widths(name, padding, rank),
        per_axis(f"{name}: output_padding", output_padding, rank, 0),
        inputs,
        strict=True,
    )
    axes = []
    for size, step, by, (before, after), added, length in steps:
        if added >= max(step, by):
            raise InvalidArgument(
                f"{name}: output_padding {output_padding!r} must be below the stride {stride!r} "
                f"or the dilation {dilation!r}"
            )
        full = (length - 1) * step + (size - 1) * by + 1
        axes.append(TransposedAxis(size, step, by, before, full - before - after + added))
    if min(*inputs, *(axis.length for axis in axes)) < 1:
        raise InvalidShape(
            f"{name}: images of {inputs} with a window of {window} and padding {padding!r} "
            "leave no result"
        )
    _, strides, dilations, cropped, lengths = zip(*axes, strict=True)
    options = {"strides": strides, "dilations": dilations, "cropped": cropped, "lengths": lengths}
    (sums,) = composites.call("transposed_convolution", images, layer.filters, **options)
    return layer.unmerged(layer.finished(sums), *lengths)
