"""Lowers the sort of a matrix's rows for a GPU.

a row that fits shared memory  ->  one sort of tiles
the start of a longer row      ->  rounds in which each tile keeps only its own start
any other row                  ->  an LSD radix sort: count, scan and scatter for each digit

Elements keep their bits throughout. Each kernel makes the keys anew. One sort gives all that a
graph wants of the same rows in the same order.
"""

from collections import Counter
from dataclasses import replace

from gpudsl.base.dtypes import I64, DType, is_float
from gpudsl.base.integers import ceil_div
from gpudsl.compiler.hardware import CodegenTarget
from gpudsl.compiler.lower.gpu_sort_ops import (
    DIGIT_BITS,
    LONGEST_RADIX_TILE,
    Partitions,
    RadixCount,
    RadixScan,
    RadixScatter,
    Results,
    SortedRows,
    TileSort,
    longest_tile,
)
from gpudsl.compiler.lower.ops import CustomCall, SecondResult
from gpudsl.compiler.lower.sort_ops import Order
from gpudsl.graph import node
from gpudsl.graph.graph import Graph, Step
from gpudsl.graph.node import Node
from gpudsl.graph.primitives import Map, Reshape, Transpose
from gpudsl.graph.rewrite import Replacement, Rewriter, Rule, rewrite

VALUES, POSITIONS, BOTH = Results(True, None), Results(False, I64), Results(True, I64)

_LEAST_REDUCTION = 4  # A round of selection must leave no more than one element in this many.
_PARTITIONS_PER_UNIT = 8  # About twice the blocks that are resident. More only add counters.


def selects(target: CodegenTarget, dtype: DType, count: int, length: int) -> bool:
    """Whether the first `count` of a row's sort cost less than all of it."""
    tile = longest_tile(dtype, target.spec.shared_bytes)
    return count < length and (length <= tile or count * _LEAST_REDUCTION <= tile)


def request(order: Order, wanted: Results, x: Node, *, count: int | None = None) -> list[Node]:
    """The results of `sort`, as steps that `lower_sorted_rows` can make share their kernels."""
    kinds = [False] * wanted.values + [True] * (wanted.positions is not None)
    ops = (SortedRows(order, count or x.shape[1], positions) for positions in kinds)
    return [Node(op, (x,), *op.result_type([(x.shape, x.dtype)])) for op in ops]


def lower_sorted_rows(graph: Graph, target: CodegenTarget) -> Graph:
    """`graph` with no `SortedRows`. Its equal steps must have been merged."""

    def fold_negation(rewriter: Rewriter, step: Step) -> Replacement:
        """The positions of `-x` are those of `x` in the opposite order."""
        assert isinstance(step.op, SortedRows)
        order, is_alone = step.op.order, not _longest_wanted(rewriter)[False]
        if order.descending or not is_alone:
            return None
        x = _negated(rewriter, *step.operands)
        op = replace(step.op, order=order._replace(descending=True))
        return None if x is None else rewriter.keep(step._replace(op=op, operands=(x,)))

    def lower(rewriter: Rewriter, step: Step) -> Replacement:
        op, longest = step.op, _longest_wanted(rewriter)
        assert isinstance(op, SortedRows)
        wanted = BOTH if longest[False] == longest[True] else POSITIONS if op.positions else VALUES

        def start(x: Node) -> list[Node]:
            results = sort(target, op.order, wanted, x, count=longest[op.positions])
            result = results[-1] if op.positions else results[0]
            return [node.take_ranges(result, list(map(range, step.shape)))]

        return rewriter.expand(start, *step.operands)[0]

    for rule in fold_negation, lower:
        graph = rewrite(graph, [Rule(SortedRows, rule)], cse=True)
    return graph


def _longest_wanted(rewriter: Rewriter) -> Counter[bool]:
    """The most positions (True) and elements (False) that are used of the current step's sort."""
    graph, longest = rewriter.source, Counter[bool]()
    own = graph.steps[rewriter.position]
    assert isinstance(own.op, SortedRows)
    for (op, operands, _, _), uses in zip(graph.steps, graph.use_counts, strict=True):
        if (
            isinstance(op, SortedRows)
            and uses
            and (op.order, operands) == (own.op.order, own.operands)
        ):
            longest[op.positions] = max(longest[op.positions], op.count)
    return longest


def _negated(rewriter: Rewriter, step_id: int) -> int | None:
    """If a step is a view of `-x`, or of `~x` for integers, the same view of `x`."""
    op, operands, _, dtype = step = rewriter.steps[step_id]
    if op == Map("negative" if is_float(dtype) else "bitwise_invert"):
        return operands[0]
    if isinstance(op, Reshape | Transpose) and (x := _negated(rewriter, *operands)) is not None:
        return rewriter.keep(step._replace(operands=(x,)))
    return None


def sort(
    target: CodegenTarget,
    order: Order,
    wanted: Results,
    x: Node,
    *,
    count: int | None = None,
    bits: int | None = None,
) -> list[Node]:
    """The `wanted` results of a stable sort of each row, or the first `count` of those.

    With `bits`, the elements are unsigned, and use only that many.
    """
    (rows, length), tile = x.shape, longest_tile(x.dtype, target.spec.shared_bytes)
    count = length if count is None else count
    if length <= tile or selects(target, x.dtype, count, length):
        return _by_tiles(order, wanted, x, count, tile)
    bits = 8 * x.dtype.itemsize if bits is None else max(bits, 1)
    results = _by_digits(order, wanted, x, bits, _PARTITIONS_PER_UNIT * target.spec.units)
    return [node.take_ranges(y, [range(rows), range(count)]) for y in results]


def _by_tiles(order: Order, wanted: Results, x: Node, count: int, tile: int) -> list[Node]:
    """The survivors of each round stay in the order of their tiles, so ties keep theirs."""
    operands = [x]
    while True:
        rows, length = operands[0].shape
        results = wanted if length <= tile else wanted._replace(values=True)
        op = TileSort(rows, length, order, min(length, tile), count, _carried(operands), results)
        operands = _call(op, *operands)
        if length <= tile:
            return operands


def _by_digits(order: Order, wanted: Results, x: Node, bits: int, blocks: int) -> list[Node]:
    (rows, length), operands = x.shape, [x]
    tiles = ceil_div(length, LONGEST_RADIX_TILE * ceil_div(blocks, rows))
    partitions = Partitions(rows, length, tiles * LONGEST_RADIX_TILE)
    between = Results(True, None if wanted.positions is None else partitions.counter)
    for shift in range(0, bits, DIGIT_BITS):
        counts = _call(RadixCount(partitions, order, shift), operands[0])
        offsets = _call(RadixScan(partitions), *counts)
        results = between if shift + DIGIT_BITS < bits else wanted
        op = RadixScatter(partitions, order, shift, _carried(operands), results)
        operands = _call(op, *operands, *offsets)
    return operands


def _carried(operands: list[Node]) -> DType | None:
    """The dtype of the positions that come with the elements, if any do."""
    return operands[1].dtype if len(operands) > 1 else None


def _call(op: CustomCall, *operands: Node) -> list[Node]:
    first = Node(op, operands, *op.result_type([(x.shape, x.dtype) for x in operands]))
    second = op.second_type()
    return [first, Node(SecondResult(op), (first,), *second)] if second else [first]
