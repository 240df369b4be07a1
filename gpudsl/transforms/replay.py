"""Replays a graph into nodes, a step at a time: the engine under `grad` and `vmap`.

It is to tracing what `rewrite` is to passes. A transformed function must give tensors, to which its
caller adds more work, so the result here is nodes and not a new `Graph`. Whatever a rule builds
takes the source line of the step that it was given.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from gpudsl.base.dtypes import DType
from gpudsl.base.location import BLAMED
from gpudsl.graph import node
from gpudsl.graph.freeze import enclose
from gpudsl.graph.graph import Graph, Operation, Shape, bodies_of
from gpudsl.graph.node import Line, Node, Placeholder, Site, line_of
from gpudsl.graph.primitives import Call, Control, Input, Region, Result, Run

V = TypeVar("V")

# How many lanes the `vmap`s around the current trace will run it for. It scales limits on memory.
LANES = ContextVar("lanes", default=1)


class Body(NamedTuple):
    """A graph, and the user's line for each step if it has any. Calling it inlines it."""

    graph: Graph
    lines: Sequence[Line] = ()

    def __call__(self, *inputs: Node) -> list[Node]:
        return replay(self, inputs, Visit.copy)


class Visit(NamedTuple):
    """The step at `position` of `body`, as a rule sees it. `values` has those of earlier steps."""

    op: Any
    shape: Shape
    dtype: DType
    body: Body
    position: int
    values: Sequence[Sequence[Any]]

    @property
    def bodies(self) -> list[Body]:
        """The graphs inside it."""
        line = self.body.lines[self.position] if self.body.lines else None
        graphs = bodies_of(self.op)
        return list(map(Body, graphs, line.bodies if isinstance(line, Site) else [()] * 2))

    def copy(self, operands: Sequence[Node]) -> list[Node]:
        """The results of the same operation on other operands of the same types."""
        op: Operation = self.op
        if isinstance(op, Control | Region):
            lines = [x.lines or [None] * len(x.graph.steps) for x in self.bodies]
            return node.control(op, operands, lines)
        if isinstance(op, Call):
            return node.call(op, operands)
        if isinstance(op, Run):
            count = len(op.program.functions[0].parameters)
            return node.run(op.program, self.shape, operands[:count], operands[count:])
        return [Node(op, tuple(operands), self.shape, self.dtype)]


def replay(
    body: Body, inputs: Sequence[V], rule: Callable[[Visit, list[V]], Sequence[V]]
) -> list[V]:
    """The outputs of `body`. `rule` gives the results of a step from those of its operands."""
    values: list[Sequence[V]] = []
    outer = BLAMED.get()
    with blaming(outer):
        for position, (op, operands, shape, dtype) in enumerate(body.graph.steps):
            if type(op) is Input:
                values.append([inputs[op.index]])
            elif type(op) is Result:
                values.append([values[operands[0]][op.index]])
            else:
                BLAMED.set(line_of(body.lines[position] if body.lines else None) or outer)
                visit = Visit(op, shape, dtype, body, position, values)
                values.append(rule(visit, [values[x][0] for x in operands]))
    return [values[output][0] for output in body.graph.outputs]


@contextmanager
def blaming(line: str | None) -> Iterator[None]:
    """Gives `line` to the nodes that are built in the block. With None, each finds its own."""
    token = BLAMED.set(line)
    try:
        yield
    finally:
        BLAMED.reset(token)


def used_inputs(body: Body) -> set[int]:
    """The numbers of the inputs that a body reads."""
    return {step.op.index for step in body.graph.steps if isinstance(step.op, Input)}


def placeholder(like: Any) -> Node:
    """A new leaf with the shape and dtype of `like`."""
    return node.leaf(Placeholder(like.shape, like.dtype))


def enclosed(results: Sequence[Node], arguments: Sequence[Node], since: int) -> Closure:
    """The closure that gives `results`, of the nodes built after the serial number `since`."""
    (graph,), captured, (lines,) = enclose([results], arguments, since)
    return Closure(Body(graph, lines), captured)


def closure(f: Callable[..., Sequence[Node]], like: Sequence[Any]) -> Closure:
    """A function of nodes, traced for arguments of these shapes and dtypes."""
    since = node.next_serial()
    arguments = list(map(placeholder, like))
    return enclosed(f(*arguments), arguments, since)


class Closure(NamedTuple):
    """A body whose inputs are its arguments and then the `captured` nodes."""

    body: Body
    captured: list[Node]

    def __call__(self, *arguments: Node) -> list[Node]:
        return self.body(*arguments, *self.captured)

    def as_region(self, op: Callable[[Graph], Region], *arguments: Node) -> list[Node]:
        """Its results, as those of the region that `op` makes of its graph."""
        return node.control(op(self.body.graph), [*arguments, *self.captured], [self.body.lines])
