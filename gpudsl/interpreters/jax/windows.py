"""Sliding windows, of which only those that a strided slice keeps are built.

    %1 = Window(axis=0) %0           ->    %2 = StridedWindows(...) %0
    %2 = Slice(steps=(2, 1)) %1

Windows that lie side by side, as those of most pooling do, are a reshape.
"""

from dataclasses import dataclass
from typing import Any

from jax import Array, lax
from jax import numpy as jnp

from gpudsl.base.dtypes import I64
from gpudsl.graph import primitives as p
from gpudsl.graph.graph import Graph, Step
from gpudsl.interpreters.jax.reductions import take

_MOST_SLICES = 16  # A longer window is one gather, to bound the size of the code.


@dataclass(frozen=True)
class StridedWindows:
    """A window along each of `axes` in turn, and then the positions in `ranges` of every axis.

    None stands for a window of length 1, which only adds an axis.
    """

    axes: tuple[int | None, ...]
    ranges: tuple[range, ...]

    def of(self, x: Array) -> Array:
        """The windows of `x`."""
        rank = x.ndim
        for axis, positions in enumerate(self.ranges[:rank]):
            x = x if axis in self.axes else take_range(x, positions, axis)
        for along, offsets in zip(self.axes, self.ranges[rank:], strict=True):
            x = x[..., None] if along is None else windows(x, along, self.ranges[along], offsets)
        return x


def with_strided_windows(graph: Graph) -> Graph:
    """`graph` with each slice of windows as one step. Steps keep their positions."""
    if p.Window not in graph.op_types:
        return graph
    return Graph(tuple(_fused(graph, step) for step in graph.steps), graph.outputs)


def _fused(graph: Graph, step: Step) -> Step:
    if not isinstance(step.op, p.Slice):
        return step
    axes: list[int | None] = []
    (source,) = step.operands
    while isinstance((view := graph.steps[source]).op, p.Window | p.Reshape):
        shape = graph.steps[view.operands[0]].shape
        if isinstance(view.op, p.Reshape) and view.shape != (*shape, 1):
            break
        axes.insert(0, view.op.axis if isinstance(view.op, p.Window) else None)
        (source,) = view.operands
    slid = [axis for axis in axes if axis is not None]
    if not slid or len(set(slid)) < len(slid) or max(slid) >= len(graph.steps[source].shape):
        return step
    bounds = zip(step.op.starts, step.op.steps, step.shape, strict=True)
    op: Any = StridedWindows(tuple(axes), tuple(range(a, a + n * by, by) for a, by, n in bounds))
    return step._replace(op=op, operands=(source,))


def take_range(x: Array, positions: range, axis: int) -> Array:
    """`x` at some positions of `axis`, which are in bounds and not empty."""
    if positions == range(x.shape[axis]):
        return x
    low, high = sorted((positions[0], positions[-1]))
    part = lax.slice_in_dim(x, low, high + 1, abs(positions.step), axis)
    return lax.rev(part, [axis]) if positions.step < 0 else part


def windows(x: Array, axis: int, starts: range, offsets: range) -> Array:
    """Position `i` on `axis`, with `j` on a new last axis, is `starts[i] + offsets[j]` of `x`."""
    count, size, first = len(starts), len(offsets), starts[0] + offsets[0]
    if offsets.step == 1 and (starts.step == size or count == 1):
        covered = take_range(x, range(first, first + count * size), axis)
        runs = covered.reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :])
    elif size <= _MOST_SLICES:
        moved = (range(starts.start + k, starts.stop + k, starts.step) for k in offsets)
        runs = jnp.stack([take_range(x, positions, axis) for positions in moved], axis + 1)
    else:
        rows, columns = (lax.iota(I64, len(each)) * each.step for each in (starts, offsets))
        runs = take(x, first + rows[:, None] + columns[None], axis)
    return jnp.moveaxis(runs, axis + 1, -1)
