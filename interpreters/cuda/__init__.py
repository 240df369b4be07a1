"""`cuda` and `cuda-sim`: generated CUDA C++, on an NVIDIA GPU or in the simulator."""

from typing import Any

from gpudsl.compiler.hardware import Profile
from gpudsl.compiler.pipeline import Policy
from gpudsl.effects.interpreter import DeviceInfo
from gpudsl.graph.errors import DeviceUnavailable, InvalidArgument

from ..gpu.driver import Driver
from ..gpu.interpreter import GPUInterpreter
from ..gpu.loading import Once
from .dialect import DIALECT
from .libraries import Libraries, load, usable_devices
from .profiles import named

_SIMULATED_BY_DEFAULT = "sm_90"


class CUDA(GPUInterpreter):
    """Runs graphs on an NVIDIA GPU, sm_75 or later: NVRTC compiles and cupy launches.

    Args:
        simulate: Runs the same kernels and launches on the CPU, under checks, as `cuda-sim`.
        arch: The architecture to simulate. By default, `sm_90`.
        block_size: The threads in a block. By default the schedule chooses.
        fast_math: Lets `+ - * /` be contracted and reassociated.
        debug: Compiles with line information and waits for each kernel in turn, so that a failure
            names the one at fault.
        cache: False compiles afresh for every run.
        memory_limit: The most bytes that one session may have live.
        policy: `prefer_specialist` uses cuBLAS and the tensor cores where they apply, `general`
            never does, and `cross_check` runs both and fails with `KernelFailed` if they disagree.

    Raises:
        InvalidArgument: For an option that is out of range, or `arch` without `simulate`.
    """

    dialect = DIALECT

    def __init__(
        self,
        *,
        simulate: bool = False,
        arch: str | None = None,
        block_size: int | None = None,
        fast_math: bool = False,
        debug: bool = False,
        cache: bool = True,
        memory_limit: int | None = None,
        policy: Policy = "prefer_specialist",
    ) -> None:
        if arch is not None and not simulate:
            raise InvalidArgument(f"arch={arch!r} needs simulate=True: a real GPU has its own")
        self.simulate = bool(simulate)
        self.arch = (
            named(_SIMULATED_BY_DEFAULT if arch is None else arch).arch if simulate else None
        )
        super().__init__(
            block_size=block_size,
            fast_math=fast_math,
            debug=debug,
            cache=cache,
            memory_limit=memory_limit,
            policy=policy,
        )

    @property
    def name(self) -> str:  # type: ignore[override]
        """`cuda` or `cuda-sim`."""
        return "cuda-sim" if self.simulate else "cuda"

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
