"""Test doubles: interpreters that wrap another, to record its effects or to inject faults."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, get_args

from gpudsl.base import errors
from gpudsl.base.casting import Array
from gpudsl.base.dtypes import DType
from gpudsl.base.errors import GPUError, InvalidArgument
from gpudsl.effects.program import snapshot
from gpudsl.graph.graph import Aliases, Graph
from gpudsl.reports.plan import Plan
from gpudsl.runtime.interpreter import Deviation, Device, DeviceInfo, Executable, Interpreter
from gpudsl.runtime.observing import Kind
from gpudsl.runtime.registry import lookup
from gpudsl.runtime.session import REDIRECT, Target, session_for
from gpudsl.tensor.arguments import integer, one_of

ErrorSpec: TypeAlias = GPUError | type[GPUError] | None

_COUNT_LOCK = threading.Lock()
_DEFAULT_ERRORS: dict[str, type[GPUError]] = {
    "open": errors.DeviceUnavailable,
    "upload": errors.TransferFailed,
    "compile": errors.KernelFailed,
    "launch": errors.KernelFailed,
    "download": errors.TransferFailed,
}


class Effect(NamedTuple):
    """One thing that a device was asked to do.

    Attributes:
        kind: `open`, `upload`, `compile`, `launch` or `download`.
        nbytes: What a transfer moved, or the size of the new buffers that a launch gives.
    """

    kind: Kind
    nbytes: int = 0


class WrappedBuffer:
    """A buffer of the wrapped device, with its size. It can be weakly referenced, to find leaks."""

    __slots__ = ("__weakref__", "buffer", "nbytes")

    def __init__(self, buffer: Any, nbytes: int) -> None:
        self.buffer, self.nbytes = buffer, nbytes


def _forwarded(option: str) -> Any:
    return property(lambda proxy: getattr(proxy._inner, option))


class Proxy(Interpreter):
    """Forwards to its target, whose name and options it has, but opens its own connections."""

    memory_limit = _forwarded("memory_limit")
    cache = _forwarded("cache")
    float64 = _forwarded("float64")
    multi_result_calls = _forwarded("multi_result_calls")
    complex_numbers = _forwarded("complex_numbers")

    def __init__(self, target: Target | None) -> None:
        self.target = snapshot(target)

    def _before(self, effect: Effect) -> None:
        """Called before each effect. It raises to make that effect fail."""

    def _wrap(self, buffer: Any, nbytes: int) -> WrappedBuffer:
        return WrappedBuffer(buffer, nbytes)

    @property
    def _inner(self) -> Interpreter:
        if isinstance(self.target, str | Interpreter):
            return lookup(self.target)
        token = REDIRECT.set(None)
        try:
            return next(session_for(self.target)._available())[0]
        finally:
            REDIRECT.reset(token)

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.target if isinstance(self.target, str) else self._inner.name

    @property
    def fast_math(self) -> bool:
        return getattr(self._inner, "fast_math", False)

    def devices(self) -> list[DeviceInfo]:
        return self._inner.devices()

    def dtypes(self) -> frozenset[DType]:
        return self._inner.dtypes()

    def deviations(self) -> frozenset[Deviation]:
        return self._inner.deviations()

    def explain(self, graph: Graph, arch: str | None) -> Plan:
        return self._inner.explain(graph, arch)

    def open(self, device: int) -> Device:
        self._before(Effect("open"))
        return _ProxyDevice(self._inner.open(device), self._before, self._wrap)

    def __repr__(self) -> str:
        options = (f"{k}={x!r}" for k, x in self.__getstate__().items() if not k.startswith("_"))
        return f"{type(self).__name__}({', '.join(options)})"


class _ProxyDevice(Device):
    def __init__(
        self,
        inner: Device,
        before: Callable[[Effect], None],
        wrap: Callable[[Any, int], WrappedBuffer],
    ) -> None:
        self.inner, self.before, self.wrap = inner, before, wrap
        self._updates_in_place = inner._updates_in_place
        self._copies_uploads = inner._copies_uploads

    def upload(self, array: Array) -> WrappedBuffer:
        self.before(Effect("upload", array.nbytes))
        return self.wrap(self.inner.upload(array), array.nbytes)

    def download(self, buffer: WrappedBuffer) -> Array:
        self.before(Effect("download", buffer.nbytes))
        return self.inner.download(buffer.buffer)

    def take(self, buffer: WrappedBuffer) -> Array:
        self.before(Effect("download", buffer.nbytes))
        return self.inner.take(buffer.buffer)

    def share(self, other: Device, buffer: Any) -> WrappedBuffer | None:
        if not isinstance(other, _ProxyDevice):
            return None
        shared = self.inner.share(other.inner, buffer.buffer)
        return None if shared is None else self.wrap(shared, buffer.nbytes)

    def compile(self, graph: Graph) -> Executable:
        self.before(Effect("compile"))
        return self._proxied(graph, self.inner.compile(graph), ())

    def _compile_in_place(self, graph: Graph) -> tuple[Executable, Aliases]:
        self.before(Effect("compile"))
        executable, aliases = self.inner._compile_in_place(graph)
        return self._proxied(graph, executable, aliases), aliases

    def _proxied(self, graph: Graph, executable: Executable, aliases: Aliases) -> Executable:
        sizes = [graph.steps[k].nbytes for k in graph.outputs]
        before, wrap = self.before, self.wrap
        allocated = sum(sizes) - sum(sizes[output] for _, output in aliases)

        def run(buffers: Sequence[WrappedBuffer], scalars: Sequence[Any]) -> list[WrappedBuffer]:
            before(Effect("launch", allocated))
            outputs = executable.run([x.buffer for x in buffers], scalars)
            return list(itertools.starmap(wrap, zip(outputs, sizes, strict=True)))

        return executable._replace(run=run, timed=None)

    def close(self) -> None:
        self.inner.close()


def error_for(error: ErrorSpec, effect: str, nth: int) -> GPUError:
    """A new error of the kind asked for, or of the usual kind for `effect`."""
    if isinstance(error, GPUError):
        return error._detached()
    return (error or _DEFAULT_ERRORS[effect])(f"{effect} number {nth} failed on cue")


def checked_error(error: ErrorSpec) -> ErrorSpec:
    """`error`, if it is a `GPUError`, a subclass of it, or None."""
    is_kind = isinstance(error, type) and issubclass(error, GPUError)
    if not (error is None or is_kind or isinstance(error, GPUError)):
        raise InvalidArgument(f"error must be a GPUError or a kind of one, not {error!r}")
    return error


class Faulty(Proxy):
    """An interpreter that behaves as `target` does, except that chosen effects fail.

    Args:
        target: Of a list, the first that is available.
        effect: `open`, `upload`, `compile`, `launch` or `download`.
        nth: Which of those fails, counted from 1 over all the runs that use this object.
        error: An error or a kind. By default it is the kind that such an effect fails with.
        times: How many in a row fail, or None for all from then on.

    Attributes:
        fired: How many have failed so far.

    Raises:
        InvalidArgument: For an argument that is out of range.
    """

    def __init__(
        self,
        target: Target | None,
        effect: Kind = "launch",
        nth: int = 1,
        error: ErrorSpec = None,
        *,
        times: int | None = 1,
    ) -> None:
        super().__init__(target)
        one_of("effect", effect, get_args(Kind))
        if integer("nth", nth) < 1 or (times is not None and integer("times", times) < 1):
            raise InvalidArgument(f"nth and times count from 1, and are {nth} and {times}")
        self.effect, self.nth, self.error, self.times = effect, nth, checked_error(error), times
        self.fired = 0
        self._seen = 0

    def _before(self, effect: Effect) -> None:
        if effect.kind == self.effect and (self.times is None or self.fired < self.times):
            with _COUNT_LOCK:
                self._seen += 1
                fires = 0 <= self._seen - self.nth < (self.times or self._seen + 1)
                self.fired, number = self.fired + fires, self._seen
            if fires:
                raise error_for(self.error, self.effect, number)


class Recording(Proxy):
    """An interpreter that behaves as `target` does, and records each effect.

    Attributes:
        effects: Each `Effect`, in order. Clear it between runs as you would any list.
    """

    def __init__(self, target: Target | None = None) -> None:
        super().__init__(target)
        self.effects: list[Effect] = []

    def count(self, kind: Kind) -> int:
        """How many effects are of this kind."""
        one_of("kind", kind, get_args(Kind))
        return sum(effect.kind == kind for effect in self.effects)

    def _before(self, effect: Effect) -> None:
        self.effects.append(effect)
