"""Replaces each `TraceOp` by its decomposition, in a graph and in its bodies.

    %1 = Layer(relu) %0     ->    %1 = 0.0
                                  %2 = maximum %0 %1

Steps keep their order and their source lines. None is dropped, so a check that only a `TraceOp`
referred to can still fail.
"""

from collections.abc import Sequence
from typing import Any

from gpudsl.graph.graph import Graph, Step, is_multi_result, with_bodies
from gpudsl.graph.node import Line, Site, line_of
from gpudsl.graph.primitives import Control, Input, Result, TraceOp


def decomposed(graph: Graph, lines: list[Line]) -> tuple[Graph, list[Line]]:
    """`graph` in primitives alone, and the user's line for each of its steps."""
    if not any(issubclass(kind, TraceOp) for kind in graph.op_types):
        return graph, lines
    steps: list[Step] = []
    new_lines: list[Line] = []

    def splice(body: Graph, lines: Sequence[Line], inputs: Sequence[int] | None) -> list[int]:
        values: list[Any] = []
        for (op, old_operands, shape, dtype), line in zip(body.steps, lines, strict=True):
            operands = tuple(map(values.__getitem__, old_operands))
            if inputs is not None and type(op) is Input:
                values.append(inputs[op.index])
            elif type(op) is Result and type(operands[0]) is list:
                values.append(operands[0][op.index])
            elif isinstance(op, TraceOp):
                inner = op.decomposition(tuple([steps[x].type for x in operands]))
                results = splice(inner, _lines_within(line, 0, inner), operands)
                values.append(results if is_multi_result(op) else results[0])
            else:
                if isinstance(op, Control):
                    bodies = [
                        decomposed(x, _lines_within(line, k, x)) for k, x in enumerate(op.bodies)
                    ]
                    op = with_bodies(op, [x for x, _ in bodies])
                    line = Site(line_of(line), [x for _, x in bodies])
                values.append(len(steps))
                steps.append(tuple.__new__(Step, (op, operands, shape, dtype)))
                new_lines.append(line)
        return [values[output] for output in body.outputs]

    outputs = splice(graph, lines, None)
    return Graph(tuple(steps), tuple(outputs)), new_lines


def _lines_within(line: Line, number: int, body: Graph) -> list[Line]:
    """The lines of a body. Without any of its own, each step has that of the body's owner."""
    return list(line.bodies[number]) if isinstance(line, Site) else [line] * len(body.steps)
