"""The run loop: a trampoline that interprets a `GPU` program over an explicit stack of frames.

At any moment the loop either has a program to start, or an outcome to hand to the top frame.
An outcome is a value or an exception. A `GPUError` is a failure, which `recover` may take. Any
other exception passes through cleanups and `@do` bodies, and is raised again by `run`. So is
whatever a signal handler raises, even a `GPUError`.

Cancellation is such an exception: `Cancelled` from a cancel scope, or `KeyboardInterrupt`. Both are
raised at the same checkpoints, and cleanups are shielded from both. No checkpoint lies between a
result and the `ensure` or `try` that a callback then puts around its use.

A GPU's bounds checks are deferred. The loop settles them wherever a handler or a cleanup could tell
the difference: around a `recover`, within an `ensure`, in a `@do` body that has a `try`, before a
`bracket`, a `timeout` or a `parallel`, before any other failure, and at the end.
"""

from __future__ import annotations

from collections.abc import Callable, Generator
from functools import partial
from typing import Any, NamedTuple

from gpudsl.base import signals
from gpudsl.base.cancellation import SCOPE, Cancelled, CancelScope
from gpudsl.base.errors import GPUError, InvalidArgument, TimedOut
from gpudsl.base.location import ScopedLine, boundary
from gpudsl.base.scopes import SavedScopes
from gpudsl.effects import program as p
from gpudsl.effects import result_steps
from gpudsl.effects.branches import Branches
from gpudsl.effects.deadlines import Deadline
from gpudsl.effects.do_bodies import has_try, suspension
from gpudsl.effects.evaluation import force
from gpudsl.effects.interrupts import Interrupts
from gpudsl.effects.outcomes import Outcome, as_failure, is_failure
from gpudsl.effects.program import GPU, not_a_program, program_from
from gpudsl.runtime.deferred import DEFERRED, DeferredChecks
from gpudsl.runtime.observing import OBSERVERS, effect_location
from gpudsl.runtime.session import Session, session_for
from gpudsl.tracing.trace import TRACING

_NOTHING: Any = object()
_NO_STEP = p.Pure(None)  # A checkpoint, for a `yield from` that needs no other work.


class _Force(NamedTuple):
    """The end of a scope, where the lazy tensors of its result are computed."""

    where: str | None


class _RestoreSession(NamedTuple):
    """The end of an `on`, where the outer session is restored."""

    outer: Session | None


class _RestoreScopes(NamedTuple):
    """The end of a `@do` body that was built in a `scope`, and so has run in that one."""

    scopes: SavedScopes


class _Resume(NamedTuple):
    """A `@do` body that waits for an outcome."""

    body: Generator[Any, Any, Any]
    where: str | None


class _Abandoned(BaseException):
    """Unwinds a `@do` body past its handlers, for a `failure` that came before their `try`."""

    def __init__(self, failure: GPUError) -> None:
        self.failure = failure


class _Unshield(NamedTuple):
    """The end of a shielded program, where the `outer` cancel scope applies again."""

    outer: CancelScope | None


class _AfterCleanup(NamedTuple):
    """The outcome of an `ensure` body, put aside while its cleanup runs."""

    value: Any
    error: BaseException | None


class _Timed(NamedTuple):
    """The end of a `timeout`."""

    deadline: Deadline
    seconds: float
    where: str | None


def execute(
    program: GPU[Any],
    session: Session | None = None,
    scope: CancelScope | None = None,
    interrupts: Interrupts | None = None,
) -> Outcome:
    """Runs `program` on this thread. With no `session` it must be an `On`."""
    tracing = TRACING.set(False)  # A traced function may run a program.
    try:
        return _Machine(program, session, scope, interrupts or Interrupts()).finish()
    finally:
        TRACING.reset(tracing)


def _execute_branch(
    session: Session, where: str | None, program: GPU[Any], scope: CancelScope
) -> Outcome:
    return execute(p.Forced(program, where), session, scope)


def _ends_scope(frame: object) -> bool:
    """Whether a frame treats a failure otherwise than by passing it on."""
    if isinstance(frame, _Resume):
        return has_try(frame.body)
    return isinstance(frame, p.Recover | p.Ensure | _AfterCleanup)


class _Machine:
    def __init__(
        self,
        program: GPU[Any],
        session: Session | None,
        scope: CancelScope | None,
        interrupts: Interrupts,
    ) -> None:
        self.interrupts, self.scope = interrupts, scope
        self.shields = 0  # How many shielded programs are running. Ctrl-C waits for them.
        self.stack: list[Any] = []
        self.session: Any = session
        self.next: GPU[Any] | None = program
        self.value: Any = None
        self.error: BaseException | None = None
        self.where: str | None = None
        # The last result forced, until a callback sees it. Outer scopes need not walk it again.
        self.forced: Any = _NOTHING
        self.checks = DeferredChecks()

    @boundary
    def finish(self) -> Outcome:
        while self.next is not None or self.stack or self.checks.pending:
            try:
                while self.next is not None or self.stack:
                    if self.next is not None:
                        self.start()
                    else:
                        self.deliver()
                if self.checks.pending:
                    self.settle()
            except _Abandoned as abandoned:
                self.next, self.value, self.error = None, None, abandoned.failure
            except Cancelled as cancelled:
                cancelled.__traceback__ = None  # Its frames hold buffers, and it.
                self.next, self.value, self.error = None, None, Cancelled()
            except BaseException as error:
                if isinstance(error, KeyboardInterrupt):
                    self.interrupts.pending, self.interrupts.is_unwinding = False, True
                self.next, self.value, self.error = None, None, error
                if isinstance(error, GPUError) and not signals.is_from_handler(error):
                    self.error = error._detached(self.where)
        try:
            return Outcome(self.value, self.error)
        finally:  # An error's traceback holds this object.
            self.value = self.error = self.forced = None

    def checkpoint(self) -> None:
        if not self.shields:
            self.interrupts.is_unwinding = False  # If there was a Ctrl-C, a body has handled it.
            if self.interrupts.pending:
                self.interrupts.raise_pending()
        if self.scope and self.scope.is_cancelled:
            raise Cancelled

    def shield(self) -> _Unshield:
        """Holds cancellation off, until the frame that this gives is reached."""
        frame, self.scope = _Unshield(self.scope), None
        self.shields += 1
        return frame

    def start(self) -> None:
        program, self.next, self.value, self.error = self.next, None, None, None
        match program:
            case p.Then():
                self.stack.append(program)
                self.next = program.first
            case p.Pure(value):
                self.checkpoint()
                self.value = value
            case p.Effect(action, where):
                self.checkpoint()
                self.perform(where, action, self.session)
            case p.Forced(body, where):
                self.stack.append(_Force(where))
                self.next = body
            case p.Fail(error):
                self.checkpoint()
                self.error = error._detached(self.where)
            case p.Steps(start, where):
                self.checkpoint()
                self.where = where
                body = self.call(start)
                if not isinstance(body, Generator):
                    raise InvalidArgument("a @do function must be a generator: use `yield from`")
                if type(where) is ScopedLine:
                    self.stack.append(_RestoreScopes(scopes := SavedScopes(where.scope)))
                    scopes.swap()
                self.stack.append(_Resume(body, where))
            case p.Recover() | p.Bracket() | p.Timeout() | p.Parallel() if (
                self.checks.pending and not self.settle()
            ):
                pass
            case p.Recover() | p.Ensure():
                self.stack += program, _Force(program.where)
                self.next = program.body
            case p.On(body, target, where):
                self.where = where
                session = self.effect(where, session_for, target)
                self.stack += _RestoreSession(self.session), _Force(where)
                self.session, self.next = session, body
            case p.Shielded(body):
                self.stack.append(self.shield())
                self.next = body
            case p.Bracket(acquire):
                self.checkpoint()
                self.stack += program, self.shield()
                self.next = acquire
            case p.Timeout(body, seconds, where):
                self.where, deadline = where, Deadline(seconds, self.scope)
                self.stack += _Timed(deadline, seconds, where), _Force(where)
                self.scope, self.next = deadline.scope, body
                deadline.start()
            case p.Parallel(programs, limit, where):
                self.checkpoint()
                run_one = partial(_execute_branch, self.session, where)
                self.where, branches = where, Branches(programs, run_one, self.scope)
                self.stack.append(branches)
                branches.start(limit)
                self.checkpoint()
                self.call(branches.wait)
            case p.Resolved(value, error):
                self.value, self.error, self.forced = value, error, value
            case p.Here():
                self.value = self.session, self.scope
            case _:
                raise InvalidArgument("programs are made by gd.pure, gd.upload and the like")

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Runs a callback or an effect. Only here is Ctrl-C raised without delay."""
        try:
            self.interrupts.allowed = not self.shields or self.interrupts.is_unwinding
            return function(*args)
        finally:
            self.interrupts.allowed = False
            del args  # An error thrown into a generator holds this frame, through its traceback.

    def call_back(self, where: str | None, function: Callable[..., Any], argument: Any) -> Any:
        """Runs a callback that was given at `where`, in the `scope` that was open there."""
        if type(where) is not ScopedLine:
            return self.call(function, argument)
        with SavedScopes(where.scope):
            return self.call(function, argument)

    def effect(self, where: str | None, action: Callable[..., Any], *args: Any) -> Any:
        if not OBSERVERS.get():
            return self.call(action, *args)
        with effect_location(where or self.where):
            return self.call(action, *args)

    def perform(self, where: str | None, action: Any, *args: Any) -> None:
        self.checks.where = where or self.where
        outer, scope = DEFERRED.set(self.checks), SCOPE.set(self.scope)
        try:
            self.value = self.effect(where, action, *args)
        except (GPUError, MemoryError) as error:
            self.value, self.error = None, as_failure(error, where or self.where)
        finally:
            DEFERRED.reset(outer)
            SCOPE.reset(scope)
        if self.shields and self.checks.pending:  # The next callback may acquire a resource.
            self.settle()

    def settle(self) -> bool:
        """Reads the deferred checks. Unless all have passed, the first failure is the outcome."""
        checks, self.checks, error = self.checks, DeferredChecks(), self.error
        if isinstance(error, KeyboardInterrupt | Cancelled) or (
            error is not None and signals.is_from_handler(error)
        ):
            return False  # An interruption waits for no device.
        try:
            self.call(checks.settle)
        except GPUError as failure:
            self.value, self.error = None, failure._relocated()
        return self.error is None

    def deliver(self) -> None:
        if self.checks.pending and (self.error is not None or _ends_scope(self.stack[-1])):
            self.settle()
        frame, error = self.stack.pop(), self.error
        match frame:
            case p.Then(_, f, gives_program, where):
                if error is None:
                    self.where, self.forced = where or self.where, _NOTHING
                    if not gives_program:
                        self.checkpoint()
                    self.value = self.call_back(where, f, self.value)
                    if gives_program:
                        what = "the result of the function given to flat_map"
                        self.continue_with(what, self.value)
            case _Force(where):
                if error is None and self.value is not self.forced:
                    self.perform(where, force, self.session, self.value)
                    self.forced = self.value
            case _Resume():
                self.resume(frame)
            case _RestoreScopes(scopes):
                scopes.swap()
            case _RestoreSession(outer):
                self.session = outer
            case p.Recover(_, handler, kinds, where) if is_failure(error) and isinstance(
                error, kinds
            ):
                self.where, self.forced = where or self.where, _NOTHING
                recovery = self.call_back(where, handler, error)
                self.continue_with("the result of the handler given to recover", recovery)
            case p.Ensure(_, cleanup):
                self.stack += _AfterCleanup(self.value, error), self.shield()
                self.next = cleanup
            case _Unshield(outer):
                self.scope = outer
                self.shields -= 1
            case _AfterCleanup(value, earlier):
                interrupted = error is not None and not is_failure(error)
                if error is None or (earlier is not None and not interrupted):
                    self.value, self.error = value, earlier
            case p.Bracket(_, use, release, where) if error is None:
                resource = p.Pure(self.value)
                using = partial(program_from, "the use given to bracket", use)
                releasing = partial(program_from, "the release given to bracket", release)
                body, cleanup = (p.Then(resource, f, True, where) for f in (using, releasing))
                self.stack += p.Ensure(body, cleanup, where), _Force(where)
                self.next = body
            case _Timed():
                self.end_timeout(frame)
            case Branches():
                self.end_parallel(frame)

    def end_parallel(self, branches: Branches) -> None:
        """The wait for cancelled branches is a cleanup. A bug in one of theirs beats a cancel."""
        self.stack.append(self.shield())
        outcome, error = self.call(branches.stop), self.error
        if error is None or (isinstance(error, Cancelled) and outcome.error is not None):
            self.value, self.error = outcome
            self.forced = self.value

    def end_timeout(self, frame: _Timed) -> None:
        """A late value is dropped. The program's own failure stands, as does an outer cancel."""
        deadline, seconds, where = frame
        self.scope = outer = deadline.scope.parent
        if deadline.stop() and (self.error is None or isinstance(self.error, Cancelled)):
            self.value, self.forced, self.error = None, _NOTHING, Cancelled()
            if not (outer and outer.is_cancelled):
                deadline.note_expiry()
                self.error = TimedOut(f"the program did not end within {seconds:g} s", where=where)

    def resume(self, frame: _Resume) -> None:
        self.where, self.forced = frame.where, _NOTHING
        if isinstance(self.error, Cancelled):  # What is left of the body counts as a cleanup.
            self.stack += _AfterCleanup(None, Cancelled()), self.shield()
        try:
            if self.error is None:
                step = self.call(frame.body.send, self.value)
            elif is_failure(self.error):
                step = self.call(frame.body.throw, self.error._detached())
            else:
                step = self.call(frame.body.throw, self.error)
        except StopIteration as stop:
            self.value, self.error = stop.value, None
            return
        self.stack.append(frame)
        self.value, self.error = None, None
        yielder, is_in_finally = suspension(frame.body)
        if self.checks.pending and has_try(frame.body) and not self.settle():
            self.abandon()
        else:
            step = _NO_STEP if yielder is result_steps.ITERATOR_CODE else step
            self.continue_with("a step of a @do function or a sequence", step)
            if is_in_finally:
                self.stack.append(self.shield())

    def abandon(self) -> None:
        """Unwinds the body on top of the stack, which entered a `try` after the run had failed.

        What is left of it counts as a cleanup, so not even a bare `except` can lose the failure.
        """
        assert is_failure(self.error)
        self.stack[-1:-1] = _AfterCleanup(None, self.error), self.shield()
        self.error = _Abandoned(self.error)

    def continue_with(self, what: str, program: object) -> None:
        if not isinstance(program, GPU):
            raise not_a_program(what, program)
        self.next = program


result_steps.install(_Machine.call.__code__)
