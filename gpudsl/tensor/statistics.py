"""Running totals, differences and spreads."""

from __future__ import annotations

import math
from typing import Any, Literal, SupportsIndex

from gpudsl.base.dtypes import BOOL, F64, accumulator, as_dtype, is_float
from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.graph import node
from gpudsl.graph.node import Node
from gpudsl.graph.primitives import Monoid
from gpudsl.tensor import elementwise, reductions
from gpudsl.tensor import signatures as like
from gpudsl.tensor.arguments import Axes, axis_of, integer, plain
from gpudsl.tensor.axes import lane, part, resized
from gpudsl.tensor.joining import joined
from gpudsl.tensor.operands import alike, converted, node_of
from gpudsl.tensor.signatures import typed
from gpudsl.tensor.tensor import AnyTensor, Tensor


def _running(
    monoid: Literal["sum", "prod"], x: Node, axis: int, dtype: Any, include_initial: bool = False
) -> AnyTensor:
    dtype = reductions.total_dtype(x.dtype, dtype)
    fold: Monoid = monoid if dtype != BOOL else "max" if monoid == "sum" else "min"
    result = node.cast(
        node.scan(fold, node.cast(node.cast(x, dtype), accumulator(dtype)), axis), dtype
    )
    if include_initial:
        first = node.broadcast(node_of(int(monoid == "prod"), dtype), resized(x.shape, axis, 1))
        result = node.concatenate([first, result], axis)
    return Tensor(result)


def _only_lane(name: str, x: Node, axis: SupportsIndex | None) -> tuple[Node, int]:
    if axis is None and len(x.shape) > 1:
        raise InvalidShape(f"{name}: shape {x.shape} has several axes, so name one")
    return lane(name, x, axis)


@typed(like.cumulative_sum)
def cumulative_sum(
    x: Any,
    /,
    axis: SupportsIndex | None = None,
    dtype: Any = None,
    *,
    include_initial: bool = False,
) -> AnyTensor:
    """The running sum along `axis`, in the dtype of `sum`. `include_initial` puts 0 first."""
    return _running("sum", *_only_lane("cumulative_sum", node_of(x), axis), dtype, include_initial)


@typed(like.cumulative_sum)
def cumulative_prod(
    x: Any,
    /,
    axis: SupportsIndex | None = None,
    dtype: Any = None,
    *,
    include_initial: bool = False,
) -> AnyTensor:
    """The running product along `axis`, in the dtype of `prod`. `include_initial` puts 1 first."""
    source, at = _only_lane("cumulative_prod", node_of(x), axis)
    return _running("prod", source, at, dtype, include_initial)


@typed(like.cumsum)
def cumsum(x: Any, /, axis: SupportsIndex | None = None, dtype: Any = None) -> AnyTensor:
    """NumPy's name for `cumulative_sum`. With no axis, `x` is flattened."""
    return _running("sum", *lane("cumsum", node_of(x), axis), dtype)


@typed(like.cumsum)
def cumprod(x: Any, /, axis: SupportsIndex | None = None, dtype: Any = None) -> AnyTensor:
    """NumPy's name for `cumulative_prod`. With no axis, `x` is flattened."""
    return _running("prod", *lane("cumprod", node_of(x), axis), dtype)


@typed(like.diff)
def diff(
    x: Any,
    /,
    n: SupportsIndex = 1,
    axis: SupportsIndex = -1,
    prepend: Any = None,
    append: Any = None,
) -> AnyTensor:
    """Each position of `axis` less the one before it, `n` times over. For bools it is `!=`.

    `prepend` and `append` are joined to `x` first, and promote as they do in `concat`.
    """
    source, order = node_of(x), integer("diff: n", n)
    at = axis_of("diff", axis, len(source.shape))
    if order < 0:
        raise InvalidArgument(f"diff: n is {order}, which is negative")
    if order:
        before, after = ([] if each is None else [node_of(each)] for each in (prepend, append))
        parts = alike([*before, source, *after])
        edge = resized(source.shape, at, 1)
        source = joined("diff", [p if p.shape else node.broadcast(p, edge) for p in parts], at)
    name = "not_equal" if source.dtype == BOOL else "subtract"
    for _ in range(min(order, source.shape[at])):
        sides = part(source, at, slice(1, None)), part(source, at, slice(-1))
        source = node.elementwise(name, sides, source.dtype)
    return Tensor(source)


def _spread(
    name: str, x: Node, axis: Axes | None, dtype: Any, correction: Any, ddof: Any, keepdims: bool
) -> AnyTensor:
    axes = reductions.folded_axes(name, x, axis)
    dtype = as_dtype(dtype) if dtype is not None else x.dtype if is_float(x.dtype) else F64
    if not is_float(dtype):
        raise InvalidArgument(f"{name}: dtype must be a float type, not {dtype}")
    if ddof is not None and not (isinstance(correction, int | float) and correction == 0):
        raise InvalidArgument(f"{name}: correction and ddof are one thing, so give only one")
    lost, count = correction if ddof is None else ddof, math.prod(x.shape[k] for k in axes)
    if isinstance(lost, Tensor) and not lost.shape:
        lost = lost.astype(lost.dtype if lost.dtype == F64 else accumulator(dtype))
        freedom: Any = elementwise.maximum(count - lost, 0)
    elif isinstance(number := plain(lost), int | float):
        freedom = max(count - number, 0)
    else:
        raise InvalidArgument(f"{name}: the correction must be a number, not {lost!r}")
    wide: AnyTensor = Tensor(node.cast(x, accumulator(dtype)))
    squares = elementwise.square(wide - reductions.mean(wide, axes, keepdims=True))
    result = reductions.sum(squares, axes, keepdims=keepdims) / Tensor(
        converted(freedom, wide.dtype)
    )
    return (elementwise.sqrt(result) if name == "std" else result).astype(dtype)


@typed(like.var)
def var(
    x: Any,
    /,
    axis: Axes | None = None,
    dtype: Any = None,
    *,
    correction: Any = 0.0,
    keepdims: bool = False,
    ddof: Any = None,
) -> AnyTensor:
    """The variance over `axis`, or over everything. Integers give float64.

    The mean is taken off first, so a large one costs no accuracy. The squares are divided by their
    number less `correction`, which NumPy calls `ddof`.
    """
    return _spread("var", node_of(x), axis, dtype, correction, ddof, keepdims)


@typed(like.var)
def std(
    x: Any,
    /,
    axis: Axes | None = None,
    dtype: Any = None,
    *,
    correction: Any = 0.0,
    keepdims: bool = False,
    ddof: Any = None,
) -> AnyTensor:
    """The square root of `var`, taken before the result is rounded to a half type."""
    return _spread("std", node_of(x), axis, dtype, correction, ddof, keepdims)
