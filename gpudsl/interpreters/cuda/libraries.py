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
from gpudsl.interpreters.cuda.solvers import Solvers, load_solvers
from gpudsl.interpreters.gpu.loading import Owner

# For each major version of CUDA, gpudsl's extra and what that installs.
_EXTRAS = {
    13: (
        "cuda",
        "cupy-cuda13x cuda-bindings nvidia-cuda-nvrtc nvidia-cuda-runtime nvidia-cublas"
        " nvidia-cufft nvidia-cusolver",
    ),
    12: (
        "cuda12",
        "cupy-cuda12x 'cuda-bindings<13' nvidia-cuda-nvrtc-cu12 nvidia-cuda-runtime-cu12"
        " nvidia-cublas-cu12 nvidia-cufft-cu12 nvidia-cusolver-cu12",
    ),
}
_INSUFFICIENT_DRIVER = 35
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
        api: `cuda.bindings.driver`.
        nvrtc: `cuda.bindings.nvrtc`.
        cublas: `cupy.cuda.cublas`, or None where cuBLAS is not installed.
        owner: None for stand-ins, which a forked child can go on using.
        solvers: None where cuSOLVER or cuFFT is not installed.
    """

    cupy: Any
    api: Any
    nvrtc: Any
    cublas: Any
    owner: Owner | None
    solvers: Solvers | None = None


def load() -> Libraries:
    """The real libraries."""
    try:  # First, because it takes microseconds to fail, and cupy a second to import.
        library = ctypes.CDLL(_DRIVER_LIBRARY)
    except OSError:
        raise DeviceUnavailable(
            f"cuda needs an NVIDIA GPU and the cuda extra, and the driver's {_DRIVER_LIBRARY}"
            f" was not found: {_GET_DRIVER}. With no GPU, cuda-sim runs the same kernels"
        ) from None
    library.cuDriverGetVersion(ctypes.pointer(version := ctypes.c_int()))
    if version.value // 1000 < min(_EXTRAS):
        raise DeviceUnavailable(f"{_driver_is(version.value)}, which is too old: {_GET_DRIVER}")
    try:
        nvrtc = importlib.import_module("cuda.bindings.nvrtc")
        _, major, minor = nvrtc.nvrtcVersion()  # The bindings load the library on their first call.
        if major > version.value // 1000:  # A driver loads the cubins of its own major version.
            raise _too_new(f"NVRTC {major}.{minor}", version.value)
        cupy, api = map(importlib.import_module, ["cupy", "cuda.bindings.driver"])
    except DeviceUnavailable:
        raise
    except Exception as error:  # Each layer has its own way to say that a library is missing.
        reason = str(error).strip().partition("\n")[0]
        raise DeviceUnavailable(f"cuda needs {_extra(version.value)} ({reason})") from None
    cublas = solvers = None
    with contextlib.suppress(ImportError):
        cublas = cupy.cuda.cublas
        solvers = load_solvers(cupy)
    return Libraries(cupy, api, nvrtc, cublas, Owner("CUDA"), solvers)


def _driver_is(version: int) -> str:
    return f"NVIDIA's driver here is for CUDA {version // 1000}.{version % 1000 // 10}"


def _extra(version: int) -> str:
    """What to install for a driver of this version."""
    name, packages = _EXTRAS[min(version // 1000, max(_EXTRAS))]
    return f"the {name} extra, or `pip install {packages}`"


def _too_new(what: str, version: int) -> DeviceUnavailable:
    return DeviceUnavailable(
        f"{_driver_is(version)}, and cannot be used with {what}. Either update the driver, or"
        f" uninstall cupy and cuda-bindings, and install {_extra(version)}"
    )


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
        if error.status == _INSUFFICIENT_DRIVER:
            raise _too_new("this build of cupy", libraries.api.cuDriverGetVersion()[1]) from None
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
            " `pip install --upgrade nvidia-cuda-nvrtc`, or `nvidia-cuda-nvrtc-cu12` with the"
            " cuda12 extra; for an older one, use opencl"
        )
    return usable


def arch_of(properties: dict[str, Any]) -> str:
    """The name of a device's architecture."""
    return f"sm_{properties['major']}{properties['minor']}"
