"""Converts host data (lists, buffers, DLPack and NumPy arrays) to arrays any device can read."""

from array import array as python_array
from types import NoneType
from typing import Any

import numpy as np

from gpudsl.base import signals
from gpudsl.base.casting import Array, cast
from gpudsl.base.dtypes import DType, as_dtype, is_integer
from gpudsl.base.errors import GPUError, InvalidArgument, InvalidShape, OutOfMemory
from gpudsl.base.idle_memory import with_room
from gpudsl.graph.node import MAX_RANK, check_size
from gpudsl.tensor.dlpack import bfloat16_view
from gpudsl.tensor.tensor import Tensor

_SCALARS = (int, float, complex, np.generic, str, bytes, NoneType)
ARRAY_PROTOCOLS = "__array__", "__array_interface__", "__dlpack__"

# DLPack's device types: the CPU and memory pinned by CUDA or ROCm; CUDA, plain and managed.
_ON_HOST, _ON_CUDA = (1, 3, 11), (2, 13)


def host_array(data: object, dtype: object = None, *, copy: bool, strided: bool = False) -> Array:
    """`data` as an aligned, row-major, native-order array of a supported dtype.

    Without `copy` the result shares memory with `data` where it can. With `strided` it need not
    be row-major.
    """
    wanted = None if dtype is None else as_dtype(dtype)
    try:
        given = data if type(data) is np.ndarray else with_room(_convert, data, wanted)
        native = as_dtype(given.dtype)
        array = given if given.dtype is native else with_room(given.astype, native, "C")
        if wanted is not None:
            check_size(array.shape, wanted)
            array = with_room(cast, array, wanted)
        flags = array.flags
        if (copy and array is given) or not ((strided or flags.c_contiguous) and flags.aligned):
            array = with_room(array.copy, "C")
    except (MemoryError, ValueError) as error:  # NumPy raises either for an array too large.
        raise OutOfMemory(f"the host cannot hold a copy of the data: {error}") from None
    return array


def lent_array(data: object) -> Array:
    """`host_array` without a copy, or `InvalidArgument` if one would be needed."""
    if not isinstance(data, (*_SCALARS, list, tuple, range)):
        given = _convert(data, None)
        if (array := host_array(given, copy=False)) is given:
            return array
    raise InvalidArgument(
        f"copy=False lends an aligned, row-major array in native byte order, "
        f"and this {type(data).__name__} would have to be copied"
    )


def is_array_like(data: object) -> bool:
    """Whether `data` offers its elements through one of the array protocols."""
    return not isinstance(data, type) and (
        isinstance(data, memoryview | python_array | range)
        or any(hasattr(data, name) for name in ARRAY_PROTOCOLS)
    )


def cuda_device(data: Any) -> int | None:
    """The id of the CUDA device that holds `data`, or None for data that the host can read."""
    if isinstance(data, np.ndarray | Tensor):
        return None
    try:
        kind, device = map(int, data.__dlpack_device__())
    except Exception as error:  # It has no DLPack for this array, and may yet have `__array__`.
        signals.reraise(error)
        return None
    if kind not in (*_ON_HOST, *_ON_CUDA) and not hasattr(data, "__array__"):
        raise InvalidArgument(
            f"this {type(data).__name__} is on a device of DLPack type {kind}, and only arrays "
            "on the host or on CUDA can be read: copy it to the host first"
        )
    return device if kind in _ON_CUDA else None


def is_scalar_list(data: object) -> bool:
    """Whether `data` is a possibly nested list of scalars: array data, not a tree."""
    if type(data) is not list:
        return False
    kinds = element_types(data)
    # In a list with no numbers, Nones are optional arguments, not missing data.
    if NoneType in kinds and kinds.isdisjoint((int, float, complex)):
        return False
    return all(issubclass(kind, _SCALARS) for kind in kinds)


def element_types(data: list[Any] | tuple[Any, ...]) -> set[type]:
    """The types of the leaves of nested sequences. Breadth first, so that a cycle ends."""
    types: set[type] = set()
    level = [data]
    for _ in range(MAX_RANK):
        below = {}
        for row in level:
            kinds = set(map(type, row))
            flat = {kind for kind in kinds if not issubclass(kind, list | tuple)}
            types |= flat
            if flat != kinds:
                below.update({id(item): item for item in row if type(item) not in flat})
        if not below:
            return types
        level = list(below.values())
    raise InvalidShape(f"a list contains itself or is nested more than {MAX_RANK} deep")


def _refuse_lossy(kinds: set[type]) -> None:
    # Matched by name, since numpy.ma is slow to import.
    bases = {base for kind in kinds for base in kind.__mro__}
    if any(b.__name__ == "MaskedArray" and b.__module__.startswith("numpy.ma") for b in bases):
        raise InvalidArgument("a masked array would lose its mask: pass array.filled(value)")
    if Tensor in bases:
        raise InvalidArgument(
            "a list or tuple of tensors is not host data: make it one tensor with gd.stack"
        )


def _convert(data: Any, wanted: DType | None) -> Array:
    kinds = element_types(data) if isinstance(data, list | tuple) else {type(data)}
    _refuse_lossy(kinds)
    if cuda_device(data) is not None:
        raise InvalidArgument(
            f"this {type(data).__name__} is on a CUDA device: "
            "make it a tensor first, with gd.upload or gd.asarray"
        )
    direct = None
    if wanted is not None and kinds <= {bool, int} and is_integer(wanted):
        direct = wanted  # Keeps all 64 bits, and refuses what does not fit.
    try:
        if hasattr(data, "__dlpack__") and not hasattr(data, "__array__"):
            return np.from_dlpack(data)
        array = np.asanyarray(data, direct)
        if array.dtype == object and wanted is not None and kinds <= {bool, int, float, complex}:
            array = array.astype(complex if complex in kinds else float)  # Integers past 64 bits.
    except (GPUError, MemoryError):
        raise
    except Exception as error:
        if (view := bfloat16_view(data)) is not None:
            return view
        foreign = (kind for kind in kinds if not issubclass(kind, np.ndarray | np.generic))
        if isinstance(data, list | tuple) and any(hasattr(x, "__dlpack__") for x in foreign):
            return _convert([_convert(item, wanted) for item in data], wanted)
        if isinstance(error, ValueError) and "inhomogeneous" in str(error):
            raise InvalidShape("the list is ragged: its rows differ in length or depth") from None
        raise InvalidArgument(f"cannot read a {type(data).__name__} as an array: {error}") from None
    _refuse_lossy({type(array)})
    if array.dtype == object and (unsupported := kinds - {bool, int, float, complex}):
        names = ", ".join(sorted(kind.__name__ for kind in unsupported))
        raise InvalidArgument(f"array data must be numbers, not objects: got {names}")
    return np.asarray(array)
