"""Matrix and vector products."""

from __future__ import annotations

import math
from typing import Any

from gpudsl.base.dtypes import BOOL, I64, accumulator, promote
from gpudsl.base.errors import InvalidShape
from gpudsl.graph import composites, node
from gpudsl.graph.node import Node
from gpudsl.tensor import signatures as like
from gpudsl.tensor.operands import node_of
from gpudsl.tensor.signatures import typed
from gpudsl.tensor.tensor import AnyTensor, Tensor


def _product(name: str, a: Node, b: Node) -> Node:
    given = f"{a.shape} @ {b.shape}"
    if not a.shape or not b.shape:
        raise InvalidShape(f"{name}: an operand has no axes, {given}: use * for scalars")
    inner = a.shape[-1]
    if inner != b.shape[max(-2, -len(b.shape))]:
        raise InvalidShape(f"{name}: inner sizes differ, {given}")
    batch = node.common_shape(f"{name} {given}, batch axes", [a.shape[:-2], b.shape[:-2]])
    rows, columns = a.shape[-2:-1], b.shape[-1:] if len(b.shape) > 1 else ()
    shape = (*batch, *rows, *columns)

    dtype = promote(a.dtype, b.dtype)
    wide = I64 if dtype == BOOL else accumulator(dtype)
    a, b = (node.cast(node.cast(each, dtype), wide) for each in (a, b))
    if len(b.shape) <= 2:  # With one right operand for all of them, the batch is just more rows.
        a = node.reshape(a, (math.prod(a.shape[:-1]), inner))
        b = node.reshape(b, (inner, math.prod(columns)))
    else:
        a = node.broadcast(a, (*batch, math.prod(rows), inner))
        b = node.broadcast(b, (*batch, *b.shape[-2:]))
    (product,) = composites.call("matmul", a, b)
    return node.reshape(node.cast(product, dtype), shape)


@typed(like.matmul)
def matmul(x1: Any, x2: Any, /) -> AnyTensor:
    """`x1 @ x2`. Leading axes broadcast, and a vector counts as a row or a column."""
    return Tensor(_product("matmul", node_of(x1), node_of(x2)))


@typed(like.dot)
def dot(x1: Any, x2: Any, /) -> AnyTensor:
    """NumPy's `dot`: sums over the last axis of `x1` and the last but one (or only) of `x2`."""
    a, b = node_of(x1), node_of(x2)
    if not a.shape or not b.shape:
        return Tensor(a) * Tensor(b)
    rank = len(b.shape)
    if rank <= 2 or a.shape[-1] != b.shape[-2]:
        return Tensor(_product("dot", a, b))
    moved = node.transpose(b, (rank - 2, *range(rank - 2), rank - 1))
    columns = node.reshape(moved, (moved.shape[0], math.prod(moved.shape[1:])))
    return Tensor(node.reshape(_product("dot", a, columns), a.shape[:-1] + moved.shape[1:]))
