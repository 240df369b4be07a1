"""2-D convolution and pooling, over sliding windows of a tensor's last two axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, SupportsIndex, TypeAlias

from gpudsl.base.dtypes import accumulator, extremes, promote
from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.graph import node
from gpudsl.graph.node import Node
from gpudsl.graph.scalar_ops import signature
from gpudsl.tensor.arguments import integer, integers, one_of
from gpudsl.tensor.operands import converted, node_of
from gpudsl.tensor.padding import pad, sliding_window_view
from gpudsl.tensor.tensor import AnyTensor, Tensor

Pair: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
Padding: TypeAlias = SupportsIndex | Sequence[Pair] | Literal["same", "valid"]


class _WindowAxis(NamedTuple):
    """The window's geometry along one axis. `extent` is its size, dilation included."""

    extent: int
    stride: int
    dilation: int
    before: int
    after: int


def _pair(what: str, value: object, least: int) -> tuple[int, ...]:
    values = integers(what, value)
    if len(values) not in (1, 2) or min(values) < least:
        raise InvalidArgument(f"{what} must be one or two integers from {least} up, not {value!r}")
    return values if len(values) == 2 else values * 2


def _window_axes(
    name: str, x: Node, window: Pair, stride: Pair, padding: Any, dilation: Pair
) -> list[_WindowAxis]:
    if len(x.shape) < 2:
        raise InvalidShape(f"{name}: x must end in a height and a width, and has shape {x.shape}")
    strides = _pair(f"{name}: stride", stride, 1)
    dilations = _pair(f"{name}: dilation", dilation, 1)
    sizes = _pair(f"{name}: the window", window, 1)
    extents = [(size - 1) * by + 1 for size, by in zip(sizes, dilations, strict=True)]
    if isinstance(padding, str):
        is_same = one_of(f"{name}: padding", padding, ("same", "valid")) == "same"
        totals = [
            max(extent - 1 - (length - 1) % step, 0) if is_same else 0
            for length, extent, step in zip(x.shape[-2:], extents, strides, strict=True)
        ]
        padding = [(total // 2, total - total // 2) for total in totals]
    elif not (isinstance(padding, tuple | list) and len(padding) == 2):
        padding = _pair(f"{name}: padding", padding, 0)
    axes = [
        _WindowAxis(extents[k], strides[k], dilations[k], *_pair(f"{name}: padding", padding[k], 0))
        for k in range(2)
    ]
    padded = tuple(x.shape[k - 2] + axis.before + axis.after for k, axis in enumerate(axes))
    if any(extent > length for extent, length in zip(extents, padded, strict=True)):
        raise InvalidShape(
            f"{name}: a window that spans {tuple(extents)} does not fit {x.shape}, "
            f"whose last axes are {padded} with padding"
        )
    return axes


def _windows(x: Node, geometry: Sequence[_WindowAxis], fill: float) -> AnyTensor:
    """`(..., H, W)` as `(..., rows, columns, window height, window width)`."""
    widths = [(0, 0)] * (len(x.shape) - 2) + [(axis.before, axis.after) for axis in geometry]
    padded: AnyTensor = pad(Tensor(x), widths, constant_values=fill)
    windows = sliding_window_view(padded, [axis.extent for axis in geometry], (-2, -1))
    steps = [axis.stride for axis in geometry] + [axis.dilation for axis in geometry]
    return windows[(..., *(slice(None, None, step) for step in steps))]


def conv2d(
    x: Any,
    weight: Any,
    /,
    bias: Any = None,
    *,
    stride: Pair = 1,
    padding: Padding = 0,
    dilation: Pair = 1,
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
    operands = [node_of(operand) for operand in (x, weight, *([] if bias is None else [bias]))]
    dtype = promote(*(operand.dtype for operand in operands))
    images, filters, *added = (node.cast(operand, accumulator(dtype)) for operand in operands)
    count = integer("conv2d: groups", groups)
    if count < 1:
        raise InvalidArgument(f"conv2d: groups must be 1 or more, not {count}")
    if (
        len(images.shape) < 3
        or len(filters.shape) != 4
        or images.shape[-3] != filters.shape[1] * count
        or filters.shape[0] % count
    ):
        raise InvalidShape(
            f"conv2d: x {images.shape} and weight {filters.shape} are not (..., C, H, W) and "
            f"(O, C // groups, KH, KW), with C and O multiples of groups={count}"
        )
    outputs, channels, *window = filters.shape
    if added and added[0].shape != (outputs,):
        raise InvalidShape(f"conv2d: bias has shape {added[0].shape}, and not ({outputs},)")
    batch, terms = images.shape[:-3], channels * math.prod(window)
    geometry = _window_axes("conv2d", images, window, stride, padding, dilation)
    grouped = node.reshape(images, (math.prod(batch), count, channels, *images.shape[-2:]))
    patches = _windows(grouped, geometry, 0).transpose(0, 1, 2, 5, 6, 3, 4)
    rows, columns = patches.shape[-2:]
    matrices: AnyTensor = Tensor(node.reshape(filters, (count, outputs // count, terms)))
    products = matrices @ patches.reshape(*patches.shape[:2], terms, rows * columns)
    if added:
        products = products + Tensor(node.reshape(added[0], (count, outputs // count, 1)))
    return products.reshape(*batch, outputs, rows, columns).astype(dtype)


def _pooling_axes(
    name: str, x: Node, window: Pair, stride: Pair | None, padding: Any
) -> list[_WindowAxis]:
    geometry = _window_axes(name, x, window, window if stride is None else stride, padding, 1)
    if 0 in x.shape[-2:] or any(max(axis.before, axis.after) >= axis.extent for axis in geometry):
        raise InvalidArgument(
            f"{name}: with padding {padding!r} around {x.shape}, "
            f"a window of {window!r} would hold nothing but padding"
        )
    return geometry


def max_pool2d(
    x: Any, /, window: Pair, stride: Pair | None = None, padding: Padding = 0
) -> AnyTensor:
    """The largest element in each window of the last two axes. Padding never wins.

    `stride` is `window` by default, and `padding` is as in `conv2d`.
    """
    source = node_of(x)
    lowest, _ = extremes(source.dtype)
    geometry = _pooling_axes("max_pool2d", source, window, stride, padding)
    return _windows(source, geometry, lowest).max((-2, -1))


def avg_pool2d(
    x: Any,
    /,
    window: Pair,
    stride: Pair | None = None,
    padding: Padding = 0,
    *,
    count_include_pad: bool = True,
) -> AnyTensor:
    """The mean of each window of the last two axes. Padding counts as zeros, or else not at all.

    `stride` is `window` by default, and `padding` is as in `conv2d`.
    """
    source = node_of(x)
    dtype = signature("exp", (source.dtype,))[-1]
    source = node.cast(source, accumulator(dtype))
    geometry = _pooling_axes("avg_pool2d", source, window, stride, padding)
    windows = _windows(source, geometry, 0)
    if count_include_pad:
        return windows.mean((-2, -1)).astype(dtype)
    ones = node.broadcast(converted(1, source.dtype), source.shape[-2:])
    result: AnyTensor = windows.sum((-2, -1)) / _windows(ones, geometry, 0).sum((-2, -1))
    return result.astype(dtype)
