"""`opencl`: the GPU schedule as OpenCL C, run through pyopencl."""

from typing import Any, NamedTuple

from gpudsl.base import idle_memory
from gpudsl.base.errors import DeviceUnavailable
from gpudsl.compiler.hardware import DeviceSpec
from gpudsl.interpreters.gpu.driver import Driver
from gpudsl.interpreters.gpu.interpreter import GPUInterpreter, named_profile
from gpudsl.interpreters.gpu.loading import Once, Owner
from gpudsl.interpreters.opencl.dialect import DIALECT
from gpudsl.interpreters.opencl.profiles import PROFILES
from gpudsl.runtime.interpreter import Deviation, DeviceInfo


class OpenCL(GPUInterpreter):
    """Runs graphs on any OpenCL 1.2 device: a GPU from AMD, Intel or NVIDIA, or a CPU through PoCL.

    The devices of all platforms are numbered together, with GPUs first. `explain` knows the
    architectures `generic` and `generic-fp64`, and Intel's `tgllp`, `dg2` and `pvc`. The options
    are those of `GPUInterpreter`.
    """

    name = "opencl"
    dialect = DIALECT

    def devices(self) -> list[DeviceInfo]:
        return list(_started().infos)

    def driver(self, device: int) -> Driver:
        if device not in range(len(_started().infos)):
            raise DeviceUnavailable(f"opencl has no device {device!r}")
        return _driver(device)

    def profile(self, arch: str) -> DeviceSpec:
        return named_profile("opencl", PROFILES, arch)

    def deviations(self) -> frozenset[Deviation]:
        """Those of all its devices together, since a session may use any of them."""
        return _started().deviations


class _Runtime(NamedTuple):
    devices: list[Any]
    infos: list[DeviceInfo]
    deviations: frozenset[Deviation]
    owner: Owner


@Once
def _runtime() -> _Runtime:
    try:
        from gpudsl.interpreters.opencl import driver
    except ImportError as error:
        raise DeviceUnavailable(
            f"opencl needs the opencl extra, or `pip install pyopencl` ({error})"
        ) from None
    devices = driver.usable_devices()
    infos = [
        DeviceInfo(number, OpenCL.name, device.name.strip(), bool(device.host_unified_memory))
        for number, device in enumerate(devices)
    ]
    deviations = frozenset(x for device in devices for x in driver.deviations_of(device))
    return _Runtime(devices, infos, deviations, Owner("OpenCL"))


def _started() -> _Runtime:
    runtime = _runtime()
    runtime.owner.check()
    return runtime


@Once
def _driver(device: int) -> Driver:
    from gpudsl.interpreters.opencl.driver import OpenCLDriver

    runtime = _runtime()
    driver = OpenCLDriver(runtime.devices[device], runtime.owner)
    idle_memory.POOLS[f"opencl:{device}"] = driver.free_idle
    return driver
