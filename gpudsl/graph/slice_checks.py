"""The bounds check of a slice whose start is computed, and the wording of its failure.

    %1 = CheckIndex(length=n - size + 1, wraps=False) %start
    %2 = %1 + Iota[size]

To an interpreter the start is an index on an axis of all the possible starts, and it reports it as
one. The host finds this pattern at the step that failed, and words the error in terms of the slice.
"""

import re

from gpudsl.base.errors import GPUError, slice_out_of_range
from gpudsl.graph import node
from gpudsl.graph.graph import Graph, bodies_of
from gpudsl.graph.node import Node
from gpudsl.graph.primitives import CheckIndex, Iota, Map


def slice_positions(start: Node, size: int, axis: int, length: int) -> Node:
    """The `size` positions from the scalar `start`, which fail unless they all lie on the axis."""
    checked = node.check_index(start, axis, length - size + 1, wraps=False)
    return node.apply("add", checked, node.iota(size))


def reworded(error: GPUError, graph: Graph) -> GPUError:
    """`error` in terms of a slice, if it is the failure of a `slice_positions` in `graph`."""
    index = re.match(r"index (-?[0-9]+) is out of range", str(error.message))
    path = error._path
    while index and path and path[0] in range(len(graph.steps)):
        op = graph.steps[path[0]].op
        if isinstance(op, CheckIndex) and (size := slice_size(graph, path[0])) is not None:
            found = slice_out_of_range(int(index[1]), size, op.axis, op.length + size - 1)
            return found.at_step(*error._path)
        if not (path[1:] and path[1] in range(len(bodies := bodies_of(op)))):
            break
        graph, path = bodies[path[1]], path[2:]
    return error


def slice_size(graph: Graph, position: int) -> int | None:
    """The length of the slice whose start is checked by the step at `position`, if there is one."""
    op, _, shape, _ = graph.steps[position]
    if not isinstance(op, CheckIndex) or op.wraps or shape:
        return None
    sums = (x for x in graph.steps if x.op == Map("add") and x.operands[0] == position)
    return next((x.shape[0] for x in sums if graph.steps[x.operands[1]].op == Iota()), None)
