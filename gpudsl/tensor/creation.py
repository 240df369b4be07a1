"""Constant tensors, triangles and grids. They are graph nodes, with no host array behind them."""

from __future__ import annotations

from typing import Any, Literal, SupportsIndex

from gpudsl.base.dtypes import F64, as_dtype
from gpudsl.base.errors import InvalidShape
from gpudsl.graph import node
from gpudsl.graph.graph import Shape
from gpudsl.graph.node import Node
from gpudsl.tensor import signatures as like
from gpudsl.tensor.arguments import ShapeLike, check_device, integer, one_of, shape_of
from gpudsl.tensor.operands import broadcast_node, node_as, node_of
from gpudsl.tensor.signatures import typed
from gpudsl.tensor.tensor import AnyTensor, Tensor


def _full(name: str, shape: ShapeLike, value: Any, dtype: Any, device: object) -> AnyTensor:
    check_device(name, device)
    return Tensor(broadcast_node(name, node_as(value, dtype), shape_of(name, shape)))


def _like(name: str, x: Any, value: Any, dtype: Any, device: object) -> AnyTensor:
    model = node_of(x)
    return _full(name, model.shape, value, model.dtype if dtype is None else dtype, device)


@typed(like.full)
def full(shape: ShapeLike, fill_value: Any, dtype: Any = None, *, device: Any = None) -> AnyTensor:
    """`fill_value`, a number or a tensor, broadcast to `shape`. Its dtype is the default."""
    return _full("full", shape, fill_value, dtype, device)


@typed(like.zeros)
def zeros(shape: ShapeLike, dtype: Any = None, *, device: Any = None) -> AnyTensor:
    """Zeros, of float64 by default."""
    return _full("zeros", shape, 0.0, dtype, device)


@typed(like.zeros)
def ones(shape: ShapeLike, dtype: Any = None, *, device: Any = None) -> AnyTensor:
    """Ones, of float64 by default."""
    return _full("ones", shape, 1.0, dtype, device)


@typed(like.zeros)
def empty(shape: ShapeLike, dtype: Any = None, *, device: Any = None) -> AnyTensor:
    """The same as `zeros`, since every interpreter must give the same values."""
    return _full("empty", shape, 0.0, dtype, device)


@typed(like.full_like)
def full_like(x: Any, /, fill_value: Any, dtype: Any = None, *, device: Any = None) -> AnyTensor:
    """`fill_value` in the shape of `x`, and by default in its dtype."""
    return _like("full_like", x, fill_value, dtype, device)


@typed(like.zeros_like)
def zeros_like(x: Any, /, dtype: Any = None, *, device: Any = None) -> AnyTensor:
    """Zeros in the shape of `x`, and by default in its dtype."""
    return _like("zeros_like", x, 0, dtype, device)


@typed(like.zeros_like)
def ones_like(x: Any, /, dtype: Any = None, *, device: Any = None) -> AnyTensor:
    """Ones in the shape of `x`, and by default in its dtype."""
    return _like("ones_like", x, 1, dtype, device)


@typed(like.zeros_like)
def empty_like(x: Any, /, dtype: Any = None, *, device: Any = None) -> AnyTensor:
    """The same as `zeros_like`."""
    return _like("empty_like", x, 0, dtype, device)


def _diagonals(name: str, shape: Shape, k: SupportsIndex) -> tuple[AnyTensor, AnyTensor]:
    """The column indices of a matrix, and per row the column that is on diagonal `k`."""
    rows, columns = shape
    offset = min(max(integer(f"{name}: k", k), -rows), columns)
    return Tensor(node.iota(columns)), Tensor(node.reshape(node.iota(rows), (rows, 1))) + offset


@typed(like.eye)
def eye(
    n_rows: SupportsIndex,
    n_cols: SupportsIndex | None = None,
    /,
    k: SupportsIndex = 0,
    dtype: Any = None,
    *,
    device: Any = None,
) -> AnyTensor:
    """A matrix with ones on diagonal `k`, which is above the main one if positive."""
    check_device("eye", device)
    shape = shape_of("eye", (n_rows, n_rows if n_cols is None else n_cols))
    column, diagonal = _diagonals("eye", shape, k)
    return Tensor(node.cast(node_of(column == diagonal), as_dtype(F64 if dtype is None else dtype)))


def _triangle(name: Literal["tril", "triu"], x: Node, k: SupportsIndex) -> AnyTensor:
    if len(x.shape) < 2:
        raise InvalidShape(f"{name}: needs two axes or more, not shape {x.shape}")
    column, diagonal = _diagonals(name, x.shape[-2:], k)
    kept = node_of(column <= diagonal if name == "tril" else column >= diagonal)
    return Tensor(node.elementwise("where", [kept, x, node_of(0, x.dtype)], x.dtype))


@typed(like.tril)
def tril(x: Any, /, k: SupportsIndex = 0) -> AnyTensor:
    """`x` with zeros above diagonal `k` of its last two axes."""
    return _triangle("tril", node_of(x), k)


@typed(like.tril)
def triu(x: Any, /, k: SupportsIndex = 0) -> AnyTensor:
    """`x` with zeros below diagonal `k` of its last two axes."""
    return _triangle("triu", node_of(x), k)


@typed(like.meshgrid)
def meshgrid(
    *arrays: Any, indexing: Literal["xy", "ij"] = "xy", sparse: bool = False
) -> list[AnyTensor]:
    """Coordinate grids, with each vector along its own axis. "xy" swaps the first two axes.

    With `sparse`, the other axes have length 1.
    """
    vectors = [node_of(x) for x in arrays]
    axes = list(range(len(vectors)))
    if one_of("meshgrid: indexing", indexing, ("xy", "ij")) == "xy":
        axes[:2] = axes[:2][::-1]
    lines = [
        node.reshape(x, tuple(Tensor(x).size if k == axis else 1 for k in range(len(axes))))
        for x, axis in zip(vectors, axes, strict=True)
    ]
    shape = node.common_shape("meshgrid", [x.shape for x in lines])
    return [Tensor(x if sparse else node.broadcast(x, shape)) for x in lines]
