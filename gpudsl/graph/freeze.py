"""Turns linked nodes into a flat graph, separating structure from data."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpudsl.base.dtypes import is_float
from gpudsl.graph.graph import Graph, Step
from gpudsl.graph.node import Line, Node, Placeholder, Source, leaf
from gpudsl.graph.primitives import (
    CheckIndex,
    Constant,
    Control,
    Input,
    Map,
    Parameter,
    Primitive,
    Run,
)

_FALLIBLE = CheckIndex | Control | Run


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
    lines: list[Line]


def freeze(roots: Sequence[Node], *, lift_floats: bool, first: Sequence[Source] = ()) -> Frozen:
    """The graph that computes `roots`.

    With `lift_floats`, float constants become parameters, so that work which differs only in
    them has one graph. The sources in `first` become the first inputs, in that order.
    """
    steps: list[Step] = []
    inputs: dict[Source, int] = {source: index for index, source in enumerate(first)}
    scalars: list[np.generic | Placeholder] = []
    lines: list[Line] = []
    position: dict[Node, int] = {}
    for node in _order(roots, lambda _: False):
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


def define(f: Callable[..., Sequence[Node]], *like: Step | Node) -> Graph:
    """The graph of a function of nodes, for arguments with these shapes and dtypes."""
    sources = [Placeholder(each.shape, each.dtype) for each in like]
    return freeze(f(*map(leaf, sources)), lift_floats=False, first=sources).graph


class Enclosed(NamedTuple):
    """Bodies whose inputs are their arguments and then `captured`, with the lines of each."""

    bodies: tuple[Graph, ...]
    captured: list[Node]
    lines: list[list[Line]]


def enclose(results: Sequence[Sequence[Node]], arguments: Sequence[Node], since: int) -> Enclosed:
    """A body for each list of `results`, from the nodes built after the serial number `since`.

    `arguments` are leaves made for the purpose. Any other leaf or older node is captured. So what
    was written inside a body stays there, and cannot fail unless that body runs.
    """
    inputs = {node: index for index, node in enumerate(arguments)}

    def is_input(node: Node) -> bool:
        is_older = node.serial < since and not isinstance(node.op, Constant)
        return is_older or isinstance(node.op, Source)

    bodies, lines = [], []
    for roots in results:
        steps: list[Step] = []
        position: dict[Node, int] = {}
        for node in _order(roots, is_input):
            if is_input(node):
                op, operands = Input(inputs.setdefault(node, len(inputs))), ()
                steps.append(Step(op, operands, node.shape, node.dtype))
            else:
                assert not isinstance(node.op, Source)
                used = tuple([position[each] for each in node.operands])
                steps.append(Step(node.op, used, node.shape, node.dtype))
            position[node] = len(steps) - 1
        bodies.append(Graph(tuple(steps), tuple(position[root] for root in roots)))
        lines.append([node.where for node in position])
    return Enclosed(tuple(bodies), list(inputs)[len(arguments) :], lines)


def _order(roots: Sequence[Node], is_input: Callable[[Node], bool]) -> list[Node]:
    """Operands before users, and what can fail in the order in which it was written."""
    order = list(_dependency_order(roots, is_input, {}))
    fallible = [node for node in order if isinstance(node.op, _FALLIBLE) and not is_input(node)]
    if len(fallible) < 2:
        return order
    fallible.sort(key=lambda node: node.serial)
    return list(_dependency_order(roots, is_input, dict(zip(fallible[1:], fallible, strict=False))))


def _dependency_order(
    roots: Sequence[Node], is_input: Callable[[Node], bool], earlier: Mapping[Node, Node]
) -> Iterator[Node]:
    """The deepest operand goes first, which keeps few values alive. `earlier` adds operands."""
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, ready = stack.pop()
        if ready:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if node in earlier:
                stack.append((earlier[node], False))
            if node.operands and not is_input(node):
                deepest_first = sorted(node.operands, key=lambda each: -each.depth)
                stack.extend([(operand, False) for operand in reversed(deepest_first)])
