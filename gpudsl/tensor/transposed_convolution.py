"""Transposed convolution, as a sub-pixel convolution: no zeros are put between the inputs.

Input `i` reaches output `i * stride + k * dilation` through element `k` of a filter. So outputs
that are a stride apart, which make a *phase*, all use the same subset of each filter. The subsets
become the filters of one ordinary convolution, whose results are then interleaved.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, SupportsIndex

from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.base.integers import ceil_div
from gpudsl.graph import node
from gpudsl.graph.node import Node
from gpudsl.graph.windows import WindowAxis
from gpudsl.tensor.arguments import per_axis
from gpudsl.tensor.axes import flip_axis, replace_axis, slice_axis
from gpudsl.tensor.convolution import PerAxis, correlate, layer_of, padding_widths
from gpudsl.tensor.operands import converted
from gpudsl.tensor.tensor import AnyTensor


class _Run(NamedTuple):
    """Some `phases`, whose results at `positions` go to these `slots` of each stride."""

    phases: range
    positions: range
    slots: range


class _Axis(NamedTuple):
    """One axis: its filters have `size` elements, and `length` outputs follow those `cropped`."""

    size: int
    stride: int
    dilation: int
    cropped: int
    length: int

    @property
    def period(self) -> int:
        """The distance between the elements of a filter that belong to one phase."""
        return self.stride // math.gcd(self.stride, self.dilation)

    @property
    def phases(self) -> int:
        """How many phases have any element. The other outputs are zeros."""
        return min(self.period, self.size)

    @property
    def taps(self) -> int:
        """The most elements in a phase."""
        return ceil_div(self.size, self.period)

    @property
    def strides(self) -> int:
        """How many whole strides cover the output."""
        return ceil_div(self.length, self.stride)

    def place(self, phase: int) -> tuple[int, int]:
        """The stride, and the slot in it, that input 0 reaches by the first element of `phase`."""
        return divmod(phase * self.dilation - self.cropped, self.stride)

    def window(self, inputs: int) -> tuple[slice, WindowAxis]:
        """Which of so many `inputs` the ordinary convolution reads, and its geometry."""
        step = self.dilation * self.period // self.stride
        start = -self.place(self.phases - 1)[0] - (self.taps - 1) * step
        stop = self.strides - self.place(0)[0]
        before, after = len(range(start, min(stop, 0))), len(range(max(start, inputs), stop))
        return slice(max(start, 0), max(stop, 0)), WindowAxis(self.taps, 1, step, before, after)

    def runs(self) -> Iterator[_Run]:
        """The phases, in groups that start in the same stride."""
        last, _ = self.place(self.phases - 1)
        for shift, group in itertools.groupby(range(self.phases), lambda k: self.place(k)[0]):
            first, *rest = group
            slots = range(self.place(first)[1], self.stride, self.dilation)[: 1 + len(rest)]
            positions = range(last - shift, last - shift + self.strides)
            yield _Run(range(first, first + len(slots)), positions, slots)


def _split_filters(filters: Node, axes: Sequence[_Axis]) -> Node:
    """`(G, O, C, *window)` as `(G, O * phases, C, *taps)`, flipped. Short phases gain a zero."""
    groups, outputs, channels, *_ = filters.shape
    for k, axis in enumerate(axes, 3):
        missing = replace_axis(filters.shape, k, axis.taps * axis.phases - axis.size)
        zeros = node.broadcast(converted(0, filters.dtype), missing)
        filters = node.concatenate([filters, zeros], k)
    split = itertools.chain.from_iterable((axis.taps, axis.phases) for axis in axes)
    filters = node.reshape(filters, (groups, outputs, channels, *split))
    taps, phases = range(3, len(filters.shape), 2), range(4, len(filters.shape), 2)
    for k in taps:
        filters = flip_axis(filters, k)
    outputs *= math.prod(axis.phases for axis in axes)
    shape = (groups, outputs, channels, *(axis.taps for axis in axes))
    return node.reshape(node.transpose(filters, (0, 1, *phases, 2, *taps)), shape)


def _interleaved(sums: Node, outputs: int, axes: Sequence[_Axis]) -> Node:
    """`(N, G, O * phases, *positions)` as `(N, G, O)` and then each axis's strides and slots."""
    rank, leading = len(axes), (*sums.shape[:2], outputs)
    sums = node.reshape(sums, (*leading, *(axis.phases for axis in axes), *sums.shape[3:]))
    sums = node.transpose(sums, (0, 1, 2, *(3 + k + by for k in range(rank) for by in (rank, 0))))
    shape = (*leading, *(size for axis in axes for size in (axis.strides, axis.stride)))
    whole, parts = list(map(range, leading)), list[tuple[Node, Sequence[range]]]()
    if any(axis.phases < axis.stride for axis in axes):
        parts.append((node.broadcast(converted(0, sums.dtype), shape), list(map(range, shape))))
    in_order = (sorted(axis.runs(), key=lambda run: run.slots.start) for axis in axes)
    for runs in itertools.product(*in_order):
        source = [each for run in runs for each in (run.positions, run.phases)]
        target = [each for run in runs for each in (range(len(run.positions)), run.slots)]
        parts.append((node.take_ranges(sums, whole + source), whole + target))
    return node.assemble(shape, parts)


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
        axes.append(_Axis(size, step, by, before, full - before - after + added))
    if min(*inputs, *(axis.length for axis in axes)) < 1:
        raise InvalidShape(
            f"{name}: images of {inputs} with a window of {window} and padding {padding!r} "
            "leave no result"
        )
    reads, geometry = zip(*map(_Axis.window, axes, inputs), strict=True)
    for k, read in enumerate(reads, 3):
        images = slice_axis(images, k, read)
    sums = correlate(images, _split_filters(layer.filters, axes), geometry)
    result = layer.finished(_interleaved(sums, layer.filters.shape[1], axes))
    covered = (axis.strides * axis.stride for axis in axes)
    return layer.unmerged(result, *covered)[(..., *(slice(axis.length) for axis in axes))]
