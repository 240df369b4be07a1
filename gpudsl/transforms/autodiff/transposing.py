"""Transposes a linear function, given as the nodes that lead from some leaves to its results.

dy = dx * c      ->      dx_bar += dy_bar * c
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from gpudsl.base.dtypes import BOOL
from gpudsl.base.location import BLAMED
from gpudsl.graph import node
from gpudsl.graph import primitives as p
from gpudsl.graph.graph import Graph, TensorType
from gpudsl.graph.node import Node, line_of
from gpudsl.transforms.autodiff.cotangents import Sum
from gpudsl.transforms.autodiff.transposes import TRANSPOSES
from gpudsl.transforms.ops.markers import zeros_like
from gpudsl.transforms.replay import blaming

Tangents: TypeAlias = Sequence[Node | None]


@dataclass(frozen=True, eq=False)
class Opaque(p.TraceOp):
    """A linear function of which only the transpose is known, as for a loop.

    `pull_back` takes the cotangent of each result, and adds to the sums of the operands.
    """

    pull_back: Callable[[Tangents, Sequence[Sum]], None]

    def decomposition(self, operands: tuple[TensorType, ...]) -> Graph:
        raise AssertionError("a tangent of reverse mode is never computed")

    def of(self, tangents: Sequence[Node], types: Sequence[TensorType]) -> list[Node]:
        """Its results, of these `types`."""
        return node.results_of(Node(self, tuple(tangents), (len(types),), BOOL), types)


def transpose(
    results: Tangents, cotangents: Tangents, leaves: Mapping[Node, Node | None]
) -> list[Node]:
    """The cotangent of each of `leaves`, added to the value that it has there."""
    order = _linear_nodes([x for x in results if x is not None], leaves)
    sums = {x: Sum(x.shape, x.dtype) for x in (*leaves, *order)}
    several: dict[Node, list[Node | None]] = {}
    for x, cotangent in (*leaves.items(), *zip(results, cotangents, strict=True)):
        if x in sums:
            sums[x].add(cotangent)
    with blaming(None):
        for x in reversed(order):
            BLAMED.set(line_of(x.where))
            given, operands = sums.pop(x), [sums.get(y) for y in x.operands]
            if isinstance(x.op, p.Result):
                (owner,) = x.operands
                several.setdefault(owner, [None] * owner.shape[0])[x.op.index] = given.pop()
            elif isinstance(x.op, Opaque):
                if any(several[x]):
                    spare = (Sum(y.shape, y.dtype) for y in x.operands)
                    x.op.pull_back(
                        several[x], [a or b for a, b in zip(operands, spare, strict=True)]
                    )
            elif 0 not in x.shape and (given.dense or given.parts or given.updates):
                TRANSPOSES[type(x.op)](x, given, operands)
    return [sums[x].pop() or zeros_like(x) for x in leaves]


def _linear_nodes(results: Sequence[Node], leaves: Mapping[Node, object]) -> list[Node]:
    """The nodes between `leaves` and `results`, oldest first."""
    since = min((x.serial for x in leaves), default=math.inf)
    found, stack = set(results), list(results)
    while stack:
        new = [x for x in stack.pop().operands if x.serial > since and x not in found]
        found.update(new)
        stack += new
    linear, order = set(leaves), []
    for x in sorted(found, key=lambda x: x.serial):
        if not linear.isdisjoint(x.operands):
            linear.add(x)
            order.append(x)
    return order
