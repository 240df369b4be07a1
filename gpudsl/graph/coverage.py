"""Decides whether strided slices overlap, and whether those of an `Assemble` cover its result."""

import math
from collections.abc import Sequence

from gpudsl.base.errors import InvalidArgument
from gpudsl.graph.graph import Shape
from gpudsl.graph.primitives import Slice

_MOST_PAIRS = 1 << 20  # Of slices that must be compared.
_MOST_GROUPS = 64  # That a slice tries to join, so that the work stays linear.


def covers(shape: Shape, places: Sequence[Slice], part_shapes: Sequence[Shape]) -> bool:
    """Whether one part is the whole of `shape`, or the parts are disjoint and add up to it."""
    sizes, total = list(map(math.prod, part_shapes)), math.prod(shape)
    if total in sizes:
        return True
    boxes = [
        list(map(_progression, place.starts, place.steps, part))
        for place, part in zip(places, part_shapes, strict=True)
    ]
    # A sweep along the axis that tells most boxes apart compares only those that overlap on it.
    axis = max(range(len(shape)), key=lambda k: len({box[k].start for box in boxes}))
    boxes.sort(key=lambda box: box[axis].start)
    active: list[list[range]] = []
    for box in boxes:
        active = [other for other in active if other[axis].stop >= box[axis].start]
        if len(active) * len(boxes) > _MOST_PAIRS:
            raise InvalidArgument("too many of its parts are interleaved")
        if any(all(map(_intersect, box, other)) for other in active):
            return False
        active.append(box)
    return sum(sizes) == total


def disjoint_groups(slices: Sequence[Sequence[range]]) -> list[list[int]]:
    """The numbers of slices, of which none is empty, in few groups that each have no overlap."""
    boxes = [[_progression(x.start, x.step, len(x)) for x in ranges] for ranges in slices]
    if not (boxes and boxes[0]):
        return [[number] for number in range(len(boxes))]
    axis = max(range(len(boxes[0])), key=lambda k: len({box[k].start for box in boxes}))
    groups: list[tuple[list[int], list[list[range]]]] = []  # With the boxes that a sweep is in.
    for number, box in sorted(enumerate(boxes), key=lambda pair: pair[1][axis].start):
        for numbers, active in groups[-_MOST_GROUPS:]:
            active[:] = [x for x in active if x[axis].stop >= box[axis].start]
            if not any(all(map(_intersect, box, other)) for other in active):
                numbers.append(number)
                active.append(box)
                break
        else:
            groups.append(([number], [box]))
    return [numbers for numbers, _ in groups]


def _progression(start: int, step: int, count: int) -> range:
    """The positions of a slice on one axis, ascending. Its `stop` is the last of them."""
    last = start + step * (count - 1)
    return range(min(start, last), max(start, last), abs(step))


def _intersect(a: range, b: range) -> bool:
    """Whether two progressions share a position, by the Chinese remainder theorem."""
    common = math.gcd(a.step, b.step)
    if (b.start - a.start) % common:
        return False
    period, modulus = math.lcm(a.step, b.step), b.step // common
    shared = a.start + a.step * ((b.start - a.start) // common * pow(a.step // common, -1, modulus))
    low = max(a.start, b.start)
    return low + (shared - low) % period <= min(a.stop, b.stop)
