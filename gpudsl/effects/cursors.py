"""One run of a stream: a chain of cursors, each of which pulls items from the one before it.

A cursor is two programs, which are run again and again and share some mutable state. Making one
does nothing else, so it needs closing only for the sake of its `ensure` stages and what it has
pulled. Every step goes through the run loop, so no chain is too long. No closure here may refer to
itself, or the tensors that it holds would wait for the cycle collector.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from returns.result import Result

from gpudsl.base.errors import InvalidArgument
from gpudsl.base.location import scope_of
from gpudsl.base.scopes import SavedScopes
from gpudsl.effects.program import GPU, Ensure, Forced, Pure, Then, program_from
from gpudsl.effects.transfers import download
from gpudsl.tensor.tensor import Tensor

END: Any = object()  # What a pull gives after the last item. There is then no further pull.
ENDED, DONE = Pure(END), Pure(None)

_ONE_SHOT = (
    "is an iterator that an earlier run has used: give Stream.of a sequence, or a function that "
    "makes a new iterable each time"
)


class Cursor(NamedTuple):
    """`pull` gives the next item or `END`. `close` is run once, shielded, whatever has happened.

    `successor` comes to hold a cursor if that can take this one's place altogether.
    """

    pull: GPU[Any]
    close: GPU[Any]
    successor: Sequence[Cursor] = ()


def deferred(thunk: Callable[[], GPU[Any]], where: str | None) -> GPU[Any]:
    """The program that `thunk` gives on each run."""
    return Then(DONE, lambda _: thunk(), True, where)


def on_item(pull: GPU[Any], f: Callable[[Any], GPU[Any]], where: str | None) -> GPU[Any]:
    """Goes on with `f(item)`, unless the stream has ended."""
    return Then(pull, lambda item: ENDED if item is END else f(item), True, where)


def unexpected_result(name: str) -> InvalidArgument:
    """The error for a stage whose function gives a `GPUResult`, as a `jit` function does."""
    return InvalidArgument(
        f"the function given to {name} gave a GPUResult: use a jit function's .program or .fn, "
        "or GPU.from_result"
    )


class Items:
    """The source of `Stream.of`. It refuses to read an iterator for a second run."""

    def __init__(self, items: Any) -> None:
        self._items: Any = tuple(items) if type(items) is list else items
        self._runs = itertools.count()
        self._previous: object = None  # The iterator that a function last gave.

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self._items, Iterator):
            raise TypeError("a stream of an iterator cannot be pickled: give Stream.of a function")
        return Items, (self._items,)

    def __call__(self, where: str | None) -> Cursor:
        iterator: Iterator[Any] | None = None
        scopes = SavedScopes(scope_of(where))  # A generator may yield within a `scope`.

        def pull(_: None) -> Any:
            nonlocal iterator
            with scopes:
                if iterator is None:
                    iterator = self._iterator()
                return next(iterator, END)

        def close(_: None) -> None:
            if isinstance(iterator, Generator) and iterator is not self._items:
                iterator.close()

        return Cursor(Then(DONE, pull, False, where), Then(DONE, close, False, where))

    def _iterator(self) -> Iterator[Any]:
        items = self._items
        if is_iterable(items):
            if isinstance(items, Iterator) and next(self._runs):
                raise InvalidArgument(f"this stream's {type(items).__name__} {_ONE_SHOT}")
            found: Iterator[Any] = iter(items)
            return found
        made: Iterable[Any] = items()
        if not is_iterable(made):
            raise InvalidArgument(
                f"the function given to Stream.of must give an iterable, not {type(made).__name__}"
            )
        if isinstance(made, Iterator) and not hasattr(made, "seek"):  # A file may be rewound.
            if made is self._previous:
                raise InvalidArgument(f"what this stream's function gives {_ONE_SHOT}")
            # One that nobody else holds cannot come again, and keeping it would keep its items.
            fresh = object()
            self._previous = made if sys.getrefcount(made) > sys.getrefcount(fresh) else None
        return iter(made)


def is_iterable(value: object) -> bool:
    """Whether `value` has items to stream. A program's `__iter__` is only for `yield from`."""
    if isinstance(value, np.ndarray | Tensor):
        return value.ndim > 0
    kind = type(value)
    is_sequence = hasattr(kind, "__len__") and hasattr(kind, "__getitem__")
    return not isinstance(value, GPU) and (is_sequence or isinstance(value, Iterable))


def single(program: GPU[Any], where: str | None) -> Cursor:
    """The source whose one item is the result of `program`."""
    return taking(1, Cursor(program, DONE), where)


def unfolding(state: Any, step: Callable[[Any], object], where: str | None) -> Cursor:
    """The source of `Stream.unfold`. It computes each state, or the graph would grow for ever."""

    def keep(pair: Any) -> Any:
        nonlocal state
        if pair is None:
            return END
        if not (isinstance(pair, tuple) and len(pair) == 2):
            found = f"a tuple of {len(pair)}" if isinstance(pair, tuple) else type(pair).__name__
            raise InvalidArgument(
                f"the program of unfold's step must give (item, state) or None, not {found}"
            )
        item, state = pair
        return item

    stepping = deferred(lambda: program_from("the step given to unfold", step, state), where)
    return Cursor(Then(Forced(stepping, where), keep, False, where), DONE)


def mapping(f: Callable[[Any], Any], upstream: Cursor, where: str | None) -> Cursor:
    """The stage of `Stream.map`."""
    pull = Then(upstream.pull, lambda item: END if item is END else f(item), False, where)
    return Cursor(pull, upstream.close)


def running(f: Callable[[Any], object], upstream: Cursor, where: str | None) -> Cursor:
    """The stage of `Stream.through`."""
    what = "the function given to through"
    pull = on_item(upstream.pull, lambda item: program_from(what, f, item), where)
    return Cursor(pull, upstream.close)


class _Filter:
    def __init__(self, f: Callable[[Any], object], upstream: Cursor, where: str | None) -> None:
        self._f, self._upstream, self._where = f, upstream, where

    def pull(self) -> GPU[Any]:
        return on_item(self._upstream.pull, lambda x: self._decide(x, self._f(x)), self._where)

    def _decide(self, item: Any, verdict: object) -> GPU[Any]:
        if isinstance(verdict, GPU | Tensor):
            asking = verdict if isinstance(verdict, GPU) else download(verdict)
            return Then(asking, partial(self._decide, item), True, self._where)
        if isinstance(verdict, Result):
            raise unexpected_result("filter")
        if isinstance(verdict, np.ndarray) and verdict.size != 1:
            raise InvalidArgument(
                f"the function given to filter must give one truth value, not {verdict.shape}"
            )
        return Pure(item) if verdict else self.pull()


def filtering(f: Callable[[Any], object], upstream: Cursor, where: str | None) -> Cursor:
    """The stage of `Stream.filter`."""
    return Cursor(_Filter(f, upstream, where).pull(), upstream.close)


def taking(count: int, upstream: Cursor, where: str | None) -> Cursor:
    """The stage of `Stream.take`."""
    pulls = itertools.count()
    pull = deferred(lambda: upstream.pull if next(pulls) < count else ENDED, where)
    return Cursor(pull, upstream.close)


class _Batcher:
    def __init__(self, size: int, upstream: Cursor, where: str | None) -> None:
        self._size, self._upstream, self._where = size, upstream, where
        self._has_ended = False

    def fill(self, batch: list[Any]) -> GPU[Any]:
        if self._has_ended or len(batch) == self._size:
            return Pure(batch) if batch else ENDED
        return Then(self._upstream.pull, partial(self._add, batch), True, self._where)

    def _add(self, batch: list[Any], item: Any) -> GPU[Any]:
        self._has_ended = item is END
        if not self._has_ended:
            batch.append(item)
        return self.fill(batch)


def batching(size: int, upstream: Cursor, where: str | None) -> Cursor:
    """The stage of `Stream.batch`."""
    batcher = _Batcher(size, upstream, where)
    return Cursor(deferred(lambda: batcher.fill([]), where), upstream.close)


def ensuring(cleanup: GPU[object], upstream: Cursor, where: str | None) -> Cursor:
    """The stage of `Stream.ensure`. Items are computed while the cleanup has yet to run."""
    return Cursor(Forced(upstream.pull, where), Ensure(upstream.close, cleanup, where))
