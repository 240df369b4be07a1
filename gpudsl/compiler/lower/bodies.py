"""Sinks constants and parameters into the bodies of loops and branches that capture them.

A body then gets them as kernel arguments, where it would have read them from buffers.
"""

from functools import partial

from gpudsl.graph.graph import Graph, Step, with_bodies
from gpudsl.graph.primitives import Constant, Control, Input, Loop, Parameter
from gpudsl.graph.rewrite import Replacement, Rewriter, Rule, rewrite


def sink_scalars(graph: Graph) -> Graph:
    """`graph`, which has no `Call`, with each captured scalar copied into its bodies."""
    return rewrite(graph, [Rule(Control, _sink)])


def _sink(rewriter: Rewriter, step: Step) -> Replacement:
    op = step.op
    assert isinstance(op, Control)
    carried = len(op.body.outputs) if isinstance(op, Loop) else 0
    captured = {k: rewriter.steps[x] for k, x in enumerate(step.operands) if k >= carried}
    scalars = {k: x for k, x in captured.items() if isinstance(x.op, Constant | Parameter)}
    rules = [Rule(Input, partial(_substitute, scalars)), Rule(Control, _sink)]
    bodies = [rewriter.body(number, rules) for number in range(len(op.bodies))]
    return rewriter.keep(step._replace(op=with_bodies(op, bodies)))


def _substitute(scalars: dict[int, Step], rewriter: Rewriter, step: Step) -> Replacement:
    assert isinstance(step.op, Input)
    return rewriter.keep(scalars[step.op.index]) if step.op.index in scalars else None
