"""Finds interpreters by name, and loads each only when it is first asked for."""

import importlib
import sys
from functools import lru_cache

from gpudsl.base.errors import DeviceUnavailable
from gpudsl.runtime.interpreter import Interpreter

ENTRY_POINT_GROUP = "gpudsl.interpreters"

_BUILT_IN = {
    "cpu": "gpudsl.interpreters.cpu:CPU",
    "cuda": "gpudsl.interpreters.cuda:CUDA",
    "cuda-sim": "gpudsl.interpreters.cuda:simulated",
    "jax": "gpudsl.interpreters.jax:JAX",
    "llvm": "gpudsl.interpreters.llvm:LLVM",
    "metal": "gpudsl.interpreters.metal:Metal",
    "metal-sim": "gpudsl.interpreters.metal:simulated",
    "opencl": "gpudsl.interpreters.opencl:OpenCL",
}
_loaded: dict[str, Interpreter] = {}


@lru_cache(maxsize=1)
def _table(_path: tuple[str, ...]) -> dict[str, str]:
    """Every name's `module:attribute`. The scan is slow, so it is redone only for a new path."""
    from importlib.metadata import entry_points

    found = entry_points(group=ENTRY_POINT_GROUP)
    return {point.name: f"{point.module}:{point.attr}" for point in found} | _BUILT_IN


def interpreter_names() -> list[str]:
    """The names of the built-in interpreters and of those that other packages register."""
    return sorted(_table(tuple(sys.path)))


def name_of(interpreter: Interpreter) -> str | None:
    """The name that stands for this very interpreter, if one does."""
    return next((name for name, each in _loaded.items() if each is interpreter), None)


def lookup(name: str) -> Interpreter:
    """The one interpreter that `name` stands for."""
    if name in _loaded:
        return _loaded[name]
    location = _BUILT_IN.get(name) or _table(tuple(sys.path)).get(name)
    if location is None:
        known = ", ".join(interpreter_names())
        raise DeviceUnavailable(f"no interpreter named {name!r} is installed; there are: {known}")
    module, _, attributes = location.partition(":")
    try:
        found = importlib.import_module(module)
        for attribute in attributes.split("."):
            found = getattr(found, attribute)
        interpreter = found()  # type: ignore[operator]
    except Exception as error:
        raise DeviceUnavailable(f"{name} could not be loaded from {location}: {error}") from None
    if not isinstance(interpreter, Interpreter):
        raise DeviceUnavailable(f"{location}, registered as {name}, does not give an Interpreter")
    return _loaded.setdefault(name, interpreter)
