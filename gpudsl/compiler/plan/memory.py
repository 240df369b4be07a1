"""Allocates a plan's temporaries in one workspace, by first fit over their live ranges."""

import bisect
import sys
from collections import defaultdict
from collections.abc import Sequence, Set

from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion.launches import Slot
from gpudsl.compiler.plan.execution_plan import (
    Order,
    Repeat,
    Swap,
    Workspace,
    bodies_of,
    flag_of,
    walk,
)


def swap_classes(order: Order) -> dict[int, list[int]]:
    """For each temporary that is swapped, all those whose memory it may come to have."""
    classes: dict[int, list[int]] = {}
    for swap in (item for item in walk(order) if isinstance(item, Swap)):
        one, other = (classes.get(number, [number]) for number in swap)
        if one is not other:
            classes |= dict.fromkeys(merged := one + other, merged)
    return classes


def _live_ranges(order: Order, buffers: Sequence[Sequence[Slot]]) -> dict[int, tuple[int, int]]:
    """The first and the last program point at which each temporary is needed."""
    classes, ranges = swap_classes(order), dict[int, tuple[int, int]]()
    points: list[list[int]] = []
    # Where the loop starts in which a temporary was first written. If it is used after that loop,
    # each pass may have written a part of it.
    loop_starts: dict[int, int] = {}

    def use(numbers: Sequence[int]) -> None:
        points.append(list(dict.fromkeys(x for n in numbers for x in classes.get(n, [n]))))
        for number in points[-1]:
            first = ranges.get(number, (len(points),))[0]
            ranges[number] = loop_starts.get(number, first), len(points)

    def visit(order: Order) -> None:
        for item in order:
            if isinstance(item, Swap):
                use(item)
                continue
            slots = buffers[item] if isinstance(item, int) else flag_of(item)
            use([number for kind, number in slots if kind == "temporary"])
            start = len(points)
            for body in bodies_of(item):
                visit(body)
            if isinstance(item, Repeat):  # What comes from outside is needed in every pass.
                inside = [x for used in points[start - 1 :] for x in used]
                if item.wavefront:  # Its launches overlap, so all of their buffers do.
                    ranges.update((x, (min(ranges[x][0], start), start)) for x in inside)
                use([x for x in inside if ranges[x][0] <= start])
                loop_starts.update((x, start) for x in inside if ranges[x][0] > start)

    visit(order)
    return ranges


def allocate(
    sizes: list[int],
    order: Order,
    buffers: Sequence[Sequence[Slot]],
    alignment: int,
    elsewhere: Set[int],
) -> Workspace:
    """Gives each temporary the lowest gap that fits, from its first use to its last.

    `buffers` has those of each launch. The temporaries that are `elsewhere` get no place.
    """
    born, dying = defaultdict(list), defaultdict(list)
    for number, (first, last) in _live_ranges(order, buffers).items():
        if number not in elsewhere:
            born[first].append(number)
            dying[last].append(number)
    starts: dict[int, int] = {}
    gaps = [(0, sys.maxsize)]  # Sorted, and never touching. The last is above all that is live.
    padded = [ceil_div(max(1, size), alignment) * alignment for size in sizes]
    for point in sorted({*born, *dying}):
        for number in born[point]:
            size = padded[number]
            fit = next(k for k, (start, end) in enumerate(gaps) if end - start >= size)
            starts[number], end = gaps.pop(fit)
            if starts[number] + size < end:
                gaps.insert(fit, (starts[number] + size, end))
        for number in dying[point]:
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
