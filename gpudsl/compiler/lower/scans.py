"""Lowers `Scan` to reduce-then-scan over long chunks, or else to a tree of short scans."""

import math
from functools import partial

import numpy as np

from gpudsl.base.dtypes import U32, U64, DType, extremes, is_float
from gpudsl.base.integers import ceil_div, next_power_of_two
from gpudsl.compiler.hardware import TINY, Limits
from gpudsl.compiler.lower.ops import ChunkedScan
from gpudsl.compiler.lower.scan_ops import BlockScan, ChunkTotals
from gpudsl.graph import node
from gpudsl.graph.graph import Graph, Step
from gpudsl.graph.node import Node, apply
from gpudsl.graph.primitives import OPERATION_OF, Monoid, Scan
from gpudsl.graph.rewrite import Rewriter, Rule, rewrite
from gpudsl.passes import tree_reduction

GROUP = 8  # The fan-in of the tree.
_MOST_CHUNKS = 256
_BLOCK_COLUMNS = 32  # A GPU's block scans this many side by side, if the axis is not the last.
_CHUNKS_PER_UNIT = 32  # Several times the blocks that are resident, to balance the load.
_ELEMENTS_PER_TOTAL = 4  # A chunk is this much longer than the list of totals that it may read.


def lower_scans(graph: Graph, limits: Limits) -> Graph:
    """`graph` with no `Scan`."""

    def lower(rewriter: Rewriter, step: Step) -> int:
        assert isinstance(step.op, Scan)
        if not step.nbytes:
            return step.operands[0]
        f = partial(_scan, step.op.monoid, step.op.axis, limits)
        return rewriter.expand(lambda x: [f(x)], *step.operands)[0]

    return rewrite(graph, [Rule(Scan, lower)])


def identity(monoid: str, dtype: DType) -> Node:
    """The identity element of `monoid`. For a sum of floats that is -0."""
    low, high = extremes(dtype)
    value = {"sum": -0.0, "prod": 1, "min": high, "max": low}[monoid]
    return node.constant(np.array(value, dtype))


def totals(monoid: Monoid, x: Node, axis: int) -> Node:
    """Like `node.reduce`, but a sum of nothing but -0 is -0, as it is in a scan."""
    total = node.reduce(monoid, x, (axis,))
    if monoid != "sum" or not is_float(x.dtype):
        return total
    bits = node.bitcast(x, U64 if x.dtype.itemsize == 8 else U32)
    others = node.reduce("max", apply("bitwise_xor", bits, 1 << 8 * x.dtype.itemsize - 1), (axis,))
    return apply("where", apply("equal", others, 0), -0.0, total)


def block_scan(monoid: Monoid, axis: int, limits: Limits, x: Node, *segments: Node) -> Node:
    """A GPU's scan. Long rows that would leave half of its units idle are cut into chunks.

    The axis must be longer than `TINY`, or fusion might unroll it.
    """
    length, columns = x.shape[axis], min(math.prod(x.shape[axis + 1 :]), _BLOCK_COLUMNS)
    blocks = ceil_div(math.prod(x.shape), length * columns)
    least = max(limits.serial_work // (4 * columns), math.isqrt(_ELEMENTS_PER_TOTAL * length))
    chunk = next_power_of_two(max(least, length * blocks // (_CHUNKS_PER_UNIT * limits.rows)))
    if 2 * blocks > limits.rows or length <= 4 * chunk:
        return Node(BlockScan(monoid, axis), (x, *segments), x.shape, x.dtype)
    op, operands = ChunkTotals(monoid, axis, chunk), (x, *segments)
    partials = Node(op, operands, *op.result_type([(y.shape, y.dtype) for y in operands]))
    return Node(BlockScan(monoid, axis, chunk), (*operands, partials), x.shape, x.dtype)


def _scan(monoid: Monoid, axis: int, limits: Limits, x: Node) -> Node:
    if limits.gpu and x.shape[axis] > TINY:
        return block_scan(monoid, axis, limits, x)
    shape = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    if limits.long_tasks and shape[1] > GROUP and shape[2] == 1:
        result = _reduce_then_scan(monoid, node.reshape(x, shape[:2]), limits)
    else:
        rows = (node.reshape(x, shape),)
        (result,) = tree_reduction.scan(
            lambda a, b: (apply(OPERATION_OF[monoid], *a, *b),), rows, GROUP
        )
    return node.reshape(result, x.shape)


def _reduce_then_scan(monoid: Monoid, x: Node, limits: Limits) -> Node:
    """Rows too few to keep all threads busy are cut into chunks, whose totals are scanned first."""
    rows, length = x.shape
    chunk = max(limits.serial_work // 8, 1 << (length // _MOST_CHUNKS).bit_length())
    starts = node.broadcast(identity(monoid, x.dtype), (rows, 1))
    if rows >= limits.rows or length < 4 * chunk:
        chunk = length
    else:
        count = (length - 1) // chunk  # All chunks but the last.
        leading = node.take_ranges(x, [range(rows), range(count * chunk)])
        partials = totals(monoid, node.reshape(leading, (rows, count, chunk)), 2)
        starts = node.concatenate([starts, node.reshape(partials, (rows, count))], 1)
        starts = _scan(monoid, 1, limits, starts)
    return Node(ChunkedScan(monoid, chunk), (x, starts), x.shape, x.dtype)
