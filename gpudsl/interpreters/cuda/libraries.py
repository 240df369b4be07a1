"""Finds NVIDIA's driver and libraries, or says how to get the one that is missing."""

import contextlib
import ctypes
import importlib
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from gpudsl.base.errors import DeviceUnavailable
from gpudsl.interpreters.cuda.nvrtc import architectures
from gpudsl.interpreters.cuda.profiles import OLDEST, capability
from gpudsl.interpreters.gpu.loading import Owner

INSTALL = (
    "pip install cupy-cuda13x cuda-bindings nvidia-cuda-nvrtc nvidia-cuda-runtime nvidia-cublas"
)
_DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"
_GET_DRIVER = (
    "install NVIDIA's driver, release 580 or later (on Ubuntu, `ubuntu-drivers install`),"
    " or start the container with `--gpus all`"
)


class Libraries(NamedTuple):
    """The modules that the driver calls, or the simulator's stand-ins for them.

    Attributes:
        nvrtc: `cuda.bindings.nvrtc`.
        cublas: `cupy.cuda.cublas`, or None where cuBLAS is not installed.
        owner: None for stand-ins, which a forked child can go on using.
    """

    cupy: Any
    nvrtc: Any
    cublas: Any
    owner: Owner | None


def load() -> Libraries:
    """The real libraries."""
    try:  # First, because it takes microseconds to fail, and cupy a second to import.
        ctypes.CDLL(_DRIVER_LIBRARY)
    except OSError:
        raise DeviceUnavailable(
            f"cuda needs an NVIDIA GPU and the cuda extra, and the driver's {_DRIVER_LIBRARY}"
            f" was not found: {_GET_DRIVER}. With no GPU, cuda-sim runs the same kernels"
        ) from None
    try:
        cupy = importlib.import_module("cupy")
        nvrtc = importlib.import_module("cuda.bindings.nvrtc")
        nvrtc.nvrtcVersion()  # The bindings load the library on their first call.
    except Exception as error:  # Each layer has its own way to say that a library is missing.
        reason = str(error).strip().partition("\n")[0]
        raise DeviceUnavailable(f"cuda needs the cuda extra, or `{INSTALL}` ({reason})") from None
    cublas = None
    with contextlib.suppress(ImportError):
        cublas = cupy.cuda.cublas
    return Libraries(cupy, nvrtc, cublas, Owner("CUDA"))


def has_gpu(reason: str) -> bool:
    """Whether there is an NVIDIA GPU that the user has not hidden, when CUDA failed for `reason`.

    The signs are a device on Linux's PCI bus, or a driver that has not denied having one.
    """
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    for device in _PCI_DEVICES.glob("*"):
        with contextlib.suppress(OSError):
            is_nvidia = (device / "vendor").read_text().strip() == _NVIDIA_VENDOR
            if is_nvidia and (device / "class").read_text().startswith(_DISPLAY_CLASS):
                return True
    try:
        ctypes.CDLL(_DRIVER_LIBRARY)
    except OSError:
        return False
    return "cudaErrorNoDevice" not in reason


def usable_devices(libraries: Libraries) -> dict[int, dict[str, Any]]:
    """The properties of each device that kernels can be compiled for, by CUDA's own number."""
    runtime = libraries.cupy.cuda.runtime
    try:
        found = [runtime.getDeviceProperties(k) for k in range(runtime.getDeviceCount())]
    except runtime.CUDARuntimeError as error:
        raise DeviceUnavailable(
            f"CUDA has no device ({error}): look at `nvidia-smi` and CUDA_VISIBLE_DEVICES,"
            f" or {_GET_DRIVER}"
        ) from None
    known = [arch for arch in architectures(libraries.nvrtc) if capability(arch) >= OLDEST]
    usable = {number: device for number, device in enumerate(found) if arch_of(device) in known}
    if not usable:
        raise DeviceUnavailable(
            f"cuda can compile for {', '.join(known)}, and the devices here are"
            f" {[arch_of(device) for device in found]}: for a newer one,"
            " `pip install --upgrade nvidia-cuda-nvrtc`; for an older one, use opencl"
        )
    return usable


def arch_of(properties: dict[str, Any]) -> str:
    """The name of a device's architecture."""
    return f"sm_{properties['major']}{properties['minor']}"
