"""Views along one axis, from which the array functions are put together."""

import math
from typing import SupportsIndex

from gpudsl.base.errors import InvalidShape
from gpudsl.graph import node
from gpudsl.graph.graph import Shape
from gpudsl.graph.node import Node
from gpudsl.tensor.arguments import Axes, axes_of, axis_of


def resized(shape: Shape, axis: int, *lengths: int) -> Shape:
    """`shape` with any number of `lengths` in place of that of `axis`."""
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def flat(x: Node) -> Node:
    """The elements of `x` along one axis."""
    return node.reshape(x, (math.prod(x.shape),))


def lane(name: str, x: Node, axis: SupportsIndex | None) -> tuple[Node, int]:
    """What a function of one axis works along. None stands for the flattened tensor."""
    return (flat(x), 0) if axis is None else (x, axis_of(name, axis, len(x.shape)))


def part(x: Node, axis: int, positions: slice) -> Node:
    """A slice of one axis."""
    return node.take_ranges(x, node.along(x.shape, axis, range(x.shape[axis])[positions]))


def flipped(x: Node, axis: int) -> Node:
    """`x` with one axis reversed."""
    return part(x, axis, slice(None, None, -1))


def moved(x: Node, source: int, destination: int) -> Node:
    """`x` with one axis in a new place, and the others in their order."""
    order = [k for k in range(len(x.shape)) if k != source]
    order.insert(destination, source)
    return node.transpose(x, tuple(order))


def permuted(x: Node, axes: Axes | None) -> Node:
    """`x` with its axes in the order that the user gave. None reverses them."""
    rank = len(x.shape)
    order = axes_of("permute_dims", range(rank)[::-1] if axes is None else axes, rank)
    if len(order) != rank:
        raise InvalidShape(f"permute_dims: axes {order} do not cover shape {x.shape}")
    return node.transpose(x, order)


def matrix_transposed(x: Node) -> Node:
    """`x` with its last two axes swapped."""
    if (rank := len(x.shape)) < 2:
        raise InvalidShape(f"matrix_transpose: needs two axes or more, not shape {x.shape}")
    return moved(x, rank - 1, rank - 2)


def diagonal(x: Node, axis: int, later: int) -> Node:
    """`x` where two axes of one length agree, along the first of them."""
    length, rest = x.shape[axis], resized(x.shape, later)
    merged = node.reshape(moved(x, later, axis + 1), resized(rest, axis, length * length))
    return part(merged, axis, slice(None, None, length + 1))
