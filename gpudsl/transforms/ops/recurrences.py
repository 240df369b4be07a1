"""The first-order linear recurrence, from which come the derivatives of scans and products."""

import math
from dataclasses import dataclass
from functools import lru_cache

from gpudsl.graph import node
from gpudsl.graph.freeze import define
from gpudsl.graph.graph import Graph, TensorType
from gpudsl.graph.node import Node, Placeholder, apply
from gpudsl.graph.primitives import TraceOp
from gpudsl.passes import tree_reduction
from gpudsl.passes.tree_reduction import Values
from gpudsl.tensor.axes import replace_axis, slice_axis
from gpudsl.transforms.ops.products import times

_FAN_IN = 4


@dataclass(frozen=True)
class Recurrence(TraceOp):
    """Of `a` and `b`: along `axis`, `y[0] = b[0]` and `y[i] = a[i] * y[i - 1] + b[i]`."""

    axis: int

    def decomposition(self, operands: tuple[TensorType, ...]) -> Graph:
        return _decomposition(self.axis, operands)


def recurrence(a: Node, b: Node, axis: int) -> Node:
    """The `Recurrence` of two tensors of one shape."""
    return Node(Recurrence(axis), (a, b), b.shape, b.dtype)


def shifted(x: Node, axis: int, first: float) -> Node:
    """`x[i - 1]` at each `i` along `axis`, after the value `first`."""
    edge = node.full(first, replace_axis(x.shape, axis, min(x.shape[axis], 1)), x.dtype)
    return node.concatenate([edge, slice_axis(x, axis, slice(-1))], axis)


@lru_cache(maxsize=128)
def _decomposition(axis: int, types: tuple[TensorType, ...]) -> Graph:
    def compose(first: Values, then: Values) -> Values:
        return times(first[0], then[0]), apply("add", times(first[1], then[0]), then[1])

    def solve(a: Node, b: Node) -> list[Node]:
        shape = math.prod(b.shape[:axis]), b.shape[axis], math.prod(b.shape[axis + 1 :])
        pairs = node.reshape(a, shape), node.reshape(b, shape)
        return [node.reshape(tree_reduction.scan(compose, pairs, _FAN_IN)[1], b.shape)]

    return define(solve, *(Placeholder(*x) for x in types))
