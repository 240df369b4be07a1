"""Makes `x = yield from result` work in a `@do` body.

`GPUResult` is the `returns` library's own final class. Its iterator yields the value but returns
nothing, and for a failure raises `UnwrapFailedError`, which no `except GPUError` would take. Python
has no other hook for `yield from`, so `install` replaces that iterator with one that differs in two
ways alone: it returns the value too, and to a `yield from` in a `@do` body it raises the failure.
"""

import dis
import inspect
import sys
from collections.abc import Generator
from types import CodeType, FrameType
from typing import Any

from returns.result import Failure, Result

from gpudsl.base.errors import GPUError

_resumers: list[CodeType] = []


def install(resumer: CodeType) -> None:
    """`resumer` is the code that calls `send` and `throw` on `@do` bodies."""
    _resumers.append(resumer)
    Result.__iter__ = _iterate  # type: ignore[method-assign]


def _iterate(result: Result[Any, Any]) -> Generator[Any, Any, Any]:
    error = result.failure() if isinstance(result, Failure) else None
    if isinstance(error, GPUError) and _is_do_body(sys._getframe().f_back):
        raise error._detached()
    yield (value := result.unwrap())
    return value


ITERATOR_CODE = _iterate.__code__  # What it yields is a result's value, and so no program.


def _is_do_body(frame: FrameType | None) -> bool:
    """Whether `frame` is at a `yield from` in a `@do` body, or in a generator that one runs."""
    resumer = frame
    while resumer and resumer.f_code.co_flags & inspect.CO_GENERATOR:
        resumer = resumer.f_back
    if not (frame and resumer and resumer.f_code in _resumers):
        return False
    reached = [x for x in dis.get_instructions(frame.f_code) if x.offset <= frame.f_lasti]
    return reached[-1].opname in ("SEND", "YIELD_VALUE")  # And not a loop, or an unpacking.
