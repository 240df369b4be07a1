"""`resize`, which resamples one axis at a time, by tables that depend only on the shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from gpudsl.base.casting import Array
from gpudsl.base.dtypes import I64, accumulator
from gpudsl.base.errors import InvalidArgument, InvalidShape, OutOfMemory
from gpudsl.graph import node
from gpudsl.graph.node import Node, apply
from gpudsl.graph.scalar_ops import signature
from gpudsl.tensor.arguments import ShapeLike, flag, one_of, per_axis
from gpudsl.tensor.axes import replace_axis, slice_axis
from gpudsl.tensor.operands import node_of
from gpudsl.tensor.padding import pad
from gpudsl.tensor.tensor import AnyTensor, Tensor

Mode: TypeAlias = Literal["nearest", "linear", "bilinear", "trilinear"]

_RANKS = {"bilinear": 2, "trilinear": 3}
_FLOAT32_INTEGERS = 1 << 24


class _Axis(NamedTuple):
    """Axis `number` goes from `old` elements to `new`, which are `step` old ones apart."""

    number: int
    old: int
    new: int
    step: float

    @property
    def is_whole(self) -> bool:
        """Whether each old element gives the same number of new ones."""
        return self.new % self.old == 0 and self.step == self.old / self.new


def _take(x: Node, axis: int, positions: Array) -> Node:
    """`x` at ascending `positions` of `axis`: a slice if they are evenly spaced."""
    first, last = int(positions[0]), int(positions[-1])
    steps = np.diff(positions)
    if len(steps) == 0 or 0 < steps.min() == steps.max():
        return slice_axis(x, axis, slice(first, last + 1, int(steps.max(initial=1))))
    table = positions.astype(np.int32 if last <= np.iinfo(np.int32).max else np.int64)
    return node.gather(x, node.cast(node_of(table), I64), axis)


def _along(x: Node, axis: int, values: Array) -> Node:
    """`values` as a tensor that broadcasts along `axis` of `x`."""
    return node.reshape(node_of(values), (len(values), *(1,) * (len(x.shape) - axis - 1)))


def _with_new_axis(x: Node, after: int) -> Node:
    return node.reshape(x, replace_axis(x.shape, after, x.shape[after], 1))


def _nearest(x: Node, axis: _Axis) -> Node:
    # In torch's precision, so that a position that should be whole falls on the same side.
    real: Any = np.float32 if max(axis.old, axis.new) <= _FLOAT32_INTEGERS else np.float64
    positions = (np.arange(axis.new, dtype=real) * real(axis.step)).astype(np.int64)
    return _take(x, axis.number, positions.clip(max=axis.old - 1))


def _repeated(x: Node, axis: _Axis) -> Node:
    """`_nearest` for a whole factor, with no gather."""
    shape = replace_axis(x.shape, axis.number, axis.old, axis.new // axis.old)
    copies = node.broadcast(_with_new_axis(x, axis.number), shape)
    return node.reshape(copies, replace_axis(x.shape, axis.number, axis.new))


def _mixed(a: Node, b: Node, axis: int, shares: Array) -> Node:
    """`a` with these `shares` of `b` along `axis`. Where one is 0, `b` must equal `a`."""
    shares = np.where(shares == 0, 0.5, shares)  # Or an infinity would be multiplied by zero.
    of_a, of_b = (_along(a, axis, each.astype(a.dtype)) for each in (1 - shares, shares))
    return apply("add", apply("multiply", a, of_a), apply("multiply", b, of_b))


def _linear(x: Node, axis: _Axis, align_corners: bool) -> Node:
    counts = np.arange(axis.new, dtype=np.float64)
    if align_corners:
        positions = counts * (axis.old - 1) / max(axis.new - 1, 1)
    else:
        positions = ((counts + 0.5) * axis.step - 0.5).clip(0, axis.old - 1)
    below, above = (_take(x, axis.number, f(positions)) for f in (np.floor, np.ceil))
    if not (positions % 1).any():
        return below
    return _mixed(below, above, axis.number, positions % 1)


def _subdivided(x: Node, axis: _Axis) -> Node:
    """`_linear` for a whole factor, with no gather, of an `x` whose ends are repeated once."""
    k, factor = axis.number, axis.new // axis.old
    offsets = (np.arange(factor) + 0.5) / factor - 0.5
    before, own, after = (
        _with_new_axis(slice_axis(x, k, slice(start, start + axis.old)), k) for start in range(3)
    )
    slots = _along(own, k + 1, np.arange(factor))
    other = apply("where", apply("less", slots, factor // 2), before, after)
    if factor % 2:
        other = apply("where", apply("equal", slots, factor // 2), own, other)
    return node.reshape(_mixed(own, other, k + 1, abs(offsets)), replace_axis(x.shape, k, axis.new))


def _resampled(x: Node, axes: Sequence[_Axis], is_linear: bool, align_corners: bool) -> Node:
    """`x` with each of `axes` resampled, in the order that costs least.

    A gather along an outer axis moves whole rows, but along the last it moves single elements. So
    the last axis has its turn when the tensor is smallest, unless it needs no gather at all.
    """
    # An axis that keeps its length is not interpolated, even if its factor is a little over 1.
    changed = [a for a in axes if a.new != a.old or (a.step != 1 and not is_linear)]
    shrinking, growing = (
        [a for a in changed if a.new < a.old],
        [a for a in changed if a.new >= a.old],
    )
    last = axes[-1]
    is_whole = last in growing and last.is_whole and not align_corners
    if is_whole and is_linear:  # Done first, it leaves the last two axes to one kernel.
        x = node_of(pad(Tensor(x), {last.number: 1}, "edge"))
    for axis in (*shrinking, *reversed(growing[:-1] if is_whole else growing)):
        x = _linear(x, axis, align_corners) if is_linear else _nearest(x, axis)
    if is_whole:
        return _subdivided(x, last) if is_linear else _repeated(x, last)
    return x


def _is_factor(value: Any) -> bool:
    return type(value) is not bool and isinstance(value, Real) and 0 < float(value) < 2**63


def _axes(x: Node, size: Any, scale_factor: Any) -> list[_Axis]:
    if (size is None) == (scale_factor is None):
        raise InvalidArgument("resize: give either size or scale_factor")
    given = scale_factor if size is None else size
    is_sequence = isinstance(given, tuple | list) or getattr(given, "ndim", 0) == 1
    rank = len(given) if is_sequence else len(x.shape) - 2
    if not 0 < rank <= len(x.shape) or 0 in x.shape[-rank:]:
        raise InvalidShape(
            f"resize: {given!r} does not fit x {x.shape}: one number is for (N, C, *spatial), "
            "and a sequence for as many last axes, none of which may be empty"
        )
    olds = x.shape[-rank:]
    if size is not None:
        news = per_axis("resize: size", size, rank, 1)
        steps = [old / new for old, new in zip(olds, news, strict=True)]
    else:
        factors = list(given) if is_sequence else [given] * rank
        if not all(map(_is_factor, factors)):
            raise InvalidArgument(
                f"resize: scale_factor must be numbers above 0, not {given!r}: it decides a shape, "
                "so it cannot be a tensor, as a float argument of a jit function is"
            )
        news = tuple(math.floor(old * float(f)) for old, f in zip(olds, factors, strict=True))
        steps = [1 / float(f) for f in factors]
        if 0 in news:
            raise InvalidShape(f"resize: scale_factor {given!r} leaves nothing of x {x.shape}")
    node.check_size((*x.shape[:-rank], *news), I64)
    return list(map(_Axis, range(len(x.shape))[-rank:], olds, news, steps))


def resize(
    x: Any,
    /,
    size: ShapeLike | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: Mode = "nearest",
    align_corners: bool | None = None,
) -> AnyTensor:
    """`x` resampled along its last axes, as by torch's `interpolate`, with no antialiasing.

    Args:
        x: Of shape `(N, C, *spatial)`, or of any shape if there is a sequence to count the axes.
        size: The new length of every spatial axis, or a sequence with one for each.
        scale_factor: In place of `size`, what the lengths are multiplied by and then rounded down.
        mode: `"nearest"` takes the element at or before each position. `"linear"` interpolates
            along each axis, as `"bilinear"` does for exactly two and `"trilinear"` for three.
        align_corners: For linear modes: the centres of the first and last elements stay in place,
            and not their outer edges.
    """
    result = node_of(x)
    axes = _axes(result, size, scale_factor)
    is_linear = one_of("resize: mode", mode, get_args(Mode)) != "nearest"
    if _RANKS.get(mode, len(axes)) != len(axes):
        raise InvalidShape(f"resize: {mode!r} is for {_RANKS[mode]} axes, and not {len(axes)}")
    aligns = align_corners is not None and flag("resize: align_corners", align_corners)
    if aligns and not is_linear:
        raise InvalidArgument("resize: align_corners is only for the linear modes")
    dtype = signature("exp", (result.dtype,))[-1] if is_linear else result.dtype
    result = node.cast(result, accumulator(dtype) if is_linear else dtype)
    try:
        result = _resampled(result, axes, is_linear, aligns)
    except MemoryError:
        lengths = tuple(axis.new for axis in axes)
        raise OutOfMemory(f"resize: there is no room for tables of {lengths} positions") from None
    return Tensor(node.cast(result, dtype))
