"""Functions that join tensors, cut them apart or repeat them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex

import numpy as np

from gpudsl.base.dtypes import I64, is_float, is_integer
from gpudsl.base.errors import InvalidArgument, InvalidShape, OutOfMemory
from gpudsl.graph import node
from gpudsl.graph.node import Node
from gpudsl.tensor import signatures as like
from gpudsl.tensor.arguments import Axes, ShapeLike, axis_of, integer, integers, shape_of
from gpudsl.tensor.axes import flat, lane, part, resized
from gpudsl.tensor.host import host_array
from gpudsl.tensor.operands import alike, holding, node_of
from gpudsl.tensor.signatures import typed
from gpudsl.tensor.tensor import AnyTensor, Tensor


def _parts(name: str, arrays: Any) -> list[Node]:
    if not isinstance(arrays, Iterable) or getattr(arrays, "shape", None) == ():
        raise InvalidArgument(f"{name}: takes a list or tuple of tensors, not {arrays!r}")
    if not (parts := [node_of(each) for each in arrays]):
        raise InvalidArgument(f"{name}: needs at least one tensor")
    return alike(parts)


def joined(name: str, parts: Sequence[Node], axis: SupportsIndex) -> Node:
    """Parts of one dtype along `axis`, once they are seen to fit."""
    shape = parts[0].shape
    at = axis_of(name, axis, max(len(each.shape) for each in parts))
    for each in parts:
        if len(each.shape) != len(shape) or resized(each.shape, at) != resized(shape, at):
            raise InvalidShape(f"{name}: shapes {shape} and {each.shape} differ beside axis {at}")
    return node.concatenate(parts, at)


@typed(like.concat)
def concat(arrays: Any, /, axis: SupportsIndex | None = 0) -> AnyTensor:
    """The tensors joined along an axis that they have. With None they are flattened first."""
    parts = _parts("concat", arrays)
    if axis is None:
        parts, axis = list(map(flat, parts)), 0
    return Tensor(joined("concat", parts, axis))


concatenate = concat


@typed(like.stack)
def stack(arrays: Any, /, axis: SupportsIndex = 0) -> AnyTensor:
    """Tensors of one shape, joined along a new axis."""
    parts = _parts("stack", arrays)
    shape, *others = dict.fromkeys(each.shape for each in parts)
    if others:
        raise InvalidShape(f"stack: shapes {shape} and {others[0]} differ")
    at = axis_of("stack", axis, len(shape) + 1)
    layers = [node.reshape(each, (*shape[:at], 1, *shape[at:])) for each in parts]
    return Tensor(node.concatenate(layers, at))


@typed(like.unstack)
def unstack(x: Any, /, axis: SupportsIndex = 0) -> tuple[AnyTensor, ...]:
    """`x` at each position of `axis`."""
    source = node_of(x)
    at = axis_of("unstack", axis, len(source.shape))
    layers = (part(source, at, slice(k, k + 1)) for k in range(source.shape[at]))
    return tuple(Tensor(node.reshape(each, resized(source.shape, at))) for each in layers)


@typed(like.split)
def split(x: Any, /, indices_or_sections: ShapeLike, axis: SupportsIndex = 0) -> list[AnyTensor]:
    """`x` cut along `axis` into so many equal parts, or at each position of a list."""
    source = node_of(x)
    at = axis_of("split", axis, len(source.shape))
    length, cuts = source.shape[at], integers("split: a count or position", indices_or_sections)
    if not np.ndim(indices_or_sections):  # type: ignore[arg-type]
        (count,) = cuts
        if count < 1 or length % count:
            raise InvalidShape(f"split: axis {at} of {source.shape} has no {count} equal parts")
        cuts = tuple(k * length // count for k in range(1, count))
    ends = itertools.pairwise([0, *cuts, length])
    return [Tensor(part(source, at, slice(*pair))) for pair in ends]


def _rolled(x: Node, axis: int, shift: int) -> Node:
    """`x` with its last `shift` positions of `axis` brought to the front."""
    cut = -shift % (x.shape[axis] or 1)
    return node.concatenate([part(x, axis, slice(cut, None)), part(x, axis, slice(cut))], axis)


def _rolled_by_tensor(x: Node, axis: int, shift: AnyTensor) -> Node:
    if shift.shape or not is_integer(shift.dtype):
        raise InvalidArgument(f"roll: a shift must be a lone integer, not {shift!r}")
    length = x.shape[axis]
    wide = shift if shift.dtype.itemsize == 8 else shift.astype(I64)
    positions = Tensor(node.iota(length)) - (wide % length).astype(I64)
    return node.gather(x, node_of(positions + (positions < 0) * length), axis)


@typed(like.roll)
def roll(x: Any, /, shift: Any, axis: Axes | None = None) -> AnyTensor:
    """`x` moved on by `shift` along `axis`, or in row-major order. What leaves one end comes back.

    Several shifts pair up with several axes. A shift may be a scalar tensor.
    """
    source = node_of(x)
    result = flat(source) if axis is None else source
    given = integers("roll: an axis", 0 if axis is None else axis)
    axes = [axis_of("roll", each, len(result.shape)) for each in given]
    is_many = isinstance(shift, tuple | list | range) or getattr(shift, "ndim", 0) == 1
    shifts = list(shift) if is_many else [shift]
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise InvalidShape(f"roll: {len(shifts)} shifts do not pair up with axes {given}")
    count = len(axes) if len(shifts) == 1 else len(shifts)
    for at, by in itertools.islice(zip(itertools.cycle(axes), itertools.cycle(shifts)), count):
        if isinstance(by, Tensor):
            result = _rolled_by_tensor(result, at, by)
        else:
            result = _rolled(result, at, integer("roll: a shift", by))
    return Tensor(node.reshape(result, source.shape))


@typed(like.tile)
def tile(x: Any, repetitions: ShapeLike, /) -> AnyTensor:
    """The whole of `x`, so many times along each axis. The shorter of the two gets leading ones."""
    source, counts = node_of(x), shape_of("tile", repetitions)
    pairs = list(itertools.zip_longest(counts[::-1], source.shape[::-1], fillvalue=1))[::-1]
    old = [(length,) if count == 1 else (1, length) for count, length in pairs]
    new = [(length,) if count == 1 else (count, length) for count, length in pairs]
    copies = node.broadcast(node.reshape(source, sum(old, ())), sum(new, ()))
    return Tensor(node.reshape(copies, tuple(map(math.prod, pairs))))


@typed(like.repeat)
def repeat(x: Any, /, repeats: Any, axis: SupportsIndex | None = None) -> AnyTensor:
    """Each position of `axis`, or each element, `repeats` times: one count, or one for each.

    The counts decide the shape, so they are ints or a host array, and not a tensor.
    """
    if isinstance(repeats, Tensor):
        raise InvalidArgument(
            "repeat: counts in a tensor would make the shape depend on data: pass ints or a "
            "NumPy array, which a jit function takes as a tuple or from outside its arguments"
        )
    source, at = lane("repeat", node_of(x), axis)
    counts, length = host_array(repeats, copy=False), source.shape[at]
    if counts.size and is_float(counts.dtype):
        raise InvalidArgument(f"repeat: a count must be an integer, not {counts.flat[0]}")
    if counts.shape not in ((), (1,), (length,)):
        raise InvalidShape(f"repeat: counts of shape {counts.shape} do not fit length {length}")
    distinct = list(map(int, np.unique(counts))) or [0]
    if distinct[0] < 0:
        raise InvalidArgument(f"repeat: the count {distinct[0]} is negative")
    if len(distinct) == 1:
        apart = node.reshape(source, resized(source.shape, at, length, 1))
        copies = node.broadcast(apart, resized(source.shape, at, length, *distinct))
        return Tensor(node.reshape(copies, resized(source.shape, at, length * distinct[0])))
    total = sum(counts.tolist())
    node.check_size((total,), I64)
    try:
        positions = np.repeat(np.arange(length), counts.astype(I64))
    except MemoryError:
        raise OutOfMemory(f"repeat: the host cannot hold {total} positions") from None
    return Tensor(node.gather(source, holding(positions), at))
