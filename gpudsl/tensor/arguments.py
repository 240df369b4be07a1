"""Checks of the axis and shape arguments that array functions share."""

import math
import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex, TypeAlias

import numpy as np

from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.graph.graph import Shape
from gpudsl.graph.node import MAX_BYTES

Axes: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
ShapeLike: TypeAlias = SupportsIndex | Sequence[SupportsIndex]


def plain(value: Any) -> Any:
    """A NumPy scalar as a Python number. Anything else stays as it is."""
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
    many = isinstance(values, tuple | list | range) or (
        isinstance(values, np.ndarray) and values.ndim == 1
    )
    return tuple(integer(what, each) for each in (values if many else [values]))


def axes_of(name: str, axes: Axes, rank: int) -> tuple[int, ...]:
    """Distinct axes, counted from the front, in the order given."""
    given = integers(f"{name}: an axis", axes)
    for axis in given:
        if not -rank <= axis < rank:
            raise InvalidShape(f"{name}: axis {axis} is out of range for rank {rank}")
    result = tuple(axis % rank for axis in given)
    if len(set(result)) != len(result):
        raise InvalidShape(f"{name}: axes {given} name an axis twice")
    return result


def axis_of(name: str, axis: SupportsIndex, rank: int) -> int:
    """One axis, counted from the front."""
    return axes_of(name, integer(f"{name}: the axis", axis), rank)[0]


def one_of(what: str, value: object, choices: Sequence[str]) -> str:
    """`value`, which must be one of these words."""
    if not isinstance(value, str) or value not in choices:
        raise InvalidArgument(f"{what} must be one of {list(choices)}, not {value!r}")
    return value


def shape_of(name: str, shape: ShapeLike) -> Shape:
    """A shape with no negative length."""
    result = integers(f"{name}: a length", shape)
    if any(size < 0 for size in result):
        raise InvalidShape(f"{name}: shape {result} has a negative length")
    return result


def shape_holding(name: str, shape: ShapeLike, old: Shape) -> Shape:
    """A shape with as many elements as `old`. One length may be -1."""
    given = result = integers(f"{name}: a length", shape)
    size, known = math.prod(old), math.prod(each for each in given if each != -1)
    if given.count(-1) == 1 and known > 0:
        result = tuple(size // known if each == -1 else each for each in given)
    if math.prod(result) > MAX_BYTES:
        raise InvalidShape(f"{name}: the size of shape {given} overflows 64 bits")
    if any(each < 0 for each in result) or math.prod(result) != size:
        raise InvalidShape(f"{name}: the {size} elements of {old} do not fill shape {given}")
    return result
