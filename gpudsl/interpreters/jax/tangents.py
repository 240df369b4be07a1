"""The derivative of one step as a graph, taken from the rules of `gpudsl.grad`."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from gpudsl.base.dtypes import DType
from gpudsl.graph import node
from gpudsl.graph.freeze import Frozen, freeze
from gpudsl.graph.graph import Graph, Operation, Shape, TensorType
from gpudsl.graph.node import Node, Placeholder
from gpudsl.graph.primitives import Constant
from gpudsl.transforms.autodiff.linearising import Dual, tangent_placeholder
from gpudsl.transforms.autodiff.rules import FORWARD
from gpudsl.transforms.ops.markers import CustomVJP
from gpudsl.transforms.replay import closure, enclosed, placeholder


class Operand(NamedTuple):
    """An operand's type, the constant that all its elements are if any, and if it has a tangent."""

    shape: Shape
    dtype: DType
    constant: Constant | None
    varies: bool


@lru_cache(maxsize=1024)
def tangent_graph(op: Operation, kind: TensorType, operands: tuple[Operand, ...]) -> Graph | None:
    """The tangent of a step of type `kind`, or None if it is zero.

    The inputs are the step's result, its operands, and the tangents of those that vary. The
    tangent of a half float is a float32.
    """
    body, _ = closure(lambda *xs: [Node(op, xs, *kind)], operands)
    since = node.next_serial()
    arguments = list(map(placeholder, operands))
    duals = [
        Dual(
            node.broadcast(Node(x.constant, (), (), x.dtype), x.shape) if x.constant else argument,
            tangent_placeholder(x) if x.varies else None,
        )
        for x, argument in zip(operands, arguments, strict=True)
    ]
    ((result, tangent),) = FORWARD.linearise(body, duals, 1)
    if tangent is None:
        return None
    inputs = [result, *arguments, *(x.tangent for x in duals if x.tangent)]
    return enclosed([node.broadcast(tangent, result.shape)], inputs, since).body.graph


def backward_graph(op: CustomVJP, operands: Sequence[TensorType]) -> Frozen:
    """The cotangents of the arguments of `op`, by the user's rule.

    The first inputs are the operands, the results and their cotangents. Any others are constants.
    """
    results = op.body.output_types
    groups = [[Placeholder(*x) for x in types] for types in (operands, results, results)]
    found = op.backward(*(list(map(node.leaf, group)) for group in groups))
    first = [source for group in groups for source in group]
    return freeze(found, lift_floats=False, first=first, decompose=False)
