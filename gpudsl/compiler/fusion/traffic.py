"""Memory traffic: the least that a kernel's accesses must move, with each distinct element once."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpudsl.compiler.fusion.lattices import Lattice, count_union


class Touch(NamedTuple):
    """All that one load or store of a kernel reads or writes.

    Attributes:
        within: The elements that it can reach.
        most: A bound on how many of those it does, which is lower if they depend on data.
        size: The buffer's length, if `within` may leave the buffer.
    """

    buffer: int
    is_write: bool
    itemsize: int
    within: Lattice
    most: int
    size: int | None = None


def distinct_bytes(touches: Iterable[Touch]) -> int:
    """The bytes that these read plus those that they write. An element counts once as each."""
    groups: dict[tuple[int, bool], list[Touch]] = defaultdict(list)
    for touch in touches:
        groups[touch.buffer, touch.is_write].append(touch)
    return sum(group[0].itemsize * _distinct_elements(group) for group in groups.values())


def _distinct_elements(touches: Sequence[Touch]) -> int:
    stop = max(x.size or x.within.end for x in touches)
    sparse = [x.most for x in touches if x.most < x.within.size]
    dense = count_union((x.within for x in touches if x.most >= x.within.size), 0, stop)
    if not sparse:
        return dense
    return min(dense + sum(sparse), count_union((x.within for x in touches), 0, stop))


def largest_touches(touches: Iterable[Touch]) -> dict[int, int]:
    """For each buffer, the bytes of its largest access."""
    sizes: dict[int, int] = defaultdict(int)
    for touch in touches:
        sizes[touch.buffer] = max(sizes[touch.buffer], touch.most * touch.itemsize)
    return sizes
