"""Matrix and vector products."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

from gpudsl.base.dtypes import BOOL, I64, DType, accumulator, promote
from gpudsl.base.errors import InvalidShape
from gpudsl.graph import node
from gpudsl.graph.freeze import freeze
from gpudsl.graph.graph import Shape
from gpudsl.graph.node import Node, Placeholder
from gpudsl.graph.primitives import Call
from gpudsl.tensor import signatures as like
from gpudsl.tensor.operands import node_of
from gpudsl.tensor.signatures import typed
from gpudsl.tensor.tensor import AnyTensor, Tensor


@lru_cache(maxsize=256)
def _definition(left: Shape, right: Shape, dtype: DType) -> Call:
    """`(..., M, K) @ (..., K, N)`, with equal batch axes, as the sum of products that it is."""
    sources = Placeholder(left, dtype), Placeholder(right, dtype)
    a = node.reshape(node.leaf(sources[0]), (*left, 1))
    b = node.reshape(node.leaf(sources[1]), (*right[:-2], 1, *right[-2:]))
    total = node.reduce("sum", node.elementwise("multiply", [a, b], dtype), (len(left) - 1,))
    result = node.reshape(total, (*left[:-1], right[-1]))
    return Call("matmul", freeze([result], lift_floats=False, first=sources).graph)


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
    call = Node(_definition(a.shape, b.shape, wide), (a, b), (*a.shape[:-1], b.shape[-1]), wide)
    return node.reshape(node.cast(call, dtype), shape)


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
