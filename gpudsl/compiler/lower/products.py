"""Lowers float products so that they overflow or underflow only if their true value does.

A device multiplies in any order, so a partial product can leave the range that the whole stays in.
Each factor is therefore split into a mantissa near 1 and an exponent. The exponents are added as
integers. The mantissas are multiplied in blocks too short to leave the range, and the product of
each block is split again.

                            m, e = frexp(%0)
    %1 = Reduce(prod) %0 ->  %1 = ldexp(Reduce(prod) m, Reduce(sum) e)

Scaling by a power of two is exact, so a result that was in range all along keeps its accuracy.
"""

import math
from functools import partial

import numpy as np

from gpudsl.base.dtypes import F32, I32, I64, DType, is_float
from gpudsl.compiler.hardware import TINY, Limits
from gpudsl.compiler.lower.facts import before_widening
from gpudsl.compiler.lower.gpu_scatters import heads, store_last
from gpudsl.compiler.lower.ops import ChunkedScan, Reduction
from gpudsl.compiler.lower.scans import GROUP, block_scan, identity
from gpudsl.compiler.lower.segments import by_position
from gpudsl.graph import node
from gpudsl.graph.graph import Graph, Step
from gpudsl.graph.node import Node, apply
from gpudsl.graph.primitives import Monoid, Reduce, Scan, Scatter
from gpudsl.graph.rewrite import Replacement, Rewriter, Rule, rewrite
from gpudsl.passes import tree_reduction
from gpudsl.passes.tree_reduction import Values

_MONOIDS: tuple[Monoid, Monoid] = "prod", "sum"  # Of the mantissas, and of the exponents.


def lower_products(graph: Graph, limits: Limits) -> Graph:
    """`graph` with no float product that can leave the range on the way to its result."""

    def lower(rewriter: Rewriter, step: Step) -> Replacement:
        if not (is_float(step.dtype) and step.nbytes):
            return None
        source = rewriter.steps[step.operands[-1]].shape
        match step.op:  # A product of two factors has no partial product.
            case Reduce("prod", axes) if math.prod(source[axis] for axis in axes) > 2:
                return _reduce(rewriter, step, axes)
            case Scan("prod", axis) if source[axis] > 2:
                return rewriter.expand(partial(_scan, axis, limits), *step.operands)[0]
            case Scatter("prod", ascending) if source[0] > 1:
                x = step.operands[0]
                stored = rewriter.reshape(before_widening(rewriter.steps, x), step.shape)
                scatter = partial(_scatter, ascending, limits)
                return rewriter.expand(scatter, stored, *step.operands)[0]
        return None

    return rewrite(graph, [Rule(Reduce | Scan | Scatter, lower)])


def _block(dtype: DType) -> int:
    """How many mantissas may be multiplied in a row. Each is within half a binade of 1."""
    return int(np.finfo(dtype).maxexp) * 7 // 4


def _frexp(x: Node, integer: DType = I64) -> Values:
    return apply("mantissa", x), node.elementwise("exponent", [x], integer)


def _ldexp(mantissa: Node, exponent: Node) -> list[Node]:
    return [node.elementwise("ldexp", [mantissa, exponent], mantissa.dtype)]


def _normalised(mantissa: Node, exponent: Node) -> Values:
    """The same number, with its mantissa near 1 again and room for any exponent."""
    mantissa, carry = _frexp(mantissa)
    return mantissa, apply("add", node.cast(exponent, I64), carry)


def _multiply(a: Values, b: Values) -> Values:
    return _normalised(apply("multiply", a[0], b[0]), apply("add", a[1], b[1]))


def _reduce(rewriter: Rewriter, step: Step, axes: tuple[int, ...]) -> int:
    """The two reductions of a stage are adjacent steps, so that fusion gives them one loop."""
    block, narrow = _block(step.dtype), I32 if step.dtype == F32 else I64
    factors = rewriter.expand(partial(_frexp, integer=narrow), *step.operands)
    for axis in reversed(axes):
        while (length := rewriter.steps[factors[0]].shape[axis]) > 1:
            totals = [
                rewriter.expand(partial(_fold, monoid, axis, block), x)[0]
                for monoid, x in zip(_MONOIDS, factors, strict=True)
            ]
            if length > block:
                totals = rewriter.expand(partial(_chunks_along, axis), *totals)
            factors = rewriter.expand(_normalised, *totals)
    return rewriter.expand(_ldexp, *factors)[0]


def _fold(monoid: Monoid, axis: int, block: int, x: Node) -> list[Node]:
    """The total of `axis` or, on a new first axis, that of each of several blocks."""
    if x.shape[axis] <= block:
        return [node.reduce(monoid, x, (axis,))]
    op = Reduction(monoid, (axis,), block)
    return [Node(op, (x,), *op.result_type([(x.shape, x.dtype)]))]


def _chunks_along(axis: int, *totals: Node) -> list[Node]:
    """Moves the first axis of a split reduction to the place of the `axis` that it reduced."""
    order = (*range(1, axis + 1), 0, *range(axis + 2, len(totals[0].shape)), axis + 1)
    moved = [node.transpose(x, order) for x in totals]
    return [node.reshape(x, x.shape[:-1]) for x in moved]


def _scan(axis: int, limits: Limits, x: Node) -> list[Node]:
    """The emitters keep the exponent apart themselves. A CPU thread scans a whole row."""
    if limits.gpu and x.shape[axis] > TINY:
        return [block_scan("prod", axis, limits, x)]
    outer, length, inner = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    factors = node.reshape(x, (outer, length, inner))
    if length > GROUP:
        rows = node.reshape(node.transpose(factors, (0, 2, 1)), (outer * inner, length))
        starts = node.broadcast(identity("prod", x.dtype), (outer * inner, 1))
        result = Node(ChunkedScan("prod", length), (rows, starts), rows.shape, x.dtype)
        result = node.transpose(node.reshape(result, (outer, inner, length)), (0, 2, 1))
    else:
        (result,) = _ldexp(*tree_reduction.scan(_multiply, _frexp(factors), GROUP))
    return [node.reshape(result, x.shape)]


def _scatter(
    ascending: bool, limits: Limits, stored: Node, x: Node, positions: Node, updates: Node
) -> list[Node]:
    """A segmented scan of the updates, sorted by position. The last of each segment is stored.

    `stored` is `x` before any widening. Rows are read from it, so that only they are converted.
    """
    (rows, width), (count,) = x.shape, positions.shape
    if not ascending:
        positions, updates = by_position(positions, updates, rows, limits)
    old = node.cast(node.gather(stored, node.cast(positions, I64), 0), x.dtype)
    if limits.gpu and count > TINY:
        results = block_scan("prod", 0, limits, updates, heads(positions, width), old)
        return [store_last("set", x, positions, results)]

    def within_segment(a: Values, b: Values) -> Values:
        joins, pairs = apply("equal", a[0], b[0]), zip(_multiply(a[1:], b[1:]), b[1:], strict=True)
        return b[0], *(apply("where", joins, *pair) for pair in pairs)

    old, new = (node.reshape(y, (1, count, width)) for y in (old, updates))
    keyed = node.reshape(positions, (1, count, 1)), *_frexp(new)
    totals = tree_reduction.scan(within_segment, keyed, GROUP)[1:]
    results = node.reshape(_ldexp(*_multiply(_frexp(old), totals))[0], updates.shape)
    return [node.scatter("set", x, node.cast(positions, I64), results, ascending=True)]
