"""`cuda` and `cuda-sim`: generated CUDA C++, on an NVIDIA GPU or in the simulator."""

from typing import Any

from gpudsl.base.errors import DeviceUnavailable
from gpudsl.compiler.hardware import DeviceSpec
from gpudsl.interpreters.cuda.dialect import DIALECT
from gpudsl.interpreters.cuda.driver import CUDADriver
from gpudsl.interpreters.cuda.libraries import Libraries, has_gpu, load, usable_devices
from gpudsl.interpreters.cuda.profiles import PROFILES
from gpudsl.interpreters.gpu.driver import Driver
from gpudsl.interpreters.gpu.interpreter import named_profile
from gpudsl.interpreters.gpu.loading import Once
from gpudsl.interpreters.gpu.simulable import Simulable
from gpudsl.runtime.interpreter import Device, DeviceInfo


class CUDA(Simulable):
    """Runs graphs on an NVIDIA GPU, sm_75 or later: NVRTC compiles, and cupy allocates.

    Its specialists are cuBLAS, the tensor cores and a tiled matmul. `debug` also compiles with line
    information. With `simulate` it is `cuda-sim`, by default as `sm_90`.
    """

    _backend, _simulated_by_default = "cuda", "sm_90"
    dialect = DIALECT

    def devices(self) -> list[DeviceInfo]:
        libraries, devices = _runtime(self.arch)
        if libraries.owner:
            libraries.owner.check()
        return [
            DeviceInfo(number, self.name, device["name"].decode(), bool(device["integrated"]))
            for number, device in devices.items()
        ]

    def driver(self, device: int) -> Driver:
        if device not in [info.id for info in self.devices()]:
            raise DeviceUnavailable(f"{self.name} has no device {device!r}")
        return _driver(self.arch, device)

    def open(self, device: int) -> Device:
        opened = super().open(device)
        _driver(self.arch, device).open()  # A device that is busy or full is unavailable.
        return opened

    def profile(self, arch: str) -> DeviceSpec:
        return named_profile("cuda", PROFILES, arch)

    def _has_hardware(self, reason: str) -> bool:
        return has_gpu(reason)


@Once
def _runtime(simulated_arch: str | None) -> tuple[Libraries, dict[int, dict[str, Any]]]:
    if simulated_arch is None:
        libraries = load()
    else:
        from gpudsl.interpreters.cuda.stand_in import stand_ins

        libraries = stand_ins(simulated_arch)
    return libraries, usable_devices(libraries)


@Once
def _driver(simulated_arch: str | None, device: int) -> CUDADriver:
    return CUDADriver(_runtime(simulated_arch)[0], device)
