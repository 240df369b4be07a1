"""The simulated device's streams and events, which report what they access to the race detector."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from gpudsl.base.casting import Array
from gpudsl.interpreters.cuda.stand_in_errors import Race
from gpudsl.interpreters.cuda.stand_in_races import Clock, History, Operation, Order, Timeline
from gpudsl.interpreters.gpu.loading import Locking


class Event(NamedTuple):
    """A point in a stream. `drain` runs the work before it that has been put off."""

    clock: Clock
    drain: Callable[[], None]


class Device(Locking):
    """What the streams of one device share, under its lock. `live` has each allocation's addresses.

    Attributes:
        histories: Those of the allocations, under the same keys.
        pinned: The addresses of each allocation of pinned host memory.
    """

    def __init__(self, live: dict[int, range]) -> None:
        super().__init__()
        self._live, self.order = live, Order()
        self.histories: dict[int, History] = {}
        self.pinned: list[range] = []
        # For each stream, the uploads that may yet read pinned memory, and what that held.
        self._uploads = defaultdict[Timeline, deque[tuple[Operation, Array, Array]]](deque)

    def access(self, operation: Operation, reads: Sequence[int], writes: Sequence[int]) -> None:
        """Notes that `operation` uses the whole allocations in which these addresses lie."""
        live = self._live.copy()
        for addresses, is_write in ((reads, False), (writes, True)):
            for address in addresses:
                key = next((key for key, inside in live.items() if address in inside), 0)
                if history := self.histories.get(key):
                    history.access(operation, is_write=is_write)

    def watch(self, upload: Operation, source: Array) -> None:
        """If `source` is pinned, the host may not change it until it has waited for `upload`."""
        if any(source.ctypes.data in addresses for addresses in self.pinned):
            self._uploads[upload.timeline].append((upload, source, source.copy()))

    def wait(self, event: Event) -> None:
        """Makes the host wait. That is when a write to pinned memory under an upload is found."""
        event.drain()
        self.order.host.join(event.clock)
        overwritten = []
        for uploads in self._uploads.values():
            while uploads and uploads[0][0].precedes(event.clock):
                upload, source, before = uploads.popleft()
                if not np.array_equal(source, before):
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
        self._enqueue(partial(reached.append, True))
        return Event(self._device.order.now(self._timeline), partial(self._drain, reached))

    def _follow(self, event: Event) -> None:
        self._device.order.now(self._timeline)  # On the legacy stream, even a wait is a barrier.
        self._timeline.join(event.clock)
        self._enqueue(event.drain)

    def _drain(self, until: list[bool] | None = None) -> None:
        while self._pending and not until:
            self._pending.popleft()()
