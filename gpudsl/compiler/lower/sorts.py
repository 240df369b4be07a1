"""A sort as passes over words that hold a key above a position: by merging, or by radix.

The position makes each word unique, so the sort is stable. A key too wide to share a word is sorted
a digit at a time, from the lowest.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from gpudsl.base.dtypes import F32, F64, I64, U32, U64, accumulator, is_float
from gpudsl.compiler.hardware import Limits
from gpudsl.graph import node
from gpudsl.graph.graph import Step
from gpudsl.graph.node import Node, apply
from gpudsl.graph.primitives import Map, Sort

_MOST_DIGIT_BITS = 11  # A line of memory for each value of a digit then stays in cache.


@dataclass(frozen=True, slots=True)
class Merge(Sort):
    """Merges neighbouring sorted runs of `width` uint64, along each row of a matrix."""

    width: int


@dataclass(frozen=True, slots=True)
class Radix(Sort):
    """Orders each row of a matrix of uint64, stably, by `bits` bits from `shift` on."""

    shift: int
    bits: int


def order_of(limits: Limits, x: Node) -> list[Node]:
    """What the primitive `Sort` gives."""
    keys, bits = _keys(node.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1])))
    return [node.reshape(argsort(keys, bits, limits), x.shape)]


def can_carry(keys: Step, values: Step, limits: Limits) -> bool:
    """Whether `carried` applies: to long vectors, whose key and value fit one word together."""
    if len(keys.shape) != 1 or values.shape != keys.shape:
        return False
    if max(keys.dtype.itemsize, values.dtype.itemsize) > U32.itemsize:
        return False
    if is_float(values.dtype) and values.dtype != F32:  # To widen one may change a NaN's bits.
        return False
    bits = 32 if is_float(keys.dtype) else 8 * keys.dtype.itemsize
    return _by_radix((keys.shape[0] - 1).bit_length(), bits, limits)


def carried(x: Node, values: Node) -> list[Node]:
    """`values` in the order that sorts `x`. Each takes its position's place, and saves a gather.

    A radix pass is stable by itself, so it does not need the position.
    """
    keys, bits = _keys(x)
    raw = Node(Map("bitcast"), (values,), x.shape, U32) if values.dtype == F32 else values
    words = apply("multiply", keys, 1 << 32)
    words = apply("bitwise_or", words, node.cast(node.cast(raw, U32), U64))
    words = node.reshape(words, (1, *x.shape))
    for each in _radix_passes((x.shape[0] - 1).bit_length(), 32, bits):
        words = Node(each, (words,), words.shape, U64)
    raw = node.cast(node.reshape(words, x.shape), U32)
    if values.dtype == F32:
        return [Node(Map("bitcast"), (raw,), x.shape, F32)]
    return [node.cast(raw, values.dtype)]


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
        for each in _passes(low, min(64 - low, bits - shift), limits):
            words = Node(each, (words,), words.shape, U64)
        moves = node.cast(apply("bitwise_and", words, (1 << low) - 1), I64)
        order = permuted(order, moves) if order else moves
    assert order is not None
    return order


def _passes(low: int, bits: int, limits: Limits) -> list[Merge] | list[Radix]:
    """What sorts words by the `bits` above their `low` ones, which count up along each row."""
    if _by_radix(low, bits, limits):
        return _radix_passes(low, low, bits)
    return [Merge(1 << level) for level in range(low)]


def _by_radix(levels: int, bits: int, limits: Limits) -> bool:
    """Whether that beats so many `levels` of merging."""
    return limits.long_tasks and levels < 32 and 2 * len(_radix_passes(levels, 0, bits)) <= levels


def _radix_passes(levels: int, shift: int, bits: int) -> list[Radix]:
    count = -(-bits // max(1, min(levels - 2, _MOST_DIGIT_BITS)))
    ends = [shift + bits * k // max(count, 1) for k in range(count + 1)]
    return [Radix(start, stop - start) for start, stop in itertools.pairwise(ends)]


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
    bits = Node(Map("bitcast"), (x,), x.shape, unsigned)
    size = apply("bitwise_and", bits, sign - 1)
    negative = apply("less_equal", sign, bits)
    keys = apply("where", negative, apply("subtract", sign, size), apply("add", size, sign))
    is_nan = apply("less", int(np.array(np.inf, x.dtype).view(unsigned)), size)
    return node.cast(apply("where", is_nan, 2 * sign - 1, keys), U64), 8 * unsigned.itemsize
