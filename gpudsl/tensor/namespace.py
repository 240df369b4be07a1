"""`gpudsl` as an Array API namespace: its version, and what it leaves out."""

import importlib
import sys
from typing import Any

from gpudsl.base.dtypes import bf16
from gpudsl.base.errors import InvalidArgument

__array_api_version__ = "2024.12"
newaxis = None

_VERSIONS = ("2021.12", "2022.12", "2023.12", __array_api_version__)
_OF_AOT = ("Bundle", "Loaded", "build", "load")
_SUBPACKAGES = ("aot", "distributed", "interpreters", "testing")
_NO_COMPLEX = "there are no complex dtypes: keep the real and imaginary parts in two tensors"
_LEFT_OUT = {
    "complex64": _NO_COMPLEX,
    "complex128": _NO_COMPLEX,
    "fft": "the Array API's fft extension is left out: download the tensor and use numpy.fft",
    "linalg": "the Array API's linalg extension is left out: there are matmul, vecdot, tensordot, "
    "outer and einsum; for the rest, download the tensor and use numpy.linalg",
}


def namespace(api_version: str | None = None) -> Any:
    """The `gpudsl` module, which is above this layer and has loaded before any tensor is made."""
    if api_version is not None and api_version not in _VERSIONS:
        raise InvalidArgument(f"the Array API version is one of {_VERSIONS}, not {api_version!r}")
    return sys.modules["gpudsl"]


def on_demand(name: str) -> Any:
    """The module's `__getattr__`. What is left out raises `AttributeError`, with the reason."""
    if name == "bfloat16":
        return bf16().type
    if name in _OF_AOT:
        return getattr(importlib.import_module("gpudsl.aot"), name)
    if name in _SUBPACKAGES:
        return importlib.import_module(f"gpudsl.{name}")
    reason = f": {_LEFT_OUT[name]}" if name in _LEFT_OUT else ""
    raise AttributeError(f"module 'gpudsl' has no attribute {name!r}{reason}")
