"""Takes host data as people have it, and gives an array that any device can read."""

from array import array as python_array
from typing import Any

import numpy as np

from gpudsl.graph.casting import Array, cast
from gpudsl.graph.dtypes import DType, as_dtype, is_integer
from gpudsl.graph.errors import GPUError, InvalidArgument, InvalidShape, OutOfMemory
from gpudsl.graph.node import MAX_RANK, check_size

_PYTHON_NUMBERS = frozenset({bool, int, float})


def host_array(data: object, dtype: object = None, *, copy: bool) -> Array:
    """`data` as an aligned, row-major, native-order array of a supported dtype.

    Without `copy` the result shares memory with `data` where it can.
    """
    wanted = None if dtype is None else as_dtype(dtype)
    try:
        given = data if type(data) is np.ndarray else _convert(data, wanted)
        native = as_dtype(given.dtype)
        array = given if given.dtype is native else given.astype(native, order="C")
        if wanted is not None:
            check_size(array.shape, wanted)
            array = cast(array, wanted)
        flags = array.flags
        if (copy and array is given) or not (flags.c_contiguous and flags.aligned):
            array = array.copy(order="C")
    except MemoryError as error:
        raise OutOfMemory(f"the host cannot hold a copy of the data: {error}") from None
    return array


def is_array_like(data: object) -> bool:
    """Whether `data` offers its elements through one of the array protocols."""
    protocols = ("__array__", "__array_interface__", "__dlpack__")
    return not isinstance(data, type) and (
        isinstance(data, memoryview | python_array | range)
        or any(hasattr(data, name) for name in protocols)
    )


def is_number_list(data: object) -> bool:
    """Whether `data` is a list, nested or not, of nothing but numbers."""
    return type(data) is list and all(
        issubclass(kind, int | float | complex | np.generic) for kind in _element_types(data)
    )


def _element_types(data: list[Any] | tuple[Any, ...]) -> set[type]:
    """The types at the bottom of nested sequences, found level by level so that a cycle ends."""
    found: set[type] = set()
    level = [data]
    for _ in range(MAX_RANK):
        below = {}
        for row in level:
            kinds = set(map(type, row))
            flat = {kind for kind in kinds if not issubclass(kind, list | tuple)}
            found |= flat
            if flat != kinds:
                below.update({id(each): each for each in row if type(each) not in flat})
        if not below:
            return found
        level = list(below.values())
    raise InvalidShape(f"a list contains itself or is nested more than {MAX_RANK} deep")


def _convert(data: Any, wanted: DType | None) -> Array:
    kinds = _element_types(data) if isinstance(data, list | tuple) else {type(data)}
    if any(base.__name__ == "MaskedArray" for kind in kinds for base in kind.__mro__):
        raise InvalidArgument("a masked array would lose its mask: pass array.filled(value)")
    # Going straight to the integer type keeps all 64 bits and refuses what does not fit.
    exact = wanted is not None and is_integer(wanted) and kinds <= _PYTHON_NUMBERS - {float}
    try:
        if hasattr(data, "__dlpack__") and not hasattr(data, "__array__"):
            return np.from_dlpack(data)
        return np.asarray(data, wanted if exact else None)
    except (GPUError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, ValueError) and "inhomogeneous" in str(error):
            raise InvalidShape("the list is ragged: its rows differ in length or depth") from None
        raise InvalidArgument(f"cannot read a {type(data).__name__} as an array: {error}") from None
