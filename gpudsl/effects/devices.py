"""The programs that list devices and manage sessions."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from gpudsl.base.errors import InvalidArgument
from gpudsl.base.location import caller
from gpudsl.base.trees import leaves_in
from gpudsl.effects.combinators import bracket
from gpudsl.effects.program import GPU, Effect, fail, not_a_function, pure, snapshot
from gpudsl.runtime.deferred import settle_run
from gpudsl.runtime.failures import devices_of
from gpudsl.runtime.interpreter import DeviceInfo
from gpudsl.runtime.residents import Resident
from gpudsl.runtime.session import Session, Target, new_session
from gpudsl.tensor.tensor import Tensor
from gpudsl.tracing.arguments import source_of

A = TypeVar("A")


def list_devices() -> GPU[list[DeviceInfo]]:
    """The devices of each available interpreter of the current target, in order of preference."""

    def all_devices(session: Session) -> list[DeviceInfo]:
        found = (info for choice, _ in session._available() for info in devices_of(choice))
        return list(dict.fromkeys(found))

    return Effect(all_devices, caller())


def active_backend() -> GPU[str]:
    """The name of the interpreter that this part of the program prefers, of those available."""
    return Effect(lambda session: session._first_connection().name, caller())


def open_session(target: Target | None, device: int | None = None) -> GPU[Session]:
    """Opens a new session, with its own memory, on the device with this id or the default one."""
    target = snapshot(target)
    return Effect(lambda _: new_session(target, device), caller())


def close_session(session: Session) -> GPU[None]:
    """Closes `session` and frees its tensors. Closing it again does nothing."""
    if not isinstance(session, Session):
        return fail(InvalidArgument(f"close_session takes a session, not {session!r}"))

    def close(_: Session) -> None:
        settle_run()  # A run that has failed already would not have come this far.
        session._close()

    return Effect(close, caller())


def with_session(target: Target | None, use: Callable[[Session], GPU[A]]) -> GPU[A]:
    """Runs `use(session)` on a new session, and always closes it.

    The result may hold downloaded arrays, but none of the session's tensors.
    """
    if not callable(use):
        return fail(not_a_function("with_session", use))
    where = caller()

    def inside(session: Session) -> GPU[A]:
        def check(result: A) -> GPU[A]:
            own = session._connections()
            for source in map(source_of, leaves_in(result, Tensor)):
                if isinstance(source, Resident) and source.home in own:
                    message = "with_session cannot return a tensor of its session: download it"
                    return fail(InvalidArgument(message, where=where))
            return pure(result)

        return pure(session).flat_map(use).on(session).flat_map(check)

    return bracket(open_session(target), inside, close_session)
