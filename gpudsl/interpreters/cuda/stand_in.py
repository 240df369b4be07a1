"""Stand-ins for the calls that the driver makes on cupy and NVRTC, built on the simulator.

They keep the names and signatures of the real ones. Device memory is the host's.
"""
# ruff: noqa: N802, N803

import ctypes
import math
import threading
import weakref
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from gpudsl.base.capsules import name_of, pointer_in
from gpudsl.base.casting import Array
from gpudsl.base.dtypes import as_dtype
from gpudsl.interpreters import simulator
from gpudsl.interpreters.cuda.libraries import Libraries
from gpudsl.interpreters.cuda.nvrtc import COMPILATION
from gpudsl.interpreters.cuda.profiles import FIRST_WITH_MMA, PROFILES, capability
from gpudsl.interpreters.cuda.stand_in_api import Api
from gpudsl.interpreters.cuda.stand_in_blas import Cublas
from gpudsl.interpreters.cuda.stand_in_errors import CUDAError, Result
from gpudsl.interpreters.cuda.stand_in_objects import host_bytes
from gpudsl.interpreters.cuda.stand_in_pool import MemoryPool
from gpudsl.interpreters.cuda.stand_in_races import History, Timeline
from gpudsl.interpreters.cuda.stand_in_solvers import stand_in_solvers
from gpudsl.interpreters.cuda.stand_in_streams import Event, Queue

MEMORY_BYTES = 8 << 30

_CPU, _CUDA = 1, 2  # DLDeviceType
_UINT, _BFLOAT = 1, 4  # DLDataTypeCode
_HEADER_BYTES = 32  # Before the tensor in a `DLManagedTensorVersioned`.


class Stream(Queue):
    """`cupy.cuda.Stream`."""

    def __init__(self, cupy: "Cupy", timeline: Timeline) -> None:
        super().__init__(cupy._api._device, timeline)
        self._cupy, self.ptr = cupy, cupy._api._register(self)

    def use(self) -> Self:
        self._cupy._api._need_context()
        self._cupy._local.stream = self
        return self

    def record(self) -> Event:
        with self._device._lock:
            return self._mark()

    def wait_event(self, event: Any) -> None:
        with self._device._lock:
            self._follow(event)


@dataclass
class UnownedMemory:
    """`cupy.cuda.UnownedMemory`, and any other memory too."""

    ptr: int
    size: int
    owner: object
    device_id: int


class MemoryPointer:
    """`cupy.cuda.MemoryPointer`."""

    def __init__(self, mem: UnownedMemory, offset: int) -> None:
        self.mem, self.ptr = mem, mem.ptr + offset


def _memory_of(host: Array) -> MemoryPointer:
    return MemoryPointer(UnownedMemory(host.ctypes.data, host.nbytes, host, 0), 0)


class _DLTensor(ctypes.Structure):
    """Its first fields."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


def _tensor_in(capsule: Any) -> _DLTensor:
    name = name_of(capsule)
    if name.startswith(b"used"):
        raise ValueError("a DLPack tensor cannot be consumed twice")
    start = pointer_in(capsule, name)
    return _DLTensor.from_address(start + (_HEADER_BYTES if name.endswith(b"versioned") else 0))


class DeviceArray:
    """`cupy.ndarray`. Each `Cupy` has a subclass of its own."""

    device = SimpleNamespace(id=0)
    _cupy: "Cupy"

    def __init__(self, shape: tuple[int, ...], dtype: Any, memptr: MemoryPointer) -> None:
        host = host_bytes(memptr.ptr, math.prod(shape) * np.dtype(dtype).itemsize, memptr)
        self._wrap(host.view(dtype).reshape(shape))

    def _wrap(self, host: Array) -> Self:
        self._host, self.data = host, _memory_of(host)
        self.shape, self.dtype, self.flags = host.shape, host.dtype, host.flags
        self.size, self.nbytes = host.size, host.nbytes
        return self

    def view(self, dtype: Any = None) -> "DeviceArray":
        return object.__new__(type(self))._wrap(self._host.view(dtype))

    def copy(self) -> "DeviceArray":
        made = type(self)(self.shape, self.dtype, self._cupy._alloc(self.nbytes))
        stream, work = self._cupy._current_stream(), partial(np.copyto, made._host, self._host)
        with stream._device._lock:
            stream._submit("a copy by cupy", work, reads=[self.data.ptr], writes=[made.data.ptr])
        return made

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, 0

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        host, current = self._host, self._cupy._current_stream()
        if to_host := dl_device == (_CPU, 0) and copy is not False:
            with current._device._lock:
                current._submit("a download by cupy", lambda: None, reads=[self.data.ptr])
                current._device.wait(current._mark())
            host = host.copy()
        elif copy or dl_device not in (None, (_CUDA, 0)):
            raise BufferError("cupy exports an array where it is, or copies it to the host")
        elif stream in (None, 1, 2):
            self._cupy._null.wait_event(current.record())
        elif stream not in (-1, current.ptr):
            self._cupy._api._find(stream, Stream).wait_event(current.record())
        is_bfloat = host.dtype.name == "bfloat16"  # NumPy cannot export it.
        capsule = (host.view(np.uint16) if is_bfloat else host).__dlpack__(max_version=max_version)
        tensor = _tensor_in(capsule)
        tensor.device_type = _CPU if to_host else _CUDA
        tensor.code = _BFLOAT if is_bfloat else tensor.code
        return capsule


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
            "maxThreadsPerMultiProcessor": self._limits.resident_threads,
            "maxGridSize": (self._limits.most_blocks, 65535, 65535),
        }


class Cupy:
    """`cupy`, with one device. `live` has the addresses of each allocation."""

    def __init__(self, arch: str, api: Api, live: dict[int, range]) -> None:
        self._api, self._live, self._local = api, live, threading.local()
        self._null = Stream(self, api._device.order.legacy)
        self._pool = MemoryPool()
        self.ndarray: type[DeviceArray] = type("ndarray", (DeviceArray,), {"_cupy": self})
        self.cuda = SimpleNamespace(
            MemoryPointer=MemoryPointer,
            Stream=self._new_stream,
            UnownedMemory=UnownedMemory,
            alloc=self._alloc,
            get_current_stream=self._current_stream,
            runtime=Runtime(arch),
            driver=SimpleNamespace(CUDADriverError=CUDAError),
            cublas=Cublas(live, self._current_stream),
        )

    def _new_stream(self, *, non_blocking: bool = False) -> Stream:
        return Stream(self, self._api._device.order.new_timeline(is_blocking=not non_blocking))

    def get_default_memory_pool(self) -> MemoryPool:
        return self._pool

    def _current_stream(self, device_id: int = -1) -> Stream:
        return getattr(self._local, "stream", self._null)

    def _alloc(self, size: int) -> MemoryPointer:
        self._api._need_context()
        if (used := sum(map(len, self._live.copy().values()))) + size > MEMORY_BYTES:
            raise MemoryError(f"the simulated device has {MEMORY_BYTES} bytes, and {used} in use")
        with self._api._device._lock:
            history = self._pool._allocate(self._current_stream()._timeline, size)
            return _memory_of(self._resident(simulator.allocate(size), history))

    def from_dlpack(self, array: Any) -> DeviceArray:
        """Takes a capsule of host memory, or of its own. NumPy refuses real device memory."""
        tensor = _tensor_in(array)
        if any(tensor.data in addresses for addresses in self._live.copy().values()):
            tensor.device_type = _CPU
        if is_bfloat := tensor.code == _BFLOAT:
            tensor.code = _UINT
        host = self._resident(np.from_dlpack(_Producer(array)), History("another library's array"))
        found = object.__new__(self.ndarray)._wrap(host)
        return found.view(as_dtype("bfloat16")) if is_bfloat else found

    def _resident(self, host: Array, history: History) -> Array:
        # Views keep the first array of a chain alive, and not the one that they were cut from.
        root = host.base if isinstance(host.base, np.ndarray) else host
        self._api._device.histories[id(root)] = history
        self._live[id(root)] = range(*np.lib.array_utils.byte_bounds(host))
        weakref.finalize(root, self._free, id(root))
        return host

    def _free(self, key: int) -> None:
        self._live.pop(key, None)
        self._pool._dropped.append(self._api._device.histories.pop(key))


@dataclass
class _Producer:
    capsule: Any

    def __dlpack__(self, **_: Any) -> Any:
        return self.capsule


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
            raise CUDAError(
                Result.CUDA_ERROR_INVALID_IMAGE, "the simulator cannot run machine code"
            )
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
            size = sum(8 if x is None else x for x in kernel.value_bytes)
            if size > self._limits.argument_bytes:
                raise simulator.BuildError(f"{kernel.name} takes {size} bytes of arguments")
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
    nvrtc, live = Nvrtc(arch), dict[int, range]()
    api = Api(PROFILES[arch], nvrtc._program, live)
    cupy = Cupy(arch, api, live)
    return Libraries(
        cupy, api, nvrtc, cupy.cuda.cublas, None, stand_in_solvers(cupy._current_stream)
    )
