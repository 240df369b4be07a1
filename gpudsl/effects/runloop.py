"""The run loop: a trampoline that interprets a `GPU` program over an explicit stack of frames.

At any moment the loop either has a program to start, or an outcome to hand to the top frame.
An outcome is a value or an exception. A `GPUError` is a failure, which `recover` may take. Any
other exception passes through cleanups and `@do` bodies, and is raised again by `run`. So is
whatever a signal handler raises, even a `GPUError`.

A GPU's bounds checks are deferred. The loop settles them wherever a handler or a cleanup could tell
the difference: around a `recover`, within an `ensure`, in a `@do` body that has a `try`, before any
other failure, and at the end.
"""

from __future__ import annotations

import dis
from collections.abc import Callable, Generator
from functools import lru_cache
from types import CodeType, GeneratorType
from typing import Any, NamedTuple, TypeGuard, TypeVar

from gpudsl.base import signals
from gpudsl.base.errors import GPUError, InvalidArgument, OutOfMemory
from gpudsl.base.location import boundary, caller
from gpudsl.effects import program as p
from gpudsl.effects.evaluation import force
from gpudsl.effects.interrupts import Interrupts
from gpudsl.effects.program import GPU, not_a_program
from gpudsl.effects.results import GPUFailed, GPUResult, GPUSuccess
from gpudsl.runtime.deferred import DEFERRED, DeferredChecks, outside_run
from gpudsl.runtime.observing import OBSERVERS, effect_location
from gpudsl.runtime.session import Session, Target, session_for

A = TypeVar("A")

_NOTHING: Any = object()


class _Force(NamedTuple):
    """The end of a scope, where the lazy tensors of its result are computed."""

    where: str | None


class _RestoreSession(NamedTuple):
    """The end of an `on`, where the outer session is restored."""

    outer: Session | None


class _Resume(NamedTuple):
    """A `@do` body that waits for an outcome."""

    body: Generator[Any, Any, Any]
    where: str | None


class _Abandoned(BaseException):
    """Unwinds a `@do` body past its handlers, for a `failure` that came before their `try`."""

    def __init__(self, failure: GPUError) -> None:
        self.failure = failure


class _AfterCleanup(NamedTuple):
    """The outcome of an `ensure` body, put aside while its cleanup runs."""

    value: Any
    error: BaseException | None


def run(program: GPU[A], on: Target | None = None) -> GPUResult[A]:
    """Runs `program` on a target, by default the first available of cuda, metal, llvm and cpu.

    Device, compiler, shape and argument problems come back as `GPUFailed`. Any other exception
    from your own callback or signal handler, and Ctrl-C, is raised once the cleanups have run.
    """
    if not isinstance(program, GPU):
        return GPUFailed(not_a_program("what run was given", program)._detached(caller()))
    if type(program.body if type(program) is p.On else program) is p.Effect and not OBSERVERS.get():
        try:
            if DEFERRED.get():
                return GPUSuccess(outside_run(_run_effect, program, on))
            return GPUSuccess(_run_effect(program, on))
        except GPUError as error:
            return GPUFailed(error._relocated(caller()))
    with Interrupts() as interrupts:
        return _Machine(p.On(program, on, caller()), interrupts).finish()


@boundary
def _run_effect(effect: Any, on: Target | None) -> Any:
    """A lone effect, perhaps with a target, has no cleanup that Ctrl-C must wait for.

    No effect gives a lazy tensor, so there is nothing to compute afterwards.
    """
    where = None
    try:
        session = session_for(on)
        if type(effect) is p.On:
            effect, target, where = effect.body, effect.target, effect.where
            session = session if target is on else session_for(target)
        where = effect.where or where
        return effect.action(session)
    except (GPUError, MemoryError) as error:
        raise as_failure(error, where) from None


def as_failure(error: GPUError | MemoryError, where: str | None) -> GPUError:
    """What an effect raised, as a failure located at the line that asked for the effect."""
    if isinstance(error, GPUError):
        return error._relocated(where)
    return OutOfMemory(f"the host is out of memory: {error}", where=where)


def _is_failure(error: BaseException | None) -> TypeGuard[GPUError]:
    """Whether an outcome is a failure. Only a signal handler's `GPUError` keeps its traceback."""
    return isinstance(error, GPUError) and error.__traceback__ is None


def _ends_scope(frame: object) -> bool:
    """Whether a frame treats a failure otherwise than by passing it on."""
    if isinstance(frame, _Resume):
        return _has_try(frame.body)
    return isinstance(frame, p.Recover | p.Ensure | _AfterCleanup)


def _has_try(body: Any) -> bool:
    """Whether a generator, or one that it delegates to, has a `try` or a `with` anywhere."""
    while body is not None:
        if not isinstance(body, GeneratorType) or _handles_exceptions(body.gi_code):
            return True
        body = body.gi_yieldfrom
    return False


@lru_cache(maxsize=1024)
def _handles_exceptions(code: CodeType) -> bool:
    return any(x.opname == "PUSH_EXC_INFO" for x in dis.get_instructions(code))


class _Machine:
    def __init__(self, program: GPU[Any], interrupts: Interrupts) -> None:
        self.interrupts = interrupts
        self.cleanups = 0  # How many are running. Ctrl-C waits for them.
        self.stack: list[Any] = []
        self.session: Any = None
        self.next: GPU[Any] | None = program
        self.value: Any = None
        self.error: BaseException | None = None
        self.where: str | None = None
        # The last result forced, until a callback sees it. Outer scopes need not walk it again.
        self.forced: Any = _NOTHING
        self.checks = DeferredChecks()

    @boundary
    def finish(self) -> GPUResult[Any]:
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
            except BaseException as error:
                self.interrupts.pending &= not isinstance(error, KeyboardInterrupt)
                self.next, self.value, self.error = None, None, error
                if isinstance(error, GPUError) and not signals.is_from_handler(error):
                    self.error = error._detached(self.where)
        if self.error is None:
            return GPUSuccess(self.value)
        if _is_failure(self.error):
            return GPUFailed(self.error)
        try:
            raise self.error
        finally:
            self.error = None  # Or the traceback would hold this frame, and this frame the error.

    def start(self) -> None:
        program, self.next, self.value, self.error = self.next, None, None, None
        if not self.cleanups:
            self.interrupts.raise_pending()
        match program:
            case p.Then():
                self.stack.append(program)
                self.next = program.first
            case p.Pure(value):
                self.value = value
            case p.Effect(action, where):
                self.perform(where, action, self.session)
            case p.Fail(error):
                self.error = error._detached(self.where)
            case p.Steps(start, where):
                self.where = where
                body = self.call(start)
                if not isinstance(body, Generator):
                    raise InvalidArgument("a @do function must be a generator: use `yield from`")
                self.stack.append(_Resume(body, where))
            case p.Recover() if self.checks.pending and not self.settle():
                pass
            case p.Recover() | p.Ensure():
                self.stack += program, _Force(program.where)
                self.next = program.body
            case p.On(body, target, where):
                self.where = where
                session = self.effect(where, session_for, target)
                self.stack += _RestoreSession(self.session), _Force(where)
                self.session, self.next = session, body
            case _:
                raise InvalidArgument("programs are made by gd.pure, gd.upload and the like")

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Runs a callback or an effect. Only here is Ctrl-C raised without delay."""
        try:
            self.interrupts.allowed = not self.cleanups
            return function(*args)
        finally:
            self.interrupts.allowed = False
            del args  # An error thrown into a generator holds this frame, through its traceback.

    def effect(self, where: str | None, action: Callable[..., Any], *args: Any) -> Any:
        if not OBSERVERS.get():
            return self.call(action, *args)
        with effect_location(where or self.where):
            return self.call(action, *args)

    def perform(self, where: str | None, action: Any, *args: Any) -> None:
        self.checks.where = where or self.where
        outer = DEFERRED.set(self.checks)
        try:
            self.value = self.effect(where, action, *args)
        except (GPUError, MemoryError) as error:
            self.value, self.error = None, as_failure(error, where or self.where)
        finally:
            DEFERRED.reset(outer)

    def settle(self) -> bool:
        """Reads the deferred checks. Unless all have passed, the first failure is the outcome."""
        checks, self.checks, error = self.checks, DeferredChecks(), self.error
        if isinstance(error, KeyboardInterrupt) or (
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
            case p.Then(_, f, gives_program, where) if error is None:
                self.where, self.forced = where or self.where, _NOTHING
                self.value = self.call(f, self.value)
                if gives_program:
                    self.continue_with("the result of the function given to flat_map", self.value)
            case _Resume():
                self.resume(frame)
            case _Force(where) if error is None and self.value is not self.forced:
                self.perform(where, force, self.session, self.value)
                self.forced = self.value
            case _RestoreSession(outer):
                self.session = outer
            case p.Recover(_, handler, kinds, where) if _is_failure(error) and isinstance(
                error, kinds
            ):
                self.where, self.forced = where or self.where, _NOTHING
                recovery = self.call(handler, error)
                self.continue_with("the result of the handler given to recover", recovery)
            case p.Ensure(_, cleanup):
                self.stack.append(_AfterCleanup(self.value, error))
                self.cleanups += 1
                self.next = cleanup
            case _AfterCleanup(value, earlier):
                self.cleanups -= 1
                interrupted = error is not None and not _is_failure(error)
                if error is None or (earlier is not None and not interrupted):
                    self.value, self.error = value, earlier

    def resume(self, frame: _Resume) -> None:
        self.where, self.forced = frame.where, _NOTHING
        try:
            if self.error is None:
                program = self.call(frame.body.send, self.value)
            elif _is_failure(self.error):
                program = self.call(frame.body.throw, self.error._detached())
            else:
                program = self.call(frame.body.throw, self.error)
        except StopIteration as stop:
            self.value, self.error = stop.value, None
        else:
            self.stack.append(frame)
            self.value, self.error = None, None
            if self.checks.pending and _has_try(frame.body) and not self.settle():
                self.abandon()
            else:
                self.continue_with("a step of a @do function or a sequence", program)

    def abandon(self) -> None:
        """Unwinds the body on top of the stack, which entered a `try` after the run had failed.

        What is left of it counts as a cleanup, so not even a bare `except` can lose the failure.
        """
        assert _is_failure(self.error)
        self.stack.insert(-1, _AfterCleanup(None, self.error))
        self.cleanups += 1
        self.error = _Abandoned(self.error)

    def continue_with(self, what: str, program: object) -> None:
        if not isinstance(program, GPU):
            raise not_a_program(what, program)
        self.next = program
