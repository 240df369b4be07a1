"""Cumulative sums and products, differences, variance and standard deviation."""

from __future__ import annotations

import math
from typing import Any, Literal, SupportsIndex

from gpudsl.base.dtypes import BOOL, F64, accumulator, is_complex, is_inexact, real_dtype
from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.graph import node
from gpudsl.graph.node import Node
from gpudsl.graph.primitives import Monoid
from gpudsl.tensor import elementwise, reductions
from gpudsl.tensor import signatures as like
from gpudsl.tensor.arguments import Axes, axes_or_all, axis_of, float_dtype, integer, python_scalar
from gpudsl.tensor.axes import replace_axis, resolve_axis, slice_axis
from gpudsl.tensor.joining import concat_nodes
from gpudsl.tensor.operands import cast_to_common, converted, node_of
from gpudsl.tensor.signatures import typed
from gpudsl.tensor.tensor import AnyTensor, Tensor


def _cumulative(
    monoid: Literal["sum", "prod"], x: Node, axis: int, dtype: Any, include_initial: bool = False
) -> AnyTensor:
    dtype = reductions.total_dtype(x.dtype, dtype)
    fold: Monoid = monoid if dtype != BOOL else "max" if monoid == "sum" else "min"
    wide = node.cast(node.cast(x, dtype), accumulator(dtype))
    result = node.cast(node.scan(fold, wide, axis), dtype)
    if include_initial:
        identity = node_of(int(monoid == "prod"), dtype)
        first = node.broadcast(identity, replace_axis(x.shape, axis, 1))
        result = node.concatenate([first, result], axis)
    return Tensor(result)


def _required_axis(name: str, x: Node, axis: SupportsIndex | None) -> tuple[Node, int]:
    if axis is None and len(x.shape) > 1:
        raise InvalidShape(f"{name}: shape {x.shape} has several axes, so name one")
    return resolve_axis(name, x, axis)


@typed(like.cumulative_sum)
def cumulative_sum(
    x: Any,
    /,
    axis: SupportsIndex | None = None,
    dtype: Any = None,
    *,
    include_initial: bool = False,
) -> AnyTensor:
    """The cumulative sum along `axis`, in the dtype of `sum`. `include_initial` puts 0 first."""
    source, axis = _required_axis("cumulative_sum", node_of(x), axis)
    return _cumulative("sum", source, axis, dtype, include_initial)


@typed(like.cumulative_sum)
def cumulative_prod(
    x: Any,
    /,
    axis: SupportsIndex | None = None,
    dtype: Any = None,
    *,
    include_initial: bool = False,
) -> AnyTensor:
    """The cumulative product along `axis`, in `prod`'s dtype. `include_initial` puts 1 first."""
    source, axis = _required_axis("cumulative_prod", node_of(x), axis)
    return _cumulative("prod", source, axis, dtype, include_initial)


@typed(like.cumsum)
def cumsum(x: Any, /, axis: SupportsIndex | None = None, dtype: Any = None) -> AnyTensor:
    """NumPy's name for `cumulative_sum`. With no axis, `x` is flattened."""
    return _cumulative("sum", *resolve_axis("cumsum", node_of(x), axis), dtype)


@typed(like.cumsum)
def cumprod(x: Any, /, axis: SupportsIndex | None = None, dtype: Any = None) -> AnyTensor:
    """NumPy's name for `cumulative_prod`. With no axis, `x` is flattened."""
    return _cumulative("prod", *resolve_axis("cumprod", node_of(x), axis), dtype)


@typed(like.diff)
def diff(
    x: Any,
    /,
    n: SupportsIndex = 1,
    axis: SupportsIndex = -1,
    prepend: Any = None,
    append: Any = None,
) -> AnyTensor:
    """The `n`th forward difference along `axis`. For bools the difference is `!=`.

    `prepend` and `append` are joined to `x` first, and promote as they do in `concat`.
    """
    source, order = node_of(x), integer("diff: n", n)
    axis = axis_of("diff", axis, len(source.shape))
    if order < 0:
        raise InvalidArgument(f"diff: n is {order}, which is negative")
    if order:
        before, after = ([] if end is None else [node_of(end)] for end in (prepend, append))
        parts = cast_to_common([*before, source, *after])
        edge = replace_axis(source.shape, axis, 1)
        parts = [part if part.shape else node.broadcast(part, edge) for part in parts]
        source = concat_nodes("diff", parts, axis)
    name = "not_equal" if source.dtype == BOOL else "subtract"
    for _ in range(min(order, source.shape[axis])):
        sides = slice_axis(source, axis, slice(1, None)), slice_axis(source, axis, slice(-1))
        source = node.elementwise(name, sides, source.dtype)
    return Tensor(source)


def _var_or_std(
    name: str, x: Node, axis: Axes | None, dtype: Any, correction: Any, ddof: Any, keepdims: bool
) -> AnyTensor:
    axes = axes_or_all(name, axis, len(x.shape))
    natural = real_dtype(x.dtype) if is_inexact(x.dtype) else F64
    dtype = natural if dtype is None else float_dtype(name, dtype)
    if ddof is not None and not (isinstance(correction, int | float) and correction == 0):
        raise InvalidArgument(f"{name}: correction and ddof are one thing, so give only one")
    offset, count = correction if ddof is None else ddof, math.prod(x.shape[k] for k in axes)
    if isinstance(offset, Tensor) and not offset.shape:
        offset = offset.astype(offset.dtype if offset.dtype == F64 else accumulator(dtype))
        degrees_of_freedom: Any = elementwise.maximum(count - offset, 0)
    elif isinstance(number := python_scalar(offset), int | float):
        degrees_of_freedom = max(count - number, 0)
    else:
        raise InvalidArgument(f"{name}: the correction must be a number, not {offset!r}")

    def squared_deviations(part: Node) -> AnyTensor:
        wide: AnyTensor = Tensor(node.cast(part, accumulator(dtype)))
        return elementwise.square(wide - reductions.mean(wide, axes, keepdims=True))

    squares = squared_deviations(node.real(x))
    squares = squares + squared_deviations(node.imag(x)) if is_complex(x.dtype) else squares
    total = reductions.sum(squares, axes, keepdims=keepdims)
    result = total / Tensor(converted(degrees_of_freedom, total.dtype))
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

    It takes two passes, so a large mean costs no accuracy. The divisor is the number of elements
    minus `correction`, which NumPy calls `ddof`.
    """
    return _var_or_std("var", node_of(x), axis, dtype, correction, ddof, keepdims)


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
    return _var_or_std("std", node_of(x), axis, dtype, correction, ddof, keepdims)
