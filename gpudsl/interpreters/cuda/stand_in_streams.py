"""The simulated device's streams and events, which report what they access to the race detector."""

import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from gpudsl.interpreters.cuda.stand_in_errors import Race
from gpudsl.interpreters.cuda.stand_in_objects import host_bytes
from gpudsl.interpreters.cuda.stand_in_races import Clock, History, Operation, Order, Timeline
from gpudsl.interpreters.gpu.loading import Locking

_MOST_PADDING = 256  # Between uploads that count as adjacent.


class Event(NamedTuple):
    """A point in a stream. `drain` runs the work before it that has been put off."""

    clock: Clock
    drain: Callable[[], None]


class _Source(NamedTuple):
    """Pinned memory that uploads may yet read, the last of them, and its checksum at the time."""

    addresses: range
    upload: Operation
    checksum: int
    events: int  # How many had been recorded.


def _checksum(start: int, stop: int, before: int = 0) -> int:
    return zlib.crc32(host_bytes(start, stop - start).data, before)


class Device(Locking):
    """What the streams of one device share, under its lock. `live` has each allocation's addresses.

    Attributes:
        histories: Those of the allocations, under the same keys.
        pinned: The addresses of each allocation of pinned host memory.
        events: How many have been recorded.
    """

    def __init__(self, live: dict[int, range]) -> None:
        super().__init__()
        self._live, self.order = live, Order()
        self.histories: dict[int, History] = {}
        self.pinned: list[range] = []
        self.events = 0
        self._sources = defaultdict[Timeline, deque[_Source]](deque)

    def access(self, operation: Operation, reads: Sequence[int], writes: Sequence[int]) -> None:
        """Notes that `operation` uses the whole allocations in which these addresses lie."""
        live = self._live.copy()
        for addresses, is_write in ((reads, False), (writes, True)):
            for address in addresses:
                key = next((key for key, inside in live.items() if address in inside), 0)
                if history := self.histories.get(key):
                    history.access(operation, is_write=is_write)

    def watch(self, upload: Operation, source: range) -> None:
        """If `source` is pinned, the host may not change it until it has waited for `upload`.

        Adjacent uploads with no event between them count as one, as no wait can tell them apart.
        """
        if not any(source.start in addresses for addresses in self.pinned):
            return
        sources, start = self._sources[upload.timeline], source.start
        summed, checksum = start, 0
        is_open = sources and sources[-1].events == self.events
        if is_open and 0 <= start - sources[-1].addresses.stop < _MOST_PADDING:
            last = sources.pop()
            start, summed, checksum = last.addresses.start, last.addresses.stop, last.checksum
        checksum = _checksum(summed, source.stop, checksum)
        sources.append(_Source(range(start, source.stop), upload, checksum, self.events))

    def wait(self, event: Event) -> None:
        """Makes the host wait. That is when a write to pinned memory under an upload is found."""
        event.drain()
        self.order.host.join(event.clock)
        overwritten = []
        for sources in self._sources.values():
            while sources and sources[0].upload.precedes(event.clock):
                addresses, upload, checksum, _ = sources.popleft()
                if _checksum(addresses.start, addresses.stop) != checksum:
                    overwritten.append(upload)
        if overwritten:
            raise Race("pinned memory", overwritten[0].describe("read"), "the write by the host")


class Queue:
    """A stream's work. While it is `_held`, work runs only once something waits for it."""

    def __init__(self, device: Device, timeline: Timeline) -> None:
        self._device, self._timeline = device, timeline
        self._held, self._pending = False, deque[Callable[[], object]]()

    def _enqueue(self, work: Callable[[], object]) -> None:
        if self._held:
            self._pending.append(work)
        else:
            work()

    def _begin(self, what: str) -> Operation:
        return self._device.order.begin(self._timeline, what)

    def _submit(
        self,
        what: str,
        work: Callable[[], object],
        *,
        reads: Sequence[int] = (),
        writes: Sequence[int] = (),
    ) -> Operation:
        """Queues work that accesses the allocations at these addresses."""
        self._enqueue(partial(self._device.access, operation := self._begin(what), reads, writes))
        self._enqueue(work)
        return operation

    def _mark(self) -> Event:
        """The point after the work now queued."""
        reached: list[bool] = []
        self._device.events += 1
        self._enqueue(partial(reached.append, True))
        return Event(self._device.order.now(self._timeline), partial(self._drain, reached))

    def _follow(self, event: Event) -> None:
        self._device.order.now(self._timeline)  # On the legacy stream, even a wait is a barrier.
        self._timeline.join(event.clock)
        self._enqueue(event.drain)

    def _drain(self, until: list[bool] | None = None) -> None:
        while self._pending and not until:
            self._pending.popleft()()
