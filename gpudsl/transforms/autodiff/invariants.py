"""Moves a loop's invariant work out of its body, before the loop is differentiated.

In the body, the cotangent of `(2 * x)[i]` would pass through the whole of `x` in every pass.
Outside, each pass adds to one row of a running sum, which is doubled once at the end.
"""

import math
from collections.abc import Sequence

from gpudsl.graph import node
from gpudsl.graph.graph import is_multi_result, may_fail
from gpudsl.graph.node import Node
from gpudsl.graph.primitives import Broadcast
from gpudsl.transforms.replay import Body, Visit, enclosed, placeholder, replay, used_inputs


def split_invariants(body: Body, inputs: Sequence[Node], varying: int) -> tuple[Body, Body]:
    """Splits a body whose first `varying` inputs change from pass to pass, and whose others do not.

    The first part takes those others. The second takes the varying inputs, and then the outputs of
    the first. Nothing that may fail is moved, nor what is larger than every input.
    """
    since, arguments = node.next_serial(), list(map(placeholder, inputs))
    largest = max(math.prod(x.shape) for x in inputs)
    invariant, has_data = set(arguments[varying:]), set(arguments[varying:])
    movable = arguments[varying:]

    def copy(visit: Visit, operands: list[Node]) -> list[Node]:
        results, op = visit.copy(operands), visit.op
        if invariant.issuperset(operands) and not (may_fail(op) or is_multi_result(op)):
            invariant.update(results)
            if not has_data.isdisjoint(operands):
                has_data.update(results)
                fits = math.prod(visit.shape) <= largest and not isinstance(op, Broadcast)
                movable.extend(results if fits else ())
        return results

    outputs = replay(body, arguments, copy)
    used = used_inputs(enclosed(outputs, [*movable, *arguments[:varying]], since).body)
    hoisted = [x for k, x in enumerate(movable) if k in used]
    before = enclosed(hoisted, arguments[varying:], since)
    return before.body, enclosed(outputs, [*arguments[:varying], *hoisted], since).body
