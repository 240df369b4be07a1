"""Validates the axis, shape, device and option arguments that the array functions share.

`name` and `what` start the error message, as in "sum" and "sum: an axis".
"""

import math
import operator
from collections.abc import Sequence
from enum import Enum
from typing import Any, SupportsIndex, TypeAlias

import numpy as np

from gpudsl.base.dtypes import DType, as_dtype, is_float
from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.graph.graph import Shape
from gpudsl.graph.node import MAX_BYTES

Axes: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
ShapeLike: TypeAlias = SupportsIndex | Sequence[SupportsIndex]


def python_scalar(value: Any) -> Any:
    """A NumPy scalar or 0-d array as a Python number. Anything else is returned unchanged."""
    return value.item() if isinstance(value, np.ndarray | np.generic) and not value.ndim else value


def integer(what: str, value: Any) -> int:
    """`value` as an int. Floats and bools are refused."""
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise InvalidArgument(f"{what} must be an integer, not {value!r}")


def integers(what: str, values: Any) -> tuple[int, ...]:
    """One integer or a sequence of them, as a tuple."""
    is_sequence = isinstance(values, tuple | list | range) or (
        isinstance(values, np.ndarray) and values.ndim == 1
    )
    return tuple(integer(what, value) for value in (values if is_sequence else [values]))


def per_axis(what: str, value: object, rank: int, least: int) -> tuple[int, ...]:
    """An integer from `least` up for each of `rank` axes. A lone one stands for all."""
    values = integers(what, value)
    if len(values) not in (1, rank) or min(values) < least:
        count = "one integer" if rank == 1 else f"one or {rank} integers"
        raise InvalidArgument(f"{what} must be {count} from {least} up, not {value!r}")
    return values * (rank // len(values))


def axes_of(name: str, axes: Axes, rank: int) -> tuple[int, ...]:
    """`axes` as distinct non-negative axes, in the order given."""
    given = integers(f"{name}: an axis", axes)
    for axis in given:
        if not -rank <= axis < rank:
            raise InvalidShape(f"{name}: axis {axis} is out of range for rank {rank}")
    result = tuple(axis % rank for axis in given)
    if len(set(result)) != len(result):
        raise InvalidShape(f"{name}: axes {given} name an axis twice")
    return result


def axes_or_all(name: str, axes: Axes | None, rank: int) -> tuple[int, ...]:
    """`axes` as distinct non-negative axes, ascending. None means all of them."""
    return tuple(range(rank) if axes is None else sorted(axes_of(name, axes, rank)))


def axis_of(name: str, axis: SupportsIndex, rank: int) -> int:
    """`axis` as a non-negative axis."""
    return axes_of(name, integer(f"{name}: the axis", axis), rank)[0]


def flag(what: str, value: object) -> bool:
    """`value`, which must be a bool."""
    if not isinstance(value, bool | np.bool_):
        raise InvalidArgument(f"{what} must be True or False, not {value!r}")
    return bool(value)


def one_of(what: str, value: object, choices: Sequence[str]) -> str:
    """`value`, which must be one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise InvalidArgument(f"{what} must be one of {list(choices)}, not {value!r}")
    return value


def float_dtype(name: str, dtype: object) -> DType:
    """`dtype`, which must be a float type."""
    if not is_float(resolved := as_dtype(dtype)):
        raise InvalidArgument(f"{name}: dtype must be a float type, not {resolved}")
    return resolved


def check_no_out(name: str, out: object) -> None:
    """Refuses NumPy's `out=`."""
    if out is not None:
        raise InvalidArgument(f"{name}: tensors are immutable, so use the result in place of out=")


def shape_of(name: str, shape: ShapeLike) -> Shape:
    """`shape` as a tuple of non-negative ints."""
    result = integers(f"{name}: a length", shape)
    if any(size < 0 for size in result):
        raise InvalidShape(f"{name}: shape {result} has a negative length")
    return result


def infer_shape(name: str, shape: ShapeLike, old: Shape) -> Shape:
    """The target `shape` of a reshape from `old`, with any length of -1 inferred."""
    given = result = integers(f"{name}: a length", shape)
    size, known = math.prod(old), math.prod(length for length in given if length != -1)
    if given.count(-1) == 1 and known > 0:
        result = tuple(size // known if length == -1 else length for length in given)
    if math.prod(result) > MAX_BYTES:
        raise InvalidShape(f"{name}: the size of shape {given} overflows 64 bits")
    if any(length < 0 for length in result) or math.prod(result) != size:
        raise InvalidShape(f"{name}: the {size} elements of {old} do not fill shape {given}")
    return result


class LazyDevice(Enum):
    """The Array API's `x.device`: a placeholder for whichever interpreter computes `x`."""

    ANY = "any"


def check_device(name: str, device: object) -> None:
    """Refuses a `device=` that tries to choose an interpreter."""
    if device is not None and device is not LazyDevice.ANY:
        raise InvalidArgument(
            f"{name}: a tensor is lazy, so its device is x.device or None, not {device!r}: "
            "choose where it is computed with program.on(...), or the on= of run and jit"
        )
