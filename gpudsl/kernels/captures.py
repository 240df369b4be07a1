"""Reads what a kernel takes from outside itself, and keeps a record that can be checked again.

A translation depends on the world only through these reads. So it holds for any function with the
same code for which the same reads, in the same order, give things with the same fingerprints.
"""

from __future__ import annotations

import inspect
import struct
from collections.abc import Callable, Hashable, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpudsl.kernels.annotations import Declared
from gpudsl.kernels.marks import is_kernel, prototype_of
from gpudsl.kernels.values import Static
from gpudsl.tensor.tensor import Tensor

Reader: TypeAlias = Callable[[Any, Any], Any]

MISSING = inspect.Parameter.empty


def variable(function: FunctionType, name: str) -> Any:
    """A name of an enclosing function, of the module or of the built-ins."""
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


def item(owner: Sequence[Any], position: int) -> Any:
    """An item of a tuple or a list."""
    return owner[position]


class Read(NamedTuple):
    """`owner` is the position of an earlier result, where the function itself is the first."""

    reader: Reader
    owner: int
    argument: Hashable
    fingerprint: Hashable


class Captures:
    """The reads made from one function, and all their results."""

    def __init__(self, root: object) -> None:
        self.reads: list[Read] = []
        self.found: list[Any] = [root]
        self._positions = {id(root): 0}
        self._answers: dict[Hashable, Any] = {}

    def position(self, found: object) -> int:
        """Where an object first came up."""
        return self._positions[id(found)]

    def read(self, reader: Reader, owner: object, argument: Hashable) -> Any:
        """`reader(owner, argument)`, where `owner` has come from an earlier read."""
        key = reader, self.position(owner), argument
        if key not in self._answers:
            found = self._answers[key] = reader(owner, argument)
            position = self._positions.setdefault(id(found), len(self.found))
            self.found.append(found)
            self.reads.append(Read(*key, fingerprint(found, position)))
        return self._answers[key]

    def repeats(self, reads: Sequence[Read]) -> bool:
        """Makes the reads of another function, for as long as they give the same."""
        for each in reads:
            self.read(each.reader, self.found[each.owner], each.argument)
            if self.reads[-1] != each:
                return False
        return True


def is_constant(x: object) -> bool:
    """Whether `x` is a number that goes into the program."""
    return isinstance(x, int | float | np.generic) or (type(x) is np.ndarray and not x.ndim)


def fingerprint(x: Any, position: int) -> Hashable:
    """All that a translation can depend on. `position` says which objects are one and the same."""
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
