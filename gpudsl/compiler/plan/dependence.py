"""Dependence testing: whether two affine accesses can touch one element, or do so from two strips.

That is a linear equation in bounded integers. The strides of a dense array nest, so a search from
the largest stride down meets only a few candidates at each level.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from typing import NamedTuple

from gpudsl.compiler.fusion.affine import Affine, Axis

_MOST_CANDIDATES = 500  # A search that takes more gives up, and assumes a dependence.


class Access(NamedTuple):
    """The element at `offset`, plus `stride` times something in `range(length)`."""

    offset: Affine
    stride: int = 0
    length: int = 1
    is_static: bool = True  # Whether a strip touches just one element, in all passes.


class _Unknown(NamedTuple):
    stride: int
    low: int
    high: int
    is_strip: bool = False


def may_overlap(a: Affine, a_axes: Sequence[Axis], b: Affine, b_axes: Sequence[Axis]) -> bool:
    """Whether `a` at some point of its axes can be `b` at some point of its own."""
    free = [(stride, a_axes[axis].extent) for axis, stride in a.terms]
    free += ((-stride, b_axes[axis].extent) for axis, stride in b.terms)
    return _has_solution(sorted(_unknowns(free), reverse=True), b.constant - a.constant, True)


def may_collide(a: Access, b: Access, axes: Sequence[Axis], rank: int, fixed: Set[int]) -> bool:
    """Whether `a` at one point of the first `rank` axes can be `b` at another.

    Each takes its own values on the remaining axes, but for those that are `fixed`.
    """
    strides = [a.offset.stride(axis) for axis in range(rank)]
    if 0 in strides or strides != [b.offset.stride(axis) for axis in range(rank)]:
        return True
    free = [(a.stride, a.length), (-b.stride, b.length)]
    for axis in range(rank, len(axes)):
        ours, theirs = a.offset.stride(axis), -b.offset.stride(axis)
        free += (
            (x, axes[axis].extent) for x in ([ours + theirs] if axis in fixed else [ours, theirs])
        )
    unknowns = _unknowns(free)
    for stride, (extent, *_) in zip(strides, axes, strict=False):
        unknowns.append(_Unknown(abs(stride), 1 - extent, extent - 1, True))
    total = b.offset.constant - a.offset.constant
    return _has_solution(sorted(unknowns, reverse=True), total, False)


def _unknowns(free: Iterable[tuple[int, int]]) -> list[_Unknown]:
    """Strides with their counts, as one unknown for each size of stride."""
    below, above = defaultdict[int, int](int), defaultdict[int, int](int)
    for stride, length in free:
        (above if stride > 0 else below)[abs(stride)] += length - 1
    return [_Unknown(x, -below[x], above[x]) for x in {*below, *above} if x]


def _reach(unknowns: Sequence[_Unknown]) -> tuple[int, int]:
    return sum(x.stride * x.low for x in unknowns), sum(x.stride * x.high for x in unknowns)


def _has_solution(unknowns: Sequence[_Unknown], total: int, is_apart: bool) -> bool:
    """Whether weighted unknowns can sum to `total`. Unless it `is_apart`, strips must differ."""
    for count in range(1, len(unknowns) + 1):  # The larger strides add a multiple of their gcd.
        least, most = _reach(unknowns[count:])
        if (total - least) % math.gcd(*(x.stride for x in unknowns[:count])) > most - least:
            return False
    pending, budget = [(0, total, is_apart)], _MOST_CANDIDATES
    while pending:
        level, rest, is_apart = pending.pop()
        if level == len(unknowns):
            if is_apart and not rest:
                return True
            continue
        (stride, low, high, is_strip), *later = unknowns[level:]
        least, most = _reach(later)
        candidates = range(
            max(low, -((most - rest) // stride)), min(high, (rest - least) // stride) + 1
        )
        if (budget := budget - len(candidates)) < 0:
            return True
        pending += (
            (level + 1, rest - stride * x, is_apart or (is_strip and x != 0)) for x in candidates
        )
    return False
