"""`take` and `take_along_axis`: gathers along one axis."""

from __future__ import annotations

from typing import Any, SupportsIndex, TypeVar, overload

import numpy as np

from gpudsl.base.errors import InvalidShape
from gpudsl.graph import node
from gpudsl.tensor.axes import flat, resolve_axis
from gpudsl.tensor.indexing import check_indices, flat_positions, gather_checked, index_array
from gpudsl.tensor.operands import node_of
from gpudsl.tensor.tensor import AnyTensor, Tensor

D = TypeVar("D", bound=np.generic)


@overload
def take(
    x: Tensor[D, *tuple[Any, ...]], indices: object, /, axis: SupportsIndex | None = None
) -> Tensor[D, *tuple[Any, ...]]: ...
@overload
def take(x: object, indices: object, /, axis: SupportsIndex | None = None) -> AnyTensor: ...
def take(x: Any, indices: Any, /, axis: SupportsIndex | None = None) -> AnyTensor:
    """`x` at `indices` along `axis`, or of `x` flattened. The axes of `indices` replace `axis`."""
    source, axis = resolve_axis("take", node_of(x), axis)
    positions = check_indices(index_array(indices), axis, source.shape[axis])
    return Tensor(gather_checked(source, positions, axis))


@overload
def take_along_axis(
    x: Tensor[D, *tuple[Any, ...]], indices: object, /, axis: SupportsIndex | None = -1
) -> Tensor[D, *tuple[Any, ...]]: ...
@overload
def take_along_axis(
    x: object, indices: object, /, axis: SupportsIndex | None = -1
) -> AnyTensor: ...
def take_along_axis(x: Any, indices: Any, /, axis: SupportsIndex | None = -1) -> AnyTensor:
    """Indexes each 1-D slice of `x` along `axis` with the matching slice of `indices`.

    `indices` has the rank of `x`, and the two broadcast on the other axes. None flattens `x`.
    """
    source, axis = resolve_axis("take_along_axis", node_of(x), axis)
    given, shape = index_array(indices), source.shape
    if len(given.shape) != len(shape) or any(
        k != axis and a != b and 1 not in (a, b)
        for k, (a, b) in enumerate(zip(shape, given.shape, strict=True))
    ):
        raise InvalidShape(
            f"take_along_axis: indices of shape {given.shape} must have the rank of {shape}, "
            f"and broadcast with it on every axis but {axis}"
        )
    positions = {
        k: node.reshape(node.iota(size), (size,) + (1,) * (len(shape) - 1 - k))
        for k, size in enumerate(shape)
        if k != axis and size != 1
    }
    positions[axis] = check_indices(given, axis, shape[axis])
    return Tensor(gather_checked(flat(source), flat_positions(shape, positions), 0))
