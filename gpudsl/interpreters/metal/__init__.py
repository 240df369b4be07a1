"""`metal` and `metal-sim`: generated Metal Shading Language, on a Mac or in the simulator."""

from typing import Any

from gpudsl.base.errors import DeviceUnavailable
from gpudsl.compiler.hardware import DeviceSpec
from gpudsl.interpreters.gpu.driver import Driver
from gpudsl.interpreters.gpu.interpreter import named_profile
from gpudsl.interpreters.gpu.loading import Once
from gpudsl.interpreters.gpu.simulable import Simulable
from gpudsl.interpreters.metal.dialect import DIALECT
from gpudsl.interpreters.metal.libraries import Libraries, has_gpu, load, usable_devices
from gpudsl.interpreters.metal.profiles import PROFILES
from gpudsl.runtime.interpreter import Deviation, DeviceInfo


class Metal(Simulable):
    """Runs graphs on a Mac's GPU through pyobjc. It has no float64, and may flush subnormals.

    Its specialists are `simdgroup_matrix` and a tiled matmul. `debug` gives each kernel its own
    command buffer. With `simulate` it is `metal-sim`, by default as `apple9`.
    """

    _backend, _simulated_by_default = "metal", "apple9"
    dialect = DIALECT

    def devices(self) -> list[DeviceInfo]:
        libraries, devices = _runtime(self.arch)
        if libraries.owner:
            libraries.owner.check()
        with libraries.pool():
            return [
                DeviceInfo(number, self.name, str(device.name()), bool(device.hasUnifiedMemory()))
                for number, device in enumerate(devices)
            ]

    def driver(self, device: int) -> Driver:
        if device not in [info.id for info in self.devices()]:
            raise DeviceUnavailable(f"{self.name} has no device {device!r}")
        return _driver(self.arch, device)

    def profile(self, arch: str) -> DeviceSpec:
        return named_profile("metal", PROFILES, arch)

    def deviations(self) -> frozenset[Deviation]:
        return frozenset({Deviation.FLUSHES_SUBNORMALS})

    def _has_hardware(self, reason: str) -> bool:
        return has_gpu(reason)


@Once
def _runtime(simulated_arch: str | None) -> tuple[Libraries, list[Any]]:
    if simulated_arch is None:
        libraries = load()
    else:
        from gpudsl.interpreters.metal.stand_in import stand_ins

        libraries = stand_ins(simulated_arch)
    return libraries, usable_devices(libraries)


@Once
def _driver(simulated_arch: str | None, device: int) -> Driver:
    from gpudsl.interpreters.metal.driver import MetalDriver

    libraries, devices = _runtime(simulated_arch)
    return MetalDriver(libraries, devices[device])
