"""Reads a `PyCapsule`, in which an extension module hands out a C pointer."""

import ctypes

_get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def name_of(capsule: object) -> bytes:
    """The name that its maker gave it."""
    name: bytes = _get_name(capsule)
    return name


def pointer_in(capsule: object, name: bytes) -> int:
    """The address that it holds. Raises `ValueError` unless it has this `name`."""
    return int(_get_pointer(capsule, name))
