"""Turns linked nodes into a flat graph, separating structure from data."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpudsl.graph.dtypes import is_float
from gpudsl.graph.graph import Graph, Step
from gpudsl.graph.node import Node, Placeholder, Source
from gpudsl.graph.primitives import Constant, Input, Map, Parameter, Primitive


class Frozen(NamedTuple):
    """A graph, and all that is kept out of it.

    Attributes:
        inputs: For each `Input`: a source, or an array to send.
        scalars: For each `Parameter`: a NumPy scalar, or a placeholder while tracing.
        lines: For each step, the user's line that built it.
    """

    graph: Graph
    inputs: list[Any]
    scalars: list[Any]
    lines: list[str | None]


def freeze(roots: Sequence[Node], *, lift_floats: bool, first: Sequence[Source] = ()) -> Frozen:
    """The graph that computes `roots`.

    With `lift_floats`, float constants become parameters, so that work which differs only in
    them has one graph. The sources in `first` become the first inputs, in that order.
    """
    steps: list[Step] = []
    inputs: dict[Source, int] = {source: index for index, source in enumerate(first)}
    scalars: list[np.generic | Placeholder] = []
    lines: list[str | None] = []
    position: dict[Node, int] = {}
    for node in _dependency_order(roots):
        source = node.op
        op: Primitive
        dtype = node.dtype
        if isinstance(source, Placeholder) and source.is_scalar:
            op = Parameter(len(scalars))
            scalars.append(source)
        elif isinstance(source, Source):
            dtype = source.dtype
            op = Input(inputs.setdefault(source, len(inputs)), packed=dtype != node.dtype)
        elif lift_floats and isinstance(source, Constant) and is_float(dtype):
            op = Parameter(len(scalars))
            scalars.append(source.value(dtype))
        else:
            op = source
        steps.append(Step(op, tuple([position[each] for each in node.operands]), node.shape, dtype))
        if dtype != node.dtype:
            steps.append(Step(Map("cast"), (len(steps) - 1,), node.shape, node.dtype))
        lines += [node.where] * (len(steps) - len(lines))
        position[node] = len(steps) - 1
    graph = Graph(tuple(steps), tuple(position[root] for root in roots))
    return Frozen(graph, list(inputs), scalars, lines)


def _dependency_order(roots: Sequence[Node]) -> Iterator[Node]:
    """Operands before users. The deepest operand goes first, which keeps few values alive."""
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, ready = stack.pop()
        if ready:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            deepest_first = sorted(node.operands, key=lambda each: -each.depth)
            stack.extend([(operand, False) for operand in reversed(deepest_first)])
