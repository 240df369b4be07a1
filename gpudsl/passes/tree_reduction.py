"""Reductions and scans by any associative operation, as trees of elementwise work.

The axis is cut into short groups, and the groups' totals are folded in the same way. The work is
linear, and a sum's error grows with the logarithm of its length. The operation need not commute or
have an identity: it only ever combines the totals of two adjacent runs of elements.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from gpudsl.graph import node
from gpudsl.graph.node import Node

Values: TypeAlias = tuple[Node, ...]  # Each has three axes, and work goes along the middle one.
Operation: TypeAlias = Callable[[Values, Values], Values]


def reduce(operation: Operation, xs: Values, group: int) -> Values:
    """The total of an axis that is not empty, which stays with length 1."""
    while (length := xs[0].shape[1]) > 1:
        size = min(group, length)
        end = length - length % size
        totals = functools.reduce(operation, _columns(xs, 0, end, size))
        remainders = _take(xs, range(end, length))
        xs = tuple(node.concatenate(pair, 1) for pair in zip(totals, remainders, strict=True))
    return xs


def scan(operation: Operation, xs: Values, group: int) -> Values:
    """The inclusive scan. Each group after the first starts from the total of those before it."""
    length = xs[0].shape[1]
    if length < 2 or any(0 in x.shape for x in xs):
        return xs
    size = min(group, length)
    end = length - length % size
    parts: list[tuple[Values, range]] = []

    def scan_groups(carry: Sequence[Values], start: int, stop: int, step: int) -> Values:
        results = list(itertools.accumulate([*carry, *_columns(xs, start, stop, step)], operation))
        positions = (range(first, stop, step) for first in range(start, start + step))
        parts.extend(zip(results[len(carry) :], positions, strict=True))
        return results[-1]

    last = scan_groups([], 0, size, size)
    if end > size:
        totals = scan(operation, functools.reduce(operation, _columns(xs, 0, end, size)), group)
        count = end // size
        scan_groups([_take(totals, range(count - 1))], size, end, size)
        last = _take(totals, range(count - 1, count))
    if end < length:
        scan_groups([last], end, length, length - end)
    return tuple(
        node.assemble(x.shape, [(part[k], node.along(x.shape, 1, span)) for part, span in parts])
        for k, x in enumerate(xs)
    )


def _columns(xs: Values, start: int, stop: int, size: int) -> list[Values]:
    """For the groups of `size` in a range: all their first elements, their second, and so on."""
    return [_take(xs, range(first, stop, size)) for first in range(start, start + size)]


def _take(xs: Values, positions: range) -> Values:
    return tuple(node.take_ranges(x, node.along(x.shape, 1, positions)) for x in xs)
