"""The built-in interpreters, and the protocol for writing another. Each loads on first use."""

import importlib
from typing import TYPE_CHECKING, Any

from gpudsl.effects.interpreter import Device, DeviceInfo, Executable, HostDevice, Interpreter

if TYPE_CHECKING:
    from .cpu import CPU
    from .llvm import LLVM
else:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f".{name.lower()}", __name__), name)


__all__ = ["CPU", "LLVM", "Device", "DeviceInfo", "Executable", "HostDevice", "Interpreter"]
