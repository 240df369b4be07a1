"""Slices of a fixed length whose start is a tensor.

Only the start is checked. The positions are that scalar plus a range, which the compiler reads as a
view and updates in place.
"""

from __future__ import annotations

import math
from typing import Any, SupportsIndex, TypeAlias, TypeVar, TypeVarTuple, overload

import numpy as np

from gpudsl.base.casting import Array
from gpudsl.base.dtypes import is_integer
from gpudsl.base.errors import InvalidArgument, InvalidShape, slice_out_of_range
from gpudsl.graph import node
from gpudsl.graph.node import Node, apply
from gpudsl.graph.slice_checks import slice_positions
from gpudsl.tensor.arguments import axis_of, integer, python_scalar, shape_of
from gpudsl.tensor.axes import replace_axis
from gpudsl.tensor.operands import node_as, node_of
from gpudsl.tensor.tensor import AnyTensor, Tensor, Tensor0

D = TypeVar("D", bound=np.generic)
Dims = TypeVarTuple("Dims")
_Host: TypeAlias = Array | list[Any] | tuple[Any, ...]


@overload
def dynamic_slice(
    x: Tensor[D, *tuple[Any, ...]],
    start: Tensor0[Any] | SupportsIndex,
    length: SupportsIndex,
    axis: SupportsIndex = 0,
) -> Tensor[D, *tuple[Any, ...]]: ...
@overload
def dynamic_slice(
    x: _Host, start: Tensor0[Any] | SupportsIndex, length: SupportsIndex, axis: SupportsIndex = 0
) -> AnyTensor: ...
def dynamic_slice(x: Any, start: Any, length: SupportsIndex, axis: SupportsIndex = 0) -> AnyTensor:
    """`x[start : start + length]` along `axis`, for a `start` that may be a tensor of shape `()`.

    A slice that does not lie within the axis is `InvalidArgument`. It is never clamped, and a
    negative `start` does not wrap.
    """
    name, source = "dynamic_slice", node_of(x)
    axis = axis_of(name, axis, len(source.shape))
    if isinstance(length, Tensor):
        raise InvalidArgument(
            f"{name}: the length decides a shape, so it must be a Python int, not a tensor: "
            "take the longest slice, and mask the rest with gd.where"
        )
    (size,) = shape_of(name, integer(f"{name}: the length", length))
    positions = _positions(name, start, size, axis, source.shape[axis])
    if isinstance(positions, range):
        return Tensor(node.take_ranges(source, node.along(source.shape, axis, positions)))
    return Tensor(node.gather(source, positions, axis))


@overload
def dynamic_update_slice(
    x: Tensor[D, *Dims],
    update: object,
    start: Tensor0[Any] | SupportsIndex,
    axis: SupportsIndex = 0,
) -> Tensor[D, *Dims]: ...
@overload
def dynamic_update_slice(
    x: _Host, update: object, start: Tensor0[Any] | SupportsIndex, axis: SupportsIndex = 0
) -> AnyTensor: ...
def dynamic_update_slice(x: Any, update: Any, start: Any, axis: SupportsIndex = 0) -> AnyTensor:
    """`x` with `update` in the place of the slice of that length from `start` along `axis`.

    `update` has the rank of `x`, broadcasts on the other axes, and is cast as by `astype`. `start`
    is checked as in `dynamic_slice`.
    """
    name, source = "dynamic_update_slice", node_of(x)
    shape, part = source.shape, node_as(update, source.dtype)
    axis = axis_of(name, axis, len(shape))
    if len(part.shape) != len(shape) or any(
        k != axis and size not in (1, shape[k]) for k, size in enumerate(part.shape)
    ):
        raise InvalidShape(
            f"{name}: an update of shape {part.shape} must have the rank of {shape}, "
            f"and broadcast to it on every axis but {axis}"
        )
    size = part.shape[axis]
    positions = _positions(name, start, size, axis, shape[axis])
    part = node.broadcast(part, replace_axis(shape, axis, size))
    if isinstance(positions, range):
        place = node.along(shape, axis, positions)
        return Tensor(node.assemble(shape, [(source, list(map(range, shape))), (part, place)]))
    return Tensor(write_slice(source, part, positions, axis))


def write_slice(x: Node, part: Node, positions: Node, axis: int) -> Node:
    """`x` with `part` at `positions` of `axis`, which are an int64 vector and in range."""
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    length, size = x.shape[axis], part.shape[axis]
    if outer != 1:
        offsets = node.reshape(apply("multiply", node.iota(outer), length), (outer, 1))
        positions = node.reshape(apply("add", offsets, positions), (outer * size,))
    matrix = node.reshape(x, (outer * length, inner))
    updates = node.reshape(part, (outer * size, inner))
    return node.reshape(node.scatter("set", matrix, positions, updates), x.shape)


def _positions(name: str, start: object, size: int, axis: int, length: int) -> Node | range:
    """The `size` positions from `start`. An int is checked at once, and a tensor at run time."""
    if size > length:
        raise InvalidShape(
            f"{name}: a slice of {size} is longer than axis {axis} of length {length}"
        )
    if shape := getattr(start, "shape", ()):
        raise InvalidShape(f"{name}: the start must have shape (), not {shape}")
    if not isinstance(start, Tensor):
        first = integer(f"{name}: the start", python_scalar(start))
        if not 0 <= first <= length - size:
            raise slice_out_of_range(first, size, axis, length)
        return range(first, first + size)
    if not is_integer(start.dtype):
        raise InvalidArgument(f"{name}: the start must be an integer, not {start.dtype}")
    return slice_positions(start._node, size, axis, length)
