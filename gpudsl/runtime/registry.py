"""Finds interpreters by name: the built-in ones, and those of other packages' entry points."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING

from gpudsl import interpreters
from gpudsl.base.errors import DeviceUnavailable
from gpudsl.runtime.interpreter import Interpreter

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "gpudsl.interpreters"

# `gpudsl.interpreters` imports a back end when its class is first named, hence the lambdas.
_BUILT_IN: dict[str, Callable[[], Interpreter]] = {
    "cpu": lambda: interpreters.CPU(),
    "cuda": lambda: interpreters.CUDA(),
    "cuda-sim": lambda: interpreters.CUDA(simulate=True),
    "jax": lambda: interpreters.JAX(),
    "llvm": lambda: interpreters.LLVM(),
    "metal": lambda: interpreters.Metal(),
    "metal-sim": lambda: interpreters.Metal(simulate=True),
    "opencl": lambda: interpreters.OpenCL(),
}
_loaded: dict[str, Interpreter] = {}


@lru_cache(maxsize=1)
def _entry_points(_path: tuple[str, ...]) -> dict[str, EntryPoint]:
    """By name. The scan is slow, so it is repeated only when `sys.path` changes."""
    from importlib.metadata import entry_points

    return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}


def interpreter_names() -> list[str]:
    """The names of the built-in interpreters and of those that other packages register."""
    return sorted({*_BUILT_IN, *_entry_points(tuple(sys.path))})


def name_of(interpreter: Interpreter) -> str | None:
    """The name for which `lookup` gives this very object, if there is one."""
    return next((name for name, loaded in _loaded.items() if loaded is interpreter), None)


def lookup(name: str | Interpreter) -> Interpreter:
    """The shared interpreter with this name, created on first use. An interpreter gives itself."""
    if not isinstance(name, str):
        return name
    if name in _loaded:
        return _loaded[name]
    point = None if name in _BUILT_IN else _entry_points(tuple(sys.path)).get(name)
    if point is None and name not in _BUILT_IN:
        known = ", ".join(interpreter_names())
        raise DeviceUnavailable(f"no interpreter named {name!r} is installed; there are: {known}")
    origin = interpreters.__name__ if point is None else point.value
    try:
        interpreter = _BUILT_IN[name]() if point is None else point.load()()
    except Exception as error:
        raise DeviceUnavailable(f"{name} could not be loaded from {origin}: {error}") from None
    if not isinstance(interpreter, Interpreter):
        raise DeviceUnavailable(f"{origin}, registered as {name}, does not give an Interpreter")
    return _loaded.setdefault(name, interpreter)
