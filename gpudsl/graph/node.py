"""The linked form in which tensors grow a graph, with the shape rule of each primitive."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from gpudsl.graph.casting import Array
from gpudsl.graph.dtypes import I64, DType
from gpudsl.graph.errors import InvalidShape
from gpudsl.graph.graph import Shape
from gpudsl.graph.location import caller
from gpudsl.graph.primitives import (
    Broadcast,
    Constant,
    Map,
    Monoid,
    Primitive,
    Reduce,
    Reshape,
    Slice,
    Transpose,
)

MAX_RANK = 64  # NumPy's, since every result becomes a NumPy array.
MAX_BYTES = 2**63 - 1


class Source:
    """Where a leaf's elements come from. `dtype` is how they are stored."""

    __slots__ = ("__weakref__", "dtype", "shape")

    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.shape = shape
        self.dtype = dtype


class HostData(Source):
    """An array that nobody changes. A device copies it the first time it is needed there."""

    __slots__ = ("array",)

    def __init__(self, array: Array) -> None:
        super().__init__(array.shape, array.dtype)
        self.array = array


class Placeholder(Source):
    """An argument of a function that is being traced: a buffer, or else a run-time scalar."""

    __slots__ = ("is_scalar",)

    def __init__(self, shape: Shape, dtype: DType, *, is_scalar: bool = False) -> None:
        super().__init__(shape, dtype)
        self.is_scalar = is_scalar


class Node:
    """A leaf, or a primitive applied to nodes. Never changed, and compared by identity.

    A leaf's dtype is wider than its source's when the data was packed.
    """

    __slots__ = ("depth", "dtype", "op", "operands", "shape", "where")

    def __init__(
        self, op: Primitive | Source, operands: tuple[Node, ...], shape: Shape, dtype: DType
    ) -> None:
        check_size(shape, dtype)
        self.op = op
        self.operands = operands
        self.shape = shape
        self.dtype = dtype
        self.where = caller()
        self.depth: int = max([each.depth for each in operands], default=0) + 1


def check_size(shape: Shape, dtype: DType) -> None:
    """Refuses a shape whose offsets would not fit 64 bits."""
    if len(shape) > MAX_RANK:
        raise InvalidShape(f"rank {len(shape)} is over the limit of {MAX_RANK}")
    if math.prod(filter(None, shape)) * dtype.itemsize > MAX_BYTES:
        raise InvalidShape(f"the size of shape {shape} of {dtype} overflows 64 bits")


def leaf(source: Source, dtype: DType | None = None) -> Node:
    """The elements of `source`, seen as `dtype`."""
    return Node(source, (), source.shape, source.dtype if dtype is None else dtype)


def constant(value: np.generic | Array) -> Node:
    """A scalar."""
    return Node(Constant(value.tobytes()), (), (), value.dtype)


def cast(x: Node, dtype: DType) -> Node:
    """`x` converted to `dtype`."""
    return x if x.dtype == dtype else Node(Map("cast"), (x,), x.shape, dtype)


def elementwise(name: str, operands: Sequence[Node], dtype: DType) -> Node:
    """A scalar operation over operands that broadcast together."""
    shape = common_shape(name, [each.shape for each in operands])
    spread = tuple(broadcast(each, shape) if each.shape else each for each in operands)
    return Node(Map(name), spread, shape, dtype)


def common_shape(name: str, shapes: Sequence[Shape]) -> Shape:
    """The shape that all of `shapes` broadcast to."""
    result = max(shapes, key=len, default=())
    for shape in shapes:
        if shape and shape != result:
            padded = (1,) * (len(result) - len(shape)) + shape
            if any(a != b and 1 not in (a, b) for a, b in zip(padded, result, strict=True)):
                listed = " and ".join(map(str, shapes))
                raise InvalidShape(f"{name}: shapes {listed} do not broadcast")
            result = tuple(b if a == 1 else a for a, b in zip(padded, result, strict=True))
    return result


def broadcast(x: Node, shape: Shape) -> Node:
    """`x` repeated to `shape`, which it is known to broadcast to."""
    x = reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    return x if x.shape == shape else Node(Broadcast(), (x,), shape, x.dtype)


def reshape(x: Node, shape: Shape) -> Node:
    """`x` with another shape of the same size."""
    if x.shape != shape and isinstance(x.op, Reshape):
        (x,) = x.operands
    return x if x.shape == shape else Node(Reshape(), (x,), shape, x.dtype)


def transpose(x: Node, axes: tuple[int, ...]) -> Node:
    """`x` with its axes in the order given."""
    shape = tuple(x.shape[axis] for axis in axes)
    moved = [axis for axis in axes if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    return Node(Transpose(axes), (x,), shape, x.dtype)


def take_ranges(x: Node, ranges: Sequence[range]) -> Node:
    """The elements of `x` at one in-bounds range of positions for each axis."""
    shape = tuple(map(len, ranges))
    starts = tuple(each.start if each else 0 for each in ranges)
    steps = tuple(each.step if len(each) > 1 else 1 for each in ranges)
    if shape == x.shape and all(step == 1 for step in steps):
        return x
    return Node(Slice(starts, steps), (x,), shape, x.dtype)


def reduce(monoid: Monoid, x: Node, axes: tuple[int, ...]) -> Node:
    """`x` folded over ascending `axes`, which stay with length 1."""
    if monoid != "sum" and any(x.shape[axis] == 0 for axis in axes):
        raise InvalidShape(f"{monoid}: an empty axis has no {monoid}, shape {x.shape}, axes {axes}")
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return Node(Reduce(monoid, axes), (x,), shape, I64 if monoid.startswith("arg") else x.dtype)
