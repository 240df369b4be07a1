"""Finds Metal and its devices, or says how to get them."""

import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from gpudsl.graph.errors import DeviceUnavailable

from ..gpu.loading import Owner
from .profiles import FAMILIES


class Libraries(NamedTuple):
    """What the driver calls in pyobjc, or the simulator's stand-ins for it.

    Attributes:
        metal: The `Metal` module.
        pool: `objc.autorelease_pool`. Python has no run loop to drain one.
        owner: None for stand-ins, which a forked child can go on using.
    """

    metal: Any
    pool: Callable[[], AbstractContextManager[object]]
    owner: Owner | None


def load() -> Libraries:
    """The real libraries."""
    if sys.platform != "darwin":
        raise DeviceUnavailable("metal needs macOS. Elsewhere, metal-sim runs the same kernels")
    try:
        metal, objc = importlib.import_module("Metal"), importlib.import_module("objc")
    except ImportError as error:
        message = f"metal needs `pip install pyobjc-framework-Metal` ({error})"
        raise DeviceUnavailable(message) from None
    return Libraries(metal, objc.autorelease_pool, Owner("Metal"))


def family_of(device: Any) -> str | None:
    """The newest family that the device belongs to."""
    return next((name for name, family in FAMILIES.items() if device.supportsFamily_(family)), None)


def usable_devices(libraries: Libraries) -> list[Any]:
    """The devices of a known family, with the system's default first."""
    with libraries.pool():
        found = [each for each in libraries.metal.MTLCopyAllDevices() or () if family_of(each)]
        default = libraries.metal.MTLCreateSystemDefaultDevice()
        if not found:
            raise DeviceUnavailable(
                "Metal has no usable GPU here, as in many virtual machines: look at"
                " `system_profiler SPDisplaysDataType`, or use metal-sim"
            )
        first = None if default is None else default.registryID()
        return sorted(found, key=lambda each: each.registryID() != first)
