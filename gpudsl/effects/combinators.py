"""The functions that build a program from others: in order, at once, or around a resource."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar, overload

from gpudsl.base.errors import InvalidArgument
from gpudsl.base.location import caller
from gpudsl.effects.options import count
from gpudsl.effects.program import (
    GPU,
    Bracket,
    Do,
    Parallel,
    Steps,
    errors_as_failures,
    fail,
    not_a_function,
    not_a_program,
    pure,
)

A = TypeVar("A")
B = TypeVar("B")
P = ParamSpec("P")


@overload
def defer(thunk: Callable[[], GPU[A]]) -> GPU[A]: ...
@overload
def defer(thunk: Callable[[], A]) -> GPU[A]: ...
def defer(thunk: Callable[[], Any]) -> GPU[Any]:
    """Calls `thunk` on each run, and goes on with the program (or plain value) that it gives."""

    def force(_: None) -> GPU[Any]:
        result = thunk()
        return result if isinstance(result, GPU) else pure(result)

    return pure(None).flat_map(force) if callable(thunk) else fail(not_a_function("defer", thunk))


def do(f: Callable[P, Do[A]]) -> Callable[P, GPU[A]]:
    """Turns a generator function into a function that returns a program.

    In the body, `x = yield from program` gives a result or raises a copy of the failure, so
    `try` and `finally` work. `yield from` takes a `GPUResult` too. The body starts afresh on each
    run, with the very objects that were passed: an `upload` in it reads its array then, and an
    iterator is used up by the first run.
    """

    @functools.wraps(f)
    def build(*args: P.args, **kwargs: P.kwargs) -> GPU[A]:
        return Steps(functools.partial(f, *args, **kwargs), caller())

    return build


def _copied(items: Iterable[A]) -> tuple[A, ...]:
    if isinstance(items, GPU) or not isinstance(items, Iterable):
        raise InvalidArgument(f"expected an iterable, not a {type(items).__name__}")
    return tuple(items)


@errors_as_failures
def traverse(f: Callable[[A], GPU[B]], items: Iterable[A]) -> GPU[list[B]]:
    """Runs `f(item)` for each item in order, up to the first failure, and lists the results."""
    if not callable(f):
        return fail(not_a_function("traverse", f))
    copied = _copied(items)

    def steps() -> Do[list[B]]:
        results = []
        for item in copied:
            results.append((yield f(item)))  # noqa: PERF401
        return results

    return Steps(steps, caller())


def sequence(programs: Iterable[GPU[A]]) -> GPU[list[A]]:
    """Runs the programs in order, up to the first failure, and lists the results."""
    return traverse(lambda program: program, programs)


@errors_as_failures
def parallel(programs: Iterable[GPU[A]], *, limit: int | None = None) -> GPU[list[A]]:
    """Like `sequence`, but the programs run at once, on threads, and at most `limit` at a time.

    Each computes the tensors in its result. A failure cancels the programs after it and waits for
    those before it, so the one reported is the earliest in order, whatever the timing.
    """
    limit = None if limit is None else count("parallel: limit", limit, 1)
    branches = (
        x if isinstance(x, GPU) else fail(not_a_program(f"parallel: item {index}", x))
        for index, x in enumerate(_copied(programs))
    )
    return Parallel(tuple(branches), limit, caller())


def bracket(
    acquire: GPU[A], use: Callable[[A], GPU[B]], release: Callable[[A], GPU[object]]
) -> GPU[B]:
    """Runs `use(resource)`, and then `release(resource)` once, whatever happens.

    Neither `acquire` nor `release` is cancelled. If both `use` and `release` fail, the error of
    `use` wins. The tensors in the result are computed before the release.
    """
    if not isinstance(acquire, GPU):
        return fail(not_a_program("bracket: acquire", acquire))
    for f in (use, release):
        if not callable(f):
            return fail(not_a_function("bracket", f))
    return Bracket(acquire, use, release, caller())
