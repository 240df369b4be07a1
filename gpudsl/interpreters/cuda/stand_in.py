"""Stand-ins for the calls that the driver makes on cupy and NVRTC, built on the simulator.

They keep the names and signatures of the real ones. A launch runs at once and reports its own
fault, as it does under CUDA_LAUNCH_BLOCKING=1, but a fault does not outlast its launch.
"""
# ruff: noqa: N802, N803

import threading
import weakref
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from gpudsl.base.casting import Array
from gpudsl.interpreters import simulator
from gpudsl.interpreters.cuda.libraries import Libraries
from gpudsl.interpreters.cuda.nvrtc import COMPILATION
from gpudsl.interpreters.cuda.profiles import FIRST_WITH_MMA, PROFILES, capability
from gpudsl.interpreters.cuda.stand_in_blas import Cublas

MEMORY_BYTES = 8 << 30

_INVALID_VALUE, _INVALID_IMAGE, _NOT_FOUND, _ILLEGAL_ADDRESS = 1, 200, 500, 700


class CUDAError(RuntimeError):
    """Both `CUDARuntimeError` and `CUDADriverError`."""

    def __init__(self, status: int, text: str = "") -> None:
        super().__init__(text or f"CUDA error {status}")
        self.status = status


class Device:
    def __init__(self, device: int | None = None) -> None:
        self.id = device

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *args: object) -> None:
        pass


_CURRENT = threading.local()


class Stream:
    """`cupy.cuda.Stream`. It is always idle, so its events are empty."""

    def use(self) -> Self:
        _CURRENT.stream = self
        return self

    def record(self) -> object:
        return object()

    def wait_event(self, event: object) -> None:
        pass

    def synchronize(self) -> None:
        pass


_NULL = Stream()


class DeviceArray:
    """`cupy.ndarray`, over host memory."""

    device = Device(0)

    def __init__(self, host: Array, cupy: "Cupy") -> None:
        self._host, self._cupy = host, cupy
        self.shape, self.dtype = host.shape, host.dtype
        self.size, self.flags = host.size, host.flags

    @property
    def data(self) -> Any:
        return SimpleNamespace(ptr=self._host.ctypes.data)

    def __getitem__(self, key: slice) -> "DeviceArray":
        return DeviceArray(self._host[key], self._cupy)

    def view(self, dtype: Any = None) -> "DeviceArray":
        return DeviceArray(self._host.view(dtype), self._cupy)

    def reshape(self, *shape: int) -> "DeviceArray":
        return DeviceArray(self._host.reshape(*shape), self._cupy)

    def copy(self) -> "DeviceArray":
        return self._cupy.array(self._host)

    def get(self, *, out: Array) -> Array:
        np.copyto(out, self._host.reshape(out.shape), casting="no")
        return out


class RawKernel:
    def __init__(self, kernel: simulator.Kernel, cupy: "Cupy") -> None:
        self._kernel, self._limits = kernel, cupy._limits

    def __call__(self, grid: tuple[int], block: tuple[int], args: tuple[Any, ...]) -> None:
        (blocks,), (threads,), limits = grid, block, self._limits
        arguments = [_argument(x) for x in args]
        size = sum(len(x) if isinstance(x, bytes) else 8 for x in arguments)
        for what, value, most in (
            ("blocks", blocks, limits.most_blocks),
            ("threads", threads, min(limits.most_threads, self._kernel.most_threads or threads)),
            ("bytes of arguments", size, limits.argument_bytes),
        ):
            if not 1 <= value <= most:
                raise CUDAError(_INVALID_VALUE, f"{value} {what}, where 1 to {most} are allowed")
        try:
            self._kernel.launch(blocks, threads, arguments)
        except simulator.Fault as fault:
            raise CUDAError(_ILLEGAL_ADDRESS, str(fault)) from None


def _argument(value: object) -> Array | bytes:
    if isinstance(value, DeviceArray):
        return value._host
    if isinstance(value, np.ndarray) and value.size == 1:
        return value.tobytes()
    raise TypeError(f"cupy cannot pass {value!r} to a kernel")


class RawModule:
    def __init__(self, program: simulator.Program, cupy: "Cupy") -> None:
        self._program, self._cupy = program, cupy

    def get_function(self, name: str) -> RawKernel:
        if name not in self._program.kernels:
            raise CUDAError(_NOT_FOUND, f"the module has no kernel named {name}")
        return RawKernel(self._program.kernels[name], self._cupy)


class Runtime:
    """`cupy.cuda.runtime`."""

    CUDARuntimeError = CUDAError

    def __init__(self, arch: str) -> None:
        self._limits = PROFILES[arch]

    def getDeviceCount(self) -> int:
        return 1

    def getDeviceProperties(self, device: int) -> dict[str, Any]:
        major, minor = divmod(capability(self._limits.arch), 10)
        return {
            "name": f"simulated {self._limits.arch}".encode(),
            "major": major,
            "minor": minor,
            "integrated": 0,
            "multiProcessorCount": self._limits.units,
            "maxThreadsPerBlock": self._limits.most_threads,
            "maxGridSize": (self._limits.most_blocks, 65535, 65535),
        }


class Cupy:
    """`cupy`, with one device."""

    ndarray = DeviceArray

    def __init__(self, arch: str, nvrtc: "Nvrtc") -> None:
        self._limits = PROFILES[arch]
        self._nvrtc = nvrtc
        self._live: dict[int, range] = {}  # The addresses of each allocation.
        self.cuda = SimpleNamespace(
            Device=Device,
            Stream=SimpleNamespace(null=_NULL),
            get_current_stream=lambda: getattr(_CURRENT, "stream", _NULL),
            runtime=Runtime(arch),
            driver=SimpleNamespace(CUDADriverError=CUDAError),
            cublas=Cublas(self._live),
        )

    def empty(self, shape: int, dtype: Any) -> DeviceArray:
        nbytes, used = shape * np.dtype(dtype).itemsize, sum(map(len, self._live.copy().values()))
        if used + nbytes > MEMORY_BYTES:
            raise MemoryError(f"the simulated device has {MEMORY_BYTES} bytes, and {used} in use")
        return self._resident(simulator.allocate(nbytes).view(dtype))

    def array(self, obj: Array) -> DeviceArray:
        host = self.empty(obj.size, obj.dtype)._host.reshape(obj.shape)
        host[...] = obj
        return DeviceArray(host, self)

    def from_dlpack(self, array: Any) -> DeviceArray:
        """Takes host memory that claims to be on the device. NumPy refuses real device memory."""
        return self._resident(np.from_dlpack(array))

    def _resident(self, host: Array) -> DeviceArray:
        # Views keep the first array of a chain alive, and not the one that they were cut from.
        root = host.base if isinstance(host.base, np.ndarray) else host
        self._live[id(root)] = range(*np.lib.array_utils.byte_bounds(host))
        weakref.finalize(root, self._live.pop, id(root), None)
        return DeviceArray(host, self)

    def RawModule(self, *, path: str) -> RawModule:
        return RawModule(self._nvrtc._program(Path(path).read_bytes()), self)


@dataclass
class _Unit:
    source: str
    log: bytes = b""
    cubin: bytes = b""


class Nvrtc:
    """`cuda.bindings.nvrtc`. Its cubin is the source, which the host compiler builds."""

    def __init__(self, arch: str) -> None:
        self._limits = PROFILES[arch]
        self._programs: dict[bytes, simulator.Program] = {}

    def _program(self, cubin: bytes) -> simulator.Program:
        if cubin.startswith(b"\x7fELF"):
            raise CUDAError(_INVALID_IMAGE, "the simulator cannot run machine code")
        return self._programs.pop(cubin, None) or self._build(cubin.decode())

    def nvrtcVersion(self) -> tuple[int, int, int]:
        return 0, 0, 0

    def nvrtcGetSupportedArchs(self) -> tuple[int, list[int]]:
        return 0, [capability(self._limits.arch)]

    def nvrtcCreateProgram(
        self, src: bytes, name: bytes, numHeaders: int, headers: Any, includeNames: Any
    ) -> tuple[int, _Unit]:
        return 0, _Unit(src.decode())

    def nvrtcCompileProgram(self, prog: _Unit, numOptions: int, options: Any) -> tuple[int]:
        try:
            program = self._build(prog.source)
        except simulator.BuildError as error:
            prog.log = str(error).encode()
            return (COMPILATION,)
        prog.cubin = prog.source.encode()
        self._programs[prog.cubin] = program
        return (0,)

    def _build(self, source: str) -> simulator.Program:
        arch, most = self._limits.arch, self._limits.shared_bytes
        if "mma.sync" in source and capability(arch) < FIRST_WITH_MMA:
            raise simulator.BuildError(f"mma.sync needs sm_{FIRST_WITH_MMA} or later, not {arch}")
        program = simulator.build(source, "cuda")
        for kernel in program.kernels.values():
            if kernel.shared_bytes > most:
                raise simulator.BuildError(
                    f"{kernel.name} uses {kernel.shared_bytes} bytes of shared memory,"
                    f" and the limit is {most}"
                )
        return program

    def nvrtcGetProgramLogSize(self, prog: _Unit) -> tuple[int, int]:
        return 0, len(prog.log)

    def nvrtcGetProgramLog(self, prog: _Unit, log: bytearray) -> tuple[int]:
        log[:] = prog.log
        return (0,)

    def nvrtcGetCUBINSize(self, prog: _Unit) -> tuple[int, int]:
        return 0, len(prog.cubin)

    def nvrtcGetCUBIN(self, prog: _Unit, cubin: bytearray) -> tuple[int]:
        cubin[:] = prog.cubin
        return (0,)

    def nvrtcDestroyProgram(self, prog: _Unit) -> tuple[int]:
        return (0,)


def stand_ins(arch: str) -> Libraries:
    """The libraries of a machine with one device of this architecture."""
    simulator.compiler()
    nvrtc = Nvrtc(arch)
    cupy = Cupy(arch, nvrtc)
    return Libraries(cupy, nvrtc, cupy.cuda.cublas, None)
