"""One run of a `prefetch`: a thread pulls items from upstream into a bounded buffer."""

from __future__ import annotations

from collections import deque
from typing import Any

from gpudsl.base.cancellation import Bell, CancelScope
from gpudsl.base.threads import Worker
from gpudsl.effects.cursors import END, Cursor, deferred
from gpudsl.effects.machine import execute
from gpudsl.effects.outcomes import Outcome
from gpudsl.effects.program import GPU, Effect, Forced, Here, Resolved, Shielded, Then
from gpudsl.runtime.regions import REGION, Region, next_region
from gpudsl.runtime.session import Session


class Prefetcher:
    """The producer pulls an item only when there is room for it, and computes its tensors.

    It closes upstream too, since a generator may hold what belongs to a thread. But it does that
    only when the consumer closes, because the items in the buffer may need what a cleanup frees.
    """

    def __init__(self, size: int, where: str | None) -> None:
        self._size, self._where = size, where
        self._buffer: deque[Outcome] = deque()
        self._produced = self._requested = 0
        self._is_closing = False
        self._for_producer, self._for_consumer = Bell(), Bell()
        self._producer: tuple[Worker, CancelScope] | None = None
        self._closed = Outcome()

    def caught_up(self) -> GPU[None]:
        """For the producer: waits until the consumer has finished with every item so far."""
        return Effect(self._wait_for_consumer, self._where)

    def attach(self, upstream: Cursor) -> Cursor:
        """The consumer's side. The producer starts at the first pull."""
        where = self._where
        take = Then(Effect(self._take, where), lambda outcome: Resolved(*outcome), True, where)

        def start(here: tuple[Session, CancelScope | None]) -> GPU[Any]:
            return Shielded(Effect(lambda _: self._start(upstream, *here), where))

        first = Then(Then(Here(), start, True, where), lambda _: take, True, where)
        pull = deferred(lambda: take if self._producer else first, where)
        return Cursor(
            pull, deferred(lambda: self._close() if self._producer else upstream.close, where)
        )

    def _start(self, upstream: Cursor, session: Session, parent: CancelScope | None) -> None:
        scope, region = CancelScope(parent), next_region(f"prefetch at {self._where}")
        worker = Worker("prefetch", lambda: self._produce(upstream, session, scope, region))
        worker.start()
        self._producer = worker, scope

    def _produce(
        self, upstream: Cursor, session: Session, scope: CancelScope, region: Region | None
    ) -> None:
        REGION.set(region)
        pull, has_ended = Forced(upstream.pull, self._where), False
        while not has_ended:
            self._for_producer.wait(lambda: self._is_closing or len(self._buffer) < self._size)
            has_ended = self._is_closing or self._put(*execute(pull, session, scope))
        self._for_producer.wait(lambda: self._is_closing)
        while self._buffer:
            if (error := self._buffer.pop().error) is not None:
                error.__traceback__ = None  # Its frames may hold tensors in a cycle.
        self._closed = execute(upstream.close, session)

    def _put(self, value: Any, error: BaseException | None) -> bool:
        """Says whether that was the last outcome."""
        self._produced += 1
        self._buffer.append(Outcome(value, error))
        self._for_consumer.ring()
        return value is END or error is not None

    def _take(self, _: Session) -> Outcome:
        self._requested += 1
        if not self._buffer:
            self._for_producer.ring()
            self._for_consumer.wait_in_scope(lambda: self._buffer)
        outcome = self._buffer.popleft()
        self._for_producer.ring()
        return outcome

    def _wait_for_consumer(self, _: Session) -> None:
        self._for_producer.wait_in_scope(lambda: self._requested > self._produced)

    def _close(self) -> GPU[Any]:
        """Ends the producer, and gives the outcome of closing upstream."""
        assert self._producer
        worker, scope = self._producer
        scope.cancel()
        scope.detach()
        self._is_closing = True
        self._for_producer.ring()
        worker.finish()
        closed, self._closed = self._closed, Outcome()
        return Resolved(*closed)
