"""Counts the distinct elements that a set of strided accesses to one buffer touches.

    x[3*i], x[3*i + 1] for i < 100    ->    200

The strides of a dense array nest, so each access is periodic between its first and last element.
The count is taken over one period and multiplied, and does not take longer for larger arrays.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gpudsl.compiler.fusion.affine import Affine, Axis

# Past a common period of so many rows, or so many steps, lattices are taken to share no element.
_MOST_ROWS, _MOST_STEPS = 64, 1000


class Lattice(NamedTuple):
    """The elements `low + sum(stride * i)`, for `i < count` in each (stride, count) of `spans`.

    The strides ascend, and each passes the reach of those before it.
    """

    low: int
    spans: tuple[tuple[int, int], ...] = ()

    @property
    def end(self) -> int:
        """One more than its highest element."""
        return self.low + sum(stride * (count - 1) for stride, count in self.spans) + 1

    @property
    def size(self) -> int:
        """How many elements it has."""
        return math.prod(count for _, count in self.spans)

    @property
    def period(self) -> int:
        """Its largest stride."""
        return self.spans[-1][0] if self.spans else 1

    def rows(self, start: int, stop: int) -> Iterator["Lattice"]:
        """Its parts, a step of the largest stride apart, that may meet `range(start, stop)`."""
        first = start - (start - self.low) % self.period
        return (Lattice(low, self.spans[:-1]) for low in range(first, stop, self.period))


def lattice_of(offset: Affine, axes: Sequence[Axis], *more: tuple[int, int]) -> Lattice:
    """What `offset` touches, plus any `more` strides and counts. Overlaps fill their gaps."""
    spans = {axis: (stride, axes[axis].extent) for axis, stride in offset.terms}
    for axis, stride in offset.terms:
        extent, _, _, _, limit = axes[axis]
        if limit and len(limit.terms) == 1 and offset.stride(limit.terms[0][0]) == stride * extent:
            spans[axis] = stride, limit.constant  # The chunks together, of which the last is short.
            del spans[limit.terms[0][0]]
    low, nested = offset.constant, list[tuple[int, int]]()
    for stride, count in sorted([*spans.values(), *more], key=lambda span: abs(span[0])):
        low += min(0, stride * (count - 1))
        step, reach = abs(stride), abs(stride) * (count - 1)
        while reach and nested and _continues(nested, abs(stride)):
            inner, inner_count = nested.pop()
            step, reach = math.gcd(step, inner), reach + inner * (inner_count - 1)
        if reach:
            nested.append((step, reach // step + 1))
    return Lattice(low, tuple(nested))


def _continues(spans: Sequence[tuple[int, int]], stride: int) -> bool:
    """Whether a step of `stride` lands within these spans, or just where the last would go on."""
    return stride < Lattice(0, tuple(spans)).end or stride == math.prod(spans[-1])


def count_union(lattices: Iterable[Lattice], start: int, stop: int) -> int:
    """How many elements of `range(start, stop)` are in any of the lattices."""
    return _count(lattices, start, stop, itertools.count())


def _count(lattices: Iterable[Lattice], start: int, stop: int, steps: Iterator[int]) -> int:
    ends = {x: x.end for x in lattices}
    present = [x for x, end in ends.items() if x.low < stop and start < end]
    if not present or start >= stop:
        return 0
    if any(x.period == 1 and x.low <= start and stop <= ends[x] for x in present):
        return stop - start
    if cuts := {n for x in present for n in (x.low, ends[x]) if start < n < stop}:
        segments = itertools.pairwise([start, *sorted(cuts), stop])
        return sum(_count(present, *segment, steps) for segment in segments)
    period = math.lcm(*(x.period for x in present))
    repeats, rest = divmod(stop - start, period)
    if repeats > 1:
        whole = _count(present, start, start + period, steps)
        return repeats * whole + _count(present, start, start + rest, steps)
    widest = max(x.period for x in present)
    if len(present) > 1 and (stop - start > _MOST_ROWS * widest or next(steps) > _MOST_STEPS):
        return min(stop - start, sum(_count([x], start, stop, steps) for x in present))
    rows = (row for x in present for row in (x.rows(start, stop) if x.period == widest else [x]))
    return _count(rows, start, stop, steps)
