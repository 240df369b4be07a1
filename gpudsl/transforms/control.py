"""Builds loops and branches from functions of nodes, and takes a traced loop apart again."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from gpudsl.base.dtypes import BOOL, I64, is_integer
from gpudsl.graph import node
from gpudsl.graph.freeze import enclose
from gpudsl.graph.node import Node, Placeholder, apply
from gpudsl.graph.primitives import Branch, Constant, Input, Loop, Map
from gpudsl.transforms.replay import Body, Visit, closure, enclosed, placeholder

# From the number of a pass and the state before it, to the state after it.
Pass: TypeAlias = Callable[[Node, list[Node]], Sequence[Node]]


class Counter(Placeholder):
    """The number of a pass, from 0, in a loop that makes `trips` of them."""

    __slots__ = ("trips",)

    def __init__(self, trips: int) -> None:
        super().__init__((), I64)
        self.trips = trips


def integer(value: int) -> Node:
    """An int64 scalar."""
    return node.full(value, (), I64)


def repeat_while(step: Callable[[list[Node]], Sequence[Node]], state: Sequence[Node]) -> list[Node]:
    """The last `state` of `while state[0]: state = step(state)`."""
    body, captured = closure(lambda *carry: step(list(carry)), state)
    return node.control(Loop(body.graph), [*state, *captured], [body.lines])


def repeat(trips: int | None, step: Pass, state: Sequence[Node]) -> list[Node]:
    """The state after so many passes. With None they go on while `state[0]`, all as pass 0."""
    if trips is None:
        return repeat_while(lambda carry: step(integer(0), carry), state)
    if not (trips and state):
        return list(state)
    first, since = [node.full(True, (), BOOL), integer(0), *state], node.next_serial()
    flag, count, carry = placeholder(first[0]), node.leaf(Counter(trips)), map(placeholder, state)
    arguments, following = [flag, count, *carry], apply("add", count, 1)
    again = [apply("less", following, trips), following, *step(count, arguments[2:])]
    body, captured = enclosed(again, arguments, since)
    return node.control(Loop(body.graph, trips), [*first, *captured], [body.lines])[2:]


def branch(flag: Node, *sides: Callable[[], Sequence[Node]]) -> list[Node]:
    """The results of the first side if `flag` holds, and else those of the second."""
    since = node.next_serial()
    results = [side() for side in sides]
    if not results[0]:
        return []
    bodies, captured, lines = enclose(results, [placeholder(flag)], since)
    return node.control(Branch(bodies), [flag, *captured], lines)


class Passes(NamedTuple):
    """A traced loop, in the form that `repeat` takes.

    Attributes:
        body: From the number of a pass, the state and the captured values, to the next state.
        skipped: The loop's first results, which are no part of the state. They are the flag and
            the counter of a loop whose `trips` are known, and as many operands are left out.
    """

    trips: int | None
    body: Body
    skipped: list[Node]


def passes_of(visit: Visit, operands: Sequence[Node]) -> Passes:
    """The loop that is being visited. Of `operands` it needs the types, and the counter's start."""
    (body,), trips = visit.bodies, visit.op.trips
    stride = _stride(visit.op, operands)
    if stride is None:
        plain, _ = closure(lambda _, *inputs: body(*inputs), [integer(0), *operands])
        return Passes(None, plain, [])
    start = operands[1]

    def counter(number: Node) -> Node:
        value = node.cast(number, start.dtype)
        if stride.value(start.dtype) != 1:
            value = apply("multiply", value, Node(stride, (), (), start.dtype))
        return value if start.op == Constant(bytes(8)) else apply("add", start, value)

    def step(number: Node, *inputs: Node) -> list[Node]:
        return body(node.full(True, (), BOOL), counter(number), *inputs)[2:]

    plain, _ = closure(step, [integer(0), *operands[2:]])
    return Passes(trips, plain, [node.full(False, (), BOOL), counter(integer(trips))])


def _stride(loop: Loop, operands: Sequence[Node]) -> Constant | None:
    """What each pass adds to the value that follows the flag, if that is the loop's counter."""
    steps, outputs = loop.body.steps, loop.body.outputs
    if loop.trips is None or loop.trips >= 2**63 or len(outputs) < 2:
        return None
    after, start = steps[outputs[1]], operands[1]
    if after.op != Map("add") or not (isinstance(start.op, Constant) and is_integer(start.dtype)):
        return None
    before, stride = (steps[x].op for x in after.operands)
    return stride if before == Input(1) and isinstance(stride, Constant) else None
