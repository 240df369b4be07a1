"""Finds interpreters by name, and loads each, and its runtime, when it is first asked for."""

import importlib
import os
import sys
import threading
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Generic, TypeVar

from gpudsl.effects.interpreter import Interpreter
from gpudsl.graph.errors import DeviceUnavailable

V = TypeVar("V")

ENTRY_POINT_GROUP = "gpudsl.interpreters"

_BUILT_IN = {
    "cpu": "gpudsl.interpreters.cpu:CPU",
    "cuda": "gpudsl.interpreters.cuda:CUDA",
    "cuda-sim": "gpudsl.interpreters.cuda:simulated",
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


class Once(Generic[V]):
    """Decorates a function that loads something, so that it runs once for given arguments.

    `DeviceUnavailable` is remembered too, since a list of targets asks again on every run.
    """

    def __init__(self, load: Callable[..., V]) -> None:
        self._load = load
        self._found: dict[Hashable, V | DeviceUnavailable] = {}
        self._unlock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._unlock)

    def _unlock(self) -> None:
        self._lock = threading.RLock()

    def __call__(self, *arguments: Hashable) -> V:
        if arguments not in self._found:
            with self._lock:
                try:
                    if arguments not in self._found:
                        self._found[arguments] = self._load(*arguments)
                except DeviceUnavailable as error:
                    self._found[arguments] = DeviceUnavailable(error.message)
        found = self._found[arguments]
        if isinstance(found, DeviceUnavailable):
            raise DeviceUnavailable(found.message)
        return found


class Owner:
    """The process that started a vendor's runtime. In a forked child, one hangs or crashes."""

    def __init__(self, runtime: str) -> None:
        self._runtime = runtime
        self._process = os.getpid()

    def check(self) -> None:
        """Refuses use by any other process."""
        if os.getpid() != self._process:
            raise DeviceUnavailable(
                f"{self._runtime} was started before this process was forked, and does not survive"
                ' that: start workers with multiprocessing.get_context("spawn")'
            )
