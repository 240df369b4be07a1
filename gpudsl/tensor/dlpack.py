"""Reads bfloat16 host arrays through DLPack, which NumPy refuses for want of that dtype."""

import ctypes
from typing import Any

import numpy as np

from gpudsl.base.casting import Array
from gpudsl.base.dtypes import bf16

_UINT, _BFLOAT = 1, 4  # DLPack's type codes.

_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Header(ctypes.Structure):
    """The start of a `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _Exported:
    """Offers NumPy a capsule that has been made already."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: object) -> Any:
        return self._capsule


def bfloat16_view(data: Any) -> Array | None:
    """The elements of `data`, not copied, or None unless it exports bfloat16 on the host."""
    try:
        capsule = data.__dlpack__()
        header = _Header.from_address(_pointer_in(capsule, b"dltensor"))
        if (header.code, header.bits) != (_BFLOAT, 16):
            return None
        header.code = _UINT  # Each export has a header of its own.
        return np.from_dlpack(_Exported(capsule)).view(bf16())
    except Exception:  # The caller has a better error, from its first attempt.
        return None
