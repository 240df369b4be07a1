"""Names the parts of a run in a way that does not depend on timing, for tools that compare runs.

The run is the root region. Each branch of a `parallel`, each `prefetch` and each `timeout` is a
region within the one that began it. Within one region, events come in the same order in every run.
Regions are tracked only inside `tracked`.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Set
from contextvars import ContextVar
from typing import TypeAlias

RegionPath: TypeAlias = tuple[int, ...]


class Region:
    """One part of a run.

    Attributes:
        path: Its number among the regions of its parent, after those of its ancestors.
        lane: The names of the concurrent parts that it is within, from the outermost.
        expired: The paths of the run's timeouts that have expired.
        script: If given, the timeouts with these paths expire at once, and no other ever does.
    """

    __slots__ = ("_children", "expired", "lane", "path", "script")

    def __init__(
        self,
        path: RegionPath,
        lane: tuple[str, ...],
        expired: set[RegionPath],
        script: Set[RegionPath] | None,
    ) -> None:
        self.path, self.lane, self.expired, self.script = path, lane, expired, script
        self._children = itertools.count()

    def child(self, *lane: str) -> Region:
        """The next region within this one. A concurrent one has a name for its `lane`."""
        path = *self.path, next(self._children)
        return Region(path, self.lane + lane, self.expired, self.script)


REGION: ContextVar[Region | None] = ContextVar("region", default=None)


def next_region(*lane: str) -> Region | None:
    """The next child of the current region, if regions are being tracked."""
    return (region := REGION.get()) and region.child(*lane)


def current_path() -> RegionPath:
    """The path of the current region, which is the root's if regions are not being tracked."""
    return region.path if (region := REGION.get()) else ()


@contextlib.contextmanager
def tracked(script: Set[RegionPath] | None = None) -> Iterator[Region]:
    """Makes this block a root region. With another run's `expired`, it repeats those timeouts."""
    token = REGION.set(root := Region((), (), set(), script))
    try:
        yield root
    finally:
        REGION.reset(token)
