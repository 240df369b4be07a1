"""`jit`: pure functions of tensors, called with host data."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, overload

import numpy as np

from gpudsl.base.errors import GPUError, InvalidArgument
from gpudsl.base.location import caller
from gpudsl.effects.evaluation import force
from gpudsl.effects.fast_path import FastPath, fast_path_key, resident_key, resident_work
from gpudsl.effects.outcomes import as_failure
from gpudsl.effects.program import GPU, Effect, On, fail, snapshot
from gpudsl.effects.results import CallFailed, CallResult, CallSuccess
from gpudsl.runtime.borrowing import read_array, read_in_place
from gpudsl.runtime.connection import Connection
from gpudsl.runtime.deferred import DEFERRED, outside_run
from gpudsl.runtime.interpreter import Interpreter
from gpudsl.runtime.observing import OBSERVERS
from gpudsl.runtime.session import REDIRECT, Session, Target, session_for
from gpudsl.tensor.tensor import Tensor
from gpudsl.tracing.arguments import Arguments, Spec
from gpudsl.tracing.placeholders import has_placeholder
from gpudsl.tracing.trace import TRACING, Trace, Traceable

F = TypeVar("F", bound=Callable[..., Any])

_MAX_FAST_PATHS = 64
_snapshot = functools.partial(read_array, copy=True)


class Jitted(Traceable[F]):
    """What `jit` gives. Calling it runs the function and returns a `GPUResult` of host arrays.

    A call that depends on the arguments of another function that is being traced is inlined, and
    gives `GPUSuccess` of tensors. Its errors and its target are then those of the outer function.

    Attributes:
        fn: The function itself, for use on tensors.
    """

    def __init__(self, f: F, on: Target | None, static: str | Iterable[str]) -> None:
        if isinstance(f, Jitted):
            f, on, static = f.fn, f._on if on is None else on, static or f._static
        functools.update_wrapper(self, f, updated=())
        super().__init__(f, static)
        self._on = snapshot(on)
        self._fast_paths: dict[Hashable, FastPath] = {}
        self._resident_traces: dict[Hashable, Trace] = {}
        # The keys of the fast paths have the types of arguments, and not their values.
        self._has_fast_paths = not self._static
        self._is_exact = isinstance(on, str | Interpreter)

    def __reduce__(self) -> Any:
        """Pickles by name when used as a decorator, since that name no longer refers to `fn`."""
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return Jitted, (self.fn, self._on, self._static)

    if not TYPE_CHECKING:

        def __get__(self, instance, owner=None):
            return self if instance is None else _BoundMethod(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> CallResult:
        key = None if kwargs else fast_path_key(args, is_exact=self._is_exact)
        if (fast_path := self._fast_paths.get(key)) and not (OBSERVERS.get() or REDIRECT.get()):
            if fast_path.guard.holds():
                try:
                    return CallSuccess(fast_path(args))
                except GPUError as error:
                    return CallFailed(as_failure(error, caller()))
            self._fast_paths.clear()
        if TRACING.get() and has_placeholder((args, kwargs)):
            return CallSuccess(self._inline(args, kwargs))
        if DEFERRED.get():
            return outside_run(Jitted.__call__, self, *args, **kwargs)
        try:
            arguments = self._arguments(args, kwargs, read_in_place)
            traced = None if arguments.any_lazy else self._trace(arguments)
        except GPUError as error:
            return CallFailed(error._detached(caller()))
        try:
            session = session_for(self._on)
            if traced is None:
                arguments = _forced(session, arguments)
                try:
                    traced = self._trace(arguments)
                except GPUError as error:
                    return CallFailed(error._detached(caller()))
            is_inlined = TRACING.get() and traced.captures_placeholder()
            outputs = [] if is_inlined else _launch(session, traced, arguments, Connection.fetch)
        except (GPUError, MemoryError) as error:
            return CallFailed(as_failure(error, caller()))
        if is_inlined:
            return CallSuccess(self._inline(args, kwargs))
        if key is not None and self._has_fast_paths and not REDIRECT.get():
            self._add_fast_path(key, session, traced, args)
        return CallSuccess(traced.result(outputs))

    def _add_fast_path(self, key: Hashable, session: Session, traced: Trace, args: Any) -> None:
        """Adds a fast path, but not for a user's session, which counts memory and may be closed."""
        if session._is_implicit and (
            found := FastPath.find(session._first_connection(), traced, args)
        ):
            if len(self._fast_paths) >= _MAX_FAST_PATHS:
                self._fast_paths.clear()
            self._fast_paths[key] = found

    def clear_cache(self) -> None:
        """Drops every trace, so that the next call sees arrays and attributes that have changed."""
        self._traces.clear()
        self._resident_traces.clear()
        self._fast_paths.clear()

    def program(self, *args: Any, **kwargs: Any) -> GPU[Any]:
        """The same call as a program that gives resident tensors. Host data is read now.

        It runs on the target given to `jit`, or else wherever the program around it runs.
        """
        if self._has_fast_paths and not kwargs and (key := resident_key(args)):
            action = functools.partial(self._compute_resident, key, args)
        else:
            try:
                action = functools.partial(self._compute, self._arguments(args, kwargs, _snapshot))
            except GPUError as error:
                return fail(error)
        call = Effect(action, caller())
        return call if self._on is None else On(call, self._on, call.where)

    def _compute_resident(self, key: Hashable, args: tuple[Any, ...], session: Session) -> Any:
        if traced := self._resident_traces.get(key):
            if traced.guard.holds():
                leaves = session._run(Connection.compute_warm, resident_work(traced, args))
                return traced.result(list(map(Tensor, leaves)))
            self._resident_traces.clear()
        return self._compute(self._arguments(args, {}, _snapshot), session, key)

    def _compute(self, arguments: Arguments, session: Session, key: Hashable = None) -> Any:
        arguments = _forced(session, arguments) if arguments.any_lazy else arguments
        try:
            traced = self._trace(arguments)
        except GPUError as error:  # It keeps the line in the function that raised it.
            raise error._detached() from None
        leaves = _launch(session, traced, arguments, Connection.compute)
        if key and np.ndarray not in map(type, arguments.values):  # No scalar stood for an array.
            if len(self._resident_traces) >= _MAX_FAST_PATHS:
                self._resident_traces.clear()
            self._resident_traces[key] = traced
        return traced.result(list(map(Tensor, leaves)))


class _BoundMethod(NamedTuple):
    """A `jit` method bound to its instance."""

    jitted: Jitted[Any]
    instance: object

    @property
    def fn(self) -> Callable[..., Any]:
        return functools.partial(self.jitted.fn, self.instance)

    def clear_cache(self) -> None:
        self.jitted.clear_cache()

    def program(self, *args: Any, **kwargs: Any) -> GPU[Any]:
        return self.jitted.program(self.instance, *args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> CallResult:
        return self.jitted(self.instance, *args, **kwargs)


def _forced(session: Session, arguments: Arguments) -> Arguments:
    return arguments.with_forced(force(session, arguments.values))


def _launch(
    session: Session, traced: Trace, arguments: Arguments, method: Callable[..., list[Any]]
) -> list[Any]:
    values = arguments.values
    kinds = set(map(type, values))
    if Spec in kinds:
        raise InvalidArgument("a Spec has no data to run on: it is for gd.explain")
    if Tensor in kinds:
        values = [x._node.op if isinstance(x, Tensor) else x for x in values]
    return session._run(method, traced.bind(values))


@overload
def jit(f: F, on: Target | None = None, *, static: str | Iterable[str] = ()) -> Jitted[F]: ...
@overload
def jit(
    *, on: Target | None = None, static: str | Iterable[str] = ()
) -> Callable[[F], Jitted[F]]: ...
def jit(f: Any = None, on: Target | None = None, *, static: str | Iterable[str] = ()) -> Any:
    """Makes a pure function of tensors callable on trees of host arrays or resident tensors.

    The function is traced once for each signature. Arrays, lists of numbers, Python floats and
    NumPy scalars are run-time arguments. Ints, bools, strings, None, functions, dtypes and the
    parameters named in `static` belong to the signature. It is traced again after a global or a
    closure variable that it reads has been rebound.

    Use it as `jit(f)`, `@jit` or `@jit(on=...)`.
    """
    if f is None:
        return lambda later: Jitted(later, on, static)
    return Jitted(f, on, static)
