"""Sorting, top-k and binary search."""

from __future__ import annotations

import math
from typing import Any, Generic, Literal, NamedTuple, SupportsIndex, TypeVar

import numpy as np

from gpudsl.base.dtypes import F32, F64, I64, U64, is_complex, is_float, is_integer, promote
from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.graph import composites, node
from gpudsl.tensor import elementwise
from gpudsl.tensor import signatures as like
from gpudsl.tensor.arguments import axis_of, flag, integer, one_of
from gpudsl.tensor.axes import resolve_axis
from gpudsl.tensor.operands import node_of, operand, tensor_of
from gpudsl.tensor.signatures import typed
from gpudsl.tensor.tensor import AnyTensor, Tensor

D = TypeVar("D", bound=np.generic)

_MOST_COMPARED = 64  # With more elements to look among, a binary search is quicker.


def _check_kind(name: str, kind: str | None) -> None:
    if kind is not None:
        one_of(f"{name}: kind", kind, ("stable", "quicksort", "mergesort", "heapsort"))


@typed(like.argsort)
def argsort(
    x: Any,
    /,
    axis: SupportsIndex | None = -1,
    kind: str | None = None,
    *,
    descending: bool = False,
    stable: bool = True,
) -> AnyTensor:
    """The positions that sort `axis`, or the flattened tensor.

    Complex numbers go by their real parts, and then their imaginary ones.
    In both directions NaN comes last and ties keep their order, whatever `kind` and `stable` say.
    """
    _check_kind("argsort", kind)
    return Tensor(composites.sorting_order(*resolve_axis("argsort", node_of(x), axis), descending))


@typed(like.sort)
def sort(
    x: Any,
    /,
    axis: SupportsIndex | None = -1,
    kind: str | None = None,
    *,
    descending: bool = False,
    stable: bool = True,
) -> AnyTensor:
    """`x` in the order that `argsort` gives. -0 and +0 are a tie."""
    _check_kind("sort", kind)
    source, axis = resolve_axis("sort", node_of(x), axis)
    return Tensor(composites.call("sort", source, axis=axis, descending=bool(descending))[0])


class TopK(NamedTuple, Generic[D]):
    """The result of `top_k`."""

    values: Tensor[D, *tuple[Any, ...]]
    indices: Tensor[np.int64, *tuple[Any, ...]]


@typed(like.top_k)
def top_k(x: Any, k: SupportsIndex, /, axis: SupportsIndex = -1) -> TopK[Any]:
    """The `k` largest elements along `axis`, largest first, and their positions.

    As in `argmax`, NaN counts as largest and a tie goes to the lowest position.
    """
    source, count = node_of(x), integer("top_k: k", k)
    axis = axis_of("top_k", axis, len(source.shape))
    length = source.shape[axis]
    if not 0 <= count <= length:
        raise InvalidShape(f"top_k: k is {count}, and axis {axis} has length {length}")
    values, positions = composites.call("top_k", source, k=count, axis=axis)
    return TopK(Tensor(values), Tensor(positions))


def _less(a: AnyTensor, b: AnyTensor) -> AnyTensor:
    """`a < b`, without the float64 that a wide integer and a narrow float would promote to."""
    dtypes = a.dtype, b.dtype
    if F64 in dtypes or promote(*dtypes) != F64 or not any(map(is_float, dtypes)):
        return a < b
    left, right, int_dtype = a.astype(F32), b.astype(F32), U64 if U64 in dtypes else I64
    return elementwise.where(left == right, a.astype(int_dtype) < b.astype(int_dtype), left < right)


def _precedes(a: AnyTensor, b: AnyTensor) -> AnyTensor:
    """`a < b` in the order of a sort."""
    if is_complex(a.dtype) or is_complex(b.dtype):
        first, second = (elementwise.where(z != z, math.nan, z.real) for z in (a, b))
        return _precedes(first, second) | ~_precedes(second, first) & _precedes(a.imag, b.imag)
    return _less(a, b) | ((b != b) & (a == a)) if is_float(b.dtype) else _less(a, b)


@typed(like.searchsorted)
def searchsorted(
    x1: Any, x2: Any, /, side: Literal["left", "right"] = "left", sorter: Any = None
) -> AnyTensor:
    """Where each element of `x2` would go in the ascending vector `x1`, in which NaN is last.

    `side` says on which side of equal elements. If `x1` is not sorted, `sorter` is its `argsort`.
    """
    is_left = one_of("searchsorted: side", side, ("left", "right")) == "left"
    table, keys = node_of(x1), tensor_of(x2)
    if len(table.shape) != 1:
        raise InvalidShape(f"searchsorted: searches a vector, not shape {table.shape}")
    (size,) = table.shape
    if sorter is not None:
        order = node_of(sorter)
        if order.shape != table.shape:
            raise InvalidShape(f"searchsorted: sorter has shape {order.shape}, not {table.shape}")
        if size and not is_integer(order.dtype):
            raise InvalidArgument(f"searchsorted: sorter must hold integers, not {order.dtype}")
        table = node.gather(table, node.check_index(order, 0, size), 0) if size else table
    # The answer is within `size` of `low`. Every key takes the same steps, so there is no branch.
    low: AnyTensor = Tensor(node_of(0, I64))
    while size:
        step = (size + 1) // 2
        probe: AnyTensor = Tensor(node.gather(table, node_of(low + (step - 1)), 0))
        is_past = _precedes(probe, keys) if is_left else ~_precedes(keys, probe)
        low, size = elementwise.where(is_past, low + step, low), size - step
    return Tensor(node.broadcast(node_of(low), keys.shape))


@typed(like.isin)
def isin(x1: Any, x2: Any, /, *, invert: bool = False) -> AnyTensor:
    """Whether each element of `x1` equals one of `x2`, or with `invert` none. NaN equals none."""
    keys, known = operand(x1), operand(x2)
    if not all(isinstance(x, Tensor) and x.shape for x in (keys, known)):
        found = elementwise.equal(keys, known)
        found = found.any() if getattr(known, "shape", ()) else found
    elif known.size <= _MOST_COMPARED:
        found = (keys[..., None] == known.ravel()).any(-1)
    else:
        table = sort(known, axis=None)
        found = Tensor(node.gather(table._node, searchsorted(table, keys)._node, 0)) == keys
    return ~found if flag("isin: invert", invert) else found
