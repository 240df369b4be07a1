"""Lowers `Sort` to merge sort or radix sort, over 64-bit words that hold a key above a position.

The position makes each word unique, so the sort is stable. A key too wide to share a word is sorted
a digit at a time, from the lowest.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpudsl.base.dtypes import F32, F64, I64, U32, U64, accumulator, is_float
from gpudsl.base.errors import require
from gpudsl.base.integers import ceil_div
from gpudsl.compiler.hardware import Limits
from gpudsl.compiler.lower.ops import CustomCall
from gpudsl.graph import node
from gpudsl.graph.graph import Graph, Step, TensorType
from gpudsl.graph.node import Node, apply
from gpudsl.graph.primitives import Gather, Sort
from gpudsl.graph.rewrite import Replacement, Rewriter, Rule, rewrite

_MOST_DIGIT_BITS = 11  # A cache line for each value of a digit then stays in cache.
_CHUNK_WORDS, _MOST_CHUNKS = 1 << 16, 64  # How a row is shared among the tasks of a radix pass.


@dataclass(frozen=True, slots=True)
class MergeRuns(CustomCall):
    """Merges neighbouring sorted runs of `width`, along each row of a matrix of uint64."""

    rows: int
    length: int
    width: int

    def result_type(self, operands: Sequence[TensorType]) -> TensorType:
        require(list(operands) == [((self.rows, self.length), U64)], "its operand does not fit")
        return operands[0]

    def summary(self) -> str:
        return f"[{self.rows}, {self.length}] merge runs of {self.width}"

    def footprint(self) -> int:
        return 2 * U64.itemsize * self.rows * self.length


@dataclass(frozen=True, slots=True)
class RadixPass(CustomCall):
    """Half of a pass of LSD radix sort over each row of a matrix of uint64.

    The digit is `bits` bits from `shift` on, and each row is cut into `chunks`. Without `moves`, it
    gives each chunk's histogram of digits. With it, it takes those too, and orders the row stably.
    """

    rows: int
    length: int
    shift: int
    bits: int
    chunks: int
    moves: bool

    def result_type(self, operands: Sequence[TensorType]) -> TensorType:
        words = (self.rows, self.length), U64
        counts = (self.rows, self.chunks, 1 << self.bits), U32
        require(list(operands) == [words, counts][: 1 + self.moves], "its operands do not fit")
        return words if self.moves else counts

    def summary(self) -> str:
        what = f"{'order by' if self.moves else 'count'} bits {self.shift}:{self.shift + self.bits}"
        return f"[{self.rows}, {self.length}] {what}"

    def footprint(self) -> int:
        return (1 + self.moves) * U64.itemsize * self.rows * self.length


def lower_sorts(graph: Graph, limits: Limits) -> Graph:
    """`graph` with no `Sort`."""

    def sort_by_key(rewriter: Rewriter, step: Step) -> Replacement:
        """A gather that is the only use of a sort becomes a key-value sort."""
        values, order = step.operands
        op, keys, _, _ = rewriter.steps[order]
        if not (isinstance(op, Sort) and rewriter.is_sole_use(1)):
            return None
        if not _fit_one_word(rewriter.steps[keys[0]], rewriter.steps[values], limits):
            return None
        return rewriter.expand(_key_value_sort, *keys, values)[0]

    def order_of(x: Node) -> list[Node]:
        keys, bits = _keys(node.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1])))
        return [node.reshape(argsort(keys, bits, limits), x.shape)]

    def lower(rewriter: Rewriter, step: Step) -> Replacement:
        if not step.nbytes:
            return rewriter.full(0, step.shape, I64)
        return rewriter.expand(order_of, *step.operands)[0]

    if Sort not in graph.op_types:
        return graph
    return rewrite(rewrite(graph, [Rule(Gather, sort_by_key)]), [Rule(Sort, lower)])


def _fit_one_word(keys: Step, values: Step, limits: Limits) -> bool:
    """Whether these are vectors long enough for radix sort, whose elements fit a word together."""
    if len(keys.shape) != 1 or values.shape != keys.shape:
        return False
    if max(keys.dtype.itemsize, values.dtype.itemsize) > U32.itemsize:
        return False
    if is_float(values.dtype) and values.dtype != F32:  # To widen one may change a NaN's bits.
        return False
    bits = 32 if is_float(keys.dtype) else 8 * keys.dtype.itemsize
    return _by_radix((keys.shape[0] - 1).bit_length(), bits, limits)


def _key_value_sort(x: Node, values: Node) -> list[Node]:
    """`values` in the order that sorts `x`. Each takes its position's place, and saves a gather.

    A radix pass is stable by itself, so it does not need the position.
    """
    keys, bits = _keys(x)
    raw = node.bitcast(values, U32) if values.dtype == F32 else values
    words = apply("multiply", keys, 1 << 32)
    words = apply("bitwise_or", words, node.cast(node.cast(raw, U32), U64))
    words = _radix_sort(node.reshape(words, (1, *x.shape)), 32, bits)
    raw = node.cast(node.reshape(words, x.shape), U32)
    return [node.bitcast(raw, F32) if values.dtype == F32 else node.cast(raw, values.dtype)]


def argsort(keys: Node, bits: int, limits: Limits) -> Node:
    """The positions that sort each row of a matrix of uint64, which use only their low `bits`."""
    rows, length = keys.shape
    low = (length - 1).bit_length()
    starts = node.reshape(apply("multiply", node.iota(rows), length), (rows, 1))

    def permuted(x: Node, order: Node) -> Node:
        return node.gather(node.reshape(x, (rows * length,)), apply("add", order, starts), 0)

    order = None
    for shift in range(0, max(bits, 1), 64 - low):
        digits = apply("bitwise_right_shift", permuted(keys, order) if order else keys, shift)
        words = apply("multiply", digits, 1 << low)
        words = apply("bitwise_or", words, node.cast(node.iota(length), U64))
        width = min(64 - low, bits - shift)
        words = (
            _radix_sort(words, low, width) if _by_radix(low, width, limits) else _merge_sort(words)
        )
        moves = node.cast(apply("bitwise_and", words, (1 << low) - 1), I64)
        order = permuted(order, moves) if order else moves
    assert order is not None
    return order


def _merge_sort(words: Node) -> Node:
    rows, length = words.shape
    for level in range((length - 1).bit_length()):
        words = Node(MergeRuns(rows, length, 1 << level), (words,), words.shape, U64)
    return words


def _radix_sort(words: Node, shift: int, bits: int) -> Node:
    """Sorts each row of `words` by `bits` bits from `shift` on."""
    rows, length = words.shape
    passes = _radix_pass_count((length - 1).bit_length(), bits)
    chunks = max(1, min(length // _CHUNK_WORDS, _MOST_CHUNKS))
    ends = [shift + bits * k // max(passes, 1) for k in range(passes + 1)]
    for start, stop in itertools.pairwise(ends):
        count = RadixPass(rows, length, start, stop - start, chunks, moves=False)
        counts = Node(count, (words,), *count.result_type([(words.shape, U64)]))
        words = Node(replace(count, moves=True), (words, counts), words.shape, U64)
    return words


def _by_radix(levels: int, bits: int, limits: Limits) -> bool:
    """Whether radix sort on keys of so many `bits` beats so many `levels` of merging."""
    return limits.long_tasks and levels < 32 and 2 * _radix_pass_count(levels, bits) <= levels


def _radix_pass_count(levels: int, bits: int) -> int:
    return ceil_div(bits, max(1, min(levels - 2, _MOST_DIGIT_BITS)))


def _keys(x: Node) -> tuple[Node, int]:
    """Unsigned integers in the order of `x`, and their width. Zeros tie, as do NaNs."""
    if not is_float(x.dtype):
        keys = node.cast(x, U64)
        if x.dtype.kind == "i":
            keys = apply("add", keys, 1 << 8 * x.dtype.itemsize - 1)
        return keys, 8 * x.dtype.itemsize
    # By its bits alone, since a device that flushes subnormals would find them all equal.
    x, unsigned = node.cast(x, accumulator(x.dtype)), U64 if x.dtype == F64 else U32
    sign = 1 << 8 * unsigned.itemsize - 1
    bits = node.bitcast(x, unsigned)
    magnitude = apply("bitwise_and", bits, sign - 1)
    negative = apply("less_equal", sign, bits)
    keys = apply(
        "where", negative, apply("subtract", sign, magnitude), apply("add", magnitude, sign)
    )
    is_nan = apply("less", int(np.array(np.inf, x.dtype).view(unsigned)), magnitude)
    return node.cast(apply("where", is_nan, 2 * sign - 1, keys), U64), 8 * unsigned.itemsize
