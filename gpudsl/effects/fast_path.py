"""`jit`'s fast paths, for repeated calls.

With NumPy arrays and floats, a call skips flattening, the session and memory accounting, and calls
the executable directly. With resident tensors and scalars, a program skips flattening.
"""

import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpudsl.base.dtypes import NUMPY_DTYPES, as_dtype, is_complex
from gpudsl.graph.freeze import Frozen
from gpudsl.graph.node import HostData
from gpudsl.runtime.connection import Connection
from gpudsl.runtime.residents import Resident
from gpudsl.runtime.session import ENVIRONMENT_VARIABLE
from gpudsl.tensor.tensor import Tensor
from gpudsl.tracing.guards import Guard
from gpudsl.tracing.trace import Trace

_ROW_MAJOR_AND_ALIGNED = 0x101  # In NumPy's flags.
_SCALARS = {float, *(x.type for x in NUMPY_DTYPES if not is_complex(x))}


def fast_path_key(args: tuple[Any, ...], *, is_exact: bool) -> Hashable | None:
    """The key of the fast path for these arguments, or None if they need the general path."""
    key: list[Any] = [] if is_exact else [os.environ.get(ENVIRONMENT_VARIABLE)]
    for x in args:
        if type(x) is np.ndarray:
            if x.flags.num & _ROW_MAJOR_AND_ALIGNED != _ROW_MAJOR_AND_ALIGNED:
                if not x.flags.aligned:
                    return None
                key += "strides", x.strides
            key += x.shape, x.dtype
        elif type(x) is float:
            key.append(None)
        else:
            return None
    return tuple(key)


class FastPath(NamedTuple):
    """A compiled call. Each of `inputs` and `scalars` is an argument's index, or captured data."""

    fetch: Callable[[Sequence[Any], Sequence[Any]], Any]
    inputs: list[Any]
    scalars: list[Any]
    result: Callable[[Any], Any]
    guard: Guard

    @staticmethod
    def find(connection: Connection, traced: Trace, args: tuple[Any, ...]) -> "FastPath | None":
        """The fast path for a call that has just run on `connection`, if it can have one."""
        _, inputs, scalars, _ = traced.frozen
        if any(type(x) is np.ndarray and x.dtype != as_dtype(x.dtype) for x in args):
            return None
        if not all(isinstance(x, int | HostData) for x in inputs):
            return None
        if (fetch := connection.direct_fetch(traced.bind(list(args)))) is None:
            return None
        inputs = [x.array if isinstance(x, HostData) else x for x in inputs]
        return FastPath(fetch, inputs, scalars, traced.result, traced.guard)

    def __call__(self, args: tuple[Any, ...]) -> Any:
        fetch, inputs, scalars, result, _ = self
        if scalars:
            scalars = [np.float64(args[x]) if type(x) is int else x for x in scalars]
        return result(fetch([args[x] if type(x) is int else x for x in inputs], scalars))


def resident_key(args: tuple[Any, ...]) -> Hashable | None:
    """The signature of resident tensors and scalars, or None if any argument is something else."""
    key: list[Any] = []
    for x in args:
        kind = type(x)
        if kind is Tensor and type(source := x._node.op) is Resident:
            key += source.shape, source.dtype, x._node.dtype
        elif kind in _SCALARS:
            key.append(kind)
        else:
            return None
    return tuple(key)


def resident_work(traced: Trace, args: tuple[Any, ...]) -> Frozen:
    """Like `traced.bind`, for the arguments of a call that has a `resident_key`."""
    graph, inputs, scalars, lines = traced.frozen
    sources = [args[x]._node.op if type(x) is int else x for x in inputs]
    if scalars:
        scalars = [_scalar(args[x]) if type(x) is int else x for x in scalars]
    return tuple.__new__(Frozen, (graph, sources, scalars, lines))  # It runs no Python.


def _scalar(x: Any) -> Any:
    return np.float64(x) if type(x) is float else x
