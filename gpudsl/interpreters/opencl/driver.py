"""Drives one OpenCL device through pyopencl."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

import pyopencl as cl

from gpudsl.base.casting import Array
from gpudsl.base.errors import (
    DeviceUnavailable,
    GPUError,
    KernelFailed,
    Other,
    OutOfMemory,
    TransferFailed,
)
from gpudsl.compiler.hardware import DeviceSpec
from gpudsl.interpreters.gpu.backlog import Backlog
from gpudsl.interpreters.gpu.driver import Dispatch, Driver, LibraryCall, Span
from gpudsl.interpreters.gpu.loading import Owner
from gpudsl.interpreters.opencl.pool import Block, Memory, Pool
from gpudsl.interpreters.opencl.profiles import GENERIC
from gpudsl.runtime.interpreter import Deviation
from gpudsl.runtime.prebuilt import Built

T = TypeVar("T")

_NO_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)

_INTEL, _NVIDIA = 0x8086, 0x10DE
# NVIDIA's compiler takes a few bytes of local memory itself, so a kernel cannot declare all of it.
_RESERVED_LOCAL_BYTES = {_NVIDIA: 64}
# Each queued launch takes some of the runtime's own memory, however small its buffers are.
_MOST_QUEUED = 256


def usable_devices() -> list[cl.Device]:
    """The devices of every platform that can build and run kernels, with GPUs first."""
    try:
        platforms = cl.get_platforms()
    except cl.Error:  # The loader reports an empty list as an error.
        platforms = []
    found: list[cl.Device] = []
    for platform in platforms:
        with suppress(cl.Error):  # A vendor's library without hardware must not hide the others.
            found += platform.get_devices()
    usable = [d for d in found if d.available and d.compiler_available and d.endian_little]
    if not usable:
        raise DeviceUnavailable(
            "OpenCL has no device: install your GPU's OpenCL driver, or to run on the processor,"
            " `apt-get install pocl-opencl-icd`. PoCL shows none if it cannot write its cache:"
            " XDG_CACHE_HOME moves that"
        )
    return sorted(usable, key=lambda device: not device.type & cl.device_type.GPU)


def deviations_of(device: cl.Device) -> frozenset[Deviation]:
    """What the device says about its float32 arithmetic. Its float64 is always exact."""
    promises = {
        Deviation.FLUSHES_SUBNORMALS: cl.device_fp_config.DENORM,
        Deviation.ROUNDS_DIVISION: cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT,
    }
    return frozenset(x for x, bit in promises.items() if not device.single_fp_config & bit)


def profile_of(device: cl.Device) -> DeviceSpec:
    """The limits that the device reports."""
    return replace(
        GENERIC,
        arch=device.name.strip(),
        units=device.max_compute_units,
        # A kernel that needs many registers gets fewer threads than the device's own limit.
        most_threads=min(
            device.max_work_group_size, device.max_work_item_sizes[0], GENERIC.most_threads
        ),
        shared_bytes=device.local_mem_size - _RESERVED_LOCAL_BYTES.get(device.vendor_id, 0),
        argument_bytes=device.max_parameter_size,
        alignment=device.mem_base_addr_align // 8,
        float64="cl_khr_fp64" in device.extensions.split(),
        exact_division=Deviation.ROUNDS_DIVISION not in deviations_of(device),
    )


class OpenCLDriver(Driver):
    """One context and one in-order queue, with a pool for all memory but that of uploads."""

    def __init__(self, device: cl.Device, owner: Owner) -> None:
        self._device = device
        self._owner = owner
        self._lock = threading.RLock()  # A kernel object holds its arguments until it is queued.
        self._failure: str | None = None
        with self._calling(DeviceUnavailable, f"opening {device.name}"):
            self.profile = profile_of(device)
            self.largest_allocation: int = device.max_mem_alloc_size
            self._queued: Backlog[tuple[cl.Event, str]] = Backlog(self.largest_allocation)
            # No other process can use what is idle, so that is at most a quarter of the memory.
            capacity = min(device.global_mem_size // 4, self.largest_allocation)
            self._pool = Pool(self._buffer, capacity)
            self._context = cl.Context([device])
            self._queue = cl.CommandQueue(self._context)
        # Without -cl-std, a device compiles the latest OpenCL C 1.x that it has.
        exact = self.profile.exact_division
        self._options = b"-w -cl-fp32-correctly-rounded-divide-sqrt" if exact else b"-w"

    @contextmanager
    def _calling(self, kind: type[GPUError], what: str) -> Iterator[None]:
        self._owner.check()
        try:
            yield
        except cl.Error as error:
            raise _as_gpu_error(kind, what, error) from None

    def _buffer(self, nbytes: int, data: Array | None = None) -> cl.Buffer:
        if nbytes > self.largest_allocation:
            raise OutOfMemory(
                f"{self.profile.arch} cannot hold {nbytes} bytes in one buffer:"
                f" its limit is {self.largest_allocation}"
            )
        flags = cl.mem_flags.READ_WRITE | (0 if data is None else cl.mem_flags.COPY_HOST_PTR)
        return self._retrying(cl.Buffer, self._context, flags, nbytes, data)

    def _retrying(self, call: Callable[..., T], *arguments: Any) -> T:
        """If `call` runs out of memory, frees what is idle, drains the queue, and calls again."""
        try:
            return call(*arguments)
        except cl.Error as error:
            if error.code not in _NO_MEMORY:
                raise
        self._pool.free_idle()
        with self._lock:
            self._retire(0)
        return call(*arguments)

    def free_idle(self) -> bool:
        """Frees the pool's idle buffers, and says whether there were any."""
        try:
            self._owner.check()
        except DeviceUnavailable:  # A forked child must not call the runtime.
            return False
        return self._pool.free_idle()

    def allocate(self, nbytes: int) -> Memory:
        self._owner.check()
        try:
            return self._pool.allocate(nbytes)
        except cl.Error as error:
            raise _as_gpu_error(Other, f"allocating {nbytes} bytes", error) from None

    def write(self, data: Array) -> Memory:
        # A new buffer is filled at once. A copy to a pooled one would wait for the queue.
        with self._calling(TransferFailed, f"uploading {data.nbytes} bytes"):
            return Memory(Block(self._buffer(data.nbytes, data)), data.nbytes)

    def read(self, memory: Memory, into: Array) -> None:
        with self._calling(TransferFailed, f"downloading {into.nbytes} bytes"):
            try:
                cl.enqueue_copy(self._queue, into, memory.block.buffer, is_blocking=True)
            finally:  # A kernel's failure explains a copy that failed after it.
                with self._lock:
                    self._retire(_MOST_QUEUED)

    def build(self, source: str, names: Sequence[str], *, debug: bool) -> list[cl.Kernel]:
        # `pyopencl.Program` turns a build log into a warning, and adds options from the
        # environment that could relax the arithmetic. The class beneath it does neither.
        with self._calling(KernelFailed, "building OpenCL kernels"):
            program = cl._cl._Program(self._context, source)
            try:
                program._build(self._options)
            except cl.Error as error:
                if error.code != cl.status_code.BUILD_PROGRAM_FAILURE:
                    raise
                log = program.get_build_info(self._device, cl.program_build_info.LOG)
                raise KernelFailed(f"an OpenCL kernel does not compile:\n{log}") from None
            return [cl.Kernel(program, name) for name in names]

    def takes(self, built: Built) -> bool:
        is_intels = self._device.vendor_id == _INTEL and self._device.type & cl.device_type.GPU
        return bool(is_intels) and "ocloc" in built.toolchains

    def load(self, binary: bytes, names: Sequence[str]) -> list[cl.Kernel]:
        with self._calling(KernelFailed, "loading OpenCL kernels"):
            program = cl._cl._Program(self._context, [self._device], [binary])
            program._build(self._options)
            return [cl.Kernel(program, name) for name in names]

    def submit(self, commands: Sequence[Dispatch | LibraryCall], *, debug: bool) -> None:
        self._owner.check()  # Before the lock, which a forked child may have inherited locked.
        with self._lock:
            what = "earlier OpenCL kernels"
            try:
                self._retire(_MOST_QUEUED)
                for command in commands:
                    assert isinstance(command, Dispatch)
                    what = command.label
                    # A runtime may allocate a buffer only when a launch first needs it.
                    event = self._retrying(self._launch, command)
                    held = {span.memory.block.held for span in command.buffers}
                    self._queued.append((event, what), held)
                    if debug or len(self._queued) > _MOST_QUEUED:
                        self._retire(0 if debug else _MOST_QUEUED)
                what = "starting OpenCL kernels"
                self._queue.flush()
                # These are left running, so that the device has work while the host makes more.
                while self._queued.over_budget and len(self._queued) > len(commands):
                    self._retire(len(self._queued) - 1)
            except cl.Error as error:
                raise _as_gpu_error(KernelFailed, what, error) from None

    def _launch(self, command: Dispatch) -> cl.Event:
        kernel, threads = command.function, command.threads
        # Setting an argument does not retain it, so the list must outlast the call below.
        arguments = [*map(_region, command.buffers), command.constants]
        for position, argument in enumerate(arguments):
            kernel.set_arg(position, argument)
        grid = (command.blocks * threads,)
        return cl.enqueue_nd_range_kernel(self._queue, kernel, grid, (threads,))

    def _retire(self, most: int) -> None:
        """Forgets finished launches, and waits until no more than `most` are left.

        OpenCL promises nothing of a context in which a command has failed, so a failure stays.
        """
        while self._queued and not self._failure:
            event, label = self._queued[0]
            if len(self._queued) > most:
                try:
                    event.wait()
                except cl.Error:
                    if event.command_execution_status >= 0:
                        raise
            status = event.command_execution_status
            if status > cl.command_execution_status.COMPLETE:
                break
            if status < 0:
                self._failure = f"{label} failed with OpenCL error {status}"
            self._queued.popleft()
        if self._failure:
            self._queued.clear()
            raise KernelFailed(f"{self._failure}; the device is unusable until the process ends")


def _region(span: Span) -> cl.Buffer:
    memory: Memory = span.memory
    if span.nbytes == memory.nbytes:
        return memory.block.buffer
    return memory.block.region(span.start, span.nbytes)


def _as_gpu_error(kind: type[GPUError], what: str, error: cl.Error) -> GPUError:
    message = f"{what}: {error}"
    if error.code in _NO_MEMORY:
        return OutOfMemory(message)
    return Other(message, error.code) if kind is Other else kind(message)
