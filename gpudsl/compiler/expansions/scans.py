"""A scan as a tree of short ones, in which every kernel is elementwise."""

import math

from gpudsl.graph import folding, node
from gpudsl.graph.node import Node, apply
from gpudsl.graph.primitives import Monoid

GROUP = 8
SCALAR_OP = {"sum": "add", "prod": "multiply", "min": "minimum", "max": "maximum"}


def running(monoid: Monoid, axis: int, x: Node) -> list[Node]:
    """What the primitive `Scan` gives."""
    shape = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    rows = (node.reshape(x, shape),)
    (result,) = folding.scan(lambda a, b: (apply(SCALAR_OP[monoid], *a, *b),), rows, GROUP)
    return [node.reshape(result, x.shape)]
