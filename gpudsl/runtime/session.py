"""Sessions, and how a target becomes one: exact names, preference lists and `GPUDSL_BACKEND`."""

from __future__ import annotations

import contextlib
import logging
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeAlias, TypeVar

from gpudsl.base.errors import DeviceUnavailable, GPUError, InvalidArgument, Unsupported
from gpudsl.runtime import registry
from gpudsl.runtime.connection import Connection, open_connection, shared_connection
from gpudsl.runtime.interpreter import Interpreter

A = TypeVar("A")


DEFAULT_PREFERENCE = ("cuda", "metal", "llvm", "cpu")
# The default target, and that of a bundle, which puts the one that it was built for first.
_DEFAULTS = [
    tuple(dict.fromkeys([x, *DEFAULT_PREFERENCE])) for x in (*DEFAULT_PREFERENCE, "opencl")
]
ENVIRONMENT_VARIABLE = "GPUDSL_BACKEND"

_log = logging.getLogger("gpudsl")


class Redirect:
    """An override of every target, for testing: sessions open `swap(choice)` in place of it.

    Attributes:
        opened: The sessions that own their connections and were created under this override.
    """

    def __init__(self, swap: Callable[[str | Interpreter], Interpreter]) -> None:
        self.swap = swap
        self.opened: list[Session] = []
        self._substitutes: dict[Session, Session] = {}

    def substitute_for(self, older: Session) -> Session:
        """The redirected substitute for a session that was opened before this override."""
        substitute = Session(older._choices, exact=older._exact, owner=False)
        return self._substitutes.setdefault(older, substitute)


REDIRECT: ContextVar[Redirect | None] = ContextVar("redirect", default=None)


@contextlib.contextmanager
def redirected(swap: Callable[[str | Interpreter], Interpreter]) -> Iterator[Redirect]:
    """Within this block, every target of this thread's programs is swapped."""
    token = REDIRECT.set(redirect := Redirect(swap))
    try:
        yield redirect
    finally:
        REDIRECT.reset(token)


class Session:
    """Where programs run: one or more interpreters in order of preference, opened as needed.

    Sessions come from `open_session` and `with_session`, and can be used as targets.
    """

    def __init__(
        self, choices: tuple[Choice, ...], *, exact: bool, owner: bool, device: int | None = None
    ) -> None:
        self._choices = choices
        self._exact = exact
        self._owner = owner  # If not, it uses each interpreter's shared connection.
        self._device = device
        self._opened: dict[int, tuple[Interpreter, Connection] | None] = {}
        self._closed = False
        self._preferred: Connection | None = None  # The first available, once that is known.
        redirect = REDIRECT.get()
        self._redirect = redirect and weakref.ref(redirect)
        if redirect and owner:
            redirect.opened.append(self)

    @property
    def closed(self) -> bool:
        """Whether `close_session` has run."""
        return self._closed

    @property
    def live_bytes(self) -> int:
        """The bytes that its tensors and running computations hold now."""
        return sum(connection.memory.live for connection in self._connections())

    def __repr__(self) -> str:
        names = ", ".join(map(_name, self._choices))
        return f"Session({names}{', closed' if self._closed else ''})"

    @property
    def _is_implicit(self) -> bool:
        """Whether it uses only the interpreters' shared connections, which never close."""
        return not (self._owner or any(isinstance(choice, Session) for choice in self._choices))

    def _connections(self) -> list[Connection]:
        return [pair[1] for pair in list(self._opened.values()) if pair]

    def _close(self) -> None:
        self._closed = True
        with contextlib.ExitStack() as closing:  # One failure must not leave the others open.
            for connection in self._connections():
                closing.callback(connection.close)

    def _open(self, index: int, choice: str | Interpreter) -> tuple[Interpreter, Connection] | None:
        if index in self._opened:
            return self._opened[index]
        redirect, interpreter = REDIRECT.get(), None
        try:
            interpreter = redirect.swap(choice) if redirect else registry.lookup(choice)
            if self._owner:
                found = interpreter, Connection(interpreter, self._device)
            else:
                found = interpreter, shared_connection(interpreter, retry=self._exact)
        except DeviceUnavailable as error:
            if self._exact or index == len(self._choices):
                raise
            _log.info("%s is unavailable, stepping down: %s", _name(choice), error.message)
            is_default = not redirect and self._choices in _DEFAULTS
            if is_default and not self._connections():  # Else an earlier choice is in use.
                _warn_once_if_slower(_name(choice), interpreter, error.message)
            return self._opened.setdefault(index, None)
        return self._opened.setdefault(index, found)

    def _available(self) -> Iterator[tuple[Interpreter, Connection]]:
        """The choices that can be opened, in order of preference, or `cpu` if none can."""
        if self._closed:
            raise InvalidArgument(f"{self!r} cannot be used: it is closed")
        redirect = REDIRECT.get()
        if redirect and not (self._redirect and self._redirect() is redirect):
            yield from redirect.substitute_for(self)._available()
            return
        any_found = False
        for index, choice in enumerate(self._choices):
            if isinstance(choice, Session):
                any_found = True
                yield from choice._available()
            elif found := self._open(index, choice):
                any_found = True
                yield found
        if not any_found:
            if len(self._choices) not in self._opened:
                _log.warning("nothing in %r is available, stepping down to cpu", self)
            yield from filter(None, [self._open(len(self._choices), "cpu")])

    def _first_connection(self) -> Connection:
        if self._preferred is None or self._closed or REDIRECT.get():
            _, found = next(self._available())
            if REDIRECT.get() or Session in map(type, self._choices):  # It may change.
                return found
            self._preferred = found
        return self._preferred

    def _run(self, action: Callable[..., A], *args: Any) -> A:
        """Calls `action` with each connection in turn and `args`, until one does not refuse."""
        first = self._preferred
        try:
            if first is None or self._closed or REDIRECT.get():
                first = self._first_connection()
            return action(first, *args)
        except GPUError as error:
            if not self._steps_down(error):
                raise
            refusal = error._relocated()
        return self._with_fallback(lambda _, connection: action(connection, *args), refusal)

    def _with_fallback(
        self, action: Callable[[Interpreter, Connection], A], first: GPUError | None = None
    ) -> A:
        """Like `_run`, with the interpreters. The `first` one may have refused already."""
        refusals: list[tuple[str, GPUError]] = []
        for interpreter, connection in self._available():
            if first is not None and not refusals:
                refusals.append((connection.name, first))
                continue
            if refusals and not refusals[-1][1]._is_repeat:
                name, why = refusals[-1]
                _log.warning("stepping down from %s to %s: %s", name, connection.name, why.message)
            try:
                return action(interpreter, connection)
            except GPUError as error:
                if not self._steps_down(error):
                    raise
                refusals.append((connection.name, error._relocated()))
        raise refusals[0][1]._detached()

    def _steps_down(self, error: GPUError) -> bool:
        """Nobody should be stopped by the compiler of a back end that they did not choose."""
        return isinstance(error, Unsupported) or (
            error._is_rejection and self._choices in _DEFAULTS
        )


Choice: TypeAlias = str | Interpreter | Session
Target: TypeAlias = Choice | Sequence[Choice]
_CHOICE_TYPES = str, Session, Interpreter  # The last is abstract, and so the slowest to test.


def _name(choice: Choice) -> str:
    return choice.name if isinstance(choice, Interpreter) else str(choice)


@cache
def _warn_once_if_slower(name: str, interpreter: Interpreter | None, reason: str) -> None:
    """Warns that the default target passes over `name`, unless its hardware is simply absent."""
    if name == "llvm":
        what = "cannot use llvm, so with no GPU it falls to cpu, the slow NumPy oracle"
    elif interpreter is not None and interpreter._has_hardware(reason):
        what = f"passes over this machine's GPU, because {name} is unavailable"
    else:
        return
    _log.warning(
        "gpudsl's default target %s: %s. Name a target, or set %s, to silence this",
        *(what, reason, ENVIRONMENT_VARIABLE),
    )


def _choices(target: Target | None) -> tuple[tuple[Choice, ...], bool]:
    """The choices that `target` names, and whether it is exact, which allows no fallback."""
    if target is not None and isinstance(target, _CHOICE_TYPES):
        return (target,), True
    if target is not None and not (
        isinstance(target, list | tuple)
        and all(isinstance(choice, _CHOICE_TYPES) for choice in target)
    ):
        raise InvalidArgument(
            f"{target!r} is not a target: give a name, an interpreter, a session or a list of them"
        )
    setting = os.environ.get(ENVIRONMENT_VARIABLE, "")
    if target is None and not setting:
        return DEFAULT_PREFERENCE, False
    names = tuple(filter(None, map(str.strip, setting.lower().split(","))))
    if names and names != ("auto",):
        return names, "," not in setting
    return DEFAULT_PREFERENCE if names or target is None else tuple(target), False


def session_for(target: Target | None) -> Session:
    """The session in which to run on `target`, which has been checked to be available."""
    if not isinstance(target, Session):
        choices, exact = _choices(target)
        target, first = Session(choices, exact=exact, owner=False), choices and choices[0]
        if not REDIRECT.get():
            target._preferred = open_connection(
                registry._loaded.get(first) if type(first) is str else first
            )
    if target._preferred is None or target._closed or REDIRECT.get():
        target._first_connection()
    return target


def new_session(target: Target | None, device: int | None) -> Session:
    """A session that owns its connections, even if `target` is another session."""
    choices, exact = _choices(target)
    if isinstance(target, Session):
        exact, device = target._exact, target._device if device is None else device
    flat = [
        choice
        for entry in choices
        for choice in (entry._choices if isinstance(entry, Session) else [entry])
    ]
    return session_for(Session(tuple(flat), exact=exact, owner=True, device=device))
