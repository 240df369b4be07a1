"""A stand-in for `cuda.bindings.driver`, which runs kernels and graphs in the simulator.

It keeps the names, the signatures and the refusals of the real one. Work runs at once and reports
its own fault, as it does under CUDA_LAUNCH_BLOCKING=1, but a fault does not outlast its launch.
For the order of streams, though, no work has run until the host has waited for it.
"""
# ruff: noqa: N802, N803

import ctypes
import itertools
import re
import threading
from collections.abc import Callable
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np

from gpudsl.base.casting import Array
from gpudsl.compiler.hardware import DeviceSpec
from gpudsl.compiler.plan.memory import FREE_STACK_BYTES
from gpudsl.interpreters import simulator
from gpudsl.interpreters.cuda.stand_in_errors import CUDAError, Result
from gpudsl.interpreters.cuda.stand_in_objects import (
    AttributeValue,
    Function,
    Graph,
    Instance,
    KernelNodeParams,
    Launch,
    Module,
    host_bytes,
)
from gpudsl.interpreters.cuda.stand_in_races import Operation
from gpudsl.interpreters.cuda.stand_in_streams import Device, Event, Queue

T = TypeVar("T")

VERSION = 13000
_CONTEXT, _LEGACY_STREAM = 7, 1
_PRIVATE_ARRAY = re.compile(r"^ *[a-z]+(\d+) p\d+\[(\d+)\];", re.MULTILINE)


def _call(*, gives: bool = False, in_context: bool = True) -> Callable[[Any], Any]:
    """Makes a method return a status, and then its value if it `gives` one."""

    def decorate(method: Any) -> Any:
        @wraps(method)
        def call(api: "Api", *args: Any) -> tuple[Any, ...]:
            try:
                if in_context:
                    api._need_context()
                with api._device._lock:
                    result = Result.CUDA_SUCCESS, method(api, *args)
            except CUDAError as error:
                api._local.failure, result = str(error), (error.status, None)  # type: ignore[assignment]
            return result[: 1 + gives]

        return call

    return decorate


def _require(holds: object, text: str, status: int = Result.CUDA_ERROR_INVALID_VALUE) -> None:
    if not holds:
        raise CUDAError(status, text)


class Api:
    """`build` gives the program of a cubin, and `live` has the addresses of each allocation."""

    CUresult, CUstream = Result, int
    CUDA_KERNEL_NODE_PARAMS, CUkernelNodeAttrValue = KernelNodeParams, AttributeValue
    CUevent_flags = SimpleNamespace(CU_EVENT_DISABLE_TIMING=2)
    CUfunction_attribute = SimpleNamespace(CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES=3)
    CUkernelNodeAttrID = SimpleNamespace(CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE=13)
    CUlimit = SimpleNamespace(CU_LIMIT_STACK_SIZE=0)

    def __init__(
        self,
        limits: DeviceSpec,
        build: Callable[[bytes], simulator.Program],
        live: dict[int, range],
    ) -> None:
        self._limits, self._build, self._live = limits, build, live
        self._local, self._stack_bytes = threading.local(), FREE_STACK_BYTES
        self._device = device = Device(live)
        self._handles: dict[int, object] = {_LEGACY_STREAM: Queue(device, device.order.legacy)}
        self._numbers = itertools.count(0x100)

    def _register(self, thing: object) -> int:
        self._handles[handle := next(self._numbers)] = thing
        return handle

    def _find(self, handle: Any, kind: type[T]) -> T:
        if not isinstance(thing := self._handles.get(handle), kind):
            text = f"{handle} is not a live {kind.__name__.lower()}"
            raise CUDAError(Result.CUDA_ERROR_INVALID_HANDLE, text)
        return thing

    def _need_context(self) -> None:
        current = getattr(self._local, "context", 0)
        _require(current == _CONTEXT, "no context is current", Result.CUDA_ERROR_INVALID_CONTEXT)

    def _device_bytes(self, address: int, size: int, status: int) -> Array:
        inside = (address in x and address + size <= x.stop for x in self._live.copy().values())
        _require(not size or any(inside), f"{size} bytes are out of an allocation's bounds", status)
        return host_bytes(address, size)

    @_call(gives=True, in_context=False)
    def cuGetErrorString(self, error: int) -> bytes:
        return str(getattr(self._local, "failure", "")).encode()

    @_call(in_context=False)
    def cuInit(self, Flags: int) -> None:
        _require(not Flags, "the flags must be 0")

    @_call(gives=True, in_context=False)
    def cuDriverGetVersion(self) -> int:
        return VERSION

    @_call(gives=True, in_context=False)
    def cuDeviceGet(self, ordinal: int) -> int:
        _require(ordinal == 0, "there is one device", Result.CUDA_ERROR_INVALID_DEVICE)
        return ordinal

    @_call(gives=True, in_context=False)
    def cuDevicePrimaryCtxRetain(self, dev: int) -> int:
        return _CONTEXT

    @_call(gives=True, in_context=False)
    def cuCtxGetCurrent(self) -> int:
        return getattr(self._local, "context", 0)

    @_call(in_context=False)
    def cuCtxSetCurrent(self, ctx: int) -> None:
        self._local.context = ctx

    @_call(gives=True)
    def cuCtxGetLimit(self, limit: int) -> int:
        return self._stack_bytes

    @_call()
    def cuCtxSetLimit(self, limit: int, value: int) -> None:
        self._stack_bytes = value

    @_call()
    def cuStreamSynchronize(self, hStream: int) -> None:
        self._device.wait(self._find(hStream, Queue)._mark())

    @_call()
    def cuStreamWaitEvent(self, hStream: int, hEvent: int, Flags: int) -> None:
        self._find(hStream, Queue)._follow(self._find(hEvent, Event))

    @_call(gives=True)
    def cuEventCreate(self, Flags: int) -> int:
        return self._register(Event({}, lambda: None))

    @_call()
    def cuEventRecord(self, hEvent: int, hStream: int) -> None:
        self._find(hEvent, Event)
        self._handles[hEvent] = self._find(hStream, Queue)._mark()

    @_call()
    def cuEventQuery(self, hEvent: int) -> None:
        is_known = self._device.order.is_known(self._find(hEvent, Event).clock)
        _require(is_known, "the host has not waited for it", Result.CUDA_ERROR_NOT_READY)

    @_call()
    def cuEventSynchronize(self, hEvent: int) -> None:
        self._device.wait(self._find(hEvent, Event))

    @_call(gives=True)
    def cuMemHostAlloc(self, bytesize: int, Flags: int) -> int:
        self._register(memory := np.empty(bytesize, np.uint8))
        self._device.pinned.append(range(memory.ctypes.data, memory.ctypes.data + bytesize))
        return memory.ctypes.data

    @_call()
    def cuMemcpyHtoDAsync(self, dstDevice: int, srcHost: int, ByteCount: int, hStream: int) -> None:
        target = self._device_bytes(dstDevice, ByteCount, Result.CUDA_ERROR_INVALID_VALUE)
        source, queue = host_bytes(srcHost, ByteCount), self._find(hStream, Queue)
        work, what = partial(np.copyto, target, source), f"an upload of {ByteCount} bytes"
        upload = queue._submit(what, work, writes=[dstDevice])
        self._device.watch(upload, range(srcHost, srcHost + ByteCount))

    @_call()
    def cuMemcpyDtoHAsync(self, dstHost: int, srcDevice: int, ByteCount: int, hStream: int) -> None:
        source = self._device_bytes(srcDevice, ByteCount, Result.CUDA_ERROR_INVALID_VALUE)
        work = partial(np.copyto, host_bytes(dstHost, ByteCount), source)
        what = f"a download of {ByteCount} bytes"
        self._find(hStream, Queue)._submit(what, work, reads=[srcDevice])

    @_call(gives=True)
    def cuModuleLoadData(self, image: bytes) -> int:
        return self._register(Module(self._build(image), image.decode()))

    @_call()
    def cuModuleUnload(self, hmod: int) -> None:
        module = self._find(hmod, Module)
        module.history.access(self._device.order.on_host("cuModuleUnload"), is_write=True)
        for handle in [*module.functions, hmod]:
            del self._handles[handle]

    @_call(gives=True)
    def cuModuleGetFunction(self, hmod: int, name: bytes) -> int:
        module, key = self._find(hmod, Module), name.decode()
        kernels = module.program.kernels
        _require(key in kernels, f"no kernel is named {key}", Result.CUDA_ERROR_NOT_FOUND)
        text = module.source.partition(f" {key}(")[2].partition("__global__")[0]
        stack_bytes = sum(int(bits) // 8 * int(size) for bits, size in _PRIVATE_ARRAY.findall(text))
        handle = self._register(Function(kernels[key], stack_bytes, module))
        module.functions.append(handle)
        return handle

    @_call(gives=True)
    def cuFuncGetAttribute(self, attrib: int, hfunc: int) -> int:
        return self._find(hfunc, Function).stack_bytes

    def _captured(self, function: int, grid: tuple[int, ...], kernelParams: int) -> Launch:
        """A launch that is within the limits, with a copy of its parameters."""
        kernel, limits = self._find(function, Function).kernel, self._limits
        blocks, threads = grid[::3]
        _require(grid[1:3] == grid[4:] == (1, 1), "the simulator's grids have one dimension")
        for what, value, most in (
            ("blocks", blocks, limits.most_blocks),
            ("threads", threads, min(limits.most_threads, kernel.most_threads or threads)),
        ):
            _require(1 <= value <= most, f"{value} {what}, where 1 to {most} are allowed")
        lengths = [8 if size is None else size for size in kernel.value_bytes]
        *pointers, bounds = (ctypes.c_size_t * (len(lengths) + 1)).from_address(kernelParams)
        parameters = bytearray().join(map(ctypes.string_at, pointers, lengths))
        sizes = list((ctypes.c_size_t * kernel.value_bytes.count(None)).from_address(bounds))
        return Launch(function, blocks, threads, np.frombuffer(parameters, np.uint8), sizes)

    def _queue(self, queue: Queue, launch: Launch) -> None:
        name = self._find(launch.function, Function).kernel.name
        queue._enqueue(partial(self._run, launch, queue._begin(f"kernel {name}")))

    def _run(self, launch: Launch, operation: Operation) -> None:
        function, fault = self._find(launch.function, Function), Result.CUDA_ERROR_ILLEGAL_ADDRESS
        self._stack_bytes = max(self._stack_bytes, function.stack_bytes)
        start, sizes, arguments = 0, iter(launch.sizes), list[Array | bytes]()
        reads, writes = list[int](), list[int]()
        for size, is_const in zip(function.kernel.value_bytes, function.kernel.const, strict=True):
            value = launch.parameters[start : (start := start + (size or 8))].tobytes()
            address = int.from_bytes(value, "little")
            arguments.append(value if size else self._device_bytes(address, next(sizes), fault))
            if not size and len(arguments[-1]):
                (reads if is_const else writes).append(address)
        function.module.history.access(operation, is_write=False)
        self._device.access(operation, reads, writes)
        try:
            function.kernel.launch(launch.blocks, launch.threads, arguments)
        except simulator.Fault as error:
            raise CUDAError(fault, str(error)) from None

    # fmt: off
    @_call()
    def cuLaunchKernel(
        self, f: int, gridDimX: int, gridDimY: int, gridDimZ: int,
        blockDimX: int, blockDimY: int, blockDimZ: int,
        sharedMemBytes: int, hStream: int, kernelParams: int, extra: int,
    ) -> None:
        grid = gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ
        self._queue(self._find(hStream, Queue), self._captured(f, grid, kernelParams))
    # fmt: on

    @_call(gives=True)
    def cuGraphCreate(self, flags: int) -> int:
        return self._register(Graph())

    @_call()
    def cuGraphDestroy(self, hGraph: int) -> None:
        for handle in [*self._find(hGraph, Graph).nodes, hGraph]:
            del self._handles[handle]

    @_call(gives=True)
    def cuGraphAddKernelNode(
        self, hGraph: int, dependencies: list[int], numDependencies: int, nodeParams: Any
    ) -> int:
        graph, x = self._find(hGraph, Graph), nodeParams
        is_chain = dependencies[:numDependencies] == graph.nodes[-1:]
        _require(is_chain, "a node that does not follow the last one would race with it")
        grid = x.gridDimX, x.gridDimY, x.gridDimZ, x.blockDimX, x.blockDimY, x.blockDimZ
        graph.nodes.append(self._register(self._captured(x.func, grid, x.kernelParams)))
        return graph.nodes[-1]

    @_call()
    def cuGraphKernelNodeSetAttribute(self, hNode: int, attr: int, value: AttributeValue) -> None:
        _require(value.deviceUpdatableKernelNode.deviceUpdatable == 1, "a node cannot opt out")
        self._find(hNode, Launch).is_updatable = True

    @_call(gives=True)
    def cuGraphKernelNodeGetAttribute(self, hNode: int, attr: int) -> AttributeValue:
        launch, value = self._find(hNode, Launch), AttributeValue()
        if launch.is_updatable:
            value.deviceUpdatableKernelNode.deviceUpdatable = 1
            value.deviceUpdatableKernelNode.devNode = launch.parameters.ctypes.data
        return value

    @_call(gives=True)
    def cuGraphInstantiate(self, hGraph: int, flags: int) -> int:
        graph = self._find(hGraph, Graph)
        _require(not graph.is_instantiated, "an updatable graph is instantiated only once")
        graph.is_instantiated = True
        return self._register(Instance([self._find(node, Launch) for node in graph.nodes]))

    @_call()
    def cuGraphUpload(self, hGraphExec: int, hStream: int) -> None:
        self._find(hGraphExec, Instance).is_uploaded = True

    @_call()
    def cuGraphLaunch(self, hGraphExec: int, hStream: int) -> None:
        instance = self._find(hGraphExec, Instance)
        _require(instance.is_uploaded, "a graph that updates its nodes must first be uploaded")
        (queue := self._find(hStream, Queue))._follow(Event(instance.clock, lambda: None))
        for launch in instance.launches:
            self._queue(queue, launch)
        instance.clock = queue._mark().clock

    @_call()
    def cuGraphExecDestroy(self, hGraphExec: int) -> None:
        self._find(hGraphExec, Instance)
        del self._handles[hGraphExec]
