"""Records what a kernel reads from outside itself, as guards on its cached translation.

A translation depends on globals, closures, defaults and attributes only through these reads. So it
is valid for any function with the same code whose reads, replayed in order, have the same
fingerprints.
"""

from __future__ import annotations

import inspect
import struct
from collections.abc import Callable, Hashable, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpudsl.kernels.annotations import Declared
from gpudsl.kernels.decorators import is_kernel, prototype_of
from gpudsl.kernels.values import Static
from gpudsl.tensor.tensor import Tensor

Reader: TypeAlias = Callable[[Any, Any], Any]

MISSING = inspect.Parameter.empty


def variable(function: FunctionType, name: str) -> Any:
    """Looks up `name` in the function's closure, globals and built-ins."""
    if name in (free := function.__code__.co_freevars):
        try:
            return (function.__closure__ or ())[free.index(name)].cell_contents
        except ValueError:
            return MISSING
    return function.__globals__.get(name, getattr(function, "__builtins__", {}).get(name, MISSING))


def default(function: FunctionType, name: str) -> Any:
    """The default of a parameter."""
    code = function.__code__
    names = reversed(code.co_varnames[: code.co_argcount])
    given = dict(zip(names, reversed(function.__defaults__ or ()), strict=False))
    return {**given, **(function.__kwdefaults__ or {})}.get(name, MISSING)


def attribute(owner: object, name: str) -> Any:
    """An attribute of a module or of any other object."""
    return getattr(owner, name, MISSING)


class Read(NamedTuple):
    """One recorded read. `owner` indexes `Captures.objects`."""

    reader: Reader
    owner: int
    argument: Hashable
    fingerprint: Hashable


class Captures:
    """The reads made from one function. `objects` is that function, then each read's result."""

    def __init__(self, root: object) -> None:
        self.reads: list[Read] = []
        self.objects: list[Any] = [root]
        self._positions = {id(root): 0}
        self._answers: dict[Hashable, Any] = {}

    def position(self, value: object) -> int:
        """The index of an object's first occurrence in `objects`."""
        return self._positions[id(value)]

    def read(self, reader: Reader, owner: object, argument: Hashable) -> Any:
        """`reader(owner, argument)`, where `owner` has come from an earlier read."""
        key = reader, self.position(owner), argument
        if key not in self._answers:
            value = self._answers[key] = reader(owner, argument)
            position = self._positions.setdefault(id(value), len(self.objects))
            self.objects.append(value)
            self.reads.append(Read(*key, fingerprint(value, position)))
        return self._answers[key]

    def replay(self, reads: Sequence[Read]) -> bool:
        """Replays the reads of another function, and says whether all give equal fingerprints."""
        for read in reads:
            self.read(read.reader, self.objects[read.owner], read.argument)
            if self.reads[-1] != read:
                return False
        return True


def is_constant(x: object) -> bool:
    """Whether `x` is a scalar that is compiled into the program as a literal."""
    return isinstance(x, int | float | np.generic) or (type(x) is np.ndarray and not x.ndim)


def fingerprint(x: Any, position: int) -> Hashable:
    """All of `x` that a translation can depend on. `position` captures aliasing."""
    if isinstance(x, np.generic | np.ndarray) and is_constant(x):
        return "scalar", x.dtype.str, x.dtype.name, x.tobytes()
    if isinstance(x, float):
        return "float", struct.pack("d", x)
    if isinstance(x, int | Declared):
        return Static(type(x)), x
    if isinstance(x, str):
        return position, type(x), x
    if isinstance(x, Tensor | np.ndarray):
        return position, Static(type(x)), x.dtype.name, x.ndim, getattr(x, "_weak", False)
    if isinstance(x, tuple | list):
        return position, type(x), len(x)
    if isinstance(x, FunctionType):
        return position, Static(x.__code__), is_kernel(x), prototype_of(x)
    return position, Static(x if callable(x) or isinstance(x, ModuleType | np.dtype) else type(x))
