"""Finds the GPU, and describes it with its driver and the versions of the software."""

import contextlib
import importlib.metadata
import os
import platform
import re
import subprocess
from collections.abc import Sequence

from benchmarks.gpu_check.workers import ROOT, Failed

_PACKAGES = re.compile(
    r"numpy|cupy.*|cuda-bindings|nvidia-cublas.*|torch|triton|jax|ml.dtypes|pyopencl|pytest"
    r"|pyobjc-framework-metal",
    re.IGNORECASE,
)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def output_of(*command: str) -> str:
    """What a command prints, on one line. Empty if it is missing or fails."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        text = subprocess.check_output(command, text=True, timeout=10, stderr=subprocess.DEVNULL)
        return "; ".join(text.strip().splitlines())
    return ""


def software() -> dict[str, str]:
    """What is known with no device."""
    versions = {
        distribution.name: distribution.version
        for distribution in reversed(list(importlib.metadata.distributions()))
        if _PACKAGES.fullmatch(distribution.name or "")
    }
    return {
        "host": f"{platform.platform()}, {usable_cores()} cores",
        "commit": output_of("git", "-C", str(ROOT), "describe", "--always", "--dirty"),
        "python": platform.python_version(),
        **dict(sorted(versions.items())),
    }


def find_device(interpreters: Sequence[str]) -> dict[str, str]:
    """Describes the first of these interpreters that has a device. It runs in a worker."""
    import gpudsl as gd

    reasons = []
    for name in interpreters:
        outcome = gd.run(gd.list_devices(), name)
        if not isinstance(outcome, gd.GPUFailed):
            return {"interpreter": name, "card": outcome.unwrap()[0].name, **_driver(name)}
        reasons.append(f"{name}: {outcome.failure().message}")
    raise Failed("\n".join(reasons))


def _driver(interpreter: str) -> dict[str, str]:
    if interpreter.endswith("-sim"):
        return {"driver": "none: this is a simulation, and its times are not a GPU's"}
    if interpreter == "metal":
        return {"driver": f"macOS {platform.mac_ver()[0]}"}
    if interpreter == "opencl":
        import pyopencl

        devices = (x for vendor in pyopencl.get_platforms() for x in vendor.get_devices())
        return {"driver": "; ".join(f"{x.name}: {x.driver_version}" for x in devices)}
    import cupy
    from cuda.bindings import nvrtc

    major, minor = divmod(cupy.cuda.runtime.driverGetVersion() // 10, 100)
    query = "nvidia-smi", "--format=csv,noheader"
    return {
        "driver": output_of(*query, "--query-gpu=driver_version"),
        "driver's CUDA": f"{major}.{minor}",
        "memory": output_of(*query, "--query-gpu=memory.total"),
        "NVRTC": "{1}.{2}".format(*nvrtc.nvrtcVersion()),
    }
