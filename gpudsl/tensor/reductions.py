"""Reductions: sums, products, means, extrema and their positions."""

from __future__ import annotations

import math
from typing import Any

from gpudsl.base import dtypes
from gpudsl.base.dtypes import BOOL, F64, I64, U64, DType
from gpudsl.graph import node
from gpudsl.graph.node import Node
from gpudsl.graph.primitives import Monoid
from gpudsl.tensor import signatures as like
from gpudsl.tensor.arguments import Axes, axes_or_all
from gpudsl.tensor.operands import node_of
from gpudsl.tensor.signatures import typed
from gpudsl.tensor.tensor import AnyTensor, Tensor


def _reduced_result(result: Node, x: Node, axes: tuple[int, ...], keepdims: bool) -> AnyTensor:
    """`result` in the shape that reducing `x` over `axes` gives."""
    shape = [
        1 if k in axes else size for k, size in enumerate(x.shape) if keepdims or k not in axes
    ]
    return Tensor(node.reshape(result, tuple(shape)))


def total_dtype(given: DType, wanted: Any) -> DType:
    """The dtype of a sum or a product."""
    if wanted is not None:
        return dtypes.as_dtype(wanted)
    return given if dtypes.is_inexact(given) else U64 if given.kind == "u" else I64


def _total(x: Node, axes: tuple[int, ...], dtype: DType, monoid: Monoid = "sum") -> Node:
    """Reduces in the accumulator type of `dtype`. The sum of bools is their `or`, as in NumPy."""
    wide = I64 if dtype == BOOL else dtypes.accumulator(dtype)
    return node.reduce(monoid, node.cast(node.cast(x, dtype), wide), axes)


def _sum_or_prod(
    monoid: Monoid, x: Any, axis: Axes | None, dtype: Any, keepdims: bool
) -> AnyTensor:
    source = node_of(x)
    axes = axes_or_all(monoid, axis, len(source.shape))
    dtype = total_dtype(source.dtype, dtype)
    result = node.cast(_total(source, axes, dtype, monoid), dtype)
    return _reduced_result(result, source, axes, keepdims)


@typed(like.total)
def sum(
    x: Any, /, axis: Axes | None = None, dtype: Any = None, *, keepdims: bool = False
) -> AnyTensor:
    """The sum over `axis`, or over everything. Integers and bools add up in 64 bits."""
    return _sum_or_prod("sum", x, axis, dtype, keepdims)


@typed(like.total)
def prod(
    x: Any, /, axis: Axes | None = None, dtype: Any = None, *, keepdims: bool = False
) -> AnyTensor:
    """The product over `axis`, or over everything. Integers and bools multiply in 64 bits."""
    return _sum_or_prod("prod", x, axis, dtype, keepdims)


@typed(like.position)
def count_nonzero(x: Any, /, axis: Axes | None = None, *, keepdims: bool = False) -> AnyTensor:
    """How many elements are not zero, over `axis` or in all. NaN counts."""
    truth = node.cast(node_of(x), BOOL)
    axes = axes_or_all("count_nonzero", axis, len(truth.shape))
    return _reduced_result(_total(truth, axes, I64), truth, axes, keepdims)


def _all_or_any(name: str, x: Any, axis: Axes | None, keepdims: bool) -> AnyTensor:
    truth = node.cast(node_of(x), BOOL)
    axes = axes_or_all(name, axis, len(truth.shape))
    if 0 in truth.shape:
        shape = tuple(1 if k in axes else size for k, size in enumerate(truth.shape))
        return _reduced_result(node.broadcast(node_of(name == "all"), shape), truth, axes, keepdims)
    return _min_or_max("min" if name == "all" else "max", Tensor(truth), axes, keepdims)


@typed(like.quantifier)
def all(x: Any, /, axis: Axes | None = None, *, keepdims: bool = False) -> AnyTensor:
    """Whether no element is zero, over `axis` or in all. It is true of no elements."""
    return _all_or_any("all", x, axis, keepdims)


@typed(like.quantifier)
def any(x: Any, /, axis: Axes | None = None, *, keepdims: bool = False) -> AnyTensor:
    """Whether some element is not zero, over `axis` or in all."""
    return _all_or_any("any", x, axis, keepdims)


@typed(like.total)
def mean(
    x: Any, /, axis: Axes | None = None, dtype: Any = None, *, keepdims: bool = False
) -> AnyTensor:
    """The mean over `axis`, or over everything. Integers give float64, and no elements NaN."""
    source = node_of(x)
    axes = axes_or_all("mean", axis, len(source.shape))
    if dtype is None:
        dtype = source.dtype if dtypes.is_inexact(source.dtype) else F64
    dtype = dtypes.as_dtype(dtype)
    total = _total(source, axes, dtype)
    count = math.prod(source.shape[k] for k in axes)
    if dtypes.is_integer(dtype) and dtype.itemsize < 8:
        # NumPy truncates a float64 quotient. Integer division gives the same with no float64.
        exact: AnyTensor = Tensor(node.cast(total, I64))
        result = node_of((exact + (exact < 0) * (count - 1)) // count)
    else:
        total = total if dtypes.is_inexact(dtype) else node.cast(total, F64)
        result = node_of(Tensor(total) / count)
    return _reduced_result(node.cast(result, dtype), source, axes, keepdims)


def _min_or_max(monoid: Monoid, x: Any, axis: Axes | None, keepdims: bool) -> AnyTensor:
    source = node_of(x)
    axes = axes_or_all(monoid, axis, len(source.shape))
    wide = node.cast(source, dtypes.accumulator(source.dtype))
    result = node.cast(node.reduce(monoid, wide, axes), source.dtype)
    return _reduced_result(result, source, axes, keepdims)


@typed(like.extreme)
def min(x: Any, /, axis: Axes | None = None, *, keepdims: bool = False) -> AnyTensor:
    """The smallest element over `axis`, or of all. NaN propagates, and -0 is below +0."""
    return _min_or_max("min", x, axis, keepdims)


@typed(like.extreme)
def max(x: Any, /, axis: Axes | None = None, *, keepdims: bool = False) -> AnyTensor:
    """The largest element over `axis`, or of all. NaN propagates, and -0 is below +0."""
    return _min_or_max("max", x, axis, keepdims)


def _arg_reduce(monoid: Monoid, x: Any, axis: Axes | None, keepdims: bool) -> AnyTensor:
    source = node_of(x)
    axes = axes_or_all(monoid, axis, len(source.shape))
    wide = node.cast(source, dtypes.accumulator(source.dtype))
    if len(axes) == 1:
        return _reduced_result(node.reduce(monoid, wide, axes), source, axes, keepdims)
    kept = tuple(k for k in range(len(source.shape)) if k not in axes)
    shape = (*(source.shape[k] for k in kept), math.prod(source.shape[k] for k in axes))
    rows = node.reshape(node.transpose(wide, kept + axes), shape)
    return _reduced_result(node.reduce(monoid, rows, (len(kept),)), source, axes, keepdims)


@typed(like.position)
def argmin(x: Any, /, axis: Axes | None = None, *, keepdims: bool = False) -> AnyTensor:
    """The position of the first NaN, or else of the first smallest element.

    Over several axes, positions count through those axes in row-major order.
    """
    return _arg_reduce("argmin", x, axis, keepdims)


@typed(like.position)
def argmax(x: Any, /, axis: Axes | None = None, *, keepdims: bool = False) -> AnyTensor:
    """The position of the first NaN, or else of the first largest element.

    Over several axes, positions count through those axes in row-major order.
    """
    return _arg_reduce("argmax", x, axis, keepdims)
