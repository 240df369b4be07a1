"""A scan as a tree of short ones, in which every kernel is elementwise.

The axis is cut into groups. The groups' totals are scanned, in the same way, and each group then
goes on from the total before it. The work is linear, a sum's error grows with the logarithm of its
length, and the order of operands is kept, so the operation need not commute or have an identity.
"""

import itertools
import math
from collections.abc import Callable
from typing import TypeAlias

from gpudsl.graph import node
from gpudsl.graph.node import Node, apply
from gpudsl.graph.primitives import Monoid

_GROUP = 8

Values: TypeAlias = tuple[Node, ...]
Operation: TypeAlias = Callable[[Values, Values], Values]

SCALAR_OP = {"sum": "add", "prod": "multiply", "min": "minimum", "max": "maximum"}


def running(monoid: Monoid, axis: int, x: Node) -> list[Node]:
    """What the primitive `Scan` gives."""
    shape = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    (result,) = scan(lambda a, b: (apply(SCALAR_OP[monoid], *a, *b),), (node.reshape(x, shape),))
    return [node.reshape(result, x.shape)]


def scan(operation: Operation, xs: Values) -> Values:
    """The running results along the middle one of three axes."""
    length = xs[0].shape[1]
    size = min(length, _GROUP)
    groups = -(-length // size)
    members = [tuple(_every(x, size, first, groups) for x in xs) for first in range(size)]
    results = list(itertools.accumulate(members, operation))
    if groups > 1:
        numbers = node.iota(groups)
        totals = scan(operation, results[-1])
        before = tuple(node.gather(x, apply("subtract", numbers, 1), 1) for x in totals)
        is_first = node.reshape(apply("equal", numbers, 0), (groups, 1))
        results = [
            tuple(
                map(apply, ["where"] * len(xs), [is_first] * len(xs), own, operation(before, own))
            )
            for own in results
        ]
    return tuple(_interleaved(parts, length) for parts in zip(*results, strict=True))


def _every(x: Node, step: int, first: int, count: int) -> Node:
    """Positions past the end repeat the last one. They change only results that are dropped."""
    if count * step == x.shape[1]:
        return node.take_ranges(x, node.along(x.shape, 1, range(first, count * step, step)))
    return node.gather(x, apply("add", apply("multiply", node.iota(count), step), first), 1)


def _interleaved(parts: Values, length: int) -> Node:
    outer, groups, inner = parts[0].shape
    shape = outer, groups * len(parts), inner
    places = (node.along(shape, 1, range(k, shape[1], len(parts))) for k in range(len(parts)))
    whole = node.assemble(shape, list(zip(parts, places, strict=True)))
    return node.take_ranges(whole, node.along(shape, 1, range(length)))
