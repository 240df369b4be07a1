"""Moves a loop's invariant work out of its body, before the loop is differentiated.

In the body, the cotangent of `(2 * x)[i]` would pass through the whole of `x` in every pass.
Outside, each pass adds to one row of a running sum, which is doubled once at the end.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from gpudsl.graph import node
from gpudsl.graph.freeze import enclose
from gpudsl.graph.graph import is_multi_result, may_fail
from gpudsl.graph.node import Node
from gpudsl.graph.primitives import Branch, Broadcast, Control, Loop
from gpudsl.transforms.ops.markers import Checkpoint
from gpudsl.transforms.replay import Body, Visit, enclosed, placeholder, replay, used_inputs


def split_invariants(body: Body, inputs: Sequence[Node], varying: int) -> tuple[Body, Body]:
    """Splits a body whose first `varying` inputs change from pass to pass, and whose others do not.

    The first part takes those others. The second takes the varying inputs, and then the outputs of
    the first. Nothing that may fail is moved, nor what is larger than every input. Work
    within the body's own loops, branches and checkpoints is moved too.
    """
    since, arguments = node.next_serial(), list(map(placeholder, inputs))
    largest = max(math.prod(x.shape) for x in inputs)
    invariant, has_data = set(arguments[varying:]), set(arguments[varying:])
    movable = arguments[varying:]

    def copy(visit: Visit, operands: list[Node]) -> list[Node]:
        op = visit.op
        if isinstance(op, Control | Checkpoint) and not has_data.isdisjoint(operands):
            return entered(visit, operands)
        results = visit.copy(operands)
        if invariant.issuperset(operands) and not (may_fail(op) or is_multi_result(op)):
            invariant.update(results)
            if not has_data.isdisjoint(operands):
                has_data.update(results)
                fits = math.prod(visit.shape) <= largest and not isinstance(op, Broadcast)
                movable.extend(results if fits else ())
        return results

    def entered(visit: Visit, operands: list[Node]) -> list[Node]:
        """A step with bodies, whose invariant work has become more operands."""
        op, start, count = visit.op, node.next_serial(), len(movable)
        carried = len(op.body.outputs) if isinstance(op, Loop) else int(isinstance(op, Branch))
        own = list(map(placeholder, operands[:carried]))
        results = [replay(x, [*own, *operands[carried:]], copy) for x in visit.bodies]
        moved = _read_among(movable[count:], results, start)
        graphs, captured, lines = enclose(results, [*own, *moved], start)
        op = Branch(graphs) if isinstance(op, Branch) else replace(op, body=graphs[0])
        return node.control(op, [*operands[:carried], *moved, *captured], lines)

    outputs = replay(body, arguments, copy)
    hoisted = _read_among(movable, [outputs], since)
    before = enclosed(hoisted, arguments[varying:], since)
    return before.body, enclosed(outputs, [*arguments[:varying], *hoisted], since).body


def _read_among(
    candidates: Sequence[Node], results: Sequence[Sequence[Node]], since: int
) -> list[Node]:
    """Those of `candidates` that the results would read, if all were given."""
    graphs, _, _ = enclose(results, candidates, since)
    used = set[int]().union(*(used_inputs(Body(graph)) for graph in graphs))
    return [x for k, x in enumerate(candidates) if k in used]
