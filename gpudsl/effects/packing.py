"""`PackMode`: stores uploaded data in a narrower dtype than its tensor has."""

from enum import Enum

import numpy as np

from gpudsl.base.dtypes import DType, is_float, is_integer
from gpudsl.base.errors import InvalidArgument


class PackMode(Enum):
    """How `upload` stores data. The tensor's dtype does not change, and storage never widens.

    Floats round to nearest even. Integers keep their low bits and their signedness.
    """

    EXACT = "exact"
    PREFER_F32 = "float32"
    PREFER_F16 = "float16"
    PREFER_I32 = "int32"
    PREFER_I16 = "int16"
    PREFER_I8 = "int8"


def storage_for(dtype: DType, mode: PackMode) -> DType:
    """The dtype in which elements of `dtype` are stored."""
    if not isinstance(mode, PackMode):
        raise InvalidArgument(f"pack must be a PackMode, not {mode!r}")
    if mode is PackMode.EXACT:
        return dtype
    narrow = np.dtype(mode.value)
    if not (is_float(dtype) if is_float(narrow) else is_integer(dtype)):
        raise InvalidArgument(f"{mode} cannot pack {dtype} data")
    return np.dtype(f"{dtype.kind}{narrow.itemsize}") if narrow.itemsize < dtype.itemsize else dtype
