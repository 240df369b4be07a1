"""`GPU[A]`: a description of work, and the ways to build one from others."""

from __future__ import annotations

import dataclasses
import functools
import typing
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from types import UnionType
from typing import TYPE_CHECKING, Any, Generic, Never, ParamSpec, TypeAlias, TypeVar, overload

from gpudsl.base.errors import GPUError, InvalidArgument
from gpudsl.base.location import caller
from gpudsl.base.trees import Effectful
from gpudsl.effects.results import GPUFailed, GPUResult, GPUSuccess
from gpudsl.runtime.session import Session, Target

A_co = TypeVar("A_co", covariant=True)
A = TypeVar("A")
B = TypeVar("B")
E = TypeVar("E", bound=GPUError)
P = ParamSpec("P")


class GPU(Effectful, Generic[A_co]):
    """A program that gives an `A` or fails with a `GPUError`.

    It is an immutable value: `run` can interpret it any number of times, from any thread.
    """

    __slots__ = ("__weakref__",)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as a flat list, since pickle would recurse for each step of a chain."""
        layers: list[tuple[Any, list[Any]]] = []
        program: Any = self
        while True:
            values = [getattr(program, field.name) for field in dataclasses.fields(program)]
            if not isinstance(program, Then | Recover | Ensure | On):
                return _rebuild_chain, ([*layers, (type(program), values)],)
            layers.append((type(program), values[1:]))
            program = values[0]

    def map(self, f: Callable[[A_co], B]) -> GPU[B]:
        """Applies `f` to the result."""
        return Then(self, f, False, caller()) if callable(f) else not_a_function("map", f)

    def flat_map(self, f: Callable[[A_co], GPU[B]]) -> GPU[B]:
        """Goes on with the program that `f` makes from the result."""
        return Then(self, f, True, caller()) if callable(f) else not_a_function("flat_map", f)

    bind = flat_map

    @overload
    def recover(self, handler: Callable[[GPUError], GPU[B]]) -> GPU[A_co | B]: ...
    @overload
    def recover(
        self, handler: Callable[[E], GPU[B]], only: type[E] | Sequence[type[E]] | UnionType
    ) -> GPU[A_co | B]: ...
    def recover(self, handler: Callable[[Any], GPU[Any]], only: Any = GPUError) -> GPU[Any]:
        """On a failure of a kind in `only`, goes on with the program that `handler` makes.

        Tensors in the result are computed first, so that their failures are seen too.
        """
        if not callable(handler):
            return not_a_function("recover", handler)
        kinds = tuple(only) if isinstance(only, tuple | list) else typing.get_args(only) or (only,)
        if not all(isinstance(kind, type) and issubclass(kind, GPUError) for kind in kinds):
            return fail(InvalidArgument(f"recover: only={only!r} is not a kind of GPUError"))
        return Recover(self, handler, kinds, caller())

    def attempt(self) -> GPU[GPUResult[A_co]]:
        """Never fails: gives the outcome as a value, with its tensors computed."""
        return self.map(GPUSuccess).recover(_as_result)

    def ensure(self, cleanup: GPU[object]) -> GPU[A_co]:
        """Runs `cleanup` afterwards, whatever happens. If both fail, this program's error wins."""
        if not isinstance(cleanup, GPU):
            return fail(not_a_program("the cleanup given to ensure", cleanup))
        return Ensure(self, cleanup, caller())

    def on(self, target: Target) -> GPU[A_co]:
        """Runs this part on `target`, where the tensors in its result are computed."""
        return On(self, snapshot(target), caller())

    def __iter__(self) -> Generator[GPU[Any], Any, A_co]:
        """Makes `x = yield from program` work, and be typed, in a `@do` function."""
        return (yield self)  # type: ignore[no-any-return]

    def __bool__(self) -> Never:
        raise InvalidArgument(
            "a program has no truth value: get its result with `yield from` or run"
        )

    if not TYPE_CHECKING:

        def __array__(self, *_, **__):
            raise InvalidArgument("a program is not an array: get its result with `yield from`")

    def __repr__(self) -> str:
        return f"<GPU program: {type(self).__name__}>"


Do: TypeAlias = Generator[GPU[Any], Any, A]

# The instructions of the run loop. `where` is the user's line that built each.


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Pure(GPU[Any]):
    value: Any


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Fail(GPU[Never]):
    error: GPUError


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Effect(GPU[Any]):
    action: Callable[[Session], Any]  # Library code, never a user's callback.
    where: str | None


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Then(GPU[Any]):
    first: GPU[Any]
    f: Callable[[Any], Any]
    gives_program: bool
    where: str | None


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Recover(GPU[Any]):
    body: GPU[Any]
    handler: Callable[[Any], GPU[Any]]
    kinds: tuple[type[GPUError], ...]
    where: str | None


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Ensure(GPU[Any]):
    body: GPU[Any]
    cleanup: GPU[Any]
    where: str | None


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class On(GPU[Any]):
    body: GPU[Any]
    target: Target | None
    where: str | None


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Steps(GPU[Any]):
    start: Callable[[], Any]  # Makes a fresh generator for each run.
    where: str | None


def _rebuild_chain(layers: list[tuple[Any, list[Any]]]) -> Any:
    program: list[Any] = []
    for kind, values in reversed(layers):
        program = [kind(*program, *values)]
    return program[0]


def snapshot(target: Any) -> Any:
    """`target`, with a list copied so that later changes to it have no effect."""
    return tuple(target) if isinstance(target, list) else target


def not_a_program(what: str, value: object) -> InvalidArgument:
    """The error for a value given where a program is needed."""
    return InvalidArgument(f"{what} must be a GPU program, not {type(value).__name__}: see gd.pure")


def not_a_function(name: str, value: object) -> GPU[Never]:
    """The program that fails because `name` was given `value` in place of a function."""
    return fail(InvalidArgument(f"{name} takes a function, not {value!r}"))


def _as_result(error: GPUError) -> GPU[GPUResult[Any]]:
    return pure(GPUFailed(error))


def pure(value: A) -> GPU[A]:
    """The program that gives `value`."""
    return Pure(value)


def fail(error: GPUError) -> GPU[Never]:
    """The program that fails with `error`."""
    if not isinstance(error, GPUError):
        error = InvalidArgument(f"fail takes a GPUError, not {error!r}")
    return Fail(error._detached(caller()))


def errors_as_failures(f: Callable[P, GPU[A]]) -> Callable[P, GPU[A]]:
    """Makes a function that builds a program give one that fails, where it would raise."""

    @functools.wraps(f)
    def build(*args: P.args, **kwargs: P.kwargs) -> GPU[A]:
        try:
            return f(*args, **kwargs)
        except GPUError as error:
            return fail(error)

    return build


@overload
def defer(thunk: Callable[[], GPU[A]]) -> GPU[A]: ...
@overload
def defer(thunk: Callable[[], A]) -> GPU[A]: ...
def defer(thunk: Callable[[], Any]) -> GPU[Any]:
    """Calls `thunk` on each run, and goes on with the program (or plain value) that it gives."""

    def force(_: None) -> GPU[Any]:
        result = thunk()
        return result if isinstance(result, GPU) else pure(result)

    return pure(None).flat_map(force) if callable(thunk) else not_a_function("defer", thunk)


def do(f: Callable[P, Do[A]]) -> Callable[P, GPU[A]]:
    """Turns a generator function into a function that returns a program.

    In the body, `x = yield from program` gives a result or raises a copy of the failure, so
    `try` and `finally` work. The body starts afresh on each run, with the very objects that were
    passed: an `upload` in it reads its array then, and an iterator is used up by the first run.
    """

    @functools.wraps(f)
    def build(*args: P.args, **kwargs: P.kwargs) -> GPU[A]:
        return Steps(functools.partial(f, *args, **kwargs), caller())

    return build


@errors_as_failures
def traverse(f: Callable[[A], GPU[B]], items: Iterable[A]) -> GPU[list[B]]:
    """Runs `f(item)` for each item in order, up to the first failure, and lists the results."""
    if not callable(f):
        return not_a_function("traverse", f)
    if isinstance(items, GPU) or not isinstance(items, Iterable):
        raise InvalidArgument(f"expected an iterable, not a {type(items).__name__}")
    copied = tuple(items)

    def steps() -> Do[list[B]]:
        results = []
        for item in copied:
            results.append((yield f(item)))  # noqa: PERF401
        return results

    return Steps(steps, caller())


def sequence(programs: Iterable[GPU[A]]) -> GPU[list[A]]:
    """Runs the programs in order, up to the first failure, and lists the results."""
    return traverse(lambda program: program, programs)
