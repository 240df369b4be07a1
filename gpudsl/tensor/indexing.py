"""NumPy's indexing: integers, slices, `None`, `...` and arrays of integers."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpudsl.base.casting import Array
from gpudsl.base.dtypes import BOOL, I64, is_integer
from gpudsl.base.errors import InvalidArgument, InvalidShape, out_of_range
from gpudsl.graph import node
from gpudsl.graph.graph import Shape
from gpudsl.graph.node import HostData, Node
from gpudsl.tensor.host import element_types, host_array, is_array_like
from gpudsl.tensor.operands import node_of
from gpudsl.tensor.tensor import AnyTensor, Tensor


class Selection(NamedTuple):
    """What a key picks.

    Attributes:
        ranges: For each axis, a slice's positions or an integer's one. All of them under an array.
        arrays: By axis, int64 positions that are in range.
        sliced: The axes that have a slice.
        common: The shape that the arrays broadcast to.
        before: How many of the sliced axes come before the axes of `common` in the result.
        shape: That of the result, which also has an axis for each `None`.
    """

    ranges: list[range]
    arrays: dict[int, Node]
    sliced: list[int]
    common: Shape
    before: int
    shape: Shape


def getitem(x: AnyTensor, key: object) -> AnyTensor:
    """`x[key]`."""
    return Tensor(picked(x._node, select(x.shape, key)))


def picked(x: Node, selection: Selection) -> Node:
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
    found = gathered(rows, crossed_positions(x.shape, selection, between), first)
    lengths = [len(ranges[axis]) for axis in sliced]
    at = sum(axis < first for axis in sliced)
    return node.reshape(moved(found, lengths, math.prod(common), at, before), shape)


def gathered(x: Node, positions: Node, axis: int) -> Node:
    """`x` at positions from `checked`. On an empty axis they have failed, so any value will do."""
    if not x.shape[axis]:
        zero = node.constant(np.zeros((), x.dtype))
        x = node.broadcast(zero, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    return node.gather(x, positions, axis)


def moved(x: Node, lengths: Sequence[int], count: int, at: int, to: int) -> Node:
    """Sees `x` as `lengths` with an axis of `count` put in `at` a place, and moves that axis."""
    if at == to:
        return x
    order = [k for k in range(len(lengths) + 1) if k != at]
    order.insert(to, at)
    return node.transpose(node.reshape(x, (*lengths[:at], count, *lengths[at:])), tuple(order))


def flat_positions(shape: Shape, positions: Mapping[int, Node]) -> Node:
    """Positions on some axes of `shape`, as row-major positions through just those axes."""
    first, *others = sorted(positions)
    flat = positions[first]
    for axis in others:
        flat = node.apply("add", node.apply("multiply", flat, shape[axis]), positions[axis])
    return flat


def crossed_positions(shape: Shape, selection: Selection, others: Sequence[int]) -> Node:
    """The flat positions of the arrays, with one more axis for the range of each of `others`."""
    positions = {axis: _with_axes(each, len(others)) for axis, each in selection.arrays.items()}
    for k, axis in enumerate(others):
        positions[axis] = _with_axes(_counted(selection.ranges[axis]), len(others) - 1 - k)
    return flat_positions(shape, positions)


def _counted(positions: range) -> Node:
    result = node.iota(len(positions))
    if len(positions) > 1 and positions.step != 1:
        result = node.apply("multiply", result, positions.step)
    return node.apply("add", result, positions.start) if positions.start else result


def _with_axes(x: Node, count: int) -> Node:
    return node.reshape(x, x.shape + (1,) * count)


def select(shape: Shape, key: object) -> Selection:
    """Reads `key` for a tensor of `shape`, and checks every index that the host knows."""
    entries = [_entry(each) for each in (key if isinstance(key, tuple) else (key,))]
    ranges: list[range] = []
    arrays: dict[int, Node] = {}
    sliced: list[int] = []
    lengths: list[int] = []
    place = None  # Of the first integer or array: in `sliced`, and in `lengths`.
    for entry in _spelled_out(entries, shape):
        axis = len(ranges)
        if entry is None:
            lengths.append(1)
        elif isinstance(entry, slice):
            ranges.append(_range(entry, shape[axis]))
            sliced.append(axis)
            lengths.append(len(ranges[-1]))
        else:
            place = place or (len(sliced), len(lengths))
            ranges.append(range(shape[axis]))
            if not isinstance(entry, int):
                arrays[axis] = checked(entry, axis, shape[axis])
            elif -shape[axis] <= entry < shape[axis]:
                ranges[axis] = range(entry % shape[axis], entry % shape[axis] + 1)
            else:
                raise out_of_range(entry, axis, shape[axis])
    # As in NumPy, the axes of the arrays come first if anything stands between two of them.
    advanced = [k for k, each in enumerate(entries) if isinstance(each, int | Node | np.ndarray)]
    before, at = place if place and advanced[-1] - advanced[0] < len(advanced) else (0, 0)
    common = node.common_shape("index arrays", [each.shape for each in arrays.values()])
    return Selection(
        ranges, arrays, sliced, common, before, (*lengths[:at], *common, *lengths[at:])
    )


def checked(indices: Node | Array, axis: int, length: int) -> Node:
    """Integers as positions on an axis. Those of the host are checked now."""
    if isinstance(indices, Node):
        return node.check_index(indices, axis, length)
    if (bad := (indices < -length) | (indices >= length)).any():
        raise out_of_range(int(indices[bad][0]), axis, length)
    positions = np.asarray(indices.astype(I64) + length * (indices < 0), order="C")
    return node.leaf(HostData(positions)) if positions.ndim else node.constant(positions)


def index_array(given: Any) -> Node | Array:
    """The integers of a tensor or of host data."""
    is_sequence = isinstance(given, list | tuple | range)
    if not (is_sequence or isinstance(given, int) or is_array_like(given)):
        raise InvalidArgument(
            f"cannot index with a {type(given).__name__}: "
            "use integers, arrays of them, slices, None and `...`"
        )
    kinds = element_types(given) if isinstance(given, list | tuple) else {type(given)}
    found: Node | Array
    if any(issubclass(kind, Tensor) for kind in kinds):
        found = node_of(given)
    else:
        found = host_array(given, copy=False)
        found = found.astype(I64) if is_sequence and not found.size else found
    if found.dtype == BOOL:
        raise InvalidArgument(
            "cannot index with a bool mask, since the shape would depend on its values: select "
            "with `yield from gd.compress(mask, x)`, or keep the shape with gd.where(mask, a, b)"
        )
    if not is_integer(found.dtype):
        raise InvalidArgument(f"cannot index with {found.dtype} values: indices are integers")
    return found


def _entry(given: Any) -> Any:
    if given is None or given is Ellipsis or isinstance(given, slice) or type(given) is int:
        return given
    found = index_array(given)
    return found if isinstance(found, Node) or found.ndim else int(found)


def _spelled_out(entries: list[Any], shape: Shape) -> list[Any]:
    """The key with one entry for each axis."""
    dots = [at for at, entry in enumerate(entries) if entry is Ellipsis]
    if len(dots) > 1:
        raise InvalidArgument("an index can have only one `...`")
    given = sum(entry is not None and entry is not Ellipsis for entry in entries)
    if given > len(shape):
        raise InvalidShape(f"{given} indices are too many for shape {shape}")
    at = dots[0] if dots else len(entries)
    return entries[:at] + [slice(None)] * (len(shape) - given) + entries[at + 1 :]


def _range(entry: slice, length: int) -> range:
    if any(isinstance(each, Tensor) for each in (entry.start, entry.stop, entry.step)):
        raise InvalidArgument(
            f"cannot index with {entry}, since a slice's bounds decide a shape: "
            "for `n` elements from a tensor `start`, write x[start + gd.arange(n)]"
        )
    try:
        return range(length)[entry]
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"cannot index with {entry}: {error}") from None
