"""`GPU[A]`: a description of work, its methods, and the instructions that it is made of."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from types import UnionType
from typing import TYPE_CHECKING, Any, Generic, Never, ParamSpec, TypeAlias, TypeVar, overload

from returns.result import Result

from gpudsl.base import cancellation
from gpudsl.base.errors import GPUError, InvalidArgument
from gpudsl.base.location import caller
from gpudsl.base.trees import Effectful
from gpudsl.effects.options import count, duration, error_kinds
from gpudsl.effects.results import GPUFailed, GPUResult, GPUSuccess
from gpudsl.runtime.session import Session, Target

A_co = TypeVar("A_co", covariant=True)
A = TypeVar("A")
B = TypeVar("B")
E = TypeVar("E", bound=GPUError)
P = ParamSpec("P")


def errors_as_failures(f: Callable[P, GPU[A]]) -> Callable[P, GPU[A]]:
    """Makes a function that builds a program give one that fails, where it would raise."""

    @functools.wraps(f)
    def build(*args: P.args, **kwargs: P.kwargs) -> GPU[A]:
        try:
            return f(*args, **kwargs)
        except GPUError as error:
            return fail(error)

    return build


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
            if not isinstance(program, Then | Recover | Ensure | On | Timeout | Forced):
                return _rebuild_chain, ([*layers, (type(program), values)],)
            layers.append((type(program), values[1:]))
            program = values[0]

    def map(self, f: Callable[[A_co], B]) -> GPU[B]:
        """Applies `f` to the result."""
        return Then(self, f, False, caller()) if callable(f) else fail(not_a_function("map", f))

    def flat_map(self, f: Callable[[A_co], GPU[B]]) -> GPU[B]:
        """Goes on with the program that `f` makes from the result."""
        return Then(self, f, True, caller()) if callable(f) else fail(not_a_function("flat_map", f))

    bind = flat_map

    @overload
    def recover(self, handler: Callable[[GPUError], GPU[B]]) -> GPU[A_co | B]: ...
    @overload
    def recover(
        self, handler: Callable[[E], GPU[B]], only: type[E] | Sequence[type[E]] | UnionType
    ) -> GPU[A_co | B]: ...
    @errors_as_failures
    def recover(self, handler: Callable[[Any], GPU[Any]], only: Any = GPUError) -> GPU[Any]:
        """On a failure of a kind in `only`, goes on with the program that `handler` makes.

        Tensors in the result are computed first, so that their failures are seen too.
        """
        if not callable(handler):
            return fail(not_a_function("recover", handler))
        return Recover(self, handler, error_kinds("recover", only), caller())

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

    @errors_as_failures
    def timeout(self, seconds: float) -> GPU[A_co]:
        """Fails with `TimedOut` unless this program ends in time, with its tensors computed.

        At the deadline the program is cancelled and its cleanups run. A kernel on `llvm` stops in
        mid-run, a GPU is given no more work, and a callback of yours is left to return.
        """
        return Timeout(self, duration("timeout: seconds", seconds), caller())

    @errors_as_failures
    def retry(
        self,
        times: int,
        *,
        only: type[GPUError] | Sequence[type[GPUError]] | UnionType = GPUError,
        delay: float = 0.0,
    ) -> GPU[A_co]:
        """Runs this program again after a failure of a kind in `only`, at most `times` more times.

        It first waits `delay` seconds, and twice as long before each further run.
        """
        times, delay = count("retry: times", times, 0), duration("retry: delay", delay)
        return _retried(self, times, error_kinds("retry", only), delay, caller())

    def lash(self, f: Callable[[GPUError], GPU[B]]) -> GPU[A_co | B]:
        """The `returns` library's name for `recover`."""
        return self.recover(f)

    def alt(self, f: Callable[[GPUError], GPUError]) -> GPU[A_co]:
        """Replaces a failure with the one that `f` makes of it."""
        if not callable(f):
            return fail(not_a_function("alt", f))
        return self.recover(functools.partial(_replaced_failure, f))

    def apply(self, container: GPU[Callable[[A_co], B]]) -> GPU[B]:
        """Runs this program and then `container`, whose function it applies to the result."""
        if not isinstance(container, GPU):
            return fail(not_a_program("what apply was given", container))
        return self.flat_map(functools.partial(_applied, container))

    def bind_result(self, f: Callable[[A_co], GPUResult[B] | Result[B, GPUError]]) -> GPU[B]:
        """Like `flat_map`, for a function that gives a `GPUResult`, as a `jit` function does."""
        if not callable(f):
            return fail(not_a_function("bind_result", f))
        return self.map(f).flat_map(GPU.from_result)

    @staticmethod
    def from_value(value: A) -> GPU[A]:
        """The `returns` library's name for `pure`."""
        return pure(value)

    @staticmethod
    def from_failure(error: GPUError) -> GPU[Never]:
        """The `returns` library's name for `fail`."""
        return fail(error)

    @staticmethod
    def from_result(result: GPUResult[A] | Result[A, GPUError]) -> GPU[A]:
        """The program that has this outcome."""
        if isinstance(result, GPUSuccess):
            return pure(result.unwrap())
        if isinstance(result, GPUFailed):
            return fail(result.failure())
        return fail(InvalidArgument(f"expected a GPUResult, not {type(result).__name__}"))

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
class Resolved(GPU[Any]):
    """An outcome that has been reached already, perhaps on another thread."""

    value: Any
    error: BaseException | None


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


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Forced(GPU[Any]):
    """Computes the tensors in the result of `body`."""

    body: GPU[Any]
    where: str | None


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Shielded(GPU[Any]):
    """Runs `body` to its end, as a cleanup is: cancellation and a first Ctrl-C wait for it."""

    body: GPU[Any]


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Timeout(GPU[Any]):
    body: GPU[Any]
    seconds: float
    where: str | None


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Bracket(GPU[Any]):
    acquire: GPU[Any]
    use: Callable[[Any], GPU[Any]]
    release: Callable[[Any], GPU[Any]]
    where: str | None


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Parallel(GPU[Any]):
    branches: tuple[GPU[Any], ...]
    limit: int | None
    where: str | None


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Here(GPU[Any]):
    """Gives the current session and cancel scope, which another thread needs to go on from here."""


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
    advice = "see gd.pure"
    if isinstance(value, Effectful):
        advice = "a stream becomes one with .collect(), .fold() or .drain()"
    elif isinstance(value, Result):
        advice = "see GPU.from_result, and a jit function's .program"
    return InvalidArgument(f"{what} must be a GPU program, not {type(value).__name__}: {advice}")


def program_from(what: str, f: Callable[..., object], *args: object) -> GPU[Any]:
    """Calls the user's function `f`, which must give a program. `what` names it in the error."""
    if not isinstance(program := f(*args), GPU):
        raise not_a_program(f"the result of {what}", program)
    return program


def not_a_function(name: str, value: object) -> InvalidArgument:
    """The error for a value that `name` was given in place of a function."""
    return InvalidArgument(f"{name} takes a function, not {value!r}")


def _as_result(error: GPUError) -> GPU[GPUResult[Any]]:
    return pure(GPUFailed(error))


def _replaced_failure(f: Callable[[GPUError], GPUError], error: GPUError) -> GPU[Never]:
    if not isinstance(new := f(error), GPUError):
        raise InvalidArgument(f"the function given to alt must give a GPUError, not {new!r}")
    return Fail(new._detached(error.where))


def _applied(container: GPU[Callable[[A], B]], value: A) -> GPU[B]:
    return container.flat_map(
        lambda f: pure(f(value)) if callable(f) else fail(not_a_function("apply", f))
    )


def _retried(
    body: GPU[A], times: int, kinds: tuple[type[GPUError], ...], delay: float, where: str | None
) -> GPU[A]:
    if not times:
        return Forced(body, where)
    again = functools.partial(_after_delay, body, times, kinds, delay, where)
    return Recover(body, again, kinds, where)


def _after_delay(
    body: GPU[A],
    times: int,
    kinds: tuple[type[GPUError], ...],
    delay: float,
    where: str | None,
    _error: GPUError,
) -> GPU[A]:
    pause = Effect(lambda _: cancellation.sleep(delay), where)
    return Then(pause, lambda _: _retried(body, times - 1, kinds, 2 * delay, where), True, where)


def pure(value: A) -> GPU[A]:
    """The program that gives `value`."""
    return Pure(value)


def fail(error: GPUError) -> GPU[Never]:
    """The program that fails with `error`."""
    if not isinstance(error, GPUError):
        error = InvalidArgument(f"fail takes a GPUError, not {error!r}")
    return Fail(error._detached(caller()))
