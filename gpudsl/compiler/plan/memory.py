"""Lays a plan's temporaries out in one workspace, where dead ones make room for later ones."""

import bisect
from typing import NamedTuple

from gpudsl.compiler.plan.linker import Joiner


class Workspace(NamedTuple):
    """The byte at which each temporary starts, its own bytes, and those needed in all."""

    starts: dict[int, int]
    sizes: list[int]
    size: int


def lay_out(plan: Joiner, alignment: int) -> Workspace:
    """Gives each temporary the lowest gap that fits, from its first use to its last."""
    used = [
        list(dict.fromkeys([*each, *(plan.twins[x] for x in each if x in plan.twins)]))
        for each in plan.moments
    ]
    last_use = {number: at for at, numbers in enumerate(used) for number in numbers}
    starts: dict[int, int] = {}
    gaps: list[tuple[int, int]] = []  # Sorted, never touching, and all below `top`.
    top = peak = 0

    def size_of(number: int) -> int:
        return -(-max(1, plan.sizes[number]) // alignment) * alignment

    for at, numbers in enumerate(used):
        for number in (each for each in numbers if each not in starts):
            size = size_of(number)
            fit = next((k for k, (start, end) in enumerate(gaps) if end - start >= size), None)
            if fit is None:
                starts[number], top = top, top + size
                peak = max(peak, top)
            else:
                starts[number], end = gaps[fit]
                gaps[fit : fit + 1] = [(starts[number] + size, end)] * (starts[number] + size < end)
        for number in (each for each in numbers if last_use[each] == at):
            start, end = starts[number], starts[number] + size_of(number)
            place = bisect.bisect(gaps, (start, end))
            if place < len(gaps) and gaps[place][0] == end:
                end = gaps.pop(place)[1]
            if place and gaps[place - 1][1] == start:
                place -= 1
                start = gaps.pop(place)[0]
            if end == top:
                top = start
            else:
                gaps.insert(place, (start, end))
    return Workspace(starts, plan.sizes, peak)
