"""Finds Metal and its devices, or says how to get them."""

import importlib
import importlib.metadata
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from gpudsl.base.errors import DeviceUnavailable
from gpudsl.interpreters.gpu.loading import Owner
from gpudsl.interpreters.metal.profiles import FAMILIES

# Before this, pyobjc does not know that it owns what a `new...` method returns, and never frees it.
OLDEST_PYOBJC = (13, 1)
_NO_GPU = "Metal has no usable GPU here"


class Libraries(NamedTuple):
    """What the driver calls in pyobjc, or the simulator's stand-ins for it.

    Attributes:
        metal: The `Metal` module.
        pool: `objc.autorelease_pool`. Python has no run loop to drain one.
        owner: None for stand-ins, which a forked child can go on using.
        bound: Tells a stand-in's encoder how many bytes the binding at an index has, so that it
            can check accesses. Metal itself is never told where a binding ends.
    """

    metal: Any
    pool: Callable[[], AbstractContextManager[object]]
    owner: Owner | None
    bound: Callable[[Any, int, int], None] | None = None


def load() -> Libraries:
    """The real libraries."""
    if sys.platform != "darwin":
        raise DeviceUnavailable(
            "metal needs macOS and the metal extra. Elsewhere, metal-sim runs the same kernels"
        )
    try:
        metal, objc = importlib.import_module("Metal"), importlib.import_module("objc")
    except ImportError as error:
        message = f"metal needs the metal extra, or `pip install pyobjc-framework-Metal` ({error})"
        raise DeviceUnavailable(message) from None
    try:
        version = importlib.metadata.version("pyobjc-framework-Metal")
    except importlib.metadata.PackageNotFoundError:  # As in a bundled application.
        version = objc.__version__
    if tuple(map(int, re.findall(r"\d+", version))) < OLDEST_PYOBJC:
        oldest = ".".join(map(str, OLDEST_PYOBJC))
        raise DeviceUnavailable(
            f"pyobjc {version} would leak every buffer, so metal needs"
            f" `pip install 'pyobjc-framework-Metal>={oldest}'`"
        )
    return Libraries(metal, objc.autorelease_pool, Owner("Metal"))


def has_gpu(reason: str) -> bool:
    """Whether there is a GPU, when Metal failed for `reason`. Macs have one unless it says no."""
    return sys.platform == "darwin" and _NO_GPU not in reason


def family_of(device: Any) -> str | None:
    """The newest family that the device belongs to."""
    return next((name for name, family in FAMILIES.items() if device.supportsFamily_(family)), None)


def usable_devices(libraries: Libraries) -> list[Any]:
    """The devices of a known family, with the system's default first."""
    with libraries.pool():
        found = list(filter(family_of, libraries.metal.MTLCopyAllDevices() or ()))
        default = libraries.metal.MTLCreateSystemDefaultDevice()
        if not found:
            raise DeviceUnavailable(
                f"{_NO_GPU}, as in many virtual machines: look at"
                " `system_profiler SPDisplaysDataType`, or use metal-sim"
            )
        first = None if default is None else default.registryID()
        return sorted(found, key=lambda device: device.registryID() != first)
