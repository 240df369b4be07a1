"""Functions that fold axes away."""

from __future__ import annotations

import math
from typing import Any

from gpudsl.base.dtypes import (
    BOOL,
    F64,
    I64,
    U64,
    DType,
    accumulator,
    as_dtype,
    is_float,
    is_integer,
)
from gpudsl.graph import node
from gpudsl.graph.node import Node
from gpudsl.graph.primitives import Monoid
from gpudsl.tensor import signatures as like
from gpudsl.tensor.arguments import Axes, axes_of
from gpudsl.tensor.operands import converted, node_of
from gpudsl.tensor.signatures import typed
from gpudsl.tensor.tensor import AnyTensor, Tensor


def folded_axes(name: str, x: Node, axis: Axes | None) -> tuple[int, ...]:
    """The axes that an `axis` argument names, ascending."""
    rank = len(x.shape)
    return tuple(range(rank) if axis is None else sorted(axes_of(name, axis, rank)))


def _shaped(result: Node, x: Node, axes: tuple[int, ...], keepdims: bool) -> AnyTensor:
    shape = [
        1 if k in axes else size for k, size in enumerate(x.shape) if keepdims or k not in axes
    ]
    return Tensor(node.reshape(result, tuple(shape)))


def total_dtype(given: DType, wanted: Any) -> DType:
    """The dtype of a sum or a product."""
    if wanted is not None:
        return as_dtype(wanted)
    return given if is_float(given) else U64 if given.kind == "u" else I64


def _total(x: Node, axes: tuple[int, ...], dtype: DType, monoid: Monoid = "sum") -> Node:
    """The fold in the accumulator type of `dtype`. Adding bools is their `or`, as in NumPy."""
    wide = I64 if dtype == BOOL else accumulator(dtype)
    return node.reduce(monoid, node.cast(node.cast(x, dtype), wide), axes)


@typed(like.total)
def sum(
    x: Any, /, axis: Axes | None = None, dtype: Any = None, *, keepdims: bool = False
) -> AnyTensor:
    """The sum over `axis`, or over everything. Integers and bools add up in 64 bits."""
    source = node_of(x)
    axes = folded_axes("sum", source, axis)
    dtype = total_dtype(source.dtype, dtype)
    return _shaped(node.cast(_total(source, axes, dtype), dtype), source, axes, keepdims)


@typed(like.total)
def prod(
    x: Any, /, axis: Axes | None = None, dtype: Any = None, *, keepdims: bool = False
) -> AnyTensor:
    """The product over `axis`, or over everything. Integers and bools multiply in 64 bits."""
    source = node_of(x)
    axes = folded_axes("prod", source, axis)
    dtype = total_dtype(source.dtype, dtype)
    return _shaped(node.cast(_total(source, axes, dtype, "prod"), dtype), source, axes, keepdims)


@typed(like.position)
def count_nonzero(x: Any, /, axis: Axes | None = None, *, keepdims: bool = False) -> AnyTensor:
    """How many elements are not zero, over `axis` or in all. NaN counts."""
    truth = node.cast(node_of(x), BOOL)
    axes = folded_axes("count_nonzero", truth, axis)
    return _shaped(_total(truth, axes, I64), truth, axes, keepdims)


def _quantified(name: str, x: Any, axis: Axes | None, keepdims: bool) -> AnyTensor:
    truth = node.cast(node_of(x), BOOL)
    axes = folded_axes(name, truth, axis)
    if 0 in truth.shape:
        shape = tuple(1 if k in axes else size for k, size in enumerate(truth.shape))
        return _shaped(node.broadcast(node_of(name == "all"), shape), truth, axes, keepdims)
    return _extreme("min" if name == "all" else "max", Tensor(truth), axes, keepdims)


@typed(like.quantifier)
def all(x: Any, /, axis: Axes | None = None, *, keepdims: bool = False) -> AnyTensor:
    """Whether no element is zero, over `axis` or in all. It is true of no elements."""
    return _quantified("all", x, axis, keepdims)


@typed(like.quantifier)
def any(x: Any, /, axis: Axes | None = None, *, keepdims: bool = False) -> AnyTensor:
    """Whether some element is not zero, over `axis` or in all."""
    return _quantified("any", x, axis, keepdims)


@typed(like.total)
def mean(
    x: Any, /, axis: Axes | None = None, dtype: Any = None, *, keepdims: bool = False
) -> AnyTensor:
    """The mean over `axis`, or over everything. Integers give float64, and no elements NaN."""
    source = node_of(x)
    axes = folded_axes("mean", source, axis)
    if dtype is None:
        dtype = source.dtype if is_float(source.dtype) else F64
    dtype = as_dtype(dtype)
    total = _total(source, axes, dtype)
    count = math.prod(source.shape[k] for k in axes)
    if is_integer(dtype) and dtype.itemsize < 8:
        # What NumPy's float64 quotient truncates to, in a way that every device can work out.
        whole: AnyTensor = Tensor(node.cast(total, I64))
        result = node_of((whole + (whole < 0) * (count - 1)) // count)
    else:
        total = total if is_float(dtype) else node.cast(total, F64)
        result = node.elementwise("divide", [total, converted(count, total.dtype)], total.dtype)
    return _shaped(node.cast(result, dtype), source, axes, keepdims)


def _extreme(monoid: Monoid, x: Any, axis: Axes | None, keepdims: bool) -> AnyTensor:
    source = node_of(x)
    axes = folded_axes(monoid, source, axis)
    wide = node.cast(source, accumulator(source.dtype))
    return _shaped(node.cast(node.reduce(monoid, wide, axes), source.dtype), source, axes, keepdims)


@typed(like.extreme)
def min(x: Any, /, axis: Axes | None = None, *, keepdims: bool = False) -> AnyTensor:
    """The smallest element over `axis`, or of all. NaN propagates, and -0 is below +0."""
    return _extreme("min", x, axis, keepdims)


@typed(like.extreme)
def max(x: Any, /, axis: Axes | None = None, *, keepdims: bool = False) -> AnyTensor:
    """The largest element over `axis`, or of all. NaN propagates, and -0 is below +0."""
    return _extreme("max", x, axis, keepdims)


def _position(monoid: Monoid, x: Any, axis: Axes | None, keepdims: bool) -> AnyTensor:
    source = node_of(x)
    axes = folded_axes(monoid, source, axis)
    wide = node.cast(source, accumulator(source.dtype))
    if len(axes) == 1:
        return _shaped(node.reduce(monoid, wide, axes), source, axes, keepdims)
    kept = tuple(k for k in range(len(source.shape)) if k not in axes)
    shape = (*(source.shape[k] for k in kept), math.prod(source.shape[k] for k in axes))
    rows = node.reshape(node.transpose(wide, kept + axes), shape)
    return _shaped(node.reduce(monoid, rows, (len(kept),)), source, axes, keepdims)


@typed(like.position)
def argmin(x: Any, /, axis: Axes | None = None, *, keepdims: bool = False) -> AnyTensor:
    """The position of the first NaN, or else of the first smallest element.

    Over several axes, positions count through those axes in row-major order.
    """
    return _position("argmin", x, axis, keepdims)


@typed(like.position)
def argmax(x: Any, /, axis: Axes | None = None, *, keepdims: bool = False) -> AnyTensor:
    """The position of the first NaN, or else of the first largest element.

    Over several axes, positions count through those axes in row-major order.
    """
    return _position("argmax", x, axis, keepdims)
