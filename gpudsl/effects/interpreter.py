"""A public path to the interpreter protocol, which `gpudsl.runtime.interpreter` defines."""

from gpudsl.runtime.interpreter import (
    Deviation,
    Device,
    DeviceInfo,
    Executable,
    HostDevice,
    Interpreter,
)

__all__ = ["Deviation", "Device", "DeviceInfo", "Executable", "HostDevice", "Interpreter"]
