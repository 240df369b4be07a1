"""`iterate`: pulls the items of a stream from ordinary Python code."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, Generic, Self, TypeVar

from gpudsl.base.cancellation import Cancelled, CancelScope
from gpudsl.base.errors import InvalidArgument
from gpudsl.base.location import caller
from gpudsl.effects import cursors
from gpudsl.effects.cursors import END, Cursor
from gpudsl.effects.interrupts import Interrupts
from gpudsl.effects.machine import execute
from gpudsl.effects.outcomes import Outcome, as_result
from gpudsl.effects.program import GPU, Ensure, Forced, Here, On, Resolved, fail, snapshot
from gpudsl.effects.results import GPUFailed, GPUResult
from gpudsl.effects.stream import Stream, open_cursor
from gpudsl.runtime.session import Session, Target

A = TypeVar("A")
A_co = TypeVar("A_co", covariant=True)

_FORKED = "this iterator belongs to the process that forked this one: call gd.iterate again"
# The runs whose work this thread is doing. A producer's thread inherits it.
_WITHIN: ContextVar[tuple[_Run, ...]] = ContextVar("iterators", default=())


class _Run:
    """One run of a stream, which goes on only while a pull or the close is under way."""

    def __init__(self, cursor: Cursor, on: Target | None, where: str | None) -> None:
        self._cursor: Cursor | None = cursor
        self._on, self._where = on, where
        self._session: Session | None = None
        self._is_disowned = False
        self._scope, self._process = CancelScope(), os.getpid()
        self._lock, self._is_busy = threading.RLock(), False

    def advance(self, *, closes: bool) -> Outcome:
        """The next item, or else `END` or an error, by which time the cleanups have run."""
        if os.getpid() != self._process:  # Its threads and its resources are the parent's.
            was_told, self._is_disowned = self._is_disowned, True
            if closes or was_told:
                return Outcome(END)
            return Outcome(None, InvalidArgument(_FORKED, where=self._where))
        with self._lock, Interrupts() as interrupts:
            if self._is_busy:
                raise InvalidArgument("a stream's own callback cannot use its iterator")
            if (cursor := self._cursor) is None:
                return Outcome(END)
            token = _WITHIN.set((*_WITHIN.get(), self))
            try:
                self._is_busy = True
                if self._session is None and (error := self._open(interrupts)) is not None:
                    self._cursor = None
                    return Outcome(None, error)
                pull = Resolved(END, None) if closes else Forced(cursor.pull, self._where)
                outcome = execute(pull, self._session, self._scope, interrupts)
                if outcome.value is END or outcome.error is not None or interrupts.pending:
                    outcome = self._close(cursor, outcome, interrupts)
                return outcome
            finally:
                self._is_busy = False
                _WITHIN.reset(token)

    def close(self) -> Outcome:
        """Also ends a pull that another thread is in."""
        self._scope.cancel()
        return self.advance(closes=True)

    def abandon(self) -> None:
        """Closes for an iterator that has been dropped, which a producer's thread may discover."""
        if self._cursor is not None and self in _WITHIN.get():
            threading.Thread(target=self.close, name="gpudsl closer", daemon=False).start()
        elif isinstance(closed := as_result(*self.close()), GPUFailed):
            raise closed.failure()  # Python reports it as unraisable.

    def _open(self, interrupts: Interrupts) -> BaseException | None:
        here, error = execute(On(Here(), self._on, self._where), None, None, interrupts)
        self._session = here and here[0]
        return error

    def _close(self, cursor: Cursor, last: Outcome, interrupts: Interrupts) -> Outcome:
        self._cursor = None
        last = Outcome(END) if isinstance(last.error, Cancelled) else last
        closing: GPU[Any] = Ensure(Resolved(*last), cursor.close, self._where)
        return execute(closing, self._session, None, interrupts)


class StreamIterator(Iterator[GPUResult[A_co]], Generic[A_co]):
    """What `iterate` gives. Use it in a `with` block if the loop may stop early.

    One that is dropped, or is still open when Python exits, is closed then.
    """

    def __init__(self, run: _Run) -> None:
        self._run = run
        weakref.finalize(self, run.abandon)

    def __next__(self) -> GPUResult[A_co]:
        outcome = self._run.advance(closes=False)
        if outcome.value is END:
            raise StopIteration
        if isinstance(outcome.error, StopIteration):
            raise RuntimeError("a stream's callback raised StopIteration") from outcome.error
        return as_result(*outcome)

    def close(self) -> GPUResult[None]:
        """Stops the stream and runs its cleanups, whose failure it gives."""
        return as_result(None, self._run.close().error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        """Raises a cleanup's failure, unless the block has raised something."""
        if isinstance(closed := self.close(), GPUFailed) and kind is None:
            raise closed.failure()


def iterate(stream: Stream[A], on: Target | None = None) -> StreamIterator[A]:
    """An iterator of a stream's items as `GPUResult`s, with their tensors computed.

    It ends after a failure. The cleanups run when it ends or is closed.
    """
    where = caller()
    if isinstance(stream, Stream):
        cursor = open_cursor(stream)
    else:
        error = InvalidArgument(f"iterate takes a Stream, not {type(stream).__name__}")
        cursor = cursors.single(fail(error), where)
    return StreamIterator(_Run(cursor, snapshot(on), where))
