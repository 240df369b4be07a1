"""Drives one Metal GPU through pyobjc.

A failed command buffer leaves its outputs as they were, and later ones run regardless. So each
allocation records the submission that wrote it, a submission inherits the failure of those that
wrote its inputs, and reading the memory raises that failure in any thread, every time.
"""

import itertools
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import numpy as np

from gpudsl.base.casting import Array
from gpudsl.base.errors import (
    DeviceUnavailable,
    GPUError,
    KernelFailed,
    Other,
    OutOfMemory,
    Unsupported,
)
from gpudsl.interpreters.gpu.backlog import Backlog, Held
from gpudsl.interpreters.gpu.driver import Dispatch, Driver, LibraryCall
from gpudsl.interpreters.gpu.loading import Locking
from gpudsl.interpreters.metal.batches import batches
from gpudsl.interpreters.metal.libraries import Libraries, family_of
from gpudsl.interpreters.metal.profiles import PROFILES
from gpudsl.runtime.prebuilt import Built

# A queue blocks whoever asks for more uncompleted command buffers than this. The driver waits
# first, so that it does not hold its lock meanwhile.
_MOST_UNCOMPLETED = 64
_WATCHDOG = "Impacting Interactivity"  # In the text of an error that has no code of its own.


@dataclass(eq=False)
class _Submission:
    commands: Any  # The MTLCommandBuffer, until its outcome is known.
    label: str
    dependencies: "set[_Submission]" = field(default_factory=set)
    failure: GPUError | None = None

    def check(self) -> None:
        if self.failure:
            raise self.failure._detached()


_HOST = _Submission(None, "an upload")


@dataclass(eq=False, slots=True)
class _Memory:
    buffer: Any
    held: Held
    writer: _Submission | None  # The last submission that may have written to it.


class _Pipeline(NamedTuple):
    state: Any
    most_threads: int


class MetalDriver(Locking, Driver):
    """One command queue, and buffers that the host and the GPU share."""

    def __init__(self, libraries: Libraries, device: Any) -> None:
        super().__init__()
        self._metal, self._pool, self._owner, self._bound = libraries
        self._device = device
        self._numbers = itertools.count()
        with self._calling():
            self._queue = device.newCommandQueue()
            if self._queue is None:
                raise DeviceUnavailable(f"{device.name()} gave no command queue")
            self.largest_allocation: int = device.maxBufferLength()
            self._running: Backlog[_Submission] = Backlog(self.largest_allocation)
            family = PROFILES[family_of(device) or ""]
            self.profile = replace(
                family,
                most_threads=min(family.most_threads, device.maxThreadsPerThreadgroup().width),
                shared_bytes=min(family.shared_bytes, device.maxThreadgroupMemoryLength()),
            )

    def _calling(self) -> AbstractContextManager[object]:
        if self._owner:
            self._owner.check()
        return self._pool()

    def allocate(self, nbytes: int) -> _Memory:
        if nbytes > self.largest_allocation:
            raise OutOfMemory(
                f"Metal cannot hold {nbytes} bytes in one buffer:"
                f" its limit is {self.largest_allocation}"
            )
        shared = self._metal.MTLResourceStorageModeShared
        with self._calling():
            buffer = self._device.newBufferWithLength_options_(nbytes, shared)
        if buffer is None:  # Queued work may be all that holds some memory.
            with self._calling():
                self._wait_while(lambda: True)
            with self._calling():  # The last pool has released the finished command buffers.
                buffer = self._device.newBufferWithLength_options_(nbytes, shared)
        if buffer is None:
            raise OutOfMemory(f"Metal could not allocate {nbytes} bytes")
        return _Memory(buffer, Held(next(self._numbers), nbytes), None)

    def write(self, data: Array) -> _Memory:
        memory = self.allocate(data.nbytes)
        with self._calling():
            _mapped(memory, data.nbytes)[:] = data
        memory.writer = _HOST
        return memory

    def read(self, memory: _Memory, into: Array) -> None:
        with self._calling():
            if memory.writer and memory.writer is not _HOST:
                self._finish(memory.writer)
            else:  # A loop of known length reads an upload to keep pace with the GPU.
                with self._lock:
                    newest = self._running[-1] if self._running else _HOST
                self._wait_while(lambda: newest.commands is not None)
            into[:] = _mapped(memory, into.nbytes)

    def build(self, source: str, names: Sequence[str], *, debug: bool) -> list[_Pipeline]:
        metal = self._metal
        with self._calling():
            options = metal.MTLCompileOptions.alloc().init()
            # The default language depends on how Python was linked, and can be as old as 1.2.
            if options.respondsToSelector_("setMathMode:"):  # From macOS 15.
                options.setLanguageVersion_(metal.MTLLanguageVersion3_2)
                options.setMathMode_(metal.MTLMathModeSafe)
                options.setMathFloatingPointFunctions_(metal.MTLMathFloatingPointFunctionsPrecise)
            else:  # From macOS 11: the first with simdgroup matrices and buffers of `long`.
                options.setLanguageVersion_(metal.MTLLanguageVersion2_3)
                options.setFastMathEnabled_(False)
            library, error = self._device.newLibraryWithSource_options_error_(source, options, None)
            if library is None:  # An error beside a library holds only warnings.
                raise KernelFailed(f"a Metal kernel does not compile:\n{_text(error)}")
            return [self._pipeline(library, name) for name in names]

    def takes(self, built: Built) -> bool:
        return True

    def load(self, binary: bytes, names: Sequence[str]) -> list[_Pipeline]:
        with tempfile.NamedTemporaryFile(suffix=".metallib") as file, self._calling():
            file.write(binary)
            file.flush()
            library, error = self._device.newLibraryWithFile_error_(file.name, None)
            if library is None:
                raise KernelFailed(f"Metal cannot load a library: {_text(error)}")
            return [self._pipeline(library, name) for name in names]

    def _pipeline(self, library: Any, name: str) -> _Pipeline:
        function = library.newFunctionWithName_(name)
        if function is None:
            raise KernelFailed(f"the Metal library has no kernel named {name}")
        state, error = self._device.newComputePipelineStateWithFunction_error_(function, None)
        if state is None:
            raise KernelFailed(f"Metal cannot make a pipeline of {name}: {_text(error)}")
        width = state.threadExecutionWidth()
        if self.profile.warp not in (1, width):
            raise Unsupported(
                f"{name} was planned for SIMD groups of {self.profile.warp}, and has {width}"
            )
        return _Pipeline(state, state.maxTotalThreadsPerThreadgroup())

    def submit(self, commands: Sequence[Dispatch | LibraryCall], *, debug: bool) -> None:
        dispatches = cast(Sequence[Dispatch], commands)  # The profile has no `blas`.
        for dispatch in dispatches:  # Past its limit, Metal aborts the process or skips the kernel.
            if dispatch.threads > dispatch.function.most_threads:
                raise KernelFailed(
                    f"{dispatch.label} needs {dispatch.threads} threads in a group, and this GPU"
                    f" allows it {dispatch.function.most_threads}: give Metal a smaller block_size"
                )
        running, parts = self._running, [[x] for x in dispatches] if debug else batches(dispatches)
        for batch in parts:
            with self._calling():
                if len(running) >= _MOST_UNCOMPLETED:
                    self._wait_while(lambda: len(running) >= _MOST_UNCOMPLETED)
                submission = self._commit(batch)
                if debug:
                    self._finish(submission)
                submission.check()
        if running.over_budget:
            with self._calling():
                # These are left running, so that the GPU has work while the host makes more.
                self._wait_while(lambda: running.over_budget and len(running) > len(parts))

    def _commit(self, dispatches: Sequence[Dispatch]) -> _Submission:
        first, others = dispatches[0].label, len(dispatches) - 1
        label = f"{first} or one of the {others} after it" if others else first
        with self._lock:
            submission, held = _Submission(self._encode(dispatches), label), set()
            for dispatch in dispatches:
                for memory, _, _, written in dispatch.buffers:
                    if (writer := memory.writer) is not submission:
                        held.add(memory.held)
                        if writer:
                            submission.dependencies.add(writer)
                        if written or not writer:
                            memory.writer = submission
            submission.commands.commit()
            self._running.append(submission, held)
            self._retire()
        return submission

    def _encode(self, dispatches: Sequence[Dispatch]) -> Any:
        commands = self._queue.commandBuffer()  # It retains the buffers that it is given.
        encoder = None if commands is None else commands.computeCommandEncoder()
        if encoder is None:
            raise Other("Metal gave no command buffer")
        try:
            # Each look-up of a method, and each call, crosses pyobjc's bridge.
            set_buffer = encoder.setBuffer_offset_atIndex_
            set_bytes = encoder.setBytes_length_atIndex_
            launch = encoder.dispatchThreadgroups_threadsPerThreadgroup_
            pipeline = None
            for dispatch in dispatches:
                if dispatch.function is not pipeline:
                    pipeline = dispatch.function
                    encoder.setComputePipelineState_(pipeline.state)
                for index, (memory, start, nbytes, _) in enumerate(dispatch.buffers):
                    set_buffer(memory.buffer, start, index)
                    if self._bound:
                        self._bound(encoder, index, nbytes)
                set_bytes(dispatch.constants, len(dispatch.constants), len(dispatch.buffers))
                launch((dispatch.blocks, 1, 1), (dispatch.threads, 1, 1))
        finally:  # Dropping an open encoder aborts the process.
            encoder.endEncoding()
        return commands

    def _finish(self, submission: _Submission) -> None:
        """Waits for a submission and those before it, and raises its failure."""
        self._wait_while(lambda: submission.commands is not None)
        submission.check()

    def _wait_while(self, needed: Callable[[], bool]) -> None:
        """Waits for submissions, oldest first, while there are any and `needed()` is true."""
        while True:
            with self._lock:
                self._retire()
                if not (self._running and needed()):
                    return
                oldest = self._running[0].commands
            oldest.waitUntilCompleted()

    def _retire(self) -> None:
        """Forgets the submissions that have ended, oldest first."""
        while self._running and self._poll(self._running[0]):
            self._running.popleft().dependencies.clear()

    def _poll(self, submission: _Submission) -> bool:
        """Whether it has ended, in which case its outcome is recorded. Safe to run twice."""
        if submission.commands is None:
            return True
        status = submission.commands.status()
        failed = status == self._metal.MTLCommandBufferStatusError
        if not failed and status != self._metal.MTLCommandBufferStatusCompleted:
            return False
        failure = None
        for dependency in submission.dependencies:
            failure = failure or dependency.failure
        if failed and not failure:
            failure = self._as_gpu_error(submission.label, submission.commands.error())
        submission.failure, submission.commands = failure, None
        return True

    def _as_gpu_error(self, label: str, error: Any) -> GPUError:
        metal = self._metal
        message, code = f"{label}: {_text(error)}", 0 if error is None else int(error.code())
        if code == metal.MTLCommandBufferErrorOutOfMemory:
            return OutOfMemory(message)
        if code == metal.MTLCommandBufferErrorTimeout or _WATCHDOG in message:
            return KernelFailed(
                f"{message}. macOS stops a kernel that keeps the GPU from the display:"
                " split the work into smaller calls"
            )
        faults = metal.MTLCommandBufferErrorPageFault, metal.MTLCommandBufferErrorStackOverflow
        return KernelFailed(message) if code in faults else Other(message, code)


def _mapped(memory: _Memory, nbytes: int) -> Array:
    """The buffer's own bytes. The array does not keep the buffer alive."""
    return np.frombuffer(memory.buffer.contents().as_buffer(nbytes), np.uint8)


def _text(error: Any) -> str:
    return "Metal gave no reason" if error is None else str(error.localizedDescription())
