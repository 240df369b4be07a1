"""Checks the counts, durations and error kinds that combinators of programs and streams take."""

import math
import sys
import typing
from numbers import Real
from typing import Any

from gpudsl.base.errors import GPUError, InvalidArgument
from gpudsl.tensor.arguments import integer


def count(what: str, value: object, least: int) -> int:
    """`value` as an int from `least` up."""
    if (number := integer(what, value)) < least:
        raise InvalidArgument(f"{what} must be {least} or more, not {number}")
    return number


def duration(what: str, value: Any) -> float:
    """`value` as seconds, from 0 to infinity."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and value >= 0):
        raise InvalidArgument(f"{what} must be a number from 0 up, not {value!r}")
    return math.inf if isinstance(value, int) and value > sys.maxsize else float(value)


def error_kinds(name: str, only: Any) -> tuple[type[GPUError], ...]:
    """A kind of error, or a sequence or union of them, as a tuple."""
    kinds = tuple(only) if isinstance(only, tuple | list) else typing.get_args(only) or (only,)
    if not all(isinstance(kind, type) and issubclass(kind, GPUError) for kind in kinds):
        raise InvalidArgument(f"{name}: only={only!r} is not a kind of GPUError")
    return kinds
