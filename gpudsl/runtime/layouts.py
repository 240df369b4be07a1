"""Reads a host array that is not row-major in place: transposed, sliced, reversed or broadcast.

A device is given the array's *span*, the flat memory from its lowest element to its highest. In
the graph, views of that input then stand for the array, so each layout has a plan of its own.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gpudsl.base.casting import Array
from gpudsl.graph import node
from gpudsl.graph.freeze import Frozen, define
from gpudsl.graph.graph import Graph, Shape, Step
from gpudsl.graph.node import MAX_BYTES, MAX_RANK, Node, Placeholder
from gpudsl.graph.primitives import Input
from gpudsl.runtime.interpreter import Views
from gpudsl.runtime.prebuilt import BuiltGraph
from gpudsl.tensor.host import host_array

Reader: TypeAlias = Callable[[Sequence[Any]], list[Any]]

LEAST_VIEW_BYTES = 64 << 10  # A smaller array is copied, which is not worth a plan to avoid.
_MOST_GRAPHS = 256


class _Layout(NamedTuple):
    """An array's shape, and its strides in elements. An axis of length 1 has stride 0."""

    shape: Shape
    strides: tuple[int, ...]

    @staticmethod
    def of(x: Array) -> "_Layout":
        pairs = zip(x.shape, x.strides, strict=True)
        return _Layout(x.shape, tuple(by // x.itemsize if n > 1 else 0 for n, by in pairs))

    @property
    def span(self) -> int:
        """The number of elements from the lowest to the highest."""
        return 1 + sum((n - 1) * abs(by) for n, by in zip(self.shape, self.strides, strict=True))

    def view(self, span: Node) -> Node:
        """The array, as views of its span."""
        shape, strides = self
        order = sorted(range(len(shape)), key=lambda axis: -abs(strides[axis]))
        x = _strided(span, [(shape[axis], abs(strides[axis])) for axis in order if strides[axis]])
        x = node.reshape(x, tuple(shape[axis] if strides[axis] else 1 for axis in order))
        x = node.transpose(x, tuple(map(order.index, range(len(order)))))
        ranges = [range(n)[:: -1 if by < 0 else 1] for n, by in zip(x.shape, strides, strict=True)]
        return node.broadcast(node.take_ranges(x, ranges), shape)


def _strided(span: Node, axes: list[tuple[int, int]]) -> Node:
    """The view with these lengths and positive strides. Each splits the last axis in two."""
    x = span
    for length, stride in axes:
        *outer, total = x.shape
        rest, last = total - (length - 1) * stride, len(outer)
        if rest == stride:
            x = node.reshape(x, (*outer, length, rest))
        elif rest == 1:
            x = node.take_ranges(x, node.along(x.shape, last, range(0, total, stride)))
            x = node.reshape(x, (*x.shape, 1))
        else:  # The rows have gaps between them, or overlap.
            x = node.window(x, last, rest)
            x = node.take_ranges(x, node.along(x.shape, last, range(0, x.shape[last], stride)))
    return x


def _span_of(x: Array, length: int) -> Array:
    forwards = x[tuple(slice(None, None, -1 if by < 0 else 1) for by in x.strides)]
    return as_strided(forwards, (length,), (x.itemsize,), writeable=False)


def adapted(work: Frozen, views: Views) -> tuple[Frozen, Reader | None]:
    """`work` with views in its graph, and what makes its inputs fit that, if they do not.

    That gives a span, or else a copy, for each aligned host array that is not row-major.
    """
    readers: dict[int, Callable[[Array], Array]] = {}
    layouts = []
    for index, x in enumerate(work.inputs):
        if type(x) is np.ndarray and not x.flags.c_contiguous:
            layout = _Layout.of(x)
            if _is_viewed(x, layout, views) and not isinstance(work.graph, BuiltGraph):
                readers[index] = partial(_span_of, length=layout.span)
                layouts.append((index, layout))
            else:
                readers[index] = partial(host_array, copy=False)
    if layouts:
        graph, origins = _with_views(work.graph, tuple(layouts))
        work = work._replace(graph=graph, lines=[work.lines[k] for k in origins if work.lines])
    return work, partial(_read, readers) if readers else None


def _read(readers: dict[int, Callable[[Array], Array]], inputs: Sequence[Any]) -> list[Any]:
    return [readers[k](x) if k in readers else x for k, x in enumerate(inputs)]


def _is_viewed(x: Array, layout: _Layout, views: Views) -> bool:
    if views == "none" or x.nbytes < LEAST_VIEW_BYTES or x.ndim >= MAX_RANK:
        return False
    if views == "compact" and layout.span > x.size:
        return False
    # The views in between have sizes that must not overflow either.
    is_dense = layout.span == math.prod(n for n, by in zip(*layout, strict=True) if by)
    return is_dense or layout.span * max(layout.span, x.size) * x.itemsize <= MAX_BYTES


@lru_cache(_MOST_GRAPHS)
def _with_views(graph: Graph, layouts: tuple[tuple[int, _Layout], ...]) -> tuple[Graph, list[int]]:
    """`graph` with spans as these inputs, and for each of its steps the old one's position."""
    steps: list[Step] = []
    origins: list[int] = []
    new: list[int] = []
    by_index = dict(layouts)
    for position, step in enumerate(graph.steps):
        if isinstance(step.op, Input) and (layout := by_index.get(step.op.index)):
            span = Placeholder((layout.span,), step.dtype)
            first, *chain = define(lambda x, view=layout.view: [view(x)], span).steps
            steps.append(first._replace(op=step.op))
            for view in chain:
                steps.append(view._replace(operands=(len(steps) - 1,)))
        else:
            steps.append(step._replace(operands=tuple(new[x] for x in step.operands)))
        new.append(len(steps) - 1)
        origins += [position] * (len(steps) - len(origins))
    return Graph(tuple(steps), tuple(new[x] for x in graph.outputs)), origins
