"""Turns what users pass as operands (tensors, arrays, Python scalars) into graph nodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpudsl.base.casting import Array, cast
from gpudsl.base.dtypes import BOOL, I64, DType, Promotable, as_dtype, is_float, is_integer, promote
from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.graph import node
from gpudsl.graph.graph import Shape
from gpudsl.graph.node import HostData, Node
from gpudsl.tensor.host import element_types, host_array
from gpudsl.tensor.tensor import AnyTensor, Tensor


def is_python_number(x: object) -> bool:
    """Whether `x` is a weak scalar. NumPy's float64 is a Python float too, but is not weak."""
    return isinstance(x, int | float) and not isinstance(x, np.generic)


def is_weak(x: object) -> bool:
    """Whether `x` takes its precision from the other operands."""
    return x._weak if isinstance(x, Tensor) else is_python_number(x)


def node_of(x: object, dtype: object = None) -> Node:
    """The node of a tensor, or a constant holding a snapshot of host data.

    Lists that hold tensors are stacked. `dtype` is for what is not yet a tensor.
    """
    if isinstance(x, Tensor):
        return x._node
    if isinstance(x, list | tuple) and any(issubclass(kind, Tensor) for kind in element_types(x)):
        rows = [node_as(each, dtype) for each in x]
        if len(shapes := dict.fromkeys(row.shape for row in rows)) > 1:
            raise InvalidShape(f"the list is ragged: its rows have shapes {list(shapes)}")
        return node.concatenate([node.reshape(row, (1, *row.shape)) for row in alike(rows)], 0)
    return holding(host_array(x, dtype, copy=True))


def holding(array: Array) -> Node:
    """The constant for an array that nobody will change."""
    return node.leaf(HostData(array)) if array.ndim else node.constant(array)


def node_as(x: object, dtype: object) -> Node:
    """`node_of(x)` in `dtype`, unless that is None."""
    return node_of(x) if dtype is None else node.cast(node_of(x, dtype), as_dtype(dtype))


def alike(xs: Sequence[Node]) -> list[Node]:
    """`xs` in their common dtype."""
    dtype = promote(*{x.dtype for x in xs})
    return [node.cast(x, dtype) for x in xs]


def spread(name: str, x: Node, shape: Shape) -> Node:
    """`x` repeated to `shape`, which it must broadcast to."""
    if node.common_shape(name, [x.shape, shape]) != shape:
        raise InvalidShape(f"{name}: {x.shape} does not broadcast to {shape}")
    return node.broadcast(x, shape)


def operand(x: object) -> Any:
    """`x` as a tensor, unless it is a Python number, which has no dtype yet."""
    return x if isinstance(x, Tensor) or is_python_number(x) else Tensor(node_of(x))


def promotable(x: AnyTensor | float) -> Promotable:
    """What an operand contributes to type promotion."""
    if isinstance(x, Tensor):
        return float if x._weak and is_float(x._node.dtype) else x._node.dtype
    return BOOL if isinstance(x, bool) else int if isinstance(x, int) else float


def promotables(*xs: AnyTensor | float) -> tuple[Promotable, ...]:
    """The same for operands that meet. A weak int tensor, like a loop's counter, widens no float.

    Beside integers it stays an int64, since nobody knows yet whether it would fit their type.
    """
    found = tuple(map(promotable, xs))
    if not any(isinstance(each, np.dtype) and is_float(each) for each in found):
        return found
    return tuple(
        int if is_weak(x) and each is I64 else each for x, each in zip(xs, found, strict=True)
    )


def fits(value: int, dtype: DType) -> bool:
    """Whether the integer type `dtype` can hold `value`."""
    limits = np.iinfo(dtype)
    return limits.min <= value <= limits.max


def converted(x: AnyTensor | float, dtype: DType) -> Node:
    """An operand in the dtype that promotion chose."""
    if isinstance(x, Tensor):
        return node.cast(x._node, dtype)
    try:
        value = np.array(x, dtype if is_integer(dtype) else np.float64)
    except OverflowError:
        shown = x if abs(x) < 10**40 else "given"
        raise InvalidArgument(f"the Python integer {shown} does not fit {dtype}") from None
    return node.constant(cast(value, dtype))
