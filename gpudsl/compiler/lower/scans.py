"""A scan as a tree of short ones, or on a CPU as long runs that each start from a known total."""

import math
from dataclasses import dataclass

import numpy as np

from gpudsl.base.dtypes import U32, U64, DType, extremes, is_float
from gpudsl.compiler.hardware import Limits
from gpudsl.graph import node
from gpudsl.graph.node import Node, apply
from gpudsl.graph.primitives import OPERATION_OF, Map, Monoid, Scan
from gpudsl.passes import tree_reduction

GROUP = 8
_MOST_PIECES = 256


@dataclass(frozen=True, slots=True)
class Scanning(Scan):
    """Scans each `piece` of each row of a matrix, on from its element of a second matrix."""

    piece: int


def neutral(monoid: str, dtype: DType) -> Node:
    """What `monoid` leaves every element as it is with. For a sum of floats that is -0."""
    low, high = extremes(dtype)
    value = {"sum": -0.0, "prod": 1, "min": high, "max": low}[monoid]
    return node.constant(np.array(value, dtype))


def totals(monoid: Monoid, x: Node, axis: int) -> Node:
    """Like `node.reduce`, but a sum of nothing but -0 is -0, as it is when they are added."""
    total = node.reduce(monoid, x, (axis,))
    if monoid != "sum" or not is_float(x.dtype):
        return total
    bits = Node(Map("bitcast"), (x,), x.shape, U64 if x.dtype.itemsize == 8 else U32)
    others = node.reduce("max", apply("bitwise_xor", bits, 1 << 8 * x.dtype.itemsize - 1), (axis,))
    return apply("where", apply("equal", others, 0), -0.0, total)


def running(monoid: Monoid, axis: int, limits: Limits, x: Node) -> list[Node]:
    """What the primitive `Scan` gives."""
    shape = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    if limits.long_tasks and shape[1] > GROUP and shape[2] == 1:
        result = _in_runs(monoid, node.reshape(x, shape[:2]), limits)
    else:
        rows = (node.reshape(x, shape),)
        (result,) = tree_reduction.scan(
            lambda a, b: (apply(OPERATION_OF[monoid], *a, *b),), rows, GROUP
        )
    return [node.reshape(result, x.shape)]


def _in_runs(monoid: Monoid, x: Node, limits: Limits) -> Node:
    """Too few rows to share out are cut into pieces, whose totals are scanned first."""
    rows, length = x.shape
    piece = max(limits.serial_work // 8, 1 << (length // _MOST_PIECES).bit_length())
    starts = node.broadcast(neutral(monoid, x.dtype), (rows, 1))
    if rows >= limits.rows or length < 4 * piece:
        piece = length
    else:
        before = (length - 1) // piece
        whole = node.take_ranges(x, [range(rows), range(before * piece)])
        each = totals(monoid, node.reshape(whole, (rows, before, piece)), 2)
        starts = node.concatenate([starts, node.reshape(each, (rows, before))], 1)
        starts = node.scan(monoid, starts, 1)
    return Node(Scanning(monoid, 1, piece), (x, starts), x.shape, x.dtype)
