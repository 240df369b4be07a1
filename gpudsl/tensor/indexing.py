"""NumPy's basic indexing: integers, slices, `None` and `...`."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from gpudsl.graph import node
from gpudsl.graph.errors import InvalidArgument, InvalidShape
from gpudsl.graph.node import Node


def index(x: Node, key: object) -> Node:
    """`x[key]`."""
    ranges: list[range] = []
    shape: list[int] = []
    for entry in _spelled_out(key if isinstance(key, tuple) else (key,), x):
        if entry is None:
            shape.append(1)
            continue
        axis = len(ranges)
        if isinstance(entry, slice):
            ranges.append(_range(entry, x.shape[axis]))
            shape.append(len(ranges[-1]))
        else:
            position = _position(entry, axis, x.shape[axis])
            ranges.append(range(position, position + 1))
    return node.reshape(node.take_ranges(x, ranges), tuple(shape))


def _spelled_out(key: tuple[Any, ...], x: Node) -> tuple[Any, ...]:
    """The key with one entry for each axis."""
    dots = [at for at, entry in enumerate(key) if entry is Ellipsis]
    if len(dots) > 1:
        raise InvalidArgument("an index can have only one `...`")
    given = sum(entry is not None and entry is not Ellipsis for entry in key)
    if given > len(x.shape):
        raise InvalidShape(f"{given} indices are too many for shape {x.shape}")
    at = dots[0] if dots else len(key)
    return key[:at] + (slice(None),) * (len(x.shape) - given) + key[at + 1 :]


def _range(entry: slice, length: int) -> range:
    try:
        return range(length)[entry]
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"cannot index with {entry}: {error}") from None


def _position(entry: Any, axis: int, length: int) -> int:
    if isinstance(entry, np.ndarray) and not entry.ndim:
        entry = entry[()]
    if not isinstance(entry, int | np.integer) or isinstance(entry, bool):
        raise InvalidArgument(
            f"cannot index with a {type(entry).__name__}: use integers, slices, None and `...`"
        )
    position = operator.index(entry)
    if not -length <= position < length:
        raise InvalidArgument(
            f"index {position} is out of range for axis {axis} of length {length}"
        )
    return position % length
