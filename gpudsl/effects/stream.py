"""`Stream[A]`: a description of a sequence of effects, which runs in bounded memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial, wraps
from types import UnionType
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, ParamSpec, TypeVar, overload

from gpudsl.base import trees
from gpudsl.base.errors import GPUError, InvalidArgument
from gpudsl.base.location import caller
from gpudsl.effects import cursors, sinks
from gpudsl.effects.cursors import Cursor
from gpudsl.effects.options import count, error_kinds
from gpudsl.effects.prefetching import Prefetcher
from gpudsl.effects.program import (
    GPU,
    Bracket,
    Pure,
    Then,
    errors_as_failures,
    fail,
    not_a_function,
    not_a_program,
)
from gpudsl.effects.recovering import recovering

A_co = TypeVar("A_co", covariant=True)
A = TypeVar("A")
B = TypeVar("B")
E = TypeVar("E", bound=GPUError)
S = TypeVar("S")
P = ParamSpec("P")


class _Prefetch(NamedTuple):
    size: int


class _Recovery(NamedTuple):
    handler: Callable[[Any], object]
    kinds: tuple[type[GPUError], ...]


def _errors_as_failing_streams(f: Callable[P, Stream[A]]) -> Callable[P, Stream[A]]:
    @wraps(f)
    def build(*args: P.args, **kwargs: P.kwargs) -> Stream[A]:
        try:
            return f(*args, **kwargs)
        except GPUError as error:
            return _stream(None, partial(cursors.single, fail(error)), caller())

    return build


class Stream(trees.Effectful, Generic[A_co]):
    """A sequence of effects, each of which gives an `A`. It ends at the first failure.

    It is an immutable value, and does nothing until `fold`, `collect`, `drain` or `iterate` pulls
    its items, one at a time through every stage. Each run starts afresh.
    """

    __slots__ = ("_stage", "_upstream", "_where")
    _upstream: Stream[Any] | None
    _stage: Any
    _where: str | None

    def __init__(self) -> None:
        raise InvalidArgument("a stream is made by Stream.of or Stream.unfold")

    @staticmethod
    @_errors_as_failing_streams
    def of(items: Iterable[A] | Callable[[], Iterable[A]]) -> Stream[A]:
        """The items of a sequence, or of the iterable that a function gives on each run.

        A list is copied now. An array, which may be memory-mapped, is read row by row as it runs.
        An iterator serves one run, and a second is `InvalidArgument`. A generator that the function
        has made is closed when the run ends.
        """
        if isinstance(items, Stream) or not (callable(items) or cursors.is_iterable(items)):
            raise InvalidArgument(
                "Stream.of takes a sequence, or a function that gives an iterable, "
                f"not {type(items).__name__}"
            )
        return _stream(None, cursors.Items(items), caller())

    @staticmethod
    @_errors_as_failing_streams
    def unfold(state: S, step: Callable[[S], GPU[tuple[A, S] | None]]) -> Stream[A]:
        """Runs `step(state)` for an item and the next state, until it gives None.

        The tensors of both are computed at each step.
        """
        return _stream(None, partial(cursors.unfolding, state, _function("unfold", step)), caller())

    @_errors_as_failing_streams
    def map(self, f: Callable[[A_co], B]) -> Stream[B]:
        """Applies `f` to each item. Tensors stay lazy, so they fuse with what follows."""
        return _stream(self, partial(cursors.mapping, _function("map", f)), caller())

    @_errors_as_failing_streams
    def through(self, f: Callable[[A_co], GPU[B]]) -> Stream[B]:
        """Runs the program `f(item)` for each item, and gives its result."""
        return _stream(self, partial(cursors.running, _function("through", f)), caller())

    @_errors_as_failing_streams
    def filter(self, f: Callable[[A_co], object]) -> Stream[A_co]:
        """Keeps the items for which `f` gives true: a value, a tensor, or a program of either."""
        return _stream(self, partial(cursors.filtering, _function("filter", f)), caller())

    @_errors_as_failing_streams
    def take(self, n: int) -> Stream[A_co]:
        """The first `n` items. Nothing is pulled after those."""
        return _stream(self, partial(cursors.taking, count("take: n", n, 0)), caller())

    @_errors_as_failing_streams
    def batch(self, n: int) -> Stream[list[A_co]]:
        """Lists of `n` items, and a shorter one at the end. A failure drops its own batch."""
        return _stream(self, partial(cursors.batching, count("batch: n", n, 1)), caller())

    @_errors_as_failing_streams
    def prefetch(self, n: int) -> Stream[A_co]:
        """Runs what is upstream on a thread, up to `n` items ahead, and computes their tensors.

        A failure is seen only after the items before it, and never if the run stops before that.
        """
        size = count("prefetch: n", n, 0)
        return _stream(self, _Prefetch(size), caller()) if size else self

    @overload
    def recover(self, handler: Callable[[GPUError], Stream[B] | GPU[B]]) -> Stream[A_co | B]: ...
    @overload
    def recover(
        self,
        handler: Callable[[E], Stream[B] | GPU[B]],
        only: type[E] | Sequence[type[E]] | UnionType,
    ) -> Stream[A_co | B]: ...
    @_errors_as_failing_streams
    def recover(self, handler: Callable[[Any], Any], only: Any = GPUError) -> Stream[Any]:
        """On a failure of a kind in `only`, goes on with the stream that `handler` makes.

        The cleanups upstream run first. If `handler` gives a program, its result is the last item.
        To skip an item and go on with the rest, recover within `through`.
        """
        recovery = _Recovery(_function("recover", handler), error_kinds("recover", only))
        return _stream(self, recovery, caller())

    @_errors_as_failing_streams
    def ensure(self, cleanup: GPU[object]) -> Stream[A_co]:
        """Runs `cleanup` once the run is over, however it ends, or when a `recover` takes over."""
        if not isinstance(cleanup, GPU):
            raise not_a_program("the cleanup given to ensure", cleanup)
        return _stream(self, partial(cursors.ensuring, cleanup), caller())

    @errors_as_failures
    def fold(self, f: Callable[[B, A_co], B | GPU[B]], init: B) -> GPU[B]:
        """The program that gives the last of `accumulator = f(accumulator, item)`.

        The accumulator's tensors are computed at each item. `f` may also give a program.
        """
        return _consumed(self, partial(sinks.fold, _function("fold", f), init))

    def collect(self) -> GPU[list[A_co]]:
        """The program that lists the items, with the tensors of each computed as it comes."""
        return _consumed(self, sinks.collect)

    def drain(self) -> GPU[None]:
        """Like `collect`, but it keeps nothing."""
        return _consumed(self, sinks.drain)

    def _stages(self) -> list[tuple[Any, str | None]]:
        """From the last to the source."""
        stages = []
        stream: Stream[Any] | None = self
        while stream is not None:
            stages.append((stream._stage, stream._where))
            stream = stream._upstream
        return stages

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as a flat list, since pickle would recurse for each stage."""
        return _rebuild, (self._stages(),)

    if not TYPE_CHECKING:

        def __iter__(self):
            raise InvalidArgument(
                "a stream is a description: loop over gd.iterate(stream), "
                "or make it a program with .collect(), .fold() or .drain()"
            )

    def __repr__(self) -> str:
        return f"<Stream of {len(self._stages())} stage(s)>"


def _stream(upstream: Stream[Any] | None, stage: object, where: str | None) -> Stream[Any]:
    stream: Stream[Any] = object.__new__(Stream)
    stream._upstream, stream._stage, stream._where = upstream, stage, where
    return stream


def _rebuild(stages: list[tuple[Any, str | None]]) -> Stream[Any] | None:
    stream = None
    for stage, where in reversed(stages):
        stream = _stream(stream, stage, where)
    return stream


def _function(name: str, f: A) -> A:
    if not callable(f):
        raise not_a_function(name, f)
    return f


def open_cursor(stream: Stream[Any], caught_up: tuple[GPU[None], ...] = ()) -> Cursor:
    """A new run of `stream`. `caught_up` is from each `Prefetcher` downstream, nearest first."""
    *stages, (source, start) = stream._stages()
    attachments: list[Callable[[Cursor], Cursor]] = []
    for stage, where in stages:
        if isinstance(stage, _Prefetch):
            prefetcher = Prefetcher(stage.size, where)
            caught_up = prefetcher.caught_up(), *caught_up
            attachments.append(prefetcher.attach)
        elif isinstance(stage, _Recovery):
            replace = partial(_replacement, stage.handler, caught_up, where)
            attachments.append(partial(recovering, replace, stage.kinds, caught_up, where=where))
        else:
            attachments.append(partial(stage, where=where))
    cursor: Cursor = source(start)
    for attach in reversed(attachments):
        cursor = attach(cursor)
    return cursor


def _replacement(
    handler: Callable[[GPUError], object],
    caught_up: tuple[GPU[None], ...],
    where: str | None,
    error: GPUError,
) -> Cursor:
    if isinstance(rest := handler(error), Stream):
        return open_cursor(rest, caught_up)
    if isinstance(rest, GPU):
        return cursors.single(rest, where)
    raise InvalidArgument(
        f"the handler given to a stream's recover must give a Stream or a GPU program, "
        f"not {type(rest).__name__}: Stream.of([]) ends the stream"
    )


def _consumed(stream: Stream[Any], consume: Callable[[str | None, Cursor], GPU[A]]) -> GPU[A]:
    where = caller()
    return Bracket(
        Then(Pure(stream), open_cursor, False, where), partial(consume, where), _close, where
    )


def _close(cursor: Cursor) -> GPU[Any]:
    return cursor.close
