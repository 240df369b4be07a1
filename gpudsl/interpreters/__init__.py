"""The built-in interpreters, and the protocol for writing another. Each loads on first use."""

import importlib
from typing import TYPE_CHECKING, Any

from gpudsl.reports.profile import KernelTime
from gpudsl.runtime.interpreter import (
    Deviation,
    Device,
    DeviceInfo,
    Executable,
    HostDevice,
    Interpreter,
)

if TYPE_CHECKING:
    from gpudsl.interpreters.cpu import CPU
    from gpudsl.interpreters.cuda import CUDA
    from gpudsl.interpreters.jax import JAX
    from gpudsl.interpreters.llvm import LLVM
    from gpudsl.interpreters.metal import Metal
    from gpudsl.interpreters.opencl import OpenCL
else:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f".{name.lower()}", __name__), name)


__all__ = [
    "CPU",
    "CUDA",
    "JAX",
    "LLVM",
    "Deviation",
    "Device",
    "DeviceInfo",
    "Executable",
    "HostDevice",
    "Interpreter",
    "KernelTime",
    "Metal",
    "OpenCL",
]
