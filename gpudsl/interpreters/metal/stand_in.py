"""A stand-in for the calls that the driver makes on pyobjc's Metal, built on the simulator.

It keeps the real selectors. A command buffer runs when it is committed. What Metal's validation
layer would abort on ends the command buffer with an error, as a kernel's fault does. It has no
clock, so its watchdog stops a command buffer by the count of its dispatches and of their bytes.
"""
# ruff: noqa: N802

import contextlib
import re
import weakref
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

from gpudsl.base.casting import Array
from gpudsl.interpreters import simulator
from gpudsl.interpreters.metal.libraries import Libraries
from gpudsl.interpreters.metal.profiles import FAMILIES, PROFILES

MEMORY_BYTES = 8 << 30

_MOST_SET_BYTES = 4096
_BUFFER_INDICES = 31
_SIMD_WIDTH = 32
_WATCHDOG_DISPATCHES, _WATCHDOG_BYTES = 50, 50 << 20  # The most that MLX allows on any Mac.


class Error:
    """`NSError`."""

    def __init__(self, code: int, text: str) -> None:
        self._code, self._text = code, text

    def code(self) -> int:
        return self._code

    def localizedDescription(self) -> str:
        return self._text


class Buffer:
    def __init__(self, host: Array) -> None:
        self._host = host

    def contents(self) -> Any:
        """An `objc.varlist`."""
        return SimpleNamespace(as_buffer=lambda count: self._host[:count].data)


class CompileOptions:
    def __init__(self) -> None:
        self._safe = self._precise = False
        self._version = Metal.MTLLanguageVersion1_2

    @classmethod
    def alloc(cls) -> Self:
        return cls()

    def init(self) -> Self:
        return self

    def respondsToSelector_(self, selector: str) -> bool:
        return hasattr(self, selector.replace(":", "_"))

    def setLanguageVersion_(self, version: int) -> None:
        self._version = version

    def setMathMode_(self, mode: int) -> None:
        self._safe = mode == Metal.MTLMathModeSafe

    def setMathFloatingPointFunctions_(self, functions: int) -> None:
        self._precise = functions == Metal.MTLMathFloatingPointFunctionsPrecise

    def setFastMathEnabled_(self, enabled: bool) -> None:
        self._safe = self._precise = not enabled


class Library:
    def __init__(self, program: simulator.Program) -> None:
        self._program = program

    def newFunctionWithName_(self, name: str) -> simulator.Kernel | None:
        return self._program.kernels.get(name)


class Pipeline:
    def __init__(self, kernel: simulator.Kernel, most_threads: int) -> None:
        self._kernel = kernel
        self._most_threads = min(most_threads, kernel.most_threads or most_threads)

    def maxTotalThreadsPerThreadgroup(self) -> int:
        return self._most_threads

    def threadExecutionWidth(self) -> int:
        return _SIMD_WIDTH


class _Binding(NamedTuple):
    buffer: Buffer
    offset: int
    end: int


class _Launch(NamedTuple):
    pipeline: Pipeline
    grid: tuple[int, int, int]
    group: tuple[int, int, int]
    bound: dict[int, _Binding | bytes]


class Encoder:
    """Stricter than Metal in one way: a binding lasts for one dispatch."""

    def __init__(self, commands: "CommandBuffer") -> None:
        self._launches = commands._launches
        self._bound: dict[int, _Binding | bytes] = {}
        self._open = True

    def setComputePipelineState_(self, state: Pipeline) -> None:
        self._pipeline = state

    def setBuffer_offset_atIndex_(self, buffer: Buffer, offset: int, index: int) -> None:
        self._bound[index] = _Binding(buffer, offset, buffer._host.size)

    def _limit(self, index: int, nbytes: int) -> None:
        binding = self._bound[index]
        assert isinstance(binding, _Binding)
        self._bound[index] = binding._replace(end=binding.offset + nbytes)

    def setBytes_length_atIndex_(self, data: bytes, length: int, index: int) -> None:
        self._bound[index] = bytes(data[:length])

    def dispatchThreadgroups_threadsPerThreadgroup_(
        self, grid: tuple[int, int, int], group: tuple[int, int, int]
    ) -> None:
        self._launches.append(_Launch(self._pipeline, grid, group, self._bound))
        self._bound = {}

    def endEncoding(self) -> None:
        self._open = False


class CommandBuffer:
    def __init__(self, device: "Device") -> None:
        self._limits = device._limits
        self._launches: list[_Launch] = []
        self._encoder: Encoder | None = None
        self._status = Metal.MTLCommandBufferStatusNotEnqueued
        self._error: Error | None = None

    def computeCommandEncoder(self) -> Encoder:
        self._encoder = Encoder(self)
        return self._encoder

    def commit(self) -> None:
        try:
            if self._encoder and self._encoder._open:
                raise simulator.Fault("committed with an encoder still open")
            if self._is_too_long():
                self._error = Error(Metal.MTLCommandBufferErrorTimeout, "it ran for too long")
                self._status = Metal.MTLCommandBufferStatusError
                return
            for launch in self._launches:
                self._run(launch)
            self._status = Metal.MTLCommandBufferStatusCompleted
        except simulator.Fault as fault:
            self._error = Error(Metal.MTLCommandBufferErrorPageFault, str(fault))
            self._status = Metal.MTLCommandBufferStatusError
        finally:
            self._launches.clear()

    def _is_too_long(self) -> bool:
        bindings = (x for launch in self._launches for x in launch.bound.values())
        nbytes = sum(x.end - x.offset for x in bindings if isinstance(x, _Binding))
        count = len(self._launches)
        return count > _WATCHDOG_DISPATCHES or (count > 1 and nbytes > _WATCHDOG_BYTES)

    def _run(self, launch: _Launch) -> None:
        pipeline, (blocks, *other_blocks), (threads, *other_threads), bound = launch
        if other_blocks + other_threads != [1, 1, 1, 1] or sorted(bound) != list(range(len(bound))):
            raise simulator.Fault("the grid has a second axis, or a buffer index is not bound")
        _check_range("threadgroups", blocks, self._limits.most_blocks)
        _check_range("threads", threads, pipeline._most_threads)
        _check_range("buffer indices", len(bound), _BUFFER_INDICES)
        arguments = [self._argument(bound[index]) for index in sorted(bound)]
        pipeline._kernel.launch(blocks, threads, arguments)

    def _argument(self, binding: _Binding | bytes) -> Array | bytes:
        if isinstance(binding, bytes):
            _check_range("bytes in setBytes", len(binding), _MOST_SET_BYTES)
            return binding
        buffer, offset, end = binding
        if offset % self._limits.alignment or not 0 <= offset < buffer._host.size:
            raise simulator.Fault(f"the offset {offset} is not aligned, or is outside its buffer")
        return buffer._host[offset:end]

    def waitUntilCompleted(self) -> None:
        pass

    def status(self) -> int:
        return self._status

    def error(self) -> Error | None:
        return self._error


def _check_range(what: str, value: int, most: int) -> None:
    if not 1 <= value <= most:
        raise simulator.Fault(f"{value} {what}, where 1 to {most} are allowed")


class Queue:
    def __init__(self, device: "Device") -> None:
        self._device = device

    def commandBuffer(self) -> CommandBuffer:
        return CommandBuffer(self._device)


class Device:
    def __init__(self, arch: str) -> None:
        self._limits = PROFILES[arch]
        self._live: dict[int, int] = {}

    def name(self) -> str:
        return f"simulated {self._limits.arch}"

    def registryID(self) -> int:
        return id(self)

    def hasUnifiedMemory(self) -> bool:
        return True

    def supportsFamily_(self, family: int) -> bool:
        mac2 = FAMILIES["mac2"]
        return family == mac2 or family <= FAMILIES[self._limits.arch] < mac2

    def maxBufferLength(self) -> int:
        return MEMORY_BYTES // 2

    def maxThreadgroupMemoryLength(self) -> int:
        return self._limits.shared_bytes

    def maxThreadsPerThreadgroup(self) -> Any:
        """An `MTLSize`."""
        return SimpleNamespace(width=self._limits.most_threads)

    def newCommandQueue(self) -> Queue:
        return Queue(self)

    def newBufferWithLength_options_(self, length: int, options: int) -> Buffer | None:
        free = MEMORY_BYTES - sum(self._live.copy().values())
        if not 0 < length <= min(free, self.maxBufferLength()):
            return None
        try:
            buffer = Buffer(simulator.allocate(length))
        except MemoryError:
            return None
        self._live[id(buffer)] = length
        weakref.finalize(buffer, self._live.pop, id(buffer), None)
        return buffer

    def newLibraryWithSource_options_error_(
        self, source: str, options: CompileOptions, error: None
    ) -> tuple[Library | None, Error | None]:
        if not (options._safe and options._precise):
            return None, Error(Metal.MTLLibraryErrorUnsupported, "fast math cannot be simulated")
        if options._version < Metal.MTLLanguageVersion2_3:
            return None, Error(Metal.MTLLibraryErrorUnsupported, "the language is older than 2.3")
        if not self._limits.matrix_unit and re.search(r"\bsimdgroup_(load|store|mul)", source):
            return None, Error(Metal.MTLLibraryErrorUnsupported, "simdgroup matrices need apple7")
        try:
            return Library(simulator.build(source, "metal")), None
        except simulator.BuildError as failure:
            return None, Error(Metal.MTLLibraryErrorCompileFailure, str(failure))

    def newLibraryWithFile_error_(
        self, path: str, error: None
    ) -> tuple[Library | None, Error | None]:
        """Its only libraries are kernel text."""
        if not (data := Path(path).read_bytes()).startswith(b"#include <metal_stdlib>"):
            return None, Error(Metal.MTLLibraryErrorUnsupported, "the simulator cannot run this")
        return Library(simulator.build(data.decode(), "metal")), None

    def newComputePipelineStateWithFunction_error_(
        self, function: simulator.Kernel, error: None
    ) -> tuple[Pipeline | None, Error | None]:
        used, most = function.shared_bytes, self._limits.shared_bytes
        if used > most:
            text = f"it uses {used} bytes of threadgroup memory, and the limit is {most}"
            return None, Error(Metal.MTLLibraryErrorCompileFailure, text)
        return Pipeline(function, self._limits.most_threads), None


class Metal:
    """The `Metal` module, on a machine with one GPU."""

    MTLCompileOptions = CompileOptions
    MTLCommandBufferErrorTimeout = 2
    MTLCommandBufferErrorPageFault = 3
    MTLCommandBufferErrorOutOfMemory = 8
    MTLCommandBufferErrorStackOverflow = 12
    MTLCommandBufferStatusNotEnqueued = 0
    MTLCommandBufferStatusCompleted = 4
    MTLCommandBufferStatusError = 5
    MTLLanguageVersion1_2 = 0x10002
    MTLLanguageVersion2_3 = 0x20003
    MTLLanguageVersion3_2 = 0x30002
    MTLLibraryErrorUnsupported = 1
    MTLLibraryErrorCompileFailure = 3
    MTLMathFloatingPointFunctionsPrecise = 1
    MTLMathModeSafe = 0
    MTLResourceStorageModeShared = 0

    def __init__(self, arch: str) -> None:
        self._device = Device(arch)

    def MTLCopyAllDevices(self) -> list[Device]:
        return [self._device]

    def MTLCreateSystemDefaultDevice(self) -> Device:
        return self._device


def stand_ins(arch: str) -> Libraries:
    """The libraries of a Mac with one GPU of this family."""
    simulator.compiler()
    return Libraries(Metal(arch), contextlib.nullcontext, None, Encoder._limit)
