"""Pure updates of some of a tensor's elements: `x.at[...]`, and `bincount`."""

from __future__ import annotations

import math
from typing import Any, Generic, SupportsIndex, TypeVar, TypeVarTuple

import numpy as np

from gpudsl.base.dtypes import (
    BOOL,
    I64,
    accumulator,
    is_complex,
    is_float,
    is_inexact,
    is_integer,
    promote,
)
from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.graph import node
from gpudsl.graph.graph import Shape
from gpudsl.graph.node import Node
from gpudsl.graph.primitives import OPERATION_OF, Combine
from gpudsl.tensor import indexing
from gpudsl.tensor.arguments import integer, shape_of
from gpudsl.tensor.checks import checked_classes
from gpudsl.tensor.indexing import Selection
from gpudsl.tensor.operands import converted, node_as, node_of, operand, promotable
from gpudsl.tensor.reductions import total_dtype
from gpudsl.tensor.tensor import Tensor

D = TypeVar("D", bound=np.generic)
Dims = TypeVarTuple("Dims")

# Up to this fraction of the columns of a 2048 x 1024 matrix, a scatter by element indices was
# faster than transposing the matrix. Measured on llvm with two cores.
_SMALL_FRACTION = 1 / 4
_FOR_BOOLS: dict[Combine, Combine] = {"sum": "max", "prod": "min"}


class Indexer(Generic[D, *Dims]):
    """The value of `x.at`. Indexing it gives an `Update`."""

    __slots__ = ("_x",)
    __iter__ = None  # Or Python would iterate by indexing.

    def __init__(self, x: Tensor[D, *Dims]) -> None:
        self._x = x._node

    def __getitem__(self, key: object) -> Update[D, *Dims]:
        return Update(self._x, indexing.parse_index(self._x.shape, key))


class Update(Generic[D, *Dims]):
    """`x.at[index]`. Each method but `get` gives a new tensor of the shape and dtype of `x`.

    Values broadcast to the shape of `x[index]`. An element that is named several times takes part
    each time, as with NumPy's `add.at`.
    """

    __slots__ = ("_selection", "_x")

    def __init__(self, x: Node, selection: Selection) -> None:
        self._x = x
        self._selection = selection

    def get(self) -> Tensor[D, *tuple[Any, ...]]:
        """`x[index]`."""
        return Tensor(indexing.read_selection(self._x, self._selection))

    def set(self, values: object, /) -> Tensor[D, *Dims]:
        """`x` with `values`, cast as by `astype`, in those places. Of duplicates the last wins."""
        return self._apply("set", "set", node_as(values, self._x.dtype))

    def add(self, values: object, /) -> Tensor[D, *Dims]:
        """`x` with `values` added in those places. The sums are the same on every run."""
        return self._combine("add", "sum", values)

    def multiply(self, values: object, /) -> Tensor[D, *Dims]:
        """`x` multiplied by `values` in those places."""
        return self._combine("multiply", "prod", values)

    def min(self, values: object, /) -> Tensor[D, *Dims]:
        """`x` with the minimum of itself and `values` in those places. NaN propagates."""
        return self._combine("min", "min", values)

    def max(self, values: object, /) -> Tensor[D, *Dims]:
        """`x` with the maximum of itself and `values` in those places. NaN propagates."""
        return self._combine("max", "max", values)

    def _combine(self, name: str, combine: Combine, values: object) -> Tensor[D, *Dims]:
        dtype = self._x.dtype
        if isinstance(values, list | tuple) and (is_inexact(dtype) or not values):
            values = Tensor(node_as(values, dtype))  # Python's floats are weak in a list too.
        given = operand(values)
        kind = promotable(given)
        common = promote(dtype, kind)
        if is_inexact(dtype) and not is_inexact(promote(kind)):
            common = dtype  # Integer values do not widen a float tensor.
        elif combine in ("sum", "prod") and is_integer(dtype) and is_integer(promote(kind)):
            common = dtype  # The result wraps anyway.
        if any(is_kind(common) != is_kind(dtype) for is_kind in (is_float, is_complex, is_integer)):
            raise InvalidArgument(
                f"at[...].{name}: these values would make {common} of a tensor of {dtype}: "
                "convert one of them with astype"
            )
        new = node.cast(converted(given, common), accumulator(common))
        combine = _FOR_BOOLS.get(combine, combine) if dtype == BOOL else combine
        return self._apply(name, combine, new)

    def _apply(self, name: str, combine: Combine, values: Node) -> Tensor[D, *Dims]:
        x, selection = self._x, self._selection
        values = _broadcast_values(name, values, selection.shape)
        if selection.arrays:
            return Tensor(_scatter(combine, x, selection, values))
        part = node.reshape(values, tuple(map(len, selection.ranges)))
        if combine != "set":
            old = node.cast(node.take_ranges(x, selection.ranges), part.dtype)
            part = node.elementwise(OPERATION_OF[combine], [old, part], part.dtype)
        return Tensor(_update_slice(x, selection.ranges, part))


def _broadcast_values(name: str, values: Node, shape: Shape) -> Node:
    """Broadcasts `values` to `shape`. As in NumPy, extra leading axes of length 1 are allowed."""
    extra = max(len(values.shape) - len(shape), 0)
    pairs = zip(reversed(values.shape), reversed((1,) * extra + shape), strict=False)
    if any(size not in (1, wanted) for size, wanted in pairs):
        raise InvalidShape(
            f"at[...].{name}: values of shape {values.shape} do not broadcast to {shape}, "
            "which is the shape of x[...]"
        )
    return node.broadcast(node.reshape(values, values.shape[extra:]), shape)


def _update_slice(x: Node, ranges: list[range], part: Node) -> Node:
    """`x` with the slice `ranges` replaced by `part`."""
    under = [] if part.shape == x.shape else [(x, list(map(range, x.shape)))]
    return node.assemble(x.shape, [*under, (node.cast(part, x.dtype), ranges)])


def _scatter(combine: Combine, x: Node, selection: Selection, values: Node) -> Node:
    """An update through index arrays, as a scatter into the rows of `x` viewed as a matrix.

    For a large update, `x` is sliced and transposed so that all sliced axes form the columns. For a
    small one `x` is not moved: only its trailing full axes form the columns, and the other slices
    become row indices.
    """
    given, arrays, sliced, common, before, shape = selection
    axes, ranges = range(len(x.shape)), list(map(range, x.shape))
    if math.prod(shape) > _SMALL_FRACTION * math.prod(x.shape):
        columns, ranges = sliced, [given[k] if k in sliced else ranges[k] for k in axes]
    else:
        whole = [k in sliced and given[k] == ranges[k] for k in axes]
        columns = [k for k in axes if all(whole[k:])]
    rows = [k for k in axes if k not in columns]
    positions = indexing.outer_positions(x.shape, selection, [k for k in rows if k not in arrays])
    order, count = (*rows, *columns), math.prod(positions.shape)
    width, lengths = math.prod(len(ranges[k]) for k in columns), [len(given[k]) for k in sliced]

    part = node.transpose(node.cast(node.take_ranges(x, ranges), values.dtype), order)
    matrix = node.reshape(part, (math.prod(x.shape[k] for k in rows), width))
    positions = node.reshape(positions, (count,))
    updates = indexing.move_index_axis(values, lengths, math.prod(common), before, 0)
    matrix = node.scatter(combine, matrix, positions, node.reshape(updates, (count, width)))
    back = tuple(map(order.index, axes))
    return _update_slice(x, ranges, node.transpose(node.reshape(matrix, part.shape), back))


def bincount(x: Any, /, weights: Any = None, *, length: SupportsIndex) -> Tensor[Any, Any]:
    """How often each of 0 up to `length` occurs in the vector `x`, or the sum of its `weights`.

    Counts are int64, and sums have the dtype that `sum` would give. Any other value in `x` is
    `InvalidArgument`.
    """
    (size,) = shape_of("bincount", integer("bincount: the length", length))
    bins = node_of(x, I64 if isinstance(x, list | tuple) and not x else None)
    if is_inexact(bins.dtype):
        raise InvalidArgument(f"bincount: x must hold integers, not {bins.dtype}")
    if len(bins.shape) != 1:
        raise InvalidShape(f"bincount: x must have one axis, not shape {bins.shape}")
    terms = node.constant(np.int64(1)) if weights is None else node_of(weights)
    if weights is not None and terms.shape != bins.shape:
        raise InvalidShape(f"bincount: x has shape {bins.shape}, and weights {terms.shape}")
    dtype = total_dtype(terms.dtype, None)
    wide = accumulator(dtype)
    positions = checked_classes(bins, 0, size)
    column = node.reshape(node.broadcast(node.cast(terms, wide), bins.shape), (*bins.shape, 1))
    sums = node.scatter("sum", node.broadcast(converted(0, wide), (size, 1)), positions, column)
    return Tensor(node.reshape(node.cast(sums, dtype), (size,)))
