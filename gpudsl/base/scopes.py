"""`scope`: names for the work that is built inside a `with` block.

The open scopes are a context variable, so each thread and task has its own. `caller` attaches their
path to the line that it finds, and from there a scope goes wherever that line does.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any, TypeVar, cast

from gpudsl.base.errors import InvalidArgument
from gpudsl.base.location import OPEN_SCOPE, OpenScope, joined

A = TypeVar("A")
F = TypeVar("F", bound=Callable[..., Any])


class Scope:
    """What `scope` gives. It holds no state, so it can be entered again, and by any thread."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return f"scope({self.name!r})"

    def __enter__(self) -> None:
        outer = OPEN_SCOPE.get()
        OPEN_SCOPE.set(OpenScope(joined(outer.path if outer else "", self.name), self, outer))

    def __exit__(self, *_: object) -> None:
        """A generator may leave its block out of turn, or in a context that never entered it."""
        found, inner = OPEN_SCOPE.get(), []
        while found and found.owner is not self:
            inner.append(found.owner)
            found = found.outer
        if found:
            OPEN_SCOPE.set(found.outer)
            for still_open in reversed(inner):
                still_open.__enter__()

    def __call__(self, f: F) -> F:
        """`f`, with the work that each call builds in this scope."""
        if not callable(f) or inspect.isasyncgenfunction(f):
            raise InvalidArgument(
                f"{self!r} decorates a function, a coroutine function or a generator function, "
                f"not {f!r}: use it in a `with` statement"
            )

        def function(*args: Any, **kwargs: Any) -> Any:
            with self:
                return f(*args, **kwargs)

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await f(*args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            with self:
                scopes = SavedScopes()
            return (yield from _confined(f(*args, **kwargs), scopes))

        wrapper: Any = coroutine if inspect.iscoroutinefunction(f) else function
        wrapper = generator if inspect.isgeneratorfunction(f) else wrapper
        functools.update_wrapper(wrapper, f, updated=())
        with contextlib.suppress(ValueError):  # A built-in may not declare its parameters.
            wrapper.__signature__ = inspect.signature(f)
        return cast(F, wrapper)


def scope(name: str) -> Scope:
    """A context manager and decorator, whose name labels the work that is built inside it.

    `explain` and `profile` group by it. Nested scopes give a path, such as `layer/attention`.
    A scope changes no result, and is no part of any cache's key.

    Raises:
        InvalidArgument: Unless `name` is a string, with some text on each side of any `/`.
    """
    if not (isinstance(name, str) and all(map(str.strip, name.split("/")))):
        raise InvalidArgument(
            f"scope takes a name, such as 'attention' or 'layer 3/attention', not {name!r}"
        )
    return Scope(str(name))


class SavedScopes:
    """Scopes that are set aside, as a suspended generator's are. They apply in a `with` block.

    They start as `path`, or with none as those that are open now. Whatever a block leaves open is
    kept for the next.
    """

    def __init__(self, path: str = "") -> None:
        self._saved = OpenScope(path, Scope(path), None) if path else OPEN_SCOPE.get()

    def swap(self, *_: object) -> None:
        """Exchanges the saved scopes with the open ones."""
        self._saved, saved = OPEN_SCOPE.get(), self._saved
        OPEN_SCOPE.set(saved)

    __enter__ = __exit__ = swap


def delegate_of(generator: Any) -> Any:
    """What a suspended generator is in a `yield from` of, seen through the `scope` decorator."""
    if generator.gi_code is _confined.__code__ and generator.gi_frame:
        return generator.gi_frame.f_locals["inner"]
    return generator.gi_yieldfrom


def _confined(inner: Generator[Any, Any, A], scopes: SavedScopes) -> Generator[Any, Any, A]:
    """`yield from inner`, which is in `scopes` only while it runs."""
    resume: Callable[[Any], Any] = inner.send
    # A list, so that no variable holds a tensor or an error once it has been passed on.
    passing: list[Any] = [None]
    while True:
        try:
            with scopes:
                passing.append(resume(passing.pop()))
        except StopIteration as stop:
            return cast(A, stop.value)
        try:
            resume = inner.send
            passing.append((yield passing.pop()))
        except BaseException as error:
            resume = inner.throw
            passing.append(error)
