"""The kinds of failure. Each is an exception and a plain, comparable value."""

import re
import sys
from typing import Any, Self

from gpudsl.base import signals
from gpudsl.base.location import raiser


class GPUError(Exception):
    """A failure. Two are equal when their kind and message are.

    Attributes:
        message: What was wrong, with the values.
        lane: Under `vmap`, the lowest position on the mapped axis that failed, if lanes may differ.
    """

    lane: int | None = None

    _path: tuple[int, ...] = ()  # The step at fault: its id, then (body, id) for each nested level.
    # Whether a vendor's compiler has rejected a kernel, and whether that has been reported before.
    _is_rejection = _is_repeat = False

    def __init__(self, message: str = "", *, where: str | None = None) -> None:
        # gpudsl turns many exceptions into errors, but must never do so to a signal handler's.
        signals.reraise(sys.exception())
        super().__init__(message)
        self.message = message
        self._where = where

    @property
    def where(self) -> str | None:
        """The user's `file:line` that built the failing operation."""
        return str(self._where) if self._where else raiser(self.__traceback__)

    def at_step(self, position: int, *within: int) -> Self:
        """For interpreters: blames a step of the graph, whose line then becomes `where`."""
        self._path = (position, *within)
        return self

    def within(self, position: int, body: int) -> Self:
        """For interpreters: the step blamed so far is in that body of a loop or a branch."""
        self._path = (position, body, *self._path)
        return self

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, GPUError):
            return NotImplemented
        return type(self) is type(other) and self.message == other.message

    def __hash__(self) -> int:
        return hash((type(self), self.message))

    def __str__(self) -> str:
        places = [f"in lane {self.lane}"] * (self.lane is not None)
        places += [f"at {self._where}"] * bool(self._where)
        return f"{self.message} ({', '.join(places)})" if places else str(self.message)

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (type(self), self.args), {**vars(self), "_where": self.where}

    def _detached(self, where: str | None = None) -> Self:
        """A copy with no traceback, cause or context, so it keeps no frame or buffer alive.

        `where` is used when the error does not know its own line. An error that a signal handler
        raised is no failure, and is raised again.
        """
        signals.reraise(self)
        copy: Self = _blank(type(self), self.args)
        vars(copy).update(vars(self), _where=self.where or where)
        return copy

    def _relocated(self, where: str | None = None) -> Self:
        """Like `_detached`, but no line is taken from the traceback."""
        signals.reraise(self)
        return self.with_traceback(None)._detached(where)


def _blank(kind: type[GPUError], args: tuple[object, ...]) -> Any:
    # Skips __init__, whose signature a subclass is free to change.
    return kind.__new__(kind, *args)


class Unsupported(GPUError):
    """This interpreter cannot do that. A preference list moves on to its next entry."""


class DeviceUnavailable(GPUError):
    """The interpreter, its library, its driver or its device is missing."""


class InvalidArgument(GPUError):
    """A bad value, dtype, index or option, or the use of something closed."""


class InvalidShape(GPUError):
    """Shapes or axes that do not fit the operation or each other."""


class OutOfMemory(GPUError):
    """An allocation failed or would pass `memory_limit`."""


class TransferFailed(GPUError):
    """A copy to or from a device failed."""


class KernelFailed(GPUError):
    """A kernel failed to compile or to run."""


class TimedOut(GPUError):
    """A program did not end within the time that `timeout` gave it."""


class Other(GPUError):
    """Any other failure.

    Attributes:
        code: The driver's error code, or 0 when there is none.
    """

    def __init__(self, message: str = "", code: int = 0, *, where: str | None = None) -> None:
        super().__init__(message, where=where)
        self.code = code


def require(holds: bool, problem: str) -> None:
    """Raises `InvalidArgument` with the message `problem`, unless the condition holds."""
    if not holds:
        raise InvalidArgument(problem)


def out_of_range(index: int | str, axis: int, length: int) -> InvalidArgument:
    """The error for an index that is out of range."""
    return InvalidArgument(f"index {index} is out of range for axis {axis} of length {length}")


def slice_out_of_range(start: int | str, size: int, axis: int, length: int) -> InvalidArgument:
    """The error for a slice of `size` elements from `start` that does not lie within its axis."""
    return InvalidArgument(
        f"a slice of {size} from {start} is out of range for axis {axis} of length {length}"
    )


# In place of an axis in the `bounds` of a device's fault: a failure whose message is given, such as
# that of one of `vmap`'s lanes.
BAD_VALUE, BAD_UNSIGNED_VALUE, LANE_FAILURE = -1, -2, -3


def _coordinates(position: int, lengths: str) -> str:
    found: list[int] = []
    for length in reversed(lengths.split(",") if lengths else ()):
        position, rest = divmod(position, int(length))
        found.insert(0, rest)
    return str((position, *found) if found else position)


def device_fault(message: str, bounds: tuple[int, int] | None, index: int) -> GPUError:
    """The error for a fault that device code has recorded, with one integer, `index`.

    Without `bounds` it is a `KernelFailed`. They are otherwise the axis and the length for a bad
    index, or else a kind of failure and the number of lanes. `index` is then
    `value * lanes + lane`, or with 0 lanes the value alone. That goes in the message's `{}`, or as
    coordinates in a `{3,4}`, which has the lengths of all axes but the first.
    """
    if bounds is None:
        return KernelFailed(message)
    kind, lanes = bounds
    if kind >= 0:
        return out_of_range(index, *bounds)
    value, lane = divmod(index, lanes) if lanes else (index, None)
    value = value % 2**64 if kind == BAD_UNSIGNED_VALUE else value
    text = re.sub(
        r"{([1-9]\d*(?:,[1-9]\d*)*|)}", lambda found: _coordinates(value, found[1]), message
    )
    error = KernelFailed(message) if kind == LANE_FAILURE else InvalidArgument(text)
    error.lane = lane
    return error
