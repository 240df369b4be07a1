"""NumPy's `diagonal`, `diag` and `trace`."""

from __future__ import annotations

from typing import Any, SupportsIndex

from gpudsl.base.dtypes import BOOL
from gpudsl.base.errors import InvalidShape
from gpudsl.graph import node
from gpudsl.graph.node import Node
from gpudsl.tensor import axes
from gpudsl.tensor import signatures as like
from gpudsl.tensor.arguments import axes_of, check_no_out, integer
from gpudsl.tensor.creation import eye
from gpudsl.tensor.operands import node_of
from gpudsl.tensor.signatures import typed
from gpudsl.tensor.tensor import AnyTensor, Tensor


def _diagonal(name: str, x: Node, offset: Any, axis1: Any, axis2: Any) -> AnyTensor:
    if (rank := len(x.shape)) < 2:
        raise InvalidShape(f"{name}: needs two axes or more, not shape {x.shape}")
    k, (rows, columns) = integer(f"{name}: the offset", offset), axes_of(name, (axis1, axis2), rank)
    first, later = sorted((rows, columns))
    elements = axes.diagonal(x, first, later, k if rows < columns else -k)
    return Tensor(axes.move_axis(elements, first, rank - 2))


@typed(like.diagonal)
def diagonal(
    a: Any, offset: SupportsIndex = 0, axis1: SupportsIndex = 0, axis2: SupportsIndex = 1
) -> AnyTensor:
    """The elements at `i` on `axis1` and `i + offset` on `axis2`, along a new last axis."""
    return _diagonal("diagonal", node_of(a), offset, axis1, axis2)


@typed(like.trace)
def trace(
    a: Any,
    offset: SupportsIndex = 0,
    axis1: SupportsIndex = 0,
    axis2: SupportsIndex = 1,
    dtype: Any = None,
    out: None = None,
) -> AnyTensor:
    """The `sum` of `diagonal(a, offset, axis1, axis2)`."""
    check_no_out("trace", out)
    return _diagonal("trace", node_of(a), offset, axis1, axis2).sum(-1, dtype)


@typed(like.diag)
def diag(v: Any, k: SupportsIndex = 0) -> AnyTensor:
    """The square matrix with the vector `v` on diagonal `k`, or that diagonal of the matrix `v`."""
    x, offset = node_of(v), integer("diag: k", k)
    if len(x.shape) == 2:
        return _diagonal("diag", x, offset, 0, 1)
    if len(x.shape) != 1:
        raise InvalidShape(f"diag: takes a vector or a matrix, not shape {x.shape}")
    padded = node.concatenate([x, node.full(0, (abs(offset),), x.dtype)], 0)
    (size,) = padded.shape
    lines = node.reshape(padded, (size, 1)) if offset > 0 else padded
    return Tensor(node.apply("where", node_of(eye(size, k=offset, dtype=BOOL)), lines, 0))
