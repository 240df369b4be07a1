"""A plan's memory: a workspace, filled by first fit over live ranges, and the threads' stacks."""

import bisect
import sys
from collections import defaultdict
from collections.abc import Sequence, Set

from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion.launches import Slot
from gpudsl.compiler.hardware import DeviceSpec
from gpudsl.compiler.plan.execution_plan import (
    ExecutionPlan,
    Order,
    Repeat,
    Swap,
    Workspace,
    bodies_of,
    flag_of,
    walk,
)

FREE_STACK_BYTES = 1024  # What CUDA reserves for each thread before any kernel runs.


def stack_bytes(plan: ExecutionPlan, spec: DeviceSpec) -> int:
    """What a GPU's driver reserves for the private arrays of the plan's most demanding kernel."""
    launched = {launch.kernel for launch in plan.launches if isinstance(launch.kernel, str)}
    most = max((x.private_bytes for x in plan.kernels if x.name in launched), default=0)
    return max(0, most - FREE_STACK_BYTES) * spec.resident_threads * spec.units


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
    ranges = {x: y for x, y in _live_ranges(order, buffers).items() if x not in elsewhere}
    parts = _first_fit(sizes, ranges, alignment, sys.maxsize)
    return parts[0] if parts else Workspace({}, sizes, 0)


def split(plan: ExecutionPlan, alignment: int, largest: int | None) -> list[Workspace]:
    """The plan's workspace in parts of at most `largest` bytes, none of them empty.

    A temporary that is larger still makes its part larger too.
    """
    starts, sizes, size = plan.workspace
    if largest is None or size <= largest:
        return [plan.workspace] if size else []
    ranges = _live_ranges(plan.order, [launch.buffers for launch in plan.launches])
    return _first_fit(sizes, {x: ranges[x] for x in starts}, alignment, largest)


def _first_fit(
    sizes: list[int], ranges: dict[int, tuple[int, int]], alignment: int, largest: int
) -> list[Workspace]:
    """Lays out the temporaries with these live ranges. One that fits no part begins another."""
    born, dying = defaultdict(list), defaultdict(list)
    for number, (first, last) in ranges.items():
        born[first].append(number)
        dying[last].append(number)
    stride = 2 * sys.maxsize  # From the address of one part to the next, so that none touch.
    starts: dict[int, int] = {}
    gaps: list[tuple[int, int]] = []  # Sorted, and never touching.
    padded, count = [ceil_div(max(1, size), alignment) * alignment for size in sizes], 0
    for point in sorted({*born, *dying}):
        for number in born[point]:
            size = padded[number]
            fit = next((k for k, (start, end) in enumerate(gaps) if end - start >= size), len(gaps))
            if fit == len(gaps):
                gaps.append((count * stride, count * stride + max(size, largest)))
                count += 1
            starts[number], end = gaps.pop(fit)
            if starts[number] + size < end:
                gaps.insert(fit, (starts[number] + size, end))
        for number in dying[point]:
            start, end = starts[number], starts[number] + padded[number]
            place = bisect.bisect(gaps, (start, end))
            if place < len(gaps) and gaps[place][0] == end:
                end = gaps.pop(place)[1]
            if place and gaps[place - 1][1] == start:
                place -= 1
                start = gaps.pop(place)[0]
            gaps.insert(place, (start, end))
    parts: list[dict[int, int]] = [{} for _ in range(count)]
    for number, start in starts.items():
        parts[start // stride][number] = start % stride
    return [Workspace(x, sizes, max(start + padded[k] for k, start in x.items())) for x in parts]
