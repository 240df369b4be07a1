"""The warning for an accumulator that starts from a Python int and takes a narrow dtype."""

import warnings
from collections import defaultdict
from typing import Any

from gpudsl.base.dtypes import BOOL, DType, is_float

# The scalar operations by which an accumulator can outgrow its dtype.
GROWING = frozenset({"add", "subtract", "multiply", "pow", "bitwise_left_shift"})

_shown: defaultdict[str, dict[Any, Any]] = defaultdict(dict)  # A warnings registry for each file.


def is_narrow(dtype: DType) -> bool:
    """Whether `dtype` is a number of 8 or 16 bits."""
    return dtype.itemsize <= 2 and dtype != BOOL


def warn_narrow(where: str | None, what: str, dtype: DType) -> None:
    """Warns at `where`, a `file:line`, that the accumulator `what` has taken `dtype`."""
    path, _, line = (where or "<unknown>:0").rpartition(":")
    harm, wide = ("rounds", "float32") if is_float(dtype) else ("wraps", "int64")
    message = (
        f"{what} starts from a Python int and takes the type {dtype}, in which it soon {harm}: "
        f"start from gd.{wide}(0), say, or from gd.{dtype}(0) if that is meant"
    )
    warnings.warn_explicit(message, RuntimeWarning, path, int(line), registry=_shown[path])
