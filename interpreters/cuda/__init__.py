"""`cuda` and `cuda-sim`: generated CUDA C++, on an NVIDIA GPU or in the simulator."""

from typing import Any

from gpudsl.compiler.hardware import Profile
from gpudsl.effects.interpreter import DeviceInfo
from gpudsl.graph.errors import DeviceUnavailable

from ..gpu.driver import Driver
from ..gpu.loading import Once
from ..gpu.simulable import Simulable
from .dialect import DIALECT
from .libraries import Libraries, load, usable_devices
from .profiles import named


class CUDA(Simulable):
    """Runs graphs on an NVIDIA GPU, sm_75 or later: NVRTC compiles and cupy launches.

    Its specialists are cuBLAS, the tensor cores and a tiled matmul. `debug` also compiles with line
    information. With `simulate` it is `cuda-sim`, by default as `sm_90`.
    """

    _backend, _simulated_by_default = "cuda", "sm_90"
    dialect = DIALECT

    def devices(self) -> list[DeviceInfo]:
        libraries, devices = _machine(self.arch)
        if libraries.owner:
            libraries.owner.check()
        return [
            DeviceInfo(at, self.name, each["name"].decode(), bool(each["integrated"]))
            for at, each in devices.items()
        ]

    def driver(self, device: int) -> Driver:
        if device not in [each.id for each in self.devices()]:
            raise DeviceUnavailable(f"{self.name} has no device {device!r}")
        return _driver(self.arch, device)

    def profile(self, arch: str) -> Profile:
        return named(arch)


def simulated() -> CUDA:
    """What the name `cuda-sim` stands for."""
    return CUDA(simulate=True)


@Once
def _machine(simulated_arch: str | None) -> tuple[Libraries, dict[int, dict[str, Any]]]:
    if simulated_arch is None:
        libraries = load()
    else:
        from .stand_in import stand_ins

        libraries = stand_ins(simulated_arch)
    return libraries, usable_devices(libraries)


@Once
def _driver(simulated_arch: str | None, device: int) -> Driver:
    from .driver import CUDADriver

    return CUDADriver(_machine(simulated_arch)[0], device)
