"""Flattens a DAG of nodes into a `Graph`, separating its structure from data and source lines."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from gpudsl.base.dtypes import is_float
from gpudsl.graph.decomposing import decomposed
from gpudsl.graph.graph import Graph, Operation, Step, may_fail
from gpudsl.graph.node import Line, Node, Placeholder, Source, leaf
from gpudsl.graph.primitives import Constant, Input, Map, Parameter, TraceOp
from gpudsl.graph.scalar_ops import CONSTANT_POWERS

# Floats that spell an operation, such as a square, a reciprocal or a softmax's guarded shift, and
# so are never lifted: the compiler must see them. For each, the operand's number and its values.
_STRUCTURAL: dict[str, tuple[int, set[float]]] = {
    "pow": (1, set(CONSTANT_POWERS)),
    "divide": (0, {1}),
    "where": (1, {0}),  # Only if the other choice is a difference.
}
_DEPTH = attrgetter("depth")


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


def freeze(
    roots: Sequence[Node],
    *,
    lift_floats: bool,
    first: Sequence[Source] = (),
    decompose: bool = True,
) -> Frozen:
    """The graph that computes `roots`.

    With `lift_floats`, float constants become parameters, so that work which differs only in
    them has one graph. The sources in `first` become the first inputs, in that order. Only
    without `decompose` may the graph have a `TraceOp`.
    """
    steps: list[Step] = []
    inputs: dict[Source, int] = {source: index for index, source in enumerate(first)}
    scalars: list[np.generic | Placeholder] = []
    lines: list[Line] = []
    position: dict[Node, int] = {}
    place_of, order = position.__getitem__, _order(roots, lambda _: False)
    structural = _structural_constants(order) if lift_floats else ()
    for node in order:
        source = node.op
        op: Operation
        dtype = node.dtype
        if node.operands:  # Most are no leaf, and this loop is much of the time to trace.
            operands = tuple(map(place_of, node.operands))
            position[node] = len(steps)
            steps.append(tuple.__new__(Step, (source, operands, node.shape, dtype)))
            lines.append(node.where)
            continue
        if isinstance(source, Placeholder) and source.is_scalar:
            op = Parameter(len(scalars))
            scalars.append(source)
        elif isinstance(source, Source):
            dtype = source.dtype
            op = Input(inputs.setdefault(source, len(inputs)), packed=dtype != node.dtype)
        elif (
            lift_floats
            and isinstance(source, Constant)
            and is_float(dtype)
            and node not in structural
        ):
            op = Parameter(len(scalars))
            scalars.append(source.value(dtype))
        else:
            op = source
        steps.append(Step(op, (), node.shape, dtype))
        if dtype != node.dtype:
            steps.append(Step(Map("cast"), (len(steps) - 1,), node.shape, node.dtype))
        lines += [node.where] * (len(steps) - len(lines))
        position[node] = len(steps) - 1
    graph = Graph(tuple(steps), tuple(position[root] for root in roots))
    if decompose:
        graph, lines = decomposed(graph, lines)
    return Frozen(graph, list(inputs), scalars, lines)


def _structural_constants(nodes: Sequence[Node]) -> set[Node]:
    found = set()
    for node in nodes:
        if type(node.op) is Map and node.op.name in _STRUCTURAL:
            if node.op.name == "where" and node.operands[2].op != Map("subtract"):
                continue
            number, values = _STRUCTURAL[node.op.name]
            operand = node.operands[number]
            if (
                isinstance(operand.op, Constant)
                and operand.op.value(operand.dtype).item() in values
            ):
                found.add(operand)
    return found


def define(f: Callable[..., Sequence[Node]], *like: Step | Node | Source) -> Graph:
    """The graph of a function of nodes, for arguments with these shapes and dtypes."""
    sources = [Placeholder(x.shape, x.dtype) for x in like]
    return freeze(f(*map(leaf, sources)), lift_floats=False, first=sources).graph


class Enclosed(NamedTuple):
    """Closure-converted bodies, whose inputs are their arguments and then the `captured` nodes."""

    bodies: tuple[Graph, ...]
    captured: list[Node]
    lines: list[list[Line]]


def enclose(results: Sequence[Sequence[Node]], arguments: Sequence[Node], since: int) -> Enclosed:
    """A body for each list of `results`, from the nodes built after the serial number `since`.

    The bodies stop at the nodes in `arguments`. Any other leaf or older node is captured. So what
    was written inside a body stays there, and cannot fail unless that body runs.
    """
    inputs = {node: index for index, node in enumerate(arguments)}

    def is_input(node: Node) -> bool:
        is_older = node.serial < since and not isinstance(node.op, Constant)
        return is_older or isinstance(node.op, Source) or node in inputs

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
                used = tuple([position[x] for x in node.operands])
                steps.append(Step(node.op, used, node.shape, node.dtype))
            position[node] = len(steps) - 1
        bodies.append(Graph(tuple(steps), tuple(position[root] for root in roots)))
        lines.append([node.where for node in position])
    return Enclosed(tuple(bodies), list(inputs)[len(arguments) :], lines)


def _order(roots: Sequence[Node], is_input: Callable[[Node], bool]) -> list[Node]:
    """A topological order, in which nodes that may fail keep the order they were written in.

    In a derivative all nodes do. Depth first, it would keep every layer's cotangent until the end.
    """
    order = list(_dependency_order(roots, is_input, {}))
    if any(issubclass(kind, TraceOp) and kind.keeps_order for kind in {type(x.op) for x in order}):
        return sorted(order, key=lambda node: node.serial)
    fallible = [node for node in order if may_fail(node.op) and not is_input(node)]
    if len(fallible) < 2:
        return order
    fallible.sort(key=lambda node: node.serial)
    return list(_dependency_order(roots, is_input, dict(zip(fallible[1:], fallible, strict=False))))


def _dependency_order(
    roots: Sequence[Node], is_input: Callable[[Node], bool], earlier: Mapping[Node, Node]
) -> Iterator[Node]:
    """Post-order, deepest operand first to keep few values live. `earlier` adds ordering edges."""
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
                deepest_first = sorted(node.operands, key=_DEPTH, reverse=True)
                stack += zip(reversed(deepest_first), repeat(False))
