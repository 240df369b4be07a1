"""Views of graph nodes that rearrange or slice axes, shared by the array functions."""

import math
from collections.abc import Sequence
from typing import SupportsIndex

from gpudsl.base.errors import InvalidShape
from gpudsl.graph import node
from gpudsl.graph.graph import Shape
from gpudsl.graph.node import Node
from gpudsl.tensor.arguments import Axes, axes_of, axis_of


def replace_axis(shape: Shape, axis: int, *lengths: int) -> Shape:
    """`shape` with the length of `axis` replaced by `lengths`. With none, the axis is dropped."""
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def flat(x: Node) -> Node:
    """`x` reshaped to a vector."""
    return node.reshape(x, (math.prod(x.shape),))


def resolve_axis(name: str, x: Node, axis: SupportsIndex | None) -> tuple[Node, int]:
    """`x` and its validated `axis`. As in NumPy, None means axis 0 of `x` flattened."""
    return (flat(x), 0) if axis is None else (x, axis_of(name, axis, len(x.shape)))


def slice_axis(x: Node, axis: int, positions: slice) -> Node:
    """`x` sliced along `axis`."""
    return node.take_ranges(x, node.along(x.shape, axis, range(x.shape[axis])[positions]))


def flip_axis(x: Node, axis: int) -> Node:
    """`x` with one axis reversed."""
    return slice_axis(x, axis, slice(None, None, -1))


def move_axis(x: Node, source: int, destination: int) -> Node:
    """`x` with axis `source` moved to `destination`."""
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
    return move_axis(x, rank - 1, rank - 2)


def diagonal(x: Node, axis: int, later: int, offset: int = 0) -> Node:
    """The elements at `i` on `axis` and `i + offset` on `later`, which is dropped."""
    rows, columns, rest = x.shape[axis], x.shape[later], replace_axis(x.shape, later)
    merged = node.reshape(move_axis(x, later, axis + 1), replace_axis(rest, axis, rows * columns))
    row, column = max(-offset, 0), max(offset, 0)
    start, count = row * columns + column, max(min(rows - row, columns - column), 0)
    return slice_axis(merged, axis, slice(start, start + count * (columns + 1), columns + 1))


def group_axes(x: Node, labels: Sequence[object], groups: Sequence[Sequence[object]]) -> Node:
    """`x`, whose axes have `labels`, with one axis for each group. Absent labels have length 1."""
    sizes = dict(zip(labels, x.shape, strict=True))
    order = tuple(labels.index(label) for group in groups for label in group if label in sizes)
    shape = tuple(math.prod(sizes.get(label, 1) for label in group) for group in groups)
    return node.reshape(node.transpose(x, order), shape)
