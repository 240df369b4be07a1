"""Lowers the sort of a matrix's rows for a GPU.

a row that fits shared memory  ->  one sort of tiles
the start of a longer row      ->  rounds in which each tile keeps only its own start
any other row                  ->  an LSD radix sort: count, scan and scatter for each digit

Elements keep their bits throughout. Each kernel makes the keys anew.
"""

from gpudsl.base.dtypes import I64, DType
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
    TileSort,
    longest_tile,
)
from gpudsl.compiler.lower.ops import CustomCall, SecondResult
from gpudsl.compiler.lower.sort_ops import Order
from gpudsl.graph import node
from gpudsl.graph.node import Node

VALUES, POSITIONS, BOTH = Results(True, None), Results(False, I64), Results(True, I64)

_LEAST_REDUCTION = 4  # A round of selection must leave no more than one element in this many.
_PARTITIONS_PER_UNIT = 8  # About twice the blocks that are resident. More only add counters.


def selects(target: CodegenTarget, dtype: DType, count: int, length: int) -> bool:
    """Whether the first `count` of a row's sort cost less than all of it."""
    tile = longest_tile(dtype, target.spec.shared_bytes)
    return count < length and (length <= tile or count * _LEAST_REDUCTION <= tile)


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
