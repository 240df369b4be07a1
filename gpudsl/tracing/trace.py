"""Traces a pure function: calls it on placeholders, and freezes its results into a graph.

`trace` is the entry point. `jit` takes its two steps, `_arguments` and `_trace`, apart, so that
it can compute lazy arguments between them.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from itertools import compress
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from returns.primitives.exceptions import UnwrapFailedError

from gpudsl.base import trees
from gpudsl.base.cancellation import SCOPE
from gpudsl.base.collector import collection_paused
from gpudsl.base.errors import GPUError, InvalidArgument
from gpudsl.graph import node
from gpudsl.graph.freeze import Frozen, freeze
from gpudsl.graph.node import Placeholder
from gpudsl.tensor.operands import node_of, tensor_of
from gpudsl.tensor.tensor import AnyTensor, Tensor
from gpudsl.tracing import nests
from gpudsl.tracing.arguments import (
    Arguments,
    ArrayReader,
    Dynamic,
    Static,
    flatten_arguments,
    read_host_array,
)
from gpudsl.tracing.guards import Guard, GuardedCache, Wrapper

F = TypeVar("F", bound=Callable[..., Any])

TRACING = ContextVar("tracing", default=False)
OUTPUT = object()  # In `Trace.leaves`, the place of the graph's next output.

_MAX_TRACES = 1024  # For one function.


class Trace(NamedTuple):
    """A function at one signature.

    Attributes:
        frozen: The graph. Each of its inputs and scalars is the index of a leaf of the arguments,
            or else a value that the function captured.
        structure: That of the result.
        leaves: Those of the result: `OUTPUT` for a tensor, and any other as it was returned.
        guard: Says whether the names that the function read have been rebound since.
    """

    frozen: Frozen
    structure: trees.Structure
    leaves: list[Any]
    guard: Guard = Guard()

    def bind(self, values: list[Any]) -> Frozen:
        """The graph with the leaves of a call's arguments as its inputs."""
        graph, inputs, scalars, lines = self.frozen
        inputs = [values[x] if type(x) is int else x for x in inputs]
        scalars = scalars and [values[x] if type(x) is int else x for x in scalars]
        return Frozen(graph, inputs, scalars, lines)

    def captures_placeholder(self) -> bool:
        """Whether the function read a tensor that belongs to another trace."""
        return any(isinstance(x, Placeholder) for x in (*self.frozen.inputs, *self.frozen.scalars))

    def result(self, outputs: list[Any]) -> Any:
        """What the function returned, with `outputs` in place of its tensors."""
        if self.structure == (None,) and outputs:
            return outputs[0]
        rest = iter(outputs)
        leaves = [next(rest) if leaf is OUTPUT else leaf for leaf in self.leaves]
        return trees.unflatten(self.structure, leaves)


class Traceable(Wrapper, Generic[F]):
    """A function of tensors, the names of its static parameters, and its cache of traces."""

    def __init__(self, f: F, static: str | Iterable[str] = ()) -> None:
        self.fn: F = f
        is_many = isinstance(static, Iterable) and not isinstance(static, str)
        self._static: tuple[Any, ...] = tuple(static) if is_many else (static,)
        self._traces: GuardedCache[Trace] = GuardedCache(_MAX_TRACES)

    def _arguments(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], read: ArrayReader
    ) -> Arguments:
        if self._static:
            args, kwargs = self._mark_static(args, kwargs)
        return flatten_arguments(args, kwargs, read)

    def _trace(self, arguments: Arguments) -> Trace:
        if (found := self._traces.find(key := arguments.signature)) is not None:
            return found
        guard = Guard(self.fn, arguments.statics, arguments.structure)
        traced = _new_trace(self.fn, arguments)._replace(guard=guard)
        return self._traces.put(key, traced, guard, arguments.mortal)

    def _inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls the function within another's trace, on what a trace of its own would be given."""
        arguments = self._arguments(args, kwargs, read_host_array)

        def tensor(index: int, kind: Dynamic) -> AnyTensor:
            if isinstance(value := arguments.values[index], Tensor):
                return value
            return Tensor(node_of(value), weak=kind.is_weak)

        args, kwargs = _call_arguments(self.fn, arguments, tensor)
        results, structure = _results(call_traced(self.fn, *args, **kwargs))
        tensors = (tensor_of(x) if isinstance(x, np.ndarray) else x for x in results)
        return trees.unflatten(structure, tensors)

    def _mark_static(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self._static:
            positions = self._static_positions
            args = tuple(Static(x) if k in positions else x for k, x in enumerate(args))
            kwargs = {key: Static(x) if key in self._static else x for key, x in kwargs.items()}
        return args, kwargs

    @functools.cached_property
    def _static_positions(self) -> frozenset[int]:
        parameters = inspect.signature(self.fn).parameters.values()
        named = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        any_keyword = any(p.kind == p.VAR_KEYWORD for p in parameters)
        for name in self._static:
            if name not in named and not (any_keyword and isinstance(name, str)):
                raise InvalidArgument(f"static= takes names from {named}, not {name!r}")
        positional = (p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)
        return frozenset(k for k, name in enumerate(positional) if name in self._static)


def traceable(f: Callable[..., Any]) -> Traceable[Any]:
    """`f` with a cache of traces. A `jit` function brings its own, and its static parameters."""
    return f if isinstance(f, Traceable) else Traceable(f)


def trace(
    f: Callable[..., Any],
    args: tuple[Any, ...],
    read: ArrayReader = read_host_array,
    *,
    decompose: bool = True,
) -> tuple[Trace, Arguments]:
    """The trace of `f(*args)`, and the flattened arguments. A `Spec` can stand for any array.

    Without `decompose`, the graph keeps each `TraceOp`. No interpreter could run that, so it stays
    out of the function's cache.
    """
    function = traceable(f)
    arguments = function._arguments(args, {}, read)
    if not decompose:
        return _new_trace(function.fn, arguments, decompose=False), arguments
    return function._trace(arguments), arguments


def call_traced(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `f` on tensors that may be placeholders. A `jit` function is inlined."""
    token, scope = TRACING.set(True), SCOPE.set(None)  # The user's code is never cancelled.
    try:
        return (f.fn if isinstance(f, Traceable) else f)(*args, **kwargs)
    except UnwrapFailedError as error:  # A `jit` call within it has run, and failed.
        if isinstance(failure := error.__cause__, GPUError):
            raise failure._detached() from None
        raise
    finally:
        TRACING.reset(token)
        SCOPE.reset(scope)


def check_call(f: Callable[..., Any], args: Any, kwargs: Any) -> None:
    """Raises `InvalidArgument` unless `f` is a function that accepts these arguments."""
    if not callable(f):
        raise InvalidArgument(f"expected a function of tensors, not a {type(f).__name__}")
    try:
        inspect.signature(f, follow_wrapped=False).bind(*args, **kwargs)
    except TypeError as error:
        raise InvalidArgument(f"{getattr(f, '__name__', 'the function')}: {error}") from None
    except ValueError:
        pass  # A built-in that does not declare its parameters.


class _Inlined(functools.partial[Any]):
    """What a traced function gets for a `jit` argument: both `f(x)` and `f.fn(x)` give tensors."""

    @property
    def fn(self) -> Callable[..., Any]:
        return self.func


def _inlined(x: Any) -> Any:
    if type(x) is functools.partial and isinstance(x.func, Traceable):
        return functools.partial(x.func.fn, *x.args, **x.keywords)
    return _Inlined(x.fn) if isinstance(x, Traceable) else x


def _call_arguments(
    f: Callable[..., Any], arguments: Arguments, tensor: Callable[[int, Dynamic], AnyTensor]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """What to call `f` with. `tensor` gives the one for a leaf that is not static."""
    leaves = []
    for index, kind in enumerate(arguments.kinds):
        if isinstance(kind, Static):
            # A parameter named in `static=` is passed as it is.
            is_named = arguments.values[index] is kind
            leaves.append(kind.value if is_named else _inlined(kind.value))
        else:
            leaves.append(tensor(index, kind))
    args, kwargs = trees.unflatten(arguments.structure, leaves)
    check_call(f, args, kwargs)
    return args, kwargs


def _results(returned: object) -> tuple[list[Any], trees.Structure]:
    results, structure = trees.flatten(returned)
    if any(isinstance(x, trees.Effectful) for x in results):
        raise InvalidArgument("a traced function must return tensors: use gd.run for a program")
    return results, structure


@collection_paused()
def _new_trace(f: Callable[..., Any], arguments: Arguments, *, decompose: bool = True) -> Trace:
    index_of: dict[Any, int] = {}

    def placeholder(index: int, kind: Dynamic) -> AnyTensor:
        source = Placeholder(kind.shape, kind.storage, is_scalar=kind.is_scalar)
        index_of[source] = index
        return Tensor(node.leaf(source, kind.dtype), weak=kind.is_weak)

    args, kwargs = _call_arguments(f, arguments, placeholder)
    with nests.entered(None):
        results, structure = _results(call_traced(f, *args, **kwargs))
    # An array in the result becomes a constant output, so that each call gets a copy of its own.
    is_output = [isinstance(x, Tensor | np.ndarray) for x in results]
    graph, inputs, scalars, lines = freeze(
        list(map(node_of, compress(results, is_output))), lift_floats=False, decompose=decompose
    )
    inputs, scalars = ([index_of.get(x, x) for x in sources] for sources in (inputs, scalars))
    leaves = [OUTPUT if output else x for x, output in zip(results, is_output, strict=True)]
    return Trace(Frozen(graph, inputs, scalars, lines), structure, leaves)
