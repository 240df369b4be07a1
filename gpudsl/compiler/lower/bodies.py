"""Gives counted loops an induction variable, and sinks cheap values into the bodies that use them.

    Loop(trips=8) true, 2, x              Loop(trips=8) true, x
      %0 = Input(1)                 ->      %0 = 2 + Counter(depth=0)
      return %0 + 1 < 10, %0 + 1, f(%0)     return Input(0), f(%0)

A body then gets its counter, and any constant or parameter, as a kernel's argument where it would
have read a buffer, and it can see that an index is a range. From here on a loop with `trips` ends
after that many passes, and its flag only ends it sooner.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from gpudsl.base.dtypes import BOOL, I64, is_integer
from gpudsl.compiler.lower.ops import Counter, ScalarArgument
from gpudsl.graph import node
from gpudsl.graph.graph import Graph, Step, with_bodies
from gpudsl.graph.node import Node, apply
from gpudsl.graph.primitives import (
    Branch,
    Call,
    Constant,
    Control,
    Input,
    Iota,
    Loop,
    Map,
    Result,
    View,
)
from gpudsl.graph.rewrite import Replacement, Rewriter, Rule, rewrite
from gpudsl.graph.scalar_ops import COSTS

_MOST_SUNK_COST = 12  # In additions. Every kernel that uses a sunk value computes it again.
_VIEW_COST = 0.25  # A view or a leaf is free to run. This only bounds their number.

_Substitute: TypeAlias = Callable[[Rewriter], int]  # Adds what stands for an input to a body.


def prepare_bodies(graph: Graph) -> Graph:
    """`graph` with counters, and with what needs no data copied into the bodies that capture it.

    It does not enter calls.
    """
    return graph if graph.op_types.isdisjoint((Loop, Branch)) else rewrite(graph, _rules(0))


def _rules(depth: int) -> list[Rule]:
    return [Rule(Control, partial(_control, depth)), Rule(Call, Rewriter.keep)]


def _control(depth: int, rewriter: Rewriter, step: Step) -> Replacement:
    op = step.op
    assert isinstance(op, Control)
    carried = len(op.body.outputs) if isinstance(op, Loop) else 0
    substitutes: dict[int, _Substitute] = {
        number: partial(_copy, rewriter.steps, operand)
        for number, operand in enumerate(step.operands)
        if number >= carried and _needs_no_data(rewriter.steps, operand)
    }
    if isinstance(op, Loop):
        if (stride := _stride(op, [rewriter.steps[x] for x in step.operands])) is not None:
            return _counted(depth, rewriter, step, stride, substitutes)
        op, depth = Loop(op.body), depth + 1
    rules = [Rule(Input, partial(_input, substitutes, None)), *_rules(depth)]
    bodies = [rewriter.body(number, rules) for number in range(len(op.bodies))]
    return rewriter.keep(step._replace(op=with_bodies(op, bodies)))


def _stride(loop: Loop, operands: Sequence[Step]) -> np.generic | None:
    """What each pass adds to the carry that follows the flag, if that is the loop's counter."""
    if loop.trips is None or len(loop.body.outputs) < 2 or loop.trips >= 2**63:
        return None
    steps, start = loop.body.steps, operands[1]
    after = steps[loop.body.outputs[1]]
    if after.op != Map("add") or start.shape or not is_integer(start.dtype):
        return None
    before, stride = (steps[x].op for x in after.operands)
    is_counter = isinstance(start.op, Constant) and before == Input(1)
    return stride.value(start.dtype) if is_counter and isinstance(stride, Constant) else None


def _counted(
    depth: int,
    rewriter: Rewriter,
    step: Step,
    stride: np.generic,
    substitutes: Mapping[int, _Substitute],
) -> Replacement:
    loop, (_, start, *rest) = step.op, step.operands
    assert isinstance(loop, Loop)
    assert loop.trips is not None
    counter, first = Counter(depth, loop.trips), rewriter.steps[start]

    def value_after(passes: Node, first: Node) -> list[Node]:
        moved = node.cast(passes, first.dtype)
        moved = moved if stride == 1 else apply("multiply", moved, node.constant(stride))
        return [apply("add", first, moved)]

    def induction_variable(inner: Rewriter) -> int:
        passes = inner.add(counter, (), (), I64)
        if first.dtype == I64 and first.op == Constant(bytes(8)) and stride == 1:
            return passes
        return inner.expand(value_after, passes, inner.keep(first))[0]

    def without_counter(inner: Rewriter, outputs: list[int]) -> list[int]:
        return [inner.add(Input(0), (), (), BOOL), *outputs[2:]]

    values = rest[: len(loop.body.outputs) - 2]
    if loop.trips:
        inputs = partial(_input, {**substitutes, 1: induction_variable}, 1)
        body = rewriter.body(0, [Rule(Input, inputs), *_rules(depth + 1)], without_counter)
        owner = rewriter.add(Loop(body, loop.trips), [rewriter.full(1, (), BOOL), *rest], (), BOOL)
        types = enumerate(body.output_types[1:], 1)
        values = [rewriter.add(Result(number), [owner], *found) for number, found in types]
    (last,) = rewriter.expand(value_after, rewriter.full(loop.trips, (), I64), start)
    return [rewriter.full(0, (), BOOL), last, *values]


def _input(
    substitutes: Mapping[int, _Substitute], removed: int | None, rewriter: Rewriter, step: Step
) -> Replacement:
    assert isinstance(step.op, Input)
    if step.op.index in substitutes:
        return substitutes[step.op.index](rewriter)
    if removed is not None and step.op.index > removed:
        return rewriter.keep(step._replace(op=Input(step.op.index - 1)))
    return None


def _needs_no_data(steps: Sequence[Step], root: int) -> bool:
    """Whether a step is a few operations on ranges, constants, parameters and counters."""
    pending, cost = [root], 0.0
    while pending and cost <= _MOST_SUNK_COST:
        op, operands, _, _ = steps[pending.pop()]
        if not isinstance(op, Map | View | Iota | ScalarArgument):
            return False
        cost += COSTS[op.name] if isinstance(op, Map) else _VIEW_COST
        pending += operands
    return cost <= _MOST_SUNK_COST


def _copy(steps: Sequence[Step], root: int, rewriter: Rewriter) -> int:
    operands = tuple(_copy(steps, operand, rewriter) for operand in steps[root].operands)
    return rewriter.keep(steps[root]._replace(operands=operands))
