"""NumPy's indexing (integers, slices, `None`, `...` and arrays of integers), and `take`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, SupportsIndex, TypeVar, overload

import numpy as np

from gpudsl.base.casting import Array
from gpudsl.base.dtypes import BOOL, I64, is_integer
from gpudsl.base.errors import InvalidArgument, InvalidShape, out_of_range
from gpudsl.graph import node
from gpudsl.graph.graph import Shape
from gpudsl.graph.node import HostData, Node
from gpudsl.tensor.axes import flat, move_axis, replace_axis, resolve_axis
from gpudsl.tensor.host import element_types, host_array, is_array_like
from gpudsl.tensor.operands import node_of
from gpudsl.tensor.tensor import AnyTensor, Tensor

D = TypeVar("D", bound=np.generic)


class Selection(NamedTuple):
    """A parsed index: the elements that `x[key]` selects.

    Attributes:
        ranges: Per axis, the positions of its slice or integer. The full range for an index array.
        arrays: The index arrays by axis, as bounds-checked int64 positions.
        sliced: The axes that have a slice.
        common: The shape that the index arrays broadcast to.
        before: How many sliced axes precede the axes of `common` in the result.
        shape: The shape of the result, which also has an axis for each `None`.
    """

    ranges: list[range]
    arrays: dict[int, Node]
    sliced: list[int]
    common: Shape
    before: int
    shape: Shape


def getitem(x: AnyTensor, key: object) -> AnyTensor:
    """`x[key]`."""
    return Tensor(read_selection(x._node, parse_index(x.shape, key)))


def read_selection(x: Node, selection: Selection) -> Node:
    """The elements of `x` that `selection` names."""
    ranges, arrays, sliced, common, before, shape = selection
    if not arrays:
        return node.reshape(node.take_ranges(x, ranges), shape)
    # The axes from the first array to the last become one, so no element of `x` has to move.
    first, stop = min(arrays), max(arrays) + 1
    between = [axis for axis in range(first, stop) if axis not in arrays]
    length = math.prod(x.shape[first:stop])
    rows = node.reshape(x, (*x.shape[:first], length, *x.shape[stop:]))
    rows = node.take_ranges(rows, [*ranges[:first], range(length), *ranges[stop:]])
    result = _gather_checked(rows, outer_positions(x.shape, selection, between), first)
    lengths = [len(ranges[axis]) for axis in sliced]
    source = sum(axis < first for axis in sliced)
    return node.reshape(move_index_axis(result, lengths, math.prod(common), source, before), shape)


def _gather_checked(x: Node, positions: Node, axis: int) -> Node:
    """A gather at positions from `_check_indices`.

    On an empty axis every position has failed its check, so a dummy element is read.
    """
    if not x.shape[axis]:
        zero = node.constant(np.zeros((), x.dtype))
        x = node.broadcast(zero, replace_axis(x.shape, axis, 1))
    return node.gather(x, positions, axis)


def move_index_axis(x: Node, lengths: Sequence[int], count: int, source: int, target: int) -> Node:
    """Views `x` as `lengths` plus an axis of `count` at `source`, which moves to `target`."""
    if source == target:
        return x
    return move_axis(node.reshape(x, (*lengths[:source], count, *lengths[source:])), source, target)


def _flat_positions(shape: Shape, positions: Mapping[int, Node]) -> Node:
    """Linearises positions on some axes of `shape`, row-major over only those axes."""
    first, *others = sorted(positions)
    linear = positions[first]
    for axis in others:
        linear = node.apply("add", node.apply("multiply", linear, shape[axis]), positions[axis])
    return linear


def outer_positions(shape: Shape, selection: Selection, others: Sequence[int]) -> Node:
    """The linearised index arrays, with a trailing axis for each slice in `others`."""
    positions = {axis: _append_axes(array, len(others)) for axis, array in selection.arrays.items()}
    for k, axis in enumerate(others):
        positions[axis] = _append_axes(_range_node(selection.ranges[axis]), len(others) - 1 - k)
    return _flat_positions(shape, positions)


def _range_node(positions: range) -> Node:
    result = node.iota(len(positions))
    if len(positions) > 1 and positions.step != 1:
        result = node.apply("multiply", result, positions.step)
    return node.apply("add", result, positions.start) if positions.start else result


def _append_axes(x: Node, count: int) -> Node:
    return node.reshape(x, x.shape + (1,) * count)


def parse_index(shape: Shape, key: object) -> Selection:
    """Parses `key` for a tensor of `shape`, and bounds-checks the indices that are host data."""
    entries = [_parse_entry(item) for item in (key if isinstance(key, tuple) else (key,))]
    ranges: list[range] = []
    arrays: dict[int, Node] = {}
    sliced: list[int] = []
    lengths: list[int] = []
    first_advanced = None  # Where the first advanced index falls in `sliced` and in `lengths`.
    for entry in _expand_ellipsis(entries, shape):
        axis = len(ranges)
        if entry is None:
            lengths.append(1)
        elif isinstance(entry, slice):
            ranges.append(_range(entry, shape[axis]))
            sliced.append(axis)
            lengths.append(len(ranges[-1]))
        else:
            first_advanced = first_advanced or (len(sliced), len(lengths))
            ranges.append(range(shape[axis]))
            if not isinstance(entry, int):
                arrays[axis] = _check_indices(entry, axis, shape[axis])
            elif -shape[axis] <= entry < shape[axis]:
                ranges[axis] = range(entry % shape[axis], entry % shape[axis] + 1)
            else:
                raise out_of_range(entry, axis, shape[axis])
    # As in NumPy, the advanced axes come first if the advanced indices are not adjacent.
    advanced = [k for k, item in enumerate(entries) if isinstance(item, int | Node | np.ndarray)]
    before, offset = (
        first_advanced if first_advanced and advanced[-1] - advanced[0] < len(advanced) else (0, 0)
    )
    common = node.common_shape("index arrays", [item.shape for item in arrays.values()])
    lengths[offset:offset] = common
    return Selection(ranges, arrays, sliced, common, before, tuple(lengths))


def _check_indices(indices: Node | Array, axis: int, length: int) -> Node:
    """Wraps negative indices and checks bounds: at once for host data, else at run time."""
    if isinstance(indices, Node):
        return node.check_index(indices, axis, length)
    if (bad := (indices < -length) | (indices >= length)).any():
        raise out_of_range(int(indices[bad][0]), axis, length)
    positions = np.asarray(indices.astype(I64) + length * (indices < 0), order="C")
    return node.leaf(HostData(positions)) if positions.ndim else node.constant(positions)


def _index_array(given: Any) -> Node | Array:
    """`given` as integer indices: a node if it holds tensors, or else a host array."""
    is_sequence = isinstance(given, list | tuple | range)
    if not (is_sequence or isinstance(given, int) or is_array_like(given)):
        raise InvalidArgument(
            f"cannot index with a {type(given).__name__}: "
            "use integers, arrays of them, slices, None and `...`"
        )
    kinds = element_types(given) if isinstance(given, list | tuple) else {type(given)}
    indices: Node | Array
    if any(issubclass(kind, Tensor) for kind in kinds):
        indices = node_of(given)
    else:
        indices = host_array(given, copy=False)
        indices = indices.astype(I64) if is_sequence and not indices.size else indices
    if indices.dtype == BOOL:
        raise InvalidArgument(
            "cannot index with a bool mask, since the shape would depend on its values: select "
            "with `yield from gd.compress(mask, x)`, or keep the shape with gd.where(mask, a, b)"
        )
    if not is_integer(indices.dtype):
        raise InvalidArgument(f"cannot index with {indices.dtype} values: indices are integers")
    return indices


def _parse_entry(given: Any) -> Any:
    if given is None or given is Ellipsis or isinstance(given, slice) or type(given) is int:
        return given
    indices = _index_array(given)
    return indices if isinstance(indices, Node) or indices.ndim else int(indices)


def _expand_ellipsis(entries: list[Any], shape: Shape) -> list[Any]:
    """The key with `...`, or the missing trailing entries, expanded to full slices."""
    dots = [position for position, entry in enumerate(entries) if entry is Ellipsis]
    if len(dots) > 1:
        raise InvalidArgument("an index can have only one `...`")
    given = sum(entry is not None and entry is not Ellipsis for entry in entries)
    if given > len(shape):
        raise InvalidShape(f"{given} indices are too many for shape {shape}")
    position = dots[0] if dots else len(entries)
    return entries[:position] + [slice(None)] * (len(shape) - given) + entries[position + 1 :]


def _range(entry: slice, length: int) -> range:
    if any(isinstance(bound, Tensor) for bound in (entry.start, entry.stop, entry.step)):
        raise InvalidArgument(
            f"cannot index with {entry}, since a slice's bounds decide a shape: "
            "for `n` elements from a tensor `start`, write gd.dynamic_slice(x, start, n, axis), "
            "and to replace them gd.dynamic_update_slice(x, update, start, axis)"
        )
    try:
        return range(length)[entry]
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"cannot index with {entry}: {error}") from None


@overload
def take(
    x: Tensor[D, *tuple[Any, ...]], indices: object, /, axis: SupportsIndex | None = None
) -> Tensor[D, *tuple[Any, ...]]: ...
@overload
def take(x: object, indices: object, /, axis: SupportsIndex | None = None) -> AnyTensor: ...
def take(x: Any, indices: Any, /, axis: SupportsIndex | None = None) -> AnyTensor:
    """`x` at `indices` along `axis`, or of `x` flattened. The axes of `indices` replace `axis`."""
    source, axis = resolve_axis("take", node_of(x), axis)
    positions = _check_indices(_index_array(indices), axis, source.shape[axis])
    return Tensor(_gather_checked(source, positions, axis))


@overload
def take_along_axis(
    x: Tensor[D, *tuple[Any, ...]], indices: object, /, axis: SupportsIndex | None = -1
) -> Tensor[D, *tuple[Any, ...]]: ...
@overload
def take_along_axis(
    x: object, indices: object, /, axis: SupportsIndex | None = -1
) -> AnyTensor: ...
def take_along_axis(x: Any, indices: Any, /, axis: SupportsIndex | None = -1) -> AnyTensor:
    """Indexes each 1-D slice of `x` along `axis` with the matching slice of `indices`.

    `indices` has the rank of `x`, and the two broadcast on the other axes. None flattens `x`.
    """
    source, axis = resolve_axis("take_along_axis", node_of(x), axis)
    given, shape = _index_array(indices), source.shape
    if len(given.shape) != len(shape) or any(
        k != axis and a != b and 1 not in (a, b)
        for k, (a, b) in enumerate(zip(shape, given.shape, strict=True))
    ):
        raise InvalidShape(
            f"take_along_axis: indices of shape {given.shape} must have the rank of {shape}, "
            f"and broadcast with it on every axis but {axis}"
        )
    positions = {
        k: _append_axes(node.iota(size), len(shape) - 1 - k)
        for k, size in enumerate(shape)
        if k != axis and size != 1
    }
    positions[axis] = _check_indices(given, axis, shape[axis])
    return Tensor(_gather_checked(flat(source), _flat_positions(shape, positions), 0))
