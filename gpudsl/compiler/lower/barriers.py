"""Keeps the `barrier` composite opaque for as long as passes merge equal steps.

    %1 = exp %0                           %1 = exp %0
    %2 = Call("barrier") %0 %after   ->
    %3 = exp %2                           %3 = exp %0

That is how `checkpoint` computes a value again, in place of keeping the first one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from gpudsl.graph.graph import Graph, Step, TensorType, is_call
from gpudsl.graph.primitives import Call, LoweredOp
from gpudsl.graph.rewrite import Replacement, Rewriter, Rule, rewrite


@dataclass(frozen=True, slots=True)
class Barrier(LoweredOp):
    """Its first operand. The second only sets it apart from other barriers, and after that step."""

    def result_type(self, operands: Sequence[TensorType]) -> TensorType:
        return operands[0]


def lower_barriers(graph: Graph) -> Graph:
    """`graph` with a `Barrier`, which no pass inlines, for each call of `barrier`."""

    def lower(rewriter: Rewriter, step: Step) -> Replacement:
        return rewriter.keep(step._replace(op=Barrier())) if is_call(step, "barrier") else None

    has_any = Call in graph.op_types and any(
        is_call(step, "barrier") for _, step, _ in graph.nested()
    )
    return rewrite(graph, [Rule(Call, lower)]) if has_any else graph


def remove_barriers(graph: Graph) -> Graph:
    """`graph` with no `Barrier`. No later pass may merge equal steps."""
    return rewrite(graph, [Rule(Barrier, lambda _, step: step.operands[0])])
