"""Adapts calls where a graph comes from a file, or goes to an interpreter that knows less.

No step changes its position, so source lines and the paths of errors still fit the result.
"""

from collections.abc import Callable
from functools import cache, partial

from gpudsl.base.dtypes import BOOL
from gpudsl.graph.composites import COMPOSITES, has_attributes, instantiate
from gpudsl.graph.graph import Graph, Step, bodies_of, is_multi_result, with_bodies
from gpudsl.graph.primitives import Call, Constant, Reshape, Result


def with_trusted_names(graph: Graph) -> Graph:
    """A valid graph, in which a `Call` keeps a composite's name only if it has that one's body.

    Any other is renamed, as is one whose name starts with an underscore, which passes keep for
    their own use. So a stored call means its stored body on every interpreter.
    """

    def verify(owner: Graph, step: Step) -> Step:
        op = step.op
        if not isinstance(op, Call):
            return step
        types = tuple(owner.steps[operand].type for operand in step.operands)
        differs = op.name in COMPOSITES and op != instantiate(op.name, types, op.attributes)
        if differs or op.name.startswith("_"):
            return step._replace(op=Call(f"stored {op.name}", op.body, op.attributes))
        return step

    return map_steps(graph, verify)


def without_stripped_names(graph: Graph) -> Graph:
    """`graph`, in which a `Call` that has lost its composite's attributes just means its body.

    An interpreter that knows nothing of attributes drops them when it copies a graph for another.
    """

    def verify(_: Graph, step: Step) -> Step:
        op = step.op
        if isinstance(op, Call) and not op.attributes and has_attributes(op.name):
            return step._replace(op=Call(f"copied {op.name}", op.body))
        return step

    return map_steps(graph, verify) if Call in graph.op_types else graph


def with_single_result_calls(graph: Graph) -> Graph:
    """`graph` with a call of its own for each result of a `Call` that has several.

    The first takes the place of the old call, so a failure in its body keeps its turn among others.
    """

    def single(op: Call, operands: tuple[int, ...], number: int) -> Step:
        steps, outputs = op.body.steps, op.body.outputs
        if not outputs:
            steps, outputs = (*steps, Step(Constant(b"\0"), (), (), BOOL)), (len(steps),)
        body = Graph(steps, (outputs[number],))
        return Step(Call(f"{op.name}[{number}]", body), operands, *body.output_types[0])

    def split(owner: Graph, step: Step) -> Step:
        if isinstance(step.op, Call) and is_multi_result(step.op):
            return single(step.op, step.operands, 0)
        if isinstance(step.op, Result):
            op, operands, _, _ = owner.steps[step.operands[0]]
            if isinstance(op, Call) and step.op.index == 0:
                return step._replace(op=Reshape())
            if isinstance(op, Call):
                return single(Call(op.name, map_steps(op.body, split)), operands, step.op.index)
        return step

    return map_steps(graph, split) if Call in graph.op_types else graph


def map_steps(graph: Graph, f: Callable[[Graph, Step], Step]) -> Graph:
    """`graph` with `f(owner, step)` for each step, bodies first. `owner` is the old graph."""
    steps, mapped = [], cache(partial(map_steps, f=f))
    for step in graph.steps:
        if (bodies := bodies_of(step.op)) and (new := tuple(map(mapped, bodies))) != bodies:
            step = step._replace(op=with_bodies(step.op, new))
        steps.append(f(graph, step))
    return graph if tuple(steps) == graph.steps else Graph(tuple(steps), graph.outputs)
