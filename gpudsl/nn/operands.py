"""The dtypes that layers compute in, and their optional parameters."""

from __future__ import annotations

from typing import Any, TypeVar, TypeVarTuple

import numpy as np

from gpudsl.base.dtypes import DType, accumulator, promote
from gpudsl.graph import node
from gpudsl.graph.scalar_ops import signature
from gpudsl.tensor.operands import broadcast_node, node_as, node_of
from gpudsl.tensor.tensor import AnyTensor, Tensor

F = TypeVar("F", bound=np.floating[Any])
Dims = TypeVarTuple("Dims")


def floats(*xs: object) -> tuple[list[Any], DType]:
    """The tensors cast to the dtype to compute in, and the dtype of the result."""
    nodes = list(map(node_of, xs))
    node.check_real("a layer", *nodes)
    dtype = signature("exp", (promote(*(x.dtype for x in nodes)),))[-1]
    return [Tensor(node.cast(x, accumulator(dtype))) for x in nodes], dtype


def parameter_of(what: str, value: object, x: AnyTensor) -> AnyTensor:
    """`value` in the dtype of `x`, which it must broadcast to."""
    parameter = node_as(value, x.dtype)
    broadcast_node(what, parameter, x.shape)
    return Tensor(parameter)
