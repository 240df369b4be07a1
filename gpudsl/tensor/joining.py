"""Functions that join, split, roll or repeat tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex

import numpy as np

from gpudsl.base.dtypes import I64, as_dtype, is_inexact, is_integer, promote
from gpudsl.base.errors import InvalidArgument, InvalidShape, OutOfMemory
from gpudsl.graph import node
from gpudsl.graph.node import Node
from gpudsl.tensor import signatures as like
from gpudsl.tensor.arguments import Axes, ShapeLike, axis_of, integer, integers, shape_of
from gpudsl.tensor.axes import flat, replace_axis, resolve_axis, slice_axis
from gpudsl.tensor.host import host_array
from gpudsl.tensor.operands import cast_by_rule, constant_node, node_of
from gpudsl.tensor.signatures import typed
from gpudsl.tensor.tensor import AnyTensor, Tensor


def _parts(name: str, arrays: Any, dtype: Any = None, casting: str = "same_kind") -> list[Node]:
    if not isinstance(arrays, Iterable) or getattr(arrays, "shape", None) == ():
        raise InvalidArgument(f"{name}: takes a list or tuple of tensors, not {arrays!r}")
    if not (parts := [node_of(x) for x in arrays]):
        raise InvalidArgument(f"{name}: needs at least one tensor")
    common = promote(*{x.dtype for x in parts}) if dtype is None else as_dtype(dtype)
    return [cast_by_rule(name, x, common, casting) for x in parts]


def concat_nodes(name: str, parts: Sequence[Node], axis: SupportsIndex) -> Node:
    """Concatenates nodes of one dtype along `axis`, after checking their shapes."""
    shape = parts[0].shape
    axis = axis_of(name, axis, max(len(x.shape) for x in parts))
    for x in parts:
        if len(x.shape) != len(shape) or replace_axis(x.shape, axis) != replace_axis(shape, axis):
            raise InvalidShape(f"{name}: shapes {shape} and {x.shape} differ beside axis {axis}")
    return node.concatenate(parts, axis)


@typed(like.concat)
def concat(arrays: Any, /, axis: SupportsIndex | None = 0) -> AnyTensor:
    """The tensors joined along an existing axis. With None they are flattened first."""
    parts = _parts("concat", arrays)
    if axis is None:
        parts, axis = list(map(flat, parts)), 0
    return Tensor(concat_nodes("concat", parts, axis))


concatenate = concat


@typed(like.stack)
def stack(arrays: Any, /, axis: SupportsIndex = 0) -> AnyTensor:
    """Tensors of one shape, joined along a new axis."""
    parts = _parts("stack", arrays)
    shape, *others = dict.fromkeys(x.shape for x in parts)
    if others:
        raise InvalidShape(f"stack: shapes {shape} and {others[0]} differ")
    axis = axis_of("stack", axis, len(shape) + 1)
    layers = [node.reshape(x, (*shape[:axis], 1, *shape[axis:])) for x in parts]
    return Tensor(node.concatenate(layers, axis))


def _at_least(rank: int, parts: Sequence[Node]) -> list[Node]:
    return [node.reshape(x, (1,) * (rank - len(x.shape)) + x.shape) for x in parts]


@typed(like.hstack)
def hstack(tup: Any, *, dtype: Any = None, casting: str = "same_kind") -> AnyTensor:
    """Tensors joined along their second axis, or scalars and vectors end to end."""
    parts = _at_least(1, _parts("hstack", tup, dtype, casting))
    return Tensor(concat_nodes("hstack", parts, int(len(parts[0].shape) > 1)))


@typed(like.hstack)
def vstack(tup: Any, *, dtype: Any = None, casting: str = "same_kind") -> AnyTensor:
    """Tensors joined along their first axis. A scalar or a vector counts as one row."""
    return Tensor(concat_nodes("vstack", _at_least(2, _parts("vstack", tup, dtype, casting)), 0))


@typed(like.unstack)
def unstack(x: Any, /, axis: SupportsIndex = 0) -> tuple[AnyTensor, ...]:
    """The slices of `x` along `axis`, each without that axis."""
    source = node_of(x)
    axis = axis_of("unstack", axis, len(source.shape))
    layers = (slice_axis(source, axis, slice(k, k + 1)) for k in range(source.shape[axis]))
    return tuple(Tensor(node.reshape(layer, replace_axis(source.shape, axis))) for layer in layers)


@typed(like.split)
def split(x: Any, /, indices_or_sections: ShapeLike, axis: SupportsIndex = 0) -> list[AnyTensor]:
    """`x` split along `axis` into a number of equal parts, or at each of a list of positions."""
    source = node_of(x)
    axis = axis_of("split", axis, len(source.shape))
    length, cuts = source.shape[axis], integers("split: a count or position", indices_or_sections)
    if not np.ndim(indices_or_sections):  # type: ignore[arg-type]
        (count,) = cuts
        if count < 1 or length % count:
            raise InvalidShape(f"split: axis {axis} of {source.shape} has no {count} equal parts")
        cuts = tuple(k * length // count for k in range(1, count))
    ends = itertools.pairwise([0, *cuts, length])
    return [Tensor(slice_axis(source, axis, slice(*pair))) for pair in ends]


def _rolled(x: Node, axis: int, shift: int) -> Node:
    """`x` with its last `shift` positions of `axis` brought to the front."""
    cut = -shift % (x.shape[axis] or 1)
    parts = slice_axis(x, axis, slice(cut, None)), slice_axis(x, axis, slice(cut))
    return node.concatenate(parts, axis)


def _rolled_by_tensor(x: Node, axis: int, shift: AnyTensor) -> Node:
    if shift.shape or not is_integer(shift.dtype):
        raise InvalidArgument(f"roll: a shift must be a lone integer, not {shift!r}")
    length = x.shape[axis]
    wide = shift if shift.dtype.itemsize == 8 else shift.astype(I64)
    positions = Tensor(node.iota(length)) - (wide % length).astype(I64)
    return node.gather(x, node_of(positions + (positions < 0) * length), axis)


@typed(like.roll)
def roll(x: Any, /, shift: Any, axis: Axes | None = None) -> AnyTensor:
    """`x` shifted cyclically by `shift` along `axis`, or in row-major order if that is None.

    Several shifts pair up with several axes. A shift may be a scalar tensor.
    """
    source = node_of(x)
    result = flat(source) if axis is None else source
    given = integers("roll: an axis", 0 if axis is None else axis)
    axes = [axis_of("roll", k, len(result.shape)) for k in given]
    is_many = isinstance(shift, tuple | list | range) or getattr(shift, "ndim", 0) == 1
    shifts = list(shift) if is_many else [shift]
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise InvalidShape(f"roll: {len(shifts)} shifts do not pair up with axes {given}")
    count = len(axes) if len(shifts) == 1 else len(shifts)
    for k, by in itertools.islice(zip(itertools.cycle(axes), itertools.cycle(shifts)), count):
        if isinstance(by, Tensor):
            result = _rolled_by_tensor(result, k, by)
        else:
            result = _rolled(result, k, integer("roll: a shift", by))
    return Tensor(node.reshape(result, source.shape))


@typed(like.tile)
def tile(x: Any, repetitions: ShapeLike, /) -> AnyTensor:
    """`x` repeated `repetitions` times along each axis.

    The shorter of `x.shape` and `repetitions` is padded with leading ones.
    """
    source, counts = node_of(x), shape_of("tile", repetitions)
    pairs = list(itertools.zip_longest(counts[::-1], source.shape[::-1], fillvalue=1))[::-1]
    old = [(length,) if count == 1 else (1, length) for count, length in pairs]
    new = [(length,) if count == 1 else (count, length) for count, length in pairs]
    copies = node.broadcast(node.reshape(source, sum(old, ())), sum(new, ()))
    return Tensor(node.reshape(copies, tuple(map(math.prod, pairs))))


@typed(like.repeat)
def repeat(x: Any, /, repeats: Any, axis: SupportsIndex | None = None) -> AnyTensor:
    """Repeats each slice along `axis`, or each element. `repeats` is one count, or one for each.

    The counts decide the shape, so they are ints or a host array, and not a tensor.
    """
    if isinstance(repeats, Tensor):
        raise InvalidArgument(
            "repeat: counts in a tensor would make the shape depend on data: pass ints or a "
            "NumPy array, which a jit function takes as a tuple or from outside its arguments"
        )
    source, axis = resolve_axis("repeat", node_of(x), axis)
    counts, length = host_array(repeats, copy=False), source.shape[axis]
    if counts.size and is_inexact(counts.dtype):
        raise InvalidArgument(f"repeat: a count must be an integer, not {counts.flat[0]}")
    if counts.shape not in ((), (1,), (length,)):
        raise InvalidShape(f"repeat: counts of shape {counts.shape} do not fit length {length}")
    distinct = list(map(int, np.unique(counts))) or [0]
    if distinct[0] < 0:
        raise InvalidArgument(f"repeat: the count {distinct[0]} is negative")
    if len(distinct) == 1:
        apart = node.reshape(source, replace_axis(source.shape, axis, length, 1))
        copies = node.broadcast(apart, replace_axis(source.shape, axis, length, *distinct))
        return Tensor(node.reshape(copies, replace_axis(source.shape, axis, length * distinct[0])))
    total = sum(counts.tolist())
    node.check_size((total,), I64)
    try:
        positions = np.repeat(np.arange(length), counts.astype(I64))
    except MemoryError:
        raise OutOfMemory(f"repeat: the host cannot hold {total} positions") from None
    return Tensor(node.gather(source, constant_node(positions), axis))
