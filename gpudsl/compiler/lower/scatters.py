"""Lowers `Scatter` so that threads can share it, deterministically and with no atomics.

On a CPU each thread may get a private copy of the result. On a GPU the updates are sorted by
position and combined by a segmented scan. Each row of the result then finds its own last update by
binary search.
"""

from functools import partial

import numpy as np

from gpudsl.base.dtypes import F32, F64, U64
from gpudsl.base.integers import ceil_div
from gpudsl.compiler.hardware import Limits
from gpudsl.compiler.lower.ops import PrivatisedScatter
from gpudsl.compiler.lower.scans import GROUP, identity, totals
from gpudsl.compiler.lower.sorts import argsort
from gpudsl.graph import node
from gpudsl.graph.graph import Graph, Step
from gpudsl.graph.node import Node, apply
from gpudsl.graph.primitives import OPERATION_OF, Scatter
from gpudsl.graph.rewrite import Replacement, Rewriter, Rule, rewrite
from gpudsl.passes.tree_reduction import Values, scan

_MOST_COPIES = 16
_UPDATES_PER_ROW = 8  # For each private copy, or it would cost more than it saves.
_SHORT_SCATTER = 64  # A float32 sum of no more terms than this is accurate enough when serial.


def lower_scatters(graph: Graph, limits: Limits) -> Graph:
    """`graph` with only such scatters as one thread does in order."""

    def lower(rewriter: Rewriter, step: Step) -> Replacement:
        assert isinstance(step.op, Scatter)
        (count,) = rewriter.steps[step.operands[1]].shape
        if not (count and step.nbytes):
            return step.operands[0]
        if count == 1:
            return None
        algorithm = _privatised if limits.long_tasks else _by_sorting
        return rewriter.expand(partial(algorithm, step.op, limits), *step.operands)[0]

    return rewrite(graph, [Rule(Scatter, lower)])


def _privatised(op: Scatter, limits: Limits, x: Node, positions: Node, updates: Node) -> list[Node]:
    count, width = updates.shape
    if x.dtype == F32 and op.combine in ("sum", "prod") and count > _SHORT_SCATTER:
        (wide,) = _privatised(op, limits, node.cast(x, F64), positions, node.cast(updates, F64))
        return [node.cast(wide, F32)]
    most = min(
        _MOST_COPIES, count * width // limits.serial_work, count // (_UPDATES_PER_ROW * x.shape[0])
    )
    if op.combine == "set" or most < 2:
        return [Node(op, (x, positions, updates), x.shape, x.dtype)]
    chunk = ceil_div(count, 1 << most.bit_length() - 1)
    blank = node.broadcast(identity(op.combine, x.dtype), (ceil_div(count, chunk), *x.shape))
    operands = blank, positions, updates
    copies = Node(PrivatisedScatter(op.combine, chunk), operands, blank.shape, x.dtype)
    return [
        apply(OPERATION_OF[op.combine], x, node.reshape(totals(op.combine, copies, 0), x.shape))
    ]


def _by_sorting(op: Scatter, limits: Limits, x: Node, positions: Node, updates: Node) -> list[Node]:
    (rows, _), (count,) = x.shape, positions.shape
    if not op.ascending:
        inside = apply("minimum", node.cast(positions, U64), rows)  # Negative ones become `rows`.
        keys = node.reshape(inside, (1, count))
        order = node.reshape(argsort(keys, rows.bit_length(), limits), (count,))
        positions = node.cast(node.gather(inside, order, 0), positions.dtype)
        updates = node.gather(updates, order, 0)
    if op.combine != "set":
        updates = _segmented_scan(OPERATION_OF[op.combine], positions, updates)
    last = _last_not_above(positions, node.iota(rows))
    found = apply("equal", node.gather(positions, last, 0), node.iota(rows))
    new = node.gather(updates, last, 0)
    if op.combine != "set":
        new = apply(OPERATION_OF[op.combine], x, new)
    return [apply("where", node.reshape(found, (rows, 1)), new, x)]


def _segmented_scan(name: str, positions: Node, updates: Node) -> Node:
    """Each update, combined with those before it that have its position."""
    count, width = updates.shape

    def within_segment(a: Values, b: Values) -> Values:
        return b[0], apply("where", apply("equal", a[0], b[0]), apply(name, a[1], b[1]), b[1])

    pair = node.reshape(positions, (1, count, 1)), node.reshape(updates, (1, count, width))
    return node.reshape(scan(within_segment, pair, GROUP)[1], updates.shape)


def _last_not_above(ascending: Node, wanted: Node) -> Node:
    """A binary search. It gives 0 where all are above, and may pass the end where none is."""
    found = node.constant(np.int64(0))
    for bit in reversed(range((ascending.shape[0] - 1).bit_length())):
        probe = apply("add", found, 1 << bit)
        fits = apply("less_equal", node.gather(ascending, probe, 0), wanted)
        found = apply("where", fits, probe, found)
    return node.broadcast(found, wanted.shape)
