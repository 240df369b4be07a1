"""The Array API's inspection functions: dtypes, their limits, and devices."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpudsl.base import dtypes
from gpudsl.base.dtypes import C128, F64, I64, DType, as_dtype, promote
from gpudsl.base.errors import InvalidArgument
from gpudsl.graph.node import MAX_RANK
from gpudsl.tensor.arguments import LazyDevice, check_device, one_of
from gpudsl.tensor.operands import is_python_number, promotable
from gpudsl.tensor.tensor import Tensor

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")

_KINDS = {  # As NumPy's `dtype.kind` codes.
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}


def _dtype_of(x: object) -> DType:
    return as_dtype(x.dtype if isinstance(x, Tensor | np.ndarray | np.generic) else x)


def _promotable(x: Any) -> dtypes.Promotable:
    return promotable(x) if isinstance(x, Tensor) or is_python_number(x) else _dtype_of(x)


def result_type(*arrays_and_dtypes: object) -> np.dtype[Any]:
    """The dtype that promotion gives these tensors, arrays, dtypes and Python numbers."""
    if not arrays_and_dtypes:
        raise InvalidArgument("result_type: needs a tensor, a dtype or a number")
    return promote(*map(_promotable, arrays_and_dtypes))


def can_cast(from_: object, to: object, /) -> bool:
    """Whether promotion can take a dtype, or that of a tensor, to the dtype `to`."""
    return promote(_dtype_of(from_), as_dtype(to)) == as_dtype(to)


def isdtype(dtype: object, kind: object) -> bool:
    """Whether `dtype` is of a kind, or of any in a tuple.

    A kind is a dtype, "bool", "signed integer", "unsigned integer", "integral", "real floating",
    "complex floating" or "numeric".
    """
    if isinstance(dtype, Tensor):
        raise InvalidArgument("isdtype: takes a dtype, not a tensor: pass x.dtype")
    members = [
        _KINDS[one_of("a kind", member, list(_KINDS))]
        if isinstance(member, str)
        else as_dtype(member)
        for member in (kind if isinstance(kind, tuple) else [kind])
    ]
    resolved = as_dtype(dtype)
    letter = "f" if dtypes.is_float(resolved) else resolved.kind
    return any(
        letter in member if isinstance(member, str) else resolved == member for member in members
    )


@dataclass(frozen=True)
class FloatInfo:
    """The result of `finfo`. `tiny` is NumPy's name for `smallest_normal`."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    smallest_subnormal: float
    tiny: float
    dtype: DType


@dataclass(frozen=True)
class IntegerInfo:
    """The result of `iinfo`."""

    bits: int
    max: int
    min: int
    dtype: DType


def finfo(type: object, /) -> FloatInfo:
    """The limits of a float dtype, or of a tensor's, as Python numbers. Or those of its parts."""
    if not dtypes.is_float(dtype := dtypes.real_dtype(_dtype_of(type))):
        raise InvalidArgument(f"finfo: {dtype} is not a float type")
    info: Any
    if dtypes.is_bfloat16(dtype):
        import ml_dtypes  # Loaded only once bfloat16 is used.

        info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    else:
        info = np.finfo(dtype)
    limits = info.eps, info.max, info.min, info.tiny, info.smallest_subnormal, info.tiny
    eps, high, low, normal, subnormal, tiny = map(float, limits)
    return FloatInfo(info.bits, eps, high, low, normal, subnormal, tiny, dtype)


def iinfo(type: object, /) -> IntegerInfo:
    """The limits of an integer dtype, or of a tensor's."""
    if not dtypes.is_integer(dtype := _dtype_of(type)):
        raise InvalidArgument(f"iinfo: {dtype} is not an integer type")
    info = np.iinfo(dtype)
    return IntegerInfo(info.bits, info.max, info.min, dtype)


class NamespaceInfo:
    """The result of `__array_namespace_info__()`. An interpreter may have fewer dtypes."""

    def capabilities(self) -> dict[str, Any]:
        """Data-dependent shapes are absent: here they need a `GPU` program, not a function."""
        return {
            "boolean indexing": False,
            "data-dependent shapes": False,
            "max dimensions": MAX_RANK,
        }

    def default_device(self) -> LazyDevice:
        """The one symbolic device."""
        return LazyDevice.ANY

    def devices(self) -> list[LazyDevice]:
        """The one symbolic device. `list_devices` gives the real ones."""
        return list(LazyDevice)

    def default_dtypes(self, *, device: object = None) -> dict[str, DType]:
        """NumPy's default dtypes."""
        check_device("default_dtypes", device)
        return {"real floating": F64, "complex floating": C128, "integral": I64, "indexing": I64}

    def dtypes(self, *, device: object = None, kind: object = None) -> dict[str, DType]:
        """The standard's dtypes of a kind, by name. It does not have the half types."""
        check_device("dtypes", device)
        standard = (dtype for dtype in dtypes.NUMPY_DTYPES if not dtypes.is_half(dtype))
        return {dtype.name: dtype for dtype in standard if kind is None or isdtype(dtype, kind)}


def __array_namespace_info__() -> NamespaceInfo:  # noqa: N807
    """The Array API's description of this namespace."""
    return NamespaceInfo()
