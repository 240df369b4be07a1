"""How a program ends inside the run loop: with a value, a failure or any other exception."""

from typing import Any, NamedTuple, TypeGuard

from gpudsl.base.errors import GPUError, OutOfMemory
from gpudsl.effects.results import GPUFailed, GPUResult, GPUSuccess


class Outcome(NamedTuple):
    """A `value`, unless there is an `error`."""

    value: Any = None
    error: BaseException | None = None


def is_failure(error: BaseException | None) -> TypeGuard[GPUError]:
    """Whether `recover` may take it. Only a signal handler's `GPUError` keeps its traceback."""
    return isinstance(error, GPUError) and error.__traceback__ is None


def as_failure(error: GPUError | MemoryError, where: str | None) -> GPUError:
    """What an effect raised, as a failure located at the line that asked for the effect."""
    if isinstance(error, GPUError):
        return error._relocated(where)
    return OutOfMemory(f"the host is out of memory: {error}", where=where)


def as_result(value: Any, error: BaseException | None) -> GPUResult[Any]:
    """An outcome as the user gets it. An exception that is no failure is raised."""
    if error is None:
        return GPUSuccess(value)
    if is_failure(error):
        return GPUFailed(error)
    try:
        raise error
    finally:
        del error  # Or the traceback would hold this frame, and this frame the error.
