"""Converts operands (tensors, arrays, Python scalars) to graph nodes, and promotes their dtypes.

A Python scalar is weakly typed, as in NumPy 2: it takes its precision from the other operands. So
is a tensor that stands for one, such as a float argument of a `jit` function.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from gpudsl.base.casting import Array, cast
from gpudsl.base.dtypes import (
    BOOL,
    C128,
    F64,
    I64,
    DType,
    Promotable,
    as_dtype,
    is_complex,
    is_float,
    is_inexact,
    is_integer,
    promote,
)
from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.graph import node
from gpudsl.graph.graph import Shape
from gpudsl.graph.node import HostData, Node
from gpudsl.tensor.arguments import one_of
from gpudsl.tensor.host import element_types, host_array
from gpudsl.tensor.tensor import AnyTensor, Tensor

# If set, it makes the constant for an array of any strides. `build` shares snapshots through it.
SNAPSHOT: ContextVar[Callable[[Array], Node] | None] = ContextVar("snapshot", default=None)


def is_python_number(x: object) -> bool:
    """Whether `x` is a weak scalar. NumPy's float64 is a Python float too, but is not weak."""
    return isinstance(x, int | float | complex) and not isinstance(x, np.generic)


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
        rows = [node_as(row, dtype) for row in x]
        if len(shapes := dict.fromkeys(row.shape for row in rows)) > 1:
            raise InvalidShape(f"the list is ragged: its rows have shapes {list(shapes)}")
        layers = [node.reshape(row, (1, *row.shape)) for row in cast_to_common(rows)]
        return node.concatenate(layers, 0)
    if snapshot := SNAPSHOT.get():
        return snapshot(host_array(x, dtype, copy=False, strided=True))
    return constant_node(host_array(x, dtype, copy=True))


def tensor_of(x: object) -> AnyTensor:
    """`node_of(x)` as a tensor, which is never weak."""
    return Tensor(node_of(x))


def tensor_as(x: object, dtype: object) -> AnyTensor:
    """`node_as(x, dtype)` as a tensor, which is never weak."""
    return Tensor(node_as(x, dtype))


def constant_node(array: Array) -> Node:
    """The constant node for `array`, which is not copied and must never be mutated."""
    if array.ndim:
        return node.leaf(HostData(array))
    if is_complex(array.dtype):  # As two floats, which can be parameters.
        return node.from_parts(node.constant(array.real), node.constant(array.imag))
    return node.constant(array)


def node_as(x: object, dtype: object) -> Node:
    """`node_of(x)` in `dtype`, unless that is None."""
    return node_of(x) if dtype is None else node.cast(node_of(x, dtype), as_dtype(dtype))


def cast_by_rule(name: str, x: Node, dtype: DType, casting: str = "same_kind") -> Node:
    """`x` cast to `dtype`, if NumPy's rule `casting` allows that."""
    source, target = (
        "buifc".index("f" if is_float(each) else each.kind) for each in (x.dtype, dtype)
    )
    allows = dict.fromkeys(("no", "equiv"), x.dtype == dtype)
    allows |= {
        "safe": promote(x.dtype, dtype) == dtype,
        "same_kind": source <= target,
        "unsafe": True,
    }
    if not allows[one_of(f"{name}: casting", casting, list(allows))]:
        raise InvalidArgument(
            f"{name}: {x.dtype} to {dtype} is no {casting!r} cast: convert it first with astype"
        )
    return node.cast(x, dtype)


def cast_to_common(xs: Sequence[Node]) -> list[Node]:
    """`xs` cast to their promoted dtype."""
    dtype = promote(*{x.dtype for x in xs})
    return [node.cast(x, dtype) for x in xs]


def broadcast_node(name: str, x: Node, shape: Shape) -> Node:
    """`x` broadcast to `shape`, or `InvalidShape` if it does not broadcast to exactly that."""
    if node.common_shape(name, [x.shape, shape]) != shape:
        raise InvalidShape(f"{name}: {x.shape} does not broadcast to {shape}")
    return node.broadcast(x, shape)


def operand(x: object) -> Any:
    """`x` as a tensor, unless it is a Python number, which has no dtype yet."""
    return x if isinstance(x, Tensor) or is_python_number(x) else tensor_of(x)


def promotable(x: AnyTensor | complex) -> Promotable:
    """What an operand contributes to type promotion."""
    if isinstance(x, Tensor):
        dtype = x._node.dtype
        return {"f": float, "c": complex}.get(dtype.kind, dtype) if x._weak else dtype
    if isinstance(x, int):
        return BOOL if isinstance(x, bool) else int
    return complex if isinstance(x, complex) else float


def promotables(*xs: AnyTensor | complex) -> tuple[Promotable, ...]:
    """`promotable` of each operand of one operation.

    A weak int tensor, such as a loop counter, does not widen a float. Among integers it stays an
    int64, since its value is unknown and might not fit their dtype.
    """
    types = tuple(map(promotable, xs))
    if not any(isinstance(type_, np.dtype) and is_inexact(type_) for type_ in types):
        return types
    return tuple(
        int if is_weak(x) and type_ is I64 else type_ for x, type_ in zip(xs, types, strict=True)
    )


def fits(value: int, dtype: DType) -> bool:
    """Whether the integer type `dtype` can hold `value`."""
    limits = np.iinfo(dtype)
    return limits.min <= value <= limits.max


def converted(x: AnyTensor | complex, dtype: DType) -> Node:
    """A tensor or a Python number as a node of `dtype`. An int that does not fit is an error."""
    if isinstance(x, Tensor):
        return node.cast(x._node, dtype)
    try:
        wide = C128 if isinstance(x, complex) else dtype if is_integer(dtype) else F64
        value = np.array(x, wide)
    except OverflowError:
        shown = x if abs(x) < 10**40 else "given"
        raise InvalidArgument(f"the Python integer {shown} does not fit {dtype}") from None
    return constant_node(cast(value, dtype))
