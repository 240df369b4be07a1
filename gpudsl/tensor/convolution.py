"""Convolution and pooling, over sliding windows of a tensor's last axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, SupportsIndex, TypeAlias

from gpudsl.base.dtypes import BOOL, I64, DType, accumulator, extremes, promote
from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.graph import composites, node
from gpudsl.graph.graph import Shape
from gpudsl.graph.node import Node
from gpudsl.graph.scalar_ops import signature
from gpudsl.graph.windows import WindowAxis, windows
from gpudsl.tensor.arguments import flag, integer, one_of, per_axis
from gpudsl.tensor.operands import converted, node_of
from gpudsl.tensor.tensor import AnyTensor, Tensor

PerAxis: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
Padding: TypeAlias = SupportsIndex | Sequence[PerAxis] | Literal["same", "valid"]

_AXIS_NAMES = {1: "L", 2: "HW", 3: "DHW"}


def padding_widths(name: str, padding: Any, rank: int) -> list[tuple[int, ...]]:
    """`(before, after)` for each axis, from one integer, or an integer or a pair for each axis."""
    if not (isinstance(padding, tuple | list) and len(padding) == rank):
        padding = per_axis(f"{name}: padding", padding, rank, 0)
    return [per_axis(f"{name}: padding", each, 2, 0) for each in padding]


def _window_axes(
    name: str, shape: Shape, rank: int, window: Any, stride: Any, padding: Any, dilation: Any
) -> list[WindowAxis]:
    """The geometry of windows over the last `rank` axes of `shape`, from a user's arguments."""
    strides = per_axis(f"{name}: stride", stride, rank, 1)
    dilations = per_axis(f"{name}: dilation", dilation, rank, 1)
    sizes, lengths = per_axis(f"{name}: the window", window, rank, 1), shape[-rank:]
    axes = [WindowAxis(*steps, 0, 0) for steps in zip(sizes, strides, dilations, strict=True)]
    if isinstance(padding, str):
        is_same = one_of(f"{name}: padding", padding, ("same", "valid")) == "same"
        totals = [
            max(axis.extent - 1 - (length - 1) % axis.stride, 0) if is_same else 0
            for length, axis in zip(lengths, axes, strict=True)
        ]
        padding = [(total // 2, total - total // 2) for total in totals]
    widths = padding_widths(name, padding, rank)
    return [axis._replace(before=a, after=b) for axis, (a, b) in zip(axes, widths, strict=True)]


def _check_fit(name: str, shape: Shape, axes: Sequence[WindowAxis]) -> None:
    lengths = shape[-len(axes) :]
    if min(map(WindowAxis.count_in, axes, lengths)) < 1:
        padded = tuple(x.before + n + x.after for n, x in zip(lengths, axes, strict=True))
        raise InvalidShape(
            f"{name}: a window that spans {tuple(axis.extent for axis in axes)} does not fit "
            f"{shape}, whose last axes are {padded} with padding"
        )


class Layer(NamedTuple):
    """A convolution's checked operands, in the dtype to compute in, and its result's dtype.

    Attributes:
        images: Of shape `(N, G, C, *spatial)`.
        filters: Of shape `(G, O, C, *window)`.
        batch: The user's leading axes, which are merged into `N`.
    """

    images: Node
    filters: Node
    bias: Node | None
    batch: Shape
    dtype: DType

    def finished(self, sums: Node) -> Node:
        """`(N, G, O, ...)` with the bias added, in the result's dtype."""
        if self.bias is not None:
            shape = (*sums.shape[1:3], *(1,) * len(sums.shape[3:]))
            sums = node.apply("add", sums, node.reshape(self.bias, shape))
        return node.cast(sums, self.dtype)

    def unmerged(self, result: Node, *spatial: int) -> AnyTensor:
        """`(N, G, O, ...)` as the user's leading axes, one of channels, and then `spatial`."""
        return Tensor(node.reshape(result, (*self.batch, math.prod(result.shape[1:3]), *spatial)))


def layer_of(
    name: str, rank: int, x: Any, weight: Any, bias: Any, groups: Any, *, transposed: bool = False
) -> Layer:
    """Checks operands that have `rank` spatial axes.

    `weight` has shape `(O, C // groups, *window)`, or `(C, O // groups, *window)` if `transposed`.
    """
    operands = [node_of(operand) for operand in (x, weight, *([] if bias is None else [bias]))]
    dtype = promote(*(operand.dtype for operand in operands))
    wide = I64 if dtype == BOOL else accumulator(dtype)
    images, filters, *added = (node.cast(operand, wide) for operand in operands)
    count = integer(f"{name}: groups", groups)
    if count < 1:
        raise InvalidArgument(f"{name}: groups must be 1 or more, not {count}")
    if (
        len(images.shape) <= rank
        or len(filters.shape) != rank + 2
        or images.shape[-rank - 1] != (filters.shape[0] if transposed else filters.shape[1] * count)
        or filters.shape[0] % count
    ):
        channels = "C, O // groups" if transposed else "O, C // groups"
        raise InvalidShape(
            f"{name}: x {images.shape} and weight {filters.shape} are not "
            f"(..., C, {', '.join(_AXIS_NAMES[rank])}) and "
            f"({channels}, K{', K'.join(_AXIS_NAMES[rank])}), "
            f"with C and O multiples of groups={count}"
        )
    filters = node.reshape(filters, (count, filters.shape[0] // count, *filters.shape[1:]))
    if transposed:
        filters = node.transpose(filters, (0, 2, 1, *range(3, rank + 3)))
    if added and added[0].shape != (outputs := (count * filters.shape[1],)):
        raise InvalidShape(f"{name}: bias has shape {added[0].shape}, and not {outputs}")
    batch, spatial = images.shape[: -rank - 1], images.shape[-rank:]
    images = node.reshape(images, (math.prod(batch), count, filters.shape[2], *spatial))
    return Layer(images, filters, added[0] if added else None, batch, dtype)


def _convolve(rank: int, x: Any, weight: Any, bias: Any, groups: Any, *steps: Any) -> AnyTensor:
    name = f"conv{rank}d"
    layer = layer_of(name, rank, x, weight, bias, groups)
    _, count, channels, *spatial = layer.images.shape
    shape = (*layer.batch, count * channels, *spatial)
    geometry = _window_axes(name, shape, rank, layer.filters.shape[3:], *steps)
    _check_fit(name, shape, geometry)
    result = layer.finished(composites.correlate(layer.images, layer.filters, geometry))
    return layer.unmerged(result, *result.shape[3:])


def conv1d(
    x: Any,
    weight: Any,
    /,
    bias: Any = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: SupportsIndex = 1,
) -> AnyTensor:
    """`conv2d` for sequences `(..., C, L)` and filters `(O, C // groups, KL)`.

    Padding that differs at the two ends is `[(before, after)]`.
    """
    return _convolve(1, x, weight, bias, groups, stride, padding, dilation)


def conv2d(
    x: Any,
    weight: Any,
    /,
    bias: Any = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: SupportsIndex = 1,
) -> AnyTensor:
    """The cross-correlation of images with filters, which are not flipped.

    Args:
        x: Of shape `(..., C, H, W)`.
        weight: Of shape `(O, C // groups, KH, KW)`. The result has shape `(..., O, rows, columns)`.
        bias: Of shape `(O,)`.
        stride: The step between windows: one integer, or one for each axis.
        padding: The zeros around the image: one integer, one for each axis, or a pair for each.
            `"valid"` is none, and `"same"` gives `ceil(H / stride)` rows, with any odd zero last.
        dilation: The step between a window's elements.
        groups: The number of groups of channels, each convolved with its own group of filters.
    """
    return _convolve(2, x, weight, bias, groups, stride, padding, dilation)


def conv3d(
    x: Any,
    weight: Any,
    /,
    bias: Any = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: SupportsIndex = 1,
) -> AnyTensor:
    """`conv2d` for volumes `(..., C, D, H, W)` and filters `(O, C // groups, KD, KH, KW)`."""
    return _convolve(3, x, weight, bias, groups, stride, padding, dilation)


def _rounded_up(axis: WindowAxis, length: int) -> WindowAxis:
    """`axis` padded for a last, partial window, unless that would start after the data."""
    start = axis.count_in(length) * axis.stride
    overhang = start + axis.extent - (axis.before + length + axis.after)
    is_wanted = overhang < axis.stride and 0 <= start < axis.before + length
    return axis._replace(after=axis.after + overhang) if is_wanted else axis


def _pooling_axes(
    name: str, x: Node, window: PerAxis, stride: PerAxis | None, padding: Any, ceil_mode: bool
) -> tuple[list[WindowAxis], list[WindowAxis]]:
    """The geometry with the user's padding, and with what `ceil_mode` adds to that."""
    if len(x.shape) < 2:
        raise InvalidShape(f"{name}: x must end in a height and a width, and has shape {x.shape}")
    stride = window if stride is None else stride
    given = geometry = _window_axes(name, x.shape, 2, window, stride, padding, 1)
    if flag(f"{name}: ceil_mode", ceil_mode):
        geometry = list(map(_rounded_up, given, x.shape[-2:]))
    _check_fit(name, x.shape, geometry)
    if 0 in x.shape[-2:] or any(max(axis.before, axis.after) >= axis.extent for axis in geometry):
        raise InvalidArgument(
            f"{name}: with padding {padding!r} around {x.shape}, "
            f"a window of {window!r} would hold nothing but padding"
        )
    return given, geometry


def _windows(x: Node, geometry: Sequence[WindowAxis], fill: float) -> AnyTensor:
    return Tensor(windows(x, geometry, fill))


def max_pool2d(
    x: Any,
    /,
    window: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    ceil_mode: bool = False,
) -> AnyTensor:
    """The largest element in each window of the last two axes. Padding never wins.

    `stride` is `window` by default, and `padding` is as in `conv2d`. With `ceil_mode`, as in
    torch, a last window may overhang the padding, unless it would start after the data.
    """
    source = node_of(x)
    node.check_real("max_pool2d", source)
    lowest, _ = extremes(source.dtype)
    _, geometry = _pooling_axes("max_pool2d", source, window, stride, padding, ceil_mode)
    return _windows(source, geometry, lowest).max((-2, -1))


def avg_pool2d(
    x: Any,
    /,
    window: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    count_include_pad: bool = True,
    ceil_mode: bool = False,
) -> AnyTensor:
    """The mean of each window of the last two axes. Padding counts as zeros, or else not at all.

    The other arguments are as in `max_pool2d`. What overhangs the padding never counts.
    """
    source = node_of(x)
    dtype = signature("exp", (source.dtype,))[-1]
    source = node.cast(source, accumulator(dtype))
    given, geometry = _pooling_axes("avg_pool2d", source, window, stride, padding, ceil_mode)
    windows, counted = _windows(source, geometry, 0), source.shape[-2:]
    if count_include_pad:
        if geometry == given:
            return windows.mean((-2, -1)).astype(dtype)
        counted = tuple(a.before + n + a.after for n, a in zip(counted, given, strict=True))
        pairs = zip(geometry, given, strict=True)
        geometry = [a._replace(before=0, after=a.after - b.after) for a, b in pairs]
    ones = node.broadcast(converted(1, source.dtype), counted)
    result: AnyTensor = windows.sum((-2, -1)) / _windows(ones, geometry, 0).sum((-2, -1))
    return result.astype(dtype)
