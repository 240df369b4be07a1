"""The part of a GPU interpreter that does not depend on the vendor."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from gpudsl.base.dtypes import F64, DType
from gpudsl.base.errors import DeviceUnavailable, InvalidArgument
from gpudsl.compiler.hardware import DeviceSpec
from gpudsl.compiler.pipeline import Policy, as_policy
from gpudsl.graph.graph import Graph
from gpudsl.interpreters.compiling import Options
from gpudsl.interpreters.gpu.device import GPUDevice
from gpudsl.interpreters.gpu.dialect import Dialect
from gpudsl.interpreters.gpu.driver import Driver
from gpudsl.interpreters.gpu.generator import DEFAULT_BLOCK_SIZE, GPUGenerator
from gpudsl.reports.plan import Plan
from gpudsl.runtime.failures import devices_of
from gpudsl.runtime.interpreter import Device, Interpreter
from gpudsl.tensor.arguments import integer

_BLOCK_SIZES = (32, 64, 128, 256, 512, 1024)


def named_profile(backend: str, profiles: Mapping[str, DeviceSpec], arch: str) -> DeviceSpec:
    """The profile that an `arch` argument names."""
    if not isinstance(arch, str) or arch not in profiles:
        raise InvalidArgument(f"{backend} knows {', '.join(profiles)}, and not {arch!r}")
    return profiles[arch]


class GPUInterpreter(Interpreter):
    """Schedules graphs for a `DeviceSpec`, prints them in a `Dialect`, runs them on a `Driver`.

    Args:
        block_size: Threads in a block, for all kernels but the tiled products: a power of two from
            32 to 1024. By default 256, or the device's limit if that is lower; a block that holds
            a row in its registers is then sized to the row.
        fast_math: Lets a product and the sum that takes it be rounded once.
        debug: Waits for each kernel in turn, so that a failure names the one at fault.
        cache: False compiles afresh for every run.
        memory_limit: The most bytes that one session may have live.
        policy: `prefer_specialist` uses the matmul and attention specialists, `general` never
            does, and `cross_check` runs both and fails with `KernelFailed` if they disagree.
        float64: False refuses float64 as Metal does, naming the line that brought it in.

    Raises:
        InvalidArgument: For an option that is out of range.
    """

    dialect: ClassVar[Dialect]
    multi_result_calls = complex_numbers = True
    _views = "compact"

    def __init__(
        self,
        *,
        block_size: int | None = None,
        fast_math: bool = False,
        debug: bool = False,
        cache: bool = True,
        memory_limit: int | None = None,
        policy: Policy = "prefer_specialist",
        float64: bool = True,
    ) -> None:
        super().__init__(cache=cache, memory_limit=memory_limit, float64=float64)
        if block_size is not None:
            block_size = integer("block_size", block_size)
            if block_size not in _BLOCK_SIZES:
                raise InvalidArgument(f"block_size must be one of {_BLOCK_SIZES}, not {block_size}")
        self.block_size = block_size
        self.fast_math = bool(fast_math)
        self.debug = bool(debug)
        self.policy = as_policy(policy)

    @abstractmethod
    def driver(self, device: int) -> Driver:
        """The process's one driver for the device with this id."""

    @abstractmethod
    def profile(self, arch: str) -> DeviceSpec:
        """Describes a named architecture. It must need neither a device nor a library."""

    def open(self, device: int) -> Device:
        driver = self.driver(device)
        return GPUDevice(self._generator(driver.profile), driver, cache=self.cache)

    def dtypes(self) -> frozenset[DType]:
        return super().dtypes() - (set() if self._default_profile().float64 else {F64})

    def explain(self, graph: Graph, arch: str | None) -> Plan:
        try:
            profile = self._default_profile() if arch is None else self.profile(arch)
        except DeviceUnavailable as error:
            raise InvalidArgument(
                f"{self.name} has no device to plan for, so name one with arch=: {error.message}"
            ) from None
        return self._generator(profile).explain(graph)

    def _default_profile(self) -> DeviceSpec:
        return self.driver(devices_of(self)[0].id).profile

    def _generator(self, profile: DeviceSpec) -> GPUGenerator:
        allowed = [size for size in _BLOCK_SIZES if size <= profile.most_threads]
        if not allowed:
            raise DeviceUnavailable(
                f"{profile.arch} allows only {profile.most_threads} threads in a block"
            )
        if self.block_size not in (None, *allowed):
            raise InvalidArgument(
                f"block_size is {self.block_size}, but {profile.arch} allows {profile.most_threads}"
            )
        threads = self.block_size or min(DEFAULT_BLOCK_SIZE, allowed[-1])
        is_exact = self.block_size is not None
        options = Options(profile, threads, self.fast_math, self.debug, self.policy, is_exact)
        return GPUGenerator(self.name, options, self.dialect)
