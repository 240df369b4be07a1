"""Runs a loop backwards in fixed memory, by binomial checkpointing.

A stack holds the states before some of the passes. To reverse the last pass, the loop runs forward
again from the top of the stack, and leaves more states on the way. With `s` free places and each
pass repeated at most `r` times, `C(s + r, r)` passes can be reversed: the share `r / (s + r)` of
them goes before the next checkpoint (Griewank, "Achieving logarithmic growth of temporal and
spatial complexity in reverse automatic differentiation", 1992).
"""

import math
from collections.abc import Callable, Sequence

from gpudsl.base.dtypes import I64
from gpudsl.graph import node
from gpudsl.graph.node import Node, apply
from gpudsl.transforms.control import Pass, integer, repeat_while
from gpudsl.transforms.stacks import read, stack_from, written

PLACES = 32
# The most passes that can be reversed with 1, 2, 3 and more repetitions.
_REACH = [math.comb(PLACES - 1 + r, r) for r in range(1, 16)]


def reverse_from_checkpoints(
    count: Node,
    initial: Sequence[Node],
    advance: Pass,
    pull_back: Callable[[Node, list[Node], list[Node]], Sequence[Node]],
    cotangents: Sequence[Node],
) -> list[Node]:
    """Applies `pull_back(i, state, cotangents)` for each of `count` passes, the last first.

    `state` is that before pass `i`, which `advance` leads to from `initial`.
    """
    repetitions = integer(1)
    for reach in _REACH:
        repetitions = apply("add", repetitions, node.cast(apply("less", reach, count), I64))

    def run_to(last: Node, top: Node, stacks: list[Node]) -> tuple[Node, list[Node]]:
        """Pushes states until the top one is that before pass `last`. `stacks[0]` numbers them."""

        def forward(carry: list[Node]) -> list[Node]:
            _, top, target, *stacks = carry
            number, *state = (read(stack, _place(top)) for stack in stacks)
            pushes = apply("equal", number, target)
            stride = _stride(apply("subtract", last, number), top, repetitions)
            target = apply("where", pushes, apply("add", number, stride), target)
            top = apply("add", top, node.cast(pushes, I64))
            values = [following := apply("add", number, 1), *advance(number, state)]
            stacks = [
                written(stack, _place(top), x) for stack, x in zip(stacks, values, strict=True)
            ]
            return [apply("less", following, last), top, target, *stacks]

        start = read(stacks[0], _place(top))
        _, top, _, *stacks = repeat_while(
            forward, [apply("less", start, last), top, start, *stacks]
        )
        return top, stacks

    def backward(carry: list[Node]) -> list[Node]:
        _, left, top, *rest = carry
        last = apply("subtract", left, 1)
        top, stacks = run_to(last, top, rest[len(cotangents) :])
        state = [read(stack, _place(top)) for stack in stacks[1:]]
        pulled = pull_back(last, state, rest[: len(cotangents)])
        return [apply("less", 0, last), last, apply("subtract", top, 1), *pulled, *stacks]

    stacks = [stack_from(x, PLACES) for x in (integer(0), *initial)]
    first = [apply("less", 0, count), count, integer(0), *cotangents, *stacks]
    return repeat_while(backward, first)[3 : 3 + len(cotangents)]


def _place(top: Node) -> Node:
    """`top`, in a form that is seen to be in range."""
    return apply("bitwise_and", top, PLACES - 1)


def _stride(distance: Node, top: Node, repetitions: Node) -> Node:
    """How many of the next `distance` passes come before the checkpoint that follows `top`."""
    free = apply("subtract", PLACES - 1, top)
    scaled = apply("multiply", distance, repetitions)
    share = apply("add", apply("floor_divide", scaled, apply("add", free, repetitions)), 1)
    stride = apply("where", apply("less_equal", distance, free), 1, share)
    return apply("where", apply("equal", free, 1), distance, stride)
