"""Finds which elements of a loop body's vectors are used: a backward liveness analysis.

    where(arange(n) > k, y / y[k], 0)    uses y only where arange(n) >= k

A *demand* is a union of position masks and single positions. None stands for every element.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

from gpudsl.compiler.lower.facts import squeezed
from gpudsl.compiler.lower.ops import ScalarArgument
from gpudsl.graph import node
from gpudsl.graph.graph import Graph, Step
from gpudsl.graph.node import Node, apply
from gpudsl.graph.primitives import Gather, Iota, Map, Reshape, View
from gpudsl.graph.rewrite import Rewriter

_DEEPEST_MASK = 6
_MOST_USES = 3  # In one demand.


class Use(NamedTuple):
    """The elements where the mask `step` is `wanted`, or with None the one at that position."""

    step: int
    wanted: bool | None


def is_position_mask(steps: Sequence[Step], root: int, depth: int = 0) -> bool:
    """Whether a step is computed from positions and scalars alone, and has some position."""
    op, operands, _, _ = steps[root]
    tensors = [x for x in operands if steps[x].shape]
    if not isinstance(op, Map | View) or depth > _DEEPEST_MASK:
        return isinstance(op, Iota)
    return bool(tensors) and all(is_position_mask(steps, x, depth + 1) for x in tensors)


def find_demands(body: Graph) -> dict[int, frozenset[Use] | None]:
    """The demand on each live step. Only a step with one long axis may have any but None."""
    steps, demands = body.steps, dict[int, frozenset[Use] | None].fromkeys(body.outputs)
    for position in reversed([n for n, count in enumerate(body.use_counts) if count]):
        op, operands, _, _ = steps[position]
        own = demands.setdefault(position, None)
        for number, operand in enumerate(operands):
            if len(squeezed(steps[operand].shape)) != 1:
                passed = None
            elif op == Map("where") and number and is_position_mask(steps, operands[0]):
                passed = frozenset([Use(operands[0], number == 1)])
            elif op == Gather(0) and not (number or steps[position].shape):
                passed = frozenset([Use(operands[1], None)])
            else:
                passed = own if isinstance(op, Map | Reshape) else None
            others = demands.get(operand, frozenset())
            union = None if passed is None or others is None else passed | others
            demands[operand] = union if union and len(union) <= _MOST_USES else None
    return demands


def add_mask(rewriter: Rewriter, demand: frozenset[Use]) -> int | None:
    """Adds the demand on the step being rewritten as a mask of its shape, if it is known by now."""
    steps, now = rewriter.source.steps, rewriter.position
    (length,) = squeezed(shape := steps[now].shape)

    def is_known(position: int, depth: int = 0) -> bool:
        op, operands, _, _ = steps[position]
        is_pure = isinstance(op, Map | View | Iota | ScalarArgument) and depth <= 2 * _DEEPEST_MASK
        return position < now or (is_pure and all(is_known(x, depth + 1) for x in operands))

    def early(position: int) -> int:
        if position < now:
            return rewriter.replacement(position)
        operands = tuple(map(early, steps[position].operands))
        return rewriter.keep(steps[position]._replace(operands=operands))

    def selected(wanted: bool | None, x: Node) -> Node:
        if wanted is None:  # A gather takes the nearer end for a position that is out of range.
            clamped = apply("maximum", apply("minimum", x, length - 1), 0)
            x = apply("equal", node.iota(length), clamped)
        return node.reshape(apply("bitwise_invert", x) if wanted is False else x, shape)

    def union(*xs: Node) -> list[Node]:
        masks = map(selected, [use.wanted for use in uses], xs)
        return [reduce(partial(apply, "bitwise_or"), masks)]

    uses = sorted(demand, key=lambda use: (use.step, bool(use.wanted)))
    if not all(is_known(use.step) for use in uses):
        return None
    return rewriter.expand(union, *(early(use.step) for use in uses))[0]
