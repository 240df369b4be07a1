"""Finds races between simulated streams, by happens-before with vector clocks.

Each stream counts its operations. An operation's clock has, for each stream, the count of the last
operation there that is certain to precede it. Streams learn of one another through events, through
the legacy default stream, and through the host, which knows what it has waited for. Two accesses
race if either is a write and neither precedes the other, in whatever order they happened to run.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from gpudsl.interpreters.cuda.stand_in_errors import Race

Clock: TypeAlias = "dict[Timeline, int]"


@dataclass(eq=False)
class Timeline:
    """A stream, or the host. `clock` covers all that its next operation follows."""

    name: str
    is_blocking: bool = False
    clock: Clock = field(default_factory=dict)

    def join(self, clock: Clock) -> None:
        """Makes its later operations follow all that `clock` covers."""
        for timeline, count in clock.items():
            if count > self.clock.get(timeline, 0):
                self.clock[timeline] = count


class Operation(NamedTuple):
    """A kernel, a copy or a call."""

    what: str
    timeline: Timeline
    clock: Clock

    def precedes(self, later: Clock) -> bool:
        """Whether it is certain to have ended by the point that has this clock."""
        return self.clock[self.timeline] <= later.get(self.timeline, 0)

    def describe(self, access: str) -> str:
        """Names its read or write."""
        return f"the {access} by {self.what} on {self.timeline.name}"


class Order:
    """The happens-before relation of one device. All host threads count as one, the `host`."""

    def __init__(self) -> None:
        self.host, self.legacy = Timeline("the host"), Timeline("the legacy default stream")
        self._streams: list[Timeline] = []

    def new_timeline(self, *, is_blocking: bool) -> Timeline:
        """That of a new stream."""
        self._streams.append(timeline := Timeline(f"stream {len(self._streams) + 1}", is_blocking))
        return timeline

    def now(self, timeline: Timeline) -> Clock:
        """The clock of the point after all that has been queued on a stream."""
        timeline.join(self.host.clock)
        if timeline is self.legacy:
            for stream in self._streams:
                if stream.is_blocking:
                    timeline.join(stream.clock)
        elif timeline.is_blocking:
            timeline.join(self.legacy.clock)
        return timeline.clock.copy()

    def begin(self, timeline: Timeline, what: str) -> Operation:
        """The next operation of a stream."""
        timeline.clock[timeline] = timeline.clock.get(timeline, 0) + 1
        return Operation(what, timeline, self.now(timeline))

    def on_host(self, what: str) -> Operation:
        """Something that the host does at once."""
        return self.begin(self.host, what)

    def is_known(self, clock: Clock) -> bool:
        """Whether the host has waited for all that `clock` covers."""
        return all(count <= self.host.clock.get(x, 0) for x, count in clock.items())


@dataclass(eq=False)
class History:
    """The last write to something, and each stream's last read since. `what` names it.

    Attributes:
        inherited: The accesses to the memory before it was last freed, which any use must follow.
    """

    what: str
    inherited: list[tuple[Operation, str]] = field(default_factory=list)
    write: Operation | None = None
    reads: dict[Timeline, Operation] = field(default_factory=dict)

    def accesses(self) -> list[tuple[Operation, str]]:
        """Those that a write must follow, each with its kind."""
        reads = [(x, "read") for x in self.reads.values()]
        return [(self.write, "write"), *reads] if self.write else reads

    def access(self, operation: Operation, *, is_write: bool) -> None:
        """Notes an access. Raises `Race` if it conflicts with one that it does not follow."""
        conflicts = [(x, kind) for x, kind in self.accesses() if is_write or kind == "write"]
        for what, earlier in (
            (f"{self.what} that the pool has reused", self.inherited),
            (self.what, conflicts),
        ):
            for other, kind in earlier:
                if not other.precedes(operation.clock):
                    own = operation.describe("write" if is_write else "read")
                    raise Race(what, other.describe(kind), own)
        if is_write:
            self.write, self.reads, self.inherited = operation, {}, []
        else:
            self.reads[operation.timeline] = operation
