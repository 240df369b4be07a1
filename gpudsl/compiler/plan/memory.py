"""Allocates a plan's temporaries in one workspace, by first fit over their live ranges."""

import bisect
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpudsl.base.integers import ceil_div


class Workspace(NamedTuple):
    """The offset and the size of each temporary, and the total size, all in bytes."""

    starts: dict[int, int]
    sizes: list[int]
    size: int


def allocate(
    sizes: list[int],
    uses: Sequence[Sequence[int]],
    double_buffers: Mapping[int, int],
    alignment: int,
) -> Workspace:
    """Gives each temporary the lowest gap that fits, from its first use to its last.

    `uses` has the temporaries used at each program point. A loop's result may end up in either of
    its double buffers, so a use of a key of `double_buffers` is a use of its value too.
    """
    used = [
        list(dict.fromkeys([*direct, *(double_buffers[x] for x in direct if x in double_buffers)]))
        for direct in uses
    ]
    last_use = {number: point for point, numbers in enumerate(used) for number in numbers}
    starts: dict[int, int] = {}
    gaps = [(0, sys.maxsize)]  # Sorted, and never touching. The last is above all that is live.
    padded = [ceil_div(max(1, size), alignment) * alignment for size in sizes]
    for point, numbers in enumerate(used):
        for number in (x for x in numbers if x not in starts):
            size = padded[number]
            fit = next(k for k, (start, end) in enumerate(gaps) if end - start >= size)
            starts[number], end = gaps.pop(fit)
            if starts[number] + size < end:
                gaps.insert(fit, (starts[number] + size, end))
        for number in (x for x in numbers if last_use[x] == point):
            start, end = starts[number], starts[number] + padded[number]
            place = bisect.bisect(gaps, (start, end))
            if gaps[place][0] == end:
                end = gaps.pop(place)[1]
            if place and gaps[place - 1][1] == start:
                place -= 1
                start = gaps.pop(place)[0]
            gaps.insert(place, (start, end))
    peak = max((start + padded[number] for number, start in starts.items()), default=0)
    return Workspace(starts, sizes, peak)
