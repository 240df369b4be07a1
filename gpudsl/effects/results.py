"""`GPUResult`: the value or the typed failure that running a program gives."""

from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from returns.result import Failure, Success

from gpudsl.base.errors import GPUError, OutOfMemory
from gpudsl.base.location import caller

A = TypeVar("A")

GPUSuccess = Success
GPUFailed = Failure
GPUResult: TypeAlias = Success[A] | Failure[GPUError]

if TYPE_CHECKING:  # A `jit` call gives these, so that `x = yield from f(...)` has a type.

    class CallSuccess(Success[Any]):  # type: ignore[misc]
        def __iter__(self) -> Generator[Any, Any, Any]: ...

    class CallFailed(Failure[GPUError]):  # type: ignore[misc]
        def __iter__(self) -> Generator[Any, Any, Any]: ...

else:
    CallSuccess, CallFailed = Success, Failure
CallResult: TypeAlias = CallSuccess | CallFailed


def attempted(action: Callable[[], A]) -> GPUResult[A]:
    """What `action` gives, or its failure as a value."""
    try:
        return Success(action())
    except GPUError as error:
        return Failure(error._detached(caller()))
    except MemoryError:
        return Failure(OutOfMemory("the host is out of memory", where=caller()))
