"""Turns whatever a call into an interpreter raises into a typed error, at the user's line.

An exception from a signal handler is the user's, and passes through.
"""

from __future__ import annotations

from collections.abc import Callable
from traceback import walk_tb
from typing import Any, TypeVar

from gpudsl.base import signals
from gpudsl.base.errors import DeviceUnavailable, GPUError, OutOfMemory
from gpudsl.base.idle_memory import with_room
from gpudsl.base.shutdown import before_exit
from gpudsl.graph.freeze import Frozen
from gpudsl.graph.node import line_at
from gpudsl.graph.slice_checks import reworded
from gpudsl.runtime.interpreter import DeviceInfo, Interpreter

A = TypeVar("A")


def guarded(kind: type[GPUError], what: str, action: Callable[..., A], *args: Any) -> A:
    """Calls into an interpreter. Whatever goes wrong there becomes a `GPUError`."""
    try:
        result: A = before_exit(with_room, action, *args)
        return result
    except Exception as error:
        raise typed(kind, what, error) from None


def guarded_once(kind: type[GPUError], what: str, action: Callable[..., A], *args: Any) -> A:
    """Like `guarded`, for an action that must not be tried again, such as an overwrite."""
    try:
        return before_exit(action, *args)
    except Exception as error:
        raise typed(kind, what, error) from None


def typed(kind: type[GPUError], what: str, error: Exception) -> GPUError:
    """`error` as a failure, which is of that `kind` unless it says otherwise."""
    signals.reraise(error)
    frames, cause = [frame for frame, _ in walk_tb(error.__traceback__)], error.__context__
    while cause is not None and cause.__traceback__ and cause.__traceback__.tb_frame in frames:
        if signals.is_from_handler(cause):  # The interpreter, or its library, has wrapped it.
            raise cause from None
        cause = cause.__context__
    if isinstance(error, GPUError):
        return error
    if isinstance(error, MemoryError):
        return OutOfMemory(f"{what}: {str(error) or 'the allocation failed'}")
    return kind(f"{what}: {type(error).__name__}: {error}")


def devices_of(interpreter: Interpreter) -> list[DeviceInfo]:
    """The interpreter's devices. There is at least one."""
    found = guarded(DeviceUnavailable, f"listing {interpreter.name} devices", interpreter.devices)
    if not found:
        raise DeviceUnavailable(f"{interpreter.name} found no device")
    return list(found)


class Blame:
    """Locates a failure in its block at the line of the step at fault, or of the largest output."""

    def __init__(self, work: Frozen, *, or_output: bool = True) -> None:
        self._work = work
        self._or_output = or_output

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, GPUError):
            graph, _, _, lines = self._work
            where = line_at(lines, error._path)
            if where is None and self._or_output and graph.outputs:
                largest = max(graph.outputs, key=lambda k: graph.steps[k].nbytes)
                where = line_at(lines, [largest])
            raise reworded(error, graph)._relocated(where) from None
