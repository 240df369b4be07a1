"""Cuts a batch of matrices into blocks of whole rows, which a loop then takes in turn."""

import itertools
import math
from typing import NamedTuple

from gpudsl.base.integers import ceil_div
from gpudsl.graph import node
from gpudsl.graph.graph import Shape
from gpudsl.graph.node import Node, apply
from gpudsl.transforms.control import integer


def trimmed(shape: Shape) -> Shape:
    """`shape` without its leading axes of length 1, which broadcasting would put back."""
    return tuple(itertools.dropwhile(lambda length: length == 1, shape))


class RowBlocks(NamedTuple):
    """Blocks of a tensor whose axes, but for the last, have this `shape`.

    A block has one position of each axis before `axis`, `size` positions of that axis, and all of
    those after it. The last block along `axis` may overlap the one before.
    """

    shape: Shape
    axis: int
    size: int

    @staticmethod
    def of(shape: Shape, most: int) -> "RowBlocks":
        """Even blocks of a tensor of `shape`, with at most so many elements, or else one row."""
        rows = len(shape) - 2
        axis = next((k for k in range(rows) if math.prod(shape[k + 1 :]) <= most), rows)
        count = ceil_div(shape[axis], max(most // math.prod(shape[axis + 1 :]), 1))
        return RowBlocks(shape[:-1], axis, ceil_div(shape[axis], count))

    @property
    def counts(self) -> Shape:
        """The number of blocks along each axis that is cut."""
        return (*self.shape[: self.axis], ceil_div(self.shape[self.axis], self.size))

    def shape_of(self, shape: Shape) -> Shape:
        """That of a block, for a tensor that broadcasts to the whole."""
        shape = self._aligned(shape)
        return (*(1,) * self.axis, min(shape[self.axis], self.size), *shape[self.axis + 1 :])

    def take(self, x: Node, number: Node, *, has_rows: bool = True) -> Node:
        """A block of `x`, with every axis unless it is a scalar. Its matrices may be kept whole."""
        shape = self._aligned(x.shape)
        cut = shape[: min(self.axis + 1, len(self.shape) - (not has_rows))]
        if math.prod(cut) == 1:
            return node.reshape(x, shape if x.shape else ())
        places, rows = [*self._digits(number)[:-1], self._positions(number)[0]], integer(0)
        for length, place in zip(cut, places, strict=False):
            if length > 1:
                rows = apply("add", apply("multiply", rows, length), place)
        rest = shape[len(cut) :]
        block = node.gather(node.reshape(x, (math.prod(cut), *rest)), rows, 0)
        return node.reshape(block, (*(1,) * (len(cut) - 1), math.prod(rows.shape), *rest))

    def take_once(self, x: Node, number: Node) -> Node:
        """The same, with zeros for whatever an earlier block has had."""
        block = self.take(x, number)
        if self.shape[self.axis] % self.size == 0:
            return block
        is_new = apply("less_equal", *reversed(self._positions(number)))
        is_new = node.reshape(is_new, (self.size, *(1,) * (len(self.shape) - self.axis)))
        return apply("where", is_new, block, 0)

    def _aligned(self, shape: Shape) -> Shape:
        return (1,) * (len(self.shape) + 1 - len(trimmed(shape))) + trimmed(shape)

    def _digits(self, number: Node) -> list[Node]:
        """The place of a block among the `counts`."""
        return [
            apply(
                "remainder", apply("floor_divide", number, math.prod(self.counts[k + 1 :])), count
            )
            for k, count in enumerate(self.counts)
        ]

    def _positions(self, number: Node) -> tuple[Node, Node]:
        """Those of a block on `axis`, and the first that is in no earlier block."""
        first = apply("multiply", self._digits(number)[-1], self.size)
        start = apply("minimum", first, self.shape[self.axis] - self.size)
        return apply("add", start, node.iota(self.size)), first
