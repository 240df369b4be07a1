"""`pad` and `sliding_window_view`, from which stencils are built."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias, get_args

from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.graph import node
from gpudsl.graph.node import Node
from gpudsl.tensor import signatures as like
from gpudsl.tensor.arguments import Axes, ShapeLike, axes_of, axis_of, integers, one_of, shape_of
from gpudsl.tensor.axes import flip_axis, replace_axis, slice_axis
from gpudsl.tensor.operands import node_as, node_of
from gpudsl.tensor.signatures import typed
from gpudsl.tensor.tensor import AnyTensor, Tensor

PadMode: TypeAlias = Literal["constant", "edge", "reflect", "symmetric", "wrap"]
_Border: TypeAlias = tuple[int, int, int]  # An axis, and the widths before and after it.


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list | range) or getattr(value, "ndim", 0) > 0


def _pairs(what: str, given: Any, rank: int) -> list[list[Any]]:
    """Broadcasts an argument of `pad` to a `[before, after]` pair for each axis."""
    rows = list(given) if _is_sequence(given) else [given]
    rows = [list(row) for row in rows] if all(map(_is_sequence, rows)) else [rows]
    fit = all(len(row) in (1, 2) and not any(map(_is_sequence, row)) for row in rows)
    if not fit or len(rows) not in (1, rank):
        raise InvalidShape(
            f"pad: {what} must be one value, a pair, or a pair for each of {rank} axes, not {given}"
        )
    return [[row[0], row[-1]] for row in (rows * rank)[:rank]]


def _borders(pad_width: Any, rank: int) -> list[_Border]:
    if isinstance(pad_width, Mapping):
        named = dict(zip(axes_of("pad", list(pad_width), rank), pad_width.values(), strict=True))
        pairs = [_pairs("pad_width", named.get(k, 0), 1)[0] for k in range(rank)]
    else:
        pairs = _pairs("pad_width", pad_width, rank)
    widths = [integers("pad: a width", pair) for pair in pairs]
    if any(min(pair) < 0 for pair in widths):
        raise InvalidArgument(f"pad: widths {widths} have a negative one: slice to make it smaller")
    return [(axis, before, after) for axis, (before, after) in enumerate(widths) if before or after]


def _leading_border(x: Node, axis: int, width: int, mode: str) -> Node:
    """The `width` elements of padding in front of `x` along `axis`."""
    length = x.shape[axis]
    if mode == "edge" or length == 1:
        return node.broadcast(slice_axis(x, axis, slice(1)), replace_axis(x.shape, axis, width))
    skipped = int(mode == "reflect")
    if mode == "wrap":
        near, period = x, length
    else:
        near = flip_axis(slice_axis(x, axis, slice(skipped, None)), axis)
        period = 2 * (length - skipped)
    if width <= near.shape[axis]:
        return slice_axis(near, axis, slice(near.shape[axis] - width, None))
    phase: AnyTensor = (Tensor(node.iota(width)) - width) % period
    if mode != "wrap":
        phase = phase.clip(max=period - 1 + skipped - phase)
    return node.gather(x, node_of(phase), axis)


def _pad_from_data(x: Node, borders: Sequence[_Border], mode: str) -> Node:
    if not borders:
        return x
    (axis, before, after), *rest = borders
    if len(rest) > 1:  # Each axis triples the number of parts, so pad two axes at a time.
        x, rest = _pad_from_data(x, rest, mode), []
    behind = flip_axis(_leading_border(flip_axis(x, axis), axis, after, mode), axis)
    parts = _leading_border(x, axis, before, mode), x, behind
    return node.concatenate([_pad_from_data(region, rest, mode) for region in parts], axis)


@typed(like.pad)
def pad(
    x: Any, /, pad_width: Any, mode: PadMode = "constant", *, constant_values: Any = None
) -> AnyTensor:
    """`x` with a border, as NumPy's `pad` gives it.

    Args:
        x: The tensor.
        pad_width: One width, `(before, after)`, such a pair for each axis, or a dict by axis.
        mode: For `a b c`, the two in front are `a a` with "edge", `c b` with "reflect", `b a`
            with "symmetric" and `b c` with "wrap".
        constant_values: What "constant" fills with, by default 0: one value, a pair, or a pair
            for each axis. A value may be a scalar tensor.
    """
    result = node_of(x)
    rank = len(result.shape)
    borders = _borders(pad_width, rank)
    if one_of("pad: mode", mode, get_args(PadMode)) != "constant":
        if constant_values is not None:
            raise InvalidArgument(f"pad: mode {mode!r} takes no constant_values")
        if empty := [axis for axis, _, _ in borders if result.shape[axis] == 0]:
            raise InvalidShape(f"pad: {mode!r} cannot extend axis {empty[0]} of {result.shape}")
        return Tensor(_pad_from_data(result, borders, mode))
    fills = _pairs("constant_values", 0 if constant_values is None else constant_values, rank)
    for axis, *widths in borders:
        before, after = (
            node.broadcast(node_as(fill, result.dtype), replace_axis(result.shape, axis, width))
            for fill, width in zip(fills[axis], widths, strict=True)
        )
        result = node.concatenate([before, result, after], axis)
    return Tensor(result)


@typed(like.sliding_window_view)
def sliding_window_view(x: Any, /, window_shape: ShapeLike, axis: Axes | None = None) -> AnyTensor:
    """Every window of `x` over `axis`, or over all axes. Nothing is copied.

    The original axes index the windows, and new trailing axes index within a window.
    """
    name, result = "sliding_window_view", node_of(x)
    rank, lengths = len(result.shape), shape_of(name, window_shape)
    given = integers(f"{name}: an axis", range(rank) if axis is None else axis)
    if len(lengths) != len(given):
        raise InvalidShape(f"{name}: window {lengths} needs a length for each of axes {given}")
    for along, length in zip([axis_of(name, k, rank) for k in given], lengths, strict=True):
        if length > result.shape[along]:
            raise InvalidShape(
                f"{name}: a window of {length} is longer than axis {along} of {result.shape[:rank]}"
            )
        result = node.window(result, along, length)
    return Tensor(result)
