"""The cotangent of a convolution's filters, as matrix products that store no windows.

The images are copied once, padded and with their channels last, and the results' cotangents are
padded to the same pitches. Over the flat positions `m` of that grid, each tap of the window is then
a constant offset:

    filters[o, c, tap] = sum over m of results[o, m] * images[m + offset(tap), c]

The right operand is a view, in which the taps of the last axis and the channels are adjacent. With
a stride, each phase of the images has a product of its own, for the taps that read it.
"""

import itertools
import math
from collections.abc import Sequence

from gpudsl.graph import composites, node
from gpudsl.graph.node import Node, apply
from gpudsl.graph.windows import WindowAxis, windows
from gpudsl.tensor.axes import move_axis, slice_axis

# With up to this many pairs of an input and an output channel, a plain sum was faster on a CPU.
_MOST_DIRECT_PAIRS = 16


def filter_gradient(images: Node, results: Node, axes: Sequence[WindowAxis]) -> Node:
    """`(G, O, C, *window)`, from `(N, G, C, *spatial)` and `(N, G, O, *out)`."""
    (_, groups, channels, *lengths), (_, _, outputs, *counts) = images.shape, results.shape
    shape = (groups, outputs, channels, *(axis.size for axis in axes))
    if 1 in (channels, outputs) or channels * outputs <= _MOST_DIRECT_PAIRS:
        return node.reshape(_direct(images, results, axes), shape)
    pitches = list(map(_pitch, axes, counts, lengths))
    rows = _placed(move_axis(results, 0, 2), [0] * len(axes), pitches)
    rows = node.reshape(rows, (groups, outputs, math.prod(rows.shape[2:])))
    phases = (
        [range(first, x.size, _period(x)) for first in range(min(_period(x), x.size))] for x in axes
    )
    parts = [
        (_phase(images, rows, axes, taps, pitches), [*map(range, shape[:3]), *taps])
        for taps in itertools.product(*phases)
    ]
    return node.assemble(shape, parts)


def _direct(images: Node, results: Node, axes: Sequence[WindowAxis]) -> Node:
    rank, patches = len(axes), windows(images, axes, 0)
    kept = (*patches.shape[:3], *results.shape[3:], *patches.shape[3 + rank :])
    order = (0, 1, 2, *range(3 + rank, 3 + 2 * rank), *range(3, 3 + rank))
    patches = node.transpose(node.take_ranges(patches, list(map(range, kept))), order)
    terms = apply(
        "multiply",
        node.reshape(results, (*results.shape[:3], *(1,) * (rank + 1), *results.shape[3:])),
        node.reshape(patches, (*patches.shape[:2], 1, *patches.shape[2:])),
    )
    return node.reduce("sum", node.reduce("sum", terms, tuple(range(4 + rank, 4 + 2 * rank))), (0,))


def _period(axis: WindowAxis) -> int:
    """The distance between the taps that read one phase."""
    return axis.stride // math.gcd(axis.stride, axis.dilation)


def _pitch(axis: WindowAxis, count: int, length: int) -> int:
    """The length of a padded line. The zeros that end it may be those that start the next."""
    reach = axis.extent - 1
    shared = (
        min(axis.before, count + reach - axis.before - length, reach) if axis.stride == 1 else 0
    )
    return count + reach // axis.stride - max(shared, 0)


def _placed(x: Node, starts: Sequence[int], lengths: Sequence[int]) -> Node:
    """`x` at `starts` of its last axes, which zeros fill or a cut brings to these `lengths`."""
    for axis, (start, length) in enumerate(
        zip(starts, lengths, strict=True), len(x.shape) - len(starts)
    ):
        before = min(start, length)
        x = slice_axis(x, axis, slice(length - before))
        widths = before, length - before - x.shape[axis]
        first, last = (
            node.full(0, (*x.shape[:axis], n, *x.shape[axis + 1 :]), x.dtype) for n in widths
        )
        x = node.concatenate([first, x, last], axis)
    return x


def _phase(
    images: Node,
    rows: Node,
    axes: Sequence[WindowAxis],
    taps: Sequence[range],
    pitches: Sequence[int],
) -> Node:
    """`(G, O, C, *taps)`, for taps that all read the same phase of the images."""
    (count, groups, channels, *_), rank, starts = images.shape, len(axes), []
    for k, (axis, chosen) in enumerate(zip(axes, taps, strict=True), 3):
        zeros, first = divmod(chosen[0] * axis.dilation - axis.before, axis.stride)
        images = slice_axis(
            images, k, slice(first + max(zeros, 0) * axis.stride, None, axis.stride)
        )
        starts.append(max(-zeros, 0))
    # One more image of zeros keeps the last windows inside the memory.
    grid = node.transpose(images, (1, 0, *range(3, 3 + rank), 2))
    grid = _placed(grid, [0, *starts, 0], [count + 1, *pitches, channels])
    view = node.reshape(grid, (groups, math.prod(grid.shape[1:])))
    steps = [
        x.dilation * _period(x) // x.stride * math.prod(pitches[k + 1 :]) * channels
        for k, x in enumerate(axes)
    ]
    spans = list(zip(map(len, taps), steps, strict=True))
    spans[-1:] = (
        [(spans[-1][0] * channels, 1)] if steps[-1] == channels else [spans[-1], (channels, 1)]
    )
    for size, step in spans:
        view = node.window(view, 1, (size - 1) * step + 1)
    positions = range(0, rows.shape[2] * channels, channels)
    view = node.take_ranges(
        view, [range(groups), positions, *(range(0, n * step, step) for n, step in spans)]
    )
    columns = move_axis(view, 1, len(spans))
    batch = columns.shape[:-2]
    rows = node.reshape(rows, (groups, *(1,) * (len(batch) - 1), *rows.shape[1:]))
    (sums,) = composites.call("matmul", node.broadcast(rows, (*batch, *rows.shape[-2:])), columns)
    sums = move_axis(sums, len(batch), 1)
    sums = node.reshape(sums, (*sums.shape[:2], *map(len, taps), channels))
    return move_axis(sums, 2 + rank, 2)
