"""Adapts calls where a graph comes from a file, or goes to an interpreter that knows less.

No step changes its position, so source lines and the paths of errors still fit the result.
"""

from collections.abc import Callable

from gpudsl.graph.composites import COMPOSITES, instantiate
from gpudsl.graph.graph import Graph, Step, bodies_of, is_multi_result, with_bodies
from gpudsl.graph.primitives import Call, Constant, Result


def with_trusted_names(graph: Graph) -> Graph:
    """A valid graph, in which a `Call` keeps a composite's name only if it has that one's body.

    Any other is renamed. So a stored call means its stored body on every interpreter.
    """

    def verify(owner: Graph, step: Step) -> Step:
        op = step.op
        if isinstance(op, Call) and op.name in COMPOSITES:
            types = tuple(owner.steps[operand].type for operand in step.operands)
            if op != instantiate(op.name, types, op.attributes):
                return step._replace(op=Call(f"stored {op.name}", op.body, op.attributes))
        return step

    return map_steps(graph, verify)


def with_single_result_calls(graph: Graph) -> Graph:
    """`graph` with a call of its own for each result of a `Call` that has several."""

    def split(owner: Graph, step: Step) -> Step:
        if isinstance(step.op, Call) and is_multi_result(step.op):
            return Step(Constant(b"\0"), (), step.shape, step.dtype)  # Nothing uses it now.
        if isinstance(step.op, Result):
            op, operands, _, _ = owner.steps[step.operands[0]]
            if isinstance(op, Call):
                body = Graph(map_steps(op.body, split).steps, (op.body.outputs[step.op.index],))
                return step._replace(
                    op=Call(f"{op.name}[{step.op.index}]", body), operands=operands
                )
        return step

    return map_steps(graph, split) if {Call, Result} <= graph.op_types else graph


def map_steps(graph: Graph, f: Callable[[Graph, Step], Step]) -> Graph:
    """`graph` with `f(owner, step)` for each step, bodies first. `owner` is the old graph."""
    steps = []
    for step in graph.steps:
        if bodies := bodies_of(step.op):
            step = step._replace(op=with_bodies(step.op, [map_steps(body, f) for body in bodies]))
        steps.append(f(graph, step))
    return graph if tuple(steps) == graph.steps else Graph(tuple(steps), graph.outputs)
