"""Scatters that threads share with neither order nor atomics.

On a CPU each thread can have a copy of the result. On a GPU the updates are sorted by position, and
those for one position are folded by a scan that starts afresh where the position changes. Each row
of the result then looks for its own last update.
"""

from dataclasses import dataclass

import numpy as np

from gpudsl.base.dtypes import U64
from gpudsl.compiler.hardware import Limits
from gpudsl.compiler.lower.scans import GROUP, neutral, totals
from gpudsl.compiler.lower.sorts import argsort
from gpudsl.graph import node
from gpudsl.graph.graph import Shape
from gpudsl.graph.node import Node, apply
from gpudsl.graph.primitives import OPERATION_OF, Scatter
from gpudsl.passes.tree_reduction import Values, scan

_MOST_PIECES = 16
_UPDATES_PER_ROW = 8  # For each piece, or its own copy of the result would cost more than it saves.


@dataclass(frozen=True, slots=True)
class Spreading(Scatter):
    """Each `piece` of the updates goes to a matrix of its own, along a new first axis."""

    piece: int = 0


def piece_for(op: Scatter, rows: int, updates: Shape, limits: Limits) -> int | None:
    """How many updates one thread of a CPU takes, or None if it takes them all."""
    count, width = updates
    most = min(
        _MOST_PIECES, count * width // limits.serial_work, count // (_UPDATES_PER_ROW * rows)
    )
    return None if op.combine == "set" or most < 2 else -(-count >> most.bit_length() - 1)


def in_pieces(op: Scatter, piece: int, x: Node, positions: Node, updates: Node) -> list[Node]:
    """What the primitive `Scatter` gives, as the total of several that start from nothing."""
    assert op.combine != "set"
    blank = node.broadcast(neutral(op.combine, x.dtype), (-(-updates.shape[0] // piece), *x.shape))
    each = Spreading(op.combine, piece=piece)
    parts = totals(op.combine, Node(each, (blank, positions, updates), blank.shape, x.dtype), 0)
    return [apply(OPERATION_OF[op.combine], x, node.reshape(parts, x.shape))]


def in_parallel(op: Scatter, limits: Limits, x: Node, positions: Node, updates: Node) -> list[Node]:
    """What the primitive `Scatter` gives."""
    (rows, _), (count,) = x.shape, positions.shape
    if not op.ascending:
        inside = apply("minimum", node.cast(positions, U64), rows)  # Negative ones become `rows`.
        keys = node.reshape(inside, (1, count))
        order = node.reshape(argsort(keys, rows.bit_length(), limits), (count,))
        positions = node.cast(node.gather(inside, order, 0), positions.dtype)
        updates = node.gather(updates, order, 0)
    if op.combine != "set":
        updates = _folded(OPERATION_OF[op.combine], positions, updates)
    last = _last_not_above(positions, node.iota(rows))
    found = apply("equal", node.gather(positions, last, 0), node.iota(rows))
    new = node.gather(updates, last, 0)
    if op.combine != "set":
        new = apply(OPERATION_OF[op.combine], x, new)
    return [apply("where", node.reshape(found, (rows, 1)), new, x)]


def _folded(name: str, positions: Node, updates: Node) -> Node:
    """Each update, combined with those before it that have its position."""
    count, width = updates.shape

    def within_a_run(a: Values, b: Values) -> Values:
        return b[0], apply("where", apply("equal", a[0], b[0]), apply(name, a[1], b[1]), b[1])

    pair = node.reshape(positions, (1, count, 1)), node.reshape(updates, (1, count, width))
    return node.reshape(scan(within_a_run, pair, GROUP)[1], updates.shape)


def _last_not_above(ascending: Node, wanted: Node) -> Node:
    """A binary search. It gives 0 where all are above, and may pass the end where none is."""
    found = node.constant(np.int64(0))
    for bit in reversed(range((ascending.shape[0] - 1).bit_length())):
        probe = apply("add", found, 1 << bit)
        fits = apply("less_equal", node.gather(ascending, probe, 0), wanted)
        found = apply("where", fits, probe, found)
    return node.broadcast(found, wanted.shape)
