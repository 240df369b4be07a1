"""Operations that compute what their bodies do, and tell the transformations something more."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, TypeAlias

from gpudsl.graph import node
from gpudsl.graph.freeze import define
from gpudsl.graph.graph import Graph, TensorType
from gpudsl.graph.node import Node, Placeholder
from gpudsl.graph.primitives import Region, TraceOp
from gpudsl.tensor.tensor import AnyTensor, Tensor

# From a region's inputs, its outputs and their cotangents, to a cotangent for each argument.
Backward: TypeAlias = Callable[[Sequence[Node], Sequence[Node], Sequence[Node]], list[Node]]


@dataclass(frozen=True)
class Layer(TraceOp):
    """A function of the library whose decomposition would mislead `grad`, with its own derivative.

    It works along `axes`, which are negative, and treats all other axes alike. Each operand has
    the rank of the first and broadcasts to it, or has rank 0.

    Attributes:
        value: Takes the operands as tensors, and then `axes` by name if there are any.
        tangent: Takes the result, the operands, their tangents and `axes` likewise, and is linear
            in the tangents. None if no derivative passes.
    """

    value: Callable[..., AnyTensor]
    tangent: Callable[..., AnyTensor] | None
    axes: tuple[int, ...] | None = None

    def decomposition(self, operands: tuple[TensorType, ...]) -> Graph:
        return _decomposition(self, operands)

    def apply(self, f: Callable[..., AnyTensor], *xs: Node) -> Node:
        """`value` or `tangent`, on nodes."""
        options: Any = {} if self.axes is None else {"axes": self.axes}
        return f(*map(Tensor, xs), **options)._node

    def of(self, *operands: Node) -> Node:
        """The layer's result."""
        (result,) = self.decomposition(tuple([(x.shape, x.dtype) for x in operands])).output_types
        return Node(self, operands, *result)


@lru_cache(maxsize=1024)
def _decomposition(layer: Layer, types: tuple[TensorType, ...]) -> Graph:
    return define(lambda *xs: [layer.apply(layer.value, *xs)], *(Placeholder(*x) for x in types))


def _identity(x: AnyTensor) -> AnyTensor:
    return x


STOP_GRADIENT = Layer(_identity, None)


@dataclass(frozen=True)
class Anchor(TraceOp):
    """Its first operand. The others are results of steps that may fail, and so must be kept."""

    def decomposition(self, operands: tuple[TensorType, ...]) -> Graph:
        return define(lambda x: [x], Placeholder(*operands[0]))


def anchored(x: Node, checks: Sequence[Node]) -> Node:
    """`x`, which cannot be had unless `checks` pass."""
    return Node(Anchor(), (x, *checks), x.shape, x.dtype) if checks else x


@dataclass(frozen=True)
class Checkpoint(Region):
    """Reverse mode keeps only its operands, and runs it again."""

    keeps_order: ClassVar[bool] = True


@dataclass(frozen=True)
class CustomVJP(Region):
    """`backward` gives the cotangents of its first `arguments` operands."""

    backward: Backward
    arguments: int


def zeros_like(x: Any) -> Node:
    """Zeros with the shape and dtype of `x`."""
    return node.full(0, x.shape, x.dtype)
