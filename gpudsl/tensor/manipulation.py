"""Functions that change a tensor's dtype or the arrangement of its elements."""

from __future__ import annotations

from typing import Any

from gpudsl.graph import node
from gpudsl.graph.dtypes import as_dtype
from gpudsl.graph.errors import InvalidShape
from gpudsl.tensor import signatures as like
from gpudsl.tensor.arguments import Axes, ShapeLike, axes_of, integers, shape_holding, shape_of
from gpudsl.tensor.operands import node_of
from gpudsl.tensor.signatures import typed
from gpudsl.tensor.tensor import AnyTensor, Tensor


@typed(like.astype)
def astype(x: Any, /, dtype: Any) -> AnyTensor:
    """`x` as `dtype`. A float becomes an integer by truncating and saturating; NaN gives 0."""
    return Tensor(node.cast(node_of(x), as_dtype(dtype)))


@typed(like.reshape)
def reshape(x: Any, /, shape: ShapeLike) -> AnyTensor:
    """The elements of `x`, in row-major order, in `shape`. One length may be -1."""
    source = node_of(x)
    return Tensor(node.reshape(source, shape_holding("reshape", shape, source.shape)))


@typed(like.reshape)
def broadcast_to(x: Any, /, shape: ShapeLike) -> AnyTensor:
    """`x` repeated to fill `shape`."""
    source, target = node_of(x), shape_of("broadcast_to", shape)
    if node.common_shape("broadcast_to", [source.shape, target]) != target:
        raise InvalidShape(f"broadcast_to: {source.shape} does not broadcast to {target}")
    return Tensor(node.broadcast(source, target))


@typed(like.permute_dims)
def permute_dims(x: Any, /, axes: Axes | None = None) -> AnyTensor:
    """`x` with its axes in the order given, or reversed when none is."""
    source = node_of(x)
    rank = len(source.shape)
    order = axes_of("permute_dims", range(rank)[::-1] if axes is None else axes, rank)
    if len(order) != rank:
        raise InvalidShape(f"permute_dims: axes {order} do not cover shape {source.shape}")
    return Tensor(node.transpose(source, order))


transpose = permute_dims


@typed(like.matrix_transpose)
def matrix_transpose(x: Any, /) -> AnyTensor:
    """`x` with its last two axes swapped."""
    source = node_of(x)
    rank = len(source.shape)
    if rank < 2:
        raise InvalidShape(f"matrix_transpose: needs two axes or more, not shape {source.shape}")
    return Tensor(node.transpose(source, (*range(rank - 2), rank - 1, rank - 2)))


@typed(like.expand_dims)
def expand_dims(x: Any, /, axis: Axes = 0) -> AnyTensor:
    """`x` with a new axis of length 1 at each position in `axis`."""
    source = node_of(x)
    rank = len(source.shape) + len(integers("expand_dims: an axis", axis))
    new, old = axes_of("expand_dims", axis, rank), iter(source.shape)
    return Tensor(node.reshape(source, tuple(1 if k in new else next(old) for k in range(rank))))


@typed(like.expand_dims)
def squeeze(x: Any, /, axis: Axes | None = None) -> AnyTensor:
    """`x` without the given axes of length 1, or without all of them."""
    source = node_of(x)
    ones = [k for k, size in enumerate(source.shape) if size == 1]
    gone = axes_of("squeeze", ones if axis is None else axis, len(source.shape))
    if not set(gone) <= set(ones):
        raise InvalidShape(f"squeeze: axes {gone} of shape {source.shape} are not all of length 1")
    shape = tuple(size for k, size in enumerate(source.shape) if k not in gone)
    return Tensor(node.reshape(source, shape))
