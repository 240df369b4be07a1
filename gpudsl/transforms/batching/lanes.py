"""Replays a graph for all lanes at once. A value that is the same in every lane stays as it is."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

from gpudsl.base.dtypes import BOOL, DType
from gpudsl.graph import node
from gpudsl.graph.graph import Shape, may_fail
from gpudsl.graph.node import Node, apply
from gpudsl.graph.primitives import Call
from gpudsl.transforms.batching.faults import Fault, Site, names_lanes, raising
from gpudsl.transforms.dependence import dependence, mask_of
from gpudsl.transforms.ops.markers import anchored
from gpudsl.transforms.replay import Body, Visit, replay


class Value(NamedTuple):
    """If it `is_batched`, its `node` has a first axis for the lanes."""

    node: Node
    is_batched: bool = False

    @property
    def shape(self) -> Shape:
        """That of one lane's."""
        return self.node.shape[self.is_batched :]

    @property
    def dtype(self) -> DType:
        """That of its elements."""
        return self.node.dtype

    def in_lanes(self, size: int) -> Node:
        """Its node, with an axis for so many lanes."""
        return self.node if self.is_batched else node.broadcast(self.node, (size, *self.shape))


Rule: TypeAlias = Callable[["Lanes", Visit, list[Value]], Sequence[Value]]


@dataclass
class Lanes:
    """The state of a replay.

    Attributes:
        rules: By the type of an operation, or the name of a composite.
        mask: The lanes that run the current body, or None for all.
        fault: None if all lanes fail alike, so that each check can fail at once.
        scatters: Those whose updates are in order of lanes, with as many for each.
    """

    rules: Mapping[object, Rule]
    size: int
    mask: Node | None = None
    fault: Fault | None = None
    sites: list[Site] = field(default_factory=list)
    scatters: set[Node] = field(default_factory=set)

    def call(self, body: Body, inputs: Sequence[Value], *, is_users: bool = False) -> list[Value]:
        """The outputs of a whole function, which fail if a lane does.

        If the lanes are the user's, they take the place of an inner `vmap`'s in an error.
        """
        failure = dependence(body.graph, differential=False).failure
        batched = mask_of(x.is_batched for x in inputs)
        differs = failure is not None and bool(
            self.mask or failure & batched or (is_users and names_lanes(body.graph))
        )
        inner = replace(self, fault=Fault.none(self.size) if differs else None, sites=[])
        outputs, checks = inner.replay(body, inputs), []
        if inner.fault and inner.sites:
            checks.append(raising(inner.fault, inner.sites, self.size))
        return [x._replace(node=anchored(x.node, checks)) for x in outputs]

    def replay(self, body: Body, inputs: Sequence[Value]) -> list[Value]:
        """The outputs of `body`."""
        return replay(body, inputs, self._step)

    def _step(self, visit: Visit, operands: list[Value]) -> Sequence[Value]:
        op = visit.op
        if any(x.is_batched for x in operands) or (self.fault and may_fail(op)):
            return self.rules[op.name if isinstance(op, Call) else type(op)](self, visit, operands)
        return list(map(Value, visit.copy([x.node for x in operands])))

    def live(self) -> Node | None:
        """The lanes that run the current body and are below any failed one, or None for all."""
        if self.fault is None:
            return self.mask
        return both(self.mask, apply("less", node.iota(self.size), self.fault.lane))

    def spread(self, x: Value) -> Node:
        """`x` with an axis for the lanes."""
        return x.in_lanes(self.size)

    def aligned(self, x: Value, shape: Shape) -> Node:
        """An operand of an elementwise step of this `shape`, for that step in all lanes."""
        if x.is_batched:
            return node.broadcast(leading(x.node, len(shape)), (self.size, *shape))
        return self.spread(x) if x.shape else x.node


def leading(x: Node, rank: int) -> Node:
    """A batched node, with axes of length 1 after the first, so that a lane has this rank."""
    return node.reshape(x, (x.shape[0], *(1,) * (rank + 1 - len(x.shape)), *x.shape[1:]))


def both(mask: Node | None, other: Node) -> Node:
    """Bools that are true where both are. `mask` has only the first axis, or is None for all."""
    return (
        other
        if mask is None
        else apply("bitwise_and", leading(mask, max(len(other.shape) - 1, 0)), other)
    )


def any_lane(mask: Node | None) -> Node:
    """Whether a mask has a lane, as a scalar."""
    if mask is None:
        return node.full(True, (), BOOL)
    return node.reshape(node.reduce("max", mask, (0,)), ())
