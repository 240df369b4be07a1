"""Functions that change a tensor's dtype or the arrangement of its elements."""

from __future__ import annotations

from typing import Any, SupportsIndex

from gpudsl.base.dtypes import as_dtype
from gpudsl.base.errors import InvalidShape
from gpudsl.graph import node
from gpudsl.tensor import arguments
from gpudsl.tensor import signatures as like
from gpudsl.tensor.arguments import Axes, ShapeLike, axes_of, axes_or_all, axis_of, check_device
from gpudsl.tensor.axes import flat, matrix_transposed, permuted
from gpudsl.tensor.operands import broadcast_node, node_of
from gpudsl.tensor.signatures import typed
from gpudsl.tensor.tensor import AnyTensor, Tensor


@typed(like.astype)
def astype(x: Any, /, dtype: Any, *, copy: bool = True, device: Any = None) -> AnyTensor:
    """`x` as `dtype`. A float becomes an integer by truncating and saturating; NaN gives 0.

    `copy` changes nothing, since a tensor is immutable.
    """
    check_device("astype", device)
    return Tensor(node.cast(node_of(x), as_dtype(dtype)))


@typed(like.reshape)
def reshape(x: Any, /, shape: ShapeLike, *, copy: bool | None = None) -> AnyTensor:
    """The elements of `x`, in row-major order, in `shape`. One length may be -1.

    `copy` changes nothing, since a tensor is immutable.
    """
    source = node_of(x)
    return Tensor(node.reshape(source, arguments.infer_shape("reshape", shape, source.shape)))


@typed(like.ravel)
def ravel(x: Any, /) -> AnyTensor:
    """The elements of `x`, in row-major order, as a vector."""
    return Tensor(flat(node_of(x)))


@typed(like.broadcast_to)
def broadcast_to(x: Any, /, shape: ShapeLike) -> AnyTensor:
    """`x` broadcast to `shape`."""
    source, shape = node_of(x), arguments.shape_of("broadcast_to", shape)
    return Tensor(broadcast_node("broadcast_to", source, shape))


@typed(like.broadcast_arrays)
def broadcast_arrays(*arrays: Any) -> list[AnyTensor]:
    """The tensors broadcast to their common shape."""
    sources = list(map(node_of, arrays))
    shape = node.common_shape("broadcast_arrays", [x.shape for x in sources])
    return [Tensor(node.broadcast(x, shape)) for x in sources]


def broadcast_shapes(*shapes: ShapeLike) -> tuple[int, ...]:
    """The shape that these shapes broadcast to."""
    name = "broadcast_shapes"
    return node.common_shape(name, [arguments.shape_of(name, shape) for shape in shapes])


@typed(like.permute_dims)
def permute_dims(x: Any, /, axes: Axes | None = None) -> AnyTensor:
    """`x` with its axes in the order given, or reversed when none is."""
    return Tensor(permuted(node_of(x), axes))


transpose = permute_dims


@typed(like.moveaxis)
def moveaxis(x: Any, /, source: Axes, destination: Axes) -> AnyTensor:
    """`x` with the axes `source` moved to `destination`. The others keep their order."""
    given = node_of(x)
    rank = len(given.shape)
    old, new = axes_of("moveaxis", source, rank), axes_of("moveaxis", destination, rank)
    if len(old) != len(new):
        raise InvalidShape(f"moveaxis: axes {source} do not pair up with places {destination}")
    rest = (k for k in range(rank) if k not in old)
    order = tuple(old[new.index(k)] if k in new else next(rest) for k in range(rank))
    return Tensor(node.transpose(given, order))


@typed(like.swapaxes)
def swapaxes(x: Any, /, axis1: SupportsIndex, axis2: SupportsIndex) -> AnyTensor:
    """`x` with two axes swapped."""
    source = node_of(x)
    rank = len(source.shape)
    a, b = axis_of("swapaxes", axis1, rank), axis_of("swapaxes", axis2, rank)
    return Tensor(node.transpose(source, tuple({a: b, b: a}.get(k, k) for k in range(rank))))


@typed(like.flip)
def flip(x: Any, /, axis: Axes | None = None) -> AnyTensor:
    """`x` reversed along `axis`, or along every axis."""
    source = node_of(x)
    axes = axes_or_all("flip", axis, len(source.shape))
    ranges = [range(size)[:: -1 if k in axes else 1] for k, size in enumerate(source.shape)]
    return Tensor(node.take_ranges(source, ranges))


@typed(like.matrix_transpose)
def matrix_transpose(x: Any, /) -> AnyTensor:
    """`x` with its last two axes swapped."""
    return Tensor(matrix_transposed(node_of(x)))


@typed(like.expand_dims)
def expand_dims(x: Any, /, axis: Axes = 0) -> AnyTensor:
    """`x` with a new axis of length 1 at each position in `axis`."""
    source = node_of(x)
    rank = len(source.shape) + len(arguments.integers("expand_dims: an axis", axis))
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
