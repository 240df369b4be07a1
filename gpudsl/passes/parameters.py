"""Closure conversion for parameters: a body takes each as an input, as in a graph that was traced.

    %1 = Loop %0                     %1 = Parameter(0)
      %0 = Parameter(3)       ->     %2 = Loop %0 %1
                                       %0 = Input(1)

Float64 legalisation leaves parameters in bodies, which the interpreter protocol does not allow.
"""

from collections.abc import Callable

from gpudsl.graph.graph import Graph, Step, with_bodies
from gpudsl.graph.primitives import Control, Input, Parameter
from gpudsl.graph.rewrite import Rewriter, Rule, rewrite


def hoist_parameters(graph: Graph) -> tuple[Graph, list[int]]:
    """`graph` with no parameter in a body, and the old index of each of its parameters."""
    old_indices: list[int] = []

    def renumbered(old: Parameter) -> Parameter:
        old_indices.append(old.index)
        return Parameter(len(old_indices) - 1)

    return rewrite(graph, _rules(renumbered)), old_indices


def _rules(replacement: Callable[[Parameter], Parameter | Input]) -> list[Rule]:
    """For a graph or a body, in which `replacement` gives what stands for a parameter."""

    def parameter(rewriter: Rewriter, step: Step) -> int:
        assert isinstance(step.op, Parameter)
        return rewriter.keep(step._replace(op=replacement(step.op)))

    def control(rewriter: Rewriter, step: Step) -> int:
        assert isinstance(step.op, Control)
        inner = (x for body in step.op.bodies for _, x, _ in body.nested())
        captured = {x.op: x for x in inner if isinstance(x.op, Parameter)}
        inputs = {op: Input(k) for k, op in enumerate(captured, len(step.operands))}
        operands = *step.operands, *(parameter(rewriter, x) for x in captured.values())
        bodies = [rewriter.body(k, _rules(inputs.__getitem__)) for k in range(len(step.op.bodies))]
        return rewriter.keep(step._replace(op=with_bodies(step.op, bodies), operands=operands))

    return [Rule(Parameter, parameter), Rule(Control, control)]
