"""Source locations: finds the user's `file:line` in the call stack or in a traceback.

A line that is found within a `scope` is a `ScopedLine`. That is still the string `file:line`, so
only the reports need to know of scopes.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import lru_cache
from types import FrameType, TracebackType
from typing import Any, NamedTuple, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_CONFORMANCE = "gpudsl.testing.conformance."
_SAVED = re.compile(r"(.*?:[0-9]+) in (.+)", re.DOTALL)
_boundaries: set[int] = set()  # Of code objects, whose own hash is slow.


# While work is derived from a step that exists, as a gradient is: the line of that step.
BLAMED: ContextVar[str | None] = ContextVar("blamed", default=None)


class OpenScope(NamedTuple):
    """The innermost scope that is open: its path, what opened it, and the scope around it."""

    path: str
    owner: AbstractContextManager[None]
    outer: OpenScope | None


OPEN_SCOPE: ContextVar[OpenScope | None] = ContextVar("open scope", default=None)


class ScopedLine(str):
    """A `file:line`, with the path of the scope that was open there. Equality ignores the scope."""

    scope: str


@lru_cache(maxsize=1 << 14)  # So the nodes of one line share one.
def in_scope(where: str, path: str) -> str:
    """The line `where`, in the scope `path`, or in none if that is empty."""
    if not path:
        return str(where)
    line = ScopedLine(where)
    line.scope = path
    return line


def scope_of(where: str | None) -> str:
    """The path of a line's scope. It is empty if the line has none."""
    return where.scope if type(where) is ScopedLine else ""


def open_path() -> str:
    """The path of the scopes that are open. It is empty if none is."""
    return found.path if (found := OPEN_SCOPE.get()) else ""


def joined(outer: str, inner: str) -> str:
    """The path of the scope `inner` within `outer`. Either may be empty."""
    return f"{outer}/{inner}" if outer and inner else outer or inner


def saved_line(where: str) -> str:
    """A line as a file holds it: with its scope and no folder, as in `model.py:3 in layer/mlp`."""
    name, scope = os.path.basename(str(where)), scope_of(where)
    return f"{name} in {scope}" if scope else name


def loaded_line(text: str) -> str:
    """The line that `saved_line` gave `text` for."""
    return in_scope(*found.groups()) if (found := _SAVED.fullmatch(text)) else text


def boundary(function: F) -> F:
    """Stops `caller` at this function, which runs deferred work that was built elsewhere."""
    _boundaries.add(id(function.__code__))
    return function


def is_own_module(module: str) -> bool:
    """Whether a module is part of gpudsl. The conformance tests are not: they stand for users."""
    return f"{module}.".startswith("gpudsl.") and not module.startswith(_CONFORMANCE)


@lru_cache(maxsize=1024)
def is_library_module(module: str) -> bool:
    """Whether a module is of this package, of one it builds on, or of Python itself."""
    package = module.partition(".")[0]
    if is_own_module(module) or package in ("numpy", "returns"):
        return True
    # A user's module may share its name with one of Python's.
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return package in sys.stdlib_module_names and path.startswith(sys.base_prefix)


def is_library(frame: FrameType) -> bool:
    """Whether `frame` runs code of this package, of one it builds on, or of Python itself."""
    return is_library_module(frame.f_globals.get("__name__") or "")


def caller() -> str | None:
    """`file:line` of the innermost running frame that is the user's, unless a line is `BLAMED`."""
    if (blamed := BLAMED.get()) is not None:
        return blamed
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_library_module(frame.f_globals.get("__name__") or ""):
        frame = None if id(frame.f_code) in _boundaries else frame.f_back
    if frame is None:
        return None
    where, scope = f"{frame.f_code.co_filename}:{frame.f_lineno}", OPEN_SCOPE.get()
    return where if scope is None else in_scope(where, scope.path)


def raiser(traceback: TracebackType | None) -> str | None:
    """`file:line` of the innermost frame of a traceback that is the user's."""
    where = None
    while traceback is not None:
        if not is_library(traceback.tb_frame):
            where = f"{traceback.tb_frame.f_code.co_filename}:{traceback.tb_lineno}"
        traceback = traceback.tb_next
    return where
