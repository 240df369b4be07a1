"""The quick way through a `jit` call that has been made before, with only arrays and floats."""

import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpudsl.base.dtypes import as_dtype
from gpudsl.graph.node import HostData
from gpudsl.runtime.connection import Connection
from gpudsl.runtime.session import ENVIRONMENT_VARIABLE
from gpudsl.tracing.trace import Trace

_ROW_MAJOR_AND_ALIGNED = 0x101  # In NumPy's flags.


def key_of(args: tuple[Any, ...], *, is_exact: bool) -> Hashable | None:
    """Equal for calls that can take the same shortcut. None for one that can take none."""
    key: list[Any] = [] if is_exact else [os.environ.get(ENVIRONMENT_VARIABLE)]
    for each in args:
        if type(each) is np.ndarray:
            if each.flags.num & _ROW_MAJOR_AND_ALIGNED != _ROW_MAJOR_AND_ALIGNED:
                return None
            key += each.shape, each.dtype
        elif type(each) is float:
            key.append(None)
        else:
            return None
    return tuple(key)


class Shortcut(NamedTuple):
    """Each of `inputs` and `scalars` is an argument's position, or else what was captured."""

    fetch: Callable[[Sequence[Any], Sequence[Any]], Any]
    inputs: list[Any]
    scalars: list[Any]
    result: Callable[[Any], Any]

    @staticmethod
    def find(connection: Connection, traced: Trace, args: tuple[Any, ...]) -> "Shortcut | None":
        """For a call that has just run on `connection`."""
        _, inputs, scalars, _ = traced.frozen
        if any(type(x) is np.ndarray and x.dtype != as_dtype(x.dtype) for x in args):
            return None
        if not all(isinstance(each, int | HostData) for each in inputs):
            return None
        if (fetch := connection.shortcut(traced.frozen)) is None:
            return None
        inputs = [each.array if isinstance(each, HostData) else each for each in inputs]
        return Shortcut(fetch, inputs, scalars, traced.result)

    def __call__(self, args: tuple[Any, ...]) -> Any:
        fetch, inputs, scalars, result = self
        if scalars:
            scalars = [np.float64(args[x]) if type(x) is int else x for x in scalars]
        return result(fetch([args[x] if type(x) is int else x for x in inputs], scalars))
