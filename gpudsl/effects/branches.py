"""One run of a `parallel`: threads take its branches in order, and the earliest error wins."""

import threading
from collections.abc import Callable, Sequence
from contextvars import copy_context
from typing import Any

from gpudsl.base import threads
from gpudsl.base.cancellation import Cancelled, CancelScope
from gpudsl.base.errors import OutOfMemory
from gpudsl.effects.outcomes import Outcome
from gpudsl.effects.program import GPU
from gpudsl.runtime.regions import REGION, next_region


class Branches:
    """`execute` runs one of the `programs` in a cancel scope, on the thread that calls it."""

    def __init__(
        self,
        programs: Sequence[GPU[Any]],
        execute: Callable[[GPU[Any], CancelScope], Outcome],
        parent: CancelScope | None,
    ) -> None:
        self._programs, self._execute, self._scope = programs, execute, CancelScope(parent)
        self._context, self._region = copy_context(), next_region()
        self._lock = threading.Lock()
        self._workers: list[threads.Worker] = []
        self._running: dict[int, CancelScope] = {}
        self._values: list[Any] = [None] * len(programs)
        self._taken, self._end = 0, len(programs)  # `_end` is the earliest branch with an error.
        self._error: BaseException | None = None

    def start(self, limit: int | None) -> None:
        """Adds threads while branches are waiting, so short branches share a few."""
        while self._taken < self._end and len(self._workers) != limit:
            self._workers.append(worker := threads.Worker("branch", self._work))
            try:
                worker.start()
            except OutOfMemory:
                if len(self._workers) == 1:
                    raise
                return  # Fewer threads give the same outcome.

    def wait(self) -> None:
        """Waits for every branch that has started to end, with its cleanups."""
        for worker in self._workers:
            worker.finish()

    def stop(self) -> Outcome:
        """Cancels whatever is still running, waits for it, and gives the outcome."""
        self._scope.cancel()
        self._scope.detach()
        self.wait()
        values, error, self._values, self._error = self._values, self._error, [], None
        return Outcome(None, error) if error is not None else Outcome(values)

    def _work(self) -> None:
        while True:
            with self._lock:
                if (index := self._taken) >= self._end:
                    return
                self._taken += 1
                scope = self._running[index] = CancelScope(self._scope)
                context = self._context.copy()
                if self._region:
                    context.run(REGION.set, self._region.child(f"branch {index}"))
            if scope.is_cancelled:
                self._finish(index, None, Cancelled())
            else:
                self._finish(index, *context.run(self._execute, self._programs[index], scope))
            if worker := threads.CURRENT.worker:  # The next branch gets a device queue of its own.
                worker.on_exit.close()

    def _finish(self, index: int, value: Any, error: BaseException | None) -> None:
        with self._lock:
            self._running.pop(index).detach()
            if error is None:
                self._values[index] = value
            elif index < self._end:
                self._end, self._error, error = index, error, self._error
                for later, scope in self._running.items():
                    if later > index:
                        scope.cancel()
        if error is not None:  # It is dropped, and its frames may hold tensors in a cycle.
            error.__traceback__ = None
