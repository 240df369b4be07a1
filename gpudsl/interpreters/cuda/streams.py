"""A device's streams: the events that order one after another, and their leases to threads.

Each stream numbers its submissions with *ticks*, so that a stream and a tick name a point in the
device's work. To wait for a point is to wait for the first event recorded at or after it.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from operator import itemgetter
from typing import Any

from gpudsl.base.threads import Worker
from gpudsl.interpreters.cuda.staging import Staging
from gpudsl.interpreters.cuda.status import NOT_READY, check, new_event

# With the default stream, as many as the hardware queues that CUDA opens unless
# CUDA_DEVICE_MAX_CONNECTIONS is set. Further streams would share those anyway.
MOST_LEASED = 7
# Of one stream. Past this, a wait for an old submission also waits for a few later ones.
MOST_EVENTS = 1024

_tick_of = itemgetter(0)


class Stream:
    """A CUDA stream. Its context must be current and locked, except to use `staging`.

    Attributes:
        handle: Its `CUstream`.
        ticks: The number of its last submission.
        done: The last tick that the host knows to have run.
    """

    def __init__(self, api: Any, cupy_stream: Any) -> None:
        self._api, self.cupy_stream = api, cupy_stream
        self.handle = api.CUstream(cupy_stream.ptr)
        self.staging = Staging(api, self.handle)
        self.ticks = self.done = 0
        self._events: list[tuple[int, Any]] = []  # With the tick that each follows, in order.
        self._followed: dict[Stream, int] = {}

    def advance(self) -> int:
        """A new tick, which stands for all that has been queued."""
        self.ticks += 1
        return self.ticks

    def record(self) -> None:
        """Records an event after the last submission, unless there is one."""
        api, events, tick = self._api, self._events, self.ticks
        if events and events[-1][0] == tick:
            return
        # Recording an event again does not affect the waits for it that are already queued.
        is_spare = len(events) >= MOST_EVENTS or (events and self.has_run(events[0][0]))
        event = events.pop(0)[1] if is_spare else new_event(api)
        check(api, api.cuEventRecord(event, self.handle))
        insort(events, (tick, event), key=_tick_of)  # A signal handler may have added a later one.

    def event_after(self, tick: int) -> tuple[int, Any]:
        """The first event that follows submission `tick`, with the last tick that it follows."""
        if not self._events or self._events[-1][0] < tick:
            self.record()
        return self._events[bisect_left(self._events, tick, key=_tick_of)]

    def has_run(self, tick: int) -> bool:
        """Whether the device has finished submission `tick`. It does not wait."""
        if tick > self.done:
            reached, event = self.event_after(tick)
            if (answer := self._api.cuEventQuery(event))[0] == NOT_READY:
                return False
            check(self._api, answer)
            self.done = reached
        return True

    def follow(self, other: Stream, tick: int) -> None:
        """Makes later work on this stream wait for submission `tick` of `other`."""
        if other is not self and tick > max(other.done, self._followed.get(other, 0)):
            reached, event = other.event_after(tick)
            check(self._api, self._api.cuStreamWaitEvent(self.handle, event, 0))
            self._followed[other] = reached


class Streams:
    """The default stream, and those that are leased. Their context must be current and locked.

    The default stream is a blocking one, so it is ordered with CUDA's legacy default stream, on
    which cupy and torch work unless they are told otherwise. The others are non-blocking, or any
    use of the legacy stream would make them all wait for one another.

    Attributes:
        leases: The stream of each worker that has one. While there are any, each submission is
            followed by an event, so that a wait for it takes in no later work.
    """

    def __init__(self, api: Any, cupy: Any) -> None:
        self._api, self._new = api, cupy.cuda.Stream
        self.default = Stream(api, self._new(non_blocking=False))
        self.leases: dict[Worker, Stream] = {}
        self._leasable: list[Stream] = []  # The least recently leased comes first.

    def all(self) -> list[Stream]:
        """Each stream that has been made."""
        return [self.default, *self._leasable]

    def lease(self, worker: Worker) -> Stream:
        """Gives the current thread a stream until it ends.

        A worker may end long before its work has run, so a stream that is free may yet be busy.
        It takes one that is idle, or else a new one, or else the one with the fewest workers.
        """
        taken, streams = list(self.leases.values()), self._leasable
        if not taken and self.default.ticks > self.default.done:
            self.default.record()
        idle = (x for x in reversed(streams) if x not in taken and x.has_run(x.ticks))
        if (stream := next(idle, None)) is None:
            if len(streams) < MOST_LEASED:
                stream = Stream(self._api, self._new(non_blocking=True))
            else:
                stream = min(streams, key=taken.count)
        self._leasable = [*(x for x in streams if x is not stream), stream]
        worker.on_exit.callback(self.leases.pop, worker, None)
        self.leases[worker] = stream
        return stream

    def forget_threads(self) -> None:
        """Takes back what threads hold, in a forked child where they do not exist."""
        self.leases.clear()
        for stream in self.all():
            stream.staging.unlock()
