"""The sliding windows of convolution and pooling, as views of a padded tensor."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpudsl.graph import node
from gpudsl.graph.node import Node


class WindowAxis(NamedTuple):
    """The geometry of windows of `size` elements along one axis, which is padded at both ends."""

    size: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def extent(self) -> int:
        """How many elements a window spans, with those that its dilation skips."""
        return (self.size - 1) * self.dilation + 1

    def count_in(self, length: int) -> int:
        """The number of windows along an axis of `length`. It is below 1 if none fits."""
        return (self.before + length + self.after - self.extent) // self.stride + 1


def windows(x: Node, geometry: Sequence[WindowAxis], fill: float) -> Node:
    """`(..., *spatial)` padded with `fill`, as `(..., *counts, *sizes)`. A window must fit."""
    first, scalar = len(x.shape) - len(geometry), node.constant(np.array(fill, x.dtype))
    for k, axis in enumerate(geometry, first):
        if axis.before or axis.after:
            before, after = (
                node.broadcast(scalar, (*x.shape[:k], width, *x.shape[k + 1 :]))
                for width in (axis.before, axis.after)
            )
            x = node.concatenate([before, x, after], k)
    for k, axis in enumerate(geometry, first):
        # A reshape can be undone by another, where flattening a window stores it.
        x = node.window(x, k, axis.extent) if axis.extent > 1 else node.reshape(x, (*x.shape, 1))
    steps = [1] * first + [axis.stride for axis in geometry] + [axis.dilation for axis in geometry]
    return node.take_ranges(x, [range(0, *pair) for pair in zip(x.shape, steps, strict=True)])
