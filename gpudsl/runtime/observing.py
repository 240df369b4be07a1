"""Reports each open, transfer, compile and launch to observers. With none it costs nothing.

Observers belong to a context, so they see the work of their own thread or task, and of the branches
that it starts. Those call them from other threads.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from gpudsl.base.errors import GPUError
from gpudsl.base.location import caller, open_path, scope_of
from gpudsl.graph.freeze import Frozen
from gpudsl.reports.profile import KernelTime
from gpudsl.runtime.interpreter import Interpreter

Kind: TypeAlias = Literal["open", "upload", "compile", "launch", "download"]


@dataclass
class Event:
    """One thing that a connection did, or failed to do.

    Attributes:
        where: The user's line that asked for it.
        start: By `time.perf_counter`.
        seconds: On the host. A GPU's launch waits for the device only if kernels are timed.
        nbytes: What a transfer moved, or the outputs and workspace that a launch allocated.
        work: For a compile or a launch: the graph, and the lines of its steps. It holds the
            inputs too, so an observer that keeps it keeps their memory.
        hit: For a compile: whether a cache had the plan. Every launch has a compile before it.
        kernels: For a launch, if an observer has asked and the interpreter can time them.
        error: How it failed.
        interpreter: For a compile: the one that did it.
        scope: The path of the `scope` that asked for it.
        is_traced: Whether `work` is a function's trace, whose own scopes are then within `scope`.
            Those of lazy tensors are whole paths already.
    """

    kind: Kind
    backend: str
    where: str | None
    start: float
    seconds: float = 0.0
    nbytes: int = 0
    work: Frozen | None = field(default=None, repr=False)
    hit: bool = False
    kernels: tuple[KernelTime, ...] | None = None
    error: GPUError | None = None
    interpreter: Interpreter | None = field(default=None, repr=False)
    scope: str = ""
    is_traced: bool = True


class Observer(NamedTuple):
    """A callback, and whether it wants the time of each kernel."""

    notify: Callable[[Event], object]
    kernel_times: bool


OBSERVERS: ContextVar[tuple[Observer, ...]] = ContextVar("observers", default=())
# The user's line that built the running effect. It is no longer on the stack when that runs.
_EFFECT_LOCATION: ContextVar[str | None] = ContextVar("effect location", default=None)
# Whether the graph at hand is that of lazy tensors, and not the trace of a function.
IS_LAZY = ContextVar("is lazy", default=False)


@contextlib.contextmanager
def observing(notify: Callable[[Event], object], *, kernel_times: bool = False) -> Iterator[None]:
    """Within this block, calls `notify` as each event ends. Blocks may be nested."""
    token = OBSERVERS.set((*OBSERVERS.get(), Observer(notify, kernel_times)))
    try:
        yield
    finally:
        OBSERVERS.reset(token)


@contextlib.contextmanager
def effect_location(where: str | None) -> Iterator[None]:
    """Attributes the events in this block to the line that built a deferred effect."""
    token = _EFFECT_LOCATION.set(where)
    try:
        yield
    finally:
        _EFFECT_LOCATION.reset(token)


def wants_kernel_times() -> bool:
    """Whether any observer wants the time of each kernel."""
    return any(observer.kernel_times for observer in OBSERVERS.get())


class _TimedEvent:
    def __init__(self, event: Event) -> None:
        self._event = event

    def __enter__(self) -> Event:
        return self._event

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        event = self._event
        event.seconds = time.perf_counter() - event.start
        if isinstance(error, GPUError):
            event.error = error._detached(event.where)
        elif error is not None:  # Ctrl-C or cancellation.
            return
        for observer in OBSERVERS.get():
            observer.notify(event)


_UNOBSERVED = contextlib.nullcontext()


def report(
    kind: Kind, backend: str, nbytes: int = 0, work: Frozen | None = None
) -> contextlib.AbstractContextManager[Event | None]:
    """Times a block as an event, which the block may fill in. It is None if nobody observes."""
    if not OBSERVERS.get():
        return _UNOBSERVED
    where = caller() or _EFFECT_LOCATION.get()
    event = Event(kind, backend, where and str(where), 0.0, nbytes=nbytes, work=work)
    event.scope, event.is_traced = scope_of(where) or open_path(), not IS_LAZY.get()
    event.start = time.perf_counter()
    return _TimedEvent(event)
