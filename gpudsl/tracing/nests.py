"""The state of a nest of loops and branches while it is traced.

A loop that starts from Python numbers traces its body several times, to find their dtypes. If each
inner loop did the same in each of those traces, the work would double with every level. So all but
a loop's last trace are probes, which are only asked for types. In a probe an inner loop is traced
once. If that shows what it showed on an earlier visit, the loop is not built, and stand-ins of the
types that it reached then take the place of its results.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from gpudsl.base.errors import InvalidArgument
from gpudsl.base.location import OPEN_SCOPE
from gpudsl.base.nesting import MAX_NESTING, SHALLOW, deepen_stack


@dataclass
class Site:
    """One loop or branch of a nest, across all the traces of those around it.

    Attributes:
        settled: The types that its carry reached, by what the first trace of a visit showed.
        inner: The sites in its body, in the order that a trace reaches them.
    """

    settled: dict[Hashable, Any] = field(default_factory=dict)
    inner: dict[int, Site] = field(default_factory=dict)


@dataclass
class Level:
    """One trace of the body at `site`. `visits` counts the sites that it has reached."""

    site: Site = field(default_factory=Site)
    depth: int = 0
    is_probe: bool = False
    has_stand_ins: bool = False
    visits: int = 0

    def next_site(self) -> Site:
        """The site of the loop or branch that this trace has just reached."""
        self.visits += 1
        return self.site.inner.setdefault(self.visits, Site())

    def within(self, site: Site, *, is_probe: bool) -> Level:
        """A new trace of the body of a loop or a branch in this one."""
        if self.depth >= MAX_NESTING:
            raise InvalidArgument(
                f"loops and branches nest at most {MAX_NESTING} deep. Both branches of a cond are "
                "traced, so recursion through one never ends: use while_loop. For a long chain of "
                "cases, use gd.where, index a table, or halve the cases at each cond"
            )
        if self.depth == SHALLOW:
            deepen_stack()
        return Level(site, self.depth + 1, is_probe)


_LEVEL: ContextVar[Level | None] = ContextVar("level", default=None)


def current() -> Level:
    """The trace of the innermost body, or a new top level."""
    return _LEVEL.get() or Level()


@contextmanager
def entered(level: Level | None) -> Iterator[None]:
    """Makes `level` the current one. None leaves the nest, for a function traced by itself.

    That leaves the open scopes too, since its trace is cached and then serves calls in any scope.
    """
    token, scopes = _LEVEL.set(level), OPEN_SCOPE.set(OPEN_SCOPE.get() if level else None)
    try:
        yield
    except RecursionError:
        if level is None or level.depth <= SHALLOW:
            raise
        raise InvalidArgument(
            f"tracing passed Python's recursion limit inside {level.depth} loops and branches: "
            "nest them less deeply, or raise it with sys.setrecursionlimit"
        ) from None
    finally:
        _LEVEL.reset(token)
        OPEN_SCOPE.reset(scopes)
